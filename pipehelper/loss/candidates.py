"""The things that a loss may be a mean over, and which of them fit what was measured."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from pipehelper.batch import Cut
from pipehelper.batch.custom import Custom
from pipehelper.batch.rows import Source, sources
from pipehelper.batch.tree import Path, named_leaves, named_sequences
from pipehelper.loss.counts import Count, holds_classes, weigh
from pipehelper.loss.weights import Weights

K = TypeVar("K", bound=Hashable)

_LARGE = 1 << 20  # elements


class Basis(enum.Enum):
    """The weightings that read no tensor of the batch."""

    GIVEN = enum.auto()  # the user's `weight`
    ROWS = enum.auto()
    SUM = enum.auto()  # the loss is no mean at all


class Measure(NamedTuple):
    """A number for each row of a tensor of the batch: the sum of `function(tensor, value)`.

    `start` and `stop` leave out a position at one end, as a loss does that shifts its targets.
    """

    path: Path
    function: Callable[[Tensor, int], Tensor]
    value: int = 0
    start: int | None = None
    stop: int | None = None

    @classmethod
    def of(cls, count: Count) -> Measure:
        return cls(count.path, torch.ne, count.ignore_index, 1 if count.shifted else None)

    def per_row(self, source: Source) -> Tensor:
        tensor = source.value.detach()
        if source.dim < tensor.dim() - 1:
            tensor = tensor[..., self.start : self.stop]
        counted = self.function(tensor, self.value).movedim(source.dim, 0)
        return counted.reshape(source.rows, -1).sum(1, dtype=torch.float32)

    def per_piece(self, pieces: Sequence[Tensor]) -> Tensor:
        """For a tensor that a registered type cuts. Each of `pieces` is what one row has of it."""
        if self.function is _length:
            return torch.tensor([len(each) for each in pieces], dtype=torch.float32, device="cpu")
        flat = [each.detach()[..., self.start : self.stop].flatten() for each in pieces]
        counted = self.function(torch.cat(flat), self.value).float()
        return torch.stack([each.sum() for each in counted.split([len(each) for each in flat])])


Weighting = Basis | Measure


def _itself(tensor: Tensor, _: int) -> Tensor:
    return tensor


def _length(tensor: Tensor, _: int) -> Tensor:
    """Stands for the size of dimension 0, such as the nodes of a graph."""
    return tensor.new_ones(len(tensor))


def _is_number(tensor: Tensor, _: int) -> Tensor:
    return ~tensor.isnan()


@dataclass(frozen=True)
class ClassWeights:
    """Gives each target the weight of its class, and 0 to those that equal `ignored`."""

    table: Tensor = field(compare=False)
    values: tuple[float, ...]

    @classmethod
    def of(cls, table: Tensor) -> ClassWeights:
        return cls(table.detach().clone(), tuple(table.tolist()))

    def __call__(self, targets: Tensor, ignored: int) -> Tensor:
        is_class = (targets != ignored) & (targets >= 0) & (targets < len(self.table))
        return self.table.to(targets.device)[targets.long() * is_class] * is_class


@dataclass
class _Ragged:
    """The tensor `whole`, which is at `path` in an object of a registered type."""

    owner: Custom
    path: Path
    whole: Tensor

    @cached_property
    def pieces(self) -> list[Tensor]:
        """What each row has of it."""
        rows = (dict(named_leaves(self.owner.part(row, row + 1))) for row in range(len(self.owner)))
        found = (row.get(self.path) for row in rows)
        return [x if isinstance(x, Tensor) and x.dim() else self.whole[:0] for x in found]


class Counts:
    """What the rows of one batch weigh under each weighting. `given` is the user's `weight`, if any."""

    def __init__(self, batch: Any, rows: int, given: Callable[[Any], Any] | None) -> None:
        self._given = given
        found = [source for source in sources(batch) if source.rows == rows]
        self._sources = {source.path: source for source in found if _is_plain(source.value)}
        self._ragged: dict[Path, _Ragged] = {}
        for path, custom, _ in found:
            for inner, leaf in named_leaves(custom.value) if isinstance(custom, Custom) else ():
                if _is_plain(leaf) and leaf.dim():
                    self._sources[path + inner] = Source(path + inner, leaf, 0)
                    self._ragged[path + inner] = _Ragged(custom, inner, leaf)
        for path, items in named_sequences(batch):
            if len(items) == rows and (numbers := _numbers_of(items)) is not None:
                self._sources[path] = Source(path, numbers, 0)
        self._running: dict[Weighting, Sequence[float]] = {Basis.ROWS: range(rows + 1)}

    def candidates(self, special: Iterable[int]) -> list[Weighting]:
        """All that are usual, the likeliest first. `special` are integers that may stand for padding."""
        measures = (each for source in self._sources.values() for each in _measures(source, set(special)))
        lengths = (Measure(path, _length) for path in self._ragged)
        return [*[Basis.GIVEN] * (self._given is not None), Basis.ROWS, Basis.SUM, *lengths, *measures]

    def by_class(self, tables: Iterable[tuple[ClassWeights, int]]) -> list[Weighting]:
        """The candidates for cross-entropies with class weights, each given with the index it ignores."""
        targets = [source for source in self._sources.values() if holds_classes(source.value)]
        return [
            Measure(source.path, table, ignored, start)
            for table, ignored in tables
            for source in targets
            for start in [None, 1][: source.value.dim()]
        ]

    def is_cheap(self, weighting: Weighting) -> bool:
        """Whether it is worth counting at every step, only to see if it begins to differ from another."""
        source = self._sources.get(weighting.path) if isinstance(weighting, Measure) else None
        return source is None or not source.value.is_floating_point() or source.value.numel() <= _LARGE

    def padding(self) -> list[Weighting]:
        """Those that read a mask, lengths or ignored targets, by which rows differ if they are padded."""
        found: list[Weighting] = []
        for path, (_, tensor, _) in self._sources.items():
            if tensor.dim() == 1 and holds_classes(tensor) and bool((tensor > 1).any()):
                found.append(Measure(path, _itself))
            elif (
                tensor.dim() > 1 and tensor.numel() <= _LARGE and bool(((tensor == 0) | (tensor == 1)).all())
            ):
                found.append(Measure(path, torch.ne if tensor.any() else torch.eq))
            elif tensor.dim() > 1 and holds_classes(tensor) and bool((tensor < 0).any()):
                found.append(Measure(path, torch.ge))
        return self.count(found)

    def count(self, weightings: Iterable[Weighting]) -> list[Weighting]:
        """Fetch their numbers from the device in one go, and return those that this batch has."""
        found = [each for each in weightings if isinstance(each, Basis) or each.path in self._sources]
        if new := [each for each in found if isinstance(each, Measure) and each not in self._running]:
            rows = [self._per_row(each) for each in new]
            table = torch.stack([row.to(rows[0].device) for row in rows]).tolist()
            self._running.update(zip(new, (list(accumulate(row, initial=0.0)) for row in table), strict=True))
        return found

    def between(self, weighting: Weighting, bounds: Sequence[int]) -> list[float] | None:
        """The weights of the rows between each two bounds. None if they do not go by rows."""
        if (running := self._running.get(weighting)) is None:
            return None
        return [float(running[stop] - running[start]) for start, stop in pairwise(bounds)]

    def filled(self, path: Path, bounds: Sequence[int]) -> int:
        """How many of the pieces between `bounds` have something of the ragged tensor at `path`."""
        self.count([measure := Measure(path, _length)])
        return sum(map(bool, self.between(measure, bounds) or ()))

    def weights(self, weighting: Weighting, pieces: Cut, start: int = 0) -> Weights:
        """Those of `pieces`, which begin at row `start`."""
        if weighting is Basis.SUM:
            return Weights([1.0] * len(pieces.rows), 1.0)
        each = self.between(weighting, list(accumulate(pieces.rows, initial=start)))
        if each is None:
            assert self._given is not None
            each = weigh(pieces.chunks, self._given)
        is_valid = all(0 <= weight < math.inf for weight in each)
        return Weights(each, sum(each)) if is_valid else Weights([0.0] * len(each), 0.0)

    def _per_row(self, measure: Measure) -> Tensor:
        if (ragged := self._ragged.get(measure.path)) is not None:
            return measure.per_piece(ragged.pieces)
        return measure.per_row(self._sources[measure.path])


