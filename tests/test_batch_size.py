"""Expected values marked as apex's come from running its commit 3c98f93d."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pipehelper.batch_size import ConstantBatchSize, RampUpBatchSize


def ramp(start, increment, samples, final, micro=1, replicas=1):
    return RampUpBatchSize(final, micro, replicas, start=start, increment=increment, samples=samples)


def current(sizes):
    return sizes.global_batch_size, sizes.num_microbatches


@pytest.mark.parametrize(
    ("arguments", "chunks"), [((1024, 1), 1024), ((1024, 1, 2), 512), ((1024, 1, 4), 256), ((96, 8, 2), 6)]
)
def test_constant_values_are_apexs(arguments, chunks):
    sizes = ConstantBatchSize(*arguments)
    assert current(sizes) == (arguments[0], chunks)
    sizes.update(1_000_000)
    assert current(sizes) == (arguments[0], chunks)


@pytest.mark.parametrize("replicas", [1, 2, 4])
def test_ramp_up_values_are_apexs(replicas):
    sizes = ramp(256, 128, 500, 1024, 1, replicas)
    consumed = {256: [0, 83], 384: [84, 166], 512: [167, 249], 640: [250, 333], 768: [334, 416]}
    for size, counts in (consumed | {896: [417, 499], 1024: [500, 501, 1024]}).items():
        for count in counts:
            sizes.update(count)
            assert current(sizes) == (size, size // replicas)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((256, 128, 500, 1024), [256, 640, 1024, 1024]),
        ((16, 16, 300, 64, 4, 2), [16] * 7 + [32] * 3 + [48] * 2),
    ],
)
def test_the_sizes_of_successive_steps_are_apexs(arguments, expected):
    sizes = ramp(*arguments)
    for size in expected:
        assert sizes.global_batch_size == size
        sizes.step()
    assert sizes.consumed_samples == sum(expected)


def test_a_ramp_with_nothing_to_climb_is_constant():
    assert current(ramp(64, 16, 100, 64, 4)) == current(ramp(16, 16, 0, 64, 4)) == (64, 16)


def test_rounding_never_lands_a_step_low():
    sizes = ramp(8, 8, 100, 96, 2)
    assert [sizes.size_at(count) for count in (99, 100, 101)] == [88, 96, 96]
    assert ramp(1, 1, 200, 23).size_at(100) == 12


def test_a_refused_update_changes_nothing():
    sizes = ramp(8, 4, 400, 24, 8)
    for count, message in [(100, "size 12 is not divisible"), (-1, "at least 0")]:
        with pytest.raises(ValueError, match=message):
            sizes.update(count)
        assert (sizes.consumed_samples, *current(sizes)) == (0, 8, 1)
    sizes.update(300, consistency_check=False)
    assert current(sizes) == (20, 2)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ConstantBatchSize(100, 8), "100 is not divisible .* multiple of 8"),
        (lambda: ConstantBatchSize(0, 1), "global_batch_size must be at least 1"),
        (lambda: ConstantBatchSize(8, 1, 0), "data_parallel_size must be at least 1"),
        (lambda: ramp(4, 4, 300, 16, 8), "start must lie between"),
        (lambda: ramp(128, 16, 100, 64), "start must lie between"),
        (lambda: ramp(16, 20, 100, 64), r"increment \(20\) must divide"),
        (lambda: ramp(16, 0, 100, 64), "increment must be at least 1"),
        (lambda: ramp(16, 16, -1, 64), "samples must be at least 0"),
        (lambda: ramp(8, 4, 400, 24, 8).loader(range(9)), "size 12 is not divisible"),
        (lambda: ConstantBatchSize(8, 1, 2).loader(range(9), rank=2), "rank must be below"),
        (lambda: ConstantBatchSize(8, 1).loader([]), "dataset is empty"),
        (lambda: ConstantBatchSize(8, 1).load_state_dict({"step": 1}), "consumed_samples"),
    ],
)
def test_unfit_values(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_unfit_types():
    with pytest.raises(TypeError, match="must be a whole number"):
        ConstantBatchSize(8.0, 1)
    with pytest.raises(TypeError, match="length and indexing"):
        ConstantBatchSize(8, 1).loader(iter(range(8)))


def draw(sizes, length, steps, **options):
    """The next batches of a training loop that goes over as many epochs as it takes."""
    loader, batches = sizes.loader(range(length), **options), []
    for batch in itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), steps):
        batches.append(batch.tolist())
        sizes.step()
    return batches


def test_a_loader_follows_the_ramp_and_fills_the_last_batch_from_the_next_epoch():
    sizes = ramp(2, 2, 8, 6, 2)
    assert len(sizes.loader(range(11))) == 4
    assert draw(sizes, 11, 5) == [[0, 1], [2, 3], [4, 5, 6, 7], [8, 9, 10, 0, 1, 2], [3, 4, 5, 6, 7, 8]]


def test_each_shuffled_epoch_has_every_sample_once_in_an_order_of_its_own():
    stream = list(itertools.chain(*draw(ramp(2, 2, 8, 6), 20, 9, shuffle=True)))
    other = list(itertools.chain(*draw(ramp(2, 2, 8, 6), 20, 9, shuffle=True, seed=1)))
    assert sorted(stream[:20]) == sorted(stream[20:40]) == list(range(20))
    assert len({tuple(stream[:20]), tuple(stream[20:40]), tuple(other[:20])}) == 3


@settings(max_examples=25)
@given(st.integers(1, 30), st.integers(0, 8))
def test_a_run_resumes_anywhere_on_any_number_of_replicas(length, stop):
    expected = draw(ramp(2, 2, 12, 8), length, 9, shuffle=True)
    first = ramp(2, 2, 12, 8)
    draw(first, length, stop, shuffle=True)
    shares = []
    for rank in range(2):
        resumed = ramp(2, 2, 12, 8, 1, 2)
        resumed.load_state_dict(first.state_dict())
        shares.append(draw(resumed, length, 9 - stop, shuffle=True, rank=rank))
    assert [a + b for a, b in zip(*shares, strict=True)] == expected[stop:]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_batches_that_workers_fetched_ahead_are_not_consumed():
    sizes = ramp(2, 2, 8, 6)
    assert draw(sizes, 99, 3, num_workers=1) == draw(ramp(2, 2, 8, 6), 99, 3)
    assert sizes.consumed_samples == 8


def test_a_loader_leaves_the_default_generator_alone():
    before = torch.get_rng_state()
    draw(ConstantBatchSize(2, 1), 4, 5, shuffle=True)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_forgotten_step_is_reported():
    loader = ConstantBatchSize(2, 1).loader(range(4))
    list(loader)
    with pytest.warns(UserWarning, match=r"Call ConstantBatchSize.step\(\)"):
        list(loader)
