"""`pipe(x)` under autograd: one node for the whole call, whose backward runs the chunks' on the workers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pipehelper import _torch
from pipehelper.batch import map_tensors
from pipehelper.runtime.chunk import Chunk, Seeds
from pipehelper.runtime.executor.wakeups import FREE_THREADED
from pipehelper.runtime.step import Step


def connect(step: Step) -> list[Any]:
    """The outputs of a step whose forwards have run, joined to the caller's graph. It takes over the step."""
    outputs, results = [], []
    for chunk in step.chunks:
        # If the caller's thread owned the roots, it would keep the graph while it waits for autograd's.
        take = chunk.hand_over_output
        output, differentiable = step.engine.pool.call(take) if FREE_THREADED else take()
        outputs.append(output)
        results += differentiable
    if not results:
        step.close()
        return outputs
    given = [tensor for chunk in step.chunks for tensor, _ in chunk.inputs]
    parameters = [p for p in step.engine.model.parameters() if p.requires_grad]
    anchor = torch.empty(0, device="cpu", requires_grad=True)  # in case nothing else needs a gradient
    owner = _Owner(step, parameters)
    connected = _Call.apply(owner, results, anchor, *given, *parameters)
    connected[0].grad_fn.register_prehook(owner.take_gradients)
    if FREE_THREADED:
        # Whoever first looks at a parameter's node owns it, and a thread of autograd's would keep the weight.
        _ = connected[0].grad_fn.next_functions
    stand_ins = {id(result): tensor for result, tensor in zip(results, connected, strict=True)}
    return [map_tensors(lambda t: stand_ins.get(id(t), t), output, caches=True) for output in outputs]


class _Owner:
    """Closes the step when the caller's graph goes, with or without a backward pass."""

    def __init__(self, step: Step, parameters: Sequence[Tensor]) -> None:
        self.step, self.parameters = step, parameters
        self._seeds: dict[Chunk, list[Tensor | None]] = {}

    def take_gradients(self, gradients: Sequence[Tensor | None]) -> tuple[None, ...]:
        """As arguments of `backward`, they would live on in the traceback of an out-of-memory error."""
        remaining = iter(gradients)
        self._seeds = {chunk: [next(remaining) for _ in chunk.roots] for chunk in self.step.chunks}
        return (None,) * len(gradients)

    def backward(self) -> list[Tensor | None]:
        try:
            return _backward(self.step, self.parameters, self._seeds.__getitem__)
        finally:
            self._seeds.clear()

    def __del__(self) -> None:
        has_garbage = FREE_THREADED and bool(self.step.chunks)
        self.step.close()
        if has_garbage:
            self.step.engine.pool.free_dropped()


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, owner: _Owner, results: list[Tensor], *_: Tensor) -> tuple[Tensor, ...]:
        ctx.owner = owner
        ctx.set_materialize_grads(False)
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *_: None) -> tuple[Tensor | None, ...]:
        step = ctx.owner.step
        if torch.is_grad_enabled():
            raise RuntimeError(
                "pipe(...) cannot be differentiated twice (create_graph=True). Take such gradients inside "
                "the compute_loss of forward_backward, or call model(...) directly. A parallelized model is "
                "called directly once Pipeline.of(model) is closed."
            )
        if not step.chunks:
            raise RuntimeError(
                "Trying to backward through pipe(...) a second time. Pass retain_graph=True the first time."
            )
        return None, None, None, *step.engine.exclusively(ctx.owner.backward, even_if_closed=True)


def _backward(step: Step, parameters: Sequence[Tensor], seeds: Seeds) -> list[Tensor | None]:
    retain_graph = _torch.backward_retains_graph()
    # Autograd calls the hooks once this node returns, and they see the whole gradient, as without chunks.
    hooked = [parameter for parameter in parameters if _torch.has_hooks(parameter)]
    with step.closed_on_failure(), step.experts_rewound(), _torch.hooks_suspended(hooked):
        if _torch.backward_fills_every_grad():
            found = _accumulate(step, parameters, hooked, seeds, retain_graph)
        elif step.engine.plan.streamed:  # their gradients arrive only in `.grad`, so all are taken from there
            found = _accumulate(step, parameters, parameters, seeds, retain_graph)
        else:
            found = _compute(step, parameters, seeds, retain_graph)
    if not retain_graph:
        step.close()
    return found


def _accumulate(
    step: Step, parameters: Sequence[Tensor], hooked: Sequence[Tensor], seeds: Seeds, retain_graph: bool
) -> list[Tensor | None]:
    """For `backward()`: the chunks add to `.grad` themselves, so no second copy of the gradients exists."""
    step.thread_state.wait_for_caller()
    earlier = {parameter: parameter.grad for parameter in hooked}
    try:
        for parameter in hooked:
            parameter.grad = None
        step.run(step.chunks, seeds, forward=False, retain_graph=retain_graph)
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


def _compute(
    step: Step, parameters: Sequence[Tensor], seeds: Seeds, retain_graph: bool
) -> list[Tensor | None]:
    """For `autograd.grad` and `backward(inputs=...)`, which must leave `.grad` alone: a chunk at a time."""
    for_inputs: dict[Chunk, Sequence[Tensor | None]] = {}
    totals: list[Tensor | None] = [None] * len(parameters)
    for chunk in reversed(step.chunks) if step.is_sliced else step.chunks:
        wanted = [*(local for _, local in chunk.inputs), *parameters]
        found = chunk.gradients_of(wanted, seeds, retain_graph)
        for_inputs[chunk] = found[: len(chunk.inputs)]
        for index, gradient in enumerate(found[len(chunk.inputs) :]):
            if gradient is not None:
                totals[index] = gradient if (total := totals[index]) is None else total + gradient
    return [*(gradient for chunk in step.chunks for gradient in for_inputs[chunk]), *totals]
