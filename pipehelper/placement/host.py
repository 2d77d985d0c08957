"""How much memory the host has to spare, and how much of it a model takes already."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from pipehelper.placement.quantised import plain_tensors

# For each version of control groups: its folder, the files of the limit and of the use, and the prefix of
# the statistics that include the groups below.
_GROUPS_V1 = ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_GROUPS_V2 = ("sys/fs/cgroup", "memory.max", "memory.current", "")


def available_memory(root: Path = Path("/")) -> float:
    """The bytes that this process could still take without swapping. Only Linux says, so else infinite."""
    machine = _numbers(root / "proc/meminfo").get("MemAvailable:", math.inf) * 1024
    return max(0, min([machine, *_room_in_groups(root)]))


def _room_in_groups(root: Path) -> Iterator[int]:
    """What the limit of this process's control group leaves, and that of each group above it."""
    for line in _lines(root / "proc/self/cgroup"):
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        top, limit, use, prefix = _GROUPS_V1 if controllers else _GROUPS_V2
        own = Path(group.lstrip("/"))
        for folder in (root / top / path for path in (own, *own.parents)):
            # The kernel drops cached files before it refuses memory.
            statistics = _numbers(folder / "memory.stat")
            cached = sum(statistics.get(f"{prefix}{kind}_file", 0) for kind in ("active", "inactive"))
            with suppress(OSError, ValueError):  # the group is not visible here, or its limit is "max"
                yield int((folder / limit).read_text()) - int((folder / use).read_text()) + cached


def mapped_from_files(tensors: Iterable[Tensor]) -> set[Tensor]:
    """Those whose data lies in a memory-mapped file, and so takes no memory that the host cannot reclaim."""
    spans = []
    for line in _lines(Path("/proc/self/maps")):
        span, *_, path = line.split(maxsplit=5)
        # Shared and pinned memory have paths too, but no disk behind them.
        if path.startswith("/") and not path.startswith(("/dev/", "/memfd:", "/SYSV")):
            spans.append([int(address, 16) for address in span.split("-")])

    def is_mapped(tensor: Tensor) -> bool:
        address = max(plain_tensors(tensor), key=lambda plain: plain.nbytes).data_ptr()
        index = bisect_right(spans, address, key=lambda span: span[0])
        return index > 0 and address < spans[index - 1][1]

    return {tensor for tensor in tensors if tensor.device.type == "cpu" and is_mapped(tensor)}


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text(errors="replace").splitlines()
    except OSError:
        return []


def _numbers(path: Path) -> dict[str, int]:
    rows = map(str.split, _lines(path))
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}
