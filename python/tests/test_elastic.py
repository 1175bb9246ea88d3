"""The Trainer in jobs whose workers die."""

import os
import sys

import pytest
import safetensors.torch
import shoal
import torch
from torch import nn
from torch.utils.data import TensorDataset


def samples(count):
    x = torch.randn(count, 16, generator=torch.Generator().manual_seed(count))
    return TensorDataset(x, x[:, :1].sin())


class Noisy:
    def __len__(self):
        return 100

    def __getitem__(self, row):
        x, y = samples(100)[row]
        return x + 0.1 * torch.randn(16), y


def train(out, is_random, epochs=3):
    # Rank 0's weights become everyone's.
    torch.manual_seed(int(os.getenv("SHOAL_INDEX", "0")))
    middle = [nn.BatchNorm1d(1100), nn.Dropout()] if is_random else []
    model = nn.Sequential(
        nn.Linear(16, 1100), *middle, nn.Tanh(), nn.Linear(1100, 1000), nn.Linear(1000, 1)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.002, momentum=0.9)
    state = {
        "plateau": torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.3),
        "scores": [],
    }
    trainer = shoal.torch.Trainer(model, optimizer, clip_norm=1, state=state)

    def score(batch):
        return (model(batch[0]) - batch[1]).square().mean().item()

    # With 98 samples a pass ends in a batch of two, so a third worker has none.
    data = Noisy() if is_random else samples(98)
    for _ in range(epochs):
        for x, y in trainer.batches(data, 12 + 8 * is_random, num_workers=int(is_random)):
            loss = (model(x) - y).square().mean()
            loss.backward()
            trainer.report(loss=loss)
            if trainer.step() and trainer.steps % 3 == 0:
                state["scores"].append(trainer.evaluate(score, samples(30), 8))
        state["plateau"].step(sum(trainer.evaluate(score, samples(30), 8)))
    trainer.once(
        lambda: torch.save(
            [model.state_dict(), state["scores"], optimizer.param_groups[0]["lr"]], out
        )
    )


def test_at_a_fixed_size_deaths_change_no_bit_despite_dropout_and_batch_norm(job):
    job.passes("-n 2 --transport=tcp", train, "calm.pt", True)
    # Among the gradients, within an evaluation, between two loops, and in `once`.
    faults = "rank=0,step=3,call=3;rank=1,step=7,call=2;rank=1,step=11,call=2;rank=0,step=16,call=8"
    status = job.survives("-n 2 --standbys 1 --transport=tcp", faults, train, "stormy.pt", True)
    calm, stormy = (torch.load(job.folder / name) for name in ["calm.pt", "stormy.pt"])
    torch.testing.assert_close(stormy, calm, rtol=0, atol=0)
    assert status["lostSteps"] <= 4 and status["step"] == 15 and status["metrics"]["loss"] > 0
    job.shoal("export job --local --out .")
    torch.testing.assert_close(
        safetensors.torch.load_file(job.folder / "model.safetensors"), dict(calm[0]), rtol=0, atol=0
    )


def test_shrinking_and_resuming_at_another_size_for_longer_match_one_process(job):
    assert job.launch(job.command(train, "alone.pt", False, 3)).returncode == 0
    job.survives(
        "-n 3 --min 1",
        "rank=1,step=12,call=3;rank=0,step=15,call=5",
        train,
        "some.pt",
        False,
        2,
    )
    job.passes("-n 2 --resume", train, "all.pt", False, 3)
    torch.testing.assert_close(
        torch.load(job.folder / "all.pt"), torch.load(job.folder / "alone.pt"), rtol=1e-4, atol=1e-5
    )


def irregular():
    """Buckets have set off by the time that these steps turn out to be unusual."""
    results = []
    for is_alone in [True, False]:
        torch.manual_seed(0)
        model = nn.Linear(16, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        trainer = None if is_alone else shoal.torch.Trainer(model, optimizer)
        data = samples(48)
        for x, _ in (
            [data[at : at + 8] for at in range(0, 48, 8)]
            if is_alone
            else trainer.batches(data, 8, shuffle=False)
        ):
            for _ in range(2 if x[0, 0] in data.tensors[0][24:32, 0] else 1):
                model(x).square().mean().backward()
            trainer.step() if trainer else (optimizer.step(), optimizer.zero_grad())
        results.append(model.weight)
    torch.testing.assert_close(*results)


def test_a_second_backward_pass_after_the_buckets_left_has_the_step_redone(job):
    job.passes("-n 2 --transport=tcp", irregular)


def faulty(kind):
    index = int(os.environ["SHOAL_INDEX"])
    model = nn.Linear(16, 1 + (kind == "shape") * index)
    trainer = shoal.torch.Trainer(model, torch.optim.SGD(model.parameters()))
    for x, _ in trainer.batches(samples(48), 8, shuffle=False):
        if kind == "sample" and samples(48)[30][0][0] in x:
            raise ValueError("a bad sample")
        if kind == "exit" and trainer.steps == 3 and index == 1 and not os.path.exists("left"):
            open("left", "w").close()
            sys.exit(3)
        model(x).sum().backward()
        trainer.step()


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        (
            "shape",
            "weight is torch.float32 of shape (2, 16) here, and torch.float32 of shape (1, 16) there",
        ),
        (
            "sample",
            "after step 3, and maxRestarts (1) is spent. Its last line: ValueError: a bad sample",
        ),
    ],
)
def test_a_lasting_fault_fails_the_job_with_its_cause(job, kind, words):
    output, status = job.run("-n 2 --max-restarts=1", faulty, kind)
    assert status["phase"] == "Failed" and words in status["message"], output


def test_a_worker_that_exits_within_a_step_takes_no_other_along(job):
    output, status = job.run("-n 2", faulty, "exit")
    assert (status["phase"], status["restarts"]) == ("Succeeded", 1), output
    assert not any(line.startswith("[0]") and "Mismatch" in line for line in output.splitlines())


def capped(by):
    model = nn.Linear(16, 1)
    trainer = shoal.torch.Trainer(model, torch.optim.SGD(model.parameters()))
    loader = trainer.batches(samples(120), 12)
    assert len(loader) == 10
    for epoch in range(4):
        for count, (x, _) in enumerate(loader):
            if (count if by == "count" else trainer.steps - 5 * epoch) == 5 - (by == "count"):
                break
            model(x).sum().backward()
            trainer.step()


def test_a_loop_is_capped_by_steps_and_never_silently_by_a_count_that_a_death_changed(job):
    assert job.survives("-n 2 --min 1", "rank=1,step=8", capped, "steps")["step"] == 20
    output, status = job.run("-n 2 --min 1", capped, "count", faults="rank=1,step=6")
    assert status["phase"] == "Failed" and "Pass steps= to batches()" in status["message"], output
