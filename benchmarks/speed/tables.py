"""Raw records as Markdown. Figures are medians with their quartiles; ratios are taken within each round."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from benchmarks.speed.check import TOLERANCE
from benchmarks.speed.timing import Spread, ratio, spread

Record = dict[str, Any]

MIB = 2**20
_LABELS = {
    "pipehelper": "pipehelper",
    "torch": "torch pipelining",
    "torch-padded": "torch pipelining, padded",
    "fsdp": "FSDP2",
    "plain": "plain PyTorch",
    "parlai": "ParlAI's loop",
    "one-at-a-time": "one device at a time",
    "ceiling": "ceiling",
}


def label(entrant: str) -> str:
    return _LABELS.get(entrant, f"pipehelper, {entrant}")


def is_right(record: Record) -> bool:
    """Whether everything in it passed the check against the plain model."""
    entries = record["contenders"].values() if "contenders" in record else [record]
    return all(entry["error"] <= TOLERANCE for entry in entries)


def speed(record: Record, entrant: str, against: str) -> Spread | None:
    """How many times as fast as `against` it ran, if both did."""
    entries = record["contenders"]
    if entrant not in entries or against not in entries:
        return None
    return ratio(entries[against]["seconds"], entries[entrant]["seconds"])


def markdown(command: str, section: Record) -> str:
    """The tables of one command's run, with where and how it ran."""
    method = (
        f"`{section['command']}`: {section['machine']}. Median and quartiles of {section['rounds']} rounds."
    )
    method += " **The machine was busy.**" * section["busy"]
    return "\n\n".join(filter(None, [*TABLES[command](section["records"]), method]))


def interim(command: str, record: Record) -> str:
    """The tables of one record, to print while the others are measured."""
    return "\n\n".join(filter(None, TABLES[command]([record])))


def _compare(records: Sequence[Record]) -> Iterator[str]:
    for record in records:
        yield f"**{record['name']}**: {record['title']}"
        yield _table(
            [
                "contender",
                "seconds a step",
                "share of the ceiling",
                "against torch",
                "MiB moved",
                "error",
                "setup",
            ],
            (
                [
                    label(entrant),
                    f"{spread(entry['seconds']):.3f}",
                    *(_versus(record, entrant, other) for other in ("ceiling", "torch")),
                    "" if entry.get("bytes") is None else f"{entry['bytes'] / MIB:.2f}",
                    _error(entry),
                    entry["note"],
                ]
                for entrant, entry in record["contenders"].items()
            ),
        )
        yield _left_out(record)
    for entrant in ("pipehelper", "tuned"):
        leads = [lead.median for record in records if (lead := speed(record, entrant, "torch"))]
        if leads[1:]:
            mean = statistics.geometric_mean(leads)
            yield (
                f"{label(entrant)} against torch's best schedule on {len(leads)} workloads: "
                f"{mean:.2f}x as the geometric mean, {min(leads):.2f}x at the least."
            )


def _emulated(records: Sequence[Record]) -> Iterator[str]:
    def row(record: Record) -> list[object]:
        seconds, kernels = record["seconds"], record["simulated"]
        return [
            *(record[key] for key in ("workers", "schedule", "chunks")),
            f"{spread(record['kernel']).median * 1e3:.2f} ms",
            f"{ratio([kernels * kernel for kernel in record['kernel']], seconds):.3f}",
            f"{spread(kernels * record['nominal'] / step for step in seconds):.3f}",
            f"{ratio(record['kernel'], record['in a plain loop']):.3f}",
            _error(record),
        ]

    heads = ["workers", "schedule", "chunks", "a kernel alone", "share of the simulated speed"]
    yield _table(
        [*heads, "before the overshoot", "the same share in a plain loop", "error"], map(row, records)
    )


def _overhead(records: Sequence[Record]) -> Iterator[str]:
    def per_turn(record: Record) -> list[object]:
        net = [ours - plain for ours, plain in zip(record["seconds"], record["plain"], strict=True)]
        return [
            *(record[key] for key in ("schedule", "stages", "chunks")),
            *(
                f"{spread(1e6 * s / record['turns'] for s in times):.0f}"
                for times in (record["seconds"], net)
            ),
            _error(record),
        ]

    def alone(record: Record) -> list[object]:
        ours, plain = record["seconds"], record["plain"]
        return [record["name"], f"{spread(plain):.3f}", f"{ratio(ours, plain):.3f}", _error(record)]

    yield _table(
        ["schedule", "stages", "chunks", "microseconds a turn", "net of the plain loop", "error"],
        (per_turn(record) for record in records if "turns" in record),
    )
    yield _table(
        ["one device, one chunk", "plain model, seconds", "time against it", "error"],
        (alone(record) for record in records if "turns" not in record),
    )


def _memory(records: Sequence[Record]) -> Iterator[str]:
    def row(record: Record, entrant: str, entry: Record) -> list[object]:
        growth = [peak - baseline for peak, baseline in zip(entry["peak"], entry["baseline"], strict=True)]
        sizes = (f"{spread(size / MIB for size in sizes):.0f}" for sizes in (entry["peak"], growth))
        return [record["name"], record["schedule"], label(entrant), *sizes, _error(entry), entry["note"]]

    yield _table(
        ["workload", "schedule", "contender", "peak, MiB", "growth since the imports", "error", "setup"],
        (row(record, *pair) for record in records for pair in record["contenders"].items()),
    )
    yield from dict.fromkeys(map(_left_out, records))


TABLES: dict[str, Callable[[Sequence[Record]], Iterator[str]]] = {
    "compare": _compare,
    "emulated": _emulated,
    "overhead": _overhead,
    "memory": _memory,
}


def _versus(record: Record, entrant: str, other: str) -> str:
    return f"{found:.2f}" if entrant != other and (found := speed(record, entrant, other)) else ""


def _error(entry: Record) -> str:
    return f"{entry['error']:.0e}" + ("" if is_right(entry) else " **WRONG**")


def _left_out(record: Record) -> str:
    return " ".join(f"Without {label(entrant)}: {why}." for entrant, why in record["skipped"].items())


def _table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [list(heads), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    text = (" | ".join(map(str.ljust, line, widths)) for line in lines)
    return "\n".join(f"| {line} |" for line in text) if lines[2:] else ""
