"""Runs an FLInstance under `shoal run`, with its clients as threads of the test."""

import json
import os
import subprocess
import threading
import time
from concurrent.futures import Future

import safetensors.numpy
from conftest import SHOAL, Job
from shoal import federated

PLAIN = {"secureAggregation": {"enabled": False}}


def until(found):
    deadline = time.monotonic() + float(os.environ.get("SHOAL_E2E_PATIENCE", "180"))
    while not (value := found()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


def in_background(work):
    """A client waits for ever, so its thread must not keep a failed test alive."""
    future = Future()

    def run():
        try:
            future.set_result(work())
        except BaseException as error:  # noqa: BLE001
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class Instance(Job):
    def __init__(self, folder):
        super().__init__(folder)
        self.process = None

    def start(self, size, iterations=3, flags=(), **spec):
        spec["cohort"] = {"size": size, "minUpdates": size} | spec.get("cohort", {})
        head = {
            "apiVersion": "shoal.dev/v1alpha1",
            "kind": "FLInstance",
            "metadata": {"name": "fl"},
        }
        (self.folder / "fl.json").write_text(
            json.dumps(head | {"spec": spec | {"iterations": iterations}})
        )
        command = ["env", *map("=".join, self.env.items()), SHOAL, "run", "fl.json", *flags]
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)
        until(lambda: self.process.poll() is not None or self.status().get("phase") == "Running")
        return self

    def log(self):
        return (self.folder / "log").read_text()

    def status(self):
        path = self.folder / ".shoal/fl/latest/job.json"
        return json.loads(path.read_text()).get("status", {}) if path.exists() else {}

    def enroll(self, name):
        if not (self.folder / f"{name}.shoal").exists():
            self.shoal(f"enroll fl --local --client {name} --out {name}.shoal")
        return self.folder / f"{name}.shoal"

    def client(self, name, initial, answer, **options):
        """A future of the final model. `answer` gets every other task."""
        tasks = federated.connect(self.enroll(name), initial, **options)

        def work():
            for task in tasks:
                if task.kind != "final":
                    answer(task)
            return task.weights

        return in_background(work)

    def clients(self, count, initial, answer, **options):
        """Runs them to the end, with `answer(number, task)`, and returns the final model."""
        make = initial if callable(initial) else lambda: initial
        futures = [
            self.client(f"site{n}", make(), lambda task, n=n: answer(n, task), **options)
            for n in range(count)
        ]
        return self.finish(futures)[0]

    def finish(self, futures):
        until(
            lambda: (
                all(it.done() for it in futures)
                or any(it.done() and it.exception() for it in futures)
            )
        )
        for it in futures:
            assert not it.done() or it.result() is not None
        assert self.process.wait(60) == 0, self.log()
        return [it.result() for it in futures]

    def export(self, flags=""):
        self.shoal(f"export fl --local --out out {flags}")
        out = self.folder / "out"
        return safetensors.numpy.load_file(out / "model.safetensors"), json.loads(
            (out / "metrics.json").read_text()
        )

    def stop(self):
        if self.process and self.process.poll() is None:
            self.process.kill()
        print(self.log())
