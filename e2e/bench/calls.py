"""Every kind of call through torch.distributed beside Gloo, on loopback or over a slow link."""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

import links
from common import ENVS, HERE, figure, prepare, table
from contest import Entry, rows_of, spelled
from python_calls import BACKENDS, MEET, QUIET

CALLS = [
    *(f"all_reduce {dtype}" for dtype in ["float32", "bfloat16", "float16", "int64"]),
    *["broadcast", "reduce", "all_gather", "reduce_scatter", "all_to_all", "send"],
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--link", choices=links.KINDS, help="give each rank a host behind one")
    parser.add_argument("--ranks", type=int, default=2, help="an even number")
    parser.add_argument("--calls", nargs="+", choices=CALLS, default=CALLS)
    parser.add_argument("--bytes", nargs="+", type=int, default=[4 << 10, 256 << 10, 4 << 20])
    parser.add_argument("--installed", action="store_true", help="do not build the wheel again")


def entries(args: argparse.Namespace, hosts: list[str]) -> list[Entry]:
    """Each of `hosts` is what goes before a rank's command."""
    script = "".join(f'RANK={rank} {host} "$@" & ' for rank, host in enumerate(hosts)) + "wait"
    cases = [f"{call}:{size}" for call in args.calls for size in args.bytes]
    program = ["sh", "-c", script, "sh", f"{ENVS}/torch/bin/python", str(HERE / "torch_rank.py")]
    env = MEET | QUIET | {"WORLD_SIZE": str(args.ranks)} | (links.ENV if args.link else {})
    return [
        Entry(
            name, [*program, "gloo" if it == "gloo" else "shoal", *cases], env | own, it == "gloo"
        )
        for name, (it, own) in BACKENDS.items()
        if not (args.link and name == "Shoal, one host")
    ]


def main(args: argparse.Namespace) -> None:
    prepare("torch", with_shoal=not args.installed)
    times: dict[tuple[str, str, int], list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        hosts = links.make(args.link, args.ranks, Path(scratch)) if args.link else [""] * args.ranks
        found = entries(args, hosts)
        for entry in found * args.rounds:
            for row in rows_of(entry):
                times[str(entry.name), row["op"], row["bytes"]].append(row["median_us"])
    ours = [str(entry.name) for entry in found if not entry.is_rival]
    lines = []
    for call in args.calls:
        best = [
            min(median(times[str(entry.name), call, size]) for entry in found if entry.is_rival)
            for size in args.bytes
        ]
        ratios = [
            [
                gloo / median(times[name, call, size])
                for size, gloo in zip(args.bytes, best, strict=True)
            ]
            for name in ours
        ]
        cells = [
            " / ".join(f"{ratio:.2g}" if ratio < 10 else f"{ratio:.0f}" for ratio in row) + "×"
            for row in ratios
        ]
        lines.append([call, " / ".join(map(figure, best)), *cells])
    title = f"{args.ranks} ranks, {args.link or 'loopback'}: {' / '.join(map(spelled, args.bytes))}"
    table([title, "Gloo (µs)", *ours], lines)
