import itertools
from types import SimpleNamespace

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import default_collate

from pipehelper.batch import Along, Chunks, Whole, cut, join, uncut
from pipehelper.batch.markers import MAX_CHUNKS
from tests.batch.trees import Batch, anything, assert_same, nestings, tensors, tensors_in

X = torch.arange(12.0).reshape(4, 3)


@settings(max_examples=60)
@given(st.data(), st.integers(1, 9), st.integers(1, 10))
def test_join_undoes_cut(data, rows, most):
    batch = data.draw(nestings(tensors(rows)))
    result = cut(batch, most)
    assert len(result.chunks) == min(rows, most) and sum(result.rows) == rows
    assert result.rows == sorted(result.rows, reverse=True) and result.rows[0] - result.rows[-1] <= 1
    for chunk, count in zip(result.chunks, result.rows, strict=True):
        assert_same(chunk, batch, values=False)
        for piece, whole in zip(tensors_in(chunk), tensors_in(batch), strict=True):
            assert len(piece) == count
            assert piece.untyped_storage().data_ptr() == whole.untyped_storage().data_ptr()
    joined = join(result.chunks, result.rows)
    assert_same(joined, batch)
    sum((tensor**2).sum() for tensor in tensors_in(joined)).backward()
    assert all(torch.equal(tensor.grad, 2 * tensor) for tensor in tensors_in(batch))


@settings(max_examples=150)
@given(anything(), st.integers(-1, 4))
def test_arbitrary_input_is_cut_or_refused_in_our_words(batch, most):
    try:
        result = cut(batch, most)
    except (TypeError, ValueError) as error:
        assert "batch" in str(error) or "chunks must be" in str(error)
    else:
        assert 1 <= len(result.chunks) == len(result.rows) <= most and min(result.rows) > 0


@pytest.mark.parametrize(("rows", "expected"), [(9, [3, 2, 2, 2]), (3, [1, 1, 1]), (1, [1])])
def test_no_chunk_is_empty(rows, expected):
    result = cut(((torch.zeros(rows),), {"flag": True}), 4, call=True)
    assert result.rows == expected
    assert [kwargs for _, kwargs in result.chunks] == [{"flag": True}] * len(expected)


