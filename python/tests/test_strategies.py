"""Each strategy beside its paper's recurrence, and what goes into a model."""

import dp_accounting
import numpy as np
import pytest
from federation import PLAIN

FIRST = {"w": np.linspace(-1, 1, 2500, dtype=np.float32), "bn.running_var": np.ones(3, np.float32)}
SAMPLES = np.array([1, 20, 300, 7, 50])


def local(number, weights):
    """What a client makes of the model, and its loss before."""
    target = {name: np.sin(np.arange(it.size) * (number + 1.0)) + 1 for name, it in weights.items()}
    after = {
        name: (it + 0.3 * (target[name] - it)).astype(it.dtype) for name, it in weights.items()
    }
    return after, float(np.mean((weights["w"] - target["w"]) ** 2)) * (number + 1)


def train(number, task):
    after, loss = local(number, task.weights)
    assert task.submit(after, int(SAMPLES[number]), {"loss": loss})


def expected(name, iterations=4, **given):
    x = {key: it.astype(np.float64) for key, it in FIRST.items()}
    m, v, rate = 0, 1e-6, given.get("learningRate", 1)
    for _ in range(iterations):
        results, losses = zip(*(local(number, x) for number in range(5)), strict=True)
        d, buffers = (np.array([it[key] - x[key] for it in results]) for key in FIRST)
        weights = SAMPLES if name.startswith("Fed") and name != "FedMeta" else np.ones(5)
        mean = np.average(d, 0, weights)
        step, average = rate * mean, None
        if name == "FedAvgM":
            m = 0.9 * m + mean
            step = rate * m
        elif name in ("FedAdam", "FedAdagrad", "FedYogi"):
            m = mean if name == "FedAdagrad" else 0.9 * m + 0.1 * mean
            v += {
                "FedAdagrad": mean**2,
                "FedAdam": 0.01 * (mean**2 - v),
                "FedYogi": -0.01 * mean**2 * np.sign(v - mean**2),
            }[name]
            step = rate * m / (np.sqrt(v) + 1e-3)
        elif name == "q-FFL":
            f, q, big = np.array(losses) + 1e-10, given["q"], 1 / given["clientLearningRate"]
            weights, h = f**q, q * f ** (q - 1) * ((big * d) ** 2).sum(1) + big * f**q
            step = weights @ (big * d) / h.sum()
        elif name == "FedMeta":
            step = -rate * (x["w"] + d).mean(0)
        elif name in ("Median", "TrimmedMean"):
            cut = 2 if name == "Median" else 1
            step, average = (np.sort(it, 0)[cut:-cut].mean(0) for it in (d, buffers))
        elif name == "Krum":
            whole = np.hstack([d, buffers])
            best = np.sort(((whole[:, None] - whole) ** 2).sum(2), 1)[:, 1:3].sum(1).argmin()
            step, average = d[best], buffers[best]
        average = np.average(buffers, 0, weights) if average is None else average
        x = {"w": x["w"] + step, "bn.running_var": x["bn.running_var"] + average}
    return x


MASKABLE = [
    {"name": "FedAvg"},
    {"name": "FedAvgM", "learningRate": 0.7},
    {"name": "FedProx", "mu": 0.5},
    {"name": "FedAdam", "learningRate": 0.1},
    {"name": "FedAdagrad", "learningRate": 0.1},
    {"name": "FedYogi", "learningRate": 0.1},
    {"name": "q-FFL", "q": 2, "clientLearningRate": 0.5},
    {"name": "FedMeta", "learningRate": 0.1},
]
ROBUST = [{"name": "Median"}, {"name": "TrimmedMean", "trim": 0.2}, {"name": "Krum"}]
CASES = [(it, {}) for it in MASKABLE] + [(it, PLAIN) for it in [*MASKABLE[::3], *ROBUST]]


@pytest.mark.parametrize(
    ("strategy", "spec"), CASES, ids=lambda it: it.get("name", "plain" if it else "masked")
)
def test_each_strategy_follows_its_paper_and_only_averages_buffers(instance, strategy, spec):
    def answer(number, task):
        assert task.config == ({"proximal_mu": "0.5"} if "mu" in strategy else {})
        assert task.wants_gradients == (strategy["name"] == "FedMeta")
        train(number, task)

    final = instance.start(5, 4, servers=2, strategy=strategy, **spec).clients(5, FIRST, answer)
    # Where the mean is near tau, an adaptive rule magnifies float32's own rounding.
    slack = 30 if strategy["name"] in ("FedAdam", "FedAdagrad", "FedYogi") else 1
    for name, want in expected(**strategy).items():
        assert np.abs(final[name] - want).max() <= slack * 1e-6 * np.abs(want).max()


