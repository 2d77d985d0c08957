"""Cut a traced graph where a plan's stages begin.

Weights and the batch never travel: each stage takes those that it uses. Any other value is handed from
stage to stage until its last use, so skip connections need only neighbours.
"""

from __future__ import annotations

import operator
from collections import Counter, defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from pipehelper.integrations.distributed.capture import Capture, cannot_split, modules_of, part_of
from pipehelper.integrations.distributed.graphs import memory_of, written_by
from pipehelper.placement import Plan

_STOP_GRADIENTS = (torch.ops.aten.detach.default, torch.ops.aten.detach_.default)


@dataclass(frozen=True)
class Piece:
    """One stage's part of the graph.

    Attributes:
        received: The values that it gets from the stage before.
        local: The placeholders that it reads.
        body: Its operations.
        sent: The values that it hands on; for the last stage, the loss.
    """

    received: list[fx.Node]
    local: list[fx.Node]
    body: list[fx.Node]
    sent: list[fx.Node]


def cut_graph(capture: Capture, plan: Plan) -> list[Piece]:
    """The piece of each stage.

    Raises:
        ValueError: A stage would be empty, or something that cannot be sent crosses a cut.
    """
    graph = capture.module.graph
    stages = _assign(graph, plan)
    last = len(plan.stages) - 1
    last_uses = {node: max((stages.get(user, last) for user in node.users), default=0) for node in stages}
    pieces: list[Piece] = []
    for index, stage in enumerate(plan.stages):
        body = [node for node in stages if stages[node] == index]
        sent = [node for node in stages if stages[node] <= index < last_uses[node]]
        if not body or not (sent or index == last):
            raise cannot_split(
                (*stage.layers, *stage.others)[0],
                f"stage {index} should begin there, but has no operations of its own. The layer is skipped, "
                "runs out of order, or runs inside a no_grad, autocast or checkpoint block that began "
                "earlier. Choose another balance, or move that block.",
            )
        for node in sent:
            _check_sendable(node, index)
        local = dict.fromkeys(n for node in body for n in node.all_input_nodes if n.op == "placeholder")
        result = graph.output_node().all_input_nodes
        pieces.append(Piece(pieces[-1].sent if pieces else [], list(local), body, sent or result))
    _check_writes(capture, pieces)
    if plan.recomputed:
        _check_repeatable(pieces)
    return pieces


def needing_gradients(capture: Capture) -> set[fx.Node]:
    """The values that a trainable weight may influence. A trace does not keep `requires_grad`."""
    found = {node for node, weight in capture.weights.items() if weight.requires_grad}
    tainted: set[object] = set()  # memory into which such a value was written in place
    for node in capture.module.graph.nodes:
        value = node.meta.get("val")
        is_discrete = isinstance(value, Tensor) and not (value.is_floating_point() or value.is_complex())
        if is_discrete or node.target in _STOP_GRADIENTS:
            continue
        if any(source in found or memory_of(source) in tainted for source in node.all_input_nodes):
            found.add(node)
            tainted |= written_by(node)
    return found | {node for node in capture.module.graph.nodes if memory_of(node) in tainted}


def _assign(graph: fx.Graph, plan: Plan) -> dict[fx.Node, int]:
    """Each operation's stage: the furthest that the call has reached by then."""
    entries = {name: i for i, stage in enumerate(plan.stages) for name in stage.layers or stage.others}
    stages: dict[fx.Node, int] = {}
    reached = 0
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        if reached + 1 in map(entries.get, modules_of(node)):
            reached += 1
        is_unpacking = node.target is operator.getitem and node.args[0] in stages
        stages |= {source: reached for source in node.all_input_nodes if source.op == "get_attr"}
        stages[node] = stages[node.args[0]] if is_unpacking else reached
    return stages


def _check_sendable(node: fx.Node, stage: int) -> None:
    value = node.meta.get("val")
    if not (
        isinstance(value, Tensor)
        and value.layout is torch.strided
        and all(isinstance(size, int) for size in value.shape)
    ):
        raise cannot_split(
            part_of(node),
            f"its value {node.name} is needed after stage {stage}, and is no dense tensor of a fixed shape. "
            "Choose a balance that keeps it within one stage.",
        )


def _check_writes(capture: Capture, pieces: list[Piece]) -> None:
    """A write reaches only the writer's copy. Refuse it if another copy of that memory is read."""
    weights = {memory_of(node): weight for node, weight in capture.weights.items()}
    readers: dict[object, set[int]] = defaultdict(set)
    for index, piece in enumerate(pieces):
        for memory in map(memory_of, piece.local):
            readers[weights.get(memory, memory)].add(index)
    for index, piece in enumerate(pieces):
        copies = Counter(map(memory_of, piece.received))
        for node in piece.body:
            for memory in written_by(node):
                others = readers[weights.get(memory, memory)] - {index}
                # What was read of the batch before the write no longer matters, but a buffer's next use does.
                is_shared = any(other > index or memory in weights for other in others)
                if is_shared or copies[memory] + (index in readers[weights.get(memory, memory)]) > 1:
                    raise cannot_split(
                        part_of(node),
                        f"{node.target} writes in place to a tensor that another stage holds too, or has "
                        "made a view of. Use the operation's result instead, or choose another balance.",
                    )


def _check_repeatable(pieces: list[Piece]) -> None:
    for piece in pieces:
        lasting = set(map(memory_of, piece.local))
        if (node := next((node for node in piece.body if written_by(node) & lasting), None)) is not None:
            raise ValueError(
                f"{part_of(node)} updates a buffer or the batch in place, and would do so twice under "
                "recompute=True. Leave that out."
            )
