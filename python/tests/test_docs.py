"""Runs the Python of the README and the manual, as it is written there."""

import json
import re
import sys
from pathlib import Path

import pytest
from conftest import SHOAL
from federation import PLAIN

ROOT = Path(__file__).parents[2]

# The names that the examples leave to the reader. PyTorch is imported only where it is used.
PRELUDE = """
import numpy, safetensors.numpy, shoal

def ids_of(step): return numpy.arange(step, step + 8)
def gradients_of(rows): return numpy.ones_like(rows)

class MyNumPyClient:
    def get_parameters(self, config): return [numpy.zeros(2, "float32")]
    def fit(self, parameters, config): return [parameters[0] + 1], 1, {}
    def evaluate(self, parameters, config): return 0.5, 1, {}
"""
TORCH_PRELUDE = """
import torch

def Net(): return torch.nn.Linear(1, 1)
def score(batch): return 0.5
def train(model, epochs): return 0.25

model, loss_fn = Net(), torch.nn.functional.mse_loss
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
inputs = torch.arange(600) if LOOKS_UP else torch.randn(600, 1)
dataset = validation = data = test = torch.utils.data.TensorDataset(inputs, torch.randn(600, 1))
"""


def examples():
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        text = page.read_text()
        for block in re.finditer(r"^```(python|diff)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
            language, code = block.groups()
            if language == "diff":
                code = "\n".join(it[1:] for it in code.splitlines() if not it.startswith("-"))
            yield f"{page.name}:{len(text[: block.start()].splitlines()) + 1}", code


EXAMPLES = dict(examples())


def script(job, code):
    """The command that runs it."""
    prelude = PRELUDE
    if "shoal.torch" in code or "torch.save" in code:
        prelude += f"LOOKS_UP = {'Embedding' in code}" + TORCH_PRELUDE
    (job.folder / "example.py").write_text(prelude + code)
    return [sys.executable, "example.py"]


def run_as_job(job, code):
    flags = ["-n=2", "--max-restarts=0", "--report=status.json"]
    done = job.launch([SHOAL, "run", *flags, "--", *script(job, code)])
    assert done.returncode == 0, done.stdout
    return json.loads((job.folder / "status.json").read_text())


def having(*words, but=()):
    """The places of the examples that have all of `words`, and none of `but`."""
    places = [
        place
        for place, code in EXAMPLES.items()
        if all(it in code for it in words) and not any(it in code for it in but)
    ]
    assert places
    return places


@pytest.mark.parametrize("place", having(but=["shoal.federated", "load_file"]))
def test_a_program_runs_as_a_job(job, place):
    code = EXAMPLES[place]
    status = run_as_job(job, code)
    assert status["step"] > 0 or not re.search(r"\.(step|checkpoint)\(", code)


@pytest.mark.parametrize("place", having("shoal.federated"))
def test_a_client_takes_an_instance_to_its_end(instance, place):
    instance.start(1, 2, clientConfig={"epochs": "1"}, evaluation={}, **PLAIN).enroll("north")
    done = instance.launch(script(instance, EXAMPLES[place]))
    assert done.returncode == 0, done.stdout
    assert instance.process.wait(60) == 0
    status = instance.status()
    assert status["iteration"] == 2 and any(it.startswith("eval_") for it in status["metrics"])


@pytest.mark.parametrize("place", having("load_file"))
def test_an_exported_row_is_found(job, place):
    run_as_job(job, EXAMPLES[having('Table("items"')[0]])
    job.shoal("export job --local --out model")
    done = job.launch(script(job, EXAMPLES[place] + "assert row.shape == (16,) and row.max() < 0"))
    assert done.returncode == 0, done.stdout
