"""A schedule is data: for each device, the turns that it runs, in order."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from pipehelper._numbers import whole_number

# Far above real use. They turn a mistyped size into an error before it eats the machine's memory.
MAX_STAGES = 4096
MAX_VISITS = 2**20  # stages times chunks


class Kind(StrEnum):
    """What a turn computes. A backward is either one `BACKWARD`, or an `INPUT` and a later `WEIGHT`.

    An `UPLOAD` of streamed weights is in no schedule, but a profile shows it.
    """

    FORWARD = "F"
    BACKWARD = "B"
    INPUT = "I"
    WEIGHT = "W"
    UPLOAD = "U"


F, B, I, W = Kind.FORWARD, Kind.BACKWARD, Kind.INPUT, Kind.WEIGHT  # noqa: E741


class Turn(NamedTuple):
    """One piece of work. It prints as stage, kind and chunk: `2F5` is stage 2's forward of chunk 5."""

    stage: int
    kind: Kind
    chunk: int

    def __str__(self) -> str:
        return f"{self.stage}{self.kind}{self.chunk}"


@dataclass(frozen=True)
class Schedule:
    """The order of work on every device for one step.

    Attributes:
        placement: The device index of each stage.
        chunks: The number of micro-batches.
        orders: For each device index up to the largest in `placement`, its turns in order.
    """

    placement: tuple[int, ...]
    chunks: int
    orders: tuple[tuple[Turn, ...], ...]

    @classmethod
    def parse(cls, orders: str | Iterable[str]) -> Schedule:
        """Read what `str(schedule)` prints: one line of turns per device, such as `0F0 0F1 0B0 0B1`.

        Only the notation is checked here; `validate` tells whether the schedule can run.

        Raises:
            ValueError: A word is no turn, or a stage has no turn at all.
        """
        lines = orders.splitlines() if isinstance(orders, str) else orders
        parsed = tuple(tuple(map(_parse_turn, line.split())) for line in lines)
        homes: dict[int, int] = {}
        for device, order in enumerate(parsed):
            for turn in order:
                homes.setdefault(turn.stage, device)
        first_absent = next(stage for stage in range(len(homes) + 1) if stage not in homes)
        if not homes or first_absent < len(homes):
            raise ValueError(f"No device has a turn of stage {first_absent}; number the stages from 0.")
        chunks = 1 + max(turn.chunk for order in parsed for turn in order)
        return cls(*check_size([homes[stage] for stage in range(len(homes))], chunks), parsed)

    def __str__(self) -> str:
        return "\n".join(" ".join(map(str, order)) for order in self.orders)


def _parse_turn(word: str) -> Turn:
    match = re.fullmatch(r"([0-9]{1,9})([FBIW])([0-9]{1,9})", word)
    if match is None:
        raise ValueError(
            f"{word[:40]!r} is not a turn; write stage, kind (F, B, I or W) and chunk, as in 0F3."
        )
    return Turn(int(match[1]), Kind(match[2]), int(match[3]))


def check_count(name: str, value: object, low: int = 1, high: int = MAX_VISITS) -> int:
    """Return a size as an int. Every size here has an upper limit."""
    return whole_number(name, value, low, high)


def check_placement(placement: Sequence[int]) -> tuple[int, ...]:
    """Return `placement` as a tuple of device indices."""
    if not isinstance(placement, Sequence):
        raise ValueError(f"placement must list each stage's device, as in (0, 1, 2), not {placement!r}.")
    check_count("the number of stages", len(placement), high=MAX_STAGES)
    return tuple(check_count("a device index", device, 0, MAX_STAGES - 1) for device in placement)


def check_size(placement: Sequence[int], chunks: int) -> tuple[tuple[int, ...], int]:
    """Return both arguments in hashable form, refusing a step too large to plan."""
    placement, chunks = check_placement(placement), check_count("chunks", chunks)
    if len(placement) * chunks > MAX_VISITS:
        raise ValueError(
            f"{len(placement)} stages times {chunks} chunks is above the limit of {MAX_VISITS}; use fewer."
        )
    return placement, chunks


def stages_by_device(placement: Sequence[int]) -> list[list[int]]:
    """List the stages of each device index, first to last."""
    stages: list[list[int]] = [[] for _ in range(max(placement) + 1)]
    for stage, device in enumerate(placement):
        stages[device].append(stage)
    return stages