def _is_plain(value: Any) -> bool:
    is_dense = isinstance(value, Tensor) and value.layout is torch.strided and not value.is_nested
    return is_dense and not value.is_complex() and value.numel() > 0


def _numbers_of(items: Sequence[Any]) -> Tensor | None:
    """For a list with an item for each row: the items if they are numbers, or else their lengths."""
    if all(type(item) in (bool, int, float) for item in items):
        return torch.tensor(items, device="cpu")
    if all(isinstance(item, list) or (isinstance(item, Tensor) and item.dim()) for item in items):
        return torch.tensor([len(item) for item in items], device="cpu")
    return None


def _measures(source: Source, special: set[int]) -> Iterator[Measure]:
    tensor = source.value.detach()
    ways: list[tuple[Callable[[Tensor, int], Tensor], int]] = [(torch.ne, 0), (torch.eq, 0)]
    if tensor.is_floating_point():
        ways += [(_is_number, 0), (torch.gt, 0), *[(_itself, 0)] * bool((tensor >= 0).all())]
    elif tensor.dtype != torch.bool:
        commonest = int(tensor.flatten()[:_LARGE].cpu().mode().values)
        special |= {commonest} if (tensor == commonest).sum() > max(2, tensor.numel() / 10) else set()
        limits = torch.iinfo(tensor.dtype)
        ways += [(torch.ne, value) for value in sorted(special - {0}) if limits.min <= value <= limits.max]
        ways += [(torch.ge, 0), *[(_itself, 0)] * (tensor.dim() == 1)]  # the latter for lengths
    has_positions = tensor.dim() == 2 and source.dim == 0
    for start, stop in [(None, None), (1, None), (None, -1)] if has_positions else [(None, None)]:
        yield from (Measure(source.path, function, value, start, stop) for function, value in ways)


