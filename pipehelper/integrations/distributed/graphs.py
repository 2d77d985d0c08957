"""What the nodes of a traced graph read and write, and how to copy some of them into a graph of their own."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from pipehelper import _torch


def arguments(node: fx.Node) -> dict[str, Any]:
    """An operator's arguments by name, with the defaults. Other nodes have none."""
    schema = _torch.operator_arguments(node.target)
    given = dict(zip((argument.name for argument in schema), node.args, strict=False))
    return {argument.name: argument.default_value for argument in schema} | given | dict(node.kwargs)


def memory_of(node: fx.Node) -> object:
    """Equal for nodes that are views of one tensor."""
    value = node.meta.get("val")
    return _torch.storage_id(value) if isinstance(value, Tensor) and value.layout is torch.strided else node


def written_by(node: fx.Node) -> set[object]:
    """The memory that the node changes in place."""
    given = arguments(node)
    names = [a.name for a in _torch.operator_arguments(node.target) if a.alias_info and a.alias_info.is_write]
    if given.get("training") or given.get("use_input_stats"):  # batch and instance norm do not declare it
        names += ["running_mean", "running_var"]
    targets: list[fx.Node] = []
    fx.map_arg([given.get(name) for name in names], targets.append)
    return set(map(memory_of, targets))


def extract(
    root: fx.GraphModule, inputs: Sequence[fx.Node], body: Iterable[fx.Node], outputs: Sequence[fx.Node]
) -> fx.GraphModule:
    """A function from the values of `inputs` to a tuple of those of `outputs`."""
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node in body:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    return fx.GraphModule(root, graph)
