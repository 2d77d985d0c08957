"""The best way to cut a row of items into contiguous parts."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

# The load of part `index` when it holds the items from `start` to `stop`; infinite if it cannot hold them.
# It must not fall when the part takes one more item.
Load = Callable[[int, int, int], float]


def best_cut(items: int, parts: int, load: Load, least: int = 1) -> list[int] | None:
    """Find the cut with the smallest largest load; among those, the one with the smallest sum of squares.

    Args:
        items: How many there are.
        parts: How many to make.
        load: See `Load`.
        least: The fewest items that a part may have.

    Returns:
        The `parts + 1` edges, from 0 to `items`, or None if every cut has an infinite load.
    """
    # The largest load of any cut is an upper bound that prunes the search. An even cut gives a tight one.
    even = pairwise(items * index // parts for index in range(parts + 1))
    bound = max(load(index, start, stop) for index, (start, stop) in enumerate(even))
    found = _search(items, parts, load, least, bound, max)
    if found is None:
        return None
    evenest = _search(items, parts, load, least, found[0], lambda total, one: total + one * one)
    return (evenest or found)[1]


def _search(
    items: int, parts: int, load: Load, least: int, bound: float, combine: Callable[[float, float], float]
) -> tuple[float, list[int]] | None:
    """Minimise the combined loads over the cuts in which none exceeds `bound`."""

    def allowed(amount: float) -> bool:
        return amount <= bound and amount < math.inf

    # Working back from the end gives each part's earliest start, which leaves only a few edges to try.
    earliest = [items] * (parts + 1)
    for index in reversed(range(parts)):
        start = stop = earliest[index + 1]
        start = max(0, start - least)
        while start > 0 and allowed(load(index, start - 1, stop)):
            start -= 1
        earliest[index] = start

    reached: dict[int, tuple[float, list[int]]] = {0: (0.0, [0])}
    for index in range(parts):
        following: dict[int, tuple[float, list[int]]] = {}
        last = items - least * (parts - index - 1)
        for start, (score, edges) in reached.items():
            for stop in range(max(start + least, earliest[index + 1]), last + 1):
                if not allowed(amount := load(index, start, stop)):
                    break
                total = combine(score, amount)
                if stop not in following or total <= following[stop][0]:
                    following[stop] = (total, [*edges, stop])
        reached = dict(sorted(following.items()))
    return reached.get(items)


def split_evenly(costs: Sequence[float], parts: int, head_starts: Sequence[float] | None = None) -> list[int]:
    """Count the items of each part in the contiguous split with the smallest largest load.

    Args:
        costs: One per item, none negative.
        parts: How many parts to make. A part may stay empty, if it carries much or the items are few.
        head_starts: What each part already carries.
    """
    carried = [0.0] * parts if head_starts is None else head_starts
    if parts < 1 or len(carried) != parts:
        raise ValueError(f"Cannot split into {parts} parts with {len(carried)} head starts.")
    if not all(0 <= cost < math.inf for cost in (*costs, *carried)):
        raise ValueError("costs must be finite and not negative.")
    sums = [0.0, *accumulate(costs)]
    # A tiny cost for every item makes the cut spread those that cost nothing, instead of bunching them.
    epsilon = 1e-9 * (sums[-1] + max(carried)) / max(1, len(costs)) or 1.0

    def load(index: int, start: int, stop: int) -> float:
        return carried[index] + (sums[stop] - sums[start]) + epsilon * (stop - start)

    edges = best_cut(len(costs), parts, load, least=0)
    assert edges is not None  # every load is finite
    return list(map(operator.sub, edges[1:], edges))
