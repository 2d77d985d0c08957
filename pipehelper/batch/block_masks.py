"""FlexAttention's `BlockMask`. It is known by name, because importing its module is slow."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor

from pipehelper.batch.containers import OBJECT, Attribute, Kind, Recipe, attributes
from pipehelper.batch.tree import map_instances


class _BlockMask(Kind):
    """Its attributes, and then the tensors that its `mask_mod` has captured, which the kernel reads too."""

    def keys(self, node: Any) -> Iterable[Hashable]:
        captured = (Attribute(f"mask_mod.captured[{index}]") for index in range(len(_captured(node))))
        return [*OBJECT.keys(node), *captured]

    def values(self, node: Any) -> Iterable[Any]:
        return [*OBJECT.values(node), *_captured(node)]

    def build(self, node: Any, values: Sequence[Any]) -> Any:
        count = len(attributes(node))
        mask, captured = OBJECT.build(node, values[:count]), iter(values[count:])
        mask.mask_mod = _map_captured(lambda _: next(captured), node.mask_mod, (node,))
        return mask


def _captured(mask: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    _map_captured(note, mask.mask_mod, (mask,))
    return found


def _map_captured(fn: Callable[[Tensor], Tensor], node: Any, outer: tuple[Any, ...]) -> Any:
    """`node` with `fn(tensor)` for each tensor that it holds. `outer` leads to it, and is left alone."""
    if isinstance(node, Tensor):
        return fn(node)
    if type(node) not in (FunctionType, partial) or any(node is each for each in outer):
        return node
    inside = partial(_map_captured, fn, outer=(*outer, node))
    if type(node) is partial:
        old = node.func, node.args, node.keywords
        function, args, keywords = new = map_instances(inside, object, old)
        return node if new is old else partial(function, *args, **keywords)
    cells, variables = list(node.__closure__ or ()), {}
    for index, cell in enumerate(cells):
        with suppress(ValueError):  # It is not assigned yet.
            if not any(cell.cell_contents is each for each in outer):
                variables[index] = cell.cell_contents
    held = variables, node.__defaults__, node.__kwdefaults__
    if (mapped := map_instances(inside, object, held)) is held:
        return node
    for index, value in mapped[0].items():
        if value is not variables[index]:
            cells[index] = CellType(value)
    function = FunctionType(node.__code__, node.__globals__, node.__name__, mapped[1], tuple(cells))
    function.__kwdefaults__ = mapped[2]
    return function


def _rows(mask: Any) -> int | None:
    """A mask that broadcasts over the rows fits any batch."""
    return mask.shape[0] if len(mask.shape) == 4 and mask.shape[0] > 1 else None


def _cut(mask: Any, start: int, stop: int) -> Any:
    """Even where the blocks are shared, `mask_mod` is asked about each row by its number in the batch."""
    has_rows, mask_mod = _rows(mask) is not None, mask.mask_mod
    values = OBJECT.values(mask)
    part = OBJECT.build(
        mask, [x[start:stop] if has_rows and isinstance(x, Tensor) and len(x) > 1 else x for x in values]
    )
    # A Python number would make torch.compile build another kernel for each chunk.
    first_row = torch.full((), start, dtype=torch.int32, device=mask.kv_indices.device)
    part.mask_mod = lambda row, head, query, key: mask_mod(row + first_row, head, query, key)
    return part


BLOCK_MASK = "torch.nn.attention.flex_attention.BlockMask", Recipe(_rows, _cut, kind=_BlockMask())
