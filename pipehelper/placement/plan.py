"""A plan: what goes where, as plain data."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch

from pipehelper._pickling import Stored
from pipehelper.placement.link import COMPUTE_RATE, LINK_RATE, StreamedStep, Visit
from pipehelper.placement.memory import Footprint
from pipehelper.placement.sizes import format_size
from pipehelper.schedules import Costs
from pipehelper.schedules.costs import StageCosts

HEADROOM = 0.25
"""The share of each device that `offload=True` leaves for activations, where no example tells their size."""

_CHUNKS_PER_DEVICE = 4  # for a simulation, where the number is open

_GUESSED = "Work is a guess from the weights, which is wrong where layers see different numbers of tokens.\n"
_COUNTED = "Work was counted on the first batch.\n"
_UNMEASURED = (
    "\nPass example= to count the chunks' activations. Without, that column has only the optimizer's scratch."
)


@dataclass(frozen=True)
class Stage(Stored):
    """A run of consecutive layers on one device, with what else is used there.

    Attributes:
        worker: Its index into the plan's devices.
        device: That device.
        layers: The qualified names of its layers, in order. The last stage may have none, only a head.
        others: The modules outside the layers that go with it: embeddings, norms, heads.
        tensors: The parameters and buffers that go with it and belong to none of those modules.
        borrowers: Those of the above whose weights are all tied to another worker's, each with that worker.
    """

    worker: int
    device: torch.device
    layers: tuple[str, ...]
    others: tuple[str, ...] = ()
    tensors: tuple[str, ...] = ()
    borrowers: tuple[tuple[str, int], ...] = ()


@dataclass(frozen=True, repr=False)
class Plan(Stored):
    """Where each part of a model goes, and what that is expected to cost. It prints as a table.

    Attributes:
        devices: One per worker. A worker has no stage if the layers are too few.
        stages: In the order in which a chunk passes them.
        schedule: The name of the schedule that the plan is for.
        chunks: The number of chunks that it is for; None if neither that nor an example was given.
        recomputed: The layers that run again in the backward pass instead of keeping their activations.
        in_flight: For each worker, how many chunks' activations the automatic schedule may hold.
        layer_parameters: The mean number of parameters in a layer.
        costs: Each stage's work on one chunk, for `pipehelper.schedules.simulate`. With an example it is in
            floating-point operations of the fastest device; without one, only the ratios mean anything.
        memory: Each worker's predicted `peak`, made of `weights`, `gradients`, `optimizer` and `activations`.
        limits: The bytes that each worker may use; infinite where there is no known limit.
        optimizer: The optimizer that `memory` counts; "none" for inference.
        measured: Whether an example was measured. If not, `memory` knows nothing of activations.
        dispatched: Whether accelerate had placed the model, which then stays as it is.
        speeds: The relative speed of each worker.
        slices: The number of pieces for each row, if that was given.
        streamed: The layers whose weights stay on the host, and are uploaded for their turns.
        host_memory: What streaming takes of the host's memory. Its `activations` are the inputs that wait
            there for recompute.
        host_limit: The bytes that it may take.
    """

    devices: tuple[torch.device, ...]
    stages: tuple[Stage, ...]
    schedule: str
    chunks: int | None
    recomputed: frozenset[str]
    in_flight: tuple[int, ...]
    layer_parameters: float
    costs: Costs
    memory: tuple[Footprint, ...]
    limits: tuple[float, ...]
    optimizer: str
    measured: bool
    dispatched: bool
    speeds: tuple[float, ...] = ()  # plans that were stored without these fields get the defaults
    _given: frozenset[str] = frozenset()  # which of "balance", "chunks" and "memory" the caller chose
    _is_recut: bool = False  # by the work that its first batch showed
    slices: int | None = None
    streamed: frozenset[str] = frozenset()
    host_memory: Footprint = Footprint()  # noqa: RUF009
    host_limit: float = math.inf
    _staying: frozenset[str] = frozenset()  # the parameters of streamed layers that are resident all the same
    _mapped: int = 0  # the bytes of streamed weights that stay memory-mapped, for want of host memory
    _transfers: tuple[tuple[int, int, int], ...] = ()  # each stage's streamed weights, gradients and inputs
    _tokens: float = 0  # in the example, if anything is streamed
    _expected_slices: int = 1  # in each chunk of the example, which `memory` assumes
    _rates: tuple[float, float] = (LINK_RATE, COMPUTE_RATE)  # for the speed that a streaming plan prints

    @property
    def balance(self) -> tuple[int, ...]:
        """The number of layers in each stage."""
        return tuple(len(stage.layers) for stage in self.stages)

    @property
    def device_map(self) -> dict[str, int | str]:
        """The device of each part's weights, as transformers' `from_pretrained` takes it.

        A streamed layer's is "cpu".
        """
        homes: dict[str, torch.device] = {}
        for stage in self.stages:
            homes |= dict.fromkeys((*stage.tensors, *stage.others, *stage.layers), stage.device)
            homes |= {name: self.devices[owner] for name, owner in stage.borrowers}
        homes |= dict.fromkeys(self.streamed, torch.device("cpu"))
        return {name: home.index if home.type == "cuda" else str(home) for name, home in homes.items()}

    def __repr__(self) -> str:
        places = self._ring_table() if self.streamed else self._stage_table()
        notes = [self._streaming_notes()] if self.streamed else []
        return "\n\n".join([self._headline(), places, self._memory_table(), *notes, *self._caveats()])

    def _headline(self) -> str:
        used = len({stage.worker for stage in self.stages})
        facts = [
            f"{counted(sum(self.balance), 'layer')} in {counted(len(self.stages), 'stage')} "
            f"on {counted(used, 'device')}",
            "breadth first" if self.streamed else f"schedule {self.schedule}",
            counted(self.chunks, "chunk") if self.chunks else "",
            counted(self.slices, "slice") if self.slices else "",
            f"{len(self.streamed)} streamed" if self.streamed else "",
            f"{len(self.recomputed)} recomputed" if self.recomputed else "",
            "as accelerate placed them" if self.dispatched else "",
        ]
        return ", ".join(filter(None, facts))

    def _stage_table(self) -> str:
        work = _stage_work(self.costs)
        rows = [
            (
                str(index),
                str(stage.device),
                f"{work[index] / (sum(work) or 1):.0%}",
                _abridged(stage.layers),
                _abridged(stage.others),
            )
            for index, stage in enumerate(self.stages)
        ]
        return _table(("stage", "device", "work", "layers", "with"), "><><<", rows)

    def _ring_table(self) -> str:
        """A row for each device, since a ring has nearly as many stages as layers."""
        loads, rows = loads_of(self), []
        for worker, device in enumerate(self.devices):
            stages = [stage for stage in self.stages if stage.worker == worker]
            layers = [name for stage in stages for name in stage.layers]
            resident = [name for name in layers if name not in self.streamed]
            counts = map(str, (len(stages), len(layers) - len(resident), len(resident)))
            others = _abridged(name for stage in stages for name in stage.others)
            rows.append((str(device), f"{loads[worker] / (sum(loads) or 1):.0%}", *counts, others))
        heads = ("device", "work", "stages", "streamed layers", "resident layers", "also resident")
        return _table(heads, "<>>>><", rows)

    def _streaming_notes(self) -> str:
        notes = [streamed_step(self).describe(self._tokens)]
        if self.host_memory.gradients:
            notes.append("The optimizer's step on the host comes on top of that.")
        if self._mapped:
            notes.append(
                f"The host has no room to pin {format_size(self._mapped)} of weights. They stay "
                "memory-mapped from their files, and upload more slowly."
            )
        if not self.measured:
            notes.append(f"Up to {HEADROOM:.0%} of each device is left for activations.")
        return textwrap.fill(" ".join(notes), 100)

    def _memory_table(self) -> str:
        rows = []
        host = [("host", self.host_memory, self.host_limit)] if self.streamed else []
        for device, need, limit in (*zip(self.devices, self.memory, self.limits, strict=True), *host):
            sizes = (need.weights, need.gradients, need.optimizer, need.activations, need.peak, limit)
            rows.append((str(device), *(format_size(size) if 0 < size < math.inf else "-" for size in sizes)))
        heads = ("device", "weights", "gradients", "optimizer", "activations", "peak", "limit")
        return _table(heads, "<>>>>>>", rows)

    def _caveats(self) -> list[str]:
        use = "inference" if self.optimizer == "none" else f"training with optimizer={self.optimizer!r}"
        if self._expected_slices > 1:
            use += f", with each row in {self._expected_slices} slices"
        unknown = "" if self.measured else _UNMEASURED
        work = "" if self.measured else _COUNTED if self._is_recut else _GUESSED
        return [f"{work}Memory is predicted for {use}.{unknown}"]


def loads_of(plan: Plan) -> list[float]:
    """The work of each worker on one chunk, in the unit of the plan's costs."""
    loads = [0.0] * len(plan.devices)
    for stage, work in zip(plan.stages, _stage_work(plan.costs), strict=True):
        loads[stage.worker] += work
    return loads


