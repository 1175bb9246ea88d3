"""The `shoal` command."""

import os
import signal
import sys

from shoal import _native


def main() -> int:
    # Python's own handler would only set a flag, which nobody looks at while Rust runs.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.command(sys.argv, os.path.abspath(sys.argv[0]))