def fitting(
    candidates: Mapping[K, Weights],
    parts: Sequence[Tensor],
    whole: Tensor,
    tolerance: float,
    dtype: torch.dtype | None,
) -> list[K]:
    """Those, in order, under which the vectors `parts` add up to `whole` as nearly as rounding allows.

    In bfloat16 a wrong weighting may come within `tolerance`. So each must also come about as near as the
    best of them, and as the best weights of all. `dtype` is that of an output, and None for gradients. An
    output may be a single number, which a wrong weighting hits by chance, so it must allow for more.
    """
    size = max(float(whole.norm()), math.ulp(0))

    def error(shares: Sequence[float]) -> float:
        total = sum((part * share for part, share in zip(parts, shares, strict=True) if share), -whole)
        return float(total.norm().nan_to_num(math.inf)) / size

    limit = tolerance / 10
    if len(whole) > 2 * len(parts) and all(part.isfinite().all() for part in parts):
        free = torch.linalg.lstsq(torch.stack(list(parts), 1), whole.unsqueeze(1), driver="gelsd").solution
        limit = min(tolerance / 2, max(limit, 3 * error(free.flatten().tolist())))
    errors = {key: error(weights.shares) for key, weights in candidates.items() if weights.total}
    rounding = max(1e-12, min(2 * tolerance**2, tolerance / 50))
    if dtype is not None and dtype.is_floating_point:
        rounding = max(rounding, 3 * torch.finfo(dtype).eps)
    limit = max(min(limit, 1.5 * min(errors.values(), default=0)), rounding)
    return [key for key, each in errors.items() if each <= limit]


def disagreement(candidates: Iterable[Weights]) -> float:
    """The largest part of the loss that one of them shares out in another way than the first does."""
    first, *others = (weights.shares for weights in candidates)
    return max(
        (sum(abs(a - b) for a, b in zip(first, each, strict=True)) / 2 for each in others), default=0.0
    )
