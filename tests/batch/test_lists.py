"""Lists with an item for each row, and lists that only happen to be that long."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import default_collate

from pipehelper.batch import Along, Chunks, PerRow, Whole, cut, join, uncut
from tests.batch.trees import assert_same

pytestmark = pytest.mark.filterwarnings("error")

X = torch.randn(4, 6)


def targets(*counts):
    return [{"boxes": torch.randn(n, 4), "labels": torch.arange(n)} for n in counts]


def images(count):
    return [torch.randn(3, 5 + index, 9 - index) for index in range(count)]


class Graph:
    def __init__(self, nodes):
        self.x = torch.randn(nodes, 2)

    def __call__(self, *keys):
        yield "x", self.x


ITEMS = {
    "ragged": lambda: [torch.randn(n) for n in (4, 1, 0, 7)],
    "one shape": lambda: list(torch.randn(4, 3, 5, 5)),
    "any shapes": lambda: [torch.randn(2), torch.randn(3, 3), torch.tensor(1), None],
    "dictionaries": lambda: targets(2, 4, 1, 3),
    "some None": lambda: [None, None, torch.randn(2, 2), None],
    "lists of images": lambda: [images(n) for n in (2, 0, 1, 1)],
    "objects": lambda: [SimpleNamespace(x=torch.randn(3)) for _ in range(4)],
    "graphs": lambda: [Graph(n) for n in range(1, 5)],
    "a tuple": lambda: tuple(targets(2, 4, 1, 3)),
}


@pytest.mark.parametrize("count", [2, 3, 4])
@pytest.mark.parametrize("name", ITEMS)
def test_each_chunk_gets_its_rows_of_a_list(name, count):
    items = ITEMS[name]()
    for batch in ({"x": X, "items": items}, {"items": items, "x": X}):
        if name == "any shapes" and next(iter(batch)) == "items":
            continue  # Unlike items cannot define the rows.
        result = cut(batch, count)
        assert [len(chunk["items"]) for chunk in result.chunks] == result.rows and sum(result.rows) == 4
        assert_same([item for chunk in result.chunks for item in chunk["items"]], list(items))
        if count == 3 or name not in ("a tuple", "any shapes"):
            assert_same(join(result.chunks, result.rows, batch=result), batch)


@pytest.mark.parametrize("counts", [(2, 5), (1, 1), (2, 2), (3, 3, 3), (0, 2, 1), (1, 2, 3, 4, 5)])
@pytest.mark.parametrize("most", [1, 2, lambda stacked: len(stacked)])
def test_a_batch_of_lists_alone(counts, most):
    pictures, wanted = images(len(counts)), targets(*counts)
    assert sum(cut({"targets": wanted, "images": pictures}, most).rows) == len(counts)
    result = cut({"images": pictures, "targets": wanted}, most)
    assert sum(result.rows) == len(counts)
    assert_same(
        result.chunks[-1], {"images": pictures[-result.rows[-1] :], "targets": wanted[-result.rows[-1] :]}
    )


@pytest.mark.parametrize("rows", [2, 3, 5])
@pytest.mark.parametrize("outer", [list, tuple])
@pytest.mark.parametrize("inner", [list, tuple])
def test_unnamed_lists_of_images_and_targets(rows, outer, inner):
    pictures, wanted = inner(images(rows)), inner(targets(*range(4, 4 + rows)))
    assert_same(cut(outer([pictures, wanted]), rows).chunks[1], outer([pictures[1:2], wanted[1:2]]))


def test_a_batch_that_is_one_list_or_has_no_tensor():
    sequences = [torch.arange(n) for n in (3, 5, 2)]
    assert_same(cut(sequences, 2).chunks, [sequences[:2], sequences[2:]])
    assert cut({"text": list("abc"), "y": [0, 1, 0]}, 2).chunks[1] == {"text": ["c"], "y": [0]}


@pytest.mark.parametrize(
    "make",
    [
        lambda x: default_collate([(row, row) for row in x]),
        lambda x: default_collate([(row, 1) for row in x]),
        lambda x: [{"x": x}, {"y": x}],
        lambda x: {"x": x, "state": (x[:, :3], x[:, 3:])},
        lambda x: {"x": x, "states": [x[..., None] + 1, x[..., None] + 2]},
        lambda x: {"x": x, "maps": [x.view(-1, 1, 1, 6), x.view(-1, 3, 1, 2)]},
        lambda x: {"x": x, "past": tuple((x + 1, x + 2) for _ in range(2))},
    ],
)
def test_a_list_that_happens_to_be_as_long_is_cut_item_by_item(make):
    assert_same(cut(make(X[:2]), 2).chunks[1], make(X[1:2]))


def test_scalar_tensors_are_plain_values():
    assert_same(cut((X, list(X[:, 0])), 2).chunks[1][1], list(X[2:, 0]))


def test_a_record_that_lacks_a_marker_is_still_refused():
    for batch in ([X[:2], torch.ones(5, 5)], {"x": X[:2], "rotary": (torch.ones(5, 3), torch.ones(5, 3))}):
        with pytest.raises(ValueError, match=r"Whole.*PerRow"):
            cut(batch, 2)


@pytest.mark.parametrize("shape", [(1,), (1, 3), (4, 3)])
def test_a_list_in_doubt_is_cut_item_by_item_and_markers_settle_it(shape):
    items = [torch.randn(shape) for _ in range(4)]
    with pytest.warns(UserWarning, match=r"batch\['tags'\] may have.*chunk.*PerRow.*Along") as caught:
        chunk = cut({"x": X, "tags": items}, 2).chunks[1]
    assert len(caught) == 1 and len(chunk["tags"]) == 4
    assert_same(cut({"x": X, "tags": Along(items, 0)}, 2).chunks[1], chunk)
    assert_same(cut({"x": X, "tags": PerRow(items)}, 2).chunks[1]["tags"], items[2:])


def test_images_alone_are_in_doubt():
    pictures = images(4)
    with pytest.warns(UserWarning, match=r"args\[0\] may have"):
        assert cut(((pictures,), {}), 4, call=True).rows == [1, 1, 1]
    assert cut(((PerRow(pictures),), {}), 4, call=True).rows == [1] * 4
    assert_same(uncut([PerRow(pictures)]), [pictures])


def test_unfit_lists_in_the_marker():
    with pytest.raises(TypeError, match="PerRow takes a list"):
        PerRow(X)
    with pytest.raises(ValueError, match="is empty"):
        cut(PerRow([]), 2)
    with pytest.raises(ValueError, match=r"has 3 items, but the batch has 4 rows"):
        cut([PerRow([1, 2, 3, 4]), PerRow([1, 2, 3])], 2)


def test_outputs_with_an_item_for_each_row():
    found = targets(2, 5, 0, 2)
    assert_same(join([found[:2], found[2:]], [2, 2]), found)
    assert_same(join([found[:3], found[3:]], [3, 1]), found)
    scores = [torch.randn(5) for _ in range(4)]
    with pytest.warns(UserWarning, match="lists are concatenated"):
        assert_same(join([scores[:2], scores[2:]], [2, 2]), scores)
    with pytest.warns(UserWarning, match="joined one by one"):
        assert len(join([[score] for score in scores], [1] * 4)) == 1


def test_hidden_states_are_joined_layer_by_layer():
    pieces = cut(X, 2)
    assert_same(join([[x + 1, x + 2] for x in pieces.chunks], pieces.rows, batch=pieces), [X + 1, X + 2])
    with pytest.raises(ValueError, match="do not line up"):
        join([[torch.randn(2, length) for _ in range(2)] for length in (5, 6)], [2, 2])


def test_a_callable_graph_is_data():
    graph = Graph(9)
    for held in (graph, SimpleNamespace(graph=graph)):
        with pytest.raises(TypeError, match="cannot be cut"):
            cut({"graph": held, "y": X}, 2)


def test_criteria_and_logits_processors_are_shared():
    class Criterion:
        def __init__(self, classes):
            self.weight = torch.ones(classes)

        def __call__(self, scores):
            return scores @ self.weight

    processor = pytest.importorskip("transformers").SuppressTokensLogitsProcessor([1, 2, 3])
    for shared in (Criterion(6), processor, nn.CrossEntropyLoss(torch.ones(4)), X.mul, Graph):
        assert cut((X, shared), 2).chunks[1][1] is shared
    with pytest.warns(UserWarning, match=r"batch\[1\] is callable.*Whole"):
        cut((X, Criterion(4)), 2)
    cut((X, Whole(Criterion(4))), 2)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("lengths", [(16, 4, 32), (5, 5, 5)])
def test_positions_do_not_count_the_rows_of_pieces(order, lengths):
    def piece(t):
        parts = [
            ("img_ids", torch.zeros(t, 3)),
            ("latents", torch.ones(1, t, 8)),
            ("target", torch.ones(1, t, 8)),
        ]
        return dict(parts[::order])

    result = cut(Chunks(map(piece, lengths)), 1)
    assert result.rows == [1, 1, 1] and not result.readings


def test_pieces_that_disagree_about_their_rows():
    def graphs(mark):
        return Chunks({"x": mark(torch.ones(n, 2)), "y": torch.ones(g)} for n, g in [(9, 2), (4, 3)])

    result = cut(graphs(lambda x: x), 1)
    assert result.rows == [9, 4] and result.readings == {"batch['x']": [9, 4], "batch['y']": [2, 3]}
    for settled in (
        cut(graphs(Whole), 1),
        cut(graphs(lambda x: x), 1, main_input="y"),
        cut((graphs(lambda x: x), torch.ones(5)), 1),
    ):
        assert settled.rows == [2, 3] and not settled.readings


def test_a_recurrent_state_does_not_take_over_the_rows_of_pieces():
    pieces = [{"x": torch.ones(n, 5), "h": torch.ones(1, n, 7), "c": torch.ones(1, n, 7)} for n in (3, 2)]
    assert cut(Chunks(pieces), 1).rows == [3, 2]


def test_pieces_that_hold_lists_count_their_items():
    result = cut(Chunks([{"x": images(2), "t": targets(4, 0)}, {"x": images(1), "t": targets(3)}]), 1)
    assert (result.rows, result.lists, result.readings) == ([2, 1], {("x",), ("t",)}, {})
