"""The hardware under a measurement: its name, its threads, and waiting for it."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import torch

T = TypeVar("T")


def cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def accelerators(devices: Iterable[torch.device]) -> set[torch.device]:
    """Those of the devices that work behind the host's back."""
    return {device for device in devices if device.type != "cpu"}


def synchronize(devices: Iterable[torch.device]) -> None:
    """Wait until the devices have done all that was queued."""
    for device in accelerators(devices):
        torch.accelerator.synchronize(device)


@contextmanager
def intra_op_threads(count: int) -> Iterator[None]:
    """Threads that start inside the block keep its count."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def as_one_worker(run: Callable[[], T], devices: Sequence[torch.device]) -> Callable[[], T]:
    """`run`, with the threads that one CPU worker gets. On all of them, it would be no single device."""
    threads = max(1, torch.get_num_threads() // max(1, sum(device.type == "cpu" for device in devices)))
    return intra_op_threads(threads)(run)


def level_allocator() -> None:
    """Start every process with the same malloc.

    Once glibc has freed a block of up to 32 MiB, it keeps smaller ones for reuse instead of faulting their
    pages in anew. The process that ran a whole batch would have that advantage over torch's ranks.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def describe(devices: Sequence[torch.device]) -> str:
    """As in `2 x CPU worker, 2 cores of Intel Xeon Processor @ 2.00GHz, torch 2.13.0`."""
    names = [_name(device) for device in devices]
    counts = [f"{names.count(name)} x {name}" for name in dict.fromkeys(names)]
    return ", ".join([*counts, f"{cores()} cores of {_processor()}", f"torch {torch.__version__}"])


def _name(device: torch.device) -> str:
    if device.type == "cpu":
        return "CPU worker"
    return getattr(torch.get_device_module(device), "get_device_name", lambda _: device.type)(device)


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return re.sub(r"\((R|TM)\)", "", found[1]) if found else platform.processor() or platform.machine()
