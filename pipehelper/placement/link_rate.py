"""Time an upload, for a prediction that goes by this machine's link."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import cache

import torch

from pipehelper.placement.link import LINK_RATE

_BYTES, _TRIALS = 2**24, 3


def rate_between(devices: Sequence[torch.device]) -> float:
    """The bytes a second to expect between any two of them, where a copy has to go by way of the host."""
    return min(measure_link(device) or LINK_RATE for device in devices if device.type != "cpu") / 2


@cache
def measure_link(device: torch.device) -> float | None:
    """The bytes a second from pinned memory to `device`, or None if it has no room or nothing is pinned."""
    try:
        source = torch.zeros(_BYTES, dtype=torch.uint8, pin_memory=True)
        target = torch.empty_like(source, device=device)
    except RuntimeError:
        return None
    times = []
    for _ in range(_TRIALS):
        torch.accelerator.synchronize(device)
        start = time.perf_counter()
        target.copy_(source, non_blocking=True)
        torch.accelerator.synchronize(device)
        times.append(time.perf_counter() - start)
    return _BYTES / min(times)