def test_the_count_may_depend_on_the_main_tensor():
    assert cut([None, X], lambda tensor: tensor.numel() // 6).rows == [2, 2]


def test_the_main_input_defines_the_rows_wherever_it_is():
    inner = {"input_ids": torch.zeros(1, 2)}
    batch = ((), {"mask": torch.ones(1, 3), "other": inner, "input_ids": X})
    assert cut(batch, 2, main_input="input_ids").rows == [2, 2]
    assert cut(batch, 2, main_input="absent").rows == [1]


def test_a_flattened_batch_is_one_row():
    batch = {"cu_seq_lens_q": torch.tensor([0, 2, 5, 9]), "input_ids": torch.zeros(1, 9)}
    (chunk,) = cut(batch, 4, main_input="input_ids").chunks
    assert chunk is not batch and chunk["cu_seq_lens_q"] is batch["cu_seq_lens_q"]


def test_what_has_no_rows_goes_to_every_chunk():
    causal = torch.ones(4, 4)
    shared = [torch.ones(1, 1, 4, 4), torch.tensor(2.0), None, "text", nn.Linear(2, 2), len, numpy.float32(1)]
    shared.append(SimpleNamespace(width=3, scale=torch.tensor(1.0), layer=nn.Linear(2, 2)))
    for _, mask, others in cut((torch.zeros(4, 4, 8), Whole(causal), shared), 2).chunks:
        assert mask is causal
        assert all(a is b for a, b in zip(others, shared, strict=True))


def test_every_chunk_has_its_own_containers():
    batch = {"x": X, "state": {}, "layers": [None] * 4, "caches": [{} for _ in range(4)], "empty": ()}
    first, second = cut(batch, 2).chunks
    first["state"]["a"] = first["layers"][0] = first["caches"][0]["a"] = 1
    for other in (second, batch):
        assert (other["state"], other["layers"], other["caches"]) == ({}, [None] * 4, [{}] * 4)


@pytest.mark.parametrize("rows", [2, 3])
@pytest.mark.parametrize("dim", [1, -2])
def test_along_cuts_another_dimension(rows, dim):
    positions = torch.arange(3 * rows * 5).reshape(3, rows, 5)
    chunks = cut({"ids": torch.zeros(rows, 5), "positions": Along(positions, dim)}, rows).chunks
    assert_same([chunk["positions"] for chunk in chunks], list(positions.split(1, 1)))


def test_along_may_define_the_rows_and_cover_a_container():
    result = cut(Along({"a": X.T, "b": (X.T, Along(X, 0)), "c": Whole(X)}, -1), 2)
    assert (result.rows, result.dim) == ([2, 2], 1)
    assert_same(result.chunks[1], {"a": X.T[:, 2:], "b": (X.T[:, 2:], X[2:]), "c": X})


def test_a_mismatch_names_the_leaf_and_the_remedy():
    kwargs = {"position_ids": torch.zeros(3, 4, 5)}
    expected = (
        r"kwargs\['position_ids'\] has shape \[3, 4, 5\].* 4 rows \(those of args\[0\]\).*Along\(\.\.\., 1\)"
    )
    with pytest.raises(ValueError, match=expected):
        cut(((X,), kwargs), 2, call=True)
    with pytest.raises(ValueError, match=r"batch\[1\] has shape \[4, 3\].* dimension 2"):
        cut((X, Along(X, 2)), 2)


def test_plain_values_are_cut_if_there_is_one_for_each_row():
    collated = default_collate([(row, name) for row, name in zip(X, "abcd", strict=True)])
    batch = {"pair": collated, "meta": [{"id": [i]} for i in range(4)], "size": (1, 2, 3, 4), "few": [1, 2]}
    chunk = cut(batch, 2).chunks[1]
    assert list(chunk.pop("pair")[1]) == ["c", "d"]
    assert chunk == {"meta": [{"id": [2]}, {"id": [3]}], "size": (1, 2, 3, 4), "few": [1, 2]}


def test_functions_are_not_rows():
    assert cut((X[:2], [min, max]), 2).chunks[1][1] == [min, max]


def test_positional_arguments_are_not_rows():
    assert cut((("a", "b"), {"x": X[:2]}), 2, call=True).chunks[1][0] == ("a", "b")


def test_a_tensor_passed_twice_stays_one_tensor():
    assert all(chunk["ids"] is chunk["labels"] for chunk in cut({"ids": X, "labels": X}, 2).chunks)


@pytest.mark.parametrize("needs_grad", [False, True])
def test_chunks_can_be_edited_in_place_before_any_backward(needs_grad):
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(3, 1))
    x = (X - 5).requires_grad_(needs_grad)
    wanted = [model[1].weight, x][: 1 + needs_grad]
    expected = torch.autograd.grad(model(x.clone()).sum(), wanted)
    actual = torch.autograd.grad(sum(model(chunk).sum() for chunk in cut(x.clone(), 2).chunks), wanted)
    torch.testing.assert_close(actual, expected)


def test_a_batch_may_be_cut_already():
    pieces = [{"mask": torch.ones(1, 1), "ids": torch.zeros(3, 5)}, {"ids": Along(torch.zeros(7, 2), 1)}]
    result = cut(Chunks(iter(pieces)), 1, main_input="ids")
    assert result.rows == [3, 2]
    assert result.chunks[0] is not pieces[0] and result.chunks[1]["ids"].shape == (7, 2)


@pytest.mark.parametrize(
    ("pieces", "rows"),
    [
        ([X[:1], X[1:]], [1, 3]),
        ([["a"], ["b", "c", "d"]], [1, 3]),
        ([[{"boxes": torch.zeros(5, 4)}] * 3, [{"boxes": torch.zeros(2, 4)}]], [3, 1]),
        ([0.1, 0.2, 0.3], [2, 1, 1]),
    ],
    ids=["tensors", "names", "an item for each row", "no rows"],
)
def test_tensors_beside_chunks_are_cut_to_match(pieces, rows):
    result = cut({"mask": torch.ones(1, 3), "x": X, "given": Chunks(pieces)}, 8)
    assert result.rows == rows
    assert_same([chunk["x"] for chunk in result.chunks], list(X.split(rows)))
    assert_same([chunk["given"] for chunk in result.chunks], pieces)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ((Chunks([X, X]), Chunks([X, X, X])), r"batch\[1\] has 3 pieces, but the batch has 2"),
        ((Chunks([X, X]), X), r"batch\[1\] has shape \[4, 3\], but the batch has 8 rows"),
        ((Chunks([1, 2, 3, 4, 5]), X), "5 pieces, but .* only 4 rows"),
        (Chunks([Chunks([X])]), "Chunks inside Chunks"),
        (Chunks([X, X[:0]]), "The batch is empty"),
        (Chunks([{"x": X}, {}]), "Piece 1 .* no tensor"),
        ({"x": X[:0]}, r"The batch is empty: batch\['x'\] has shape \[0, 3\]"),
        (((), {}), "The batch is empty"),
        (None, "The batch is empty"),
        (["a", "b"], "no tensor with rows"),
    ],
)
def test_unfit_batches(batch, message):
    with pytest.raises(ValueError, match=message):
        cut(batch, 2)


