"""Train a tiny transformer on outputs of text or of conversations, one after another.

    shardmill prepare recipe=demo
    python examples/train_tiny.py out/demo

It prints each output's validation loss before and after, and with the canonical mask if there is one.
It needs shardmill[torch], and runs on a CPU.
"""

import argparse
from itertools import islice

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import shardmill
from shardmill.mask import apply_mask, load_mask

CONTEXT, BATCH, WIDTH = 64, 4, 32
VALIDATION_BATCH = 32
WINDOW = CONTEXT + 1
"""A window's last token is only a target."""


class TinyModel(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, WIDTH)
        self.positions = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.block = nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, dropout=0, batch_first=True)
        self.head = nn.Linear(WIDTH, vocabulary)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        future = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        return self.head(self.block(self.tokens(inputs) + self.positions, future, is_causal=True))


def loss_of(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Labels are -100 where there is no loss, as on a prompt. A batch of only those has a loss of 0."""
    targets = labels[:, 1:].flatten()
    return cross_entropy(logits.flatten(0, 1), targets, reduction="sum") / (targets >= 0).sum().clamp(min=1)


def train(model: TinyModel, optimizer: torch.optim.Optimizer, output: str, steps: int) -> None:
    windows = shardmill.Windows(output, "train", length=WINDOW, batch_size=BATCH, labels=True)
    for step, batch in enumerate(islice(DataLoader(windows, batch_size=None), steps)):
        loss = loss_of(model(batch["input_ids"][:, :-1]), batch["labels"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 20 == 0:
            print(f"step {step:4}  loss {loss.item():.3f}", flush=True)


@torch.no_grad()
def validate(model: TinyModel, output: str, with_canonical_mask: bool = False) -> float:
    batch = shardmill.Windows(output, "val", length=WINDOW, batch_size=VALIDATION_BATCH, labels=True)[0]
    logits = model(inputs := batch["input_ids"][:, :-1])
    if with_canonical_mask:
        logits = apply_mask(logits, inputs, load_mask(output))
    return loss_of(logits, batch["labels"]).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("outputs", nargs="*", default=["out/demo"], help="folders or URIs, in order")
    parser.add_argument("--steps", type=int, default=100, help="the most steps on each output")
    arguments = parser.parse_args()

    shardmill.Windows(arguments.outputs, length=WINDOW, batch_size=BATCH)  # It refuses unequal tokenizers.
    torch.manual_seed(0)
    model = TinyModel(shardmill.open(arguments.outputs[0]).vocabulary_size)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, fused=True)
    for output in arguments.outputs:
        print(f"training on {output}")
        has_validation = "val" in shardmill.open(output).splits
        before = validate(model, output) if has_validation else None
        train(model, optimizer, output, arguments.steps)
        if has_validation:
            print(f"validation loss: {before:.4f} before, {validate(model, output):.4f} after")
            try:
                print(f"with the canonical mask: {validate(model, output, with_canonical_mask=True):.4f}")
            except shardmill.UserError as error:
                print(f"with the canonical mask: not measured. {error}")


if __name__ == "__main__":
    try:
        main()
    except shardmill.UserError as error:
        raise SystemExit(f"Error: {error}") from None
