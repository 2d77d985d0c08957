"""Simulate training steps on GPUs, with models of real shapes. Each result is printed as it comes."""

from __future__ import annotations

from argparse import ArgumentParser
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from benchmarks.simulation import chart, sweeps
from benchmarks.speed.machine import intra_op_threads
from pipehelper.cli.arguments import count


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    changes = {"num_hidden_layers": options.layers} if options.layers else {}
    points = []
    with intra_op_threads(1):  # the host's time is that of the threads that launch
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


def _parser() -> ArgumentParser:
    parser = ArgumentParser(prog="python -m benchmarks.simulation", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    default = "default: %(default)s"

    def command(name: str, story: str, workloads: list[str]) -> ArgumentParser:
        sub = commands.add_parser(name, help=story, description=story)
        sub.add_argument("--workload", nargs="+", choices=sweeps.WORKLOADS, default=workloads, help=default)
        sub.add_argument(
            "--devices", nargs="+", type=int, choices=range(2, 9), default=[2, 4, 8], help=default
        )
        sub.add_argument("--layers", type=count, help="shorten the models to this many layers")
        sub.set_defaults(chart=None)
        return sub

    sub = command("speed-up", "Four chunks for each device, against their size.", ["8b-full", "70b-qlora"])
    sub.add_argument("--tokens", nargs="+", type=count, default=[512, 1024, 2048, 4096], help=default)
    sub.add_argument("--chart", type=Path, metavar="FILE", help="draw the results as SVG")

    sub = command("chunks", "One batch, against the number of chunks.", ["8b-full", "8b-lora"])
    sub.add_argument("--rows", type=count, default=16, help=default)
    sub.add_argument("--length", type=count, default=512, help=default)
    return parser
