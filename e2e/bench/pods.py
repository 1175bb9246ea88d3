"""Starting and replacing pods beside an Indexed Job, and losing a node. Needs the test cluster.

A worker counts as running once it has made a file in a folder that all nodes share.
"""

import argparse
import json
import re
import subprocess
import tempfile
import time
from datetime import datetime
from pathlib import Path
from statistics import median
from typing import Any

from common import HERE, figure, table, until

CLUSTER = str(HERE.parent / "cluster")
KUBECTL = [CLUSTER, "exec", "kubectl"]
SCRIPT = (
    'trap "exit 143" TERM; : >"/started/$(cat /proc/sys/kernel/random/uuid)"; sleep 9999 & wait'
)
Json = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--no-power-cut", action="store_true")


def kubectl(words: str, manifest: Json | None = None) -> str:
    text = json.dumps(manifest) if manifest else ""
    command = [*KUBECTL, *words.split()]
    return subprocess.run(command, input=text, text=True, capture_output=True, check=True).stdout


def job(is_shoal: bool, pod: Json) -> Json:
    template = {"metadata": {"labels": {"bench": "pods"}}, "spec": pod | {"restartPolicy": "Never"}}
    if is_shoal:
        kind = {"apiVersion": "shoal.dev/v1alpha1", "kind": "TrainingJob"}
        spec: Json = {"workers": {"replicas": 4, "minReplicas": 2, "template": template}}
    else:
        kind = {"apiVersion": "batch/v1", "kind": "Job"}
        spec = {"completionMode": "Indexed", "completions": 4, "parallelism": 4}
        spec["template"] = template
    return kind | {"metadata": {"name": "bench"}, "spec": spec}


def pods() -> list[Json]:
    items: list[Json] = json.loads(kubectl("get pods -l bench=pods -o json"))["items"]
    return items


def remove(manifest: Json) -> None:
    kubectl("delete -f -", manifest)
    until(lambda: not pods())


def start_and_replace(is_shoal: bool, image: str, folder: Path) -> tuple[float, float, float]:
    """Seconds to four running workers, to four pods shown as Running, and to a replacement."""
    folder.chmod(0o777)
    mount = {"name": "started", "mountPath": "/started"}
    main = {"name": "main", "image": image, "command": ["sh", "-c", SCRIPT]}
    volume = {"name": "started", "hostPath": {"path": str(folder)}}
    manifest = job(
        is_shoal, {"containers": [main | {"volumeMounts": [mount]}], "volumes": [volume]}
    )

    def since(start: float, starts: int) -> float:
        until(lambda: len(list(folder.iterdir())) >= starts)
        return max(file.stat().st_mtime for file in folder.iterdir()) - start

    applied = time.time()
    kubectl("apply -f -", manifest)
    try:
        started = since(applied, 4)
        kubectl("wait pods -l bench=pods --for=jsonpath={.status.phase}=Running")
        shown, victim = time.time() - applied, pods()[1]["metadata"]["name"]
        time.sleep(2)
        deleted = time.time()
        kubectl(f"delete pod {victim} --wait=false")
        # Shoal starts this program again in all four pods, and none before the new one is there.
        return started, shown, since(deleted, 8 if is_shoal else 5)
    finally:
        remove(manifest)


def power_cut() -> float:
    """Seconds from the survivors' last step with the node to the end of their first without."""
    command = ["shoal", "workload", "classify", "--epochs=9999", "--pause-ms=25", "--log-steps"]
    spread = {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname"}
    spread |= {"whenUnsatisfiable": "DoNotSchedule"}
    spread |= {"labelSelector": {"matchLabels": {"bench": "pods"}}}
    pod = {"containers": [{"command": command}], "topologySpreadConstraints": [spread]}
    manifest = job(True, pod)
    kubectl("apply -f -", manifest)
    try:
        kubectl("wait trainingjob/bench --for=jsonpath={.status.readyWorkers}=4 --timeout=2m")
        kept = next(pod for pod in pods() if pod["spec"]["nodeName"] == "node1")["metadata"]["name"]
        time.sleep(5)
        subprocess.run([CLUSTER, "node", "stop", "2"], check=True)
        kubectl("wait trainingjob/bench --for=jsonpath={.status.recoveries}=1 --timeout=2m")
        time.sleep(1)
        log = kubectl(f"logs {kept} --timestamps")
        before, after = (re.findall(rf"(\S+) step \d+ on {size} ", log) for size in (4, 2))
        gap = datetime.fromisoformat(after[1]) - datetime.fromisoformat(before[-1])
        return gap.total_seconds()
    finally:
        subprocess.run([CLUSTER, "node", "start", "2"], check=True)
        remove(manifest)


def main(args: argparse.Namespace) -> None:
    cases = {
        "Indexed Job": (False, "busybox:lab"),
        "TrainingJob, in another image": (True, "busybox:lab"),
        "TrainingJob, in Shoal's image": (True, ""),
    }
    trials: dict[str, list[tuple[float, float, float]]] = {name: [] for name in cases}
    for _ in range(args.rounds):
        for name, (is_shoal, image) in cases.items():
            with tempfile.TemporaryDirectory() as folder:
                trials[name].append(start_and_replace(is_shoal, image, Path(folder)))
    table(
        ["Seconds", "Apply to 4 running workers", "to 4 Running pods", "Delete to a replacement"],
        [
            [name, *(figure(median(column)) for column in zip(*rows, strict=True))]
            for name, rows in trials.items()
        ],
    )
    if not args.no_power_cut:
        gaps = ", ".join(figure(power_cut()) for _ in range(args.rounds))
        print(f"A node's power cut to the end of the next step: {gaps} s")
