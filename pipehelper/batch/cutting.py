"""Cut a batch into chunks."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from pipehelper._numbers import whole_number
from pipehelper.batch import doubts
from pipehelper.batch.containers import LIST, TUPLE, Attribute, extras, kind_of, recipe_of, with_attributes
from pipehelper.batch.custom import ABSENT, Custom, as_custom, recognized
from pipehelper.batch.lists import Lists
from pipehelper.batch.markers import Along, Chunks, Marker, PerRow, Whole
from pipehelper.batch.pieces import rows_of_pieces
from pipehelper.batch.rows import (
    Source,
    balanced_rows,
    even_rows,
    holds_rows,
    is_per_row,
    may_be_data,
    name_of,
    refuse_no_rows,
    sources,
)
from pipehelper.batch.tree import (
    MAX_DEPTH,
    SCALARS,
    Path,
    leaves,
    map_instances,
    named_leaves,
    tensors,
    too_deep,
)


@dataclass(frozen=True)
class Cut:
    """A batch in chunks.

    Attributes:
        chunks: The batches, without markers. They share the original's memory, but no container.
        rows: The rows of each chunk.
        dim: The dimension along which the tensor that defines the rows was cut.
        lists: Where a chunk has a list with a tensor or an object for each of its rows.
        readings: Where the tensors in `Chunks` disagree about the rows and nothing settles it, the rows that
            each would give, by its name. The first was taken.
        ragged: For each tensor that a registered type has cut, its length in each chunk, such as a number of
            nodes or images. It is 0 where a chunk does without the tensor.
    """

    chunks: list[Any]
    rows: list[int]
    dim: int
    lists: frozenset[Path] = frozenset()
    readings: Mapping[str, list[int]] = field(default_factory=dict)
    ragged: Mapping[Path, list[int]] = field(default_factory=dict)

    def fullest(self, weights: Sequence[float] | None = None) -> int:
        """The index of the first chunk that lacks the fewest tensors, and so shows the most of the model.

        One whose weight is 0 is taken only if all are.
        """

        def lacks(index: int) -> tuple[bool, int]:
            is_idle = weights is not None and not weights[index]
            return is_idle, sum(not lengths[index] for lengths in self.ragged.values())

        return min(range(len(self.chunks)), key=lacks)


def cut(
    batch: Any,
    chunks: int | Callable[[Tensor], int],
    *,
    main_input: str | None = None,
    call: bool = False,
    model: nn.Module | None = None,
    on_doubt: doubts.OnDoubt = doubts.warn_each_time,
) -> Cut:
    """Cut a batch into chunks whose sizes differ by at most one row, or as its `Chunks` say.

    Args:
        batch: Any nesting of tensors, markers and plain values.
        chunks: The most chunks to make, or a function from the tensor that defines the rows to that number.
        main_input: The key, at any depth, of the tensor that defines the rows; by default the first tensor.
        call: Whether the batch is the `(args, kwargs)` of a call, which errors then name as such.
        model: Whose batch it is, for the registered types that recognize mappings.
        on_doubt: Is told of each part whose shapes leave open how to cut it.

    Raises:
        ValueError: The batch is empty, contains itself, or has tensors whose rows disagree.
        TypeError: It holds an object with data that cannot be cut.
    """
    most = chunks if callable(chunks) else whole_number("chunks", chunks, least=1)
    batch = recognized(batch, model)
    found, lists = list(sources(batch)), Lists(batch, call=call)
    per_row: set[Path] = set()
    readings: dict[str, list[int]] = {}
    marked = [source for source in found if isinstance(source.value, Chunks)]
    declared = [source for source in found if source.is_list]
    if marked:
        outside = [
            source for source in found if isinstance(source.value, Tensor | Custom) and source.rows != 1
        ]
        beside = lists.main(declared or outside, main_input)
        main, rows, per_row, readings = rows_of_pieces(marked, beside, main_input, call)
    else:
        beside = main = lists.main(declared or found, main_input) or _main_without_tensors(
            batch, lists, most, call
        )
        rows = [1] if main is None else _rows_of(main, most, call)
    # A marker speaks only for its own list, so the others are judged as if they stood beside a tensor.
    per_row |= lists.per_row(sum(rows), None if declared else beside)
    per_row.update(source.path for source in declared)
    cutter = Cutter(rows, main, call=call, independent=True, lists=per_row)
    if len(rows) > 1 and main is not None and not marked:
        doubts.report_second_dimension(batch, found, main, per_row, call, on_doubt)
    pieces = cutter.cut(batch)
    if len(rows) > 1:
        doubts.report_lists(lists, per_row, call, on_doubt)
        doubts.report_callables(cutter.doubtful_callables, call, on_doubt)
    return Cut(pieces, rows, main.dim if main else 0, frozenset(per_row), readings, cutter.ragged)


def uncut(batch: Any) -> Any:
    """The batch without its markers, or `None` if it is already in `Chunks`."""
    if any(isinstance(source.value, Chunks) for source in sources(batch)):
        return None
    return Cutter([1], None).cut(batch)[0]


class Cutter:
    """Cuts every part of a batch into the same rows.

    Args:
        rows: The rows of each chunk. With a single chunk nothing is cut, so nothing is refused.
        main: Where the rows came from, for errors.
        call: Whether the batch is `(args, kwargs)`.
        independent: Whether autograd should treat the pieces of a tensor as unrelated. Ordinary views share
            a version counter, so editing one chunk in place would invalidate what the others saved.
        lists: Where the batch has lists with a tensor or an object for each row.
    """

    def __init__(
        self,
        rows: list[int],
        main: Source | None,
        *,
        call: bool = False,
        independent: bool = False,
        lists: Container[Path] = (),
    ) -> None:
        self.rows, self.main, self.call = rows, main, call
        self.lists = lists
        self.doubtful_callables: list[Path] = []
        self.ragged: dict[Path, list[int]] = {}
        self.count, self.total = len(rows), sum(rows)
        self._split = torch.unsafe_split_with_sizes if independent else torch.split_with_sizes
        self._pieces: dict[tuple[int, int], tuple[Tensor, Sequence[Tensor]]] = {}

    def cut(self, node: Any, dim: int = 0, path: Path = (), depth: int = 0) -> list[Any]:
        """What each chunk gets of `node`."""
        if depth > MAX_DEPTH:
            raise too_deep()
        if isinstance(node, Tensor):
            return list(self._tensor(node, dim, path))
        cls: type = type(node)
        kind = kind_of(cls)
        if kind is None or cls is PackedSequence or recipe_of(cls) is not None:
            return self._leaf(node, path, depth)
        if isinstance(node, (list, tuple)) and self._has_value_per_row(node, path):
            return self._slices(node, depth)
        columns = [
            self._tensor(value, dim, (*path, key))
            if type(value) is Tensor
            else self.cut(value, dim, (*path, key), depth + 1)
            for key, value in kind.items(node)
        ]
        entries = zip(*columns, strict=True) if columns else [()] * self.count
        chunks = [kind.build(node, values) for values in entries]
        if self.ragged and isinstance(node, Mapping):
            for chunk in chunks:
                kind.edit(chunk, {key: x for key, x in chunk.items() if x is ABSENT}, {})
        if cls not in (dict, tuple, list) and self.count > 1:
            for name, value in extras(node).items():  # such as a BatchEncoding's tokens for each row
                pieces = self.cut(value, dim, (*path, Attribute(name)), depth + 1)
                for chunk, piece in zip(chunks, pieces, strict=True):
                    with_attributes(chunk, {name: piece})
        return chunks

    def _has_value_per_row(self, node: Sequence[Any], path: Path) -> bool:
        is_args = self.call and len(path) < 2
        if self.count == 1 or len(node) != self.total or is_args:
            return False
        return path in self.lists or is_per_row([node])

    def _slices(self, items: Any, depth: int) -> list[Any]:
        build = (LIST if isinstance(items, list) else TUPLE).build
        bounds = pairwise(accumulate(self.rows, initial=0))
        return [_own(build(items, items[start:stop]), depth) for start, stop in bounds]

    def _tensor(self, tensor: Tensor, dim: int, path: Path) -> Sequence[Tensor]:
        if self.count == 1:
            return (tensor,)
        key = id(tensor), dim
        if key in self._pieces:  # a tensor that is passed twice stays one tensor in each chunk
            return self._pieces[key][1]
        if tensor.layout is not torch.strided or tensor.is_nested:
            raise self._uncuttable(f"{'nested' if tensor.is_nested else 'sparse'} tensor", path)
        shape = tensor.shape
        if -len(shape) <= dim < len(shape) and shape[dim] == self.total:
            split = self._split if type(tensor) is Tensor else torch.split_with_sizes
            pieces = split(tensor, self.rows, dim)
            self._pieces[key] = tensor, pieces
            return pieces
        if not shape or (-len(shape) <= dim < len(shape) and shape[dim] == 1):
            return (tensor,) * self.count
        raise self._mismatch(shape, dim, path)

    def _leaf(self, leaf: Any, path: Path, depth: int) -> list[Any]:
        if type(leaf) in SCALARS:
            return [leaf] * self.count
        if isinstance(leaf, Whole):
            return [_unmarked(leaf.value, depth)] * self.count
        if isinstance(leaf, Along):
            return self.cut(leaf.value, leaf.dim, path, depth + 1)
        if isinstance(leaf, PerRow):
            if self.count == 1:
                return [_own(leaf.items, depth)]
            if len(leaf.items) != self.total:
                raise ValueError(
                    f"{name_of(path, self.call)} has {len(leaf.items)} items, but the batch has {self.total} "
                    "rows. Give PerRow one item for each row, with None where a row has nothing."
                )
            return self._slices(leaf.items, depth)
        if isinstance(leaf, Chunks):
            if len(leaf.pieces) != self.count:
                raise ValueError(
                    f"{name_of(path, self.call)} has {len(leaf.pieces)} pieces, but the batch has "
                    f"{self.count} chunks. Give every Chunks the same number of pieces, and put none inside "
                    "another."
                )
            return [_own(piece, depth) for piece in leaf.pieces]
        if self.count == 1:
            return [leaf.value if isinstance(leaf, Custom) else leaf]
        if (custom := as_custom(leaf)) is not None:
            return self._custom(custom, path)
        if holds_rows(leaf):
            raise self._uncuttable(type(leaf).__name__, path)
        if may_be_data(leaf, self.total):
            self.doubtful_callables.append(path)
        return [leaf] * self.count

    def _custom(self, custom: Custom, path: Path) -> list[Any]:
        if len(custom) == 1:
            return [custom.value] * self.count
        if custom.sizes is not None and len(custom) != self.total:
            raise ValueError(
                f"{name_of(path, self.call)} has {len(custom)} rows, but the batch has {self.total} rows"
                f"{self._origin()}. Wrap what all chunks share in Whole(...), or cut it with Chunks([...])."
            )
        parts = [custom.part(start, stop) for start, stop in pairwise(accumulate(self.rows, initial=0))]
        for index, part in enumerate(parts):
            for inner, leaf in named_leaves(part):
                if leaf is ABSENT or (isinstance(leaf, Tensor) and leaf.ndim):
                    lengths = self.ragged.setdefault(path + inner, [0] * self.count)
                    lengths[index] = 0 if leaf is ABSENT else len(leaf)
        return parts

    def _origin(self) -> str:
        return f" (those of {name_of(self.main.path, self.call)})" if self.main else ""

    def _mismatch(self, shape: torch.Size, dim: int, path: Path) -> ValueError:
        fitting = next((index for index, size in enumerate(shape) if size == self.total), "dim")
        is_item = any(isinstance(key, int) for key in path[2 * self.call :])
        return ValueError(
            f"{name_of(path, self.call)} has shape {list(shape)}, but the batch has {self.total} rows"
            f"{self._origin()} along dimension {dim}. Wrap it in Whole(...) to give it to every chunk, in "
            f"Along(..., {fitting}) if its rows are in another dimension, or cut it with Chunks([...])."
            + " Wrap a list that has one item for each row in PerRow(...)."
            * is_item
        )

    def _uncuttable(self, what: str, path: Path) -> TypeError:
        return TypeError(
            f"{name_of(path, self.call)} is a {what}, which may hold data of some rows but cannot be cut. "
            "Pass one for each chunk with Chunks([...]), wrap it in Whole(...) if every chunk can share it, "
            "or use a single chunk. pipehelper.register_type teaches the pipeline to cut a class of your own."
        )


def _own(node: Any, depth: int) -> Any:
    """`node` with containers of its own and no markers."""
    return Cutter([1], None).cut(node, depth=depth + 1)[0]


def _unmarked(node: Any, depth: int) -> Any:
    return map_instances(lambda marker: _own(marker, depth), Marker, node)


def _rows_of(main: Source, most: int | Callable[[Tensor], int], call: bool) -> list[int]:
    refuse_no_rows(main, call)
    if isinstance(custom := main.value, Custom):
        # Its work is judged by its first tensor, such as the tokens of a packed row or the nodes of a graph.
        first = next(iter(tensors(custom.value)), torch.empty(main.rows, device="meta"))
        return balanced_rows(custom.sizes or (), most(first) if callable(most) else most)
    if not callable(most):
        return even_rows(main.rows, most)
    if isinstance(main.value, Tensor):
        return even_rows(main.rows, most(main.value))
    # The work of a list is judged as if its largest tensor were stacked for every row.
    largest = max(tensors(main.value), key=Tensor.numel, default=torch.empty((), device="meta"))
    return even_rows(
        main.rows, most(torch.empty(main.rows, *largest.shape, dtype=largest.dtype, device="meta"))
    )


def _main_without_tensors(
    batch: Any, lists: Lists, most: int | Callable[[Tensor], int], call: bool
) -> Source | None:
    if all(leaf is None for leaf in leaves(batch)):
        raise ValueError("The batch is empty. Pass at least one tensor.")
    if callable(most) or most == 1:
        return None
    main = lists.main_without_tensors()
    # Nothing but integers is most likely a tokenizer's output that was meant to be tensors.
    if main is not None and not all(type(leaf) is int for leaf in leaves(batch)):
        return main
    Cutter([1, 1], None, call=call).cut(batch)  # an object that cannot be cut is the better explanation
    raise ValueError(
        f"The batch has no tensor with rows to cut into {most} chunks. Turn lists into tensors, wrap one "
        "that has an item for each row in PerRow(...), pass your own Chunks([...]), or use a single chunk."
    )
