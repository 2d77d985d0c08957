"""The keys and values of one sequence, kept once for all its slices.

    forward, in order       slice 0 writes [000]   slice 1 writes [000 111]   slice 2 writes [000 111 222]
    backward, in reverse    slice 2 takes its own part of the gradient, and leaves the rest for 1 and then 0

Each slice's graph is its own, so its backward pass can run in its own turns. Only the holder of a layer's
turn touches that layer's entries, so there is no lock.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from pipehelper import _torch
from pipehelper.slices.tokens import CannotSlice


class Store:
    """For a sequence of `length` tokens. Tensors have their tokens in the last dimension but one."""

    def __init__(self, length: int) -> None:
        self._length = length
        self.entries: dict[Hashable, Entry] = {}

    def extend(self, key: Hashable, present: Tensor, start: int) -> Tensor:
        """Add the slice that begins at `start`, and return a view of the past and the present together."""
        if key not in self.entries:
            self.entries[key] = Entry(present, self._length)
        entry, stop = self.entries[key], start + present.shape[-2]
        if not (entry.filled >= stop if _torch.in_backward() else entry.filled == start):
            raise CannotSlice("Its slices do not each pass every layer once.")
        return _Extend.apply(present, entry, start)


class Entry:
    """One layer's keys, or its values.

    Attributes:
        filled: The number of tokens that have been written.
        gradient: What the later slices have left for the earlier ones.
    """

    def __init__(self, like: Tensor, length: int) -> None:
        self.buffer = like.new_empty((*like.shape[:-2], length, like.shape[-1]))
        self.needs_gradient = like.requires_grad
        self.filled = 0
        self.gradient: Tensor | None = None

    def whole(self, output: Tensor | None) -> Tensor:
        """All the tokens, for a cache. Their gradient arrives before the backward pass of `output` runs."""
        return _Whole.apply(output, self) if self.needs_gradient and output is not None else self.buffer


class _Extend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, present: Tensor, entry: Entry, start: int) -> Tensor:
        stop = start + present.shape[-2]
        if entry.filled == start:  # a replay finds its tokens there already
            entry.buffer[..., start:stop, :] = present
            entry.filled = stop
        ctx.entry, ctx.start, ctx.stop = entry, start, stop
        ctx.set_materialize_grads(False)
        # `data` has a version counter of its own, so that later slices do not seem to overwrite this view.
        return entry.buffer[..., :stop, :].data

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None, None]:
        entry, start = ctx.entry, ctx.start
        later, entry.gradient = entry.gradient, None
        if later is not None and later.shape[-2] == ctx.stop:  # else a failed backward pass has left it
            gradient = later if gradient is None else gradient + later
        if gradient is None:
            return None, None, None
        entry.gradient = gradient[..., :start, :] if start else None
        return gradient[..., start:, :], None, None


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, entry: Entry) -> Tensor:
        ctx.entry = entry
        return entry.buffer.data

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        ctx.entry.gradient = gradient
        return None, None
