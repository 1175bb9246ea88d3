"""Tables in a world of one, beside PyTorch."""

import copy
import itertools
import pickle

import numpy as np
import pytest
import shoal
import torch
from shoal import embedding as e
from torch import nn

NAMES = map("t{}".format, itertools.count())
ROWS, DIM = 40, 11


def table(optimizer=None, dim=DIM, **options):
    return e.Table(next(NAMES), dim, optimizer or e.SGD(1.0), **options)


def row_wise_adagrad(weights, gradient, state, _):
    state["a"] = state.get("a", 0) + gradient.square().mean(1, keepdim=True)
    return weights - 0.1 * gradient / (state["a"].sqrt() + 1e-10)


def ftrl(weights, gradient, state, _):
    a = state.get("a", torch.full_like(weights, 0.1))
    state["a"] = a + gradient**2
    z = state["z"] = state.get("z", 0) + gradient - weights * (state["a"].sqrt() - a.sqrt()) / 0.1
    return torch.where(
        z.abs() <= 0.5, 0, (z.sign() * 0.5 - z) / (state["a"].sqrt() / 0.1 + 2 * 0.2)
    )


def pytorchs(kind, **settings):
    """The dense rule, on the gathered rows and at the table's step."""

    def update(weights, gradient, state, step):
        weights.grad = gradient.to_sparse(1) if kind is torch.optim.SparseAdam else gradient
        optimizer = kind([weights], lr=0.1, **settings)
        if state:
            count = step - 1 if kind is torch.optim.SparseAdam else torch.tensor(step - 1.0)
            optimizer.state[weights] |= state | {"step": count}
        optimizer.step()
        state |= {name: it for name, it in optimizer.state[weights].items() if name != "step"}
        return weights

    return update


ADAGRAD = {"lr_decay": 0.01, "weight_decay": 0.1, "initial_accumulator_value": 0.3}
NESTEROV = {"momentum": 0.5, "nesterov": True, "weight_decay": 0.1}
REFERENCES = [
    (e.SGD(0.1), pytorchs(torch.optim.SGD)),
    (e.Momentum(0.1), pytorchs(torch.optim.SGD, momentum=0.9)),
    (e.SGD(0.1, **NESTEROV), pytorchs(torch.optim.SGD, **NESTEROV)),
    (e.Adagrad(0.1), pytorchs(torch.optim.Adagrad)),
    (e.Adagrad(0.1, **ADAGRAD), pytorchs(torch.optim.Adagrad, **ADAGRAD)),
    (e.RowWiseAdagrad(0.1), row_wise_adagrad),
    (
        e.Adam(0.1, eps=0.01, weight_decay=0.1),
        pytorchs(torch.optim.Adam, eps=0.01, weight_decay=0.1),
    ),
    (e.LazyAdam(0.1, eps=0.01), pytorchs(torch.optim.SparseAdam, eps=0.01)),
    (e.AdamW(0.1), pytorchs(torch.optim.AdamW)),
    (e.FTRL(0.1, l1=0.5, l2=0.2), ftrl),
]


