"""Embedding tables beside FBGEMM and a torch RPC server, with a cache, and through resizes."""

import argparse
import json
import os
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import links
from common import ENVS, HERE, figure, prepare, table
from contest import Entry, rows_of

RANK = str(HERE / "tables_rank.py")
CASES = ["speed", "cache", "resize", "load"]
DIMS = [16, 64]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--installed", action="store_true", help="do not build the wheel again")


def shoal(scratch: Path, words: str, embedding: Any = None, encryption: bool = False) -> Entry:
    return job(scratch, [RANK, *words.split()], embedding, encryption)._replace(name=words)


def job(scratch: Path, script: list[str], embedding: Any, encryption: bool = False) -> Entry:
    container = {"name": "main", "command": [f"{ENVS}/torch/bin/python", *script]}
    spec = {
        "workers": {"template": {"spec": {"containers": [container]}}},
        "embedding": embedding,
        "storage": {"claimName": "local"},
        "network": {"encryption": encryption},
        "failurePolicy": {"maxRestarts": 0},
    }
    head = {"apiVersion": "shoal.dev/v1alpha1", "kind": "TrainingJob", "metadata": {"name": "job"}}
    with tempfile.NamedTemporaryFile("w", dir=scratch, suffix=".json", delete=False) as file:
        json.dump(head | {"spec": spec}, file)
    return Entry("", [f"{ENVS}/torch/bin/shoal", "run", "--transport=tcp", file.name], {})


def rival(words: str, threads: int) -> Entry:
    command = [f"{ENVS}/fbgemm/bin/python", RANK, *words.split()]
    return Entry(words, command, {"OMP_NUM_THREADS": str(threads)})


def speed(scratch: Path, rounds: int) -> None:
    entries = {
        (name, dim): entry
        for dim in DIMS
        for name, entry in {
            "FBGEMM, 1 thread": rival(f"fbgemm {dim}", 1),
            "FBGEMM, 2 threads": rival(f"fbgemm {dim}", 2),
            "Shoal, in the process": shoal(scratch, f"shoal {dim}"),
            "torch RPC, 1 thread": rival(f"rpc {dim}", 1),
            "torch RPC, 2 threads": rival(f"rpc {dim}", 2),
            "Shoal, one server, plain TCP": shoal(scratch, f"shoal {dim}", {"servers": 1}),
            "Shoal, two copies, encrypted": shoal(scratch, f"shoal {dim}", {"servers": 2}, True),
        }.items()
    }
    runs = [{key: rows_of(entry)[0] for key, entry in entries.items()} for _ in range(rounds)]

    def cells(name: str, field: str) -> str:
        return " / ".join(figure(median(run[name, dim][field] for run in runs)) for dim in DIMS)

    lines = [
        [
            name,
            cells(name, "speed"),
            cells(name, "inserting"),
            cells(name, "row_bytes") if "Shoal" in name else "",
        ]
        for name in dict.fromkeys(name for name, _ in entries)
    ]
    table(
        ["16 / 64 values a row", "Million ids a second", "In the first pass", "Bytes a row"], lines
    )


def cache(scratch: Path) -> None:
    lines = []
    with links.delayed_loopback(0.001):
        for rows in [0, 78_000]:
            [it] = rows_of(shoal(scratch, f"cached {rows} 16", {"servers": 1}))
            times = [figure(it[name]) for name in ["step_ms", "lookup_ms", "wait_ms"]]
            lines.append([f"{rows:,}", *times, f"{it['wait_ms'] / it['step_ms']:.1%}"])
    table(["cache_rows", "Step (ms)", "Lookup", "Of that, waiting", "Of the step"], lines)


def main(args: argparse.Namespace) -> None:
    prepare("torch", "fbgemm", with_shoal=not args.installed)
    with tempfile.TemporaryDirectory() as folder:
        scratch, os.environ["BENCH_SCRATCH"] = Path(folder), folder
        if "speed" in args.only:
            speed(scratch, args.rounds)
        if "cache" in args.only:
            cache(scratch)
        if "resize" in args.only:
            rows = rows_of(shoal(scratch, "resizing", {"servers": 2}, True))[:-1]
            lines = [
                [it["change"], *(figure(it[name]) for name in ["seconds", "median_ms", "most_ms"])]
                for it in rows
            ]
            table(
                ["Servers, with 10 million rows", "Seconds", "Median step (ms)", "Longest"], lines
            )
        if "load" in args.only:
            one = {"servers": 1, "memoryMiB": 16 << 10}
            runs = {
                count: rows_of(shoal(scratch, f"loading {count}", one))[0]
                for count in [10**7, 10**8]
            }
            lines = [
                [f"{count:,}", figure(it["seconds"]), figure(it["row_bytes"])]
                for count, it in runs.items()
            ]
            table(["Rows of 8 values loaded", "Seconds", "Bytes a row"], lines)
