"""PipelineHelper. Expected values marked as ParlAI's come from running its commit a29567f7."""

import sys
from collections import OrderedDict

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from pipehelper.batch import Chunks, Whole
from pipehelper.helper import PipelineHelper, PipelineWorkItem
from tests.batch.trees import Pair, anything, assert_same, nestings, tensors, tensors_in

split, join, guess = PipelineHelper.split, PipelineHelper.join, PipelineHelper.guess_split_size
X = torch.arange(24.0).reshape(8, 3)


def schedule(placement, count):
    layers = nn.ModuleList(nn.Identity() for _ in placement)
    for layer, index in zip(layers, placement, strict=True):
        layer._mp_gpu = f"cuda:{index}"
    return PipelineHelper.schedule_work_items(layers, [None] * count)


@settings(max_examples=80)
@given(st.data(), st.integers(0, 9), st.integers(1, 10), st.integers(-2, 2))
def test_join_undoes_split(data, rows, size, dim):
    item = data.draw(nestings(tensors(rows, dim)))
    chunks = split(item, size, dim)
    for chunk in chunks:
        assert_same(chunk, item, values=False)
    for whole, *pieces in zip(tensors_in(item), *map(tensors_in, chunks), strict=True):
        assert_same(pieces, list(whole.split(size, dim)))
        assert all(piece is whole or piece._base is whole for piece in pieces)
    joined = join([PipelineHelper.chunk_to(chunk, "cpu") for chunk in chunks], dim)
    assert_same(joined, item)
    sum((tensor**2).sum() for tensor in tensors_in(joined)).backward()
    assert all(torch.equal(tensor.grad, 2 * tensor) for tensor in tensors_in(item))


@settings(max_examples=150)
@given(anything(), st.none() | st.integers(-1, 3), st.integers(-2, 2))
def test_arbitrary_input_is_split_or_refused_in_our_words(item, size, dim):
    try:
        chunks = split(item, size, dim)
    except (TypeError, ValueError, IndexError) as error:
        assert "batch" in str(error) or "split_size" in str(error)
    else:
        joined = join(chunks, dim)
        assert_same(tensors_in(joined), tensors_in(item))


@settings(max_examples=100)
@given(st.lists(anything(), min_size=1, max_size=3), st.integers(-2, 2))
def test_arbitrary_chunks_are_joined_or_refused_in_our_words(chunks, dim):
    try:
        assert type(join(chunks, dim)) is type(chunks[0])
    except (TypeError, ValueError) as error:
        assert str(error).startswith("Cannot join chunks[i]")


@settings(max_examples=60)
@given(st.lists(st.integers(0, 3), max_size=9), st.integers(0, 9))
def test_each_chunk_meets_each_layer_once_and_in_order(placement, count):
    items = list(schedule(placement, count))
    for chunk in range(count):
        own = [item for item in items if item.chunk_idx == chunk]
        assert [number for item in own for number in item.layer_nos] == list(range(len(placement)))
        for item, following in zip(own, own[1:] + own[:1], strict=True):
            assert {f"cuda:{placement[number]}" for number in following.layer_nos} == {item.next_device}
    starts = sorted({item.layer_nos[0] for item in items})
    ticks = [(item.chunk_idx + starts.index(item.layer_nos[0]), item.chunk_idx) for item in items]
    assert ticks == sorted(set(ticks))


@pytest.mark.parametrize(
    ("placement", "count", "expected"),
    [  # ParlAI's, each item as chunk:layers>next device.
        ([0, 1, 1, 1, 2, 2, 3, 3], 2, "0:0>1 0:123>2 1:0>1 0:45>3 1:123>2 0:67>0 1:45>3 1:67>0"),
        ([0, 0, 1, 1, 0, 0], 3, "0:01>1 0:23>0 1:01>1 0:45>0 1:23>0 2:01>1 1:45>0 2:23>0 2:45>0"),
        ([2, 2, 1, 3], 2, "0:01>1 0:2>3 1:01>1 0:3>2 1:2>3 1:3>2"),
        ([0, 0, 0, 0], 3, "0:0123>0 1:0123>0 2:0123>0"),
        ([0, 1], 0, ""),
        ([], 3, ""),
    ],
)
def test_work_items_come_in_parlais_order(placement, count, expected):
    items = list(schedule(placement, count))
    assert " ".join(f"{c}:{''.join(map(str, nos))}>{to[-1]}" for c, nos, to in items) == expected
    assert all(type(item) is PipelineWorkItem and type(item.layer_nos) is list for item in items)


