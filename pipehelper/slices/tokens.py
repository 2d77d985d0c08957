"""The arguments of a causal model's call, seen as rows of tokens."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pipehelper.batch.containers import is_cache
from pipehelper.batch.tree import SCALARS
from pipehelper.loss.counts import LABELS, holds_classes

IGNORED = -100
MAIN_INPUTS = ("input_ids", "inputs_embeds")
CACHES = ("cache", "past_key_values")  # transformers has renamed the argument
OFFSETS, LONGEST = ("cu_seq_lens_q", "cu_seq_lens_k"), ("max_length_q", "max_length_k")  # of packed documents


class CannotSlice(ValueError):
    """The message is a sentence that says why."""


@dataclass(frozen=True)
class Tokens:
    """Keyword arguments whose tensors have an entry for each token, or a single number.

    Attributes:
        kwargs: Those arguments.
        cache: The empty cache that the caller wants filled, if any.
        has_offsets: Whether the caller also gave the offsets of packed documents. Slices do without them.
    """

    kwargs: Mapping[str, Any]
    cache: Any = None
    has_offsets: bool = False

    @classmethod
    def of(cls, kwargs: Mapping[str, Any]) -> Tokens:
        """Raises `CannotSlice` for any other arguments."""
        own = {name: x for name, x in kwargs.items() if name not in (*CACHES, *OFFSETS, *LONGEST)}
        cache = next((kwargs[name] for name in CACHES if kwargs.get(name) is not None), None)
        offsets = [kwargs[name] for name in OFFSETS if kwargs.get(name) is not None]
        tokens = cls(own, cache, bool(offsets))
        if not any(isinstance(own.get(name), Tensor) and own[name].dim() > 1 for name in MAIN_INPUTS):
            raise CannotSlice("It is given neither input_ids nor inputs_embeds.")
        if cache is not None and not (is_cache(type(cache)) and cache.get_seq_length() == 0):
            raise CannotSlice("It is given a cache that holds tokens already.")
        for name, value in own.items():
            if not tokens._fits(name, value):
                raise CannotSlice(f"Its argument {name} does not have one entry for each token.")
        if any(each.cpu().unique().tolist() != tokens._offsets() for each in offsets):  # TRL repeats the last
            raise CannotSlice(f"Its {OFFSETS[0]} and its position_ids disagree about the documents.")
        return tokens

    @property
    def main(self) -> Tensor:
        return next(self.kwargs[name] for name in MAIN_INPUTS if self.kwargs.get(name) is not None)

    @property
    def rows(self) -> int:
        return len(self.main)

    @property
    def length(self) -> int:
        return self.main.shape[1]

    @property
    def logits_to_keep(self) -> int:
        return self.kwargs.get("logits_to_keep") or 0

    @cached_property
    def is_real(self) -> Tensor:
        """On the host, whether each token is other than padding."""
        mask = self._on_host("attention_mask")
        return (
            torch.ones(self.rows, self.length, dtype=torch.bool, device="cpu") if mask is None else mask != 0
        )

    @cached_property
    def last_position(self) -> int:
        return self.length - 1 if self._positions is None else int(self._positions.max())

    @cached_property
    def document_starts(self) -> list[int]:
        """The columns at which the positions of some row begin again, and the first."""
        if (positions := self._positions) is None or not self.is_real.all():
            return [0]
        jumps = positions.diff() != 1
        if jumps.any() and (positions.dim() > 2 or positions[..., 1:][jumps].any()):
            raise CannotSlice("Its position_ids neither count up nor begin each document at 0.")
        return [0, *(jumps.flatten(0, -2).any(0).nonzero().flatten() + 1).tolist()]

    @property
    def is_packed(self) -> bool:
        return len(self.document_starts) > 1

    @cached_property
    def shift_labels(self) -> Tensor | None:
        """The label that each token predicts. It may lie in the next slice, so the shift comes first."""
        labels, given = self.kwargs.get("labels"), self.kwargs.get("shift_labels")
        return (
            given
            if given is not None or labels is None
            else functional.pad(labels[:, 1:], (0, 1), value=IGNORED)
        )

    def scored(self, shifted: bool) -> Tensor | None:
        """On the host, whether the loss scores each token's output. None if there are no labels."""
        labels = self.shift_labels if shifted else self.kwargs.get("labels")
        return None if labels is None else labels.cpu() != IGNORED

    def with_rows(self, rows: Sequence[int]) -> Tokens:
        """These rows, in this order."""

        def chosen(name: str, x: Any) -> Any:
            if not _is_per_token(x) or x.shape[dim := _token_dim(name) - 1] == 1:
                return x
            if isinstance(rows, range):
                return x.narrow(dim, rows.start, len(rows))
            # An index tensor would have to be copied to the device, which stalls the host.
            return torch.stack([x.select(dim, row) for row in rows], dim)

        return Tokens({name: chosen(name, x) for name, x in self.kwargs.items()}, None, self.has_offsets)

    def between(self, start: int, stop: int, first: int, shifts: bool) -> dict[str, Any]:
        """The arguments for these tokens, which attend to those from `first` on."""
        kwargs = dict(self.kwargs)
        if shifts and self.shift_labels is not None:
            kwargs["shift_labels"] = self.shift_labels
        for name, x in kwargs.items():
            if _is_per_token(x):
                begin = first if name == "attention_mask" else start
                kwargs[name] = x.narrow(_token_dim(name), begin, stop - begin).contiguous()
        if self.logits_to_keep:
            kwargs["logits_to_keep"] = max(1, self.logits_between(start, stop))  # 0 would mean all
        return kwargs

    def logits_between(self, start: int, stop: int) -> int:
        """How many of the `logits_to_keep` belong to these tokens."""
        return max(0, stop - max(start, self.length - self.logits_to_keep))

    @cached_property
    def _positions(self) -> Tensor | None:
        return self._on_host("position_ids")

    def _offsets(self) -> list[int]:
        """Where each document begins and ends, with the rows laid end to end."""
        rows = [self.with_rows(range(row, row + 1)).document_starts for row in range(self.rows)]
        starts = [row * self.length + start for row, own in enumerate(rows) for start in own]
        return [*starts, self.rows * self.length]

    def _on_host(self, name: str) -> Tensor | None:
        return None if (tensor := self.kwargs.get(name)) is None else tensor.cpu()

    def _fits(self, name: str, value: Any) -> bool:
        if not isinstance(value, Tensor):
            return type(value) in SCALARS or (
                type(value) is dict and not value
            )  # as `generate` has for images
        if not value.dim() or name == "logits_to_keep":
            return name != "logits_to_keep"
        if name in (*LABELS, "attention_mask"):
            return value.shape == (self.rows, self.length) and (name not in LABELS or holds_classes(value))
        shape = value.shape[-2:] if _token_dim(name) < 0 else value.shape[:2]
        return shape in ((self.rows, self.length), (1, self.length))


def _is_per_token(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


def _token_dim(name: str) -> int:
    return -1 if name == "position_ids" else 1  # models that place images have several positions for a token
