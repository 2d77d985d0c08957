"""The front door that needs no other change: the model's own calls go through a pipeline."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import nn

from pipehelper import _torch
from pipehelper._pickling import Stored
from pipehelper.calls import whole
from pipehelper.pipeline import Pipeline
from pipehelper.placement.apply.device_map import declare_device_map
from pipehelper.runtime.instrument.methods import Generate, KeepPlacement
from pipehelper.runtime.state.optimizers import keep_state_with_parameters

Model = TypeVar("Model", bound=nn.Module)


def parallelize(
    model: Model, devices: Iterable[str | int | torch.device] | None = None, **options: Any
) -> Model:
    """Spread `model` over the devices, and make its own calls run in overlapping chunks.

    The result of each call, and its gradient, is that of the plain model on the whole batch. Calls of the
    parts that hold its layers overlap too, and `model.generate` works. `model.to(device)` and `model.cuda()`
    leave the placement alone, while casts still apply. A copy or a pickle of the model is parallelized too.

    `Pipeline.of(model)` gives the pipeline. Closing that makes the model an ordinary placed one.

    Args:
        model: As for `Pipeline`.
        devices: As for `Pipeline`.
        **options: The other arguments of `Pipeline`. Here `check` is on by default.

    Returns:
        The same object, with its class, signature, hooks and `state_dict`.
    """
    route_calls(Pipeline(model, devices, **{"check": True, **options}))
    return model


def route_calls(pipeline: Pipeline, check: bool | None = None) -> None:
    """Parallelize the model of a pipeline that exists. By default the calls are checked as its own are."""
    model, instrumentation = pipeline.model, pipeline._engine.instrumentation
    if not isinstance(router := instrumentation.router, _Router):
        router = _Router(pipeline, pipeline._checks if check is None else check)
    router.install()
    declare_device_map(model, pipeline.plan)


class _Router(Stored):
    """The model owns it, and it owns the pipeline. That of a copy builds one when it is first needed."""

    def __init__(self, pipeline: Pipeline, check: bool) -> None:
        self._model, self._check = weakref.ref(pipeline.model), check
        self._pipeline: Pipeline | None = pipeline
        self._settings: dict[str, Any] = {}
        self._lock = threading.Lock()

    @property
    def is_open(self) -> bool:
        """False once the pipeline is closed, or a newer one has taken over the model."""
        if self._pipeline is not None:
            return not self._pipeline._engine.is_closed
        model = self._model()
        return model is not None and getattr(vars(model).get(_torch.APPLY), "router", None) is self

    @property
    def pipeline(self) -> Pipeline:
        with self._lock:
            if self._pipeline is None:
                model: Any = self._model()
                self._pipeline = Pipeline._on_placed_model(model, **self._settings)
                self.install()
            return self._pipeline

    def install(self) -> None:
        model, instrumentation = self._open.model, self._open._engine.instrumentation
        instrumentation.router = self
        keep_state_with_parameters(model)
        self._open._engine.installation.refresh()
        for module in self._open._engine.installation.holders():
            if not isinstance(vars(module).get(KeepPlacement.method), KeepPlacement):
                KeepPlacement(module, instrumentation, self if module is model else None)
            if _generates(module):
                Generate(module, instrumentation)

    def call(
        self,
        module: nn.Module,
        forward: Callable[..., Any],
        args: Any,
        kwargs: Any,
        plainly: Callable[[], Any],
    ) -> Any:
        if whole.in_gradient_hook():
            # A loss that caches gradients repeats its calls here, and needs the dropout that they first had.
            with _torch.outside_backward():
                return self.call(module, forward, args, kwargs, plainly)
        if not self._may_route():
            return plainly()
        with whole.stepping_out():
            return self.pipeline._dispatcher.call_of_module(
                module, forward, args, kwargs, self._check, plainly
            )

    def generate(self, generate: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not self._may_route():
            return generate(*args, **kwargs)
        with whole.stepping_out():
            return self.pipeline._dispatcher.generate(generate, args, kwargs)

    @property
    def _open(self) -> Pipeline:
        assert self._pipeline is not None
        return self._pipeline

    def _may_route(self) -> bool:
        is_busy = self._pipeline is not None and self._pipeline._engine.is_stepping
        return self.is_open and not is_busy and whole.may_step_out()

    def _fields(self) -> dict[str, Any]:
        settings = self._settings if self._pipeline is None else self._pipeline._settings()
        return {"model": self._model(), "check": self._check, "settings": settings}

    def _load(self, fields: dict[str, Any]) -> None:
        self._model, self._check, self._settings = (
            weakref.ref(fields["model"]),
            fields["check"],
            fields["settings"],
        )
        self._pipeline, self._lock = None, threading.Lock()


def _generates(module: nn.Module) -> bool:
    own = vars(module).get("generate")
    return not isinstance(own, Generate) and callable(own or getattr(type(module), "generate", None))
