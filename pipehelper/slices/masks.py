"""A slice's attention mask, in memory that is linear in the length."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from pipehelper.runtime.memory.links import Links
from pipehelper.slices.tokens import CannotSlice

_ALIGNMENT = 16  # CUDA's attention copies a mask whose rows begin at other offsets


class Band:
    """Each query sees the keys from some first one up to itself, except for padding.

    That describes causal, sliding and chunked attention. It is read off the model's own mask, which has the
    shape (rows, 1, queries, keys), and it is kept on the host.

    Attributes:
        start: The first key that any query sees.
        is_causal: Whether each query sees all the keys from there on.
    """

    def __init__(self, mask: Tensor) -> None:
        queries, keys = mask.shape[-2:]
        sees_any, first = mask.max(-1, keepdim=True)
        first, is_real = first.masked_fill(~sees_any, keys), mask.any(-2, keepdim=True)
        if not torch.equal(_dense(first, is_real), mask):
            raise CannotSlice("Its attention is not causal.")
        first, is_real = first.cpu(), is_real.cpu()
        self.start = min(int(first.min()), keys - queries)
        self._first, self._is_real = first - self.start, is_real[..., self.start :]
        self.is_causal = bool(self._is_real.all() and not self._first.any())

    def bias(self, like: Tensor, links: Links) -> Tensor:
        """What to add to the scores of the keys from `start` on."""
        sees = _dense(links.move(self._first, like.device), links.move(self._is_real, like.device))
        keys = sees.shape[-1]
        padded = like.new_full((*sees.shape[:-1], keys + -keys % _ALIGNMENT), -math.inf)
        return padded[..., :keys].masked_fill_(sees, 0)


def _dense(first: Tensor, is_real: Tensor) -> Tensor:
    keys = torch.arange(is_real.shape[-1], device=first.device)
    return (keys >= first) & (keys <= keys[-first.shape[-2] :, None]) & is_real