def test_unfit_markers_and_counts():
    for count, error in [(0, ValueError), (2.0, TypeError), (True, TypeError), (lambda _: 0, ValueError)]:
        with pytest.raises(error, match="chunks must be"):
            cut(X, count)
    with pytest.raises(TypeError, match="dim must be a whole number"):
        Along(X, "rows")
    with pytest.raises(TypeError, match="not a Tensor"):
        Chunks(X)
    with pytest.raises(ValueError, match="empty batch"):
        Chunks([])


def test_the_limit_of_chunks():
    assert cut(X, 10**12).rows == [1] * 4
    with pytest.raises(ValueError, match=f"at most {MAX_CHUNKS} chunks"):
        cut(torch.zeros(1).expand(10**12), 10**12)
    with pytest.raises(ValueError, match=f"at most {MAX_CHUNKS} chunks"):
        Chunks(itertools.repeat(X))


@pytest.mark.parametrize("wrap", [lambda x: x, Whole, lambda x: Along(x, 0), lambda x: Chunks([x])])
@pytest.mark.parametrize("most", [1, 2])
def test_a_batch_that_contains_itself(wrap, most):
    batch = [X]
    batch += [wrap(batch)] * 2
    with pytest.raises(ValueError, match=r"contains itself|Chunks inside Chunks"):
        cut(batch, most)


def empty_cache():
    return pytest.importorskip("transformers").DynamicCache()


UNCUTTABLE = {
    "DynamicCache": empty_cache,
    "SimpleNamespace": lambda: SimpleNamespace(inner=SimpleNamespace(masks={"a": [X]})),
    "ndarray": lambda: X.numpy(),
    "PackedSequence": lambda: nn.utils.rnn.pack_sequence([row[:1] for row in X]),
    "sparse tensor": X.to_sparse,
}


@pytest.mark.parametrize("name", UNCUTTABLE)
def test_objects_with_batch_data_are_never_shared_quietly(name):
    held = UNCUTTABLE[name]()
    with pytest.raises(TypeError, match=rf"batch\['held'\] is a {name}.*Chunks.*Whole"):
        cut({"x": X, "held": held}, 2)
    assert cut({"x": X, "held": held}, 1).chunks[0]["held"] is held
    assert cut({"x": X, "held": Whole(held)}, 2).chunks[1]["held"] is held
    assert cut({"x": X, "held": Chunks([None, held])}, 2).chunks[1]["held"] is held


def test_a_batch_encoding_keeps_each_rows_tokens():
    transformers = pytest.importorskip("transformers")
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1, "c": 2}, "a"))
    batch = transformers.BatchEncoding({"input_ids": X[:3]}, tokenizer.encode_batch(["a", "b", "c"]))
    chunk = cut(batch, 2).chunks[1]
    assert type(chunk) is transformers.BatchEncoding and torch.equal(chunk.input_ids, X[2:3])
    assert chunk.tokens(0) == ["c"] and batch.tokens(0) == ["a"]


def test_uncut():
    batch = {"a": Whole([X, Along(X, 1)]), "b": Along((X, Whole(1)), 1)}
    assert_same(uncut(batch), {"a": [X, X], "b": (X, 1)})
    assert uncut({"a": X, "b": Along([Chunks([X])], 0)}) is None


def test_a_tensor_in_an_attribute_of_a_dict_is_cut_too():
    batch = Batch(X, None)
    batch.mask = X > 5
    result = cut(batch, 2)
    assert torch.equal(result.chunks[1].mask, batch.mask[2:])
    assert torch.equal(join(result.chunks, result.rows).mask, batch.mask)
