"""Types that `register_type` has taught the walk, shown on a batch of graphs."""

import copy
from itertools import accumulate

import pytest
import torch
from torch import nn
from torch.nn import functional

from pipehelper import Chunks, Pipeline, PipelineHelper, Whole
from pipehelper.batch import cut, register_type, snapshot
from pipehelper.batch.rows import balanced_rows
from pipehelper.calls.kinds import kind_of_call
from tests.check.tools import assert_calls_match, assert_steps_match
from tests.support import assert_trains_like_unsplit
from tests.training.tools import assert_close


class Graphs:
    def __init__(self, nodes, edges, pointers):
        self.nodes, self.edges, self.pointers = nodes, edges, pointers

    def __call__(self):
        """Those of torch_geometric are callable too."""

    def cut(self, start, stop):
        first, last = self.pointers[start], self.pointers[stop]
        edges = self.edges[:, (first <= self.edges[0]) & (self.edges[0] < last)]
        return Graphs(self.nodes[first:last], edges - first, self.pointers[start : stop + 1] - first)


def join_graphs(parts):
    offsets = list(accumulate((len(part.nodes) for part in parts), initial=0))
    edges = [part.edges + offset for part, offset in zip(parts, offsets, strict=False)]
    pointers = [part.pointers[1:] + offset for part, offset in zip(parts, offsets, strict=False)]
    nodes = torch.cat([part.nodes for part in parts])
    return Graphs(nodes, torch.cat(edges, 1), torch.cat([parts[0].pointers[:1], *pointers]))


register_type(Graphs, rows=lambda graphs: graphs.pointers.diff(), cut=Graphs.cut, join=join_graphs)


def rings(*sizes):
    pointers = list(accumulate(sizes, initial=0))
    pairs = [
        (first + i, first + (i + 1) % n) for first, n in zip(pointers, sizes, strict=False) for i in range(n)
    ]
    return Graphs(torch.randn(sum(sizes), 8), torch.tensor(pairs).T, torch.tensor(pointers))


class Convolution(nn.Linear):
    def forward(self, graphs):
        assert graphs.nodes.device == graphs.edges.device == self.weight.device
        source, target = graphs.edges
        graphs.nodes = super().forward(graphs.nodes.index_add(0, target, graphs.nodes[source])).tanh()


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Convolution(8, 8) for _ in range(4))

    def forward(self, graphs):
        graphs = copy.copy(graphs)
        for layer in self.layers:
            layer(graphs)
        return {"graphs": graphs, "scores": graphs.nodes[:, :2]}


def loss_of_graphs(model, batch):
    output = model(batch[0])["graphs"]
    return functional.mse_loss(output.nodes[output.pointers[:-1]], batch[1])


def loss_of_nodes(model, graphs):
    return model(graphs)["scores"].square().mean()


SIZES = 9, 2, 3, 4, 2, 6, 3, 5


def test_graphs_train_like_the_unsplit_model(devices):
    assert_trains_like_unsplit(Network(), devices, [rings(*SIZES), torch.randn(8, 8)], loss_of_graphs)


def test_the_check_finds_a_mean_over_nodes(devices):
    batches = [rings(*[3] * 8), rings(*SIZES)]
    pipe = assert_steps_match(Network(), devices, batches, loss_of_nodes)
    assert pipe.forward_backward(batches[1], loss_of_nodes).weight == sum(SIZES)


def test_outputs_are_joined_with_and_without_the_check(devices):
    for check in (True, False):
        assert_calls_match(Network(), devices, [{"graphs": rings(*SIZES)}], check=check)


def test_the_check_shares_an_object_whose_rows_are_not_the_batchs():
    def loss(model, batch):
        return (batch["x"] @ model(batch["graphs"])["scores"].mean(0) - batch["y"]).square().mean()

    batch = {"x": torch.randn(8, 2), "y": torch.randn(8), "graphs": rings(2, 3, 4)}
    assert_steps_match(Network(), ["cpu"] * 2, [batch], loss)


def test_the_helper_splits_moves_and_joins_them(accelerators):
    graphs = rings(*SIZES)
    chunks = PipelineHelper.split({"graphs": graphs, "y": torch.arange(8)}, 3)
    assert [len(chunk["graphs"].nodes) for chunk in chunks] == [14, 12, 8]
    assert_close(vars(PipelineHelper.join(chunks)["graphs"]), vars(graphs))
    assert PipelineHelper.chunk_to(chunks[0], accelerators[1])["graphs"].edges.device == accelerators[1]