def streamed_step(plan: Plan) -> StreamedStep:
    """The simulation of a plan that streams."""
    workers = tuple(stage.worker for stage in plan.stages)
    costs, tokens = StageCosts.of(workers, plan.costs), plan._tokens or 1
    chunks = plan.chunks or _CHUNKS_PER_DEVICE * len(plan.devices)
    # Guessed work is the number of weights, each of which costs a token two operations.
    scale = chunks / tokens if plan.measured else 2
    forward, backward = [], []
    for stage, (weights, gradients, inputs) in enumerate(plan._transfers):
        visit = Visit(
            workers[stage], scale * costs.forward[stage], weights, gradients, inputs / tokens, False
        )
        forward.append(visit)
        if work := costs.input[stage] + costs.weight[stage]:
            backward.append(visit._replace(work=scale * work, is_backward=True))
    return StreamedStep([*forward, *reversed(backward)], chunks * plan._expected_slices, *plan._rates)


def _stage_work(costs: Costs) -> list[float]:
    return [sum(kinds) for kinds in zip(costs.forward, costs.input, costs.weight, strict=True)]  # type: ignore[arg-type]


def counted(count: int, noun: str) -> str:
    """As in `1 layer` and `2 layers`."""
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _abridged(names: Iterable[str]) -> str:
    """Write `h.0, h.1, h.2` as `h.0-2`, and end a long list early."""
    words = []
    for (parent, numbered), run in groupby(names, lambda name: (name.rpartition(".")[0], name[-1].isdigit())):
        first, *rest = run
        last = rest[-1].removeprefix(f"{parent}.") if rest else ""
        words += [f"{first}-{last}"] if numbered and rest else [first, *rest]
    return ", ".join(words if len(words) <= 4 else [*words[:3], f"{len(words) - 3} more"]) or "-"


def _table(heads: Sequence[str], sides: str, rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(heads, *rows, strict=True)]
    lines = [heads, ["-" * width for width in widths], *rows]
    return "\n".join(
        "  ".join(
            f"{cell:{side}{width}}" for cell, side, width in zip(line, sides, widths, strict=True)
        ).rstrip()
        for line in lines
    )
