"""Time pipehelper and its rivals on each workload, and check what each of them computed."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import cache
from typing import Any

from benchmarks.speed import check, contenders, fsdp, machine, torch_contender
from benchmarks.speed.contenders import Contender, DoesNotApply
from benchmarks.speed.processes import Processes
from benchmarks.speed.rehearsal import Rehearsal
from benchmarks.speed.timing import WARMUP, alternate
from benchmarks.speed.torch_rank import Rank
from benchmarks.speed.workloads import WORKLOADS, Workload
from pipehelper import schedules

DEFAULT = ("pipehelper", "torch", "fsdp", "plain", "one-at-a-time", "ceiling")
CONTENDERS = (*DEFAULT, "tuned", "parlai", "torch-padded", *schedules.NAMES)

# A trial's winner is warm already, and a contender that measures nothing needs one step.
_WARMUPS = {
    **dict.fromkeys(["tuned", "torch", "torch-padded"], 0),
    **dict.fromkeys(["fsdp", "plain", "parlai", "one-at-a-time", "ceiling"], 1),
}
_PADDING = {"torch": "; pads only what it sends", "torch-padded": "; all chunks padded to the longest row"}


def measure(options: Namespace) -> Iterator[dict[str, Any]]:
    """One record for each workload."""
    with ExitStack() as stack:

        @cache  # started when first needed, and kept for all workloads
        def ranks(entrant: str) -> Processes:
            if entrant == "rehearsal":
                return stack.enter_context(Processes([Rehearsal]))
            kind = fsdp.ShardedRank if entrant == "fsdp" else Rank
            return stack.enter_context(torch_contender.start_ranks(options.devices, kind))

        for name in options.workload:
            yield _contest(name, options, ranks)


def _contest(name: str, options: Namespace, ranks: Callable[[str], Processes]) -> dict[str, Any]:
    workload, devices = WORKLOADS[name](options.size, options.chunks), options.devices
    entries: dict[str, dict[str, Any]] = {}
    field: dict[str, Contender] = {}
    skipped = {}
    with ExitStack() as stack:
        for entrant in dict.fromkeys(options.contender):
            try:
                if entrant.startswith("torch"):
                    if entrant == "torch-padded" and not workload.ragged:
                        raise DoesNotApply("the rows have one length")
                    ranks(entrant).call("load", name, options.size, options.chunks, entrant == "torch")
                    candidates = torch_contender.setups(workload, devices, options.torch_schedule)
                    field[entrant], trial = torch_contender.fastest(
                        ranks(entrant), candidates, options.rounds
                    )
                    entries[entrant] = {"trial": trial}
                elif entrant == "fsdp":
                    if workload.count % len(devices):
                        raise DoesNotApply("its ranks need equal numbers of chunks")
                    field[entrant] = fsdp.contender(ranks(entrant), name, options.size, options.chunks)
                    entries[entrant] = {}
                else:
                    field[entrant] = stack.enter_context(_in_this_process(entrant, workload, options))
                    entries[entrant] = {}
            except DoesNotApply as reason:
                skipped[entrant] = str(reason)
        expected = check.reference(workload, devices[0])
        steps = {entrant: contender.step for entrant, contender in field.items()}
        for entrant, step in steps.items():
            for _ in range(_WARMUPS.get(entrant, WARMUP)):
                step()
        seconds = alternate(steps, options.rounds, warmup=0)
        for entrant, contender in field.items():
            error = check.error(contender.result(), expected)  # of the last timed step
            entries[entrant] |= {"seconds": seconds[entrant], "error": error, "note": contender.note()}
            entries[entrant]["bytes"] = contender.traffic() if options.traffic else None
    if options.traffic and "pipehelper" in entries:
        (entries["pipehelper"]["bytes"],) = ranks("rehearsal").call(
            "traffic", name, options.size, options.chunks, len(devices), field["pipehelper"].balance
        )
    for entrant in entries.keys() & _PADDING if workload.ragged else ():
        entries[entrant]["note"] += _PADDING[entrant]
    return {"name": name, "title": workload.title, "contenders": entries, "skipped": skipped}


def _in_this_process(
    entrant: str, workload: Workload, options: Namespace
) -> AbstractContextManager[Contender]:
    devices = options.devices
    match entrant:
        case "tuned":
            return contenders.tuned(workload, devices, options.rounds)
        case "plain":
            return contenders.plain(workload, devices[0], machine.cores())
        case "parlai":
            return contenders.parlai(workload, devices)
        case "ceiling":
            return contenders.ceiling(workload, devices)
        case "one-at-a-time":
            return contenders.pipelined(workload, devices, "sequential", whole=True)
    return contenders.pipelined(workload, devices, "auto" if entrant == "pipehelper" else entrant)
