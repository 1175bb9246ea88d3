"""Allreduce through torch.distributed beside Gloo, and on arrays beside mpi4py."""

import argparse
import tempfile
from pathlib import Path

import mpi
from common import ENVS, HERE, prepare
from contest import SIZES, Entry, contest

PYTHON, RANK = f"{ENVS}/torch/bin/python", str(HERE / "python_rank.py")
TCP = {"SHOAL_SHARED_MEMORY": "false"}
BACKENDS = {
    "Gloo": ("gloo", {}),
    "Gloo, batch": ("gloo", {"RANK_BATCH": "1"}),
    "Shoal, one host": ("backend", {}),
    "Shoal, plain TCP": ("backend", TCP | {"SHOAL_ENCRYPT": "false"}),
    "Shoal, encrypted TCP": ("backend", TCP),
}
BARE = {
    "staged_allreduce": "bare loop, one host",
    "tcp_exchange": "bare TCP exchange, with no sum",
}
MEET = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500", "WORLD_SIZE": "2"}
QUIET = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
TWICE = ["sh", "-c", 'RANK=1 "$@" & RANK=0 "$@" && wait $!', "sh"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", choices=["torch", "arrays"])
    parser.add_argument("--bytes", nargs="+", type=int, default=SIZES)
    parser.add_argument("--installed", action="store_true", help="do not build the wheel again")


def main(args: argparse.Namespace) -> None:
    prepare("torch", *mpi.BASE, with_shoal=not args.installed)
    sizes = [str(size) for size in args.bytes]
    if args.only != "arrays":
        entries = [
            Entry(name, [*TWICE, PYTHON, RANK, it, *sizes], MEET | QUIET | env, it == "gloo")
            for name, (it, env) in BACKENDS.items()
        ]
        with tempfile.TemporaryDirectory() as scratch:
            bare = [mpi.build("limits.c", Path(scratch) / "limits"), *sizes]
            entries.append(Entry(BARE, bare, {}))
            contest("torch.distributed, 2 ranks", "Gloo", entries, args.rounds)
    if args.only != "torch":
        entries = [
            Entry(name, [*mpiexec, PYTHON, RANK, "mpi4py", *sizes], env | QUIET, True)
            for name, mpiexec, env in mpi.launches("shm", 2)
        ]
        shoal = [f"{ENVS}/torch/bin/shoal", "run", "-n", "2", "--", PYTHON, RANK, "arrays", *sizes]
        entries.append(Entry("Shoal", shoal, QUIET))
        contest("NumPy arrays, 2 ranks, one host", "best MPI", entries, args.rounds)
