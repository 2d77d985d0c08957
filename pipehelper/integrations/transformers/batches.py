"""Batches of transformers in which not every tensor has a row for each sample: images, and packed documents.

Importing this module registers them. That happens by itself once a model of transformers is in use.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from pipehelper.batch import register_type

_PIXELS = {"image": "pixel_values", "video": "pixel_values_videos"}
_IGNORED = -100
_CAVEAT = (
    "A packed row can be cut only if its documents do not see each other. For most models of transformers "
    "that takes position_ids and use_cache=False."
)


class _Ragged(NamedTuple):
    """An entry of which sample `i` owns the indexes from `bounds[i]` to `bounds[i + 1]` of `dim`."""

    dim: int
    bounds: Sequence[int]


@dataclass
class _Rows:
    """A batch whose samples are its rows.

    Attributes:
        inputs: The batch.
        starts: Where each sample begins among the flattened tokens, and then their number.
        ragged: The entries that the usual rules would cut wrongly.
        sequences: The numbers in `cu_seq_lens_q` and `cu_seq_lens_k`, by the last letter of their names.
    """

    inputs: Mapping[str, Any]
    starts: list[int]
    ragged: dict[str, _Ragged]
    sequences: dict[str, list[int]]

    def sizes(self) -> list[int]:
        return [stop - start for start, stop in pairwise(self.starts)]

    def cut(self, start: int, stop: int) -> dict[str, Any]:
        chunk: dict[str, Any] = {}
        for key, (dim, bounds) in self.ragged.items():
            # A vision tower cannot run on no images. An empty grid stays, since without any a model would
            # number its positions in another way than it does for the whole batch.
            if bounds[start] < bounds[stop] or key.endswith("_grid_thw"):
                span = slice(bounds[start], bounds[stop])
                chunk[key] = self.inputs[key][(*[slice(None)] * dim, span) if dim else span]
        if "seq_idx" in chunk:
            chunk["seq_idx"] = chunk["seq_idx"] - chunk["seq_idx"][0, 0] + self.inputs["seq_idx"][0, 0]
        first, last = self.starts[start], self.starts[stop]
        for side, sequences in self.sequences.items():
            begin, end = bisect_left(sequences, first), bisect_left(sequences, last) + 1
            # TRL adds empty sequences to keep the shape steady for torch.compile, so chunks have them too.
            kept = len(sequences) if sequences[-1] == sequences[-2] else end - begin
            own = self.inputs[f"cu_seq_lens_{side}"][begin:end] - first
            chunk[f"cu_seq_lens_{side}"] = torch.cat([own, own[-1:].expand(kept - len(own))])
            if isinstance(self.inputs.get(f"max_length_{side}"), int):
                chunk[f"max_length_{side}"] = max(b - a for a, b in pairwise(sequences[begin:end]))
        return chunk


class _Documents(_Rows):
    """A batch of one row, whose samples are the documents that were packed into it."""


def _recognize_rows(inputs: Mapping[str, Any], model: nn.Module) -> _Rows | None:
    if (shape := _shape_of_tokens(inputs)) is None or shape[0] == 1:
        return None
    starts, ragged = list(range(0, shape.numel() + 1, shape[1])), {}
    if _has_axes(inputs.get("position_ids"), shape):
        ragged["position_ids"] = _Ragged(1, range(len(starts)))
    sequences = _sequences(inputs, starts) or {}
    if sequences and getattr(inputs.get("seq_idx"), "shape", None) == shape:
        ragged["seq_idx"] = _Ragged(0, range(len(starts)))
    ragged |= _images_and_videos(inputs, model, starts) or {}
    is_special = (ragged or sequences) and any(_configs(model))
    return _Rows(inputs, starts, ragged, sequences) if is_special else None


def _recognize_documents(inputs: Mapping[str, Any], model: nn.Module) -> _Documents | None:
    # Given a mask, transformers does not look for documents.
    if (
        (shape := _shape_of_tokens(inputs)) is None
        or shape[0] > 1
        or inputs.get("attention_mask") is not None
    ):
        return None
    starts = _document_starts(inputs, shape)
    if len(starts) < 3 or not any(_configs(model)) or _stretches_positions(model, starts):
        return None
    sequences, ragged = _sequences(inputs, starts), _images_and_videos(inputs, model, starts)
    if sequences is None or ragged is None:
        return None
    for key, value in inputs.items():
        if key == "position_ids" and _has_axes(value, shape):
            ragged[key] = _Ragged(2, starts)
        elif isinstance(value, Tensor) and value.shape[:2] == shape:
            ragged.setdefault(key, _Ragged(1, starts))
    return _Documents(inputs, starts, ragged, sequences)


def _shape_of_tokens(inputs: Mapping[str, Any]) -> torch.Size | None:
    """The rows and the length, if this is a batch of text."""
    for key, dims in ("input_ids", 2), ("inputs_embeds", 3):
        if isinstance(tokens := inputs.get(key), Tensor) and tokens.dim() == dims and not tokens.is_nested:
            return tokens.shape[:2] if tokens.numel() and not tokens.is_meta else None
    return None


def _has_axes(positions: Any, shape: torch.Size) -> bool:
    """Whether these are positions in time, height and width, which come before the rows."""
    return isinstance(positions, Tensor) and positions.shape[1:] == shape and len(positions) in (3, 4)


def _configs(model: nn.Module) -> Iterator[Any]:
    return (module.config for module in model.modules() if isinstance(module, PreTrainedModel))


def _sequences(inputs: Mapping[str, Any], starts: list[int]) -> dict[str, list[int]] | None:
    """None if a sequence reaches from one sample into the next."""
    given = {side: inputs.get(f"cu_seq_lens_{side}") for side in "qk"}
    found = {side: x.tolist() for side, x in given.items() if isinstance(x, Tensor) and x.dim() == 1}
    fits = all(set(each) >= set(starts) and each == sorted(each) for each in found.values())
    return found if fits and all(each[-1] == starts[-1] for each in found.values()) else None


def _document_starts(inputs: Mapping[str, Any], shape: torch.Size) -> list[int]:
    """Where the row may be cut, with both of its ends."""
    sequences, positions, numbers = map(inputs.get, ("cu_seq_lens_q", "position_ids", "seq_idx"))
    if isinstance(sequences, Tensor) and sequences.dim() == 1:
        found = sequences
    elif isinstance(positions, Tensor) and (positions.shape == shape or _has_axes(positions, shape)):
        positions = positions.flatten()[: shape[1]]
        found = (positions == positions[0]).nonzero()
    elif isinstance(numbers, Tensor) and numbers.shape == shape:
        found = numbers[0].diff().nonzero() + 1
    else:
        return []
    starts = sorted({start for start in found.flatten().tolist() if 0 < start < shape[1]})
    labels = inputs.get("labels") if inputs.get("shift_labels") is None else None
    if isinstance(labels, Tensor) and labels.shape == shape:
        # A document's first label is predicted from the token before it, so a cut there would lose it.
        firsts = labels[0, starts].tolist()
        starts = [start for start, label in zip(starts, firsts, strict=True) if label == _IGNORED]
    return [0, *starts, shape[1]]


def _stretches_positions(model: nn.Module, starts: list[int]) -> bool:
    """Whether the longest document changes the rotary tables of all others, which a sample may not show."""
    longest = max(stop - start for start, stop in pairwise(starts))
    for config in _configs(model):
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") in ("dynamic", "longrope"):
            return bool(
                longest > rope.get("original_max_position_embeddings", config.max_position_embeddings)
            )
    return False


def _images_and_videos(
    inputs: Mapping[str, Any], model: nn.Module, starts: list[int]
) -> dict[str, _Ragged] | None:
    """The entries that describe them. None if it is not clear which sample each belongs to."""
    ragged, ids = {}, inputs.get("input_ids")
    for medium, name in _PIXELS.items():
        if (pixels := inputs.get(name)) is None:
            continue
        tokens = (getattr(config, f"{medium}_token_id", None) for config in _configs(model))
        token = next((each for each in tokens if isinstance(each, int)), None)
        if token is None or not isinstance(ids, Tensor) or not isinstance(pixels, Tensor) or not pixels.dim():
            return None
        if not (bounds := _bounds_by_length(inputs, medium, (ids == token).flatten().cpu(), starts)):
            return None
        for key, value in inputs.items():
            is_sized = value.dim() > 0 if isinstance(value, Tensor) else isinstance(value, list)
            is_per_token = isinstance(value, Tensor) and value.shape == ids.shape and "_mask" in str(key)
            if _medium_of(str(key)) == medium and is_sized and len(value) in bounds and not is_per_token:
                ragged[key] = _Ragged(0, bounds[len(value)])
        if name not in ragged:
            return None
    return ragged


def _medium_of(key: str) -> str | None:
    """Whether an entry has something for each image or for each video. `num_images` goes by the rows."""
    if "num_" in key:
        return None
    if "video" in key or key == "second_per_grid_ts":
        return "video"
    return "image" if key.startswith(("image_", "pixel_")) else None


def _bounds_by_length(
    inputs: Mapping[str, Any], medium: str, is_placeholder: Tensor, starts: list[int]
) -> dict[int, list[int]]:
    """The samples' bounds in an entry with an item for each image, and in one with an item for each patch."""
    pixels, grid, sizes = map(inputs.get, (_PIXELS[medium], f"{medium}_grid_thw", f"{medium}_sizes"))
    assert isinstance(pixels, Tensor)
    samples = is_placeholder.split([stop - start for start, stop in pairwise(starts)])
    runs = [_runs(sample) for sample in samples]
    tokens = list(map(sum, runs))
    if isinstance(grid, Tensor) and grid.dim() == 2:
        patches = list(accumulate(grid.prod(1).tolist(), initial=0))
        images = _share_out(patches, tokens)
        return {patches[-1]: [patches[index] for index in images], len(grid): images} if images else {}
    if medium == "image" and sizes is None and pixels.dim() > 4 and len(pixels) == len(samples):
        return {}  # These are rows already, each padded to the same number of images.
    if sum(map(len, runs)) == len(pixels):
        images = list(accumulate(map(len, runs), initial=0))
    elif isinstance(sizes, Tensor) and sizes.shape == (len(pixels), 2):
        images = _share_out(list(accumulate(sizes.prod(1).tolist(), initial=0)), tokens)
    elif all(run * len(pixels) % sum(tokens) == 0 for each in runs for run in each):
        images = _share_out(range(len(pixels) + 1), tokens)  # Images or tiles of one size stand side by side.
    else:
        return {}
    return {len(pixels): images} if images else {}


def _runs(flags: Tensor) -> list[int]:
    """The length of each run of True."""
    values, lengths = flags.unique_consecutive(return_counts=True)
    return lengths[values].tolist()


def _share_out(areas: Sequence[int], tokens: list[int]) -> list[int]:
    """The samples' bounds among images whose tokens go by their area. Empty if the counts do not add up.

    Args:
        areas: The running total of the images' areas, from 0 on.
        tokens: The placeholders that each sample has.
    """
    if not (total := sum(tokens)) or not areas[-1]:
        return []
    places = {area * total: index for index, area in enumerate(areas)}
    bounds = [places.get(count * areas[-1], -1) for count in accumulate(tokens, initial=0)]
    return [] if -1 in bounds else bounds


register_type(_Rows, rows=_Rows.sizes, cut=_Rows.cut, recognize=_recognize_rows)
register_type(_Documents, rows=_Rows.sizes, cut=_Rows.cut, recognize=_recognize_documents, caveat=_CAVEAT)
