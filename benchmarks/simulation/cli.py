"""Simulate steps on GPUs, with models of real shapes. Each result is printed as it comes."""

from __future__ import annotations

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks.simulation import chart, long_rows, offload, sweeps
from benchmarks.simulation.steps import GIB
from benchmarks.speed.machine import intra_op_threads
from pipehelper.cli.arguments import count

_DEFAULT = "default: %(default)s"


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    with intra_op_threads(1):  # the host's time is that of the threads that launch
        options.run(options, {"num_hidden_layers": options.layers} if options.layers else {})


def _sweep(options: Namespace, changes: dict[str, Any]) -> None:
    points = []
    for workload, devices in product(options.workload, options.devices):
        if options.command == "speed-up":
            sweep = sweeps.growing_batch(workload, devices, options.tokens, **changes)
        else:
            sweep = sweeps.fixed_batch(workload, devices, options.rows, options.length, **changes)
        for point in sweep:
            print(point, flush=True)
            points.append(point)
            if options.chart:  # now, so that an interruption loses little
                options.chart.write_text(chart.draw(points), encoding="utf-8")


def _slices(options: Namespace, changes: dict[str, Any]) -> None:
    for task, slices in product(options.task, options.slices):
        print(long_rows.measure(task, options.devices, options.length, slices, **changes), flush=True)


def _offload(options: Namespace, changes: dict[str, Any]) -> None:
    for name in options.case:
        case = offload.CASES[name]
        case = case._replace(tokens=options.tokens or case.tokens)
        print(f"{name} on {case.devices} x {options.memory:g} GiB, {case.tokens:,} tokens a step (simulated)")
        for line in offload.measure(case, options.memory * GIB, **changes):
            print(f"  {line}", flush=True)


def _parser() -> ArgumentParser:
    parser = ArgumentParser(prog="python -m benchmarks.simulation", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, story: str, run: Callable[..., None]) -> ArgumentParser:
        sub = commands.add_parser(name, help=story, description=story)
        sub.add_argument("--layers", type=count, help="shorten the models to this many layers")
        sub.set_defaults(run=run, chart=None)
        return sub

    def sweep(name: str, story: str, workloads: list[str]) -> ArgumentParser:
        sub = command(name, story, _sweep)
        sub.add_argument("--workload", nargs="+", choices=sweeps.WORKLOADS, default=workloads, help=_DEFAULT)
        sub.add_argument(
            "--devices", nargs="+", type=int, choices=range(2, 9), default=[2, 4, 8], help=_DEFAULT
        )
        return sub

    sub = sweep("speed-up", "Four chunks for each device, against their size.", ["8b-full", "70b-qlora"])
    sub.add_argument("--tokens", nargs="+", type=count, default=[512, 1024, 2048, 4096], help=_DEFAULT)
    sub.add_argument("--chart", type=Path, metavar="FILE", help="draw the results as SVG")

    sub = sweep("chunks", "One batch, against the number of chunks.", ["8b-full", "8b-lora"])
    sub.add_argument("--rows", type=count, default=16, help=_DEFAULT)
    sub.add_argument("--length", type=count, default=512, help=_DEFAULT)

    sub = command("slices", "One long row of Llama 8B, against one device at a time.", _slices)
    sub.add_argument(
        "--task", nargs="+", choices=long_rows.TASKS, default=list(long_rows.TASKS), help=_DEFAULT
    )
    sub.add_argument("--devices", type=int, choices=range(2, 9), default=4, help=_DEFAULT)
    sub.add_argument("--length", type=count, default=16_000, help=_DEFAULT)
    sub.add_argument("--slices", nargs="+", type=count, default=[None], help="default: Pipeline's choice")

    sub = command("offload", "Models that are larger than their devices.", _offload)
    sub.add_argument("--case", nargs="+", choices=offload.CASES, default=list(offload.CASES), help=_DEFAULT)
    sub.add_argument("--memory", type=float, default=24, metavar="GIB", help=f"of each device; {_DEFAULT}")
    sub.add_argument("--tokens", type=_tokens, help="in a step; default: 16,000 to train and 8,000 to score")
    return parser


def _tokens(text: str) -> int:
    if (number := count(text)) > offload.LENGTH and number % offload.LENGTH:
        raise ArgumentTypeError(f"rows have {offload.LENGTH} tokens, so give a multiple of that")
    return number