@pytest.mark.parametrize(("optimizer", "reference"), REFERENCES, ids=lambda it: type(it).__name__)
def test_each_optimiser_follows_its_reference_on_the_touched_rows(optimizer, reference):
    torch.manual_seed(0)
    ours, everyone = table(optimizer, init=e.Normal()), torch.arange(ROWS)
    weights, state = ours.lookup(everyone).double(), {}
    for step in range(1, 101):
        ids = everyone if step == 1 else torch.randint(ROWS, (25,))
        gradients = torch.randn(len(ids), DIM)
        ours.push(ids[:9], gradients[:9])
        ours.push(ids[9:], gradients[9:])
        ours.step()
        rows, places = ids.unique(return_inverse=True)
        sums = torch.zeros(len(rows), DIM).double().index_add(0, places, gradients.double())
        own = {name: it[rows] for name, it in state.items()}
        weights[rows] = reference(weights[rows], sums, own, step)
        for name, it in own.items():
            state.setdefault(name, it.clone())[rows] = it
    torch.testing.assert_close(ours.lookup(everyone).double(), weights, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("optimizer", "dense", "expected"),
    [
        (e.SGD(0.1), False, [0.8, 0.9, 1]),
        (e.Momentum(0.1), True, [0.287, 0.81, 1]),
        (e.Adagrad(0.1), False, [0.931623, 0.9, 1]),
        (e.LazyAdam(0.1), False, [0.865643, 0.925586, 1]),
        (e.Adam(0.1), True, [0.804081, 0.868064, 1]),
        (e.AdamW(0.1), True, [0.801351, 0.865142, 0.997003]),
        (e.SGD(lambda step: [0.1, 0.2, 0.4][step]), False, [1.1, 0.8, 1]),
    ],
)
def test_known_answers(optimizer, dense, expected):
    ours = table(optimizer, 1, init=e.Constant(1), vocabulary=3, dense=dense)
    for ids, gradients in [([0, 0], [[1], [2]]), ([1], [[1]]), ([0], [[-1]])]:
        ours.push(ids, gradients)
        ours.step()
    assert ours.lookup([0, 1, 2]).ravel().tolist() == pytest.approx(expected, abs=1e-6)


def test_a_new_row_depends_only_on_the_name_the_seed_and_all_64_bits():
    ids = [0, 1, 2**63, 2**64 - 1, 2**32, 2**53 + 1, 2**53]
    rows = e.Table("pinned", 4, e.SGD(), e.Normal(), seed=7).lookup(ids)
    assert len(np.unique(rows)) == rows.size
    assert (rows[1] == np.float32([2.8865724, -0.46585116, -0.3857331, 0.6178054])).all()
    again = e.Table("pinned", 4, e.SGD(), e.Normal(), seed=7).lookup(torch.tensor([[-1], [1]]))
    assert again.tolist() == [[rows[3].tolist()], [rows[1].tolist()]]
    normal, uniform = (
        table(init=it).lookup(np.arange(9999)) for it in [e.Normal(3, 2), e.Uniform(-1, 5)]
    )
    assert [
        normal.mean(),
        normal.std(),
        uniform.min(),
        uniform.max(),
        uniform.mean(),
    ] == pytest.approx([3, 2, -1, 5, 2], abs=0.03)


def test_only_lookups_that_insert_make_rows():
    ours = table()
    assert not ours.lookup([5], insert=False).any() and len(ours) == 0
    first = ours.lookup([5, 5, 6])
    for _ in range(2):
        assert (ours.lookup([5, 5, 6], insert=False) == first).all() and len(ours) == 2
        ours.step()
    assert ours.lookup([]).shape == (0, DIM) and ours.lookup(5).shape == (DIM,)


def test_halves_admission_expiry_and_loading():
    ours = table(dim=3, dtype=torch.float16)
    assert ours.load([4, 9], [[1, 0.1, 1e9], [2, 2, 2]])
    ours.push([9], [[0.5, 1e-5, 0]])
    ours.step()
    assert ours.lookup([4, 9]).tolist() == [[1, np.float16(0.1), 65504], [1.5, 2, 2]]

    ours, seen = table(dim=1, init=e.Constant(10), admit_after=3, expire_after=2), []
    for pushes in [1, 1, 0, 1, 1, 0, 0, 1]:
        ours.push([1, 1] * pushes, [[1], [1]] * pushes)
        ours.step()
        seen.append((ours.lookup([1]).item(), len(ours)))
    assert seen == [(0, 0)] * 3 + [(8, 1), (6, 1), (6, 1), (0, 0), (0, 0)]


