"""Finding out, on a short row, whether slices give the plain model's result, and by which method."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from pipehelper import _torch
from pipehelper.batch import describe, map_tensors, named_leaves
from pipehelper.batch.containers import is_cache
from pipehelper.calls.sliced import SlicedCall, parts_of
from pipehelper.check.blind_spots import blind_spots_noted
from pipehelper.check.examination import TooLarge, failures_as
from pipehelper.check.lockstep import LockstepScheduler
from pipehelper.check.outcome import Digest, are_close
from pipehelper.check.rounding import without_rounding
from pipehelper.check.short_row import Traits
from pipehelper.check.subjects import Differs
from pipehelper.check.thresholds import thresholds_noted
from pipehelper.check.trial import Reference, Trial, copy_of
from pipehelper.loss.weights import has_count
from pipehelper.runtime.engine import Engine
from pipehelper.slices.checkpointing import checkpointing_off
from pipehelper.slices.layout import Attention
from pipehelper.slices.method import Method, Scoring, Threshold
from pipehelper.slices.tokens import CACHES, MAIN_INPUTS, CannotSlice, Tokens

_DIFFERS = (
    "Slicing a short row changes {}, as it does where attention is bidirectional or a layer is recurrent."
)
_PADDING = "So can padding on the left, where eager attention looks ahead from it or positions skip it."


@dataclass(frozen=True)
class Target:
    """A function that calls a causal model with keyword arguments.

    Attributes:
        function: That function.
        decoder: The module inside it that holds the layers.
        ignores_padding: Whether nobody reads what the cache holds for padding, as in `generate`.
    """

    function: Callable[..., Any]
    decoder: nn.Module
    ignores_padding: bool = False


def cache_name(module: nn.Module) -> str | None:
    """The argument under which a model of transformers takes its cache."""
    parameters = inspect.signature(type(module).forward).parameters
    return next((name for name in CACHES if name in parameters), None)


def is_decoder(module: nn.Module) -> bool:
    """Whether it takes tokens and a cache."""
    parameters = inspect.signature(type(module).forward).parameters
    return cache_name(module) is not None and any(name in parameters for name in MAIN_INPUTS)


def find_method(engine: Engine, target: Target, tokens: Tokens, cache: Any, traits: Traits) -> Method:
    """`tokens` are some rows of a call that has these `traits`. Raises `CannotSlice`."""
    from pipehelper.slices.cache import windows_of

    decoder, kwargs = target.decoder, traits.short_row(tokens)
    config, name = vars(decoder)["config"], cache_name(decoder)
    assert name is not None
    if cache is not None:
        kwargs[name] = cache
    with short_trial(engine) as trial:
        if trial.engine.installation.refresh():
            raise CannotSlice("Its layers are compiled, and each slice has another shape.")
        if any(module.training and vars(module).get("layerdrop") for module in decoder.modules()):
            raise CannotSlice("It skips layers at random, and all slices of a row must pass the same ones.")
        width = getattr(config.get_text_config(decoder=True), "hidden_size", 1)
        attention = Attention(engine.spread(decoder).layer_parameters / (2 * width), windows_of(config))
        return _Search(trial, target, kwargs, traits).best(Method(config, name, attention))


def check_positions(engine: Engine, decoder: nn.Module, tokens: Tokens, traits: Traits, last: int) -> None:
    """Raises `CannotSlice` if early tokens get other keys in a call whose positions reach `last`.

    Some rotary embeddings stretch with the longest position of a call, which an early slice does not have.
    """
    from pipehelper.slices.cache import SliceCache

    name, length = cache_name(decoder), traits.length
    if (
        name is None
        or "position_ids" not in inspect.signature(type(decoder).forward).parameters
        or last < length
    ):
        return
    inputs = {
        key: x[[0, 0]] for key, x in traits.short_row(tokens).items() if key in MAIN_INPUTS and x is not None
    }

    def keys_of_first_row(kwargs: dict[str, Any]) -> list[Tensor]:
        found = []

        def update(keys: Tensor, values: Tensor, _: int) -> tuple[Tensor, Tensor]:
            found.append(keys[0])
            return keys, values

        decoder(**kwargs, **{name: SliceCache(0, update), "use_cache": True})
        return found

    with torch.no_grad(), checkpointing_off(engine.model, engine.plan), short_trial(engine) as trial:
        starts = (torch.tensor([[0], [second]], device="cpu") for second in (0, last + 1 - length))
        batches = [inputs | {"position_ids": x + torch.arange(length, device="cpu")} for x in starts]
        short, long = (trial.reference(keys_of_first_row, batch) for batch in batches)
    # Nothing that comes before the first keys depends on the second row, not even the rounding.
    for path, keys in short.outcome.outputs.items():
        if not are_close(long.outcome.outputs[path], keys, short.tolerance if path[0] else 0.0):
            raise CannotSlice(f"Its positions depend on the length of the row, at {last + 1:,} tokens.")


@contextmanager
def short_trial(engine: Engine) -> Iterator[Trial]:
    try:
        with (
            _torch.hooks_suspended(engine.model.parameters()),  # they may keep a record of the gradients
            Trial(engine, LockstepScheduler(engine.plan), ()) as trial,
            _as_cause("On a short row it raises"),
        ):
            yield trial
    except TooLarge:
        raise CannotSlice("There is no room to check it on a short row.") from None


@contextmanager
def _as_cause(beginning: str) -> Iterator[None]:
    try:
        with failures_as(beginning, CannotSlice):
            yield
    except Differs as difference:
        raise CannotSlice(str(difference)) from None


def _with_own_cache(kwargs: dict[str, Any]) -> dict[str, Any]:
    """A trial's copy of a batch shares the tensors in a cache, and even an empty one may have a counter."""
    return {name: copy.deepcopy(value) if name in CACHES else value for name, value in kwargs.items()}


