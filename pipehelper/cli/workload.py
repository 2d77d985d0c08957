"""`pipehelper workload`: list the traffic of one step, rank by rank."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from pipehelper._files import write_text
from pipehelper.cli.arguments import count, index
from pipehelper.cli.schedule import check_step
from pipehelper.schedules import NAMES, Costs, Event, auto, build, layout
from pipehelper.schedules.traffic import CSV_HEADER, ELEMENT_SIZES, Traffic


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options. Those with underscores are AICB's spellings."""
    add = parser.add_argument
    add("name", nargs="?", default="1f1b", metavar="NAME", help=f"auto, {', '.join(NAMES)}; default: 1f1b")
    add("-p", "--devices", "--pipeline_model_parallel", type=count, default=4, metavar="P", help="default: 4")
    add("--stages-per-device", type=count, metavar="V", help="default: what the schedule is made for")
    either = parser.add_mutually_exclusive_group().add_argument
    either("-m", "--chunks", type=count, metavar="M", help="micro-batches; default: 8")
    either(
        "--global-batch", "--global_batch", type=count, metavar="N", help="rows of all chunks of all replicas"
    )
    add(
        "--micro-batch",
        "--micro_batch",
        type=count,
        default=1,
        metavar="N",
        help="rows of a chunk; default: 1",
    )
    add("--seq-length", "--seq_length", type=count, default=2048, metavar="N", help="default: 2048")
    add("--hidden-size", "--hidden_size", type=count, default=1024, metavar="N", help="default: 1024")
    add("--dtype", default="bfloat16", help=f"{', '.join(ELEMENT_SIZES)}; default: bfloat16")
    add(
        "--tensor-parallel",
        "--tensor_model_parallel_size",
        type=count,
        default=1,
        metavar="N",
        help="default: 1",
    )
    add(
        "--world-size",
        "--world_size",
        type=count,
        metavar="N",
        help="all ranks; default: those of one replica",
    )
    add("--rank", type=index, metavar="R", help="a global rank; default: the first of each device")
    add("--format", choices=("json", "csv"), help="csv has AICB's columns; default: by --output, else json")
    add("--json", dest="format", action="store_const", const="json", help="short for --format json")
    add("--csv", dest="format", action="store_const", const="csv", help="short for --format csv")
    add("-o", "--output", type=Path, metavar="FILE", help="write here instead of printing")


def run(args: argparse.Namespace) -> int:
    """Print or write the workload."""
    as_csv = (
        args.format == "csv" if args.format else bool(args.output and args.output.suffix.lower() == ".csv")
    )
    if as_csv and args.rank is None:
        raise ValueError("a CSV file holds one rank's events; choose it with --rank")
    replica = args.devices * args.tensor_parallel
    replicas = _quotient(
        "--world-size", args.world_size or replica, "devices times --tensor-parallel", replica
    )
    chunks = args.chunks or 8
    if args.global_batch:
        rows = replicas * args.micro_batch
        chunks = _quotient("--global-batch", args.global_batch, "replicas times --micro-batch", rows)
    placement = layout(args.name, args.devices, args.stages_per_device)
    check_step(placement, chunks)
    schedule = (
        auto(placement, chunks, Costs.per_device(placement))
        if args.name == "auto"
        else build(args.name, placement, chunks)
    )
    traffic = Traffic(
        schedule,
        args.hidden_size,
        args.seq_length,
        args.micro_batch,
        args.dtype,
        args.tensor_parallel,
        replicas,
    )
    if as_csv:
        text = "\n".join([CSV_HEADER, *(event.csv() for event in traffic.events(args.rank))])
    else:
        stride = replicas * args.tensor_parallel
        ranks = range(0, stride * args.devices, stride) if args.rank is None else [args.rank]
        listed = [
            {"rank": rank, "device": rank // stride, "events": [*map(_fields, traffic.events(rank))]}
            for rank in ranks
        ]
        about = {
            "schedule": args.name,
            "devices": args.devices,
            "chunks": chunks,
            "world_size": replica * replicas,
        }
        text = json.dumps({**about, "ranks": listed}).replace('{"type"', '\n{"type"')  # one event a line
    if args.output:
        write_text(args.output, text + "\n")
    else:
        print(text)
    return 0


def _fields(event: Event) -> dict[str, object]:
    return event._asdict() | {"turn": str(event.turn)}


def _quotient(option: str, total: int, meaning: str, part: int) -> int:
    if total % part:
        raise ValueError(f"{option} must be a multiple of {meaning} ({part}), not {total}")
    return total // part
