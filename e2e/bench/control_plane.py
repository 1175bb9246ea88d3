"""The operator at rest, under many jobs and under a large one. Needs the test cluster.

Pods have a scheduling gate, so that they are made and never run.
"""

import argparse
import base64
import json
import os
import re
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from statistics import median
from typing import Any

from common import BIN, figure, table, until
from pods import CLUSTER, KUBECTL, Json, job, kubectl

GATED = {
    "containers": [{"name": "main", "image": "busybox:lab", "command": ["true"]}],
    "schedulingGates": [{"name": "shoal.dev/never"}],
}
CASES = ["idle", "burst", "swarm"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", choices=CASES)
    parser.add_argument("--workers", type=int, default=1000, help="in the large job")


def get(words: str) -> Any:
    return json.loads(kubectl(f"get {words} -o json"))


def metrics(path: str, pattern: str) -> float:
    lines = kubectl(f"get --raw {path}/metrics").splitlines()
    return sum(float(line.split()[-1]) for line in lines if re.match(pattern, line))


def operator(pattern: str) -> float:
    return metrics("/api/v1/namespaces/shoal-system/services/shoal-operator:metrics/proxy", pattern)


def mebibytes() -> str:
    return figure(operator("process_resident_memory_bytes") / 2**20)


def restart() -> None:
    kubectl("-n shoal-system delete pods -l app.kubernetes.io/component=operator")
    kubectl("-n shoal-system rollout status deployment/shoal-operator")
    time.sleep(10)


@contextmanager
def namespace() -> Iterator[str]:
    name = f"bench-{time.time_ns()}"
    kubectl(f"create namespace {name}")
    until(lambda: kubectl(f"-n {name} get serviceaccounts -o name"))
    try:
        yield name
    finally:
        # This is much faster than the garbage collector.
        for group, kind in [
            ("apis/shoal.dev/v1alpha1", "trainingjobs"),
            ("apis/batch/v1", "jobs"),
            ("api/v1", "pods"),
        ]:
            kubectl(f"delete --raw /{group}/namespaces/{name}/{kind}")
        kubectl(f"delete namespace {name}")


def create(name: str, manifest: Json, count: int) -> None:
    """From eight clients at once, since one kubectl is slower than either controller."""
    items = [manifest | {"metadata": {"name": f"job-{number}"}} for number in range(count)]
    lists = [{"apiVersion": "v1", "kind": "List", "items": items[at::8]} for at in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(
            pool.map(
                lambda it: kubectl(f"-n {name} create --validate=false -f -", it), lists[:count]
            )
        )


@contextmanager
def awaiting_pods(name: str, count: int) -> Iterator[None]:
    words = f"-n {name} get pods --watch -o name".split()
    with subprocess.Popen([*KUBECTL, *words], stdout=subprocess.PIPE) as watch:
        try:
            yield
            seen = set()
            for line in watch.stdout or []:
                seen.add(line)
                if len(seen) == count:
                    return
            raise RuntimeError("the watch has ended")
        finally:
            watch.kill()


def await_phase(name: str, phase: str, count: int) -> None:
    until(lambda: kubectl(f"-n {name} get tj").count(f" {phase}   ") >= count)


def idle(_: argparse.Namespace) -> None:
    suspended, finished = (
        job(True, GATED),
        job(True, {"containers": [{"command": ["torchrun", "--standalone"]}]}),
    )
    suspended["spec"]["suspend"] = True
    writes = r'apiserver_request_total.*resource="(trainingjobs|pods|secrets|networkpolicies|poddisruptionbudgets)".*verb="(POST|PUT|PATCH|APPLY|DELETE)"'
    restart()
    with namespace() as first, namespace() as second:
        for name, manifest, phase in [
            (first, suspended, "Suspended"),
            (second, finished, "Failed"),
        ]:
            create(name, manifest, 500)
            await_phase(name, phase, 500)
        time.sleep(15)
        before = (
            metrics("", writes),
            operator("shoal_store_seconds_count"),
            operator("process_cpu_seconds"),
        )
        time.sleep(30)
        after = (
            metrics("", writes),
            operator("shoal_store_seconds_count"),
            operator("process_cpu_seconds"),
        )
        cells = [f"{late - early:.3g}" for early, late in zip(before, after, strict=True)]
        table(
            ["1,000 jobs at rest, for 30 s: API writes", "Calls to etcd", "CPU (s)", "MiB"],
            [[*cells, mebibytes()]],
        )


def burst(args: argparse.Namespace) -> None:
    seconds: dict[bool, list[float]] = {False: [], True: []}
    for is_shoal in [False, True] * args.rounds:
        with namespace() as name:
            with awaiting_pods(name, 800):
                start = time.monotonic()
                create(name, job(is_shoal, GATED), 200)
            seconds[is_shoal].append(time.monotonic() - start)
    table(
        ["200 jobs of 4 pods (s): Indexed Jobs", "TrainingJobs"],
        [[figure(median(it)) for it in seconds.values()]],
    )


def swarm(args: argparse.Namespace) -> None:
    manifest = job(True, GATED)
    manifest["spec"]["workers"]["replicas"] = args.workers
    manifest["spec"]["failurePolicy"] = {"maxRestarts": 999, "backoffSeconds": 0}
    restart()
    with namespace() as name:
        with awaiting_pods(name, args.workers):
            create(name, manifest, 1)
        pods = kubectl(f"-n {name} get pods -o jsonpath={{.items[*].metadata.name}}").split()
        env = {
            it["name"]: it.get("value", "")
            for it in get(f"-n {name} pod {pods[0]}")["spec"]["containers"][0]["env"]
        }
        env["SHOAL_KEY"] = base64.b64decode(
            get(f"-n {name} secrets")["items"][0]["data"]["key"]
        ).decode()
        env["SHOAL_CONTROL"] = (
            get("-n shoal-system service shoal-operator")["spec"]["clusterIP"] + ":7443"
        )
        command = [
            CLUSTER,
            "exec",
            "prlimit",
            f"--nofile={args.workers + 999}",
            str(BIN / "shoal-swarm"),
            "--idle=15",
            f"--deaths={3 * args.rounds}",
            *pods,
        ]
        with subprocess.Popen(
            command, env=os.environ | env, stdout=subprocess.PIPE, text=True
        ) as agents:
            lines: Iterator[str] = iter(agents.stdout or [])
            next(lines)
            time.sleep(3)
            before = operator("process_cpu_seconds")
            time.sleep(10)
            cores, memory = (operator("process_cpu_seconds") - before) / 10, mebibytes()
            times = [1000 * float(line) for line in lines]
        cells = [
            str(args.workers),
            figure(median(times)),
            figure(max(times)),
            figure(cores),
            memory,
        ]
        table(["Workers", "A death to all (ms)", "Longest", "Cores when healthy", "MiB"], [cells])


def main(args: argparse.Namespace) -> None:
    for name, case in zip(CASES, [idle, burst, swarm], strict=True):
        if args.only in (None, name):
            case(args)
