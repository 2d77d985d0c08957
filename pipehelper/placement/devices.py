"""Which devices there are, how much each can hold and how fast it is."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import torch

from pipehelper.placement.sizes import parse_size

Device = str | int | torch.device
Memory = float | str | Sequence[float | str | None] | Mapping[Any, float | str | None]

CPU = torch.device("cpu")


def resolve_devices(devices: Iterable[Device] | None = None) -> tuple[torch.device, ...]:
    """Spell out one device per worker. Entries may repeat.

    Args:
        devices: Names, accelerator indexes or devices. By default every accelerator, else two CPU workers.

    Raises:
        ValueError: The list is empty, or names a device that this machine lacks.
    """
    if devices is None:
        # Apple's one GPU has nothing to pipeline with, and lacks the calls that copies between streams need.
        return tuple(device for device in accelerators() if device.type != "mps") or (CPU, CPU)
    if isinstance(devices, str | Mapping) or not isinstance(devices, Iterable):
        raise ValueError(
            f"devices must be a list with one entry per worker, such as [0, 1], ['cuda:0', 'cuda:1'] "
            f"or ['cpu', 'cpu'], not {devices!r}."
        )
    resolved = tuple(map(_resolve, devices))
    if not resolved:
        raise ValueError("devices is empty; name at least one, or leave it out to use all of them.")
    return resolved


def accelerators() -> tuple[torch.device, ...]:
    """The accelerators that this machine has."""
    kind = torch.accelerator.current_accelerator(check_available=True)
    if kind is None:
        return ()
    return tuple(torch.device(kind.type, index) for index in range(torch.accelerator.device_count()))


def _resolve(given: Device) -> torch.device:
    index: int | None
    if isinstance(given, Integral) and not isinstance(given, bool):
        kind, index = None, int(given)
    else:
        try:
            device = torch.device(given)
        except (RuntimeError, TypeError):
            raise ValueError(f"{given!r} is not a device; write it like 'cuda:0', 0 or 'cpu'.") from None
        if device.type == "cpu":
            return CPU
        kind, index = device.type, device.index
    present = accelerators()
    if present and kind in (None, present[0].type):
        index = torch.accelerator.current_device_index() if index is None else index
        if 0 <= index < len(present):
            return present[index]
    names = ", ".join(map(str, (*present, CPU))) if present else "no accelerator; use ['cpu', 'cpu']"
    raise ValueError(f"Device {given} is not available: this machine has {names}.")


def resolve_limits(
    memory: Memory | None, devices: Sequence[torch.device], held: Mapping[torch.device, int]
) -> tuple[float, ...]:
    """The bytes that each worker may use, infinite where nothing is known.

    Args:
        memory: One size for all, or one per worker, or sizes by device as in transformers' `max_memory`.
        devices: One per worker. Workers on one device share what it has free.
        held: What the model already occupies on each device, and would give back by leaving it.
    """
    if isinstance(memory, Mapping):
        by_device = {_resolve(device): size for device, size in memory.items()}
        memory = [by_device.get(device) for device in devices]
    return tuple(
        (free_memory(device) + held.get(device, 0)) / devices.count(device)
        if size is None
        else parse_size(size)
        for device, size in zip(devices, _per_worker("memory", memory, len(devices)), strict=True)
    )


def given_for_host(memory: Memory | None) -> int | None:
    """The entry for "cpu", where the sizes are given by device."""
    sizes = {_resolve(device): size for device, size in memory.items()} if isinstance(memory, Mapping) else {}
    return None if sizes.get(CPU) is None else parse_size(sizes[CPU])


def free_memory(device: torch.device) -> float:
    """The bytes that this process could still allocate there, infinite where nothing is known."""
    if device.type == "cpu":
        return math.inf
    try:
        free, _ = torch.accelerator.get_memory_info(device)
        cached = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
    except RuntimeError:  # not every backend reports its memory
        return math.inf
    return free + cached


def resolve_speeds(speeds: Sequence[float] | None, workers: int) -> tuple[float, ...]:
    """Each worker's speed, the fastest being 1."""
    given = _per_worker("speeds", 1.0 if speeds is None else speeds, workers)
    for speed in given:
        if isinstance(speed, bool) or not isinstance(speed, Real) or not 1e-30 < float(speed) < 1e30:
            raise ValueError(f"speeds must be positive numbers, such as [1, 2], not {speeds!r}.")
    return tuple(float(speed / max(given)) for speed in given)


def _per_worker(name: str, given: Any, workers: int) -> Sequence[Any]:
    if isinstance(given, str | bytes) or not isinstance(given, Sequence):
        return [given] * workers
    if len(given) != workers:
        raise ValueError(f"{name} has {len(given)} values for {workers} devices; give one per device.")
    return given
