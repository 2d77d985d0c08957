"""Private. Walk, cut and join nested batches. This package knows tensors, but no threads or streams."""

from pipehelper.batch.cutting import Cut, cut, uncut
from pipehelper.batch.joining import join
from pipehelper.batch.markers import Along, Chunks, Whole
from pipehelper.batch.tree import describe, leaves, map_tensors, named_leaves, snapshot, write_back

__all__ = [
    "Along",
    "Chunks",
    "Cut",
    "Whole",
    "cut",
    "describe",
    "join",
    "leaves",
    "map_tensors",
    "named_leaves",
    "snapshot",
    "uncut",
    "write_back",
]
