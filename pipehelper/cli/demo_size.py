"""How large the demo's model and chunks are: on accelerators, large enough for the overlap to show."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from pipehelper.placement.devices import resolve_limits
from pipehelper.placement.solve.chunks import default_chunks, most_chunks


class Size(NamedTuple):
    width: int
    length: int  # tokens in a row
    rows: int  # in a chunk
    is_cut_short: bool = False  # whether memory allows fewer rows than would keep the devices busy


LAYERS_PER_DEVICE = 2
ON_CPU = Size(width=128, length=64, rows=4)
ON_ACCELERATORS = Size(width=1024, length=128, rows=8)  # `size_for` adds rows

# The library's floor of work for a chunk is meant for 16 bits. Without TF32, float32 is at least this much
# slower on a card with tensor cores, and so that much less work takes as long.
_FLOAT32_SLOWDOWN = 4
# For each token a layer keeps about 16 floats times the width. As much again is allowed for the rest.
_BYTES_PER_TOKEN_AND_WIDTH = 2 * 16 * 4


def size_for(devices: Sequence[torch.device]) -> Size:
    """The fewest rows that the library would itself cut into a full set of chunks, if they fit."""
    if any(device.type == "cpu" for device in devices):
        return ON_CPU
    width, length, rows, _ = ON_ACCELERATORS
    chunks, work_per_token = most_chunks(devices), _FLOAT32_SLOWDOWN * 12 * width**2
    # A device holds the activations of as many chunks as there are devices.
    row_bytes = length * width * _BYTES_PER_TOKEN_AND_WIDTH * LAYERS_PER_DEVICE * len(devices)
    room = min(resolve_limits(None, devices, {}))
    while default_chunks(chunks * rows * length * work_per_token, devices) < chunks:
        if (rows + 1) * row_bytes > room:
            return Size(width, length, rows, is_cut_short=True)
        rows += 1
    return Size(width, length, rows)
