"""Walk, cut and join nested batches. This package knows tensors, but no threads or streams. Private."""

from pipehelper.batch.block_masks import BLOCK_MASK
from pipehelper.batch.containers import add_recipe
from pipehelper.batch.cutting import Cut, cut, uncut
from pipehelper.batch.markers import Along, Chunks, PerRow, Whole
from pipehelper.batch.outputs import join
from pipehelper.batch.registry import register_type
from pipehelper.batch.tree import (
    describe,
    first_device,
    leaves,
    map_tensors,
    named_leaves,
    snapshot,
    tensors,
    write_back,
)

__all__ = [
    "Along",
    "Chunks",
    "Cut",
    "PerRow",
    "Whole",
    "cut",
    "describe",
    "first_device",
    "join",
    "leaves",
    "map_tensors",
    "named_leaves",
    "register_type",
    "snapshot",
    "tensors",
    "uncut",
    "write_back",
]

add_recipe(*BLOCK_MASK)
