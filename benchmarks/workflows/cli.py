"""Time whole workflows as device_map runs them, and with pipehelper. Each result is printed as it comes.

On CPU workers, the stock tool gets the threads of one worker, as one device at a time would.
"""

from __future__ import annotations

from argparse import ArgumentParser
from collections.abc import Sequence

import torch

from benchmarks.speed.check import TOLERANCE, error
from benchmarks.speed.machine import as_one_worker, describe
from benchmarks.speed.timing import alternate, ratio, spread
from benchmarks.workflows import inference, training
from benchmarks.workflows.contest import Contest, Setup
from pipehelper.cli.arguments import count
from pipehelper.placement.devices import resolve_devices

WORKFLOWS = {
    each.__name__: each
    for each in (training.sft, training.dpo, training.padded, inference.scoring, inference.sampling)
}


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    devices = resolve_devices(options.devices)
    setup = Setup(devices, options.width, options.layers, options.length)
    print(f"{describe(devices)}\n\n| Workflow | device_map, s | Speed-up |\n|---|---|---|", flush=True)
    for name in options.workflow:
        torch.manual_seed(0)
        contest = WORKFLOWS[name](setup)
        contest = contest._replace(stock=as_one_worker(contest.stock, devices))
        _require_same_result(name, contest)
        seconds = alternate(
            {"stock": contest.stock, "ours": contest.ours}, options.rounds, warmup=options.warmup
        )
        speed_up = ratio(seconds["stock"], seconds["ours"])
        print(f"| {name} | {spread(seconds['stock']).median:.2f} | {speed_up:.2f} |", flush=True)


def _require_same_result(name: str, contest: Contest) -> None:
    rates = [each.p for each in contest.dropouts]
    for each in contest.dropouts:
        each.p = 0.0
    if not (found := error(contest.ours(), dict(contest.stock()))) <= TOLERANCE:
        raise SystemExit(f"{name}: the result differs from the stock tool's by {found:.2%}.")
    for each, rate in zip(contest.dropouts, rates, strict=True):
        each.p = rate


def _parser() -> ArgumentParser:
    parser, default = (
        ArgumentParser(prog="python -m benchmarks.workflows", description=__doc__),
        "default: %(default)s",
    )
    parser.add_argument("--workflow", nargs="+", choices=WORKFLOWS, default=list(WORKFLOWS), help=default)
    parser.add_argument("--devices", type=lambda text: text.split(","), help="by default, Pipeline's choice")
    parser.add_argument("--width", type=count, default=512, help=default)
    parser.add_argument("--layers", type=count, default=8, help=default)
    parser.add_argument("--length", type=count, default=256, help=default)
    parser.add_argument("--rounds", type=count, default=5, help=default)
    parser.add_argument("--warmup", type=int, default=2, help=default)
    return parser
