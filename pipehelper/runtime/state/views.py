"""Each chunk's own view of an attribute that calls change, with a record of how the chunk used it.

A chunk reads what it last wrote itself. Before that it inherits what the earlier chunks left, as in a loop.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from pipehelper import _torch
from pipehelper.batch import tensors
from pipehelper.runtime.config import Layer
from pipehelper.runtime.context import ChunkContext, thread
from pipehelper.runtime.state.carried import has_rows_first
from pipehelper.runtime.state.descriptors import stored
from pipehelper.runtime.state.tables import are_equal
from pipehelper.runtime.state.walk import Attribute

Visit = tuple[int, int]
"""How often a chunk has been in its present stage, and that stage. Later visits mostly compare as greater."""


@dataclass(frozen=True)
class Rule:
    """How the chunks of a step share one attribute.

    Attributes:
        home: The layer that holds it, if any.
        is_private: Whether each chunk has a value of its own. Otherwise all use the same one, in order.
        is_put_back: Whether each chunk leaves it as the step found it.
        is_glanced_at: Whether chunks only ask if what they inherit is None, so that any value will do.
        is_joined: Whether the chunks' values are joined after the step, where they hold the rows.
        carries_rows: Whether chunks leave their rows in it, which no other may read.
        is_partial: Whether it holds a floating-point result that is one chunk's alone.
    """

    home: Layer | None
    is_private: bool = True
    is_put_back: bool = False
    is_glanced_at: bool = False
    is_joined: bool = False
    carries_rows: bool = False
    is_partial: bool = False


@dataclass(eq=False, slots=True)
class Write:
    value: Any
    visit: Visit = (0, 0)

    def equals(self, other: Write) -> bool:
        return are_equal(self.value, other.value)


class History:
    """One attribute during one step.

    Attributes:
        runs_alone: Whether the chunks run one at a time, so that they can use the real attribute.
        start: What the step found there.
        views: Those of the chunks, in a loop's order.
        latest: What was last stored in the real attribute.
        is_spoilt: Whether it was written past the descriptor, or used by chunks out of their order.
    """

    def __init__(self, attribute: Attribute, rule: Rule, runs_alone: bool) -> None:
        self.attribute, self.rule, self.runs_alone = attribute, rule, runs_alone
        self.owner = attribute.owner()
        self.latest = stored(self.owner, attribute.key)
        self.start = Write(self.latest)
        self.views: list[View] = []
        self.is_spoilt = False
        self.last_user = 0
        self.lock = threading.Lock()

    def left_for(self, number: int) -> Write:
        """What the chunks before this one have left so far."""
        for index in range(number - 1, -1, -1):
            if (write := self.views[index].own) is not None:
                return write
        return self.start

    def agrees_with_a_loop(self) -> bool:
        """Once all chunks have run: whether each found what it would have found in a loop over them."""
        if self.is_spoilt or any(view.wrote_in_backward for view in self.views):
            return False
        if not self.rule.is_private:
            return not any(view.read_in_backward for view in self.views)
        return are_equal(stored(self.owner, self.attribute.key), self.latest) and all(
            view.could_not_tell(write, self.left_for(view.number))
            for view in self.views
            for write in view.inherited
        )


class View:
    """Only its chunk's thread changes it.

    Attributes:
        own: The chunk's latest write in its forward pass.
        inherited: The writes of others that it read before it had any, each with the visit that first did.
        visits: Those in which it read or wrote.
        read_elsewhere: Whether code outside the attribute's layer read it.
        wrote_elsewhere: Or wrote it.
        read_in_backward: Whether its backward pass read it, other than in a replay that had it rewound.
        wrote_in_backward: Whether that pass wrote it, other than in the replay of a layer.
        took_rows: Whether it inherited an earlier call's rows.
    """

    def __init__(self, history: History, rows: int) -> None:
        self.history, self.number, self.rows = history, len(history.views), rows
        self.own: Write | None = None
        self.inherited: dict[Write, Visit] = {}
        self.visits: set[Visit] = set()
        self.read_elsewhere = self.wrote_elsewhere = self.read_in_backward = self.wrote_in_backward = False
        self.took_rows = self._is_retired = self._used_inheritance = False
        self._replayed: Write | None = None
        history.views.append(self)

    def read(self, real: Any) -> Any:
        history, context = self.history, thread.context
        assert context is not None
        if _is_backward(context):
            self.read_in_backward |= not self._is_rewound(context)
            return self.peek(real)
        visit = self._note_visit(context)
        self.read_elsewhere |= context.layer is not history.rule.home
        if history.runs_alone and not are_equal(real, history.latest):
            history.is_spoilt = True
        if (write := self.own) is None:
            self.inherited.setdefault(write := self._inheritance(), visit)
            is_filled = isinstance(write.value, Tensor | tuple | list) and not history.is_spoilt
            self.took_rows |= history.rule.carries_rows and is_filled
            if history.rule.is_glanced_at and type(write.value) is Tensor:
                return _Inherited.of(write.value, self)
        return write.value if history.rule.is_private and not history.runs_alone else real

    def could_not_tell(self, inherited: Write, due: Write) -> bool:
        """Whether it is the same to this chunk that it read `inherited`, where a loop would give `due`."""
        if self.history.rule.is_glanced_at and not self._used_inheritance and inherited.value is not None:
            return due.value is not None
        return inherited.equals(due)

    def peek(self, real: Any) -> Any:
        """What `read` would give, without counting as a read."""
        history, context = self.history, thread.context
        assert context is not None
        if _is_backward(context):
            if self._is_rewound(context):
                return real
            if self._replayed is not None:
                return self._replayed.value
        if history.runs_alone or not history.rule.is_private:
            return real
        return (self.own or self._inheritance()).value

    def write(self, value: Any, store: Callable[[Any], None]) -> None:
        history, context = self.history, thread.context
        assert context is not None
        if not _is_backward(context):
            self.own = Write(value, self._note_visit(context))
            self.wrote_elsewhere |= context.layer is not history.rule.home
        elif self._is_rewound(context):
            store(value)
            return
        else:
            self._replayed = Write(value)
            if context.layer is not None:  # a replay leaves no trace
                return
            self.wrote_in_backward = True
        with history.lock:
            store(value)
            history.latest = value

    def retire(self) -> None:
        """The chunk is done. Free the value of the one before it, which may be as large as an activation."""
        self._is_retired, self._replayed = True, None
        before = self.history.views[self.number - 1]
        if not (self.number and self.own and before.own and before._is_retired):
            return
        value = before.own.value
        is_needed = self.history.rule.is_joined and has_rows_first(value, before.rows)
        if (
            isinstance(value, Tensor | list | dict)
            and not is_needed
            and value is not self.history.start.value
        ):
            before.own.value = object()

    def _inheritance(self) -> Write:
        history = self.history
        return history.start if history.rule.is_put_back else history.left_for(self.number)

    def _is_rewound(self, context: ChunkContext) -> bool:
        """Whether this is a replay of the module's own layer, which has its attributes as they were."""
        history = self.history
        is_home = context.layer is not None and context.layer is history.rule.home
        return is_home and isinstance(history.owner, nn.Module)

    def _note_visit(self, context: ChunkContext) -> Visit:
        history = self.history
        if not history.rule.is_private:
            if self.number < history.last_user:  # `|=` could undo another thread's write
                history.is_spoilt = True
            history.last_user = self.number
        self.visits.add(visit := visit_of(context))
        return visit


class _Inherited(Tensor):
    """A tensor that tells its chunk's view of any use."""

    view_of_chunk: View

    @classmethod
    def of(cls, tensor: Tensor, view: View) -> _Inherited:
        with _torch.no_function_modes():
            inherited = tensor.as_subclass(cls)
        inherited.view_of_chunk = view
        return inherited

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in tensors((args, kwargs)):
            if isinstance(tensor, cls):
                tensor.view_of_chunk._used_inheritance = True
        return nn.Parameter.__torch_function__(
            func, types, args, kwargs or {}
        )  # its results are plain tensors


def visit_of(context: ChunkContext) -> Visit:
    assert context.cursor is not None
    return context.cursor.visits.count(context.cursor.stage), context.cursor.stage


def _is_backward(context: ChunkContext) -> bool:
    return context.cursor is None or _torch.in_backward()
