"""A Trainer's step beside DDP, the pause for a checkpoint, and the parallel map beside mpi4py."""

import argparse
from collections import defaultdict
from statistics import median

import mpi
from common import ENVS, HERE, figure, prepare, table
from contest import Entry, rows_of
from python_calls import PYTHON, QUIET

RANK = [PYTHON, str(HERE / "training_rank.py")]
CASES = ["step", "pause", "map"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--installed", action="store_true", help="do not build the wheel again")


def shoal(flags: str, case: str) -> Entry:
    return Entry("", [f"{ENVS}/torch/bin/shoal", "run", *flags.split(), "--", *RANK, case], QUIET)


def compare(title: str, entries: list[Entry], rounds: int) -> None:
    times = defaultdict(list)
    for entry in entries * rounds:
        for row in rows_of(entry):
            times[f"{row['op']}{entry.name}"].append(row["median_us"] / 1e3)
    table([title, "ms"], [[name, figure(median(each))] for name, each in times.items()])


def main(args: argparse.Namespace) -> None:
    prepare("torch", *mpi.BASE, with_shoal=not args.installed)
    if "step" in args.only:
        over_tcp = shoal("-n 2 --transport=tcp", "step")._replace(name=", over encrypted TCP")
        compare(
            "A step of 10.5M parameters, 2 ranks", [shoal("-n 2", "step"), over_tcp], args.rounds
        )
    if "pause" in args.only:
        compare("Saving 400 MB", [shoal("-n 2 --checkpoint-every=3", "pause")], args.rounds)
    if "map" in args.only:
        rivals = [
            Entry(f", {name}", [*mpiexec, *RANK, "mpi4py"], env | QUIET)
            for name, mpiexec, env in mpi.launches("shm", 2)
            if name.endswith("default")
        ]
        compare(
            "A map of 1,000 jobs",
            [shoal("-n 1", "map"), shoal("-n 2", "map"), *rivals],
            args.rounds,
        )
