"""Measure pipehelper's speed and memory. The exit status is 1 if any contender's result was wrong."""

from __future__ import annotations

import json
import os
import shlex
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.speed import chart, compare, emulated, machine, memory, overhead, tables, torch_contender
from benchmarks.speed.workloads import SIZES, WORKLOADS
from pipehelper import schedules
from pipehelper.cli.arguments import count, device_list

PROGRAM = "python -m benchmarks.speed"
COMMANDS: dict[str, Any] = {"compare": compare, "emulated": emulated, "overhead": overhead, "memory": memory}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = _parser()
    options = parser.parse_args(arguments)
    try:
        kept = _read(options.json, must_exist=options.command == "chart")
        if options.command == "chart":
            return _publish(kept, options.output)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    return _run(options, kept, f"{PROGRAM} {shlex.join(arguments)}")


def _run(options: Namespace, kept: dict[str, Any], command: str) -> int:
    options.size = options.size or ("gpu" if machine.accelerators(options.devices) else "cpu")
    machine.level_allocator()
    load, start = os.getloadavg()[0], time.monotonic()
    if busy := load > machine.cores():
        print(f"The load average is {load:.1f}. On a busy machine, times mean little.", file=sys.stderr)
    records: list[tables.Record] = []
    section = kept[options.command] = {
        "command": command,
        "machine": machine.describe(options.devices),
        "busy": busy,
        "size": options.size,
        "chunks": getattr(options, "chunks", None),
        "rounds": options.rounds,
        "records": records,
    }
    with machine.intra_op_threads(1):  # a CPU worker stands for one device, and has one core
        for record in COMMANDS[options.command].measure(options):
            records.append(record)
            what = (str(record[key]) for key in ("name", "workers", "schedule", "chunks") if key in record)
            print(f"{time.monotonic() - start:4.0f} s  done: {' '.join(what)}", file=sys.stderr)
            print(f"\n{tables.interim(options.command, record)}\n", file=sys.stderr)
            if options.json:  # now, so that an interruption loses little
                options.json.write_text(json.dumps(kept, indent=1) + "\n")
    print(tables.markdown(options.command, section))
    return 0 if all(map(tables.is_right, records)) else 1


def _publish(kept: dict[str, Any], output: Path) -> int:
    for command, section in kept.items():
        print(f"## {command}\n\n{tables.markdown(command, section)}\n")
    if not all(tables.is_right(record) for section in kept.values() for record in section["records"]):
        print("No chart was drawn, because a contender's result was wrong.", file=sys.stderr)
        return 1
    if "compare" in kept:
        picture = chart.draw(kept["compare"])
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(picture, encoding="utf-8")
        print(f"Wrote {output}", file=sys.stderr)
    return 0


def _read(path: Path | None, must_exist: bool) -> dict[str, Any]:
    """Earlier results. Any other file is refused, since it would be overwritten."""
    if path is None:
        return {}
    if not must_exist and not path.exists():
        path.write_text("{}\n")  # fail now, not after minutes of measuring
    try:
        kept = json.loads(path.read_bytes())
        for command, section in kept.items():
            tables.markdown(command, section)
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError):
        raise ValueError(f"{path} does not hold results of this benchmark. Name another file.") from None
    if must_exist and not kept:
        raise ValueError(f"{path} holds no results. Run compare with --json first.")
    return kept


def _parser() -> ArgumentParser:
    parser = ArgumentParser(prog=PROGRAM, description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    def measuring(name: str, rounds: int, workloads: Sequence[str] = ()) -> ArgumentParser:
        story = COMMANDS[name].__doc__
        sub = commands.add_parser(name, help=story.splitlines()[0], description=story)
        sub.add_argument("--rounds", type=count, default=rounds, help=f"default: {rounds}")
        sub.add_argument("--json", type=Path, metavar="FILE", help="keep raw results, beside other commands'")
        sub.add_argument("--quick", dest="size", action="store_const", const="quick", help="toy sizes")
        sub.set_defaults(devices=[])
        if workloads:
            sub.add_argument("--size", choices=SIZES, help="default: by the kind of device")
            sub.add_argument("--devices", type=device_list, default="cpu,cpu", help="as in cuda:0,cuda:1")
            several(sub, "--workload", WORKLOADS, workloads)
        return sub

    def several(sub: ArgumentParser, flag: str, choices: Any, default: Sequence[str] | str) -> None:
        """A default in words is left to the command."""
        words, names = (default, None) if isinstance(default, str) else (" ".join(default), default)
        text = f"any of {', '.join(choices)}; default: {words}"
        sub.add_argument(flag, nargs="+", choices=list(choices), default=names, metavar="NAME", help=text)

    sub = measuring("compare", 3, list(WORKLOADS))
    several(sub, "--contender", compare.CONTENDERS, compare.DEFAULT)
    several(sub, "--torch-schedule", torch_contender.SCHEDULES, "all that apply; the fastest competes")
    sub.add_argument("--chunks", type=count, default=8, help="the batch grows with them; default: 8")
    sub.add_argument("--traffic", action="store_true", help="also count the bytes that pass between devices")

    sub = measuring("emulated", 7)
    sub.add_argument("--workers", type=count, nargs="+", default=[4, 8], help="default: 4 8")
    several(sub, "--schedule", ["auto", *schedules.NAMES], ["auto", "1f1b", "zb-h1", "zb-v"])

    sub = measuring("overhead", 21, ["transformer"])
    several(sub, "--schedule", schedules.NAMES, ["1f1b"])
    sub.add_argument("--cpu-time", action="store_true", help="count all threads' CPU time, not the clock's")

    sub = measuring("memory", 1, ["transformer", "distilgpt2"])
    several(sub, "--contender", ["pipehelper", "torch"], ["pipehelper", "torch"])
    several(sub, "--schedule", memory.COUNTERPARTS, ["1f1b", "gpipe"])
    sub.add_argument("--chunks", type=count, default=8, help="the batch grows with them; default: 8")

    sub = commands.add_parser("chart", help="Print kept results as Markdown, and draw those of compare.")
    sub.add_argument("--json", type=Path, metavar="FILE", required=True, help="what other commands kept")
    sub.add_argument("--output", type=Path, default="docs/images/speed.svg", help="default: %(default)s")
    return parser
