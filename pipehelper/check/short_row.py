"""A short row that stands for a long one. It is built to show whatever slicing could get wrong."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipehelper.calls.kinds import magnitude
from pipehelper.loss.counts import LABELS
from pipehelper.loss.weights import COUNT, has_count
from pipehelper.slices.tokens import IGNORED, LONGEST, OFFSETS, Tokens

SHORTEST = 12  # a row with fewer tokens is never sliced
_LENGTH = 29
_PADDING = 2
_IDS = ("input_ids",)
_MOST_KINDS = 3  # larger values number something, such as documents, and need no check of their own


class Traits(NamedTuple):
    """What the rows of a call have that could change how they slice. The short row has the same.

    Attributes:
        rows: Those of each part of the short row.
        length: Its tokens.
        arguments: Their names, with their dtypes or values.
        pads_left: Whether some row begins with padding.
        pads_right: Whether one has padding after a token.
        scores_padding: Whether a label is predicted from padding that has no token before it.
        is_packed: Whether some row has several documents.
        has_offsets: Whether their offsets are given.
        cache: The class of the caller's cache.
        inner_pad: The padding token, if one comes before another token. Positions may skip it.
        scored_pad: That token, if it is among the labels. The loss may leave it out.
        kinds: For each other integer argument, such as `token_type_ids`, a low and a high value that it has.
    """

    rows: tuple[int, ...]
    length: int
    arguments: tuple[tuple[str, Any], ...]
    pads_left: bool
    pads_right: bool
    scores_padding: bool
    is_packed: bool
    has_offsets: bool
    cache: type
    inner_pad: int | None
    scored_pad: int | None
    kinds: tuple[tuple[str, int, int], ...]

    @classmethod
    def of(cls, parts: Sequence[Tokens], cache: Any, pad: int | None) -> Traits:
        """`pad` is the model's padding token."""
        longest = max(parts, key=lambda part: part.length)
        length = min(_LENGTH, longest.length)
        arguments = {name: _describe(x) for name, x in longest.kwargs.items()}
        if longest.logits_to_keep:
            arguments["logits_to_keep"] = min(longest.logits_to_keep, length // 2)
        begun = [part.is_real.cumsum(1) > 0 for part in parts]
        scored = [part.scored(shifted=True) for part in parts]
        return cls(
            rows=(min(2, max(part.rows for part in parts)), *[1] * (len(parts) > 1)),
            length=length,
            arguments=tuple(arguments.items()),
            pads_left=not all(each.all() for each in begun),
            pads_right=any((each & ~part.is_real).any() for each, part in zip(begun, parts, strict=True)),
            scores_padding=any(
                x is not None and (x & ~each).any() for x, each in zip(scored, begun, strict=True)
            ),
            is_packed=any(part.is_packed for part in parts),
            has_offsets=longest.has_offsets,
            cache=type(cache),
            inner_pad=pad if any((x[:, :-1] & ~x[:, 1:]).any() for x in _equal(parts, _IDS, pad)) else None,
            scored_pad=pad if any(x.any() for x in _equal(parts, LABELS, pad)) else None,
            kinds=tuple(_kinds(parts, name) for name, x in longest.kwargs.items() if _has_kinds(name, x)),
        )

    @property
    def cuts(self) -> list[int]:
        """Three unequal slices. In a packed row, the first has two documents, and the rest share one."""
        return [self.length // 4, self.length * 5 // 9]

    def short_row(self, tokens: Tokens) -> dict[str, Any]:
        """Arguments like those of `tokens`, with inputs from all over its rows."""
        shape, device = (sum(self.rows), self.length), tokens.main.device
        chosen = torch.linspace(0, tokens.rows * tokens.length - 1, shape[0] * shape[1], device="cpu").long()
        made = {"attention_mask": self._mask(shape), "position_ids": self._positions()}
        for name, low, high in self.kinds:  # each has a run across a cut
            columns = torch.arange(self.length, device="cpu").expand(shape)
            made[name] = torch.where(columns < sum(self.cuts) // 2, low, high)
        if labels := [tokens.kwargs[name] for name in LABELS if tokens.kwargs.get(name) is not None]:
            made["labels"] = self._labels(shape, max(0, int(labels[0].max())))
            made["shift_labels"] = made["labels"].roll(-1, 1)
        kwargs = dict(tokens.kwargs)
        for name, x in kwargs.items():
            if name == "position_ids" and x is not None:
                kwargs[name] = made[name].to(x).expand(*x.shape[:-2], *shape).contiguous()
            elif isinstance(x, Tensor) and x.dim():
                rows = x.expand(tokens.rows, *x.shape[1:])
                own = made[name].to(x) if name in made else rows.flatten(0, 1)[chosen.to(x.device)]
                kwargs[name] = own.reshape(*shape, *x.shape[2:])
        if self.inner_pad is not None and kwargs.get("input_ids") is not None:
            kwargs["input_ids"][:, _PADDING] = self.inner_pad
        if tokens.logits_to_keep:
            kwargs["logits_to_keep"] = dict(self.arguments)["logits_to_keep"]
        if has_count(kwargs):
            kwargs[COUNT] = kwargs[COUNT] * 0 + 11  # far from the number of labels
        if self.has_offsets:
            starts = [row * self.length + start for row in range(shape[0]) for start in self._documents()]
            edges = torch.tensor([*starts, shape[0] * self.length], dtype=torch.int32, device="cpu")
            kwargs |= dict.fromkeys(OFFSETS, edges.to(device)) | dict.fromkeys(
                LONGEST, int(edges.diff().max())
            )
        return kwargs

    def _documents(self) -> list[int]:
        return [0, self.cuts[0] // 2, self.cuts[0]] if self.is_packed else [0]

    def _positions(self) -> Tensor:
        edges = torch.tensor([*self._documents(), self.length], device="cpu")
        return torch.cat([torch.arange(size, device="cpu") for size in edges.diff().tolist()])

    def _mask(self, shape: tuple[int, int]) -> Tensor:
        mask = torch.ones(shape, dtype=torch.long, device="cpu")
        mask[0, : _PADDING * self.pads_left] = 0
        mask[-1, self.length - _PADDING * self.pads_right :] = 0
        return mask

    def _labels(self, shape: tuple[int, int], label: int) -> Tensor:
        """So few that one more or less shows in any precision.

        One is the first token of a slice. So either that slice or the one before it has nothing to score.
        """
        labels = torch.full(shape, IGNORED, device="cpu")
        labels[0, [self.cuts[0], -_PADDING - 1]] = label
        labels[:, -_PADDING - 2] = label
        if self.scored_pad is not None:
            labels[0, self.cuts[1] + 1] = self.scored_pad
        if self.scores_padding:
            labels[0, _PADDING] = label
        return labels


def _equal(parts: Sequence[Tokens], names: Sequence[str], token: int | None) -> list[Tensor]:
    found = (part.kwargs.get(name) for part in parts for name in names)
    return [x.cpu() == token for x in found if x is not None and token is not None]


def _has_kinds(name: str, value: Any) -> bool:
    is_known = name in (*_IDS, *LABELS, "attention_mask", "position_ids")
    return not is_known and isinstance(value, Tensor) and value.dim() == 2 and not value.is_floating_point()


def _kinds(parts: Sequence[Tokens], name: str) -> tuple[str, int, int]:
    values = torch.cat([x.cpu().flatten() for part in parts if (x := part.kwargs.get(name)) is not None])
    return name, min(int(values.min()), _MOST_KINDS), min(int(values.max()), _MOST_KINDS)


def _describe(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.dtype, value.dim(), value.requires_grad
    return magnitude(value) if type(value) in (int, float) else repr(value)
