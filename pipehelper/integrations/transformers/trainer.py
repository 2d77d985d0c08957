"""transformers' `Trainer`, with each batch run through a pipeline."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from accelerate.utils import convert_to_fp32  # type: ignore[import-untyped]
from accelerate.utils.memory import clear_device_cache  # type: ignore[import-untyped]
from torch import Tensor, nn
from transformers import Trainer, TrainingArguments
from transformers.training_args import OptimizerNames

from pipehelper.calls.training import Scaling
from pipehelper.loss.weights import COUNT
from pipehelper.pipeline import Pipeline

Items = Tensor | int | None  # Trainer's `num_items_in_batch`


class PipelineTrainer(Trainer):
    """A `Trainer` that runs every batch, in training and evaluation, through a pipeline.

    `per_device_train_batch_size` is the batch that the pipeline cuts into chunks. `compute_loss`, and so
    `compute_loss_func`, is called for each chunk on a worker thread. The first batch of each kind is also
    run on a few rows, whole and cut, to see how the losses of chunks add up.

    Args:
        pipeline: Holds the model to train.
        args: As for `Trainer`.
        weight: For a loss that is a mean over something other than the scored labels or the rows, such as
            class weights: `weight(chunk)` is what it divides by.
        check: Whether to do so, whatever the pipeline's `check` is. Without it, a loss that is no mean over
            the scored labels or the rows needs `weight`, and one that compares rows is wrong.
        **options: The other arguments of `Trainer`.

    Raises:
        ValueError: An argument would move, wrap or replace the model.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        args: TrainingArguments | None = None,
        *,
        weight: Callable[[Any], Any] | None = None,
        check: bool = True,
        **options: Any,
    ) -> None:
        if not isinstance(pipeline, Pipeline):
            raise TypeError(
                f"pipeline must be a Pipeline, not {type(pipeline).__name__}. Pass Pipeline(model)."
            )
        if options.pop("model", pipeline.model) is not pipeline.model or options.get("model_init"):
            raise ValueError("PipelineTrainer trains pipeline.model. Leave out model and model_init.")
        args = args or TrainingArguments()
        _refuse_conflicts(pipeline, args)
        args._n_gpu = min(args.n_gpu, 1)  # or the batch would grow with the devices, for DataParallel
        self.pipeline, self._weight, self._check = pipeline, weight, check
        super().__init__(pipeline.model, args, **options)
        self.is_model_parallel, self.place_model_on_device = True, False
        self._precision = _MixedPrecision(pipeline, self.accelerator)

    def create_accelerator_and_postprocess(self) -> None:
        """Let accelerate prepare the optimizer and the data, but neither move nor wrap the model."""
        super().create_accelerator_and_postprocess()
        self.accelerator.device_placement = False
        self.accelerator.prepare_model = lambda model, *_, **__: model

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """What `compute_loss` logs during a check is dropped."""
        if not self.pipeline._checked_calls.checker.is_checking:
            super().log(logs, start_time)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """The pipeline has placed it."""

    def training_step(
        self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Items = None
    ) -> Tensor:
        """Add a batch's gradient, and return its part of the optimizer step's loss."""
        inputs = self._prepare_inputs(inputs)
        model.train()
        if callable(begin_training := getattr(self.optimizer, "train", None)):
            begin_training()
        is_scaled = self.loss_is_scaled_for_ga
        if is_scaled is None:
            is_counted = self.model_accepts_loss_kwargs and num_items_in_batch is not None
            is_scaled = is_counted or self.compute_loss_func is not None
        scale = 1.0 if is_scaled else 1 / self.current_gradient_accumulation_steps
        batch, scaling = (
            {"inputs": inputs, COUNT: num_items_in_batch},
            Scaling(scaler=self.accelerator.scaler),
        )
        weight = self._weight and partial(_of_inputs, self._weight)
        with self._precision.around_step():
            result = self.pipeline._step(
                batch, partial(self._training_loss, scale), weight, scaling, self._check
            )
        if (period := self.args.torch_empty_cache_steps) and self.state.global_step % period == 0:
            clear_device_cache()
        return result.loss.to(self.args.device)

    @torch.no_grad()
    def prediction_step(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        prediction_loss_only: bool,
        ignore_keys: list[str] | None = None,
    ) -> tuple[Any, Any, Any]:
        """The batch's loss, outputs and labels. Only the outputs that are asked for outlive their chunk."""
        inputs = self._prepare_inputs(inputs)
        if ignore_keys is None:
            ignore_keys = getattr(getattr(model, "config", None), "keys_to_ignore_at_inference", ["cache"])
        labels = tuple(inputs.get(name) for name in self.label_names)
        if labels:
            has_loss = all(label is not None for label in labels)
        else:
            has_loss = self.can_return_loss if inputs.get("return_loss") is None else inputs["return_loss"]

        if prediction_loss_only and not has_loss:
            return None, None, None
        items = self._get_num_items_in_batch([inputs], self.args.device) if has_loss else None
        predict = partial(self._predict, has_loss, None if prediction_loss_only else tuple(ignore_keys))
        weight = self._weight and partial(_of_call, self._weight)
        with self._precision.around_step():
            loss, outputs = self.pipeline._call(
                (), {"inputs": inputs, COUNT: items}, self._check, predict, weight
            )
        return loss, _only(outputs), _only(labels) if has_loss and not prediction_loss_only else None

    def _training_loss(self, scale: float, model: nn.Module, chunk: Any) -> Tensor:
        return self._loss(chunk["inputs"], chunk[COUNT]) * scale

    def _predict(
        self, has_loss: bool, dropped: tuple[str, ...] | None, inputs: Any, num_items_in_batch: Items
    ) -> tuple[Tensor | None, Any]:
        """The loss, and the outputs other than `dropped`. If that is None, no outputs are wanted."""
        if dropped is None:
            return self._loss(inputs, num_items_in_batch).mean(), None
        if has_loss:
            loss, outputs = self._loss(inputs, num_items_in_batch, return_outputs=True)
            loss, dropped = loss.mean(), (*dropped, "loss")
        else:
            loss, outputs = None, self.pipeline.model(**inputs)
        if isinstance(outputs, Mapping):
            return loss, tuple(value for key, value in outputs.items() if key not in dropped)
        return loss, outputs[1:] if has_loss else outputs

    def _loss(self, inputs: Any, items: Items, **options: bool) -> Any:
        with self._precision.around_loss(), self.compute_loss_context_manager():
            inputs = inputs.copy()  # compute_loss pops the labels
            return self.compute_loss(self.pipeline.model, inputs, num_items_in_batch=items, **options)


