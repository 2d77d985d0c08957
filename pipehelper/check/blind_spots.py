"""Signs, on a short row, that a long one may be treated otherwise. No comparison of results shows these."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pipehelper import _torch
from pipehelper.batch import leaves
from pipehelper.batch.tree import SCALARS
from pipehelper.loss.tracing import CLASSIFICATION_LOSSES, ignored_by
from pipehelper.slices.tokens import IGNORED, CannotSlice

Hooks = dict[int, Callable[..., Any]]


@contextmanager
def blind_spots_noted(model: nn.Module, decoder: nn.Module, causes: list[str]) -> Iterator[None]:
    """The block for a plain call of the model. What speaks against slices is added to `causes`."""
    modules, grad = list(model.modules()), torch.is_grad_enabled()
    with (
        torch.inference_mode(False),  # whose tensors do not count the writes to them
        torch.set_grad_enabled(grad),
        _hooks_watched(model, decoder, causes),
        _WatchLosses(causes),
    ):
        yield
    if list(model.modules()) != modules:
        raise CannotSlice("It replaces some of its modules for a short row, and would for a slice.")


def exact_settings(model: nn.Module) -> Hashable:
    """What `settings_of` leaves out, and a length may depend on: configurations, and active adapters."""
    values = [x for config in configs_of(model) for x in leaves(vars(config)) if type(x) in SCALARS]
    lists = (x for module in model.modules() for x in vars(module).values() if type(x) is list)
    return repr(values), frozenset(repr(x) for x in lists if x and type(x[0]) is str)


def configs_of(model: nn.Module) -> list[Any]:
    found = [vars(module).get("config") for module in model.modules()]
    return [
        config for config in {id(each): each for each in found}.values() if hasattr(config, "get_text_config")
    ]


@contextmanager
def _hooks_watched(model: nn.Module, decoder: nn.Module, causes: list[str]) -> Iterator[None]:
    """A hook that edits the tokens from the hundredth on does nothing to a short row, nor to most slices."""
    originals: dict[int, tuple[Hooks, Callable[..., Any]]] = {}

    def watch_all(*_: object) -> None:
        for name, module in model.named_modules():
            for table in _torch.registries(module)[2]:
                for key in table.keys() - originals.keys():
                    originals[key] = table, table[key]
                    table[key] = partial(_run_hook, table[key], name or "the model", causes)

    watch_all()
    try:
        with decoder.register_forward_pre_hook(watch_all):  # peft adds hooks for the time of a call
            yield
    finally:
        for key, (table, hook) in originals.items():
            if key in table:
                table[key] = hook


def _run_hook(hook: Callable[..., Any], name: str, causes: list[str], module: nn.Module, *given: Any) -> Any:
    before, count = _contents(given), len(leaves(given))
    result = hook(module, *given)
    is_changed = _contents(given).keys() != before.keys() or len(leaves(given)) != count
    if is_changed or not _contents(result).keys() <= before.keys():
        causes.append(f"A forward hook edits a call, and may do so by a token's position: that of {name}.")
    return result


def _contents(tree: Any) -> dict[Hashable, Any]:
    """The values keep the ids in the keys from being reused."""
    return {(id(x), isinstance(x, Tensor) and _torch.version(x)): x for x in leaves(tree) if x is not None}


class _WatchLosses(TorchFunctionMode):
    """Slices are weighted by how many labels they have, whichever those are."""

    def __init__(self, causes: list[str]) -> None:
        self._causes = causes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in CLASSIFICATION_LOSSES and (
            kwargs.get("weight") is not None or ignored_by(kwargs) != IGNORED
        ):
            self._causes.append("Its loss counts some labels more than others.")
        return func(*args, **kwargs)
