"""`pipehelper schedule`: simulate a schedule and draw it, or compare them all."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rich.console import Console

from pipehelper.cli.arguments import amounts, count, indices
from pipehelper.cli.drawing import draw
from pipehelper.schedules import NAMES, Costs, Schedule, Timeline, auto, build, layout, simulate
from pipehelper.schedules.costs import Amounts, StageCosts
from pipehelper.schedules.named import check_name
from pipehelper.schedules.schedule import check_placement
from pipehelper.schedules.search import lower_bound

MAX_VISITS = 2**16  # stages times chunks: more would keep the user waiting for a chart too dense to read


class _Result(NamedTuple):
    name: str
    schedule: Schedule
    timeline: Timeline
    bound: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    add = parser.add_argument
    add("name", nargs="?", metavar="NAME", help=f"auto (the default), {', '.join(NAMES)}, or all")
    add("-p", "--devices", type=count, metavar="P", help="default: 4")
    add("-m", "--chunks", type=count, default=8, metavar="M", help="micro-batches; default: 8")
    add("--stages-per-device", type=count, metavar="V", help="default: what the schedule is made for")
    add("--placement", type=indices, metavar="LIST", help="each stage's device, such as 0,1,2,0")
    add("--in-flight", type=amounts, metavar="N", help="auto's activations per device; default: 1F1B's")
    add = parser.add_argument_group(
        "costs of one chunk",
        "One number, or a list such as 1,1,1,2.5 with one per device: a device's cost is divided among its "
        "stages. A list with one per stage is taken as it is.",
    ).add_argument
    add("--forward", type=amounts, default=1.0, metavar="T", help="default: 1")
    add("--input", type=amounts, default=1.0, metavar="T", help="input gradient; default: 1")
    add("--weight", type=amounts, default=1.0, metavar="T", help="weight gradient; default: 1")
    add("--transfer", type=amounts, default=0.0, metavar="T", help="one number, or one per link; default: 0")
    add = parser.add_argument_group("output").add_argument
    add("--compare", action="store_true", help="a table of all schedules; the same as the name 'all'")
    add("--json", action="store_true", help="print the orders and figures as JSON")
    add("-o", "--output", metavar="FILE", help="also write a picture (.svg) or a trace for Perfetto (.json)")
    add("--width", type=count, metavar="N", help="columns to draw in; default: the terminal's")


def run(args: argparse.Namespace) -> int:
    """Print the chart, the table or the JSON."""
    name = "auto" if args.name is None else args.name
    check_name(name, ("auto", *NAMES, "all"))
    if args.placement and (args.devices or args.stages_per_device):
        raise ValueError("--placement already says how many devices and stages there are; give it alone")
    if args.compare or name == "all":
        if args.output is not None:
            raise ValueError("--output writes one schedule; name one, without --compare")
        results = list(_compare(args))
        print(json.dumps([*map(_describe, results)], indent=2) if args.json else _table(results))
        return 0
    if args.in_flight is not None and name != "auto":
        raise ValueError(f"--in-flight limits only auto; {name} has a fixed order")
    result = _evaluate(name, args.placement or layout(name, args.devices or 4, args.stages_per_device), args)
    if args.output is not None:
        result.timeline.save(args.output)
    if args.json:
        print(json.dumps(_describe(result), indent=2))
    else:
        print(f"{name}, simulated: devices {len(result.schedule.orders)}, chunks {args.chunks}\n")
        console = Console()
        console.print(draw(result.timeline, console, args.width and min(args.width, 10_000)), soft_wrap=True)
    return 0


def check_step(placement: tuple[int, ...], chunks: int) -> None:
    """Refuse a step that is too large to draw or list."""
    if len(check_placement(placement)) * chunks > MAX_VISITS:
        raise ValueError(
            f"{len(placement)} stages times {chunks} chunks is above this command's limit of {MAX_VISITS}"
        )


def _compare(args: argparse.Namespace) -> Iterator[_Result]:
    """Evaluate every name on its layout, and auto on each of these layouts."""
    groups: dict[tuple[int, ...], list[str]] = {}
    for name in NAMES:
        loops = args.stages_per_device if name == "interleaved" else None
        placement = args.placement or layout(name, args.devices or 4, loops)
        check_step(placement, args.chunks)
        groups.setdefault(placement, []).append(name)
    for placement, names in groups.items():
        yield from (_evaluate(name, placement, args) for name in (*names, "auto"))


def _evaluate(name: str, placement: tuple[int, ...], args: argparse.Namespace) -> _Result:
    check_step(placement, args.chunks)
    times = {
        kind: _per_stage(kind, getattr(args, kind), placement) for kind in ("forward", "input", "weight")
    }
    costs = Costs(**times, transfer=args.transfer)
    bound = lower_bound(StageCosts.of(placement, costs), args.chunks)
    if name == "auto":
        schedule = auto(placement, args.chunks, costs, args.in_flight)
    else:
        schedule = build(name, placement, args.chunks)
    return _Result(name, schedule, simulate(schedule, costs), bound)


def _per_stage(option: str, given: Amounts, placement: tuple[int, ...]) -> Amounts:
    devices = max(placement) + 1
    if isinstance(given, Sequence) and len(given) != devices:
        if len(given) == len(placement):
            return given
        other = f" or per stage ({len(placement)})" if len(placement) != devices else ""
        raise ValueError(
            f"--{option} has {len(given)} values; give one, or one per device ({devices}){other}"
        )
    return getattr(Costs.per_device(placement, **{option: given}), option)


def _describe(result: _Result) -> dict[str, Any]:
    name, schedule, timeline, bound = result
    return {
        "schedule": name,
        "devices": len(schedule.orders),
        "chunks": schedule.chunks,
        "placement": schedule.placement,
        "orders": str(schedule).split("\n"),
        "makespan": float(f"{timeline.makespan:.12g}"),  # without the noise that adding up thirds leaves
        "lower_bound": float(f"{bound:.12g}"),
        "bubble": round(timeline.bubble, 10),
        "idle": [round(idle, 10) for idle in timeline.idle],
        "peak": timeline.peak,
    }


def _table(results: list[_Result]) -> str:
    lines = [f"{'schedule':14}{'makespan':>10}{'idle':>8}{'peak':>7}"]
    shown = None
    for name, schedule, timeline, bound in results:
        if schedule.placement != shown:
            shown = schedule.placement
            devices = (
                [*map(str, shown)] if len(shown) <= 16 else [*map(str, shown[:12]), "...", str(shown[-1])]
            )
            lines += ["", f"stages on devices {' '.join(devices)} (lower bound {bound:.6g})"]
        lines.append(f"  {name:11} {timeline.makespan:10.6g}{timeline.bubble:8.1%}{max(timeline.peak):7.4g}")
    return "\n".join(lines)
