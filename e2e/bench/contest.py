"""Runs programs that print their times as JSON, and tabulates them beside the best rival."""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from statistics import median
from typing import Any, NamedTuple

import mpi
from common import figure, table

SIZES = [8, 4 << 10, 256 << 10, 4 << 20, 64 << 20]


class Entry(NamedTuple):
    name: str | dict[str, str]
    """Its row or, if it times several things, a row for each "op" that is wanted."""
    command: list[str]
    env: mpi.Env
    is_rival: bool = False


def rows_of(entry: Entry) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            entry.command,
            env={**os.environ, **mpi.MALLOC, **entry.env},
            cwd=folder,
            capture_output=True,
            text=True,
            timeout=600,
            check=False,
        )
    rows = [json.loads(line) for line in re.findall(r'\{"op".*\}', done.stdout)]
    is_wrong = "Traceback" in done.stderr or not all(row.get("correct", True) for row in rows)
    if done.returncode or is_wrong:
        sys.exit(f"{entry.name} failed:\n{done.stdout}{done.stderr}")
    return rows


def contest(title: str, rivals: str, entries: list[Entry], rounds: int) -> None:
    times: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    # Taking turns spreads the machine's moods over everyone.
    for entry in entries * rounds:
        name = entry.name
        for row in rows_of(entry):
            if label := name if isinstance(name, str) else name.get(row["op"]):
                times[label][row["bytes"]].append(row["median_us"])
    sizes = list(next(iter(times.values())))
    medians = {name: [median(by[size]) for size in sizes] for name, by in times.items()}
    theirs = [medians.pop(str(entry.name)) for entry in entries if entry.is_rival]
    best = [min(column) for column in zip(*theirs, strict=True)]
    lines = [[rivals, *map(figure, best)]]
    for name, own in medians.items():
        pairs = zip(own, best, strict=True)
        lines.append([name, *(f"{figure(own)} ({rival / own:.2f}×)" for own, rival in pairs)])
    table([f"{title} (µs)", *map(spelled, sizes)], lines)


def spelled(size: int) -> str:
    for unit, name in [(1 << 20, "MiB"), (1 << 10, "KiB")]:
        if size % unit == 0:
            return f"{size // unit} {name}"
    return f"{size} B"
