"""The Trainer in a world of one, beside a plain PyTorch loop."""

import copy

import pytest
import shoal
import torch
from shoal import _native
from shoal.torch._parts import Parts
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

X = torch.randn(50, 4, generator=torch.Generator().manual_seed(0))
DATA = TensorDataset(X, torch.arange(50))


def make(**options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    return model, shoal.torch.Trainer(model, torch.optim.SGD(model.parameters(), lr=0.1), **options)


def order(trainer, data=DATA, **options):
    rows = []
    for batch in trainer.batches(data, 16, **options):
        rows += batch[1].tolist()
        trainer.step()
    return rows


def test_each_pass_has_each_sample_once_however_it_is_loaded():
    rows = order(make()[1], epochs=2)
    assert sorted(rows[:50]) == sorted(rows[50:]) == list(range(50)) and rows[:50] != rows[50:]
    trainer = make()[1]
    assert order(trainer, list(DATA), num_workers=2, micro_batch_size=3) + order(trainer) == rows
    assert trainer.steps == 8
    assert order(make()[1], steps=5) == rows[:66] != order(make()[1], steps=5, seed=1)
    assert order(make()[1], shuffle=False) == list(range(50))

    def stream(step, start, stop):
        return None, 100 * step + torch.arange(start, stop)

    assert order(make()[1], stream, steps=2, micro_batch_size=5) == [*range(16), *range(100, 116)]


@pytest.mark.parametrize("is_weighted", [False, True])
def test_pieces_weights_clipping_and_scaling_give_one_whole_batchs_update(is_weighted):
    def loss_of(model, x, rows):
        kept = (rows % 3 > 0) | (not is_weighted)
        return model(x[kept]).square().mean(), kept.sum()

    def helpers(model):
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
        return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)

    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    model[0].bias.requires_grad_(False)
    model.unused = nn.Parameter(torch.ones(3))
    plain, scaler = copy.deepcopy(model), torch.amp.GradScaler("cpu")
    optimizer, scheduler = helpers(plain)
    trainer, rows = shoal.torch.Trainer(model, *helpers(model), scaler, clip_norm=0.1), []
    for x, own in trainer.batches(DATA, 16, epochs=2, micro_batch_size=2):
        loss, weight = loss_of(model, x, own)
        scaler.scale(loss).backward()
        trainer.report(loss=loss)
        rows.append(own)
        if trainer.step(weight if is_weighted else None):
            loss, _ = loss_of(plain, *DATA[torch.cat(rows)])
            loss.backward()
            nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
            optimizer.step(), scheduler.step(), optimizer.zero_grad(), rows.clear()
            assert trainer.metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert trainer.steps == 8 and model.unused.tolist() == [1, 1, 1]


def test_an_overflow_under_a_scaler_skips_the_update():
    model, trainer = make(scaler=(scaler := torch.amp.GradScaler("cpu")))
    before = copy.deepcopy(model.state_dict())
    for x, _ in trainer.batches(DATA, 16, steps=1):
        with torch.autocast("cpu", torch.float16):
            loss = 1e6 * model(x).sum()
        scaler.scale(loss).backward()
        assert trainer.step()
    torch.testing.assert_close(model.state_dict(), before)
    assert scaler.get_scale() == 2**15


@pytest.mark.parametrize("kind", [torch.optim.NAdam, torch.optim.ASGD])
def test_a_newcomers_optimizer_has_exactly_the_others_state(kind):
    def parts():
        model = nn.Linear(4, 1).bfloat16()
        return Parts(model, kind(model.parameters()), None, None, {})

    old, new = parts(), parts()
    old.model(X.bfloat16()).sum().backward()
    old.optimizer.step()
    new.load(_native.unpack(_native.pack(old.save())))
    states = [it.optimizer.state_dict()["state"] for it in (old, new)]
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_sparse_gradients_stay_sparse():
    table = nn.Embedding(50, 2, sparse=True)
    before = table.weight.detach().clone()
    trainer = shoal.torch.Trainer(table, torch.optim.SparseAdam(table.parameters()))
    for _, rows in trainer.batches(DATA, 16, steps=1, shuffle=False):
        table(rows).sum().backward()
        trainer.step()
    assert (table.weight != before).any(1).tolist() == [True] * 16 + [False] * 34


def test_evaluate_keeps_order_and_modes_and_a_loop_may_be_left_anywhere():
    model, trainer = make()
    model[1].eval()
    for x, _ in trainer.batches(DATA, 16, epochs=9):
        if trainer.steps == 3:
            break
        model(x).sum().backward()
        trainer.step()
    scores = trainer.evaluate(
        lambda batch: (batch[1][0].item(), model.training, model(batch[0]).requires_grad), DATA, 20
    )
    assert scores == [(0, False, False), (20, False, False), (40, False, False)]
    assert (model.training, model[1].training, len(order(trainer)), trainer.steps) == (
        True,
        False,
        50,
        7,
    )


class Endless(IterableDataset):
    def __iter__(self):
        return iter(DATA)


def test_mistakes_are_refused_with_what_to_do_instead():
    model, trainer = make()
    optimizer = trainer._parts.optimizer
    wrapped = nn.Sequential(type("DistributedDataParallel", (nn.Module,), {})())

    def forgetting():
        for _ in trainer.batches(DATA, 16):
            pass

    def updating():
        for _ in trainer.batches(DATA, 16):
            optimizer.step()

    for call, error, words in [
        (lambda: trainer.batches(Endless(), 4), TypeError, r"a function \(step, start, stop\)"),
        (lambda: trainer.batches(DataLoader(DATA), 4), TypeError, "DataLoader's dataset"),
        (lambda: trainer.batches([], 4), ValueError, "empty"),
        (lambda: trainer.batches(DATA, 0), ValueError, "batch_size must be"),
        (lambda: trainer.batches(DATA, 4, epochs=1.5), ValueError, "epochs must be"),
        (trainer.step, RuntimeError, "once for each batch"),
        (forgetting, RuntimeError, "call trainer.step"),
        (updating, RuntimeError, "remove optimizer.step"),
        (lambda: shoal.torch.Trainer(wrapped, optimizer), TypeError, "pass the plain model"),
        (lambda: shoal.torch.Trainer(model, optimizer, state={"f": print}), TypeError, "state.f"),
    ]:
        with pytest.raises(error, match=words):
            call()
