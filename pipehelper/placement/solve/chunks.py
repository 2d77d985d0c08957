"""How many chunks to cut, when the user does not say."""

from __future__ import annotations

from collections.abc import Sequence

import torch

CHUNKS_PER_DEVICE = 4

# Tokens times a layer's parameters that a chunk needs, for each device, to outlast the launching of its work.
# One interpreter feeds all devices, at about a millisecond for a layer's forward and backward.
_LEAST_WORK_ON_CPU, _LEAST_WORK_ON_ACCELERATOR = 1e7, 5e10
_FAR_OFF = 4


def most_chunks(workers: Sequence[torch.device]) -> int:
    """The number of chunks for a large batch. It is 1 for a lone worker, which has nothing to overlap."""
    return 1 if len(workers) <= 1 else CHUNKS_PER_DEVICE * len(workers)


def default_chunks(work: float, workers: Sequence[torch.device]) -> int:
    """Choose the number of chunks from the batch's size.

    Timings are never used: chunks decide dropout's masks and BatchNorm's batches, so results would vary.

    Args:
        work: The batch's tokens or pixels, times the parameters of a mean layer.
        workers: The device of each worker that has a stage.
    """
    on_cpu = all(device.type == "cpu" for device in workers)
    least = max(1, len(workers)) * (_LEAST_WORK_ON_CPU if on_cpu else _LEAST_WORK_ON_ACCELERATOR)
    return max(1, min(most_chunks(workers), int(work / least)))


def is_far_off(guessed: float, seen: float) -> bool:
    """Whether to choose the chunks by the work that was seen. Near the best number, the speed is flat."""
    return not seen / _FAR_OFF < guessed < seen * _FAR_OFF
