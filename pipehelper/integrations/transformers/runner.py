"""Running a trainer's own methods through a pipeline: on several whole batches, or on the chunks of one."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from pipehelper.batch import Whole, cut
from pipehelper.batch.fixed import concatenate
from pipehelper.calls import loop
from pipehelper.calls.training import Scaling
from pipehelper.check.layouts import has_chunks
from pipehelper.integrations.transformers import trl
from pipehelper.integrations.transformers.models import other_models
from pipehelper.integrations.transformers.precision import MixedPrecision
from pipehelper.integrations.transformers.views import view_of
from pipehelper.pipeline import Pipeline
from pipehelper.runtime.state.subject import Shared

MARKED = "pipehelper_chunks"
"""A trainer expects a mapping, so a batch that a collator has cut travels in one, under this key."""


class Request(NamedTuple):
    """A call of one of the trainer's methods, as `method(model, inputs, **options)`.

    Attributes:
        method: Its name.
        inputs: The batch.
        options: Its other arguments.
        attributes: Those of the trainer that it must see in the place of the present ones.
    """

    method: str
    inputs: Any
    options: Mapping[str, Any]
    attributes: Mapping[str, Any]


class Runner:
    """For one trainer.

    Args:
        trainer: Any `Trainer`.
        pipeline: That of its model.
        cuts_methods: Whether to call the trainer's methods for each chunk of a large batch. Otherwise they
            get the whole batch, and the model, which must be parallelized, cuts its own calls.
        check: Whether such a cut is checked.
        weight: What the user says that the loss of a chunk is a mean over.
    """

    def __init__(
        self,
        trainer: Any,
        pipeline: Pipeline,
        cuts_methods: bool,
        check: bool,
        weight: Callable[[Any], Any] | None = None,
    ) -> None:
        self.trainer, self.pipeline, self.cuts_methods = trainer, pipeline, cuts_methods
        self.precision = MixedPrecision(pipeline, trainer.accelerator)
        self._check, self._weight, self._dispatcher = check, weight, pipeline._dispatcher

    def count_chunks(self, inputs: Any) -> int:
        """Into how many the pipeline would cut this batch, by its rows or in slices."""
        engine, slicer = self.pipeline._engine, self._dispatcher.slicer
        if slicer.may_slice(inputs) and (slices := engine.exclusively(lambda: slicer.pieces_in(inputs))):
            return slices
        if not self.cuts_methods and self._dispatcher.checked_calls.checker.has_uncut_calls:
            return 1
        try:
            batch = self._dispatcher.checked_calls.batch(inputs, self.pipeline.model, is_call=False)
            return len(next(batch.readings()).pieces.rows)
        except (TypeError, ValueError):
            return 1

    def pieces_of(self, inputs: Any) -> list[Any]:
        """The chunks that a collator has made, or else the batch alone."""
        if not has_chunks(inputs):
            return [inputs]
        return cut(inputs, 1, main_input=getattr(self.pipeline.model, "main_input_name", None)).chunks

    def call(self, request: Request) -> Any:
        """As the trainer would."""
        with self.trainer.compute_loss_context_manager():
            method = getattr(view_of(self.trainer, request.attributes), request.method)
            return method(self.pipeline.model, self._joined(request.inputs), **request.options)

    def train_together(self, requests: Sequence[Request], factors: Sequence[Tensor]) -> list[Tensor]:
        engine, passes = self.pipeline._engine, self._passes(requests)
        with self.precision.around_step():
            return engine.exclusively(lambda: loop.train(engine, passes, factors, self._shared()))

    def evaluate_together(self, requests: Sequence[Request]) -> list[Any]:
        engine, passes, home = self.pipeline._engine, self._passes(requests), self.trainer.args.device
        with self.precision.around_step():
            return engine.exclusively(
                lambda: engine.links.move_all(loop.evaluate(engine, passes, self._shared()), home)
            )

    def train_in_chunks(self, request: Request, factor: Tensor) -> Tensor:
        function, batch = self._pass(request)
        weight = self._weight and partial(_of_inputs, self._weight)
        with self.precision.around_step():
            scaling = Scaling(scaler=_Factor(factor))
            return self._dispatcher.step(batch, function, weight, scaling, self._check).loss

    def evaluate_in_chunks(self, request: Request) -> Any:
        function, batch = self._pass(request)
        weight = self._weight and partial(_of_call, self._weight)
        with self.precision.around_step():
            call = partial(function, self.pipeline.model)
            result = self._dispatcher.call((batch,), {}, self._check, call, weight)
        return self.pipeline._engine.links.move_all(result, self.trainer.args.device)

    def _shared(self) -> Shared:
        """All batches see the trainer's containers, and a hook on any of its models may fill one."""
        trainer = self.trainer
        containers = {name: value for name, value in vars(trainer).items() if isinstance(value, dict | list)}
        modules = {name: value for name, value in vars(trainer).items() if isinstance(value, nn.Module)}
        named = {"the trainer": trainer, **modules, **other_models(trainer)}
        return Shared(partial(type(trainer).compute_loss, **named), containers)

    def _joined(self, inputs: Any) -> Any:
        """A collator's chunks, for a `training_step` that needs their loss before it calls `backward`."""
        return inputs if (marked := unwrapped(inputs)) is inputs else concatenate(self.pieces_of(marked), 0)

    def _passes(self, requests: Sequence[Request]) -> list[loop.Pass]:
        batches, attributes = trl.with_references(self.trainer, [request.inputs for request in requests])
        return [
            self._pass(request._replace(inputs=inputs, attributes={**request.attributes, **attributes}))
            for request, inputs in zip(requests, batches, strict=True)
        ]

    def _pass(self, request: Request) -> loop.Pass:
        trainer, batch = self.trainer, {"inputs": unwrapped(request.inputs)}
        batch |= {name: Whole(x) if isinstance(x, list) else x for name, x in request.options.items()}
        # Calls are told apart by the functions and settings that this binds, so it binds the method's code.
        code = getattr(type(trainer), request.method)
        return loop.Pass(
            partial(self._in_chunk, request.method, dict(request.attributes), code, trainer), batch
        )

    def _in_chunk(
        self,
        method: str,
        attributes: Mapping[str, Any],
        code: object,
        trainer: Any,
        model: nn.Module,
        batch: Any,
    ) -> Any:
        options = dict(batch)
        inputs = copy.copy(options.pop("inputs"))  # `compute_loss` pops the labels
        if self._dispatcher.checked_calls.checker.is_checking:
            attributes = {**attributes, "log": _discard}
        with self.precision.around_chunk():
            return self.call(Request(method, inputs, options, attributes))


def unwrapped(inputs: Any) -> Any:
    return inputs[MARKED] if isinstance(inputs, Mapping) and MARKED in inputs else inputs


class _Factor(NamedTuple):
    """Multiplies a step's gradient as a gradient scaler does."""

    factor: Tensor

    def scale(self, tensor: Tensor) -> Tensor:
        return tensor * self.factor.to(tensor.device)


def _of_inputs(weight: Callable[[Any], Any], chunk: Any) -> Any:
    return weight(chunk["inputs"])


def _of_call(weight: Callable[[Any], Any], chunk: Any) -> Any:
    return _of_inputs(weight, chunk[0][0])


def _discard(*_: object, **__: object) -> None:
    pass
