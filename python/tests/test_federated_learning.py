"""Instances that learn Fashion-MNIST, and one whose model is past 2 GiB."""

import json
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from federation import PLAIN
from torch import nn

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
import fashion

FOLDER = Path("/usr/share/datasets/fashion-mnist")
needs_data = pytest.mark.skipif(not FOLDER.exists(), reason="needs Debian's dataset-fashion-mnist")


@needs_data
@pytest.mark.parametrize(("q", "worst"), [(0, 0.67), (5, 0.75)])
def test_a_higher_q_lifts_the_worst_client(instance, q, worst):
    (x, y), (test_x, test_y) = (fashion.load(FOLDER, it).tensors for it in ("train", "t10k"))
    x, test_x = x.flatten(1).float(), test_x.flatten(1).float()
    mean, spread, classes = x.mean(0), x.std(0) + 0.001, [6, 2, 0]
    own = [(x[y == it] - mean) / spread for it in classes]

    def answer(number, task):
        w, b, rows = task.weights["w"], task.weights["b"], own[number]
        logs = torch.addmm(b[:, None], w, rows.T).log_softmax(0)
        errors = logs.exp()
        errors[number] -= 1
        after = {"w": w - 0.01 * errors @ rows / len(rows), "b": b - 0.01 * errors.mean(1)}
        task.submit(after, len(rows), {"loss": -logs[number].mean()})

    torch.set_num_threads(1)
    instance.start(3, 1000, strategy={"name": "q-FFL", "q": q, "clientLearningRate": 0.01})
    final = instance.clients(3, {"w": torch.zeros(3, 784), "b": torch.zeros(3)}, answer)
    guesses = (((test_x - mean) / spread) @ final["w"].T + final["b"]).argmax(1)
    scores = [
        (guesses[test_y == it] == number).float().mean().item() for number, it in enumerate(classes)
    ]
    assert min(scores) == pytest.approx(worst, abs=0.02)


@needs_data
def test_a_batch_norm_network_learns_from_ten_unlike_clients(instance):
    (x, y), (test_x, test_y) = (fashion.load(FOLDER, it).tensors for it in ("train", "t10k"))
    torch.manual_seed(0)
    torch.set_num_threads(1)
    models = [
        nn.Sequential(fashion.block(1, 8), fashion.block(8, 16), nn.Flatten(), nn.Linear(784, 10))
        for _ in range(10)
    ]
    # Over half of each one's images are of one class.
    rows = [
        torch.cat([(y == it).nonzero()[-900:, 0], torch.arange(900) + 900 * it]) for it in range(10)
    ]

    def answer(number, task):
        model = models[number].train(task.kind == "train")
        if task.kind == "evaluate":
            right = model(test_x[number::10] / 255).argmax(1) == test_y[number::10]
            return task.report(len(right), {"accuracy": right.float().mean()})
        optimizer, order = (
            torch.optim.SGD(model.parameters(), 0.03),
            np.random.default_rng([number, task.iteration]),
        )
        for batch in order.permutation(rows[number].numpy())[:320].reshape(10, -1):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[batch] / 255), y[batch]).backward()
            optimizer.step()
        task.submit(model, 320)

    instance.start(
        10,
        15,
        servers=2,
        strategy={"name": "FedAvgM", "momentum": 0.6},
        evaluation={"everyIterations": 15},
    )
    final = instance.clients(10, iter(models).__next__, answer)
    assert instance.status()["metrics"]["eval_accuracy"] > 0.78
    assert final["0.1.num_batches_tracked"] == 150 and (final["1.1.running_var"] > 0).all()


def test_a_model_of_over_2_gib_goes_down_and_its_update_comes_back(instance):
    count = 2**28 + 1000
    header = (
        json.dumps({"w": {"dtype": "F64", "shape": [count], "data_offsets": [0, 8 * count]}})
        .encode()
        .ljust(128)
    )
    with (instance.folder / "first").open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(8 + len(header) + 8 * count)

    def answer(task):
        task.weights["w"][[0, -1]] = 3, 4
        assert task.submit(task.weights)
        del task.weights

    instance.start(1, 1, model={"uri": "first"}, **PLAIN)
    [final] = instance.finish([instance.client("site", None, answer)])
    assert final["w"][[0, 1, -1]].tolist() == [3, 0, 4]
    instance.launch(["rm", "-r", ".shoal"])
