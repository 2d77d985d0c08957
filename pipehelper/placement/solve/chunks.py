"""How many chunks to cut, when the user does not say."""

from __future__ import annotations

from collections.abc import Sequence

import torch

CHUNKS_PER_DEVICE = 4

# Tokens times a layer's parameters that a chunk needs, for each device at work, to outlast its launching.
# One interpreter feeds all devices, at 3 to 5 ms for a layer's forward and backward. The figure for
# accelerators comes from `python -m benchmarks.simulation chunks`.
_LEAST_WORK_ON_CPU, _LEAST_WORK_ON_ACCELERATOR = 1e7, 7.5e10
_FAR_OFF = 4


def most_chunks(workers: Sequence[torch.device]) -> int:
    """The number of chunks for a large batch. It is 1 for a lone worker, which has nothing to overlap."""
    return 1 if len(workers) <= 1 else CHUNKS_PER_DEVICE * len(workers)


def chunks_to_fill_a_ring(workers: int) -> int:
    """How many chunks' activations a worker holds at most, if two stages on each are to pay in training."""
    return workers + workers // 2


def default_chunks(work: float, workers: Sequence[torch.device]) -> int:
    """Choose the number of chunks from the batch's size.

    Timings are never used: chunks decide dropout's masks and BatchNorm's batches, so results would vary.

    Args:
        work: The batch's tokens or pixels, times the parameters of a mean layer.
        workers: The device of each worker that has a stage.
    """
    count, most = max(1, len(workers)), most_chunks(workers)
    if all(device.type == "cpu" for device in workers):
        return max(1, min(most, int(work / (count * _LEAST_WORK_ON_CPU))))
    for chunks in range(most, 1, -1):
        # A few chunks keep only a few devices at work, and so leave the host more time for each.
        at_work = count * chunks / (chunks + count - 1)
        if work / chunks >= at_work * _LEAST_WORK_ON_ACCELERATOR:
            return chunks
    return 1


def is_far_off(guessed: float, seen: float) -> bool:
    """Whether to choose the chunks by the work that was seen. Near the best number, the speed is flat."""
    return not seen / _FAR_OFF < guessed < seen * _FAR_OFF
