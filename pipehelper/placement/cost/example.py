"""The costs of a model's parts: measured on an example where that works, else guessed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pipehelper._warn import warn
from pipehelper.batch import cut
from pipehelper.batch.rows import sources
from pipehelper.placement.cost.costs import Cost
from pipehelper.placement.cost.estimate import estimate
from pipehelper.placement.cost.measure import ComputeLoss, Measurement, measure
from pipehelper.placement.cost.meter import dense_tensors
from pipehelper.placement.discover.parts import Part

_MOST_CHUNKS = 256


class CostEstimator:
    """Answers what the parts cost for a number of chunks, in training or not, measuring each case once.

    Args:
        model: It is not changed.
        parts: Its parts.
        example: A whole batch, or None.
        compute_loss: As for a training step, or None.
        device: Whose kernels to assume.
    """

    def __init__(
        self,
        model: nn.Module,
        parts: Sequence[Part],
        example: Any,
        compute_loss: ComputeLoss | None,
        device: torch.device,
    ) -> None:
        if compute_loss is not None and not callable(compute_loss):
            raise ValueError(
                f"compute_loss must be a function of the model and a chunk, not {compute_loss!r}."
            )
        if compute_loss is not None and example is None:
            raise ValueError("compute_loss is only for measuring an example here; pass example= as well.")
        self._model, self._parts, self._compute_loss, self._device = model, parts, compute_loss, device
        self._example = example
        self._measurements: dict[tuple[int, bool], Measurement] = {}

    @property
    def measures(self) -> bool:
        """Whether there is an example, and the model has not failed on it."""
        return self._example is not None

    def cut(self, chunks: int | Callable[[Tensor], int]) -> list[Any]:
        """The example in at most so many chunks."""
        main_input = getattr(self._model, "main_input_name", None)
        return cut(self._example, chunks, main_input=main_input, model=self._model).chunks

    def tensors(self) -> list[Tensor]:
        """Those of the example that may have rows."""
        return [source.value for source in sources(self._example) if isinstance(source.value, Tensor)]

    def finer(self, chunks: int) -> list[int]:
        """A few larger numbers of chunks to try, up to one for each row."""
        if not self.measures:
            return []
        rows = len(self.cut(_MOST_CHUNKS))
        return sorted({count for power in range(1, 6) if (count := min(rows, chunks * 4**power)) > chunks})

    def measurement(self, chunks: int, training: bool) -> Measurement | None:
        """What the largest chunk shows, or None if nothing can be measured."""
        if self.measures and (chunks, training) not in self._measurements:
            chunk = max(self.cut(chunks), key=_size)
            try:
                found = measure(self._model, self._parts, chunk, self._compute_loss, self._device, training)
            except Exception as error:  # a model may raise anything when its tensors hold no data
                reason = " ".join(f"{type(error).__name__}: {error}".split())[:300]
                warn(f"The example could not be measured ({reason}). The plan counts no activations.")
                self._example = None
            else:
                self._measurements[chunks, training] = found
        return self._measurements[chunks, training] if self.measures else None

    def costs(self, parts: Sequence[Part], chunks: int, training: bool) -> list[Cost]:
        """One for each of `parts`, which are the model's in any order."""
        found = self.measurement(chunks, training)
        return estimate(parts, training) if found is None else [found.costs[part] for part in parts]


def _size(chunk: Any) -> int:
    return sum(tensor.numel() for tensor in dense_tensors(chunk))
