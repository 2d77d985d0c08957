"""A contest on real devices, by the clock."""

from __future__ import annotations

from benchmarks.speed.check import TOLERANCE, error
from benchmarks.speed.machine import as_one_worker
from benchmarks.speed.timing import alternate, ratio, spread
from benchmarks.workflows.contest import Contest, Setup

COLUMNS = ("device_map, s", "Speed-up")
WARMUP = 2  # after the step whose result is compared


def row(name: str, contest: Contest, setup: Setup, rounds: int, warmup: int) -> tuple[str, ...]:
    stock, ours = as_one_worker(contest.stock.once, setup.devices), contest.ours.once
    rates = [each.p for each in contest.dropouts]
    for each in contest.dropouts:
        each.p = 0.0
    if not (found := error(ours(), dict(stock()))) <= TOLERANCE:
        raise SystemExit(f"{name}: the result differs from the stock tool's by {found:.2%}.")
    for each, rate in zip(contest.dropouts, rates, strict=True):
        each.p = rate
    seconds = alternate({"stock": stock, "ours": ours}, rounds, warmup=warmup)
    return f"{spread(seconds['stock']).median:.2f}", f"{ratio(seconds['stock'], seconds['ours']):.2f}"