class _Search:
    """Tries each method on the short row in `kwargs`."""

    def __init__(self, trial: Trial, target: Target, kwargs: dict[str, Any], traits: Traits) -> None:
        self._trial, self._target, self._kwargs, self._traits = trial, target, kwargs, traits
        self._returns_cache = False
        self._blind_spots: list[str] = []
        self._thresholds: set[Threshold] = set()

    def best(self, base: Method) -> Method:
        trial, traits, kwargs = self._trial, self._traits, self._kwargs
        reference = trial.reference(partial(self._plain, base), kwargs, bool(trial.engine.plan.recomputed))
        if reference.hooks_keep_features:
            raise CannotSlice("A forward hook keeps tensors for later, and would get those of each slice.")
        if any(drawn.numel() > 1 for drawn, _ in reference.noise.draws.values()):
            raise CannotSlice("It draws random numbers for the whole row.")
        if self._blind_spots:
            raise CannotSlice(self._blind_spots[0])
        sizes = {
            path[1:]: x.shape[1]
            for path, x in reference.outcome.outputs.items()
            if isinstance(x, Digest) and x.shape[1:]
        }
        base = replace(
            base,
            returns_cache=self._returns_cache,
            fills_cache=self._returns_cache or base.cache_name in kwargs,
            kept=frozenset(path for path, size in sizes.items() if size == kwargs.get("logits_to_keep")),
            shifted=frozenset(path for path, size in sizes.items() if size == traits.length - 1),
            thresholds=frozenset(self._thresholds),
        )
        scorings = [*[Scoring.SUM] * has_count(kwargs), Scoring.SHIFTED]
        scorings += [Scoring.UNSHIFTED] * (kwargs.get("labels") is not None)
        separations = [True] * (traits.is_packed and not base.fills_cache) + [False]
        cause = ""
        for replaces in (True, False):
            for separates, scoring in product(separations, scorings):
                method = replace(
                    base, replaces_attention=replaces, separates_documents=separates, scoring=scoring
                )
                try:
                    name = self._difference(method, reference)
                except CannotSlice as error:
                    cause = str(error)
                    break
                if name is None:
                    return method
                cause = self._explained(name)
        raise CannotSlice(cause)

    def _plain(self, base: Method, kwargs: dict[str, Any]) -> Any:
        model = self._trial.engine.model
        with (
            blind_spots_noted(model, self._target.decoder, self._blind_spots),
            thresholds_noted(model, self._traits.length, base.attention.windows, self._thresholds),
        ):
            kwargs = _with_own_cache(kwargs)
            output = self._target.function(**kwargs)
        self._returns_cache = any(is_cache(type(leaf)) for _, leaf in named_leaves(output))
        return self._visible(output, kwargs)

    def _difference(self, method: Method, reference: Reference) -> str | None:
        trial, function = self._trial, self._target.function

        def run() -> Any:
            kwargs = _with_own_cache(copy_of(self._kwargs))
            tokens = Tokens.of(kwargs)
            parts = parts_of(tokens, self._traits.rows)
            call = SlicedCall(
                function, method.scoring, method, parts, method.slices(parts, 3, self._traits.cuts)
            )
            return trial.backward(self._visible(call.outputs(trial.engine, tokens.cache), kwargs))

        with _as_cause("In slices it raises"):
            outcome = trial.outcome(run)
        if (name := trial.engine.facts.auxiliary_loss()) is not None:  # it may pass for rounding
            raise CannotSlice(f"Its {name} is a loss over the whole row.")
        outcome = without_rounding(outcome, reference.outcome, reference.tolerance)
        return trial.difference(outcome, reference, is_call=True)

    def _visible(self, output: Any, kwargs: dict[str, Any]) -> Any:
        """All that the caller could read afterwards."""
        given = [kwargs[name] for name in CACHES if kwargs.get(name) is not None and not self._returns_cache]
        output, mask = {"output": output, "cache": given}, kwargs.get("attention_mask")
        if mask is None or not self._target.ignores_padding:
            return output
        return map_tensors(
            lambda x: x * mask[:, None, -x.shape[2] :, None].to(x) if x.dim() == 4 else x, output, caches=True
        )

    def _explained(self, name: str) -> str:
        name = name.replace(describe(("output",), "output"), "the output")
        if self._traits.pads_left or self._traits.inner_pad is not None:
            return f"{_DIFFERS.format(name)} {_PADDING}"
        return _DIFFERS.format(name)
