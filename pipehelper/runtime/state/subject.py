"""What a step tells the code that looks after the model's state."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import nn

from pipehelper.runtime.config import Layer


class Shared(NamedTuple):
    """What the chunks of a step share, beside the model.

    Attributes:
        code: A function that names whatever they do. It is only read, never called.
        containers: Lists and dicts in which no chunk should leave a tensor for a later turn, by name.
    """

    code: Callable[..., Any]
    containers: Mapping[str, Any]


class Subject(NamedTuple):
    """The model, and how a step calls it.

    Attributes:
        model: The model.
        layers: Its layers, and its outer modules with weights.
        declared: The patterns of the names that the user calls harmless.
        rows: Those of each chunk.
        is_compiled: Whether any layer is, so that neither its reads nor its writes can be seen.
        shared: What else the chunks have in common.
    """

    model: nn.Module
    layers: Sequence[tuple[nn.Module, Layer]]
    declared: Sequence[str]
    rows: Sequence[int]
    is_compiled: bool
    shared: Shared

    @property
    def is_cut(self) -> bool:
        return len(self.rows) > 1

    def homes(self) -> dict[str, Layer]:
        """For the name of each module inside a layer, that layer."""
        inside = {m: layer for module, layer in self.layers if not layer.is_outer for m in module.modules()}
        return {name: inside[module] for name, module in self.model.named_modules() if module in inside}


def is_declared(name: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern of `harmless_state` matches the name, or that of something above it."""
    return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for pattern in patterns)