class _MixedPrecision:
    """What accelerate does by wrapping `forward` for good: autocast in the model, float32 outside it."""

    def __init__(self, pipeline: Pipeline, accelerator: Any) -> None:
        self._model, self._kinds = pipeline.model, {device.type for device in pipeline.plan.devices}
        dtypes = {"fp16": torch.float16, "bf16": torch.bfloat16}
        self._dtype = dtypes.get(accelerator.mixed_precision) if accelerator.native_amp else None

    @contextmanager
    def around_step(self) -> Iterator[None]:
        """A pipeline that is called under autocast casts each weight once, rather than once a chunk."""
        if self._dtype is None:
            yield
            return
        self.__wrapped__, self._model.forward = self._model.forward, self
        try:
            with self._autocast(True):
                yield
        finally:
            self._model.forward = self.__wrapped__

    def around_loss(self) -> ExitStack:
        return self._autocast(False)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._autocast(True):
            return convert_to_fp32(self.__wrapped__(*args, **kwargs))

    def _autocast(self, enabled: bool) -> ExitStack:
        stack = ExitStack()
        for kind in self._kinds if self._dtype is not None else ():
            stack.enter_context(torch.autocast(kind, self._dtype, enabled, cache_enabled=False))
        return stack


def _of_inputs(weight: Callable[[Any], Any], chunk: Any) -> Any:
    return weight(chunk["inputs"])


def _of_call(weight: Callable[[Any], Any], chunk: Any) -> Any:
    return _of_inputs(weight, chunk[1])


def _only(items: Any) -> Any:
    return items[0] if isinstance(items, tuple) and len(items) == 1 else items


def _refuse_conflicts(pipeline: Pipeline, args: TrainingArguments) -> None:
    if pipeline._replicas is not None or args.world_size > 1:
        raise ValueError(
            "PipelineTrainer runs in one process, without process_group. Start it with python rather than "
            "torchrun, or train the replicas in a loop around pipe.forward_backward."
        )
    shards, casts = "shards the model across processes.", "moves the model to one device. Use bf16 or fp16."
    conflicts = {
        "deepspeed": shards,
        "fsdp": shards,
        "torch_compile": "compiles the model as a whole. Call layer.compile() on each layer instead.",
        "bf16_full_eval": casts,
        "fp16_full_eval": casts,
    }
    for name, reason in conflicts.items():
        if getattr(args, name):
            raise ValueError(f"Leave {name} out of the TrainingArguments of a pipeline: it {reason}")
    if (optimizer := OptimizerNames(args.optim).value).endswith(("lomo", "layerwise")):
        raise ValueError(
            f"optim={optimizer!r} updates weights during the backward pass, while other chunks still "
            "need them. Choose an optimizer that steps afterwards."
        )
