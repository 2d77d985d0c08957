"""Guess, without running it, in which order a module's forward uses its attributes.

Registration order misleads: many models register last what they use first. Their source is a better guide.
A wrong guess costs copies between devices, never correctness.
"""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Iterator, Sequence
from types import CodeType

from torch import nn

Path = tuple[str, ...]  # `self.a.b` is ("a", "b")

_LOOP: Path = ()  # an empty path marks the end of a loop in a list of paths
_NO_USE = {"dtype", "device", "shape"}  # reading these computes nothing


def mentions(module: nn.Module) -> tuple[Path, ...]:
    """The attributes of `self` that the module's forward uses, in order, those of its methods included."""
    kind: type = type(module)  # not the instance's forward, which a pipeline may have wrapped
    return _mentions(kind)


@functools.lru_cache(maxsize=512)
def _mentions(kind: type) -> tuple[Path, ...]:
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
            for path in _read(code):
                yield path
                if len(path) == 1:
                    yield from _follow(kind, path[0], seen)
            return


def _read(code: CodeType) -> list[Path]:
    try:
        source = inspect.getsource(code)
        tree = ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
    except (OSError, SyntaxError):  # there is no source, as at a prompt, so use the bytecode's names
        return [path for name in code.co_names for path in ((name,), _LOOP)]
    return list(_paths(tree, code.co_varnames[0]))


def _paths(node: ast.AST, self_name: str) -> Iterator[Path]:
    """Walk in the order of execution: arguments before the call, a comprehension's source before its item."""
    root, path = node, _LOOP
    while isinstance(root, ast.Attribute):
        path, root = (root.attr, *path), root.value
    match root:
        case ast.Name(id=name) | ast.Call(func=ast.Name(id="super" as name)) if name in (self_name, "super"):
            if path and path[-1] not in _NO_USE:
                yield path
            return
        case ast.Compare(ops=[ast.Is() | ast.IsNot()]):
            return
        case ast.Call():
            steps: list[ast.AST] = [*root.args, *root.keywords, root.func]
        case ast.ListComp() | ast.GeneratorExp():
            steps = [*root.generators, root.elt]
        case _:
            steps = list(ast.iter_child_nodes(root))
    for step in steps:
        yield from _paths(step, self_name)
    if isinstance(root, ast.For | ast.While | ast.ListComp | ast.GeneratorExp):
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


def walks(module: nn.Module, name: str) -> bool:
    """Whether the forward goes through several entries of a dict, and does not only pick one."""
    paths = mentions(module)
    uses = [index for index, path in enumerate(paths) if path[:1] == (name,)]
    return len(uses) > 1 or any(
        paths[index][1:] in (("values",), ("items",)) or paths[index + 1 : index + 2] == (_LOOP,)
        for index in uses
    )


def share_a_loop(module: nn.Module, one: str, other: str) -> bool:
    """Whether the forward mentions both lists on the way to the end of one loop."""
    met: set[str] = set()
    for path in mentions(module):
        if path == _LOOP:
            if {one, other} <= met:
                return True
            met.clear()
        else:
            met.add(path[0])
    return False