def test_bad_input_is_named_and_changes_no_row():
    ours, ones = table(dim=2, vocabulary=10), np.ones((2, 2))
    before = ours.lookup([1, 2])
    for call, error, words in [
        (lambda: ours.push([1, 2], np.ones((2, 3))), ValueError, r"shape \(2, 3\), not \(2, 2\)"),
        (lambda: ours.push([1, 2], [[1, 1], [1, np.nan]]), ValueError, "not finite"),
        (lambda: ours.push([1, 1], ones * 3e38), ValueError, "not finite"),
        (lambda: ours.push([1, 10], ones), ValueError, "id 10 is outside its vocabulary, 0 to 9"),
        (lambda: ours.lookup([3, -1]), ValueError, "id -1 is outside"),
        (lambda: ours.lookup([1.0]), TypeError, "must be integers"),
        (lambda: ours.load([1, 2], ones * np.inf), ValueError, "not finite"),
        (
            lambda: e.Table(ours.name, 3, e.SGD()),
            ValueError,
            "made with dim 2, and cannot be opened with 3",
        ),
        (lambda: e.Table(ours.name, 2, e.Adam(), vocabulary=10), ValueError, "made with optimizer"),
        (lambda: table(dim=0), ValueError, "dim must be"),
        (lambda: table(dim=-1), ValueError, "dim: invalid value"),
        (lambda: table(e.Adam(betas=(1, 0))), ValueError, "betas must be"),
        (lambda: table(torch.optim.SGD), TypeError, "shoal.embedding"),
        (lambda: table(e.SGD(-1)).step(), ValueError, "learning rate is -1"),
        (
            lambda: ([ours.push([1, 2], ones * 3e38) for _ in "ab"], ours.step()),
            shoal.Error,
            "a sum of its gradients",
        ),
    ]:
        with pytest.raises(error, match=words):
            call()
    ours.step()
    assert (ours.lookup([1, 2]) == before).all() and len(ours) == 2


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_bags_match_pytorchs_with_their_gradients(mode):
    torch.manual_seed(0)
    names, start = list(itertools.islice(NAMES, 5)), torch.randn(ROWS, DIM)
    ours = shoal.torch.EmbeddingBags(
        dict.fromkeys(names, DIM), e.SGD(1.0), mode, pretrained=dict.fromkeys(names, start)
    )
    ids, offsets, weights = torch.randint(ROWS, (12,)), torch.tensor([0, 0, 5, 12]), torch.rand(12)
    learned = weights.clone().requires_grad_()
    fields = [
        ids,
        ids.view(4, 3),
        (ids.int(), offsets),
        (ids, offsets, weights),
        (ids, offsets, learned),
    ]
    found = ours(dict(zip(names, fields, strict=True)))
    sum(rows.square().sum() for rows in found.values()).backward()
    ours.step()
    for name, starts, scale in zip(
        names,
        [torch.arange(12), torch.arange(0, 12, 3), *[offsets] * 3],
        [None] * 3 + [weights] * 2,
        strict=True,
    ):
        rows, scale = (
            start.clone().requires_grad_(),
            scale if scale is None else scale.clone().requires_grad_(),
        )
        expected = nn.functional.embedding_bag(
            ids, rows, starts, mode="sum", per_sample_weights=scale
        )
        if mode == "mean":
            expected = expected / starts.diff(append=torch.tensor([12])).clamp(min=1)[:, None]
        expected.square().sum().backward()
        torch.testing.assert_close(found[name], expected)
        torch.testing.assert_close(ours.tables[name].lookup(torch.arange(ROWS)), start - rows.grad)
    torch.testing.assert_close(learned.grad, scale.grad)
    with pytest.raises(ValueError, match="offsets must begin at 0"):
        ours({names[0]: (ids, torch.tensor([0, 13]))})


