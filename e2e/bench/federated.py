"""Federated rounds beside Flower's, with a process for each client."""

import argparse
import json
import tempfile
from statistics import median
from typing import Any

from common import ENVS, HERE, figure, prepare, table
from contest import Entry, rows_of

PEER = str(HERE / "federated_peer.py")
PLAIN = {"secureAggregation": {"enabled": False}}
# Each has clients, parameters, iterations, the share that drops out, a spec and a rival.
CASES: dict[str, tuple[int, int, int, float, dict[str, Any], str]] = {
    "10 × 1M": (10, 10**6, 21, 0, PLAIN, "grpc"),
    "100 × 1M": (100, 10**6, 5, 0, PLAIN, "grpc"),
    "10 × 25M": (10, 25 * 10**6, 4, 0, PLAIN, "grpc"),
    "10 × 1M, in 2,000 tensors": (10, 10**6, 9, 0, PLAIN, "grpc"),
    "10 × 1M, masked": (10, 10**6, 21, 0, {}, "grpc"),
    "20 × 100k, masked, 10% dropping out": (
        20,
        10**5,
        11,
        0.1,
        {"secureAggregation": {"neighbours": 10}},
        "secagg",
    ),
    "100 × 100k, masked, 10% dropping out": (
        100,
        10**5,
        7,
        0.1,
        {"secureAggregation": {"neighbours": 10}},
        "secagg",
    ),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", default="", help="cases whose names have this")
    parser.add_argument("--alone", action="store_true", help="leave Flower out")
    parser.add_argument("--installed", action="store_true", help="do not build the wheel again")


def main(args: argparse.Namespace) -> None:
    prepare("torch", "flower", with_shoal=not args.installed)
    lines = []
    for name, (clients, params, iterations, dropout, spec, rival) in CASES.items():
        if args.only not in name:
            continue
        tensor = params // 2000 if "tensors" in name else 250_000
        words = [str(it) for it in (clients, params, iterations, dropout, tensor)]
        container = {"name": "main", "command": [f"{ENVS}/torch/bin/python", PEER, "shoal", *words]}
        own = {"replicas": clients, "template": {"spec": {"containers": [container]}}}
        head = {
            "apiVersion": "shoal.dev/v1alpha1",
            "kind": "FLInstance",
            "metadata": {"name": "fl"},
        }
        with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
            json.dump(
                head
                | {
                    "spec": spec
                    | {"iterations": iterations, "cohort": {"size": clients}, "clients": own}
                },
                file,
            )
            file.flush()
            entries = [Entry(name, [f"{ENVS}/torch/bin/shoal", "run", file.name], {})]
            entries += (
                []
                if args.alone
                else [Entry(rival, [f"{ENVS}/flower/bin/python", PEER, rival, *words], {})]
            )
            runs = [[rows_of(entry)[0] for entry in entries] for _ in range(args.rounds)]
        (ours, peak), (theirs, their_peak) = (
            [median(run[at][it] for run in runs) for it in ("seconds", "peak_mib")]
            for at in (0, -1)
        )
        peaks = [figure(their_peak) if rival == "grpc" else "", figure(peak)]
        lines.append([name, figure(theirs), f"{figure(ours)} ({theirs / ours:.1f}×)", *peaks])
    table(
        ["Clients × parameters", "Flower (s)", "Shoal", "Flower's server (MiB)", "Shoal's"], lines
    )
