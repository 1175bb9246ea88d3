"""A DLRM-style click model, with a table for each categorical field.

    shoal run -n 2 --servers 2 -- python examples/dlrm.py

The clicks are made up, so that it needs no download. Ids are hashes, with no vocabulary.
"""

import argparse

import shoal
import torch
from shoal.embedding import Adagrad
from torch import nn

FIELDS = ["user", "ad", "site", "words"]
NUMBERS, WORDS, DIM = 4, 3, 16

Batch = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


class Dlrm(nn.Module):
    def __init__(self, cache_rows: int) -> None:
        super().__init__()
        dims = dict.fromkeys(FIELDS, DIM)
        self.fields = shoal.torch.EmbeddingBags(dims, Adagrad(lr=0.05), cache_rows=cache_rows)
        self.bottom = nn.Sequential(nn.Linear(NUMBERS, 32), nn.ReLU(), nn.Linear(32, DIM))
        count = len(FIELDS) + 1
        self.top = nn.Sequential(nn.Linear(count * (DIM + count), 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, numbers: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        rows = self.fields(
            {"user": ids[:, 0], "ad": ids[:, 1], "site": ids[:, 2], "words": ids[:, 3:]}
        )
        vectors = torch.stack([self.bottom(numbers), *rows.values()], 1)
        products = vectors @ vectors.transpose(1, 2)
        scores: torch.Tensor = self.top(torch.cat([vectors, products], 2).flatten(1))
        return scores.squeeze(1)


def clicks(count: int, seed: int) -> torch.utils.data.TensorDataset:
    """A few ids are common and most are rare. Each has a hidden effect on the click."""
    random = torch.Generator().manual_seed(seed)
    numbers = torch.randn(count, NUMBERS, generator=random)
    ranks = (100_000 ** torch.rand(count, 3 + WORDS, generator=random)).long()
    odds = numbers[:, 0] + 2 * (ranks * 1.7).sin().sum(1)
    clicked = torch.rand(count, generator=random) < odds.sigmoid()
    return torch.utils.data.TensorDataset(numbers, ranks * -7046029254386353131, clicked.float())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--cache-rows", type=int, default=5000)
    arguments = parser.parse_args()
    train, test = clicks(200_000, seed=0), clicks(20_000, seed=1)
    torch.manual_seed(0)
    model = Dlrm(arguments.cache_rows)
    trainer = shoal.torch.Trainer(model, torch.optim.Adam(model.parameters(), lr=0.003))

    def correct(batch: Batch) -> int:
        numbers, ids, clicked = batch
        return int(((model(numbers, ids) > 0) == clicked).sum())

    for _ in range(arguments.epochs):
        for numbers, ids, clicked in trainer.batches(train, batch_size=2048):
            loss = nn.functional.binary_cross_entropy_with_logits(model(numbers, ids), clicked)
            loss.backward()
            trainer.report(loss=loss)
            trainer.step()
        trainer.report(accuracy=sum(trainer.evaluate(correct, test, batch_size=4096)) / len(test))


if __name__ == "__main__":
    main()