def test_an_untagged_layer_raises_at_the_first_iteration():
    items = PipelineHelper.schedule_work_items([nn.Identity()], [X])
    with pytest.raises(RuntimeError, match=r"Layer 0 .*make_parallel"):
        next(items)


@pytest.mark.parametrize(
    ("rows", "sizes", "counts"),
    [  # ParlAI's, for 1, 2, 3, 4, 8 and 16 GPUs.
        (0, [0, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1]),
        (1, [1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1]),
        (15, [15, 3, 2, 1, 1, 1], [1, 5, 8, 15, 15, 15]),
        (33, [33, 8, 5, 4, 2, 1], [1, 5, 7, 9, 17, 33]),
        (1000, [1000, 250, 166, 125, 62, 31], [1, 4, 7, 8, 17, 33]),
    ],
)
def test_split_sizes_are_parlais(rows, sizes, counts):
    x = torch.zeros(rows, 1)
    assert [guess(x, gpus) for gpus in (1, 2, 3, 4, 8, 16)] == sizes
    assert [len(split(x, size)) for size in sizes] == counts


def test_the_refusals_that_parlais_tests_demand():
    for empty in ({}, ()):
        with pytest.raises(ValueError, match=r"batch\[1\]\['state'\] is an empty"):
            split((X, {"x": X, "state": empty}), 2)
    with pytest.raises(TypeError, match="not a list"):
        guess([X, X], 2)
    with pytest.raises(IndexError):
        join([])


def test_other_unfit_arguments():
    with pytest.raises(ValueError, match="split_size must be at least 1"):
        split(X, 0)
    with pytest.raises(TypeError, match="split_size must be a whole number"):
        split(X, 2.5)
    with pytest.raises(IndexError, match=r"batch\[0\] of shape \[8, 3\] has no dimension 2"):
        split((X,), 2, dim=2)
    with pytest.raises(TypeError, match="already in Chunks"):
        split(Chunks([X]), 2)
    with pytest.raises(ValueError, match="at most 65536 chunks"):
        split(torch.zeros(1).expand(10**12), 1)
    with pytest.raises(TypeError, match="list of chunks, not a Tensor"):
        join(X)
    loop = [X]
    loop.append(loop)
    for call in (
        lambda: split(loop, 2),
        lambda: join([loop, loop]),
        lambda: PipelineHelper.chunk_to(loop, "cpu"),
    ):
        with pytest.raises(ValueError, match="contains itself"):
            call()


def test_join_concatenates_a_repeated_chunk():
    assert join([X, X]).shape == (16, 3)
    assert join([{"a": X[:1]}] * 3)["a"].shape == (3, 3)
    assert join([(piece, X[:2]) for piece in X.split(2)])[1].shape == (8, 3)


def test_join_collects_a_value_that_each_chunk_computed():
    assert join([(piece, piece.sum().unsqueeze(0)) for piece in X.split(4)])[1].tolist() == [66, 210]
    with pytest.raises(ValueError, match="scalar that differs"):
        join([piece.sum() for piece in X.split(4)])


def test_what_was_shared_comes_back_once_from_other_devices(accelerators):
    item = (torch.ones(1, 3), X, torch.tensor(2.0))
    chunks = [PipelineHelper.chunk_to(chunk, accelerators[1]) for chunk in split(item, 3)]
    joined = join(chunks)
    assert {tensor.device for tensor in joined} == {accelerators[1]}
    assert_same(PipelineHelper.chunk_to(joined, "cpu"), item)


