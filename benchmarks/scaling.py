"""When replicas pay and when stages on several machines do. All of it is simulated.

    python -m benchmarks.scaling

A step is 1F1B, timed by `schedules.simulate`; its messages are those of `schedules.workload`. Work is two
operations for each parameter and token in the forward pass, and four in the backward. Gradients are averaged
in a ring. Attention, embeddings, the optimizer, the host and stragglers are left out, and a machine's network
card is taken to be free whenever a message is ready for it, except for gradients, which queue.
"""

from __future__ import annotations

import argparse
import math
from typing import NamedTuple

from pipehelper import schedules

DEVICES = 8  # in a machine
OPERATIONS = 4e14  # a second, on one device
MEMORY = 80e9  # of one device
LOCAL_BYTES, HOP_SECONDS = 100e9, 20e-6  # a second between a machine's devices; a network message's latency
LENGTH, ROWS = 4096, 1024  # the global batch, in chunks of one row
STATE_BYTES, GRADIENT_BYTES = 16, 2  # for each parameter: with gradient and Adam's state; as it is sent
MACHINES = (2, 8, 32, 128, 512)


class Model(NamedTuple):
    name: str
    layers: int
    width: int

    @property
    def parameters(self) -> int:
        return 12 * self.layers * self.width**2


SMALL, LARGE = Model("13B", 64, 4096), Model("103B", 128, 8192)
CASES = ((SMALL, 400), (SMALL, 25), (LARGE, 400))  # each with a machine's network, in Gbit/s


class Outcome(NamedTuple):
    """The share of a step in which a device computes, and the bytes that the busiest machine sends in it."""

    busy: float
    sent: float


def step(model: Model, span: int, replicas: int, network: float) -> Outcome | None:
    """A step of `replicas` pipelines of `span` machines each. None if the model cannot be placed so."""
    stages, chunks = span * DEVICES, ROWS // replicas
    if stages > model.layers or model.parameters * STATE_BYTES / stages > MEMORY:
        return None
    schedule = schedules.build("1f1b", range(stages), chunks)
    events = schedules.workload(schedule, DEVICES - 1, hidden_size=model.width, seq_length=LENGTH)
    sends = [event.bytes for event in events if event.type == "isend"]
    size = sends[0]
    hops = [size / LOCAL_BYTES if (s + 1) % DEVICES else size / network + HOP_SECONDS for s in range(stages)]
    work = 2 * model.parameters / stages * LENGTH / OPERATIONS
    timeline = schedules.simulate(schedule, schedules.Costs(work, work, work, hops))

    ring = 2 * (replicas - 1) / replicas * model.parameters / stages * GRADIENT_BYTES  # what a stage sends
    end = 0.0
    for row in reversed(timeline.rows[:DEVICES]):  # the first machine ends last, and its last stage first
        end = max(end, row[-1].end) + ring / network + 2 * (replicas - 1) * HOP_SECONDS
    return Outcome(3 * work * chunks / end, DEVICES * ring + min(span - 1, 2) * chunks * size)


def table(model: Model, network: float) -> str:
    def cell(outcome: Outcome | None, otherwise: str) -> str:
        return otherwise if outcome is None else f"{outcome.busy:.0%}, {outcome.sent / 1e9:.0f} GB"

    lines = ["| machines | replicas | stages | replicas of stages |", "|---|---|---|---|"]
    for machines in MACHINES:
        spans = [2**power for power in range(1, int(math.log2(machines)))]
        mixed = {span: step(model, span, machines // span, network) for span in spans}
        best = max((span for span in spans if mixed[span]), key=mixed.__getitem__, default=None)
        too_deep = machines * DEVICES > model.layers
        cells = [
            cell(step(model, 1, machines, network), "does not fit"),
            cell(step(model, machines, 1, network), "too few layers" if too_deep else "does not fit"),
            "-" if best is None else f"{cell(mixed[best], '')} ({machines // best} x {best})",
        ]
        lines.append(f"| {machines} | {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter).parse_args()
    print("Simulated: the share of a step in which devices compute, and what the busiest machine sends.")
    for model, gbits in CASES:
        print(f"\n{model.name} parameters, {gbits} Gbit/s\n\n{table(model, gbits * 1e9 / 8)}", flush=True)


if __name__ == "__main__":
    main()
