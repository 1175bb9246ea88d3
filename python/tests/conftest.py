"""Runs functions of the test modules as jobs, under the installed `shoal` command."""

import inspect
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SHOAL = Path(sys.executable).with_name("shoal")


class Job:
    def __init__(self, folder):
        self.folder = folder

    def command(self, function, *arguments):
        """Calls a function of a test module."""
        path = Path(inspect.getfile(function))
        call = f"import {path.stem}; {path.stem}.{function.__name__}(*{arguments!r})"
        return [
            sys.executable,
            "-c",
            f"import sys; sys.path.insert(0, {str(path.parent)!r}); {call}",
        ]

    def launch(self, command):
        env = {**os.environ, "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.run(command, cwd=self.folder, env=env, timeout=600, check=False, **pipes)

    def run(self, flags, function, *arguments):
        """Returns the job's output and its final status."""
        shoal = [SHOAL, "run", "--report=status.json", *flags.split(), "--"]
        done = self.launch([*shoal, *self.command(function, *arguments)])
        return done.stdout, json.loads((self.folder / "status.json").read_text())

    def passes(self, flags, function, *arguments):
        output, status = self.run(f"--max-restarts=0 {flags}", function, *arguments)
        assert status["phase"] == "Succeeded", output
        return output


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)
