"""Chunks that leave out what a causal model's loss cannot depend on.

    the batch         its chunks
    p p S S . . .     p S S S S S S        S is scored, p is a prompt and . is padding.
    p S S S S S S     p p S S   p S S .    The head runs only where there is an S.
    p S S . . . .

Nothing after a row's last scored token reaches the loss, so rows of like length go together and end there.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from pipehelper.slices.tokens import IGNORED, Tokens

_MULTIPLE = 8  # of tokens, for tensor cores and for fewer shapes

Head = Callable[[Tensor], Tensor | None]
"""Gives a `logits_to_keep` that includes the positions which are true in a mask of rows and tokens."""


def in_each_row(scored: Tensor) -> Tensor:
    """A row that has fewer is filled up with others. A mask would be exact, but would stall the host."""
    return scored.int().argsort(dim=1, descending=True, stable=True)[:, : int(scored.sum(1).max())]


def in_any_row(scored: Tensor) -> Tensor:
    """For a model that takes only one list of positions."""
    return scored.any(0).nonzero().flatten()


def everywhere(scored: Tensor) -> None:
    """For a model that takes none."""


def used(tokens: Tokens) -> Tensor:
    """On the host, whether each token is other than padding, has a label, or predicts one."""
    found = (tokens.scored(shifted) for shifted in (False, True))
    return reduce(torch.logical_or, (each for each in found if each is not None), tokens.is_real)


def needed_lengths(needed: Tensor, shortest: int, multiple: int = _MULTIPLE) -> list[int]:
    """How long each row must be for its `needed` tokens: 0 if it has none, and else at least `shortest`."""
    width = needed.shape[1]
    ends = (needed * torch.arange(1, width + 1, device="cpu")).amax(1).tolist()
    return [end and min(width, max(shortest, end + -end % multiple)) for end in ends]


def group_rows(lengths: Sequence[int], most: int) -> list[list[int]]:
    """At most so many groups, each with its longest row first. The largest has as few tokens as can be."""
    rows = sorted((row for row, length in enumerate(lengths) if length), key=lambda row: -lengths[row])

    def within(limit: int) -> list[list[int]]:
        groups, start = [], 0
        while start < len(rows):
            groups.append(rows[start : start + limit // lengths[rows[start]]])
            start += len(groups[-1])
        return groups

    limits = range(max(lengths), max(lengths) * len(rows) + 1)
    return within(limits[bisect_left(limits, True, key=lambda limit: len(within(limit)) <= most)])


def trimmed(tokens: Tokens, length: int, shifts: bool, head: Head) -> dict[str, Any]:
    """The arguments for the first `length` tokens of these rows. A `head` needs a loss that `shifts`."""
    kwargs = tokens.between(0, length, 0, shifts)
    if not shifts or (positions := head((targets := kwargs["shift_labels"]).cpu() != IGNORED)) is None:
        return kwargs
    positions = positions.to(targets.device)
    kept = targets.gather(1, positions.expand(len(targets), -1))
    return kwargs | {"logits_to_keep": positions, "shift_labels": kept}
