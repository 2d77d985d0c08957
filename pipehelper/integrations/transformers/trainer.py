"""transformers' `Trainer`, with each batch run through a pipeline."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from accelerate.utils import convert_to_fp32  # type: ignore[import-untyped]
from accelerate.utils.memory import clear_device_cache  # type: ignore[import-untyped]
from torch import Tensor, nn
from transformers import Trainer, TrainingArguments
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.trainer_utils import unwrap_peft_model
from transformers.training_args import OptimizerNames

from pipehelper._warn import warn
from pipehelper.batch import Chunks, Cut, cut, join, map_tensors
from pipehelper.calls.training import StepResult
from pipehelper.loss.counts import Count
from pipehelper.loss.reduction import Reduction, find_reduction
from pipehelper.pipeline import Pipeline

Items = Tensor | int | None  # Trainer's `num_items_in_batch`


class PipelineTrainer(Trainer):
    """A `Trainer` that runs every batch, in training and evaluation, through a pipeline.

    `per_device_train_batch_size` is the batch that the pipeline cuts into chunks. `compute_loss`, and so
    `compute_loss_func`, is called for each chunk on a worker thread. Before the first step it is also
    evaluated on a few rows, to see how the losses of chunks add up.

    Args:
        pipeline: Holds the model to train.
        args: As for `Trainer`.
        weight: For a loss that is a mean over something other than the scored labels or the rows, such as
            class weights: `weight(chunk)` is what it divides by.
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
        self.pipeline, self._weight = pipeline, weight
        self._reductions: dict[bool, Reduction] = {}  # with a count of items, and without
        super().__init__(pipeline.model, args, **options)
        self.is_model_parallel, self.place_model_on_device = True, False
        self._precision = _MixedPrecision(pipeline, self.accelerator)

    def create_accelerator_and_postprocess(self) -> None:
        """Let accelerate prepare the optimizer and the data, but neither move nor wrap the model."""
        super().create_accelerator_and_postprocess()
        self.accelerator.device_placement = False
        self.accelerator.prepare_model = lambda model, *_, **__: model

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
        scale = 1 if is_scaled else 1 / self.current_gradient_accumulation_steps
        result, _ = self._run(inputs, num_items_in_batch, scale=scale)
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

        def keep(outputs: Any) -> Any:
            if isinstance(outputs, Mapping):
                dropped = {*ignore_keys, "loss"} if has_loss else ignore_keys
                return tuple(value for key, value in outputs.items() if key not in dropped)
            return outputs[1:] if has_loss else outputs

        if not has_loss:
            if prediction_loss_only:
                return None, None, None
            with self._precision.around_step():
                return None, _only(keep(self.pipeline(**inputs))), None

        items = self._get_num_items_in_batch([inputs], self.args.device)
        result, pieces = self._run(inputs, items, keep=None if prediction_loss_only else keep)
        loss = (result.loss if result.weight else torch.tensor(math.nan)).to(self.args.device)
        if prediction_loss_only:
            return loss, None, None
        outputs = [  # a chunk with nothing to score was skipped
            self._run_whole(chunk, items, keep).extras[0] if kept is None else kept
            for chunk, kept in zip(pieces.chunks, result.extras, strict=True)
        ]
        joined = join(map_tensors(lambda tensor: tensor.to(self.args.device), outputs), pieces.rows)
        return loss, _only(joined), _only(labels)

    def _run(
        self, inputs: Any, items: Items, scale: float = 1, keep: Callable[[Any], Any] | None = None
    ) -> tuple[StepResult, Cut]:
        """One step of the pipeline whose loss is `scale` times that of `compute_loss` on all of `inputs`."""
        pieces = self.pipeline._cut(inputs)
        rows = sum(pieces.rows)
        reduction = self._reduction(inputs, items, rows) if len(pieces.rows) > 1 else None
        if reduction in (None, Reduction.COUPLED):
            return self._run_whole(inputs, items, keep, scale), cut(inputs, 1)
        if reduction is Reduction.MEAN:
            chunks = [_chunk(chunk, items, scale) for chunk in pieces.chunks]
            return self._step(chunks, self._mean_weight(), keep), pieces
        # The pipeline takes a mean. With a share of the count, a chunk's loss estimates the batch's, and a
        # term that ignores the count, such as an auxiliary loss, is averaged too.
        chunks = [
            _chunk(chunk, items * (count / rows), scale, count)
            if reduction is Reduction.COUNTED and items is not None
            else _chunk(chunk, items, scale * rows / count, count)
            for chunk, count in zip(pieces.chunks, pieces.rows, strict=True)
        ]
        return self._step(chunks, _own_weight, keep), pieces

    def _run_whole(
        self, inputs: Any, items: Any, keep: Callable[[Any], Any] | None = None, scale: float = 1
    ) -> StepResult:
        return self._step([_chunk(inputs, items, scale)], _own_weight, keep)

    def _step(
        self, chunks: list[Any], weight: Callable[[Any], Any] | None, keep: Callable[[Any], Any] | None
    ) -> StepResult:
        with self._precision.around_step():
            return self.pipeline.forward_backward(
                Chunks(chunks), partial(self._chunk_loss, keep), weight=weight, scaler=self.accelerator.scaler
            )

    def _chunk_loss(self, keep: Callable[[Any], Any] | None, model: nn.Module, chunk: Any) -> Any:
        inputs = chunk["inputs"].copy()  # compute_loss pops the labels
        with self._precision.around_loss(), self.compute_loss_context_manager():
            if keep is None:
                return self.compute_loss(model, inputs, num_items_in_batch=chunk["items"]) * chunk["scale"]
            loss, outputs = self.compute_loss(model, inputs, True, num_items_in_batch=chunk["items"])
            return loss.mean() * chunk["scale"], keep(outputs)

    def _mean_weight(self) -> Callable[[Any], Any] | None:
        if (weight := self._weight) is not None:
            return lambda chunk: weight(chunk["inputs"])
        # The pipeline learns of a shift from cross_entropy, which the label smoother does not call.
        is_causal = type(unwrap_peft_model(self.model)).__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
        if is_causal and self.label_smoother is not None and self.compute_loss_func is None:
            return Count(("inputs", "labels"), shifted=True)
        return None

    def _reduction(self, inputs: Any, items: Items, rows: int) -> Reduction | None:
        if (known := self._reductions.get(items is None)) is not None:
            return known

        def loss_of(some_rows: Any, times: float) -> float:
            return float(self._run_whole(some_rows, None if items is None else items * times).loss)

        model = self.pipeline.model
        was_training = model.training
        model.eval()
        try:  # the generator stays as it is, since a resumed run asks again
            with torch.no_grad(), torch.random.fork_rng(devices=[], device_type="cpu"):
                found = find_reduction(loss_of, inputs, rows, getattr(model, "main_input_name", None))
        finally:
            model.train(was_training)
        if found is not None:
            self._reductions[items is None] = found
        if found is Reduction.COUPLED:
            warn(
                "The loss of two rows is neither a mean nor a sum of the loss of each, so PipelineTrainer "
                "runs batches whole, without overlap. For overlap, write a loop that computes this loss on "
                "the outputs of pipe(...)."
            )
        return found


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


def _chunk(inputs: Any, items: Any, scale: float, weight: int = 1) -> dict[str, Any]:
    return {"inputs": inputs, "items": items, "scale": scale, "weight": weight}


_own_weight = itemgetter("weight")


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
