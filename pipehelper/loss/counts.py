"""How much each chunk's mean loss counts: the number of targets that the mean is over."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pipehelper.batch.tree import Path, named_leaves

LABELS = ("shift_labels", "labels")  # in order of precedence, as in transformers


@dataclass(frozen=True)
class Count:
    """A way to count a chunk's scored targets."""

    path: Path
    shifted: bool = False  # a causal head never scores the first label of a row
    ignore_index: int = -100

    def __call__(self, chunk: Any) -> Tensor:
        targets = dict(named_leaves(chunk)).get(self.path)
        if targets is None:  # A chunk of fewer rows has a shorter list of targets.
            return torch.zeros((), dtype=torch.long)
        return ((targets[..., 1:] if self.shifted else targets) != self.ignore_index).sum()


def holds_classes(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and not (leaf.is_floating_point() or leaf.is_complex())


def find_labels(chunk: Any) -> Count | None:
    """The count of the chunk's integer `labels`, if any, before it is known how the loss reads them."""
    found = [path for path, leaf in named_leaves(chunk) if path and holds_classes(leaf)]
    return next((Count(path) for name in LABELS for path in found if path[-1] == name), None)


def weigh(chunks: Sequence[Any], weight: Callable[[Any], Any]) -> list[float]:
    """`weight` of each chunk, fetched from the device in one go."""
    values = [weight(chunk) for chunk in chunks]
    if all(isinstance(v, Tensor) and v.numel() == 1 and v.device == values[0].device for v in values):
        values = torch.stack([value.reshape(()) for value in values]).tolist() if values else []
    return [check_weight(value, f"weight() of chunk {index}") for index, value in enumerate(values)]


def check_weight(value: Any, name: str) -> float:
    """`value` as a float, if it can be a count."""
    if isinstance(value, Tensor) and value.numel() != 1:
        raise ValueError(f"{name} must be one number, not a tensor of shape {tuple(value.shape)}. Sum it.")
    if not hasattr(value, "__float__"):
        raise TypeError(
            f"{name} must be a number, not {type(value).__name__}. Give the count of scored targets."
        )
    number = float(value)
    if not (math.isfinite(number) and number >= 0):
        raise ValueError(
            f"{name} is {number}, but must be finite and not negative: it is a count of targets."
        )
    return number
