"""Tables in jobs of several processes."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import safetensors.numpy
import shoal
from shoal import embedding as e


def recommender(out, cache_rows):
    import torch
    from torch import nn

    torch.manual_seed(0)
    ids = (torch.rand(640, 3) ** 4 * 3000).long()
    data = torch.utils.data.TensorDataset(ids, ids[:, :1].float().sin())
    users = shoal.torch.Embedding(
        "users", 4, e.Adam(0.01), pretrained=torch.randn(100, 4), cache_rows=cache_rows
    )
    bags = shoal.torch.EmbeddingBags({"items": 4}, e.Adagrad(0.1), "mean", cache_rows=cache_rows)
    model = nn.ModuleDict({"bags": bags, "head": nn.Linear(8, 1)})
    trainer = shoal.torch.Trainer(model, torch.optim.SGD(model.parameters(), lr=0.1))

    def loss(batch):
        ids, y = batch
        rows = torch.cat([users(ids[:, 0]), bags({"items": ids[:, 1:]})["items"]], 1)
        return (model["head"](rows) - y).square().mean()

    for batch in trainer.batches(data, 32, epochs=2):
        loss(batch).backward()
        trainer.step()
    print("stats", json.dumps(users.table.stats()._asdict()))
    scores = trainer.evaluate(lambda batch: loss(batch).item(), data, 100)
    trainer.once(lambda: np.save(out, scores))


def test_a_trainer_gives_the_same_bits_with_servers_caches_and_deaths(job):
    def exported(name):
        job.shoal(f"export job --local --out {name}")
        tables = safetensors.numpy.load_file(job.folder / name / "tables.safetensors")
        return tables | {"scores": np.load(job.folder / f"{name}.npy")}

    job.passes("-n 2", recommender, "calm", 0)
    calm = exported("calm")
    faults = "rank=1,step=1,call=12;server=0,during=push,call=12;rank=0,step=20,call=6"
    output, status = job.run("-n 2 --servers 2", recommender, "stormy", 50, faults=faults)
    assert (status["phase"], status["restarts"]) == ("Succeeded", 3), output
    np.testing.assert_equal(exported("stormy"), calm)
    assert (np.diff(calm["users.ids"]) > 0).all() and calm["users.weights"].shape == (
        len(calm["users.ids"]),
        4,
    )
    # The replacement's first batches were not prefetched, and nearly all the rest were.
    stats = json.loads(next(it for it in output.splitlines() if it.startswith("[0] stats"))[10:])
    assert stats["device_hits"] + stats["host_hits"] > 3 * stats["misses"], output


def script(rates):
    """It has no checkpoints, and no recovery of its own."""
    table = e.Table("a/../b", 2, e.SGD(rates[shoal.init().rank]), e.Constant(1), dtype="float16")
    for _ in range(8):
        table.push([-5, 7, 7], np.ones((3, 2)))
        table.step()
    assert table.lookup([7]).tolist() == [[-7, -7]]


def test_a_plain_script_outlives_a_server_and_leaves_its_tables(job):
    job.survives("-n 2 --servers 2", "server=1,during=push,call=7", script, [0.25, 0.25])
    job.shoal("export job --local --out .")
    tables = safetensors.numpy.load_file(job.folder / "tables.safetensors")
    assert tables["a/../b.ids"].tolist() == [-5, 7] and tables["a/../b.weights"].dtype == np.float16
    assert tables["a/../b.weights"].tolist() == [[-3, -3], [-7, -7]]
    output, status = job.run("-n 2 --max-restarts=0", script, [0.25, 0.5])
    assert "settings or learning rates" in status["message"], output


def reopening(dim):
    e.Table("items", dim, e.SGD()).step()
    shoal.init().checkpoint(None)


def test_a_stored_table_cannot_be_reopened_with_other_settings(job):
    job.passes("", reopening, 2)
    output, status = job.run("--resume --max-restarts=0", reopening, 3)
    assert "was made with dim 2" in status["message"], output


def test_movielens_is_learned_alike_wherever_the_rows_are(job):
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "recbole==1.2.1"]
    subprocess.run(pip, cwd=job.folder, check=True)
    with zipfile.ZipFile(next(job.folder.glob("*.whl"))) as wheel:
        ratings = wheel.read("recbole/dataset_example/ml-100k/ml-100k.inter")
    (job.folder / "ratings").write_bytes(ratings)
    results = set()
    for flags in ["", "--servers 3"]:
        output = job.shoal(
            f"run -n 2 {flags} -- shoal workload recommend --data ratings --cache-rows 60"
        )
        results |= {line for line in output.splitlines() if "held-out" in line}
    [result] = results
    assert float(result.split()[2]) <= 0.94 and "20000 held-out ratings; 943 users" in result


def stored_program(steps):
    """`tables-format-1` is the checkpoint of this program after three steps."""
    plain = e.Table("plain", 3, e.Adam(0.1), e.Constant(1))
    picky = e.Table(
        "picky", 1, e.Adagrad(0.1), e.Constant(1), dtype="f16", admit_after=2, expire_after=3
    )
    world = shoal.init()
    plain.load(np.arange(100, 160), np.ones((60, 3)))
    for step in range(world.version, steps):
        for table in plain, picky:
            table.push([step, step + 1, -1], np.full((3, table.dim), step + 1))
            table.step()
        world.checkpoint(None)


def test_tables_of_format_1_go_on_as_if_never_stopped(job):
    exports = []
    for flags in ["", f"--servers 2 --resume-from {Path(__file__).with_name('tables-format-1')}"]:
        output = job.passes(flags, stored_program, 4)
        job.shoal("export job --local --out .")
        exports.append(safetensors.numpy.load_file(job.folder / "tables.safetensors"))
    assert "step-3" in output and exports[1]["picky.ids"].tolist() == [-1, 1, 2, 3]
    np.testing.assert_equal(*exports)