def test_a_snapshot_has_tensors_of_its_own():
    graphs = rings(2, 3)
    duplicate = snapshot(graphs, torch.clone)
    assert duplicate.nodes is not graphs.nodes
    assert_close(vars(duplicate), vars(graphs))


def test_other_sizes_are_the_same_kind_of_call_but_other_fields_are_not():
    one, other, richer = rings(2, 3), rings(4, 1, 2), rings(2, 3)
    other.names, one.names, richer.weights = ["a", "b", "c"], ["d", "e"], torch.ones(5)
    kinds = [kind_of_call(loss_of_nodes, cut(Chunks([each]), 2)) for each in (one, other, richer)]
    assert kinds[0] == kinds[1] != kinds[2]


@pytest.mark.parametrize(
    ("sizes", "most", "rows"),
    [
        ([9, 1, 1, 1, 1], 3, [1, 2, 2]),
        ([1, 1, 1, 9], 3, [2, 1, 1]),
        ([2] * 5, 2, [3, 2]),
        ([0, 3], 4, [1, 1]),
    ],
)
def test_chunks_get_about_equal_sizes(sizes, most, rows):
    assert balanced_rows(sizes, most) == rows


def test_lists_and_markers_read_them_as_they_read_tensors():
    singles, pair = [rings(n) for n in (2, 3, 4, 5)], rings(2, 3)
    assert cut({"graphs": singles, "y": torch.arange(4)}, 2).chunks[1]["graphs"] == singles[2:]
    assert [len(each.nodes) for each in cut([pair, pair], 2).chunks[1]] == [3, 3]
    assert cut((torch.arange(4), Whole(pair), singles[0]), 2).chunks[1][1:] == (pair, singles[0])
    assert cut((Chunks([singles[0], pair]), torch.arange(3)), 2).rows == [1, 2]
    with pytest.raises(ValueError, match=r"batch\[1\] has 2 rows, but the batch has 4 rows"):
        cut((torch.arange(4), pair), 2)


def test_a_type_without_rules_moves_but_is_neither_cut_nor_joined():
    class Box:
        def __init__(self, x):
            self.x = x

    register_type(Box)
    assert PipelineHelper.chunk_to(Box(torch.ones(4)), "meta").x.is_meta
    with pytest.raises(TypeError, match=r"is a Box.*register_type"):
        cut((torch.ones(4), Box(torch.ones(4))), 2)
    with pytest.raises(TypeError, match="each chunk has a Box of its own"):
        PipelineHelper.join([Box(torch.ones(4)), Box(torch.ones(4))])


def test_a_mapping_is_recognized_by_its_keys():
    class Bags(list):
        pass

    def cut_bags(bags, start, stop):
        words, ends = bags[0], [0, *bags[1]]
        return {"bagged_words": words[ends[start] : ends[stop]]} if ends[start] < ends[stop] else {}

    def recognize(mapping, model):
        return Bags([mapping["bagged_words"], mapping["ends"]]) if "bagged_words" in mapping else None

    register_type(Bags, rows=lambda bags: len(bags[1]), cut=cut_bags, recognize=recognize)
    batch, seen = {"inner": {"bagged_words": torch.arange(5), "ends": [2, 2, 5]}, "x": torch.randn(3, 8)}, {}

    def loss(model, chunk):
        seen[len(seen)] = chunk["inner"]
        return model(chunk["x"]).mean()

    Pipeline(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), ["cpu"] * 2, chunks=3).forward_backward(
        batch, loss
    )
    assert [each["bagged_words"].tolist() for each in seen.values() if len(each) == 2] == [[0, 1], [2, 3, 4]]
    assert {"ends": [2]} in seen.values()


@pytest.mark.parametrize(
    ("cls", "options", "error", "text"),
    [
        (dict, {}, TypeError, "recognize="),
        (rings(2), {}, TypeError, "takes a class"),
        (Graphs, {"rows": 3, "cut": len}, TypeError, "rows must be a function"),
        (Graphs, {"rows": len}, ValueError, "both rows= and cut="),
        (Graphs, {"caveat": "Some models only."}, ValueError, "Pass recognize="),
    ],
)
def test_bad_registrations_are_refused(cls, options, error, text):
    with pytest.raises(error, match=text):
        register_type(cls, **options)


def test_rows_that_are_no_count_are_refused():
    class Odd:
        pass

    register_type(Odd, rows=lambda _: 2.5, cut=Graphs.cut)
    with pytest.raises(ValueError, match=r"rows= of Odd returned 2\.5"):
        cut(Odd(), 2)
