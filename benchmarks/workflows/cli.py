"""Time whole workflows as device_map runs them, and with pipehelper. Each result is printed as it comes.

On CPU workers, the stock tool gets the threads of one worker, as one device at a time would.
"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence

import torch

from benchmarks.speed.machine import describe
from benchmarks.workflows import inference, measured, simulated, training
from benchmarks.workflows.contest import Contest, Setup
from pipehelper.cli.arguments import count
from pipehelper.placement.devices import resolve_devices
from pipehelper.schedules import NAMES

WORKFLOWS = {
    each.__name__: each
    for each in (
        training.sft,
        training.dpo,
        training.padded,
        training.padded_loop,
        inference.scoring,
        inference.sampling,
    )
}
_SIZES = ("width", "layers", "length")


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    (_simulate if options.simulated else _measure)(options)


def _measure(options: Namespace) -> None:
    setup = _setup(Setup, resolve_devices(options.devices), options)
    warmup = measured.WARMUP if options.warmup is None else options.warmup
    _print_head(describe(setup.devices), measured.COLUMNS)
    for name in options.workflow:
        _print_row(name, *measured.row(name, _contest(name, setup), setup, options.rounds, warmup))


def _simulate(options: Namespace) -> None:
    warmup = simulated.WARMUP if options.warmup is None else options.warmup
    with simulated.gpus() as devices:
        setup = _setup(simulated.PublishedShapes, devices, options)
        _print_head(f"{len(devices)} simulated GPUs; {setup}", simulated.COLUMNS)
        for name in options.workflow:
            _print_row(name, *simulated.row(name, _contest(name, setup), warmup))


def _setup(kind: type[Setup], devices: Sequence[torch.device], options: Namespace) -> Setup:
    sizes = {name: size for name in _SIZES if (size := getattr(options, name))}
    return kind(devices, {"schedule": options.schedule, "chunks": options.chunks}, **sizes)


def _contest(name: str, setup: Setup) -> Contest:
    torch.manual_seed(0)
    return WORKFLOWS[name](setup)


def _print_head(title: str, columns: Sequence[str]) -> None:
    print(f"{title}\n")
    _print_row("Workflow", *columns)
    print("|---" * (1 + len(columns)) + "|", flush=True)


def _print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def _parser() -> ArgumentParser:
    parser, default = (
        ArgumentParser(prog="python -m benchmarks.workflows", description=__doc__),
        "default: %(default)s",
    )
    parser.add_argument("--workflow", nargs="+", choices=WORKFLOWS, default=list(WORKFLOWS), help=default)
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--devices", type=lambda text: text.split(","), help="by default, Pipeline's choice")
    where.add_argument("--simulated", action="store_true", help="Llama 8B and Flux on four simulated GPUs")
    parser.add_argument("--schedule", choices=NAMES, default="auto", help=default)
    parser.add_argument("--chunks", type=count, help="by default, Pipeline's choice")
    either = "default: {}, or {} if simulated".format
    for name in _SIZES:
        sizes = getattr(Setup, name), getattr(simulated.PublishedShapes, name)
        parser.add_argument(f"--{name}", type=count, help=either(*sizes))
    parser.add_argument("--rounds", type=count, default=5, help=f"{default}; a simulation times one step")
    parser.add_argument("--warmup", type=int, help=either(measured.WARMUP, simulated.WARMUP))
    return parser
