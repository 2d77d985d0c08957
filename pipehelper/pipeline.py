"""The front door for unmodified models."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from numbers import Real
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from pipehelper import _torch
from pipehelper.calls import training
from pipehelper.calls.training import ComputeLoss, Scaling, StepResult
from pipehelper.check.verification import Verification
from pipehelper.dispatcher import Dispatcher
from pipehelper.placement import Plan, make_plan, place, remove_dispatch_hooks
from pipehelper.placement.apply.device_map import update_device_map
from pipehelper.replicas import RELAY_BYTES, Replicas, Startup, wrappers
from pipehelper.runtime.engine import Engine, refuse_takeover_from_inside
from pipehelper.runtime.instrument.install import open_links
from pipehelper.runtime.instrument.wrappers import COMPILE_THE_LAYERS
from pipehelper.runtime.layers.forward import PARALLEL_SLOTS, remove_forwards
from pipehelper.runtime.memory.links import Links
from pipehelper.runtime.timing.profile import Profile

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_pipelines: weakref.WeakValueDictionary[int, Pipeline] = weakref.WeakValueDictionary()

# What the wrappers of a model ask of it first.
_ASKED_BY = {
    "named_parameters": " In place of DistributedDataParallel, pass process_group= to the Pipeline.",
    "to": " The model is placed already. For a Trainer, pass the model and call attach(trainer).",
}


class Pipeline:
    """Spreads a model's layers over devices, and runs each batch through them in overlapping chunks.

    The model is placed in place. Its class, parameters, ties and `state_dict` keys stay as they are, so stock
    optimizers, clipping and saving work, and so does calling it directly. A second `Pipeline` on the same
    model replaces the first.

    Args:
        model: Any module with an `nn.ModuleList` or `nn.Sequential` of layers. It may be on the meta device.
        devices: One entry for each worker; entries may repeat. By default every accelerator, else two CPU
            workers.
        chunks: The most micro-batches to cut a batch into. By default up to four for each device, and fewer
            where they would be too small to keep a device busy.
        slices: The number of pieces to cut each row into, along the sequence, for a causal model of
            transformers. 1 turns that off. By default long rows are sliced where they are too few to keep the
            devices busy. A short row first shows whether slices give the plain model's result.
        schedule: `"auto"` orders the work from measured costs. `pipehelper.schedules.NAMES` lists the others.
        balance: The number of layers in each stage. By default, the cut whose slowest stage is fastest.
        layers: The list or lists of layers, as modules or by name. By default they are found.
        recompute: Which layers run again in the backward pass instead of keeping their activations: True for
            all, `k` for every k-th, or a list of indexes, names or modules.
        process_group: Makes this pipeline one of several replicas, each with its own part of the batch.
        memory: The bytes that a worker may use, as a number or like `"24GiB"`: one for all, a list, or a
            dict by device. By default what each accelerator has free.
        speeds: The relative speed of each worker, if they differ.
        optimizer: What to leave room for: `"adam"`, `"fused-adam"`, `"momentum"`, `"sgd"`, or `"none"` for
            inference. By default the first of these that fits.
        example: A batch as large as the largest to come. Its work and activations are measured before
            cutting, without the memory for them.
        compute_loss: How to run a chunk of `example`. By default the model is called with it.
        in_flight: For `"auto"`, how many chunks' activations a device may hold: one number, or one for each
            device. The plan leaves room for them. By default the number of devices, fewer where memory is
            short, and up to half as many again where each device has two stages.
        timeout: Raise `TimeoutError`, saying who holds and who awaits each device, if no turn ends for this
            many seconds.
        check: Whether to make every result that of the plain model on the whole batch. The first call of a
            kind then runs a few rows both whole and cut. That shows how to weigh and join the chunks, and
            what must run uncut, which `fallbacks` then names.
        harmless_state: Attributes that the model changes during a call, but on which no result depends. Give
            their names as a warning spells them; `*` stands for any text. They then cost no overlap.
        offload: Whether a model that is too large for the devices may keep some layers' weights on the host,
            and upload them for their turns. An entry for `"cpu"` in `memory` then limits the host.

    Raises:
        ValueError: An argument is wrong, the model cannot fit, or the replicas' models differ. The model is
            then left as it was. If one replica refuses, all do.
    """

    def __init__(
        self,
        model: nn.Module,
        devices: Iterable[str | int | torch.device] | None = None,
        *,
        chunks: int | None = None,
        schedule: str = "auto",
        balance: Sequence[int] | None = None,
        layers: Any = None,
        recompute: bool | int | Iterable[int | str | nn.Module] = False,
        process_group: ProcessGroup | None = None,
        memory: float | str | Sequence[float | str] | Mapping[Any, float | str] | None = None,
        speeds: Sequence[float] | None = None,
        optimizer: str | None = None,
        example: Any = None,
        compute_loss: ComputeLoss | None = None,
        in_flight: int | Sequence[int] | None = None,
        timeout: float | None = None,
        check: bool = False,
        harmless_state: str | Iterable[str] = (),
        slices: int | None = None,
        offload: bool = False,
    ) -> None:
        startup = Startup(process_group, devices)
        with startup.together():
            _refuse_wrappers(model)
            refuse_takeover_from_inside(model)
            if timeout is not None and not (isinstance(timeout, Real) and 0 < timeout < math.inf):
                raise ValueError(f"timeout must be a positive number of seconds or None, not {timeout!r}.")
            if not isinstance(check, bool):
                raise ValueError(f"check must be True or False, not {check!r}.")
            harmless = _names_of_state(harmless_state)
            plan = make_plan(
                model,
                devices,
                schedule=schedule,
                chunks=chunks,
                balance=balance,
                layers=layers,
                recompute=recompute,
                memory=memory,
                speeds=speeds,
                optimizer=optimizer,
                example=example,
                compute_loss=compute_loss,
                in_flight=in_flight,
                slices=slices,
                offload=offload,
                relay=0 if process_group is None else RELAY_BYTES,
            )
            if plan.streamed and process_group is not None:
                raise ValueError(
                    "Replicas cannot stream their weights. Leave out process_group, and give one Pipeline "
                    "all the devices: that also needs only one copy of the weights in the host's memory."
                )
            startup.connect(plan)
            links = open_links(plan)
        startup.check_alike(model)
        # Placing can still fail on one replica, for lack of memory or of an initialiser. Then all undo it.
        with ExitStack() as undo:
            with startup.together():
                place(model, plan, links.carry, undo)
            undo.pop_all()
        if plan.dispatched:
            remove_forwards(model)
            remove_dispatch_hooks(model)
        else:
            update_device_map(model, plan)
        replicas = None if startup.channel is None else Replicas(model, plan, startup.channel)
        self._start(model, plan, links, replicas, timeout, check, harmless)

    @classmethod
    def of(cls, model: nn.Module) -> Pipeline:
        """The open pipeline of `model`, such as the one that `parallelize` or `attach` has built.

        `model` may also wrap that pipeline's model, or be a part of it.

        Raises:
            ValueError: It has none.
        """
        if (pipeline := find_pipeline(model)) is None:
            raise ValueError(
                f"This {type(model).__name__} has no open pipeline. Call pipehelper.parallelize(model) first."
            )
        return pipeline

    @property
    def model(self) -> nn.Module:
        """The model, as it was given."""
        return self._engine.model

    @property
    def plan(self) -> Plan:
        """What is where. It prints as a table."""
        return self._engine.plan

    @property
    def fallbacks(self) -> tuple[str, ...]:
        """Why some calls run uncut, with their loss whole, or one chunk at a time. Each was a warning too."""
        return tuple(self._engine.warnings.fallbacks)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the model in chunks, and join their outputs on the device of the first input.

        The result is differentiable, and its backward pass overlaps too. It keeps all chunks' activations
        until then, so `forward_backward` is the leaner way to train.
        """
        return self._dispatcher.call(args, kwargs, self._checks)

    def forward_backward(
        self,
        batch: Any,
        compute_loss: ComputeLoss | None = None,
        *,
        weight: Callable[[Any], Any] | None = None,
        normalizer: float | Tensor | None = None,
        scaler: torch.amp.GradScaler | None = None,
    ) -> StepResult:
        """Add the batch's gradient to `.grad`: exactly what a weighted loop over its chunks would add.

        With `check`, it is the plain model's on the whole batch, whatever the loss. A causal model with its
        own loss then also skips its padding, and runs its head only where there is a label.

        Under `torch.no_grad()` it only evaluates the loss. After an error, part of the gradient may have been
        added, so call `zero_grad()` before trying again.

        Args:
            batch: Any nesting of tensors, on any device. `Whole`, `Along` and `Chunks` say how to cut it
                where its shapes do not.
            compute_loss: `compute_loss(model, chunk)` returns the chunk's mean loss, or `(loss, anything)`.
                By default `model(**chunk).loss`.
            weight: `weight(chunk)` is the count that this mean is over. By default the targets that are
                scored, where the batch has integer `labels`, and else the rows.
            normalizer: Replaces the sum of the weights, to accumulate over several calls.
            scaler: Scales the gradients. The returned loss is not scaled.
        """
        normalizer = training.check_step_arguments(compute_loss, weight, normalizer, scaler)
        scaling = Scaling(normalizer, scaler, self._replicas)
        return self._dispatcher.step(
            batch, compute_loss or training.default_loss, weight, scaling, self._checks
        )

    def no_sync(self) -> AbstractContextManager[None]:
        """In this block, replicas keep their gradients to themselves. The next step outside shares all."""
        return nullcontext() if self._replicas is None else self._replicas.no_sync()

    def generate(self, /, *args: Any, **kwargs: Any) -> Any:
        """`model.generate`, with inputs on any device. The tokens come back on the device of the prompt."""
        return self._dispatcher.generate(getattr(self.model, "generate", None), args, kwargs)

    def verify(
        self,
        batch: Any,
        compute_loss: ComputeLoss | None = None,
        *,
        weight: Callable[[Any], Any] | None = None,
    ) -> Verification:
        """Compare a pipelined step with a plain one on the whole batch, parameter by parameter.

        A few rows are enough: by default they are cut into as many chunks as a large batch would be.
        Gradients, buffers and generators are left as they were. The result is true if the two agree.
        """
        training.check_step_arguments(compute_loss, weight, None, None)
        return self._dispatcher.verify(batch, compute_loss or training.default_loss, weight, self._checks)

    def profile(self) -> AbstractContextManager[Profile]:
        """Record the steps inside a `with` block."""
        return self._engine.scheduler.recording()

    def close(self) -> None:
        """Stop the worker threads, as dropping the pipeline also does. The model stays placed and usable.

        A parallelized model becomes an ordinary placed one.
        """
        is_current = not self._engine.is_closed
        self._engine.close("This Pipeline is closed. Build a new one.")
        if is_current and self._engine.instrumentation.router is not None:
            remove_forwards(self.model, PARALLEL_SLOTS)
        self._engine.instrumentation.router = None
        wrappers.release(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Pipeline of {type(self.model).__name__}: {self.plan}"

    if not TYPE_CHECKING:  # or type checkers would accept any attribute

        def __getattr__(self, name: str) -> Any:
            message = f"Pipeline has no attribute {name!r}."
            if not name.startswith("_") and hasattr(self.model, name):
                message += f" It is no module: use pipe.model.{name}.{_ASKED_BY.get(name, '')}"
            raise AttributeError(message)

    def __reduce__(self) -> Any:
        raise TypeError(
            "A Pipeline owns threads. Copy or pickle pipe.model, and build a new Pipeline on that."
        )

    @classmethod
    def _on_placed_model(cls, model: nn.Module, plan: Plan, **settings: Any) -> Pipeline:
        """A pipeline for a copy of another's model, given that one's `_settings`."""
        pipeline = cls.__new__(cls)
        pipeline._start(model, plan, open_links(plan), None, **settings)
        return pipeline

    def _start(
        self,
        model: nn.Module,
        plan: Plan,
        links: Links,
        replicas: Replicas | None,
        timeout: float | None,
        check: bool,
        harmless_state: Sequence[str],
    ) -> None:
        self._replicas, rank = replicas, 0 if replicas is None else replicas.rank
        self._engine = Engine(model, plan, links, timeout, rank, harmless_state, check and replicas is None)
        self._checks, self._dispatcher = check, Dispatcher(self._engine, replicas)
        wrappers.guard(self, model)
        _pipelines[id(self)] = self

    def _settings(self) -> dict[str, Any]:
        engine = self._engine
        settings = {"timeout": engine.timeout, "check": self._checks, "harmless_state": engine.harmless_state}
        return {"plan": engine.plan, **settings}


def find_pipeline(model: nn.Module) -> Pipeline | None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"Pass the model, which is an nn.Module, and not a {type(model).__name__}.")
    modules = list(model.modules())
    for module in modules:  # a copy of a parallelized model has no pipeline until somebody asks for it
        router = getattr(vars(module).get(_torch.APPLY), "router", None)
        if router is not None and router.is_open:
            return router.pipeline
    pipelines = [pipeline for pipeline in list(_pipelines.values()) if not pipeline._engine.is_closed]
    return next((each for each in pipelines if each.model in modules or model in each.model.modules()), None)


def _names_of_state(given: str | Iterable[str]) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(name, str) for name in names):
        raise ValueError(
            f'harmless_state takes names of attributes, such as "layers.*.statistics", not {given!r}.'
        )
    return names


def _refuse_wrappers(model: nn.Module) -> None:
    if isinstance(model, wrappers.WRAPPERS):
        raise wrappers.refusal(model)
    if _torch.is_compiled_module(model):
        raise ValueError(f"{COMPILE_THE_LAYERS} Then pass the model itself.")
