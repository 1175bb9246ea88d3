"""From killing or freezing one of three workers to the end of the first step begun after it."""

import argparse
import json
import os
import random
import re
import signal
import subprocess
import tempfile
import time
from bisect import bisect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple

from common import BIN, ENVS, HERE, figure, prepare, table, until

PYTHON, WORKER = f"{ENVS}/torch/bin/python", str(HERE / "torch_worker.py")
LIGHTHOUSE = [f"{ENVS}/torch/bin/torchft_lighthouse", "--bind=127.0.0.1:29510", "--min_replicas=2"]
ENV = {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "TORCHFT_LIGHTHOUSE": "http://127.0.0.1:29510",
}
SHOAL = [str(BIN / "shoal"), "run", "-n", "3"]
TRAINER = ["--", PYTHON, WORKER, "trainer"]
AGAIN = ["sh", "-c", 'while :; do "$@"; done', "sh"]
TORCHRUN = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=3"
TUNED = "--heartbeat_timeout_ms=25 --join_timeout_ms=100 --quorum_tick_ms=2"

TORCHFT = [PYTHON, WORKER, "torchft"]

JOBS = {
    "Trainer": [[*SHOAL, "--min=2", *TRAINER]],
    "Trainer over TCP": [[*SHOAL, "--min=2", "--transport=tcp", *TRAINER]],
    "Trainer with a standby": [[*SHOAL, "--standbys=1", *TRAINER]],
    "torchft, tuned": [[*LIGHTHOUSE, *TUNED.split()]] + 3 * [[*AGAIN, *TORCHFT, "5", "0.25"]],
    "torchft": [LIGHTHOUSE] + 3 * [[*AGAIN, *TORCHFT, "100", "60"]],
    "Shoal, unchanged DDP": [[*SHOAL, "--", PYTHON, WORKER, "ddp"]],
    "torchrun": [[PYTHON, *TORCHRUN.split(), "--max-restarts=3", WORKER, "ddp"]],
}
CASES = [(name, signal.SIGKILL) for name in JOBS] + [("Trainer", signal.SIGSTOP)]
KILLS, KILL_EVERY = 3, 15


class Step(NamedTuple):
    number: int
    size: int
    pid: int
    began: float
    ended: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", default="", help="cases whose names match this")
    parser.add_argument(
        "--repeated", action="store_true", help="count steps with a kill every 15 s"
    )
    parser.add_argument("--chart", type=Path, help="with --repeated, draw them in this SVG file")
    parser.add_argument("--installed", action="store_true", help="do not build the wheel again")


@contextmanager
def running(commands: list[list[str]]) -> Iterator[Callable[[], list[Step]]]:
    """Gives a function that lists the steps so far, once the job is well under way."""
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "a") as log:

        def steps() -> list[Step]:
            line = r"step (\d+) of (\d+) by (\d+) from (\S+) to (\S+)\n"
            found = re.findall(line, Path(log.name).read_text())
            return [
                Step(int(n), int(size), int(pid), float(a), float(b))
                for n, size, pid, a, b in found
            ]

        for command in commands:
            subprocess.Popen(command, env=os.environ | ENV, cwd=folder, stdout=log, stderr=log)
        try:
            until(lambda: sum(step.size == 3 for step in steps()) > 300)
            yield steps
        finally:
            end_everything()


def trial(commands: list[list[str]], fault: signal.Signals) -> tuple[float, float]:
    """The time to recover, and the time of a healthy step."""
    with running(commands) as steps:
        healthy = steps()[-100:]
        time.sleep(random.uniform(0.05, 0.1))
        hit = time.monotonic()
        os.kill(random.choice(healthy).pid, fault)
        time.sleep(0.3)  # Reading the log would take a core from the recovery.
        ended = until(lambda: [step.ended for step in steps() if step.began > hit])
        return min(ended) - hit, median(step.ended - step.began for step in healthy)


def progress(commands: list[list[str]]) -> list[int]:
    """The step that the job has reached, ten times a second. The first period has no failure."""
    with running(commands) as steps:
        start = time.monotonic()
        for _ in range(KILLS):
            time.sleep(KILL_EVERY)
            os.kill(random.choice(steps()[-3:]).pid, signal.SIGKILL)
        time.sleep(KILL_EVERY)
        all_steps = sorted(steps(), key=lambda step: step.ended)
    moments = (start + tick / 10 for tick in range((KILLS + 1) * KILL_EVERY * 10 + 1))
    latest = (bisect(all_steps, at, key=lambda step: step.ended) - 1 for at in moments)
    numbers = [all_steps[at].number for at in latest]
    return [number - numbers[0] for number in numbers]


def repeated(names: list[str], chart: Path | None) -> None:
    curves, rows = {name: progress(JOBS[name]) for name in names}, []
    for name, curve in curves.items():
        calm = curve[KILL_EVERY * 10] / KILL_EVERY
        stormy = (curve[-1] - curve[KILL_EVERY * 10]) / (KILLS * KILL_EVERY)
        rows.append([name, figure(calm), figure(stormy), f"{stormy / calm:.1%}"])
    table(["Steps a second", "No failures", "A kill every 15 s", "Kept"], rows)
    if chart:
        kills = [KILL_EVERY * (1 + kill) for kill in range(KILLS)]
        data = json.dumps({"curves": curves, "kills": kills})
        subprocess.run([PYTHON, HERE / "chart.py", chart], input=data, text=True, check=True)


def end_everything() -> None:
    assert os.getpid() == 1, "only in a namespace that holds nothing but this benchmark"
    os.kill(-1, signal.SIGKILL)
    try:
        while True:
            os.wait()
    except ChildProcessError:
        pass


def main(args: argparse.Namespace) -> None:
    prepare("torch", with_shoal=not args.installed)
    cases, rows = [case for case in CASES if re.search(args.only, case[0])], []
    if args.repeated:
        return repeated(list(dict(cases)), args.chart)
    for name, fault in cases:
        trials = [trial(JOBS[name], fault) for _ in range(args.rounds)]
        gaps, step = [gap for gap, _ in trials], median(step for _, step in trials)
        times = [median(gaps), min(gaps), max(gaps), step]
        rows.append([name, fault.name, *(figure(time * 1e3) for time in times)])
    table(["Recovery (ms)", "Fault", "Median", "Least", "Most", "Healthy step"], rows)
