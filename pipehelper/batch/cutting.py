"""Cut a batch into chunks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from pipehelper._numbers import whole_number
from pipehelper._warn import warn
from pipehelper.batch.containers import Attribute, extras, kind_of, with_attributes
from pipehelper.batch.markers import Along, Chunks, Marker, Whole, check_chunk_count
from pipehelper.batch.rows import Source, holds_rows, is_per_row, main_source, sources
from pipehelper.batch.shapes import rows_in_doubt
from pipehelper.batch.tree import MAX_DEPTH, SCALARS, Path, describe, leaves, map_instances, too_deep


@dataclass(frozen=True)
class Cut:
    """A batch in chunks.

    Attributes:
        chunks: The batches, without markers. They share the original's memory, but no container.
        rows: The rows of each chunk.
        dim: The dimension along which the tensor that defines the rows was cut.
    """

    chunks: list[Any]
    rows: list[int]
    dim: int


def cut(
    batch: Any, chunks: int | Callable[[Tensor], int], *, main_input: str | None = None, call: bool = False
) -> Cut:
    """Cut a batch into chunks whose sizes differ by at most one row, or as its `Chunks` say.

    Args:
        batch: Any nesting of tensors, markers and plain values.
        chunks: The most chunks to make, or a function from the tensor that defines the rows to that number.
        main_input: The key, at any depth, of the tensor that defines the rows; by default the first tensor.
        call: Whether the batch is the `(args, kwargs)` of a call, which errors then name as such.

    Raises:
        ValueError: The batch is empty, contains itself, or has tensors whose rows disagree.
        TypeError: It holds an object with data that cannot be cut.
    """
    most = chunks if callable(chunks) else whole_number("chunks", chunks, least=1)
    found = list(sources(batch))
    if any(isinstance(source.value, Chunks) for source in found):
        main, rows = _rows_of_pieces(found, main_input, call)
    elif (main := main_source(found, main_input)) is not None:
        _refuse_no_rows(main, call)
        rows = _even_rows(main.rows, most(main.value) if callable(most) else most)
        if len(rows) > 1 and main.dim == 0 and (doubt := rows_in_doubt(batch, main.rows, [main.value])):
            warn(
                f"{_name(doubt[0], call)} has shape {list(doubt[1].shape)}, so the batch's rows could be in "
                "its dimension 0 or 1. It is cut along 0. Say which with Along(..., 0) or Along(..., 1)."
            )
    else:
        _refuse_no_tensor(batch, most, call)
        rows = [1]
    cutter = Cutter(rows, main, call=call, independent=True)
    return Cut(cutter.cut(batch), rows, main.dim if main else 0)


def uncut(batch: Any) -> Any:
    """The batch without its `Whole` and `Along` markers, or `None` if it is already in `Chunks`."""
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
    """

    def __init__(
        self, rows: list[int], main: Source | None, *, call: bool = False, independent: bool = False
    ) -> None:
        self.rows, self.main, self.call = rows, main, call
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
        if kind is None or cls is PackedSequence:
            return self._leaf(node, path, depth)
        if isinstance(node, (list, tuple)) and self._has_value_per_row(node, path):
            bounds = pairwise(accumulate(self.rows, initial=0))
            return [_own(kind.build(node, node[start:stop]), depth) for start, stop in bounds]
        columns = [
            self._tensor(value, dim, (*path, key))
            if type(value) is Tensor
            else self.cut(value, dim, (*path, key), depth + 1)
            for key, value in kind.items(node)
        ]
        entries = zip(*columns, strict=True) if columns else [()] * self.count
        chunks = [kind.build(node, values) for values in entries]
        if cls not in (dict, tuple, list) and self.count > 1:
            for name, value in extras(node).items():  # such as a BatchEncoding's tokens for each row
                pieces = self.cut(value, dim, (*path, Attribute(name)), depth + 1)
                for chunk, piece in zip(chunks, pieces, strict=True):
                    with_attributes(chunk, {name: piece})
        return chunks

    def _has_value_per_row(self, node: Sequence[Any], path: Path) -> bool:
        is_args = self.call and len(path) < 2
        return self.count > 1 and len(node) == self.total and not is_args and is_per_row([node])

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
        if isinstance(leaf, Chunks):
            if len(leaf.pieces) != self.count:
                raise ValueError(
                    f"{_name(path, self.call)} has {len(leaf.pieces)} pieces, but the batch has {self.count} "
                    "chunks. Give every Chunks the same number of pieces, and put none inside another."
                )
            return [_own(piece, depth) for piece in leaf.pieces]
        if self.count > 1 and holds_rows(leaf):
            raise self._uncuttable(type(leaf).__name__, path)
        return [leaf] * self.count

    def _mismatch(self, shape: torch.Size, dim: int, path: Path) -> ValueError:
        origin = f" (those of {_name(self.main.path, self.call)})" if self.main else ""
        fitting = next((index for index, size in enumerate(shape) if size == self.total), "dim")
        return ValueError(
            f"{_name(path, self.call)} has shape {list(shape)}, but the batch has {self.total} rows{origin} "
            f"along dimension {dim}. Wrap it in Whole(...) to give it to every chunk, in "
            f"Along(..., {fitting}) if its rows are in another dimension, or cut it with Chunks([...])."
        )

    def _uncuttable(self, what: str, path: Path) -> TypeError:
        return TypeError(
            f"{_name(path, self.call)} is a {what}, which may hold data of some rows but cannot be cut. "
            "Pass one for each chunk with Chunks([...]), wrap it in Whole(...) if every chunk can share it, "
            "or use a single chunk."
        )


