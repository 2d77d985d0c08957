"""A small language model in plain PyTorch, which knows nothing of pipelines, and a check against its copy."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipehelper import Pipeline
from pipehelper.cli.demo_text import RARE

TOLERANCE = 1e-3
"""The largest `gradient_difference` that rounding in float32 explains, as for `Pipeline.verify`."""

_HEAD_WIDTH = 32


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, _HEAD_WIDTH))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        seen = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(seen.transpose(1, 2).flatten(2))
        # Not ReLU: rounding can put a value on either side of its kink, and then gradients do differ.
        return x + self.down(functional.gelu(self.up(self.mlp_norm(x))))


class LanguageModel(nn.Module):
    """A causal transformer. `width` is a multiple of 32."""

    def __init__(self, vocabulary: int, length: int, width: int, layers: int) -> None:
        super().__init__()
        self.embed, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary)
        nn.init.normal_(self.positions.weight, std=0.1)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embed(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def next_token_loss(model: nn.Module, batch: Mapping[str, Tensor]) -> Tensor:
    return functional.cross_entropy(model(batch["ids"]).flatten(0, 1), batch["labels"].flatten())


@contextmanager
def without_tf32() -> Iterator[None]:
    """Multiply in full float32. Many GPU images turn on TF32, whose rounding alone can exceed `TOLERANCE`."""
    matmul = torch.backends.cuda.matmul
    if matmul.fp32_precision != "tf32":  # `allow_tf32` raises when it is read after the newer setting
        yield
        return
    matmul.allow_tf32 = False  # this sets both
    try:
        yield
    finally:
        matmul.allow_tf32 = True


@without_tf32()
def gradient_difference(pipe: Pipeline, unsplit: nn.Module, batch: Mapping[str, Tensor]) -> float:
    """The largest relative difference in any parameter's gradient, from the same weights in one piece.

    `unsplit` is on the host, so unlike `Pipeline.verify` this also catches a device that computes wrongly.
    """
    unsplit.zero_grad()
    next_token_loss(unsplit, batch).backward()
    differences = []
    for _ in range(2):  # the first step sends one chunk ahead by itself; later ones do not
        pipe.forward_backward(batch, next_token_loss)
        for ours, plain in zip(pipe.model.parameters(), unsplit.parameters(), strict=True):
            assert plain.grad is not None
            found = 0 if ours.grad is None else ours.grad.cpu()
            differences.append((found - plain.grad).norm() / plain.grad.norm())
        pipe.model.zero_grad()
    return float(torch.stack(differences).max())  # unlike Python's max, this keeps a NaN


@torch.no_grad()
def sample(model: Callable[[Tensor], Tensor], prompt: Tensor, count: int, context: int) -> list[int]:
    """`count` tokens to follow `prompt`, each drawn from the five likeliest in the vocabulary."""
    tokens = prompt.tolist()
    for _ in range(count):
        logits = model(torch.tensor([tokens[-context:]]))[0, -1].cpu()
        logits[RARE] = -torch.inf
        likeliest = logits.topk(min(5, len(logits)))
        tokens.append(int(likeliest.indices[torch.multinomial(likeliest.values.softmax(0), 1)]))
    return tokens[len(prompt) :]
