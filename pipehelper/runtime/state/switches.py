"""PyTorch's process-wide settings. A block that flips one on a thread flips it for all the chunks."""

from __future__ import annotations

from typing import Any

from pipehelper import _torch

_SWITCHES = tuple(_torch.process_wide_switches())
_GETTERS = tuple(switch.get for switch in _SWITCHES)

Settings = list[Any]


def read() -> Settings:
    try:
        return [get() for get in _GETTERS]
    except RuntimeError:
        return list(map(_read_one, _SWITCHES))


def flipped(seen: Settings, before: Settings, after: Settings) -> list[str]:
    """Those that were set for a while. One that a call sets and leaves is the same for all later chunks."""
    return [
        switch.name
        for switch, value, *ends in zip(_SWITCHES, seen, before, after, strict=True)
        if value not in ends
    ]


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
