"""The schedules that follow a fixed pattern."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

from pipehelper.schedules.schedule import B, F, I, Kind, Schedule, Turn, W


def distribute(placement: tuple[int, ...], chunks: int, turns: Iterable[Turn]) -> Schedule:
    """Hand each turn to its stage's device, keeping their order."""
    orders: list[list[Turn]] = [[] for _ in range(max(placement) + 1)]
    for turn in turns:
        orders[placement[turn.stage]].append(turn)
    return Schedule(placement, chunks, tuple(map(tuple, orders)))


def sequential(stages: int, chunks: int) -> Iterator[Turn]:
    """Take each chunk there and back before the next one starts."""
    for chunk in range(chunks):
        yield from (Turn(stage, F, chunk) for stage in range(stages))
        yield from (Turn(stage, B, chunk) for stage in reversed(range(stages)))


def wave(placement: tuple[int, ...], chunks: int, kind: Kind) -> Iterator[Turn]:
    """Move every chunk on by one device at each tick, forwards or backwards.

    A tick depends only on the one before, so it lasts no longer than the busiest device needs for one chunk,
    whatever the stages cost. No more chunks are under way than the path has legs.
    """
    legs = _legs(placement, kind)
    for tick in range(chunks + len(legs) - 1):
        for chunk in range(max(0, tick - len(legs) + 1), min(tick + 1, chunks)):
            yield from (Turn(stage, kind, chunk) for stage in legs[tick - chunk])


def one_f_one_b(stages: int, chunks: int, split: bool = False) -> Iterator[Turn]:
    """Run one forward ahead for each later stage, then alternate.

    With `split` this is ZB-H1: each stage also puts off one weight gradient for each earlier stage, which
    fills the memory that 1F1B leaves unused there and the time in which the last gradient travels back.
    """
    for stage in range(stages):
        ahead = stages - 1 - stage
        lags = {F: 0, I: ahead, W: stages - 1} if split else {F: 0, B: ahead}
        ticks = [
            (chunk + lag, Turn(stage, kind, chunk)) for kind, lag in lags.items() for chunk in range(chunks)
        ]
        yield from (turn for _, turn in sorted(ticks, key=lambda entry: entry[0]))


def sliced(placement: tuple[int, ...], sequences: Sequence[int], split: bool) -> Iterator[Turn]:
    """1F1B for chunks that are slices. `sequences` has the number of slices in each run of tokens.

    No backward pass of a sequence can begin before its last slice has gone forward, so each stage runs that
    much further ahead. The result still needs `last_slice_first`.
    """
    legs, chunks = _legs(placement, F), sum(sequences)
    last = len(legs) - 1
    skew = int(len(legs) > len(set(placement)))  # a device with two legs must serve a different chunk in each
    turn_back = max(sequences) - 1 + skew * last
    ticks = []
    for chunk, (index, leg) in itertools.product(range(chunks), enumerate(legs)):
        lags = {F: skew * index, I if split else B: turn_back + last - index}
        for phase, (kind, lag) in enumerate((lags | {W: turn_back + last} if split else lags).items()):
            turns = [Turn(stage, kind, chunk) for stage in leg[:: 1 if kind is F else -1]]
            ticks.append(((chunk + lag, phase, chunk), turns))
    for _, turns in sorted(ticks, key=lambda entry: entry[0]):
        yield from turns


def last_slice_first(schedule: Schedule, sequences: Sequence[int]) -> Schedule:
    """Reverse the backward turns within each sequence, since a slice needs the gradients of later ones."""
    bounds = itertools.pairwise(itertools.accumulate(sequences, initial=0))
    mirror = [chunk for start, stop in bounds for chunk in reversed(range(start, stop))]
    orders = tuple(
        tuple(turn if turn.kind is F else turn._replace(chunk=mirror[turn.chunk]) for turn in order)
        for order in schedule.orders
    )
    return Schedule(schedule.placement, schedule.chunks, orders)


def breadth_first(stages: int, chunks: int, kind: Kind) -> Iterator[Turn]:
    """Take all chunks through one stage before the next, so that each device needs one stage at a time."""
    for stage in range(stages)[:: 1 if kind is F else -1]:
        yield from (Turn(stage, kind, chunk) for chunk in range(chunks))


def interleaved(devices: int, loops: int, chunks: int) -> Iterator[Turn]:
    """1F1B on a ring that every chunk goes round `loops` times, in groups of at least `devices` chunks.

    Where `devices` does not divide `chunks`, the groups grow by as little as takes up the rest.
    """
    count = max(1, chunks // devices)
    size, longer = divmod(chunks, count)
    starts = [index * size + min(index, longer) for index in range(count + 1)]
    visits = [
        (loop, chunk)
        for first, stop in itertools.pairwise(starts)
        for loop in range(loops)
        for chunk in range(first, stop)
    ]
    for device in range(devices):
        forwards = [Turn(loop * devices + device, F, chunk) for loop, chunk in visits]
        backwards = [Turn((loops - 1 - loop) * devices + device, B, chunk) for loop, chunk in visits]
        ahead = (loops - 1) * starts[1] + 2 * (devices - 1 - device)
        yield from forwards[:ahead]
        for index, backward in enumerate(backwards, ahead):
            yield from forwards[index : index + 1]
            yield backward


def _legs(placement: tuple[int, ...], kind: Kind) -> list[list[int]]:
    """The runs of stages that share a device, in the order in which a pass of this kind meets them."""
    path = range(len(placement))[:: 1 if kind is F else -1]
    return [list(leg) for _, leg in itertools.groupby(path, placement.__getitem__)]
