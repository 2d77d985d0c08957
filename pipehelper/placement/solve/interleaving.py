"""Whether the automatic schedule should give each device two stages, so that chunks go round them twice.

That halves the idle time at both ends of a step, which only weight gradients could otherwise fill. It also
doubles the turns and the transfers, so both layouts are simulated. No use of the pipeline may get slower.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from pipehelper.placement.discover.layers import size
from pipehelper.placement.link import COMPUTE_RATE, LINK_RATE
from pipehelper.placement.link_rate import rate_between
from pipehelper.placement.solve.chunks import CHUNKS_PER_DEVICE
from pipehelper.placement.solve.problem import PartitionProblem
from pipehelper.schedules import Costs, auto, forward_only, layout, simulate
from pipehelper.schedules.costs import StageCosts

_CPU_RATE = 5e10  # operations a second on one core
_TURN = 2e-4  # seconds to hand a device from one chunk to the next
_TOKENS = 512  # in a chunk, where no example says
_LEAST_GAIN = 0.03


def interleaved_if_faster(
    line: PartitionProblem,
    devices: Sequence[torch.device],
    chunks: int | None,
    measured: bool,
    are_here: bool,
) -> PartitionProblem:
    """`line` has one stage on each device. The link is timed only if the devices `are_here`."""
    ring = replace(line, layout=layout(line.schedule, len(devices), 2))
    chunks = line.chunks if measured else chunks or CHUNKS_PER_DEVICE * len(devices)
    on_cpu = all(device.type == "cpu" for device in devices)
    # Without an example, a unit of work is a weight, which costs each token two operations.
    seconds = (1 if measured else 2 * _TOKENS) / (_CPU_RATE if on_cpu else COMPUTE_RATE)
    step = chunks * seconds * sum(cost.work for cost in line.effective) / len(devices)
    if (
        min(len(devices), chunks) < 2
        or sum(part.is_layer for part in line.parts) < len(ring.layout)
        or _TURN * chunks > _LEAST_GAIN * step  # small models are spared the search
        or not ring.fits()
    ):
        return line
    link = math.inf if on_cpu else rate_between(devices) if are_here else LINK_RATE
    before, after = (_makespans(each, chunks, _costs(each, seconds, link)) for each in (line, ring))
    gains = [1 - new / old for old, new in zip(before, after, strict=True)]
    return ring if min(gains) >= 0 and max(gains) > _LEAST_GAIN else line


def _costs(problem: PartitionProblem, seconds: float, link: float) -> Costs:
    """In seconds, given those of a unit of work."""
    work = StageCosts.of(tuple(problem.layout), problem.stage_costs)
    return replace(
        problem.stage_costs,
        forward=[each * seconds + _TURN for each in work.forward],
        input=[each and each * seconds + _TURN for each in work.input],
        weight=[each * seconds for each in work.weight],
        transfer=[_bytes_into(problem, start) / link for start in problem.cut[1:-1]],
    )


def _bytes_into(problem: PartitionProblem, start: int) -> float:
    if counted := problem.costs[start].received + problem.costs[start].shared:
        return counted
    # A transformer's layer of width d has about 12 d² parameters, and passes on d numbers of up to 4 bytes.
    layers = [size(part.module) for part in problem.parts if part.is_layer and part.module is not None]
    return _TOKENS * 4 * math.sqrt(max(layers) / 12)


def _makespans(problem: PartitionProblem, chunks: int, costs: Costs) -> list[float]:
    """Those of a call, whose backward pass is much the same in reverse, and of a training step."""
    placement = tuple(problem.layout)
    orders = [forward_only(placement, chunks)]
    if problem.optimizer != "none":
        orders.append(auto(placement, chunks, costs, problem.chunks_held))
    return [simulate(order, costs).makespan for order in orders]
