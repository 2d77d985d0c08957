"""Telling a library's own functions from what a user has put in their place."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodWrapperType
from typing import Any

from torch import Tensor, nn
from torch.overrides import handle_torch_function

_NATIVE = (BuiltinFunctionType, MethodDescriptorType, MethodWrapperType)
_L1_LOSS = "torch.nn.functional", "l1_loss"  # it does not pass its `weight` on to a mode (seen in torch 2.13)


def origin(function: object) -> tuple[str | None, str] | None:
    """The module and name under which a function was written. `functools.wraps` cannot imitate these."""
    if type(function) is not FunctionType:
        return None
    return function.__globals__.get("__name__"), function.__code__.co_qualname


def runs_as_written(module: nn.Module, forward: tuple[str, str]) -> bool:
    """Whether the module's class has the `forward` of this origin, and that reads its registered weights."""
    kind, attributes = type(module), module.__dict__
    return (
        origin(kind.forward) == forward
        and kind.__getattr__ is nn.Module.__getattr__
        and kind.__getattribute__ is object.__getattribute__
        and not ("weight" in attributes or "bias" in attributes)
        and not (hasattr(kind, "weight") or hasattr(kind, "bias"))
    )


def as_called(function: Callable[..., Any], kwargs: dict[str, Any]) -> Callable[..., Any]:
    """What a function mode must call, with `kwargs`, when it is shown `function`.

    Call this from `__torch_function__`. PyTorch looks up by name what it shows to a mode. If a patch has that
    name and has called the original, the mode is shown the patch, which would then take effect twice.
    """
    if type(function) in _NATIVE or (_is_torchs(function) and origin(function) != _L1_LOSS):
        return function
    frame = inspect.currentframe()
    frame = frame and frame.f_back and frame.f_back.f_back
    if not (frame and frame.f_code is handle_torch_function.__code__ and (caller := frame.f_back)):
        names = (name for name, value in vars(Tensor).copy().items() if value is function)
        return getattr(Tensor.__base__, next(names, ""), function)
    if caller.f_code.co_freevars:
        return function
    # Only the patch may still refer to the original, so that is made anew. It needs no default arguments.
    original = FunctionType(caller.f_code, caller.f_globals)
    if origin(original) == _L1_LOSS and "weight" in caller.f_locals:
        kwargs["weight"] = caller.f_locals["weight"]
    return original if _is_torchs(original) else function


def _is_torchs(function: object) -> bool:
    module = function.__globals__.get("__name__") if type(function) is FunctionType else None
    return (module or type(function).__module__).partition(".")[0] == "torch"
