"""What a function can name, found without running any code of the user's."""

from __future__ import annotations

import dis
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import nn

from pipehelper._warn import is_ours
from pipehelper.batch.containers import attributes

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


class Names(NamedTuple):
    """What some code, with the functions defined inside it, refers to.

    Attributes:
        variables: The global variables that it reads or writes.
        keys: The attributes that it reads, and its strings, which may be keys of a dictionary.
    """

    variables: tuple[str, ...]
    keys: tuple[str, ...]


@lru_cache(maxsize=1024)
def names_in(code: CodeType) -> Names:
    variables, keys = [], ["__wrapped__"]
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"):
            variables.append(instruction.argval)
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            keys.append(instruction.argval)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            variables += names_in(constant).variables
            keys += names_in(constant).keys
        elif isinstance(constant, str):
            keys.append(constant)
    return Names(tuple(dict.fromkeys(variables)), tuple(dict.fromkeys(keys)))


def bound_values(function: FunctionType) -> list[Any]:
    """What it closes over, its defaults and its attributes."""
    found = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable is not assigned yet.
            found.append(cell.cell_contents)
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return [*found, *defaults, *vars(function).values()]


def global_values(function: FunctionType) -> list[Any]:
    scope = function.__globals__
    return [scope[name] for name in names_in(function.__code__).variables if name in scope]


def is_installed(function: FunctionType) -> bool:
    """Whether it belongs to Python, to an installed package or to us, and not to the user's program."""
    file = function.__code__.co_filename
    is_library = "site-packages" in file or "dist-packages" in file or file.startswith(_STANDARD_LIBRARY)
    return is_library or is_ours(function.__code__)


def method_of(owner: Any, name: str) -> FunctionType | None:
    """The Python function that the class of `owner` has under that name, be it a method or a property."""
    for base in type(owner).__mro__:
        if name in vars(base):
            found = vars(base)[name]
            if isinstance(found, (staticmethod, classmethod)):
                found = found.__func__
            elif isinstance(found, property):
                found = found.fget
            return found if isinstance(found, FunctionType) else None
    return None


def call_of(owner: Any) -> FunctionType | None:
    """The function that a call of an object runs."""
    return method_of(owner, "forward" if isinstance(owner, nn.Module) else "__call__")


def variables_of(function: Any) -> list[Any]:
    """The objects that `function`, and the functions that it wraps, can name. Each is listed once.

    They are closure cells and their contents, bound and callable objects, the arguments of partials,
    defaults, and the global variables that the code names. Python's modules, classes and functions are left
    out. So are the global variables of installed packages, which are not the user's.
    """
    found, pending = [], [function]
    seen: dict[int, Any] = {}
    while pending:
        value = pending.pop()
        if id(value) in seen or isinstance(value, (ModuleType, type)):
            continue
        seen[id(value)] = value
        if not isinstance(value, (FunctionType, MethodType, BuiltinFunctionType, partial)):
            found.append(value)
        pending.extend(_named_by(value))
    return [value for value in found if value is not None]


def _named_by(value: Any) -> Iterator[Any]:
    if isinstance(value, partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, MethodType):
        yield value.__self__
        yield from _with_methods(value.__func__, value.__self__)
    elif isinstance(value, BuiltinFunctionType):  # such as the `append` of a list
        yield value.__self__
    elif isinstance(value, FunctionType):
        yield from (*(value.__closure__ or ()), *bound_values(value))
        yield from () if is_installed(value) else global_values(value)
    elif callable(value) and not isinstance(value, nn.Module):
        yield attributes(value).get("__wrapped__")
        yield from _with_methods(call_of(value), value)
    elif isinstance(value, nn.Module) and next(value.children(), None) is None:  # such as a criterion
        yield from _with_methods(call_of(value), value)


def _with_methods(function: Any, owner: Any) -> list[Any]:
    """A method, and the functions that it reaches through `self`."""
    found, own = [function], attributes(owner)
    for each in found:
        for key in names_in(each.__code__).keys if isinstance(each, FunctionType) else ():
            named = own.get(key) if key in own else method_of(owner, key)
            if callable(named) and all(named is not other for other in found):
                found.append(named)
    return found
