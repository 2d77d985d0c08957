"""Giving a whole batch and its chunks the same random numbers.

Dropout is turned off, module by module. Other draws, such as a diffusion loss's noise, are recorded in the
whole run, and each chunk is then given its own rows of them.
"""

from __future__ import annotations

import inspect
import pickle
import random
import sys
from collections import Counter
from collections.abc import Container, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from pipehelper import _torch
from pipehelper._warn import is_ours
from pipehelper.loss.candidates import ClassWeights
from pipehelper.loss.tracing import CLASSIFICATION_LOSSES, ignored_by
from pipehelper.placement.devices import CPU
from pipehelper.runtime.context import ChunkContext, thread
from pipehelper.runtime.layers import generators


class Rows(NamedTuple):
    """Those from `start` up to `stop`, of `total`."""

    start: int = 0
    stop: int = 1
    total: int = 1

    @classmethod
    def of_chunk(cls, index: int, rows: Sequence[int]) -> Rows:
        return cls(sum(rows[:index]), sum(rows[: index + 1]), sum(rows))


@dataclass
class Noise:
    """The draws of one run.

    Attributes:
        draws: By function and by the number of its earlier calls: what it returned, and `_bounds` for that.
        calls: How often each function was called.
        to_silence: The modules that are in training mode and made a draw which is better turned off.
        suspects: Those in training mode that ran right after a draw from Python or NumPy, and may have made it.
        is_unmatched: Whether some run has drawn other numbers than these, so that it proves nothing.
        has_single_draws: Whether it drew from Python or NumPy, or a lone number outside the modules. That
            may choose a branch, and a trial sees only one.
    """

    draws: dict[tuple[Any, int], tuple[Tensor, Hashable]] = field(default_factory=dict)
    calls: Counter[Any] = field(default_factory=Counter)
    to_silence: set[nn.Module] = field(default_factory=set)
    suspects: set[nn.Module] = field(default_factory=set)
    is_unmatched: bool = False
    has_single_draws: bool = False


class PythonGenerators:
    """Python's and NumPy's default generators, and those among `others`, as they are now."""

    def __init__(self, others: Sequence[Any]) -> None:
        self._generators: list[Any] = [random, *(each for each in others if isinstance(each, random.Random))]
        if (numpy := sys.modules.get("numpy.random")) is not None:
            kinds = numpy.RandomState | numpy.Generator
            self._generators += [numpy, *(each for each in others if isinstance(each, kinds))]
        self._states = self._latest = list(map(_state_of, self._generators))

    def have_moved(self) -> bool:
        """Since they were last restored, or this was last asked."""
        before, self._latest = self._latest, list(map(_state_of, self._generators))
        return pickle.dumps(before) != pickle.dumps(self._latest)

    def restore(self) -> None:
        self._latest = self._states
        for generator, state in zip(self._generators, self._states, strict=True):
            if setter := getattr(generator, "setstate", None) or getattr(generator, "set_state", None):
                setter(state)
            else:
                generator.bit_generator.state = state


def _state_of(generator: Any) -> Any:
    getter = getattr(generator, "getstate", None) or getattr(generator, "get_state", None)
    return getter() if getter else generator.bit_generator.state


class _OneContext(TorchFunctionMode):
    """Sees only the calls of the chunk or the whole run that entered it, and counts them."""

    def __init__(self, noise: Noise) -> None:
        self._noise, self._context, self._calls = noise, thread.context, Counter[Any]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if is_dynamo_compiling() or (context := thread.context) is None or context is not self._context:
            return result
        if getattr(func, "__name__", "") != "__get__" and not _torch.in_backward():
            self._calls[func] += 1
            with _torch.no_function_modes():
                self._saw(context, (func, self._calls[func]), args, kwargs or {}, result)
        return result

    def _saw(self, context: ChunkContext, key: tuple[Any, int], args: Any, kwargs: Any, result: Any) -> None:
        raise NotImplementedError


