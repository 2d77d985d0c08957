"""Give initial values to a model that was built on the meta device."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from pipehelper._torch import TorchDispatchMode
from pipehelper.placement.discover.parts import tensors_of

_UNSET_BYTE = 0x5A  # every byte of an integer tensor that nothing has set; floating-point ones hold NaN


def initialise(model: nn.Module, blank: Sequence[Tensor], undo: ExitStack) -> None:
    """Run the modules' own initialisers, children first, on tensors that have memory but no values.

    Raises:
        ValueError: Some tensor has no initialiser.
    """
    for tensor in blank:
        if tensor.is_floating_point() or tensor.is_complex():
            tensor.fill_(torch.nan)
        else:
            _bytes(tensor).fill_(_UNSET_BYTE)
    unset = set(blank)
    done: set[nn.Module] = set()
    owned: set[Tensor] = set()

    def visit(module: nn.Module, inherited: Callable[[nn.Module], None] | None) -> None:
        # transformers' convention: a model's `_init_weights` serves every module down to the next model.
        init_weights, reset = _initialisers(module)
        init_weights = init_weights or inherited
        for child in module.children():
            if child not in done:
                done.add(child)
                visit(child, init_weights)
        own = dict(tensors_of(module, recurse=False))
        with _meta_placeholders(module, [name for name, t in own.items() if t in owned or t not in unset]):
            if init_weights is not None:
                init_weights(module)
            if reset is not None and (init_weights is None or any(map(_is_unset, own.values()))):
                reset()
                if init_weights is not None:
                    init_weights(module)
        for name, tensor in own.items():
            if (new := getattr(module, name)) is not tensor:  # the initialiser replaced the tensor
                tensor.copy_(new)
                setattr(module, name, tensor)
        owned.update(own.values())

    undo.callback(torch.set_rng_state, torch.get_rng_state())
    with _DrawOnHost(), torch.device("cpu"):
        visit(model, None)
    if left := [name for name, tensor in tensors_of(model) if tensor in unset and _is_unset(tensor)]:
        owner = type(model.get_submodule(left[0].rpartition(".")[0])).__name__
        more = f" and {len(left) - 1} more" if len(left) > 1 else ""
        raise ValueError(
            f"Nothing gives values to {left[0]}{more}, which the model has on the meta device. Give "
            f"{owner} a reset_parameters() that sets it, or build the model on the CPU."
        )


def _initialisers(module: nn.Module) -> tuple[Callable[[nn.Module], None] | None, Callable[[], None] | None]:
    """The module's initialiser for any module below it, and the one for itself."""
    reset = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
    init_weights = getattr(module, "_init_weights", None)
    if init_weights is not None and not inspect.signature(init_weights).parameters:
        return None, reset or init_weights
    return init_weights, reset


@contextmanager
def _meta_placeholders(module: nn.Module, names: Sequence[str]) -> Iterator[None]:
    """Hide tensors from an initialiser: those that have values already, such as a tied head's weight."""
    hidden = {name: getattr(module, name) for name in names}
    for name, tensor in hidden.items():
        dummy = torch.empty_like(tensor, device="meta")
        setattr(module, name, nn.Parameter(dummy, False) if isinstance(tensor, nn.Parameter) else dummy)
    try:
        yield
    finally:
        for name, tensor in hidden.items():
            setattr(module, name, tensor)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def _is_unset(tensor: Tensor) -> bool:
    if tensor.is_meta or not tensor.numel():
        return False
    if tensor.is_floating_point() or tensor.is_complex():
        return bool(tensor.sum().isnan() and tensor.isnan().any())  # the sum is tried first: it needs no mask
    return bool((_bytes(tensor) == _UNSET_BYTE).all())


class _DrawOnHost(TorchDispatchMode):
    """Take every random number from the CPU's generator, so that values do not depend on the devices."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags or kwargs.get("generator") is not None:
            return func(*args, **kwargs)
        first = args[0] if args and isinstance(args[0], Tensor) else None
        device = kwargs.get("device") or (first.device if first is not None else None)
        if device is None or device.type in ("cpu", "meta"):
            return func(*args, **kwargs)
        on_host = [arg.cpu() if isinstance(arg, Tensor) else arg for arg in args]
        drawn = func(*on_host, **{**kwargs, "device": "cpu"} if "device" in kwargs else kwargs)
        return first.copy_(drawn) if first is not None and drawn is on_host[0] else drawn.to(device)
