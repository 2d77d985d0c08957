"""`pipe(x)` under autograd: one node for the whole call, whose backward runs the chunks' on the workers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from pipehelper import _torch
from pipehelper.batch import map_tensors, tensors
from pipehelper.runtime.step import Step


def connect(step: Step) -> list[Any]:
    """The outputs of a step whose forwards have run, joined to the caller's graph. It takes over the step."""
    outputs = [chunk.output for chunk in step.chunks]
    results: list[Tensor] = []
    for chunk in step.chunks:
        roots = {id(x): x for x in tensors(chunk.output, caches=True) if x.requires_grad}.values()
        chunk.roots, chunk.output = [get_gradient_edge(root) for root in roots], None
        results += roots
    if not results:
        step.close()
        return outputs
    given = [tensor for chunk in step.chunks for tensor, _ in chunk.inputs]
    parameters = [p for p in step.engine.model.parameters() if p.requires_grad]
    anchor = torch.empty(0, device="cpu", requires_grad=True)  # in case nothing else needs a gradient
    connected = _Call.apply(_Owner(step, parameters), results, anchor, *given, *parameters)
    stand_ins = {id(result): tensor for result, tensor in zip(results, connected, strict=True)}
    return [map_tensors(lambda t: stand_ins.get(id(t), t), output, caches=True) for output in outputs]


class _Owner:
    """Closes the step when the caller's graph goes, with or without a backward pass."""

    def __init__(self, step: Step, parameters: Sequence[Tensor]) -> None:
        self.step, self.parameters = step, parameters

    def __del__(self) -> None:
        self.step.close()


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, owner: _Owner, results: list[Tensor], *_: Tensor) -> tuple[Tensor, ...]:
        ctx.owner = owner
        ctx.set_materialize_grads(False)
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        owner = ctx.owner
        step = owner.step
        if torch.is_grad_enabled():
            raise RuntimeError(
                "pipe(...) cannot be differentiated twice (create_graph=True). Take such gradients inside "
                "the compute_loss of forward_backward, or call model(...) directly."
            )
        if not step.chunks:
            raise RuntimeError(
                "Trying to backward through pipe(...) a second time. Pass retain_graph=True the first time."
            )
        remaining = iter(gradients)
        for chunk in step.chunks:
            chunk.seeds = partial(list, [next(remaining) for _ in chunk.roots])
        step.retains_graph = _torch.backward_retains_graph()
        # Autograd calls the hooks once this node returns, and they see the whole gradient, as without chunks.
        hooked = [parameter for parameter in owner.parameters if _torch.has_hooks(parameter)]
        with (
            step.engine.claimed(even_if_closed=True),
            step.closed_on_failure(),
            _torch.hooks_suspended(hooked),
        ):
            if _torch.backward_fills_every_grad():
                result = _accumulate(step, owner.parameters, hooked)
            else:
                result = _compute(step, owner.parameters)
        if not step.retains_graph:
            step.close()
        return None, None, None, *result


def _accumulate(step: Step, parameters: Sequence[Tensor], hooked: Sequence[Tensor]) -> list[Tensor | None]:
    """For `backward()`: the chunks add to `.grad` themselves, so no second copy of the gradients exists."""
    step.ambient.catch_up()
    earlier = {parameter: parameter.grad for parameter in hooked}
    try:
        for parameter in hooked:
            parameter.grad = None
        step.run(step.chunks, forward=False, backward=True)
        for_hooks = {parameter: parameter.grad for parameter in hooked}
    finally:
        for parameter, gradient in earlier.items():
            parameter.grad = gradient
    gradients = []
    for chunk in step.chunks:
        for _, local in chunk.inputs:
            gradients.append(local.grad)
            local.grad = None
    return [*gradients, *map(for_hooks.get, parameters)]


def _compute(step: Step, parameters: Sequence[Tensor]) -> list[Tensor | None]:
    """For `autograd.grad` and `backward(inputs=...)`, which must leave `.grad` alone: a chunk at a time."""
    for_inputs: list[Tensor | None] = []
    totals: list[Tensor | None] = [None] * len(parameters)
    for chunk in step.chunks:
        wanted = [*(local for _, local in chunk.inputs), *parameters]
        found = chunk.gradients_of(wanted)
        for_inputs += found[: len(chunk.inputs)]
        for index, gradient in enumerate(found[len(chunk.inputs) :]):
            if gradient is not None:
                totals[index] = gradient if (total := totals[index]) is None else total + gradient
    return [*for_inputs, *totals]
