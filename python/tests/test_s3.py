"""Checkpoints in a real S3 server: SeaweedFS, on loopback."""

import contextlib
import json
import os
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import shoal

KEYS = {"AWS_ACCESS_KEY_ID": "tests", "AWS_SECRET_ACCESS_KEY": "not-a-secret"}
PORTS = ["master", "volume", "filer", "s3"]


def until(holds):
    deadline = time.monotonic() + 180
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def answers(url, method="GET", data=None):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with contextlib.suppress(OSError):
        return opener.open(urllib.request.Request(url, data, method=method), timeout=30).read()


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """The URLs of S3 and of the files behind it. It has the bucket `jobs`."""
    folder = tmp_path_factory.mktemp("s3")
    credentials = [dict(zip(["accessKey", "secretKey"], KEYS.values(), strict=True))]
    identity = {"name": "tests", "credentials": credentials, "actions": ["Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    with contextlib.ExitStack() as stack:
        names = [f"{part}.port{kind}" for part in PORTS for kind in ("", ".grpc")]
        ports = {
            name: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for name in names
        }
    flags = "-dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -s3 -s3.config=s3.json -s3.port.iceberg=0"
    flags += " -master.volumeSizeLimitMB=256 -master.electionTimeout=1s -volume.max=20 -volume.minFreeSpace=0"
    command = [
        os.environ["SHOAL_E2E_WEED"],
        "server",
        *flags.split(),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    with (
        open(folder / "log", "w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server,
    ):
        try:
            endpoint, files = (
                f"http://127.0.0.1:{ports[part + '.port']}" for part in ("s3", "filer")
            )
            until(lambda: answers(f"{files}/buckets/jobs/probe", "PUT", bytes(9999)))
            until(lambda: answers(f"{endpoint}/status") is not None)
            yield endpoint, files
        finally:
            server.kill()


def counting(steps):
    def train(world):
        version, model, _ = world.load_checkpoint()
        world.print("from", version)
        # Large enough to go up in parts.
        model = model or {"sums": np.zeros(5_000_000)}
        for step in range(version, steps):
            world.allreduce(share := np.array([step / world.size]))
            model["sums"] += share
            world.checkpoint(model, lazy=True)

    shoal.run(train)


def spec(endpoint, bucket="jobs", **checkpoint):
    storage = {"uri": f"s3://{bucket}/a team", "endpoint": endpoint, "region": "us-east-1"}
    return {"workers": {"replicas": 2}, "storage": storage, "checkpoint": checkpoint}


def test_a_job_saves_resumes_and_exports(job, s3):
    # A death leaves too few workers, so step 2 is saved too.
    job.env |= KEYS | {"SHOAL_FAULTS": "rank=1,step=3"}
    output, status = job.apply(spec(s3[0], keep=1), counting, 10)
    assert status["phase"] == "Succeeded" and status["lastCheckpoint"]["step"] == 10, output
    uri = status["lastCheckpoint"]["uri"]
    folder = f"{s3[1]}/buckets/{uri[5:].rsplit('/', 1)[0].replace(' ', '%20')}"
    assert answers(f"{folder}/{uri.rsplit('/', 1)[1]}/manifest.json")
    assert "000001" not in uri and not answers(f"{folder}/000001-step-2/state.safetensors")
    output, status = job.apply(spec(s3[0], resumeFrom=uri), counting, 20)
    assert output.count("] from 10") == 2 and status["phase"] == "Succeeded", output
    job.shoal("export job --local --out .")
    assert (safetensors.numpy.load_file(job.folder / "model.safetensors")["sums"] == 190).all()


def waiting_for_a_bucket(files):
    def train(world):
        for step in range(world.version, 10**9):
            status = json.loads(Path(".shoal/job/latest/job.json").read_text())["status"]
            if "AccessDenied" in status.get("storageError", "") or "NoSuchBucket" in status.get(
                "storageError", ""
            ):
                answers(f"{files}/buckets/late/probe", "PUT", b"x")
            world.allreduce(is_saved := np.array("lastCheckpoint" in status))
            if is_saved:
                return
            world.checkpoint(step)
            time.sleep(0.02)

    shoal.run(train)


def test_training_goes_on_while_s3_refuses_and_the_status_says_why(job, s3):
    job.env |= KEYS
    output, status = job.apply(spec(s3[0], "late", everySeconds=1), waiting_for_a_bucket, s3[1])
    assert status["phase"] == "Succeeded" and "storageError" not in status, output
    assert "Cannot write a checkpoint to s3://late/a team/job-" in output
