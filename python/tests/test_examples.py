import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import SHOAL

EXAMPLES = Path(__file__).parents[2] / "examples"


def losses(output):
    return {
        int(step): (int(size), float(loss))
        for step, size, loss in re.findall(r"step (\d+) on (\d+) workers: loss (\S+)", output)
    }


def test_the_fine_tune_has_one_processes_losses_through_a_kill_and_a_resize(job):
    command = [sys.executable, EXAMPLES / "finetune.py", "--steps=6", "--batch-size=12"]
    alone = losses(job.launch(command).stdout)
    faults = "SHOAL_FAULTS=rank=0,step=2,call=5"
    run = [SHOAL, "run", "-n", "3", "--min", "1", "--", "env", faults, *command]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(run, cwd=job.folder, **pipes) as process:
        output = ""
        for line in process.stdout:
            output += line
            if "step 3 on" in line:
                job.shoal("scale job --local --workers 1")
    together = losses(output)
    assert process.returncode == 0 and "killed by signal 9" in output, output
    assert {size for size, _ in together.values()} == {1, 2, 3} and len(alone) == 6
    assert [it[1] for it in together.values()] == pytest.approx(
        [it[1] for it in alone.values()], rel=1e-4
    )


def test_the_click_model_learns_from_its_tables(job):
    flags = ["-n", "2", "--servers", "2", "--report=status.json"]
    done = job.launch([SHOAL, "run", *flags, "--", sys.executable, EXAMPLES / "dlrm.py"])
    assert done.returncode == 0, done.stdout
    status = json.loads((job.folder / "status.json").read_text())
    # The numbers alone give 0.58.
    assert status["metrics"]["accuracy"] > 0.72 and status["embedding"]["rows"] > 100_000
