"""Two things that TRL's trainers do in a way that overlapping batches cannot share."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pipehelper import _torch
from pipehelper.calls import loop
from pipehelper.integrations.transformers.views import view_of
from pipehelper.pipeline import Pipeline, find_pipeline
from pipehelper.runtime.memory.parameters import lies_in_weight
from pipehelper.runtime.state.subject import Shared

_MOST_NESTED = 64  # batches, each of which takes a few frames of Python's stack
_LEAST_BYTES = 1024  # that are worth a copy to the host
_OFFLOADING = "maybe_activation_offload_context"


def with_references(trainer: Any, batches: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
    """DPO's batches with their reference's log-probabilities, and the attribute that makes it use them.

    Otherwise its loss would switch the adapter and checkpointing off and on, for all batches at once.
    """
    if not _computes_references(trainer):
        return batches, {}
    if (pipeline := find_pipeline(trainer.model if trainer.ref_model is None else trainer.ref_model)) is None:
        return batches, {}
    batches = [trainer._prepare_inputs(batch) for batch in batches]
    groups = (batches[start : start + _MOST_NESTED] for start in range(0, len(batches), _MOST_NESTED))
    references = [each for group in groups for each in _references(trainer, pipeline, group)]
    return [
        {**batch, "ref_chosen_logps": chosen, "ref_rejected_logps": rejected}
        for batch, (chosen, rejected) in zip(batches, references, strict=True)
    ], {"precompute_ref_logps": True}


def _computes_references(trainer: Any) -> bool:
    """A subclass with a loss of its own may give the reference other inputs, and is left alone."""
    kind = type(trainer)
    methods = [
        getattr(kind, name, None) for name in ("compute_loss", "_compute_loss", "compute_ref_log_probs")
    ]
    is_stock = all(getattr(method, "__module__", None) == "trl.trainer.dpo_trainer" for method in methods)
    return is_stock and not trainer.precompute_ref_logps


def _references(trainer: Any, pipeline: Pipeline, batches: Sequence[Any]) -> list[Any]:
    """Each batch's computation begins inside the model's call of the one before.

    So the innermost knows all the calls and can run them as one step, and TRL's switches nest as they should.
    """
    engine, passes, outputs = pipeline._engine, list[loop.Pass](), list[Any]()
    references: list[Any] = [None] * len(batches)

    def model(index: int, /, **inputs: Any) -> Any:
        passes.append(loop.Pass(_call, inputs))
        if index + 1 < len(batches):
            compute(index + 1)
        else:
            home = trainer.args.device
            outputs.extend(
                engine.exclusively(
                    lambda: engine.links.move_all(loop.evaluate(engine, passes, Shared(_call, {})), home)
                )
            )
        return outputs[index]

    def compute(index: int) -> None:
        # The first call has switched the adapter. With a reference model, the rest skip that slow walk.
        view = view_of(trainer, {"ref_model": engine.model}) if index else trainer
        references[index] = view.compute_ref_log_probs(partial(model, index), batches[index])

    compute(0)
    return references


def _call(model: nn.Module, inputs: Any) -> Any:
    return model(**inputs)


def replace_activation_offloading(trainer: Any) -> None:
    """TRL's keeps one table and one stream for everything, and brings tensors back to the current device."""
    if getattr(trainer.args, "activation_offloading", False) and hasattr(trainer, _OFFLOADING):
        setattr(trainer, _OFFLOADING, torch.autograd.graph.saved_tensors_hooks(_to_host, _from_host))


def _to_host(tensor: Tensor) -> tuple[Tensor, torch.device]:
    """Both copies are made on the compute stream of the tensor's device, which keeps them in order."""
    with _torch.no_function_modes():
        if (
            lies_in_weight(tensor)
            or tensor.is_cpu
            or type(tensor) is not Tensor
            or tensor.nbytes < _LEAST_BYTES
        ):
            return tensor.detach(), tensor.device
        return tensor.detach().to("cpu", non_blocking=True), tensor.device


def _from_host(packed: tuple[Tensor, torch.device]) -> Tensor:
    with _torch.no_function_modes():
        return packed[0].to(packed[1], non_blocking=True)
