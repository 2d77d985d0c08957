"""The schedules that have names."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from .costs import Costs, Stages
from .greedy import play
from .schedule import MAX_STAGES, B, F, Kind, Schedule, Turn, check_count, check_size

NAMES = ("sequential", "gpipe", "1f1b", "interleaved", "zb-h1", "zb-v", "v-half")


def check_name(name: str, known: Sequence[str] = NAMES) -> None:
    if name not in known:
        raise ValueError(f"unknown schedule {name!r}; choose from {', '.join(known)}")


def layout(name: str, devices: int, stages_per_device: int | None = None) -> tuple[int, ...]:
    check_name(name, ("auto", *NAMES))
    line = tuple(range(check_count("devices", devices, high=MAX_STAGES)))
    if name in ("zb-v", "v-half"):
        return line + line[::-1]
    return line * (stages_per_device or (2 if name == "interleaved" else 1))


def build(name: str, placement: Sequence[int], chunks: int) -> Schedule:
    check_name(name)
    return _build(name, *check_size(placement, chunks))


@functools.lru_cache(maxsize=64)
def _build(name: str, placement: tuple[int, ...], chunks: int) -> Schedule:
    stages = Stages.of(placement)
    windows = [math.ceil(sum(stages.forward[s:]) - 1e-9) for s in range(len(placement))]
    if name in ("sequential", "gpipe"):
        windows = [1 if name == "sequential" else chunks] * len(placement)
    return play(stages, chunks, windows, name in ("zb-h1", "zb-v", "v-half"))


def _one_way(placement: Sequence[int], chunks: int, kind: Kind) -> Schedule:
    placement, chunks = check_size(placement, chunks)
    orders: list[list[Turn]] = [[] for _ in range(max(placement) + 1)]
    sign = 1 if kind is F else -1
    turns = [Turn(s, kind, c) for c in range(chunks) for s in range(len(placement))]
    for turn in sorted(turns, key=lambda t: t.chunk + sign * t.stage):
        orders[placement[turn.stage]].append(turn)
    return Schedule(placement, chunks, tuple(map(tuple, orders)))


def forward_only(placement: Sequence[int], chunks: int) -> Schedule:
    return _one_way(placement, chunks, F)


def backward_only(placement: Sequence[int], chunks: int) -> Schedule:
    return _one_way(placement, chunks, B)


def auto(
    placement: Sequence[int], chunks: int, costs: Costs, in_flight: float | Sequence[float] | None = None
) -> Schedule:
    return build("zb-h1" if in_flight is None else "sequential", placement, chunks)
