"""Warnings about chunks and outputs whose shapes do not say what their rows are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from pipehelper.batch import Cut, describe, named_leaves, tensors
from pipehelper.batch.shapes import rows_in_doubt
from pipehelper.batch.tree import Path
from pipehelper.loss.counts import find_labels
from pipehelper.loss.tracing import LossInfo
from pipehelper.runtime.engine import Engine

_MOST_OUTPUTS = 256


@dataclass
class _Earlier:
    """What a pipeline's earlier calls have shown.

    Attributes:
        widths: For each output, the rows of a chunk and the last size that went with them.
        harmless: The outputs that are square by chance, each with the rows at which it is.
    """

    widths: dict[Path, dict[int, int]] = field(default_factory=dict)
    harmless: set[tuple[Path, int]] = field(default_factory=set)


_earlier: WeakKeyDictionary[Engine, _Earlier] = WeakKeyDictionary()


def warn_of_doubtful_weights(engine: Engine, pieces: Cut, loss: LossInfo) -> None:
    """Call this where the weights are the default ones. It is silent if labels decide them."""
    rows = pieces.rows
    others = [name for name, other in pieces.readings.items() if not _in_proportion(rows, other)]
    if others and loss.labels is None and find_labels(pieces.chunks[0]) is None:
        _warn_of_readings(engine, pieces, others[0], "weighted", "Pass weight= to forward_backward, or wrap")


def warn_of_doubtful_rows(engine: Engine, pieces: Cut, output: Any) -> None:
    """`output` is the first chunk's. Unequal rows show which dimensions follow them. Equal ones may not."""
    named = [(path, leaf) for path, leaf in named_leaves(output) if isinstance(leaf, Tensor)]
    earlier = _earlier.setdefault(engine, _Earlier())
    if len(pieces.rows) > 1:
        _warn_of_other_readings(engine, pieces, [tensor for _, tensor in named])
    if len(pieces.rows) > 1 and len(set(pieces.rows)) == 1 and not pieces.dim:
        _warn_of_second_dimension(engine, pieces, output)
        _warn_of_pairs(engine, pieces, named, earlier)
    for path, tensor in named:
        if tensor.ndim in (2, 3) and (path in earlier.widths or len(earlier.widths) < _MOST_OUTPUTS):
            earlier.widths.setdefault(path, {})[pieces.rows[0]] = tensor.size(-1)


def _warn_of_other_readings(engine: Engine, pieces: Cut, outputs: Sequence[Tensor]) -> None:
    if any(not tensor.ndim and tensor.is_floating_point() for tensor in outputs):
        warn_of_doubtful_weights(engine, pieces, LossInfo())
    sizes = {len(tensor) for tensor in outputs if tensor.ndim} - {pieces.rows[0]}
    if others := [name for name, rows in pieces.readings.items() if rows[0] in sizes]:
        _warn_of_readings(engine, pieces, others[0], "joined", "Wrap")


def _warn_of_readings(engine: Engine, pieces: Cut, other: str, verb: str, remedy: str) -> None:
    taken = next(iter(pieces.readings))
    engine.warnings.once(
        ("readings", verb),
        f"The chunks are {verb} by the rows of {taken}, which are {pieces.rows[:8]}, but {other} has "
        f"{pieces.readings[other][:8]}. {remedy} each piece's tensors that do not count its rows in "
        "Whole(...), or name the one that does in the model's main_input_name.",
    )


def _in_proportion(one: Sequence[int], other: Sequence[int]) -> bool:
    return all(a * other[0] == b * one[0] for a, b in zip(one, other, strict=False))


def _warn_of_second_dimension(engine: Engine, pieces: Cut, output: Any) -> None:
    if doubt := rows_in_doubt(output, pieces.rows[0], tensors(pieces.chunks[0])):
        name = describe(doubt[0], "output")
        engine.warnings.once(
            ("rows", name),
            f"Each chunk's {name} has shape {list(doubt[1].shape)}, so its rows could be in dimension 0 or "
            "1, or in both. It is joined along 0. If that is wrong, use chunks of another size.",
        )


def _warn_of_pairs(engine: Engine, pieces: Cut, named: list[tuple[Path, Tensor]], earlier: _Earlier) -> None:
    """A matrix of rows by rows lacks the pairs whose rows are in different chunks."""
    rows = pieces.rows[0]
    squares = [(path, tensor) for path, tensor in named if _is_square(tensor, rows)]
    for path, tensor in squares:
        if engine.warnings.has_warned("pairs"):
            return
        size = len(tensor)
        seen = {count: width for count, width in earlier.widths.get(path, {}).items() if count != rows}
        if size in seen.values():  # The size stays as it is when the rows change.
            continue
        follows = any(width * rows == size * count for count, width in seen.items())
        if not follows and (path, rows) in earlier.harmless:
            continue
        inputs = tensors(pieces.chunks[0])
        if follows or not _has_width(engine.model, inputs, size) or _is_mirrored(tensor, squares):
            engine.warnings.once(
                "pairs",
                f"Each chunk's {describe(path, 'output')} has shape {list(tensor.shape)}, so it may compare "
                "every row with every other, as contrastive logits do. It is joined along dimension 0, which "
                "leaves out the pairs from different chunks, and so does a loss over it. If that is so, use "
                "a single chunk, or return the features and compare them after the call.",
            )
        else:
            earlier.harmless.add((path, rows))


def _is_square(tensor: Tensor, rows: int) -> bool:
    """Two views of each row make a matrix of twice the rows."""
    if tensor.ndim == 2:
        return tensor.size(0) == tensor.size(1) and len(tensor) in (rows, 2 * rows)
    return tensor.ndim == 3 and 1 < rows == tensor.size(0) == tensor.size(2) != tensor.size(1)


def _has_width(model: nn.Module, inputs: Sequence[Tensor], size: int) -> bool:
    """Whether the model's weights or its input account for a last dimension of that size."""
    widths = [
        weight.size(-1 if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) else 0)
        for module in model.modules()
        for name, weight in module.named_parameters(recurse=False)
        if weight.ndim == 2 or (weight.ndim > 2 and name == "weight")  # A class token also has a size of 1.
    ]
    if widths.count(size) == 1:  # a head of its own
        return True
    # Two inputs that each end in features of that size may well be compared. Integers of one shape, such as
    # tokens and their mask, are one input.
    wide = [tensor for tensor in inputs if tensor.ndim > 1]
    if len({id(tensor) if tensor.is_floating_point() else tensor.shape for tensor in wide}) > 1:
        return False
    return size in widths[-1:] or any(size in tensor.shape[1:] for tensor in wide)


def _is_mirrored(tensor: Tensor, squares: list[tuple[Path, Tensor]]) -> bool:
    """Whether the outputs also have its transpose, as those of a similarity do."""
    if tensor.ndim != 2 or not tensor.is_floating_point() or bool((tensor == tensor[0, 0]).all()):
        return False
    alike = [
        x for _, x in squares if (x.shape, x.dtype, x.device) == (tensor.shape, tensor.dtype, tensor.device)
    ]
    return any(torch.allclose(tensor.t(), other) for other in alike)
