"""Fine-tunes distilgpt2 on lines of text, with padding, accumulation and clipping.

Its losses are one process's, whatever happens to the workers.

shoal run -n 2 --min 1 -- python examples/finetune.py --text lines.txt
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import shoal
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

NAME = "distilbert/distilgpt2"
IGNORED = -100


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--text", type=Path, help="a line for each sample [default: Python's help]")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=16)
    args = parser.parse_args()
    text = args.text.read_text() if args.text else "\n".join(topics.values())
    lines = [line.strip() for line in text.splitlines() if len(line.split()) > 1]

    tokenizer: Any = AutoTokenizer.from_pretrained(NAME)
    tokenizer.pad_token = tokenizer.eos_token
    # Dropout would make the losses depend on the number of workers.
    model = AutoModelForCausalLM.from_pretrained(NAME, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
    model.train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    scheduler = get_linear_schedule_with_warmup(optimizer, args.steps // 10, args.steps)
    trainer = shoal.torch.Trainer(model, optimizer, scheduler, clip_norm=1.0)

    def pad(lines: list[str]) -> dict[str, torch.Tensor]:
        batch = tokenizer(lines, padding=True, truncation=True, max_length=64, return_tensors="pt")
        return {
            **batch,
            "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, IGNORED),
        }

    for batch in trainer.batches(
        lines, args.batch_size, steps=args.steps, micro_batch_size=4, collate_fn=pad
    ):
        loss = model(**batch).loss
        loss.backward()
        trainer.report(loss=loss)
        # The loss is a mean over the tokens that are predicted: all but each line's first.
        tokens = (batch["labels"][:, 1:] != IGNORED).sum()
        if trainer.step(weight=tokens) and trainer.world.rank == 0:
            print(
                f"step {trainer.steps} on {trainer.world.size} workers: loss {trainer.metrics['loss']:.5f}"
            )


if __name__ == "__main__":
    main()
