"""Collectives beside the best of three MPIs, and beside bare loops."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import mpi
from common import BIN, figure, prepare, table

SHOAL = {
    "shm": {"Shoal, its own buffers": "--shared", "Shoal, ordinary buffers": ""},
    "tcp": {"Shoal, plain": "--plain", "Shoal, encrypted": ""},
}
BARE = {
    "shm": {
        "direct_allreduce": "bare loop, shared buffers",
        "staged_allreduce": "bare loop, private buffers",
    },
    "tcp": {"tcp_exchange": "bare exchange, with no sum"},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--op", default="allreduce")
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 4])
    parser.add_argument("--transport", nargs="+", choices=SHOAL, default=list(SHOAL))
    sizes = [8, 4 << 10, 256 << 10, 4 << 20, 64 << 20]
    parser.add_argument("--bytes", nargs="+", type=int, default=sizes)


def launches(
    args: argparse.Namespace, transport: str, ranks: int, scratch: Path
) -> Iterator[tuple[str, list[str], mpi.Env]]:
    sizes = [str(size) for size in args.bytes]
    for name, command, env in mpi.launches(transport, ranks, scratch):
        yield name, [*command, "0.15", *(f"{args.op}:{size}" for size in sizes)], env
    for name, flags in SHOAL[transport].items():
        words = f"bench {args.op} --json -n {ranks} --transport {transport} {flags} --sizes"
        yield name, [str(BIN / "shoal"), *words.split(), *sizes], {}
    if ranks == 2 and args.op == "allreduce":
        yield "bare", [mpi.build("limits.c", scratch / "limits"), *sizes], {}


def compare(args: argparse.Namespace, transport: str, ranks: int, scratch: Path) -> None:
    times: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    # Taking turns spreads the machine's moods over everyone.
    for _ in range(args.rounds):
        for name, command, env in launches(args, transport, ranks, scratch):
            env = {**os.environ, **mpi.MALLOC, **env}
            done = subprocess.run(
                command, env=env, capture_output=True, text=True, timeout=300, check=False
            )
            rows = [json.loads(line) for line in done.stdout.splitlines() if line[:1] == "{"]
            if done.returncode or not all(row.get("correct", True) for row in rows):
                sys.exit(f"{name} failed:\n{done.stdout}{done.stderr}")
            for row in rows:
                if label := BARE[transport].get(row["op"]) if name == "bare" else name:
                    times[label][row["bytes"]].append(row["median_us"])
    medians = {name: [median(by[size]) for size in args.bytes] for name, by in times.items()}
    rivals = [name for name in medians if name.split()[0] in mpi.BASE]
    best = [min((medians[name][at], name) for name in rivals) for at in range(len(args.bytes))]
    lines = [["best MPI", *(f"{figure(time)} ({name})" for time, name in best)]]
    for name in (name for name in medians if name not in rivals):
        pairs = zip(medians[name], best, strict=True)
        lines.append(
            [name, *(f"{figure(own)} ({theirs / own:.2f}×)" for own, (theirs, _) in pairs)]
        )
    title = f"{args.op}, {ranks} ranks, {transport} (µs)"
    table([title, *(f"{size:,} B" for size in args.bytes)], lines)


def main(args: argparse.Namespace) -> None:
    prepare(*mpi.BASE)
    with tempfile.TemporaryDirectory() as scratch:
        for ranks in args.ranks:
            for transport in args.transport:
                compare(args, transport, ranks, Path(scratch))
