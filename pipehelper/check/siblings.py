"""The outputs of a call in chunks are joined side by side, so no gradient flows from one through another."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import partial

from torch import Tensor

from pipehelper import _torch
from pipehelper.batch import tensors
from pipehelper.runtime.probe.warn_once import WarnOnce


def watch_siblings(output: object, warnings: WarnOnce) -> None:
    """Warn in the backward pass of one output if somebody waits for the gradient of another."""
    nodes = [(weakref.ref(each), each.grad_fn) for each in tensors(output) if each.grad_fn is not None]
    for reference, node in nodes if len(nodes) > 1 else ():
        node.register_prehook(
            partial(_look, [other for other, _ in nodes if other is not reference], warnings)
        )


def awaits_gradient(tensor: Tensor) -> bool:
    return tensor.retains_grad or _torch.has_tensor_hooks(tensor)


def _look(siblings: Sequence[weakref.ref[Tensor]], warnings: WarnOnce, _: object) -> None:
    alive = (each for reference in siblings if (each := reference()) is not None)
    if any(map(awaits_gradient, alive)):
        warnings.once(
            "siblings",
            "An output of the model has a hook or retains its gradient. But in chunks, no gradient passes "
            "through it from another output, as from a loss through its logits. Compute that other output "
            "from this one yourself, or pass chunks=1 and slices=1.",
        )
