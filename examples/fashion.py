"""A CNN for Fashion-MNIST that keeps training while workers die, join and leave.

shoal run -n 4 --min 2 -- python examples/fashion.py
"""

import argparse
import gzip
import os
from pathlib import Path

import shoal
import torch
from torch import nn
from torch.utils.data import TensorDataset

BATCH = 128


def load(folder: Path, part: str) -> TensorDataset:
    def read(name: str, header: int) -> torch.Tensor:
        file = gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(file[header:]), dtype=torch.uint8)

    return TensorDataset(read("images-idx3", 16).view(-1, 1, 28, 28), read("labels-idx1", 8).long())


def block(inputs: int, outputs: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--steps", type=int, default=1000)
    args = parser.parse_args()
    train, test = load(args.data, "train"), load(args.data, "t10k")

    torch.manual_seed(0)
    model = nn.Sequential(
        block(1, 16), block(16, 32), nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 7 * 7, 10)
    )
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=args.steps)
    trainer = shoal.torch.Trainer(model, optimizer, scheduler)

    def correct(batch: list[torch.Tensor]) -> int:
        images, labels = batch
        return int((model(images / 255).argmax(1) == labels).sum())

    for images, labels in trainer.batches(train, BATCH, steps=args.steps):
        loss = nn.functional.cross_entropy(model(images / 255), labels)
        loss.backward()
        trainer.report(loss=loss)
        if trainer.step() and (trainer.steps % 250 == 0 or trainer.steps == args.steps):
            accuracy = sum(trainer.evaluate(correct, test, batch_size=500)) / len(test)
            trainer.report(accuracy=accuracy)
            if trainer.world.rank == 0:
                print(
                    f"step {trainer.steps} on {trainer.world.size} workers: accuracy {accuracy:.4f}"
                )

    out = Path(os.getenv("SHOAL_OUTPUT_DIR", "."), "fashion.pt")
    trainer.once(lambda: torch.save(model.state_dict(), out))


if __name__ == "__main__":
    main()
