"""What the torch functions of chunks that run alone do with the tensors that the model keeps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from pipehelper import _torch
from pipehelper.batch import tensors
from pipehelper.runtime.context import ChunkContext, LayerCall, LayerHook, Proceed, thread
from pipehelper.runtime.layers.device_mode import operands_of
from pipehelper.runtime.state import switches
from pipehelper.runtime.state.views import Visit, visit_of
from pipehelper.runtime.state.walk import Place
from pipehelper.runtime.state.writes import memory_of, written_by

_SAVE_NO_WEIGHT = ("embedding", "embedding_bag")


@dataclass(slots=True)
class Use:
    """How chunks used one block of memory.

    Attributes:
        places: Where the model keeps tensors that lie in it.
        visits: Those in which it was an operand.
        is_written: Whether a function overwrote some of it.
        may_be_saved: Whether a backward pass may need it as it was.
    """

    places: list[Place] = field(default_factory=list)
    visits: set[Visit] = field(default_factory=set)
    is_written: bool = False
    may_be_saved: bool = False


class Operands:
    """The record of some chunks. It holds the tensors in `places`, so that no other gets their memory.

    Attributes:
        uses: By block of memory.
        ids: Those of the tensors.
        used: The ids of those that were operands themselves.
        measured: The ids of those whose shape was asked for.
        settings: The different states that PyTorch's switches were seen in, each with a stage that saw it.
    """

    def __init__(self, places: Iterable[Place]) -> None:
        self.held = [(place, place.value) for place in places]
        self.uses: dict[int | None, Use] = defaultdict(Use)
        for place, tensor in self.held:
            self.uses[memory_of(tensor)].places.append(place)
        self.uses = {memory: use for memory, use in self.uses.items() if memory is not None}
        self.used: set[int] = set()
        self.measured: set[int] = set()
        self.settings: list[tuple[switches.Settings, int]] = []
        self.ids = {id(tensor) for _, tensor in self.held}
        self._from_batch: set[int | None] = set()

    def comes_from_batch(self, tensor: Tensor) -> bool:
        return memory_of(tensor) in self._from_batch

    def note_origin(self, found: Iterable[Tensor], is_batch: bool) -> None:
        """A new tensor may have the memory of a freed one, so this has to unmark too."""
        memories = set(map(memory_of, found)) - {None}
        (self._from_batch.update if is_batch else self._from_batch.difference_update)(memories)

    def note_operands(self, operands: Iterable[Tensor], visit: Visit) -> None:
        for tensor in operands:
            if (use := self.uses.get(memory_of(tensor))) is not None:
                use.visits.add(visit)
                self.used |= {id(tensor)} & self.ids

    def note_saved(self, operands: Iterable[Tensor]) -> None:
        for use in filter(None, map(self.uses.get, map(memory_of, operands))):
            use.may_be_saved = True

    def note_settings(self, context: ChunkContext) -> None:
        stage = -1 if context.cursor is None else context.cursor.stage
        if (now := (switches.read(), stage)) not in self.settings:
            self.settings.append(now)


class WatchOperands(LayerHook):
    """It lets go of everything when the forward pass ends. `guard` is shown each function before it runs."""

    def __init__(self, record: Operands, batch: Any, guard: Callable[[Any, Any, Any], None] | None) -> None:
        self._record: Operands | None = record
        self._guard = guard
        self._origins: list[bool] = []
        self._holders = [(x, _torch.holders_of(x)) for _, x in record.held if not isinstance(x, nn.Parameter)]
        record.note_origin(tensors(batch), True)

    def before_layer(self, call: LayerCall) -> None:
        if (record := self._record) is not None and call.layer.stages and not call.is_replay:
            record.note_settings(call.context)
            self._origins = list(map(record.comes_from_batch, tensors((call.args, call.kwargs))))

    def run_layer(self, proceed: Proceed, call: LayerCall) -> Any:
        if (record := self._record) is None or not call.layer.stages or call.is_replay:
            return proceed(call)
        arguments, origins = tensors((call.args, call.kwargs)), self._origins
        for tensor, is_batch in zip(arguments, origins, strict=False):  # they may be copies by now
            record.note_origin([tensor], is_batch)
        output = proceed(call)
        if any(origins):  # a compiled layer or a native kernel hides where its result comes from
            record.note_origin(tensors(output)[:1], True)
        return output

    def before_function(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        record, context = self._record, thread.context
        if record is None or context is None or context.cursor is None:
            return
        if _is_a_look(function):
            record.measured |= set(map(id, args[:1])) & record.ids
            return
        with _torch.no_function_modes():
            if self._guard is not None:
                self._guard(function, args, kwargs)
            record.note_settings(context)
            record.note_operands(operands_of(args, kwargs), visit_of(context))
            for use in filter(None, map(record.uses.get, map(memory_of, written_by(function, args, kwargs)))):
                use.is_written = True

    def after_function(self, function: Callable[..., Any], args: Any, kwargs: Any, result: Any) -> None:
        if (record := self._record) is None:
            return
        with _torch.no_function_modes():
            name, operands = getattr(function, "__name__", ""), operands_of(args, kwargs)
            results = operands_of((result,), {}) or written_by(function, args, kwargs)
            if not results:
                return
            is_differentiable = name not in _SAVE_NO_WEIGHT and any(x.grad_fn is not None for x in results)
            if is_differentiable or _torch.in_custom_function():
                record.note_saved(operands)
            record.note_origin(results, any(map(record.comes_from_batch, _sources(name, operands))))

    def after_forward(self) -> None:
        if (record := self._record) is not None:
            record.note_saved(x for x, holders in self._holders if _torch.holders_of(x) > holders)
        self._record, self._guard, self._holders = None, None, []


def _is_a_look(function: Callable[..., Any]) -> bool:
    """Whether it asks for a shape or the like, which uses no value."""
    return getattr(function, "__name__", "") in ("__get__", "size", "dim", "numel", "__len__")


def _sources(name: str, operands: list[Tensor]) -> list[Tensor]:
    """The operands whose values go into the result. Others only lend a shape, a dtype or a device."""
    if name.endswith("_like") or name.startswith("new_"):
        return []
    return operands[:1] if name == "to" or name.endswith("_as") else operands
