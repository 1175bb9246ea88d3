"""Collectives beside the best of three MPIs, and beside bare loops."""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import mpi
from common import BIN, prepare
from contest import SIZES, Entry, contest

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
    parser.add_argument("--bytes", nargs="+", type=int, default=SIZES)


def entries(args: argparse.Namespace, transport: str, ranks: int, scratch: Path) -> Iterator[Entry]:
    sizes = [str(size) for size in args.bytes]
    for name, mpiexec, env in mpi.launches(transport, ranks):
        cases = [f"{args.op}:{size}" for size in sizes]
        yield Entry(name, [*mpiexec, mpi.program(name, scratch), "0.15", *cases], env, True)
    for name, flags in SHOAL[transport].items():
        words = f"bench {args.op} --json -n {ranks} --transport {transport} {flags} --sizes"
        yield Entry(name, [str(BIN / "shoal"), *words.split(), *sizes], {})
    if ranks == 2 and args.op == "allreduce":
        yield Entry(BARE[transport], [mpi.build("limits.c", scratch / "limits"), *sizes], {})


def main(args: argparse.Namespace) -> None:
    prepare(*mpi.BASE)
    with tempfile.TemporaryDirectory() as scratch:
        for ranks in args.ranks:
            for transport in args.transport:
                found = list(entries(args, transport, ranks, Path(scratch)))
                contest(f"{args.op}, {ranks} ranks, {transport}", "best MPI", found, args.rounds)
