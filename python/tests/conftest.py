"""Runs functions of the test modules as jobs, under the installed `shoal` command."""

import inspect
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SHOAL = Path(os.getenv("SHOAL_E2E_COMMAND") or Path(sys.executable).with_name("shoal"))


class Job:
    def __init__(self, folder):
        self.folder = folder
        self.env = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "OMP_NUM_THREADS": "1"}

    def command(self, function, *arguments):
        """Calls a function of a test module."""
        path = Path(inspect.getfile(function))
        call = f"import {path.stem}; {path.stem}.{function.__name__}(*{arguments!r})"
        return [
            sys.executable,
            "-c",
            f"import sys; sys.path.insert(0, {str(path.parent)!r}); {call}",
        ]

    def launch(self, command):
        env = os.environ | self.env
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.run(command, cwd=self.folder, env=env, timeout=600, check=False, **pipes)

    def shoal(self, words):
        done = self.launch([SHOAL, *words.split()])
        assert done.returncode == 0, done.stdout
        return done.stdout

    def run(self, flags, function, *arguments, faults=""):
        """Returns the job's output and its final status."""
        self.env["SHOAL_FAULTS"] = faults
        return self._run([*flags.split(), "--", *self.command(function, *arguments)])

    def apply(self, spec, function, *arguments):
        """Like `run`, from a manifest's spec that lacks only the template."""
        container = {"name": "main", "command": self.command(function, *arguments)}
        spec["workers"]["template"] = {"spec": {"containers": [container]}}
        head = {"apiVersion": "shoal.dev/v1alpha1", "kind": "TrainingJob"}
        (self.folder / "job.json").write_text(
            json.dumps(head | {"metadata": {"name": "job"}, "spec": spec})
        )
        return self._run(["job.json"])

    def _run(self, words):
        done = self.launch([SHOAL, "run", "--report=status.json", *words])
        return done.stdout, json.loads((self.folder / "status.json").read_text())

    def survives(self, flags, faults, function, *arguments):
        """Returns the final status, once every fault has struck."""
        output, status = self.run(flags, function, *arguments, faults=faults)
        assert status["phase"] == "Succeeded" and "Traceback" not in output, output
        assert len(list(self.folder.glob(".shoal/job/latest/fault-*"))) > faults.count(";"), output
        return status

    def passes(self, flags, function, *arguments):
        output, status = self.run(f"--max-restarts=0 {flags}", function, *arguments)
        assert status["phase"] == "Succeeded", output
        return output


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


@pytest.fixture
def instance(tmp_path):
    from federation import Instance

    yield (own := Instance(tmp_path))
    own.stop()


@pytest.fixture(scope="session")
def simulation(tmp_path_factory):
    from gpus import build_simulation

    return build_simulation(tmp_path_factory.mktemp("simulation"))


@pytest.fixture
def simulated(job, simulation):
    """A job with one simulated GPU."""
    job.env |= simulation
    return job


@pytest.fixture
def on_gpu(job, request):
    """A job on this machine's GPUs if SHOAL_E2E_GPU is set, and otherwise on a simulated one."""
    return job if os.getenv("SHOAL_E2E_GPU") else request.getfixturevalue("simulated")
