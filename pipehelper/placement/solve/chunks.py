"""How many chunks to cut, when the user does not say."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

CHUNKS_PER_DEVICE = 4

# Tokens times a layer's parameters that a chunk needs, for each device, to outlast the launching of its work.
# One interpreter feeds all devices, at about a millisecond for a layer's forward and backward.
_LEAST_WORK_ON_CPU, _LEAST_WORK_ON_ACCELERATOR = 1e7, 5e10


def most_chunks(workers: Sequence[torch.device]) -> int:
    """The number of chunks for a large batch. It is 1 for a lone worker, which has nothing to overlap."""
    return 1 if len(workers) == 1 else CHUNKS_PER_DEVICE * len(workers)


def default_chunks(main: Tensor, workers: Sequence[torch.device], layer_parameters: float) -> int:
    """Choose the number of chunks from the batch's shape.

    Timings are never used: chunks decide dropout's masks and BatchNorm's batches, so results would vary.

    Args:
        main: The tensor that defines the batch's rows.
        workers: The device of each worker that has a stage.
        layer_parameters: The mean number of parameters in a layer.
    """
    # Count tokens or pixels. An integer is one token. Floats are divided by the channels of an image
    # (dimension 1), or else by the features of a token (the last dimension).
    width = 1 if not main.is_floating_point() or main.dim() < 2 else main.shape[1 if main.dim() > 3 else -1]
    work = main.numel() / max(1, width) * layer_parameters
    on_cpu = all(device.type == "cpu" for device in workers)
    least = len(workers) * (_LEAST_WORK_ON_CPU if on_cpu else _LEAST_WORK_ON_ACCELERATOR)
    return max(1, min(most_chunks(workers), int(work / least)))
