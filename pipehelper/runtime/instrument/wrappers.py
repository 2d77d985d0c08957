"""The wrapper around a module's forward, which is where the runtime meets the model's own code."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from pipehelper import _torch
from pipehelper._warn import warn
from pipehelper.placement import is_measuring
from pipehelper.runtime.config import Layer
from pipehelper.runtime.context import thread
from pipehelper.runtime.instrument.direct import call_directly, host_of
from pipehelper.runtime.instrument.instrumentation import Instrumentation, device_of
from pipehelper.runtime.layer_call import call_layer
from pipehelper.runtime.layers.compiled import prepare_for_compiling
from pipehelper.runtime.layers.decorators import with_body
from pipehelper.runtime.layers.forward import Forward

COMPILE_THE_LAYERS = (
    "A pipelined model cannot be compiled as a whole, because its chunks change device and wait between "
    "layers. Compile each layer instead: `for layer in layers: layer.compile()`."
)

Redirect = Callable[[nn.Module, Callable[..., Any], Any, Any], Any]
redirect: ContextVar[Redirect | None] = ContextVar("redirect", default=None)
"""If set, it makes the calls of modules that hold layers, given the module, its forward, args and kwargs."""


class Body(partial[Any]):
    """A module's forward without its decorators."""


class ModuleWrapper(Forward):
    """On each layer and each outer module with weights, and with `layer=None` on the modules that hold them.

    During a step it goes by the plan of the pipeline that is running, so two pipelines can share layers.
    Its own `instrumentation`, `device` and `layer` serve calls from outside any step.
    """

    def __init__(
        self,
        module: nn.Module,
        instrumentation: Instrumentation,
        device: torch.device,
        layer: Layer | None,
        slot: str = "forward",
    ) -> None:
        super().__init__(module, slot)
        self.instrumentation, self.device, self.layer = instrumentation, device, layer
        self.weights_on = device_of(module)
        self.compiled = _torch.is_compiled(self.replaced)
        instrumentation.wrappers.add(self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():  # not is_compiling(), which is true on all threads while one compiles
            # A compiled layer has a second wrapper in front of the compiled code, which does the work.
            return _call_uncompiled(self, args, kwargs) if self.layer is None else self.inner(*args, **kwargs)
        if self.layer is None and args and args[0] is self._module():
            args = args[1:]  # `unwrap_model` of accelerate 1.15 binds us to the model a second time
        context = thread.context
        if context is None or self._module not in context.config.modules:
            return self._call_from_outside(args, kwargs)
        if (layer := context.config.modules[self._module]) is not None:
            module: Any = self._module()
            return call_layer(context, layer, module, self.inner, self.compiled, args, kwargs)
        if (make_call := redirect.get()) is not None:
            return make_call(self.module, self._call_holder, args, kwargs)
        return self._call_holder(*args, **kwargs)

    def opened(self) -> Callable[..., Any] | None:
        """The module's forward, whose decorators hand its `Body` to the `redirect`. None if it has none."""

        def redirected(body: Callable[..., Any]) -> Callable[..., Any]:
            def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
                make_call = redirect.get()
                assert make_call is not None
                return make_call(module, Body(body, module), args, kwargs)

            return call

        forward = with_body(type(self.module).forward, redirected) if self.replaced is None else None
        return forward and partial(forward, self.module)

    def _call_holder(self, /, *args: Any, **kwargs: Any) -> Any:
        output = self.inner(*args, **kwargs)
        if (context := thread.context) is not None:
            for after_module in context.hooks.after_module:
                after_module(output)
        return output

    def _call_from_outside(self, args: Any, kwargs: Any) -> Any:
        instrumentation = self.instrumentation
        has_router = instrumentation.router is not None
        if thread.context is None and (
            has_router or (self.layer is None and instrumentation.serves_direct_calls)
        ):
            rewrap(instrumentation)
        router = instrumentation.router if self.layer is None else None
        is_needed = router is not None or instrumentation.serves_direct_calls or thread.context is not None
        if not is_needed or is_measuring() or not instrumentation.is_in_place():
            return self.inner(*args, **kwargs)
        plainly = partial(self._call_directly, args, kwargs)
        return (
            plainly()
            if router is None
            else router.call(self.module, self._call_holder, args, kwargs, plainly)
        )

    def _call_directly(self, args: Any, kwargs: Any) -> Any:
        host = host_of(self.instrumentation)
        if host is None and not self.instrumentation.serves_direct_calls:
            return self.inner(*args, **kwargs)
        return call_directly(self.instrumentation, self.module, self, self.device, args, kwargs, host)

    def _load(self, fields: dict[str, Any]) -> None:
        super()._load(fields)
        self.compiled = _torch.is_compiled(self.replaced)
        self.instrumentation.add(self.module, self.layer, self.weights_on)
        self.instrumentation.wrapped[self._module] = self.device


def wrap(
    module: nn.Module, instrumentation: Instrumentation, device: torch.device, slot: str = "forward"
) -> ModuleWrapper:
    wrapper = ModuleWrapper(
        module, instrumentation, device, instrumentation.modules[weakref.ref(module)], slot
    )
    if wrapper.compiled or _torch.is_compiled_module(module):
        prepare_for_compiling(module)
    return wrapper


def rewrap(instrumentation: Instrumentation) -> bool:
    """Put a wrapper in front again wherever ours was displaced, and say whether any layer is compiled.

    transformers displaces some at each `train()` and `eval()`, when it swaps kernels in.
    """
    any_compiled = False
    for reference, device in instrumentation.wrapped.items():
        if (module := reference()) is None:
            continue
        slot = _torch.COMPILED_CALL if vars(module).get(_torch.COMPILED_CALL) else "forward"
        front, layer = vars(module).get(slot), instrumentation.modules[reference]
        if not _leads_to_wrapper(front) or (layer is not None and _torch.is_compiled(front)):
            front = wrap(module, instrumentation, device, slot)
        any_compiled |= isinstance(front, ModuleWrapper) and front.compiled
    if any_compiled:
        _torch.allow_compilations_for(len(set(instrumentation.stage_devices)))
    return any_compiled


def _leads_to_wrapper(forward: Any) -> bool:
    """A forward that says that it wraps ours is trusted to call it. Two wrappers do no harm."""
    if forward is not None and not isinstance(forward, Forward):
        forward = inspect.unwrap(forward, stop=lambda each: isinstance(each, Forward))
    return isinstance(forward, ModuleWrapper)


@_torch.uncompiled
def _call_uncompiled(wrapper: ModuleWrapper, args: Any, kwargs: Any) -> Any:
    warn(f"{COMPILE_THE_LAYERS} It runs uncompiled for now.")
    return wrapper(*args, **kwargs)
