"""The rows of a batch that has `Chunks` in it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from pipehelper.batch.lists import Lists, are_alike, is_inside, is_target
from pipehelper.batch.markers import Chunks
from pipehelper.batch.rows import Source, even_rows, name_of, refuse_no_rows, sources
from pipehelper.batch.tree import Path


class Reading(NamedTuple):
    """One way to count the rows: what is counted in each piece."""

    parts: Sequence[Source]

    @property
    def rows(self) -> list[int]:
        return [part.rows for part in self.parts]

    @property
    def main(self) -> Source:
        return self.parts[0]


class RowsOfPieces(NamedTuple):
    """`readings` has the rows that each part of the batch would give, and is empty unless they disagree."""

    main: Source | None
    rows: list[int]
    lists: set[Path]
    readings: dict[str, list[int]]


def rows_of_pieces(
    marked: list[Source], beside: Source | None, main_input: str | None, call: bool
) -> RowsOfPieces:
    """`marked` are the batch's `Chunks`, and `beside` is what has rows outside of them."""
    marked = sorted(marked, key=lambda source: main_input not in source.path)
    markers = [_Pieces(marker, main_input, call) for marker in marked]
    count = len(marked[0].value.pieces)
    if beside is None and len(markers) == 1 and any(markers[0].mains) and None in markers[0].mains:
        raise ValueError(
            f"Piece {markers[0].mains.index(None)} of {name_of(marked[0].path, call)} has no tensor with "
            "rows, though others do. Leave empty pieces out."
        )
    readings = [reading for marker in markers for reading in marker.readings(beside is not None)]
    if beside is not None:
        refuse_no_rows(beside, call)
        # Where nothing fits, cutting names the tensor that disagrees.
        readings = [reading for reading in readings if sum(reading.rows) == beside.rows] or readings[:1]
    if readings:
        chosen, *others = _plausible(readings, main_input)
        lists = {path for marker in markers for path in marker.lists_with(chosen.rows)}
        others = [other for other in others if other.rows != chosen.rows]
        named = {name_of(each.main.path, call): each.rows for each in [chosen, *others]} if others else {}
        return RowsOfPieces(chosen.main, chosen.rows, lists, named)
    if beside is None:
        return RowsOfPieces(None, [1] * count, set(), {})
    if beside.rows < count:
        raise ValueError(
            f"{name_of(marked[0].path, call)} has {count} pieces, but {name_of(beside.path, call)} has only "
            f"{beside.rows} rows. Use fewer pieces."
        )
    return RowsOfPieces(beside, even_rows(beside.rows, count), set(), {})


class _Pieces:
    """The tensors and lists of each piece of one `Chunks`."""

    def __init__(self, marker: Source, main_input: str | None, call: bool) -> None:
        self._path, self._call = marker.path, call
        self._sources = [list(sources(piece, prefix=marker.path)) for piece in marker.value.pieces]
        if any(isinstance(source.value, Chunks) for found in self._sources for source in found):
            raise ValueError(
                f"{name_of(marker.path, call)} has Chunks inside Chunks. Keep only the outer one."
            )
        self._lists = [Lists(piece, marker.path) for piece in marker.value.pieces]
        self.mains = [
            lists.main(found, main_input) for lists, found in zip(self._lists, self._sources, strict=True)
        ]

    def readings(self, has_beside: bool) -> list[Reading]:
        """The most likely comes first."""
        lengths = self._lengths()
        own = [reading for reading in lengths if reading.main.path == self._path]
        mains = [main for main in self.mains if main is not None]
        if len(mains) < len(self.mains):
            return own
        # A piece may be too small to show that its list has the rows, so one that shows it speaks for all.
        shown = {main.path for main in mains if main.is_list}
        for reading in lengths:
            varies = len(set(reading.rows)) > 1 and are_alike(reading.main.value)
            if reading.main.path in shown or (varies and is_inside(mains[0].path, [reading.main.path])):
                return [reading, *(self._tensors() if has_beside else ())]
        for main in mains:
            refuse_no_rows(main, self._call)
        unsure = {path for lists in self._lists for path in lists.in_doubt}
        others = [each for each in lengths if each.main.path in unsure or each.rows == [1] * len(mains)]
        others = [each for each in others if is_inside(mains[0].path, [each.main.path])]
        return [Reading(mains), *(own if has_beside else others), *self._tensors(self.lists_with(None))]

    def lists_with(self, rows: list[int] | None) -> set[Path]:
        """The lists that have an item for each of the pieces' `rows`, by default those of their `mains`."""
        rows = rows or [main.rows if main else 0 for main in self.mains]
        found: set[Path] = set()
        for lists, main, count in zip(self._lists, self.mains, rows, strict=False):
            found |= lists.per_row(count, main if main and main.rows == count else None)
        if len(set(rows)) > 1:
            found.update(reading.main.path for reading in self._lengths() if reading.rows == rows)
        return found

    def _lengths(self) -> list[Reading]:
        return [
            Reading([Source(path, lists.found[path], 0) for lists in self._lists])
            for path in self._lists[0].found
            if all(isinstance(lists.found.get(path), list) for lists in self._lists)
        ]

    def _tensors(self, lists: set[Path] | None = None) -> list[Reading]:
        """Those that every piece has, other than in `lists`. One that they all share has no rows."""
        tables = [{source.path: source for source in found} for found in self._sources]
        common = [path for path in tables[0] if all(path in table for table in tables)]
        columns = [[table[path] for table in tables] for path in common if not is_inside(path, lists or ())]
        return [
            Reading(parts)
            for parts in columns
            if all(part.rows for part in parts) and any(part.value is not parts[0].value for part in parts)
        ]


def _plausible(readings: list[Reading], main_input: str | None) -> list[Reading]:
    """The readings that nothing speaks against, of which the first is taken."""
    first = readings[0]
    if main_input is not None and main_input in first.main.path:
        return [first]
    if all(reading.rows == first.rows for reading in readings):
        return [first]
    stacks = [reading for reading in readings if isinstance(reading.main.value, Tensor)]
    targets = [reading for reading in stacks if is_target(reading.main.path)]

    def counts_tokens(reading: Reading) -> bool:
        """A recurrent state also has another tensor's first size as its second, so that is not enough."""
        longer = [each for each in stacks if each.rows != reading.rows == _second_sizes(each)]
        if reading.rows == _second_sizes(reading) and longer:  # a mask of tokens by tokens
            return True
        return len(longer) > 1 and any(each is target for each in longer for target in targets)

    return [reading for reading in readings if not counts_tokens(reading)] or readings


def _second_sizes(reading: Reading) -> list[int]:
    stacked = [part.value for part in reading.parts if isinstance(part.value, Tensor) and not part.dim]
    return [tensor.size(1) for tensor in stacked if tensor.ndim > 1]
