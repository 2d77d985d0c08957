"""`attach`: one line that makes any `Trainer` run through a pipeline."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any, TypeVar, cast

import torch
from torch import nn
from transformers import Trainer, TrainingArguments
from transformers.training_args import OptimizerNames

from pipehelper.integrations.transformers import models, trl
from pipehelper.integrations.transformers.accumulation import Accumulation
from pipehelper.integrations.transformers.evaluation import Evaluation
from pipehelper.integrations.transformers.runner import Runner
from pipehelper.integrations.transformers.views import Patch
from pipehelper.pipeline import find_pipeline

AnyTrainer = TypeVar("AnyTrainer", bound=Trainer)


def attach(
    trainer: AnyTrainer, devices: Iterable[str | int | torch.device] | None = None, **options: Any
) -> AnyTrainer:
    """Make a `Trainer`, or any subclass such as TRL's, train and evaluate through a pipeline.

    The batches of an accumulation window run as the chunks of one step, each through the trainer's own
    `compute_loss`. Where a window is too short for that to pay, the model cuts its own calls, since it is
    parallelized. So is any other model of transformers that the trainer holds, such as a reference model.

    `Pipeline.of(trainer.model)` gives the pipeline.

    Args:
        trainer: Its model may be plain, dispatched by accelerate, loaded by `load`, or parallelized.
        devices: As for `Pipeline`. A model that is placed already keeps its devices by default.
        **options: The other arguments of `Pipeline`. Those of the model's present pipeline are the defaults.

    Returns:
        The same trainer.

    Raises:
        ValueError: A setting would move, wrap or replace the model, or an argument is wrong.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(
            f"attach takes a Trainer of transformers, not a {type(trainer).__name__}. For a model, or for "
            "another framework, call pipehelper.parallelize(model)."
        )
    if trainer.model_init is not None:
        raise ValueError("model_init would replace the placed model. Give the trainer a model instead.")
    present = find_pipeline(cast(nn.Module, trainer.model))
    has_replicas = options.get("process_group") is not None or (present and present._replicas is not None)
    refuse_conflicts(trainer.args, bool(has_replicas))
    pipeline, check = models.pipeline_for(trainer, devices, options), options.get("check", True)
    for model in models.other_models(trainer).values():
        models.place_beside(model, pipeline, check)
    take_over(Runner(trainer, pipeline, cuts_methods=False, check=check))
    return trainer


def take_over(runner: Runner) -> None:
    """Put the pipeline between the trainer's loops and its steps."""
    trainer, accumulation, evaluation = runner.trainer, Accumulation(runner), Evaluation(runner)
    keep_placement(trainer)
    trainer.is_model_parallel, trainer.place_model_on_device = True, False
    trainer._train_batch_size = trainer.args.train_batch_size
    if all(device.type == "cpu" for device in runner.pipeline.plan.devices):
        # The trainer picks a GPU if it finds one, as on any Mac, and would move each batch there.
        trainer._prepare_input = copy.copy
    trl.replace_activation_offloading(trainer)
    Patch(trainer, "get_batch_samples", accumulation.get_batch_samples)
    Patch(trainer, "floating_point_ops", accumulation.floating_point_ops)
    Patch(trainer, "training_step", accumulation.training_step)
    Patch(trainer, "_prepare_inputs", accumulation.prepare_inputs)
    Patch(trainer, "compute_loss", accumulation.compute_loss)
    Patch(trainer, "evaluation_loop", evaluation.evaluation_loop)
    Patch(trainer, "prediction_step", evaluation.prediction_step)


def keep_placement(trainer: Trainer) -> None:
    """Let accelerate prepare the optimizer and the data, but neither move nor wrap the model."""
    trainer.args._n_gpu = min(
        trainer.args.n_gpu, 1
    )  # or the batch would grow with the devices, for DataParallel
    accelerator, model = trainer.accelerator, trainer.model
    prepare = accelerator.prepare_model
    accelerator.device_placement = False
    accelerator.prepare_model = lambda given, *args, **options: (
        given if given is model else prepare(given, *args, **{"device_placement": True, **options})
    )


def refuse_conflicts(args: TrainingArguments, has_replicas: bool) -> None:
    if has_replicas or args.world_size > 1:
        raise ValueError(
            "A pipelined trainer runs in one process, without process_group. Start it with python rather "
            "than torchrun, or train the replicas in a loop around pipe.forward_backward."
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