def _own(node: Any, depth: int) -> Any:
    """`node` with containers of its own and no markers."""
    return Cutter([1], None).cut(node, depth=depth + 1)[0]


def _unmarked(node: Any, depth: int) -> Any:
    return map_instances(lambda marker: _own(marker, depth), Marker, node)


def _name(path: Path, call: bool) -> str:
    if call and path:
        return describe(path[1:], "kwargs" if path[0] else "args")
    return describe(path, "batch")


def _even_rows(total: int, most: int) -> list[int]:
    count = min(total, whole_number("chunks", most, least=1))
    check_chunk_count(count)
    size, longer = divmod(total, count)
    return [size + 1] * longer + [size] * (count - longer)


def _rows_of_pieces(
    found: list[Source], main_input: str | None, call: bool
) -> tuple[Source | None, list[int]]:
    """The rows of a batch that has `Chunks` in it, and the tensor that they were read from."""
    marked = [source for source in found if isinstance(source.value, Chunks)]
    marked.sort(key=lambda source: main_input not in source.path)
    beside = main_source([s for s in found if isinstance(s.value, Tensor) and s.rows != 1], main_input)
    counted: list[tuple[Source | None, list[int]]] = []
    for marker in marked:
        pieces = marker.value.pieces
        mains = [_main_of_piece(piece, marker.path, main_input, call) for piece in pieces]
        if all(mains):
            counted.append((mains[0], [main.rows for main in mains if main]))
        elif any(mains) and beside is None and len(marked) == 1:
            raise ValueError(
                f"Piece {mains.index(None)} of {_name(marker.path, call)} has no tensor with rows, "
                "though others do. Leave empty pieces out."
            )
        if all(isinstance(piece, list) and piece for piece in pieces) and (beside or not all(mains)):
            counted.append((None, [len(piece) for piece in pieces]))  # lists with an item for each row
    count = len(marked[0].value.pieces)
    if beside is None:
        return counted[0] if counted else (None, [1] * count)
    _refuse_no_rows(beside, call)
    fitting = [(main or beside, rows) for main, rows in counted if sum(rows) == beside.rows]
    if fitting or counted:
        return (fitting or counted)[0]  # where nothing fits, cutting names the tensor that disagrees
    if beside.rows < count:
        raise ValueError(
            f"{_name(marked[0].path, call)} has {count} pieces, but {_name(beside.path, call)} has only "
            f"{beside.rows} rows. Use fewer pieces."
        )
    return beside, _even_rows(beside.rows, count)


def _main_of_piece(piece: Any, path: Path, main_input: str | None, call: bool) -> Source | None:
    found = list(sources(piece, prefix=path))
    if any(isinstance(source.value, Chunks) for source in found):
        raise ValueError(f"{_name(path, call)} has Chunks inside Chunks. Keep only the outer one.")
    if (main := main_source(found, main_input)) is not None:
        _refuse_no_rows(main, call)
    return main


def _refuse_no_rows(main: Source, call: bool) -> None:
    if not main.rows:
        raise ValueError(
            f"The batch is empty: {_name(main.path, call)} has shape {list(main.value.shape)}. "
            "Skip batches that have no rows."
        )


def _refuse_no_tensor(batch: Any, most: int | Callable[[Tensor], int], call: bool) -> None:
    found = leaves(batch)
    if all(leaf is None for leaf in found):
        raise ValueError("The batch is empty. Pass at least one tensor.")
    if not callable(most) and most > 1:
        Cutter([1, 1], None, call=call).cut(batch)  # an object that cannot be cut is the better explanation
        raise ValueError(
            f"The batch has no tensor with rows to cut into {most} chunks. "
            "Turn lists into tensors, cut it yourself and pass Chunks([...]), or use a single chunk."
        )