def test_int8_updates_are_within_half_a_step_of_the_plain_ones(instance):
    final = instance.start(5, 4, compression="int8", **PLAIN).clients(5, FIRST, train)
    assert 1e-5 < np.abs(final["w"] - expected("FedAvg")["w"]).max() < 4 / 254


@pytest.mark.parametrize(("unit", "most"), [(1e-12, 3), (1e9, 10**15), (1, 10**6)])
def test_masking_keeps_every_scale_and_weight_and_never_clips(instance, unit, most):
    first = {
        "zeros": np.zeros(5, np.float32),
        "doubles": np.full(5, 1e-3),
        "empty": np.zeros((0, 3), np.float32),
    }
    random, samples = np.random.default_rng(0), [1, 2, most // 3 + 1, most]
    results = [
        {
            name: (unit * random.normal(size=it.shape)).astype(it.dtype) + it
            for name, it in first.items()
        }
        for _ in samples
    ]
    final = instance.start(4, 1).clients(
        4, first, lambda n, task: task.submit(results[n], samples[n])
    )
    for name in ["zeros", "doubles"]:
        want = np.average([it[name].astype(np.float64) for it in results], 0, samples)
        assert np.abs(final[name] - want).max() <= 1e-6 * np.abs(want).max()
    assert (instance.status()["failedIterations"] > 0) == (unit != 1)


def test_half_types_keep_small_steps_and_integers_are_rounded_and_local_tensors_stay(instance):
    import torch

    def first():
        halves = {
            str(dtype): torch.ones(3, dtype=dtype) for dtype in (torch.float16, torch.bfloat16)
        }
        return halves | {
            "count": torch.tensor(0),
            "flag": torch.tensor([False]),
            "head.own": torch.zeros(1),
        }

    def answer(number, task):
        assert task.weights["head.own"] == number * (task.iteration - 1)
        more = {"count": [1, 2, 2][number], "flag": number > 0, "head.own": number}
        task.submit({name: it + more.get(name, 2**-4) for name, it in task.weights.items()})

    final = instance.start(3, 16, strategy={"learningRate": 2**-7}).clients(
        3, first, answer, local=["head.*"]
    )
    assert [it.dtype for it in map(final.get, first())] == [it.dtype for it in first().values()]
    assert (final["count"], final["flag"]) == (32, True)
    assert final["torch.float16"][0] == final["torch.bfloat16"][0] == 1 + 2**-7


@pytest.mark.parametrize("spec", [{}, PLAIN])
def test_private_updates_are_clipped_and_noised_until_the_budget_would_be_passed(instance, spec):
    def epsilon(draws):
        # Replacing a client moves the sum by twice the norm.
        accountant = dp_accounting.rdp.RdpAccountant()
        return accountant.compose(dp_accounting.GaussianDpEvent(0.01 / 2), draws).get_epsilon(1e-6)

    def answer(number, task):
        task.weights["w"][number] += [500, 1, 0][number]
        task.weights["bn.running_var"] += 1
        task.submit(task.weights, 10**number, {"loss": 1})

    privacy = {
        "clipNorm": 2,
        "noiseMultiplier": 0.01,
        "delta": 1e-6,
        "maxEpsilon": epsilon(4) * 1.01,
    }
    first = FIRST | {"w": np.zeros(20_000, np.float32)}
    final = instance.start(3, 9, servers=2, privacy=privacy, **spec).clients(3, first, answer)
    status, deviation = instance.status(), 4**0.5 * 0.01 * 2 / 3
    assert status["epsilon"] == pytest.approx(epsilon(4), rel=1e-9) and status["iteration"] == 4
    assert "maxEpsilon" in status["message"] and not status["metrics"]
    assert final["w"][:2] == pytest.approx([8 / 3, 4 / 3], abs=7 * deviation)
    assert (
        final["w"][2:].std() == pytest.approx(deviation, rel=0.05)
        and (final["bn.running_var"] == 1).all()
    )
