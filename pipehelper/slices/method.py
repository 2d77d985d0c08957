"""How the calls of one kind are sliced. The check finds that out on a short row."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pipehelper.batch.tree import Path
from pipehelper.loss.weights import Weights
from pipehelper.slices.layout import Attention, Slice, even_cuts, slices_of
from pipehelper.slices.tokens import Tokens


class Scoring(enum.Enum):
    """What the model's own loss is."""

    SUM = enum.auto()  # over the shifted labels, divided by the count that it is given
    SHIFTED = enum.auto()  # a mean over the shifted labels
    UNSHIFTED = enum.auto()  # a mean over the labels as they are


class Threshold(NamedTuple):
    """The model takes `compare(value, length)` of a setting and a row's length. A short row got `result`."""

    name: str
    value: int
    compare: Callable[[int, int], bool]
    result: bool

    def is_crossed_at(self, length: int) -> bool:
        return self.compare(self.value, length) != self.result


@dataclass(frozen=True)
class Method:
    """All that a sliced step needs to know about the model.

    Attributes:
        config: The model's.
        cache_name: The argument that takes a cache.
        attention: What that costs.
        replaces_attention: Whether layers get their past through `PastInAttention`.
        separates_documents: Whether packed documents do not attend to each other.
        scoring: Of its own loss.
        returns_cache: Whether its outputs include one.
        fills_cache: Whether they do, or the caller has given one.
        kept: The outputs that `logits_to_keep` shortens.
        shifted: Those that have nothing for the last token.
        thresholds: The method is not known to be right for rows that cross one of these.
    """

    config: Any
    cache_name: str
    attention: Attention
    replaces_attention: bool = True
    separates_documents: bool = False
    scoring: Scoring = Scoring.SHIFTED
    returns_cache: bool = False
    fills_cache: bool = False
    kept: frozenset[Path] = frozenset()
    shifted: frozenset[Path] = frozenset()
    thresholds: frozenset[Threshold] = frozenset()

    @property
    def shifts(self) -> bool:
        return self.scoring is not Scoring.UNSHIFTED

    def slices(self, parts: Sequence[Tokens], count: int, cuts: Sequence[int] | None = None) -> list[Slice]:
        """About `count` for each part. Packed documents may make them more, or fewer."""
        return [
            each
            for index, part in enumerate(parts)
            for each in slices_of(
                index,
                part.length,
                even_cuts(part.length, count, self.attention) if cuts is None else cuts,
                part.document_starts if self.separates_documents else [0],
            )
        ]

    def weights(self, targets: list[float]) -> Weights:
        """Those of the losses of chunks that have so many targets."""
        is_sum = self.scoring is Scoring.SUM
        return Weights([1.0] * len(targets), 1.0) if is_sum else Weights(targets, sum(targets))

    def targets(self, parts: Sequence[Tokens], slices: Sequence[Slice]) -> list[float]:
        """The number of labels that each slice scores, or of its tokens where there are no labels."""
        scored = [part.scored(self.shifts) for part in parts]
        counted = [part.is_real if each is None else each for part, each in zip(parts, scored, strict=True)]
        return [float(counted[each.part][:, each.start : each.stop].sum()) for each in slices]
