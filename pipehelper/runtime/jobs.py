"""The jobs that a step hands to the executor at the start of a run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from pipehelper.runtime.chunk import Call, Chunk, Seeds
from pipehelper.runtime.executor.executor import Job, Outcome
from pipehelper.runtime.executor.thread_state import ThreadState
from pipehelper.runtime.run_config import RunConfig
from pipehelper.schedules.schedule import F, Schedule, Turn, W


def first_jobs(
    run: RunConfig, chunks: Sequence[Chunk], call: Call, seeds: Seeds | None, forward: bool
) -> tuple[dict[Turn, Job], list[Turn]]:
    """The jobs that are known ahead, each under its first turn, and the turns that nobody will take."""
    jobs: dict[Turn, Job] = {}
    over: list[Turn] = []
    for position, number in run.route.splits:
        turn = Turn(position, W, number)
        jobs[turn] = partial(chunks[number].flush_weight_gradients, run, turn)
    for number, chunk in enumerate(chunks):
        if not chunk.has_started:
            jobs[Turn(0, F, number)] = partial(chunk.forward, run, number, call, seeds)
            continue
        cursor = chunk.resume(run, number)
        over += [Turn(position, F, number) for position in range(len(run.facts.path)) if forward]
        over += cursor.unused_backward_turns()
        if seeds is not None:
            jobs[cursor.backward_turn(-1)] = partial(chunk.backward, run, seeds)
    return jobs, over


def with_last_turns(
    schedule: Schedule, thread_state: ThreadState, on_worker_done: Callable[[int], None]
) -> tuple[Schedule, dict[Turn, Job]]:
    """The schedule with one more turn for each worker, which belongs to no chunk, and their jobs."""

    def finish(turn: Turn, worker: int) -> Outcome:
        thread_state.apply()
        on_worker_done(worker)
        return Outcome([turn])

    orders = list(schedule.orders)
    jobs: dict[Turn, Job] = {}
    for worker in set(schedule.placement):
        turn = Turn(schedule.placement.index(worker), W, schedule.chunks)
        orders[worker] += (turn,)
        jobs[turn] = partial(finish, turn, worker)
    return Schedule(schedule.placement, schedule.chunks, tuple(orders)), jobs


def seeds_after(prepare: Callable[[], None], wanting: Chunk, seeds: Seeds, chunk: Chunk) -> Sequence[Any]:
    """Seeds are asked for as a chunk's backward pass begins, which is when `wanting` needs `prepare`."""
    if chunk is wanting:
        prepare()
    return seeds(chunk)