def test_check_compatibility(monkeypatch):
    monkeypatch.delenv("PARLAI_FORCE_MP", raising=False)
    PipelineHelper.check_compatibility({"multiprocessing": False})
    PipelineHelper().check_compatibility({})
    with pytest.raises(RuntimeError, match="PARLAI_FORCE_MP"):
        PipelineHelper.check_compatibility({"multiprocessing": True})
    monkeypatch.setenv("PARLAI_FORCE_MP", "1")
    PipelineHelper.check_compatibility({"multiprocessing": True})


# ParlAI's twelve bugs. The last three concern make_parallel, and are in test_helper_placement.py.


@pytest.mark.parametrize(("other", "size"), [(4, 2), (7, 4)])
def test_bug_1_unequal_rows_are_refused(other, size):
    with pytest.raises(ValueError, match=rf"batch\[1\] has shape \[{other}, 3\], but the batch has 8 rows"):
        split((X, X[:other]), size)


@pytest.mark.parametrize("size", [1, 2, 7])
def test_bug_1_a_broadcast_mask_goes_to_every_chunk(size):
    mask, table = torch.ones(1, 3), torch.ones(5, 5)
    chunks = split((mask, X, Whole(table)), size)
    assert len(chunks) == len(X.split(size)) and all(chunk[0] is mask for chunk in chunks)
    assert_same(join(chunks), (mask, X, table))


def test_bug_2_guessing_honours_dim(monkeypatch):
    x = torch.zeros(4, 64)
    assert guess(x, 2, dim=1) == guess((x,), 2, dim=1) == guess({"x": x}, 2, dim=1) == 16
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    assert len(split((x,), dim=1)) == 4


def test_bug_3_plain_values_lists_and_scalars_pass():
    item = [None, 3, "text", torch.tensor(1.0), [X], list("abcdefgh")]
    chunks = split(item, 5)
    assert_same(chunks[1], [*item[:4], [X[5:]], list("fgh")])
    assert_same(join([PipelineHelper.chunk_to(chunk, "cpu") for chunk in chunks]), item)
    assert_same(join(split(item)), item)


def test_bug_4_empty_containers():
    for item in ({}, ({},), {"a": ({},)}):
        assert split(item, 2) == split(item) == [item]
    assert [chunk[1] for chunk in split((X, ()), 4)] == [(), ()]
    assert guess(({}, (), X), 2) == 2


def test_bug_5_each_chunk_has_its_own_empty_dict():
    cache = {}
    (_, first), (_, second) = split((X, cache), 4)
    first["key"] = 1
    assert second == cache == {}


def test_bug_6_no_gpu_is_needed(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    assert len(split(X)) == 1 and guess(X, 0) == 8
    helper = PipelineHelper()
    assert (helper.devices, helper.num_devices) == (["cpu"], 1)
    assert helper.make_parallel(nn.ModuleList([nn.Linear(1, 1)]))[0]._mp_gpu == "cpu"


def test_bug_7_types_survive():
    chunks = split(Pair(X, OrderedDict(x=X)), 4)
    for item in (chunks[0], PipelineHelper.chunk_to(chunks[0], "meta"), join(chunks)):
        assert type(item) is Pair and type(item.right) is OrderedDict


@pytest.mark.parametrize("order", [1, -1])
def test_bug_8_join_drops_nothing(order):
    with pytest.raises(ValueError, match="only some chunks have 'b'"):
        join([{"a": X}, {"a": X, "b": X}][::order])
    with pytest.raises(ValueError, match="only some chunks have 'b', 'c'"):
        join([{"a": X, "c": X}, {"a": X, "b": X}][::order])
    with pytest.raises(ValueError, match="length is 1 in one chunk and 2"):
        join([(X,), (X, X)][::order])
    assert join([{"a": X, "b": -X}, {"b": -X, "a": X}][::order])["a"].min() == 0


def test_bug_9_scheduling_is_linear():
    def lines_run(count):
        lines = 0

        def trace(frame, event, argument):
            nonlocal lines
            lines += event == "line"
            return trace

        items, previous = schedule([0, 1, 2, 3], count), sys.gettrace()
        sys.settrace(trace)
        try:
            assert len(list(items)) == 4 * count
        finally:
            sys.settrace(previous)
        return lines

    assert lines_run(1000) <= 10 * lines_run(100)
