"""`register_type`: the public way to teach the walk over batches a new type."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn

from pipehelper.batch.containers import Recipe, add_recipe

T = TypeVar("T")


def register_type(
    cls: type[T],
    *,
    rows: Callable[[T], int | Sequence[float] | None] | None = None,
    cut: Callable[[T, int, int], Any] | None = None,
    join: Callable[[list[T]], T] | None = None,
    recognize: Callable[[Mapping[Any, Any], nn.Module], T | None] | None = None,
    caveat: str | None = None,
) -> None:
    """Let instances of `cls` and of its subclasses be part of a batch, a layer's arguments or an output.

    The tensors in their attributes then move between devices as those of a dataclass do. Registering a class
    again replaces what was said of it.

    Args:
        cls: Any class other than a tensor, a module or one of Python's own containers.
        rows: `rows(x)` is its number of rows. It may instead list the size of each row, and chunks then get
            about equal sums. None stands for an object that fits a batch of any number of rows.
        cut: `cut(x, start, stop)` is what a chunk of those rows gets. It must leave `x` as it is.
        join: `join(parts)` makes one output of the chunks' outputs.
        recognize: For a mapping that only its keys give away. `recognize(mapping, model)` is shown each
            mapping of a batch, and returns None or a `cls` that describes it. `cut` then returns a dict of
            the entries that need special care. Other entries are cut as usual, and a chunk does without one
            that `cut` returns for the whole batch but not for its rows.
        caveat: If cutting such a mapping is right for some models only, a sentence that says for which. It is
            then cut only where `check=True` finds the same result, and a warning quotes this otherwise.

    Raises:
        TypeError: `cls` is no such class, or something is no function.
        ValueError: An argument is given without one that it needs.
    """
    if not isinstance(cls, type) or issubclass(cls, (Tensor, nn.Module)) or cls.__module__ == "builtins":
        raise TypeError(
            f"register_type takes a class that holds tensors, not {cls!r}. For a dict with certain keys, "
            "register a class that describes it, with recognize=."
        )
    for name, function in {"rows": rows, "cut": cut, "join": join, "recognize": recognize}.items():
        if function is not None and not callable(function):
            raise TypeError(f"{name} must be a function, not {type(function).__name__}.")
    if (rows is None) != (cut is None) or (recognize is not None and cut is None):
        raise ValueError(f"A {cls.__name__} can be cut only with both rows= and cut=. Pass the two together.")
    if caveat is not None and (recognize is None or not isinstance(caveat, str)):
        raise ValueError("caveat is a sentence about mappings that are recognized. Pass recognize= with it.")
    add_recipe(cls, Recipe(rows, cut, join, recognize, caveat))
