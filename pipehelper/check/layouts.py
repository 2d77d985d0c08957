"""Ways to cut a batch whose shapes do not settle it. The check tries them, and keeps the right one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from pipehelper.batch import Along, Chunks, Cut, Whole, cut, named_leaves, uncut
from pipehelper.batch.containers import kind_of
from pipehelper.batch.custom import Custom, as_custom, recognized
from pipehelper.batch.cutting import Cutter
from pipehelper.batch.lists import Lists, is_inside
from pipehelper.batch.rows import main_source, sources
from pipehelper.batch.tree import Path

Layout = tuple[tuple[Path, int | None], ...]
"""For some tensors of a batch, the dimension that holds their rows, or None if all chunks share them."""

MostChunks = int | Callable[[Tensor], int]

_MOST_SIZES = 3  # that are tried as the number of rows


@dataclass(frozen=True)
class Batch:
    """A batch as the user gave it, with the arguments of `cut`."""

    value: Any
    most: MostChunks
    main_input: str | None
    is_call: bool
    model: nn.Module | None = None

    def whole(self) -> Cut:
        return cut(self.value, 1, main_input=self.main_input, call=self.is_call)

    def has_rows(self) -> bool:
        main = main_source(list(sources(self.value)), self.main_input)
        return main is not None and main.rows > 0

    def cut(self, layout: Layout) -> MarkedBatch:
        value = self._recognized
        for path, dim in layout:
            value = _marked(value, path, dim)
        pieces = cut(value, self.most, main_input=self.main_input, call=self.is_call, on_doubt=_ignore)
        return MarkedBatch(layout, value, pieces, self.is_call)

    def readings(self) -> Iterator[MarkedBatch]:
        """The ways to cut it, the likeliest first.

        Raises:
            TypeError: It holds something that cannot be cut.
            ValueError: It has no rows, or its markers contradict its shapes.
        """
        failure, tried = None, set()
        for layout in self._layouts():
            if layout not in tried:
                tried.add(layout)
                try:
                    yield self.cut(layout)
                except ValueError as error:
                    tried.discard(layout)
                    failure = failure or error
        if failure is not None and not tried:
            raise failure

    @cached_property
    def _recognized(self) -> Any:
        """The batch as the registered types read it, unless the rest of it cannot be cut to match."""
        if (value := recognized(self.value, self.model, checked=True)) is not self.value:
            try:
                next(replace(self, value=value, model=None).readings())
            except (TypeError, ValueError):
                return self.value
        return value

    def _layouts(self) -> Iterator[Layout]:
        yield ()
        found = list(sources(self._recognized))
        if (main := main_source(found, self.main_input)) is None or not main.rows:
            return
        votes = Counter(source.rows for source in found if source.rows != 1)
        sizes = [size for size, _ in votes.most_common(_MOST_SIZES)]
        for rows in [main.rows] if self.main_input in main.path else sizes:
            choices = self._choices(rows)
            likeliest = {path: dims[0] for path, dims in choices.items()}
            yield _layout(likeliest)
            # Where only one tensor has the batch's size somewhere else, that may be chance and no more.
            for path in sorted(choices, key=lambda path: -len(choices[path])):
                for dim in choices[path][1:] if path != main.path or len(choices[path]) > 2 else ():
                    yield _layout(likeliest | {path: dim})

    def _choices(self, rows: int) -> dict[Path, list[int | None]]:
        """For each tensor or registered object that has no marker, where it may have its rows."""
        per_row = Lists(self._recognized, call=self.is_call).per_row(rows, None)
        choices: dict[Path, list[int | None]] = {}
        for path, leaf in named_leaves(self._recognized, registered=False):
            if isinstance(leaf, Tensor) and path and leaf.dim() and not is_inside(path, per_row):
                dims: list[int | None] = [dim for dim, size in enumerate(leaf.shape) if size == rows]
                choices[path] = [None, *dims] if len(leaf) == 1 else [*dims, None]
            elif not isinstance(leaf, Custom) and path and (custom := as_custom(leaf)):
                choices[path] = [0, None] if len(custom) in (1, rows) else [None]
        return choices


@dataclass(frozen=True)
class MarkedBatch:
    """A batch with the markers that `layout` stands for, and its chunks."""

    layout: Layout
    value: Any
    pieces: Cut
    is_call: bool

    @property
    def rows(self) -> int:
        return sum(self.pieces.rows)

    @property
    def caveat(self) -> str | None:
        """Why it must stay whole unless a check has approved its chunks, if that is so."""
        customs = (each.value for each in sources(self.value) if isinstance(each.value, Custom))
        return next((each.caveat for each in customs if each.caveat), None)

    def part(self, start: int, rows: Sequence[int]) -> Cut:
        """Chunks of so many `rows`, from row `start` on."""
        if list(rows) == [self.rows]:
            return Cut([uncut(self.value)], [self.rows], self.pieces.dim, self.pieces.lists)
        before, after = [start] * bool(start), self.rows - start - sum(rows)
        sizes = [*before, *rows, *[after] * bool(after)]
        cutter = Cutter(sizes, None, call=self.is_call, independent=True, lists=self.pieces.lists)
        wanted = slice(len(before), len(before) + len(rows))
        chunks = cutter.cut(self.value)[wanted]
        ragged = {path: lengths[wanted] for path, lengths in cutter.ragged.items()}
        return Cut(chunks, list(rows), self.pieces.dim, self.pieces.lists, ragged=ragged)


def has_chunks(batch: Any) -> bool:
    """Whether the user has cut it already. There is then no whole batch to compare with."""
    return any(isinstance(source.value, Chunks) for source in sources(batch))


def _layout(dims: dict[Path, int | None]) -> Layout:
    return tuple((path, dim) for path, dim in dims.items() if dim != 0)


def _marked(node: Any, path: Path, dim: int | None) -> Any:
    """A copy of the containers along `path`, with a marker at its end."""
    if not path:
        return Whole(node) if dim is None else Along(node, dim)
    cls: type = type(node)
    if (kind := kind_of(cls)) is None:
        return node
    return kind.build(
        node, [_marked(x, path[1:], dim) if key == path[0] else x for key, x in kind.items(node)]
    )


def _ignore(*_: object) -> None:
    """What shapes leave in doubt, the check settles."""
