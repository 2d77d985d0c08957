"""transformers' `Trainer`, with each batch run through a pipeline."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer, TrainingArguments

from pipehelper.integrations.transformers.attachment import keep_placement, refuse_conflicts, take_over
from pipehelper.integrations.transformers.runner import Runner
from pipehelper.pipeline import Pipeline


class PipelineTrainer(Trainer):
    """A `Trainer` that runs every batch, in training and evaluation, through a pipeline.

    It is `attach` with one difference. Where a batch is large enough to cut, `compute_loss`, and so
    `compute_loss_func`, is called for each chunk, which needs less memory. The first batch of each kind is
    also run on a few rows, whole and cut, to see how the losses of chunks add up.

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
        refuse_conflicts(args, pipeline._replicas is not None)
        self.pipeline = pipeline
        super().__init__(pipeline.model, args, **options)
        if self.model is not pipeline.model:
            raise ValueError(
                f"{type(self).__name__} has wrapped the pipeline's model, as peft_config does. Build the "
                "Pipeline on the wrapped model, or call attach on the stock trainer."
            )
        take_over(Runner(self, pipeline, cuts_methods=True, check=check, weight=weight))

    def create_accelerator_and_postprocess(self) -> None:
        """Let accelerate prepare the optimizer and the data, but neither move nor wrap the model."""
        super().create_accelerator_and_postprocess()
        keep_placement(self)

    def training_step(
        self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Tensor | int | None = None
    ) -> Tensor:
        """Add a batch's gradient, at the latest with the last batch of its accumulation window."""
        return super().training_step(model, inputs, num_items_in_batch)

    def prediction_step(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        prediction_loss_only: bool,
        ignore_keys: list[str] | None = None,
    ) -> tuple[Any, Any, Any]:
        """The batch's loss, outputs and labels. Only the outputs that are asked for outlive their chunk."""
        return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """The pipeline has placed it."""
