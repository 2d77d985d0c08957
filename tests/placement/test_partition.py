import itertools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipehelper.placement.solve.partition import best_cut, split_evenly


def all_cuts(items, parts, least):
    for inner in itertools.combinations_with_replacement(range(items + 1), parts - 1):
        edges = [0, *inner, items]
        if all(stop - start >= least for start, stop in itertools.pairwise(edges)):
            yield edges


@given(st.data(), st.integers(1, 4), st.integers(0, 1))
def test_the_cut_equals_brute_force(data, parts, least):
    def numbers(low, high, fewest, most):
        return data.draw(st.lists(st.integers(low, high), min_size=fewest, max_size=most))

    times = numbers(0, 20, parts, 8)
    sizes = numbers(0, 9, len(times), len(times))
    speeds, limits = numbers(1, 4, parts, parts), numbers(0, 40, parts, parts)

    def load(part, start, stop):
        return (
            sum(times[start:stop]) * 12 // speeds[part]
            if sum(sizes[start:stop]) <= limits[part]
            else math.inf
        )

    def score(edges):
        loads = [load(part, *span) for part, span in enumerate(itertools.pairwise(edges))]
        return max(loads), sum(one * one for one in loads)

    best = min(map(score, all_cuts(len(times), parts, least)))
    found = best_cut(len(times), parts, load, least)
    if best[0] == math.inf:
        assert found is None
    else:
        assert found in all_cuts(len(times), parts, least)
        assert score(found) == best


@pytest.mark.parametrize(
    ("costs", "head_starts", "counts"),
    [
        ([1] * 8, [2, 0], [3, 5]),
        ([1] * 4, [100, 0], [0, 4]),
        ([0] * 6, None, [3, 3]),
        ([5, 1, 1, 1, 1, 1], None, [1, 5]),
        ([], None, [0, 0]),
    ],
)
def test_split_evenly(costs, head_starts, counts):
    assert split_evenly(costs, 2, head_starts) == counts


@pytest.mark.parametrize("arguments", [([1], 0), ([1], 2, [0]), ([-1], 1), ([math.nan], 1)])
def test_split_evenly_refuses_nonsense(arguments):
    with pytest.raises(ValueError, match=r"Cannot split|finite"):
        split_evenly(*arguments)


def test_the_search_grows_linearly_for_like_layers():
    def questions(items):
        asked = []
        best_cut(items, 8, lambda part, start, stop: asked.append(part) or stop - start)
        return len(asked)

    assert questions(803) < 12 * questions(83)
