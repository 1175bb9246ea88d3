"""From killing or freezing one of three workers to the end of the first step begun after it."""

import argparse
import os
import random
import re
import signal
import subprocess
import tempfile
import time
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
# The probe's gradient is as large as the rivals' model.
PROBE = ["--min=2", "--", str(BIN / "shoal-probe"), "--step-ms=25", "--len=50000"]
TORCHRUN = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=3"
TUNED = "--heartbeat_timeout_ms=25 --join_timeout_ms=100 --quorum_tick_ms=2"

JOBS = {
    "Shoal, elastic": [[*SHOAL, *PROBE]],
    "Shoal, elastic over TCP": [[*SHOAL, "--transport=tcp", *PROBE]],
    "torchft, tuned": [[*LIGHTHOUSE, *TUNED.split()]]
    + 3 * [[PYTHON, WORKER, "torchft", "5", "0.25"]],
    "torchft": [LIGHTHOUSE] + 3 * [[PYTHON, WORKER, "torchft", "100", "60"]],
    "Shoal, unchanged DDP": [[*SHOAL, "--", PYTHON, WORKER, "ddp"]],
    "torchrun": [[PYTHON, *TORCHRUN.split(), "--max-restarts=3", WORKER, "ddp"]],
}
CASES = [(name, signal.SIGKILL) for name in JOBS] + [("Shoal, elastic", signal.SIGSTOP)]


class Step(NamedTuple):
    size: int
    pid: int
    began: float
    ended: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", default="", help="cases whose names contain this")


def trial(commands: list[list[str]], fault: signal.Signals, folder: Path) -> tuple[float, float]:
    """The time to recover, and the time of a healthy step."""

    def steps() -> list[Step]:
        line = r"step \d+ of (\d+) by (\d+) from (\S+) to (\S+)\n"
        found = re.findall(line, (folder / "log").read_text())
        return [Step(int(size), int(pid), float(a), float(b)) for size, pid, a, b in found]

    with open(folder / "log", "a") as log:
        env = {**os.environ, **ENV}
        for command in commands:
            subprocess.Popen(command, env=env, cwd=folder, stdout=log, stderr=log)
    try:
        until(lambda: sum(step.size == 3 for step in steps()) > 200)
        healthy = steps()[-100:]
        time.sleep(random.uniform(0, 0.05))
        hit = time.monotonic()
        os.kill(random.choice(healthy).pid, fault)
        time.sleep(0.3)  # Reading the log would take a core from the recovery.
        ended = until(lambda: [step.ended for step in steps() if step.began > hit])
        return min(ended) - hit, median(step.ended - step.began for step in healthy)
    finally:
        end_everything()


def end_everything() -> None:
    assert os.getpid() == 1, "only in a namespace that holds nothing but this benchmark"
    os.kill(-1, signal.SIGKILL)
    try:
        while True:
            os.wait()
    except ChildProcessError:
        pass


def main(args: argparse.Namespace) -> None:
    prepare("torch")
    rows = []
    for name, fault in CASES:
        if args.only not in name:
            continue
        trials = []
        for _ in range(args.rounds):
            with tempfile.TemporaryDirectory() as folder:
                trials.append(trial(JOBS[name], fault, Path(folder)))
        gaps, step = [gap for gap, _ in trials], median(step for _, step in trials)
        times = [median(gaps), min(gaps), max(gaps), step]
        rows.append([name, fault.name, *(figure(time * 1e3) for time in times)])
    table(["Recovery (ms)", "Fault", "Median", "Least", "Most", "Healthy step"], rows)
