"""Time a schedule, or show why it cannot run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from pipehelper.schedules.costs import Costs, StageCosts
from pipehelper.schedules.schedule import B, F, I, Kind, Schedule, Turn, W, check_size
from pipehelper.schedules.spans import Span
from pipehelper.schedules.timeline import Timeline

_FAULTS_SHOWN = 8


def simulate(schedule: Schedule, costs: Costs | None = None) -> Timeline:
    """Run each device's turns in order, each as early as its input allows.

    Args:
        schedule: A training step, or one with only forwards or only backwards.
        costs: By default, every device needs one unit of time each for the forward, the input gradient and
            the weight gradient of a chunk, divided evenly among its stages.

    Raises:
        ValueError: The schedule is not valid, or the costs do not fit its stages.
    """
    kinds = {turn.kind for order in schedule.orders for turn in order}
    _check_work(schedule, forward=F in kinds or not kinds, backward=kinds != {F})
    stages = StageCosts.of(tuple(schedule.placement), costs)
    labels = [f"device {index}" for index in range(len(schedule.orders))]
    return Timeline(run(schedule, stages, forward=F in kinds), labels, shares=stages.share)


def validate(schedule: Schedule, *, forward: bool = True, backward: bool = True) -> None:
    """Check that a schedule does all of its work exactly once, on the right devices, without deadlock.

    Args:
        schedule: The schedule to check.
        forward: Whether it should hold the forward pass.
        backward: Whether it should hold the backward pass.

    Raises:
        ValueError: It does not. The message names the faulty turns; for a deadlock, it shows where each
            device stands and what it waits for.
    """
    _check_work(schedule, forward, backward)
    run(schedule, StageCosts.of(tuple(schedule.placement)), forward)


def run(schedule: Schedule, stages: StageCosts, forward: bool = True) -> list[Span]:
    """Time a schedule whose work is known to be complete. Every span comes after those that it depends on."""
    last = len(stages.placement) - 1
    whole = [input + weight for input, weight in zip(stages.input, stages.weight, strict=True)]
    durations = {F: stages.forward, B: whole, I: stages.input, W: stages.weight}
    sizes = stages.sizes or (1.0,) * schedule.chunks
    # The end of an I turn is recorded under B, so that a turn that awaits a gradient has one key to look up.
    ends: dict[tuple[int, Kind, int], float] = {}
    if not forward:
        ends = {(last, F, chunk): 0.0 for chunk in range(schedule.chunks)}
    waiting: dict[tuple[int, Kind, int], list[int]] = {}
    positions, clocks = [0] * len(schedule.orders), [0.0] * len(schedule.orders)
    runnable = list(range(len(schedule.orders)))
    spans = []
    while runnable:
        device = runnable.pop()
        order, position, clock = schedule.orders[device], positions[device], clocks[device]
        while position < len(order):
            stage, kind, chunk = turn = order[position]
            if kind == F:
                needed, delay = (stage - 1, F, chunk), stages.transfer[stage - 1]
            elif kind == W:
                needed, delay = (stage, B, chunk), 0.0
            else:
                needed = (stage + 1, B, chunk) if stage < last else (stage, F, chunk)
                delay = stages.transfer[stage]
            if needed[0] >= 0:
                if needed not in ends:
                    waiting.setdefault(needed, []).append(device)
                    break
                clock = max(clock, ends[needed] + delay)
            start, clock = clock, clock + durations[kind][stage] * sizes[chunk]
            spans.append(Span(turn, device, start, clock))
            done = (stage, B if kind == I else kind, chunk)
            ends[done] = clock
            runnable += waiting.pop(done, ())
            position += 1
        positions[device], clocks[device] = position, clock
    if waiting:
        raise ValueError(_deadlock(schedule, positions, waiting))
    return spans


def _deadlock(
    schedule: Schedule, positions: list[int], waiting: dict[tuple[int, Kind, int], list[int]]
) -> str:
    lines = ["The schedule deadlocks:"]
    for device, (stage, kind, chunk) in sorted(
        (d, need) for need, devices in waiting.items() for d in devices
    ):
        order, at, home = schedule.orders[device], positions[device], schedule.placement[stage]
        awaited = Turn(stage, kind if (stage, kind, chunk) in schedule.orders[home] else I, chunk)
        around = [*order[max(0, at - 2) : at], f"[{order[at]}]", *order[at + 1 : at + 3]]
        lines.append(
            f"  device {device} stops at position {at}, {' '.join(map(str, around))}, "
            f"and waits for {awaited} on device {home}"
        )
    return "\n".join(lines)


def _check_work(schedule: Schedule, forward: bool, backward: bool) -> None:
    check_size(schedule.placement, schedule.chunks)
    faults = list(_faults(schedule, forward, backward))
    if faults:
        more = f"; and {len(faults) - _FAULTS_SHOWN} more" if len(faults) > _FAULTS_SHOWN else ""
        raise ValueError(f"The schedule is not valid: {'; '.join(faults[:_FAULTS_SHOWN])}{more}.")


def _faults(schedule: Schedule, forward: bool, backward: bool) -> Iterator[str]:
    placement = schedule.placement
    given = Counter((device, turn) for device, order in enumerate(schedule.orders) for turn in order)
    for stage, device in enumerate(placement):
        for chunk in range(schedule.chunks):
            kinds = [F] if forward else []
            if backward:
                parts = (device, (stage, I, chunk)) in given or (device, (stage, W, chunk)) in given
                kinds += [I, W] if parts and (device, (stage, B, chunk)) not in given else [B]
            for kind in kinds:
                turn = Turn(stage, kind, chunk)
                times = given.pop((device, turn), 0)
                if times != 1:
                    yield (
                        f"device {device} runs {turn} {times} times"
                        if times
                        else f"device {device} omits {turn}"
                    )
    for device, turn in given:
        if turn.stage in range(len(placement)) and placement[turn.stage] != device:
            yield f"device {device} runs {turn}, which belongs on device {placement[turn.stage]}"
        else:
            yield f"device {device} runs {turn}, which is not part of the step"
