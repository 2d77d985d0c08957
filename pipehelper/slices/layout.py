"""Where to cut a row: for equal work, and between packed documents where that is near."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch

FEWEST_TOKENS = 2  # transformers takes a lone token for a step of decoding


class Slice(NamedTuple):
    """The tokens from `start` up to `stop` of some rows.

    Attributes:
        part: The index of those rows' `Tokens`.
        start: Its first token.
        stop: The token after its last.
        sequence: The tokens that attend to each other: the whole row, one document, or several whole ones.
    """

    part: int
    start: int
    stop: int
    sequence: range

    @property
    def is_whole(self) -> bool:
        return self.stop - self.start == len(self.sequence)


class Attention(NamedTuple):
    """What a token's attention costs.

    Attributes:
        break_even: The number of keys for which it is as much work as the rest of a layer.
        windows: The most keys that each layer attends to. It is infinite for full attention.
    """

    break_even: float
    windows: Sequence[float]


def even_cuts(length: int, slices: int, attention: Attention) -> list[int]:
    """The first token of each slice but the first. Later slices attend to more, so they are shorter."""
    slices = min(slices, length // FEWEST_TOKENS)
    keys = torch.arange(1, length + 1, dtype=torch.float64, device="cpu")
    work = torch.ones_like(keys)
    for window in set(attention.windows):
        share = attention.windows.count(window) / len(attention.windows)
        work += keys.clamp(max=window) * (share / attention.break_even)
    done = work.cumsum(0).tolist()
    cuts = [0]
    for index in range(1, slices):
        ideal = bisect_left(done, done[-1] * index / slices) + 1
        cuts.append(min(max(ideal, cuts[-1] + FEWEST_TOKENS), length - (slices - index) * FEWEST_TOKENS))
    return cuts[1:]


def slices_of(part: int, length: int, cuts: Sequence[int], documents: Sequence[int] = (0,)) -> list[Slice]:
    """A slice holds whole documents, or a piece of one. `documents` has the first token of each.

    So the model never meets a document's beginning and a cache in one call, which transformers cannot mask.
    """
    edges, reach = [*documents, length], max(FEWEST_TOKENS, length // (2 * len(cuts) + 2))
    between, inside = {0, length}, []
    for cut in cuts:
        after = bisect_left(edges, cut)
        nearest = min(edges[after - 1 : after + 1], key=lambda edge: abs(edge - cut))
        if len(documents) > 1 and abs(nearest - cut) < reach:
            between.add(nearest)
        else:
            between.update(edges[after - 1 : after + 1])
            inside.append(cut)
    return [
        Slice(part, start, stop, range(first, last))
        for first, last in pairwise(sorted(between))
        for start, stop in pairwise([first, *(cut for cut in inside if first < cut < last), last])
    ]
