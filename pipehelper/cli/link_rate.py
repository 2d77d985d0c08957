"""Time an upload, for a prediction that goes by this machine's link."""

from __future__ import annotations

import time

import torch

_BYTES, _TRIALS = 2**26, 3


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
