"""`Pipeline.generate`: the model's own `generate`, on the whole batch.

Only the call that reads the prompt may be pipelined. A step of decoding spends its time reading the weights,
or launching kernels, and every chunk would repeat both. benchmarks/generate.py measures that choice.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pipehelper.batch import leaves, map_tensors, uncut
from pipehelper.batch.containers import is_cache
from pipehelper.batch.markers import Marker
from pipehelper.batch.tree import map_instances
from pipehelper.calls import whole
from pipehelper.runtime.engine import Engine
from pipehelper.runtime.instrument.direct import run_directly
from pipehelper.runtime.instrument.wrappers import Redirect, redirect
from pipehelper.runtime.layers.linear import LinearForward

Move = Callable[..., Tensor]  # `Links.move`


def generate(
    engine: Engine, method: Callable[..., Any] | None, args: Any, kwargs: Any, prefill: Redirect | None
) -> Any:
    """The result goes to the device of the first input, except for its cache.

    `prefill` is offered the model's first call, which it declines by returning `NotImplemented`.
    """
    model: Any = engine.model
    if not callable(method):
        raise TypeError(
            f"{type(model).__name__} has no generate method. Load the model with a head that generates, as "
            "AutoModelForCausalLM does, or call pipe(...) for its outputs."
        )
    instrumentation = engine.instrumentation
    move, first = engine.links.move, instrumentation.stage_devices[0]
    args, kwargs = map_instances(_unmarked, Marker, (args, kwargs))
    # A logits processor or a stopping criterion may keep a record, so it must stay the caller's own object.
    inputs = leaves([value for value in (*args, *kwargs.values()) if not callable(value)])
    tensors = [leaf for leaf in inputs if isinstance(leaf, Tensor)]

    def admit(value: Any) -> Any:
        return value if callable(value) else map_tensors(partial(move, target=first), value)

    for leaf in inputs:
        if is_cache(type(leaf)):
            _place_cache(leaf, _cache_devices(model), move)
    args, kwargs = list(map(admit, args)), {name: admit(value) for name, value in kwargs.items()}

    def first_call(module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        assert prefill is not None
        redirect.set(None)
        with whole.stepping_out():
            output = prefill(module, forward, args, kwargs)
        return forward(*args, **kwargs) if output is NotImplemented else output

    def decode(*_: object) -> Any:
        redirect.set(first_call if prefill else None)
        is_spread = len(set(instrumentation.stage_devices)) > 1
        with _told_of_the_placement(model, is_spread), _plain_linears(model):
            return method(*args, **kwargs)

    # All tokens share one context, so that a tied head and an encoder's output are each copied once.
    engine.installation.refresh()
    needs_context = instrumentation.moves or prefill is not None
    output = run_directly(instrumentation, model, decode, seeded=False) if needs_context else decode()
    return map_tensors(partial(move, target=tensors[0].device), output) if tensors else output


def _unmarked(marker: Marker) -> Any:
    if (unmarked := uncut([marker])) is None:
        raise ValueError(
            "generate decodes one whole batch. Call it for each piece instead of passing Chunks."
        )
    return unmarked[0]


def _cache_devices(model: Any) -> dict[int, torch.device]:
    """Where each layer of a cache is used: transformers gives its attention modules their `layer_idx`."""
    decoder = model.get_decoder() if hasattr(model, "get_decoder") else model
    return {
        index: parameter.device
        for module in decoder.modules()
        if isinstance(index := vars(module).get("layer_idx"), int)
        and (parameter := next(module.parameters(), None)) is not None
    }


def _place_cache(cache: Any, devices: dict[int, torch.device], move: Move) -> None:
    """Move the layers of a cache that was filled elsewhere. It stays the caller's own object."""
    for part in vars(cache).values():
        if is_cache(type(part)):  # an encoder-decoder has two
            _place_cache(part, devices, move)
    if getattr(cache, "offloading", False):
        return
    for index, layer in enumerate(getattr(cache, "layers", ())):
        if index in devices and getattr(layer, "device", None) not in (None, devices[index]):
            moved = map_tensors(partial(move, target=devices[index]), vars(layer))
            vars(layer).update(moved, device=devices[index])


@contextmanager
def _told_of_the_placement(model: nn.Module, is_spread: bool) -> Iterator[None]:
    """Switch off two things that transformers does with a static cache, and that assume a single device."""
    with ExitStack() as stack:
        for module in _generators(model):
            # It would compile the model as a whole.
            stack.enter_context(_shadowed(module.generation_config, "disable_compile", True))
            # For a prefill in pieces, it would allocate every layer's cache on the first device.
            if is_spread:
                stack.enter_context(_shadowed(module, "_get_static_cache_init_shape", _no_shape))
        yield


def _no_shape() -> None:
    """A new function for each call would look like a change of the model's state, and cost a probe."""


@contextmanager
def _plain_linears(model: nn.Module) -> Iterator[None]:
    """Their stand-ins serve only training, and would cost a decoder that is bound by the host 3%."""
    stand_ins = [
        f for module in model.modules() if isinstance(f := vars(module).get("forward"), LinearForward)
    ]
    try:
        for forward in stand_ins:
            # A bound method would be a new object each time, and so look like a change of the model's state.
            vars(forward.module).pop("forward", None)
            if forward.replaced is not None:
                vars(forward.module)["forward"] = forward.replaced
        yield
    finally:
        for forward in stand_ins:
            vars(forward.module)["forward"] = forward


def _generators(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost models of transformers that generate, beneath wrappers such as peft's."""
    if hasattr(type(module), "generate") and vars(module).get("generation_config") is not None:
        yield module
    else:
        for child in module.children():
            yield from _generators(child)


@contextmanager
def _shadowed(owner: object, name: str, value: object) -> Iterator[None]:
    attributes, absent = vars(owner), object()
    before, attributes[name] = attributes.get(name, absent), value
    try:
        yield
    finally:
        if before is absent:
            del attributes[name]
        else:
            attributes[name] = before
