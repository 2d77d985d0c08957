"""PyTorch's process-wide settings. A block that flips one on a thread flips it for all the chunks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from pipehelper import _torch

_SWITCHES = tuple(_torch.process_wide_switches())
_GETTERS = tuple(switch.get for switch in _SWITCHES)
_CHOOSE_KERNELS = ("torch.backends.cudnn", "torch.backends.mkldnn")

Settings = list[Any]


def read() -> Settings:
    try:
        return [get() for get in _GETTERS]
    except RuntimeError:
        return list(map(_read_one, _SWITCHES))


def shared(seen: Iterable[tuple[Settings, int]], before: Settings, after: Settings) -> list[str]:
    """Those that chunks would spoil for each other, given the settings that each stage has seen.

    One that a call sets and leaves is the same for all later chunks. A choice among kernels does no harm in
    a single stage: no other thread puts it back, and any kernel gives the other stages the same result.
    """
    stages: defaultdict[str, set[int]] = defaultdict(set)
    for settings, stage in seen:
        for switch, value, *ends in zip(_SWITCHES, settings, before, after, strict=True):
            if value not in ends:
                stages[switch.name].add(stage)
    return [name for name, each in stages.items() if len(each) > 1 or name not in _CHOOSE_KERNELS]


def restore(settings: Settings) -> list[str]:
    """Put the settings back, and name those that differed."""
    if read() == settings:
        return []
    names = []
    for switch, value in zip(_SWITCHES, settings, strict=True):
        if value is not None and _read_one(switch) != value:
            switch.set(value)
            names.append(switch.name)
    return list(dict.fromkeys(names))


def _read_one(switch: _torch.Switch) -> Any:
    try:
        return switch.get()
    except RuntimeError:  # an old switch of precision refuses to answer once its new one has been used
        return None