class Record(_OneContext):
    """It also notes the `dtypes` that are computed in, and the `class_weights` of losses.

    Args:
        noise: Where to record.
        devices: Those whose generators may be used.
        recomputed: The names of the layers that a step recomputes.
        python: Given these, it finds out which modules draw from them, which is slow.
    """

    def __init__(
        self,
        noise: Noise,
        devices: Iterable[torch.device],
        recomputed: Container[str],
        python: PythonGenerators | None,
    ) -> None:
        super().__init__(noise)
        noise.calls, self._recomputed = self._calls, recomputed
        self._states = {device: generators.get_state(device) for device in devices}
        self._python = python
        self.dtypes: set[torch.dtype] = set()
        self.class_weights: set[tuple[ClassWeights, int]] = set()

    def _saw(self, context: ChunkContext, key: tuple[Any, int], args: Any, kwargs: Any, result: Any) -> None:
        first = result[0] if isinstance(result, tuple | list) and result else result
        if not isinstance(first, Tensor):
            return
        self.dtypes.add(first.dtype)
        if key[0] in CLASSIFICATION_LOSSES and kwargs.get("weight") is not None:
            self.class_weights.add((ClassWeights.of(kwargs["weight"]), ignored_by(kwargs)))
        if self._python is not None and self._python.have_moved():
            self._noise.suspects |= _if_training(_calling_module())
        if not (any([self._has_moved(CPU), self._has_moved(first.device)]) or kwargs.get("generator")):
            return
        layer = context.layer
        self._noise.has_single_draws |= first.numel() == 1 and _calling_module() is None
        is_replayed = context.in_checkpoint() or (layer is not None and layer.name in self._recomputed)
        if first is result and not result.requires_grad and not is_replayed:
            self._noise.draws[key] = result.clone(), _bounds(args, kwargs, result)
            if layer is None and "dropout" not in key[0].__name__:
                return
        else:
            self._noise.is_unmatched = True
        self._noise.to_silence |= _if_training(_calling_module())

    def _has_moved(self, device: torch.device) -> bool:
        if (before := self._states.get(device)) is None:
            return False
        self._states[device] = generators.get_state(device)
        return not torch.equal(before, self._states[device])


def _if_training(module: nn.Module | None) -> set[nn.Module]:
    return {module} if module is not None and module.training else set()


def _calling_module() -> nn.Module | None:
    frame = inspect.currentframe()
    while (frame := frame and frame.f_back) is not None:
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        if is_method and isinstance(module := frame.f_locals.get("self"), nn.Module):
            return module
        if frame.f_code.co_name == "outcome" and is_ours(frame.f_code):
            break  # the modules further out have called the pipeline, and are no part of this run
    return None


class Replay(_OneContext):
    """Overwrites the result of each draw with `rows` of the recorded one."""

    def __init__(self, noise: Noise, rows: Rows) -> None:
        super().__init__(noise)
        self._rows = rows

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        noise = self._noise  # a loop over the rows makes fewer draws in a chunk, and so gets the wrong ones
        noise.is_unmatched |= any(
            self._calls[function] != noise.calls[function] for function, _ in noise.draws
        )

    def _saw(self, context: ChunkContext, key: tuple[Any, int], args: Any, kwargs: Any, result: Any) -> None:
        if key not in self._noise.draws:
            return
        whole, bounds = self._noise.draws[key]
        part = _part_of(whole, result.shape, self._rows)
        if part is None or result.requires_grad or bounds != _bounds(args, kwargs, result):
            self._noise.is_unmatched = True
        else:
            result.copy_(context.config.links.move(part, result.device))


def _bounds(args: Any, kwargs: Any, result: Tensor) -> Hashable:
    """What limits a draw of integers. Indexes of the whole batch's rows would be out of a chunk's range."""
    if result.is_floating_point():
        return None
    given = (*args, *kwargs.values())
    choices = [x.shape[-1:] for x in given if isinstance(x, Tensor) and x.shape != result.shape]
    return *choices, *(x for x in given if type(x) is int)


def _part_of(whole: Tensor, shape: torch.Size, rows: Rows) -> Tensor | None:
    if whole.dim() != len(shape):
        return None
    for dim, (size, wanted) in enumerate(zip(whole.shape, shape, strict=True)):
        if size != wanted and size * (rows.stop - rows.start) == wanted * rows.total:
            whole = whole.narrow(dim, size * rows.start // rows.total, wanted)
    return whole if whole.shape == shape else None
