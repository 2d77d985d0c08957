"""Count what a traced loss is a mean over, from the batch alone, so that every rank can do it."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, fx

from pipehelper.integrations.distributed.capture import Capture
from pipehelper.integrations.distributed.graphs import arguments, extract, memory_of, written_by
from pipehelper.loss.tracing import denominator

_aten = torch.ops.aten
_LOSSES = (_aten.cross_entropy_loss.default, _aten.nll_loss_nd.default, _aten.nll_loss.default)
_MEAN = 1


@dataclass(frozen=True)
class Targets:
    """The part of the graph that prepares a cross-entropy's targets: shifting, masking and so on."""

    inputs: list[fx.Node]
    prepare: fx.GraphModule
    ignore_index: int
    is_mean: bool

    def count(self, values: list[Tensor]) -> Tensor | None:
        target, *class_weights = self.prepare(*(value.clone() for value in values))  # it may write in place
        return denominator(
            target, {"ignore_index": self.ignore_index, "weight": next(iter(class_weights), None)}
        )


def classification_losses(capture: Capture) -> list[fx.Node]:
    """The graph's losses over class indices, including those inside autocast blocks."""
    graphs = [module.graph for module in capture.module.modules() if isinstance(module, fx.GraphModule)]
    losses = [node for graph in graphs for node in graph.nodes if node.target in _LOSSES]
    return [node for node in losses if not arguments(node)["target"].meta["val"].is_floating_point()]


def find_targets(capture: Capture, loss: fx.Node) -> Targets | None:
    """None if the targets depend on parameters or on chance."""
    if loss.graph is not capture.module.graph:
        return None
    given = arguments(loss)
    results = [node for node in (given["target"], given["weight"]) if node is not None]
    nodes = list(loss.graph.nodes)
    needed, memory = set(results), set(map(memory_of, results))
    for node in reversed(nodes[: nodes.index(loss)]):
        if node in needed or written_by(node) & memory:
            needed.update([node, *node.all_input_nodes])
            memory.update(map(memory_of, node.all_input_nodes))
    buffers = {memory_of(node) for node in needed if node in capture.weights}
    for node in needed:
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if is_random or isinstance(capture.weights.get(node), torch.nn.Parameter):
            return None
    if any(written_by(node) & buffers for node in nodes):
        return None
    inputs = [node for node in nodes if node in needed and node.op == "placeholder"]
    body = [node for node in nodes if node in needed and node.op != "placeholder"]
    prepare = extract(capture.module, inputs, body, results)
    return Targets(inputs, prepare, given["ignore_index"], given["reduction"] == _MEAN)
