"""A chunk's loss as one graph, traced by `torch.export` on a copy of the model that holds no weights."""

from __future__ import annotations

import math
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from pipehelper import _torch
from pipehelper._warn import warn
from pipehelper.batch import leaves, map_tensors
from pipehelper.calls.training import ComputeLoss, read_loss
from pipehelper.placement import measuring
from pipehelper.placement.cost.measure import fake_copy
from pipehelper.placement.discover.parts import tensors_of

_ROOT = "model"


@dataclass(frozen=True)
class Capture:
    """A graph of operators whose one result is the loss.

    Attributes:
        module: Holds the graph, and the subgraphs that it calls.
        weights: The model's own parameter or buffer for each placeholder that is one.
        constants: Likewise for the other tensors that the code refers to.
        inputs: The placeholders of the chunk's tensors, in the order of `tensors_in`.
    """

    module: fx.GraphModule
    weights: dict[fx.Node, Tensor]
    constants: dict[fx.Node, Tensor]
    inputs: list[fx.Node]


def tensors_in(chunk: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, chunk)
    return found


def modules_of(node: fx.Node) -> list[str]:
    """The model's modules that were running when the node was traced, outermost first."""
    paths = (path for path, _ in node.meta.get("nn_module_stack", {}).values())
    return [path.removeprefix(f"{_ROOT}.") for path in paths if path.startswith(f"{_ROOT}.")]


def part_of(node: fx.Node) -> str:
    return next(reversed(modules_of(node)), "the code around the layers")


def cannot_split(part: str, reason: str) -> ValueError:
    return ValueError(
        f"The model cannot be split over ranks because of {part}: {reason} pipehelper.Pipeline traces "
        "nothing, and so has no such limit."
    )


def capture(model: nn.Module, chunk: Any, compute_loss: ComputeLoss, device: torch.device) -> Capture:
    """Trace for this chunk's shapes, the model's present mode and the present autocast.

    Raises:
        ValueError: Some part of the model cannot be traced, or its gradient would not survive it.
    """
    fake_model, copies = fake_copy(model, device)
    loss = _Loss(fake_model, chunk, compute_loss)
    inputs = tuple(torch.empty(t.shape, dtype=t.dtype, device=device) for t in tensors_in(chunk))
    try:
        with measuring(), _torch.quiet_fake_tensors():
            program = torch.export.export(loss, inputs, strict=False)
    except _Untraceable as error:
        raise cannot_split(error.part or _locate_error(fake_model, error), str(error)) from None
    except Exception as error:
        if not _torch.is_tracing_error(error):
            error.add_note(
                f"pipehelper: raised while tracing {_locate_error(fake_model, error)} with torch.export"
            )
            raise
        headline = str(error).strip().partition("\n")[0]
        raise cannot_split(
            _locate_error(fake_model, error),
            "torch.export cannot trace it, as when it branches on the values of a tensor "
            f"({type(error).__name__}: {headline}).",
        ) from error

    named = dict(tensors_of(model, _ROOT))
    attributes = {  # the model's own, not their copies, so that later writes to them count
        id(copies[id(value)]): value
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and id(value) in copies
    }
    weights, constants, given = {}, {}, []
    placeholders = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
        if spec.target is None:
            given.append(node)
        elif spec.target in named:
            weights[node] = named[spec.target]
        elif isinstance(constant := program.constants[spec.target], Tensor) and not constant.requires_grad:
            constants[node] = attributes.get(id(constant), constant)
        else:
            raise cannot_split(
                part_of(next(iter(node.users), node)),
                "it uses a tensor that requires grad, but is no parameter of the model. Register it as one.",
            )
    return Capture(program.graph_module, weights, constants, given)


class _Loss(nn.Module):
    def __init__(self, model: nn.Module, chunk: Any, compute_loss: ComputeLoss) -> None:
        super().__init__()
        self.add_module(_ROOT, model)

        def compute(model: nn.Module, tensors: Iterator[Tensor]) -> Any:
            return compute_loss(model, map_tensors(lambda _: next(tensors), chunk))

        self._compute = compute  # a closure, or export would take the chunk's tensors for constants

    def forward(self, *tensors: Tensor) -> Tensor:
        model = self.get_submodule(_ROOT)
        before = _state(model)
        with _BackwardCheck():
            loss, _ = read_loss(self._compute(model, iter(tensors)))
        for name, value in _state(model).items():
            if isinstance(value, Tensor) and value is not before.get(name):
                raise _Untraceable(
                    "it is assigned to, which a trace would drop. Update it in place, as with copy_.", name
                )
            if not isinstance(value, Tensor) and value != before.get(name, value):
                warn(f"The model changes {name} when it is called, but its trace will keep {before[name]}.")
        return loss.reshape(())


def _state(model: nn.Module) -> dict[str, Any]:
    """What may carry over from one call to the next: buffers that are no caches, and counters."""
    state: dict[str, Any] = {}
    for path, module in model.named_modules():
        own = {n: b for n, b in _torch.own_buffers(module).items() if _torch.is_persistent(module, n)}
        numbers = {n: v for n, v in vars(module).items() if type(v) in (int, float) and not math.isnan(v)}
        state |= {f"{path}.{name}".lstrip("."): value for name, value in (own | numbers).items()}
    return state


class _Untraceable(Exception):
    def __init__(self, reason: str, part: str | None = None) -> None:
        super().__init__(reason)
        self.part = part


class _BackwardCheck(TorchFunctionMode):
    """A trace records the forward alone, and would silently drop whatever changes the backward."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.register_hook:
            raise _Untraceable("it registers a gradient hook, which a trace would drop.")
        if _torch.in_custom_function() and any(getattr(x, "requires_grad", False) for x in leaves(args)):
            raise _Untraceable(
                "it uses a custom autograd function (as reentrant checkpoints and backward hooks also do), "
                "whose backward a trace would drop. Register it with torch.library.custom_op instead."
            )
        return func(*args, **kwargs or {})


def _locate_error(model: nn.Module, error: Exception) -> str:
    """The innermost module on the stack, and the innermost line that is not torch's or ours."""
    names = {id(module): name for name, module in model.named_modules()}
    part, place = "compute_loss", ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        if id(module := frame.f_locals.get("self")) in names:
            part = f"{names[id(module)] or 'its forward'} ({type(module).__name__})"
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("torch", "pipehelper", *sys.stdlib_module_names):
            place = f", at {frame.f_code.co_filename}:{line}"
    return part + place
