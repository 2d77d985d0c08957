"""Guess, without running it, in which order a module's forward uses its attributes.

Registration order misleads: many models register last what they use first. The bytecode is a better witness,
and is there even where the source is not. A wrong guess costs copies between devices, never correctness.
"""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Iterator, Sequence
from types import CodeType

from torch import nn

Path = tuple[str, ...]  # `self.a.b` is ("a", "b")

_LOOP: Path = ()  # stands among the paths where a loop ends
_LOOK_UPS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_NO_USE = {"dtype", "device", "shape", "config"}  # reading these computes nothing


@functools.lru_cache(maxsize=512)
def mentions(kind: type) -> tuple[Path, ...]:
    """The attributes of `self` that the class's forward mentions, in order, those of its methods included."""
    return tuple(_follow(kind, "forward", set()))


def _follow(kind: type, method: str, seen: set[CodeType]) -> Iterator[Path]:
    """Read the first definition of `method` not read yet; so `super().forward` leads on to the next."""
    for base in kind.__mro__:
        if base is nn.Module:
            return
        function = vars(base).get(method)
        function = function.fget if isinstance(function, property) else function
        code = getattr(inspect.unwrap(function), "__code__", None) if inspect.isfunction(function) else None
        if code is not None and code.co_argcount and code not in seen:
            seen.add(code)
            for path in _paths(code, code.co_varnames[0]):
                yield path
                if len(path) == 1:
                    yield from _follow(kind, path[0], seen)
            return


def _paths(code: CodeType, self_name: str) -> Iterator[Path]:
    path: Path | None = None
    instructions = list(dis.get_instructions(code))
    loop_ends = {step.argval for step in instructions if step.opname == "FOR_ITER"}
    for step in instructions:
        if step.opname == "EXTENDED_ARG":
            continue
        if step.opname in _LOOK_UPS and (path is not None or step.argval == "forward"):
            path = (*(path or ()), step.argval)
            continue
        if path and path[-1] not in _NO_USE:
            yield path
        # Newer Pythons load two variables in one instruction.
        loaded = step.argval[-1] if isinstance(step.argval, tuple) and "FAST" in step.opname else step.argval
        is_variable = "LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF"
        path = () if is_variable and loaded == self_name else None
        if step.offset in loop_ends:
            yield _LOOP
        if isinstance(step.argval, CodeType):
            yield from _paths(step.argval, self_name)
            yield _LOOP


def in_order_of_use(names: Sequence[str], paths: Sequence[Path]) -> list[str]:
    """Sort attribute names by first mention. One never mentioned follows the one registered before it."""
    first: dict[str, int] = {}
    for position, path in enumerate(paths):
        if path:
            first.setdefault(path[0], position)
    ranks, rank = {}, -1
    for name in names:
        ranks[name] = rank = first.get(name, rank)
    return sorted(names, key=ranks.__getitem__)


def share_a_loop(kind: type, one: str, other: str) -> bool:
    """Whether the forward mentions both lists on the way to the end of one loop."""
    met: set[str] = set()
    for path in mentions(kind):
        if path == _LOOP:
            if {one, other} <= met:
                return True
            met.clear()
        else:
            met.add(path[0])
    return False