def test_bags_take_options_by_field_and_name_a_newcomers_mistakes():
    small, free = next(NAMES), next(NAMES)
    bags = shoal.torch.EmbeddingBags({small: 2, free: 2}, e.SGD(), vocabulary={small: 5})
    ids = torch.tensor([7])
    assert list(bags({free: ids})) == [free]
    for mistake, words in [
        (lambda: bags({small: ids}), "outside its vocabulary, 0 to 4"),
        (lambda: bags(ids), "a dict of ids by table"),
        (lambda: bags({free: [1, 2, 3]}), "a tensor of ids"),
        (lambda: bags({free: ids.view(1, 1, 1)}), r"shape \(1, 1, 1\)"),
        (lambda: shoal.torch.EmbeddingBags({"a": 2}, e.SGD(), seed={"b": 1}), "seed names 'b'"),
        (lambda: shoal.torch.Embedding(100, 16, e.SGD()), "has a name"),
        (lambda: shoal.torch.Embedding("a", 16, torch.optim.SGD), "come from shoal.embedding"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            mistake()


def test_eval_inserts_nothing_and_a_copy_is_refused():
    items = shoal.torch.Embedding(next(NAMES), 4, e.SGD())
    assert not items.eval()(torch.tensor([[1, 2]])).any() and len(items.table) == 0
    rows = items.train()(torch.tensor([[1, 2]])).relu_()
    assert rows.shape == (1, 2, 4) and len(items.table) == 2
    for make in [copy.deepcopy, pickle.dumps]:
        with pytest.raises(TypeError, match="cannot be copied"):
            make(items)


def test_freezing_padding_and_zero_grad_reach_the_rows_and_a_missing_step_is_named():
    items = shoal.torch.Embedding(next(NAMES), 1, e.SGD(1.0), init=e.Constant(5), padding_idx=0)
    model, ids = nn.Sequential(items, nn.Identity()), torch.tensor([0, 1])
    with pytest.raises(RuntimeError, match="never updated"):
        for _ in range(99):
            model.zero_grad()
            model(ids).sum().backward()
    for set_to_none in [True, False]:
        model(ids).sum().backward()
        model.zero_grad(set_to_none)
        (model(ids) + model(ids)).sum().backward()
        items.step()
    assert model(ids).tolist() == [[0], [1]] and not model.state_dict()
    model(ids).sum().backward()
    model.zero_grad()
    with pytest.raises(RuntimeError, match=r"call step\(\) first"):
        items.step()
    assert not model.requires_grad_(False)(ids).requires_grad
    with pytest.raises(RuntimeError, match=r"Unexpected.*0\.weight"):
        model.load_state_dict({"0.weight": ids})
    with pytest.raises(TypeError, match="max_norm"):
        shoal.torch.Embedding("x", 1, e.SGD(), max_norm=1)
    items.table.push([1], [[1]])
    with pytest.raises(ValueError, match="no step has taken"):
        shoal.init().checkpoint(None)
    items.table.step()


def test_the_trainer_gives_tables_and_hosted_parameters_a_plain_loops_updates():
    torch.manual_seed(0)
    rows, head = (
        nn.Embedding(ROWS, 4, sparse=True),
        nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 1)),
    )
    ours = nn.Sequential(
        shoal.torch.Embedding(
            next(NAMES), 4, e.Adagrad(0.1), pretrained=rows.weight.detach().clone()
        ),
        shoal.torch.Hosted(next(NAMES), copy.deepcopy(head[:2]), e.AdamW(0.05)),
        copy.deepcopy(head[2]),
    )
    theirs = [
        torch.optim.Adagrad(rows.parameters(), 0.1),
        torch.optim.AdamW(head[0].parameters(), 0.05),
        torch.optim.SGD(head[2].parameters(), 0.1),
    ]
    scaler = torch.amp.GradScaler("cpu", 2.0**10)
    trainer, batch = (
        shoal.torch.Trainer(ours, torch.optim.SGD(ours.parameters(), 0.1), scaler=scaler),
        [],
    )
    for (ids,) in trainer.batches(
        torch.utils.data.TensorDataset(torch.randint(ROWS, (50,))), 16, epochs=3, micro_batch_size=5
    ):
        is_wild, kept = trainer.steps == 4, ids[ids % 3 > 0]
        found = ours[0](kept)
        found.register_hook(lambda gradient, is_wild=is_wild: gradient / (not is_wild))
        scaler.scale(ours[1:](found).square().mean()).backward()
        batch.append(kept)
        if trainer.step(weight=len(kept)):
            head(rows(torch.cat(batch))).square().mean().backward()
            for optimizer in theirs:
                is_wild or optimizer.step(), optimizer.zero_grad()
            batch.clear()
    torch.testing.assert_close(ours(torch.arange(ROWS)), head(rows(torch.arange(ROWS))))
    assert scaler.get_scale() == 2**9
    with pytest.raises(RuntimeError, match="steps the tables too"):
        ours[0].step()
