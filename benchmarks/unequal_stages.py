"""How much idle time `auto` removes when stages are unequal. Everything here is simulated.

    python benchmarks/unequal_stages.py [--cases]

For each case, the rival is the fastest named schedule that fits in 1F1B's memory on the same placement. Its
excess is its makespan above a lower bound that ignores memory, and the score is the part of that excess which
`auto` removes. A case whose rival is already at the bound has nothing to remove, and is counted apart.
"""

import argparse
import itertools
import random
import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from pipehelper.schedules import NAMES, Costs, auto, build, layout, simulate
from pipehelper.schedules.costs import StageCosts
from pipehelper.schedules.search import lower_bound

# The proportions of the 6.2B model in Qi et al., "Zero Bubble Pipeline Parallelism".
FORWARD, INPUT, WEIGHT, TRANSFER = 1.0, 0.99, 0.67, 0.02
SIZES = [(devices, devices * depth) for devices in (2, 4, 8) for depth in (1, 2, 4)]
ERROR = 0.05


class Case(NamedTuple):
    family: str
    shape: str
    placement: tuple[int, ...]
    chunks: int
    costs: Costs


class Outcome(NamedTuple):
    case: Case
    bound: float
    rival: str
    named: float
    auto: float
    misled: float  # auto's makespan when it planned from costs that were off by up to ERROR

    @property
    def has_excess(self) -> bool:
        return self.named > self.bound * (1 + 1e-9)

    def removed(self, makespan: float) -> float:
        return (self.named - makespan) / (self.named - self.bound)


def scaled(factors: list[float]) -> Costs:
    return Costs(*([base * factor for factor in factors] for base in (FORWARD, INPUT, WEIGHT)), TRANSFER)


def families(placement: tuple[int, ...], seed: int) -> Iterator[tuple[str, Costs]]:
    stages, devices = range(len(placement)), max(placement) + 1
    even = scaled([1.0 for _ in stages])
    yield "large head", scaled([1.5 if stage == stages[-1] else 1 for stage in stages])
    trained = [float(stage >= len(stages) // 2) for stage in stages]
    yield "frozen front", replace(scaled(trained), forward=FORWARD, activation=trained)
    for slow in sorted({0, devices // 2, devices - 1}):
        yield "slower card", scaled([1.4 if device == slow else 1 for device in placement])
    dice = random.Random(seed)
    for _ in range(3):
        yield "uneven layers", scaled([dice.uniform(0.8, 1.2) for _ in stages])
    crossings = [
        {here, there} == {devices // 2 - 1, devices // 2} for here, there in itertools.pairwise(placement)
    ]
    yield "one slow link", replace(even, transfer=[0.5 if crossing else TRANSFER for crossing in crossings])


def cases(sizes: list[tuple[int, int]] = SIZES) -> Iterator[Case]:
    for devices, chunks in sizes:
        for shape, name in (("line", "1f1b"), ("V", "zb-v")):
            placement = layout(name, devices)
            for family, costs in families(placement, seed=1000 * devices + chunks):
                yield Case(family, shape, placement, chunks, costs)
        ring, once = layout("interleaved", devices), [1.0] * devices
        # Query, then passage.
        yield Case("called twice", "ring", ring, chunks, scaled([0.25] * devices + once))
        taught = [0.0] * devices + once  # first without gradients, as its own teacher
        yield Case(
            "called twice", "ring", ring, chunks, replace(scaled(taught), forward=FORWARD, activation=taught)
        )


def measure(case: Case) -> Outcome:
    _, _, placement, chunks, costs = case
    stages = StageCosts.of(placement, costs)
    timelines = {name: simulate(build(name, placement, chunks), costs) for name in NAMES}
    limit = max(1, *timelines["1f1b"].peak)
    fitting = {name: line.makespan for name, line in timelines.items() if max(line.peak) <= limit + 1e-9}
    rival = min(fitting, key=fitting.__getitem__)
    dice = random.Random(0)
    noisy = {
        kind: [cost * dice.uniform(1 - ERROR, 1 + ERROR) for cost in getattr(stages, kind)]
        for kind in ("forward", "input", "weight", "transfer")
    }
    planned = (
        simulate(auto(placement, chunks, seen), costs).makespan for seen in (costs, replace(costs, **noisy))
    )
    return Outcome(case, lower_bound(stages, chunks), rival, fitting[rival], *planned)


def row(title: str, outcomes: list[Outcome]) -> str:
    open_cases = [outcome for outcome in outcomes if outcome.has_excess]
    removed = statistics.mean(outcome.removed(outcome.auto) for outcome in open_cases)
    gains = [1 - outcome.auto / outcome.named for outcome in outcomes]
    misled = statistics.mean(1 - outcome.misled / outcome.named for outcome in outcomes)
    return (
        f"| {title} | {len(outcomes)} | {len(open_cases)} | {removed:.0%} "
        f"| {statistics.mean(gains):.1%} | {max(gains):.1%} | {misled:.1%} |"
    )


def planning_time(name: str, chunks: int) -> float:
    placement, dice = layout(name, 8), random.Random(0)
    costs = scaled([dice.uniform(0.8, 1.2) for _ in placement])
    start = time.process_time()
    auto(placement, chunks, costs)
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cases", action="store_true", help="also print every case")
    args = parser.parse_args()
    for name, chunks in itertools.product(("1f1b", "zb-v"), (64, 320)):  # first, while no cache is warm
        print(f"planning 8 devices, {chunks} chunks, {name}'s layout: {planning_time(name, chunks):.2f} s")
    outcomes = [measure(case) for case in cases()]
    for case, bound, rival, named, planned, _ in outcomes if args.cases else ():
        title = f"{case.family}, {case.shape}, {max(case.placement) + 1} x {case.chunks}"
        print(f"{title:30} bound {bound:7.2f}  auto {planned:7.2f}  {rival} {named:.2f}")
    print("\n| Cases | Count | With excess | Excess removed | Step shorter by | At best | With wrong costs |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for field in ("family", "shape"):
        for value in dict.fromkeys(getattr(outcome.case, field) for outcome in outcomes):
            print(row(value, [outcome for outcome in outcomes if getattr(outcome.case, field) == value]))
    print(row("all", outcomes))
    print(
        f"\nauto is slower in {sum(outcome.auto > outcome.named * (1 + 1e-9) for outcome in outcomes)} cases"
    )


if __name__ == "__main__":
    main()
