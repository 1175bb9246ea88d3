"""Inputs that nothing was tuned to: start-up, odd models, odd tables, and saving and loading."""

import argparse
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median

import tables
from common import ENVS, HERE, figure, prepare, table
from contest import Entry, rows_of
from python_calls import PYTHON, QUIET
from recovery import TORCHRUN

SHOAL = f"{ENVS}/torch/bin/shoal"
MODELS, TABLES = str(HERE / "shapes_models.py"), str(HERE / "shapes_tables.py")
Times = dict[str, dict[str, list[float]]]
"""Milliseconds, by case and by contestant."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--case", default="", help="cases whose names have this")
    parser.add_argument("--installed", action="store_true", help="do not build the wheel again")


def gather(entries: list[Entry], times: Times) -> None:
    """An entry's name ends the names in its rows. Contestants must agree on a case's checksum."""
    checksums: dict[str, float] = {}
    for entry in entries:
        for row in rows_of(entry):
            times[row["op"] + str(entry.name)][row["who"]].append(row["ms"])
            own = row.get("checksum", 0)
            assert abs(checksums.setdefault(row["op"], own) - own) <= 1e-3 * abs(own), row


def start(_: str, times: Times) -> None:
    torchrun = [PYTHON, *TORCHRUN.split(), "--no-python"]
    for case, program in {
        "3 processes that do nothing": ["true"],
        "3 processes that import PyTorch and meet": [PYTHON, MODELS, "meet"],
    }.items():
        for who, launcher in {"torchrun": torchrun, "Shoal": [SHOAL, "run", "-n3", "--"]}.items():
            began = time.perf_counter()
            rows_of(Entry(who, [*launcher, *program], QUIET))
            times[case][who].append((time.perf_counter() - began) * 1e3)


def steps(case: str, times: Times) -> None:
    def on(ranks: int) -> Entry:
        command = [SHOAL, "run", f"-n{ranks}", "--", PYTHON, MODELS, "steps", case]
        return Entry(f", {ranks} ranks", command, QUIET)

    gather([on(2), on(3)], times)


def loading(case: str, times: Times) -> None:
    gather([Entry("", [PYTHON, MODELS, "loading", case], QUIET)], times)


def saving(case: str, times: Times) -> None:
    gather([Entry("", [PYTHON, MODELS, "saving", case, SHOAL], QUIET)], times)


def rows(case: str, times: Times) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        entries = [
            Entry("", [f"{ENVS}/fbgemm/bin/python", TABLES, f"FBGEMM, {count}", case], env)
            for count, env in [("1 thread", QUIET), ("2 threads", {"OMP_NUM_THREADS": "2"})]
        ]
        for who, servers in [("Shoal", None), ("Shoal, one server", {"servers": 1})]:
            entries.append(tables.job(Path(scratch), [TABLES, who, case], servers))
        gather(entries, times)


SUITES: dict[str, Callable[[str, Times], None]] = {
    it.__name__: it for it in [start, steps, loading, saving, rows]
}


def main(args: argparse.Namespace) -> None:
    prepare("torch", "fbgemm", with_shoal=not args.installed)
    for name in args.only:
        times: Times = defaultdict(lambda: defaultdict(list))
        for _ in range(args.rounds):
            SUITES[name](args.case, times)
        contestants = list(dict.fromkeys(who for each in times.values() for who in each))
        lines = [
            [case, *(figure(median(each[who])) if who in each else "" for who in contestants)]
            for case, each in times.items()
        ]
        table([f"{name} (ms)", *contestants], lines)
