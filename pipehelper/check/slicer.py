"""Deciding which calls to slice. Each kind is checked once, on a short row."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pipehelper import _torch
from pipehelper.batch import Chunks, Cut, leaves, named_leaves
from pipehelper.batch.containers import is_cache
from pipehelper.batch.markers import Marker
from pipehelper.batch.rows import even_rows, main_source, sources
from pipehelper.calls import inference, whole
from pipehelper.calls.sliced import SlicedCall, SlicedStep, cause_of, parts_of
from pipehelper.calls.training import ComputeLoss, PreparedStep, Scaling, default_loss
from pipehelper.check.around import NEEDS_GRAPH, AroundSlices, StepAroundSlices, code_of
from pipehelper.check.blind_spots import exact_settings
from pipehelper.check.short_row import SHORTEST, Traits
from pipehelper.check.siblings import watch_siblings
from pipehelper.check.slicing import Target, cache_name, check_positions, find_method, is_decoder
from pipehelper.check.verdicts import settings_of
from pipehelper.loss.counts import find_labels, holds_classes, weigh
from pipehelper.loss.weights import Weights
from pipehelper.placement import default_chunks
from pipehelper.placement.solve.slices import default_slices
from pipehelper.runtime.engine import Engine
from pipehelper.runtime.state.carried import CarriedState
from pipehelper.schedules.traits import traits as traits_of
from pipehelper.slices.method import Method
from pipehelper.slices.tokens import IGNORED, CannotSlice, Tokens

_MOST_VERDICTS = 64
_NO_DECODER = "It has no causal model of transformers that takes a cache of keys and values."


@dataclass
class _Verdict:
    """`method` serves calls whose last position is at most `safe`. Those from `unsafe` on have `cause`."""

    method: Method | None = None
    cause: str = ""
    safe: float = -1
    unsafe: float = math.inf

    def method_for(self, length: int, last: int) -> Method:
        """For rows of so many tokens, whose positions reach `last`. Raises `CannotSlice`."""
        if self.method is None or last >= self.unsafe:
            raise CannotSlice(self.cause)
        if crossed := [(x.value, x.name) for x in self.method.thresholds if x.is_crossed_at(length)]:
            value, name = min(crossed)
            raise CannotSlice(f"It treats a row otherwise beyond its {name}, which is {value:,}.")
        return self.method


class Slicer:
    """For one pipeline. Its methods give up, and mostly say why, where a call should not be sliced."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._verdicts: dict[Hashable, _Verdict] = {}
        models = [
            m for m in engine.installation.holders() if hasattr(vars(m).get("config"), "get_text_config")
        ]
        has_encoder = any(getattr(model.config, "is_encoder_decoder", False) for model in models)
        self._decoders = [] if has_encoder else list(filter(is_decoder, models))
        self._decoder_of: dict[nn.Module, nn.Module | None] = {}
        self._need_graph: set[object] = set()  # the code of such functions

    def call(
        self,
        engine: Engine,
        module: nn.Module,
        function: Callable[..., Any],
        args: Any,
        kwargs: Any,
        is_prompt: bool = False,
    ) -> Any:
        """The result of `function`, which is a call of `module`, or else `NotImplemented`.

        `engine` is the pipeline's, or that of a trial under way.
        """
        batch = args, kwargs
        rows, count = self._counts(module, batch)
        if count == 1 or _has_markers(batch) or (decoder := self._decoder(module)) is None:
            return NotImplemented
        try:
            tokens = Tokens.of(by_name(module, args, kwargs))
            parts = parts_of(tokens, rows)
            method, kind = self.method_for_call(module, function, parts, tokens.cache, is_prompt)
        except CannotSlice as error:
            if module is decoder or not self._may_run_whole(module, rows, batch):
                self._report(str(error), len(rows))
                return NotImplemented
            run = partial(whole.run, engine, lambda _: function(*args, **kwargs), None, within=module)
            return inference.send_home(engine, run(AroundSlices(self.call).inner_calls(engine)), batch)
        slices = method.slices(parts, self._for_each_part(count, rows, parts))
        try:
            output = SlicedCall(function, kind, method, parts, slices).outputs(engine, tokens.cache)
        except (CannotSlice, CarriedState) as error:
            self._give_up(kind, error)
            return NotImplemented
        watch_siblings(output, engine.warnings)
        return output

    def call_around(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """The same for any function that calls the model. It runs whole, and the model's calls are sliced."""
        engine, batch = self._engine, (args, kwargs)
        rows, count = self._counts(engine.model, batch)
        if count == 1 or _has_markers(batch) or self._needs_graph(function):
            return NotImplemented
        if not self._may_run_whole(engine.model, rows, batch):
            return NotImplemented
        code = self._around(function)
        run = partial(code.run, lambda given: function(*given[0], **given[1]))
        return inference.send_home(engine, whole.run(engine, run, batch, code.inner_calls(engine)), batch)

    def step(
        self,
        batch: Any,
        cut: Callable[[], Cut],
        compute_loss: ComputeLoss,
        weight: Callable[[Any], Any] | None,
        scaling: Scaling,
        is_checked: bool,
    ) -> PreparedStep | None:
        """For `forward_backward`. `cut` gives the batch in chunks of rows."""
        model = self._engine.model
        if self._counts(model, batch)[1] == 1 or self._decoder(model) is None:
            return None
        if self._needs_graph(compute_loss):
            return None
        try:
            pieces = cut()
        except (TypeError, ValueError):
            return None  # the check may find a way, and without it the step will raise this again
        if (count := self._counts(model, batch, pieces)[1]) == 1:
            return None
        cause = "A compute_loss is called for whole rows, so it is sliced only if the batch is one chunk."
        if compute_loss is default_loss and all(isinstance(chunk, Mapping) for chunk in pieces.chunks):
            try:
                return self._own_loss(pieces, count, weight, is_checked)
            except CannotSlice as error:
                cause = str(error)
        if len(pieces.rows) > 1:
            self._report(cause, len(pieces.rows), only_if_asked=compute_loss is not default_loss)
        elif (total := self._weight_of(pieces, weight, scaling)) and self._has_sliced_decoder(model, batch):
            return StepAroundSlices(pieces, Weights([total], total), new=partial(self._around, compute_loss))
        return None

    def pieces_in(self, batch: Any) -> int:
        """Into how many chunks the model's calls on this batch would be sliced. It is 0 if they would not."""
        model = self._engine.model
        rows, count = self._counts(model, batch)
        return len(rows) * count if count > 1 and self._has_sliced_decoder(model, batch, quietly=True) else 0

    def may_slice(self, batch: Any) -> bool:
        """A quick look, before any check."""
        return bool(self._decoders) and self._counts(self._engine.model, batch)[1] > 1

    def method_for_call(
        self,
        module: nn.Module,
        function: Callable[..., Any],
        parts: Sequence[Tokens],
        cache: Any = None,
        is_prompt: bool = False,
    ) -> tuple[Method, Hashable]:
        """That for a call on these rows, and the key of its verdict. Raises `CannotSlice`."""
        if (decoder := self._innermost(module)) is None:
            raise CannotSlice(_NO_DECODER)
        name = id(module), function is module, is_prompt
        return self._method(Target(function, decoder, is_prompt), name, parts, cache)

    def method_for_own_loss(self, parts: Sequence[Tokens]) -> tuple[Method, Hashable]:
        """The same for a step."""
        model = self._engine.model
        if (decoder := self._innermost(model)) is None:
            raise CannotSlice(_NO_DECODER)
        if any(map(_torch.has_hooks, model.parameters())):
            raise CannotSlice("A hook waits for the gradient of a parameter, and would run for every slice.")
        return self._method(Target(lambda **chunk: default_loss(model, chunk), decoder), "loss", parts, None)

    def _needs_graph(self, function: Callable[..., Any]) -> bool:
        return torch.is_grad_enabled() and code_of(function) in self._need_graph

    def _around(self, function: Callable[..., Any]) -> AroundSlices:
        def give_up() -> None:
            self._need_graph.add(code_of(function))
            self._report(NEEDS_GRAPH, 1)

        return AroundSlices(self.call, give_up)

    def _own_loss(self, pieces: Cut, count: int, weight: Any, is_checked: bool) -> SlicedStep | None:
        parts = [part for chunk in pieces.chunks for part in parts_of(Tokens.of(chunk))]
        if not any((scored := part.scored(shifted=True)) is not None and scored.any() for part in parts):
            return None  # there is nothing to do, or the ordinary step knows what to say
        method, kind = self.method_for_own_loss(parts)
        count = self._for_each_part(count, pieces.rows, parts)
        give_up = partial(self._give_up, kind)
        return SlicedStep(
            pieces, weight, kind=kind, method=method, count=count, is_checked=is_checked, give_up=give_up
        )

    def _method(
        self, target: Target, kind: Hashable, parts: Sequence[Tokens], cache: Any
    ) -> tuple[Method, Hashable]:
        """The method for this call, and the key of its verdict. Raises `CannotSlice`."""
        config = vars(target.decoder)["config"].get_text_config(decoder=True)
        engine, traits = self._engine, Traits.of(parts, cache, getattr(config, "pad_token_id", None))
        casts = tuple(torch.is_autocast_enabled(device.type) for device in engine.plan.devices)
        settings = settings_of(engine.model, ()), exact_settings(engine.model)
        key = kind, traits, torch.is_grad_enabled(), casts, settings
        longest = max(parts, key=lambda part: part.length)
        if (verdict := self._verdicts.get(key)) is None:
            try:
                verdict = _Verdict(find_method(engine, target, longest, cache, traits))
            except CannotSlice as error:
                verdict = _Verdict(None, str(error))
            self._remember(key, verdict)
        last = max(part.last_position for part in parts)
        # The model's last position comes first, so that rows which keep growing are not each checked.
        for position in ((getattr(config, "max_position_embeddings", None) or 0) - 1, last):
            if verdict.method is not None and verdict.safe < last <= position < verdict.unsafe:
                try:
                    check_positions(engine, target.decoder, longest, traits, position)
                    verdict.safe = position
                except CannotSlice as error:
                    verdict.unsafe, verdict.cause = position, str(error)
        return verdict.method_for(longest.length, last), key

    def _has_sliced_decoder(self, module: nn.Module, batch: Any, quietly: bool = False) -> bool:
        """Whether the decoder could slice these tokens. Its real call is checked when it comes."""
        main, decoder = _main_input(batch), self._decoder(module)
        if main is None or decoder is None:
            return False
        tokens = Tokens({"input_ids" if holds_classes(main) else "inputs_embeds": main[:1].detach()})
        try:
            self._method(Target(decoder, decoder), (id(decoder), "alone"), [tokens], None)
        except CannotSlice as error:
            self._report(str(error), 1, only_if_asked=quietly)
            return False
        return True

    def _counts(self, module: nn.Module, batch: Any, pieces: Cut | None = None) -> tuple[list[int], int]:
        """The rows of each chunk, and the slices that each should have."""
        plan = self._engine.plan
        if plan.slices == 1:
            return [], 1
        if not self._decoders:
            self._report(_NO_DECODER, 1, only_if_asked=True)
        decoder = self._decoder(module)
        if decoder is None or (main := _main_input(batch if pieces is None else pieces.chunks[0])) is None:
            return [], 1
        spread, length = self._engine.spread(decoder), main.shape[1]
        work = (len(main) if pieces is None else sum(pieces.rows)) * length * spread.layer_parameters
        workers = self._engine.spread(module).workers
        rows = pieces.rows if pieces else even_rows(len(main), plan.chunks or default_chunks(work, workers))
        is_meant_serial = traits_of(plan.schedule).is_serial or (plan.chunks == 1 and "chunks" in plan._given)
        return rows, plan.slices or (
            1 if is_meant_serial else default_slices(work, length, len(rows), workers)
        )

    def _for_each_part(self, count: int, rows: Sequence[int], parts: Sequence[Tokens]) -> int:
        """Packed rows go one by one, so by default they need fewer slices than their chunks would."""
        return self._engine.plan.slices or max(1, count * len(rows) // len(parts))

    def _decoder(self, module: nn.Module) -> nn.Module | None:
        """That of `module`, if slices were asked for or could overlap."""
        decoder, engine = self._innermost(module), self._engine
        is_wanted = decoder is not None and (engine.plan.slices or len(engine.spread(module).workers) > 1)
        return decoder if is_wanted else None

    def _innermost(self, module: nn.Module) -> nn.Module | None:
        """The innermost module in `module` that takes tokens and a cache."""
        if module not in self._decoder_of:
            inside = [each for each in module.modules() if each in self._decoders]
            self._decoder_of[module] = inside[-1] if inside else None
        return self._decoder_of[module]

    def _may_run_whole(self, module: nn.Module, rows: Sequence[int], batch: Any) -> bool:
        """The code around the decoder then overlaps nothing, so by default that is only for a lone chunk."""
        is_wanted = len(rows) == 1 or self._engine.plan.slices is not None
        has_cache = any(is_cache(type(leaf)) for leaf in leaves(batch))
        return is_wanted and not has_cache and self._has_sliced_decoder(module, batch)

    def _weight_of(self, pieces: Cut, weight: Callable[[Any], Any] | None, scaling: Scaling) -> float:
        """That of a batch whose loss is taken whole. It is 0 if it matters, and only a probe could tell."""
        batch = pieces.chunks[0]
        if weight is not None or (count := find_labels(batch)) is None:
            return weigh([batch], weight)[0] if weight else float(pieces.rows[0])
        total, main = float(count(batch)), _main_input(batch)
        labels = dict(named_leaves(batch))[count.path]
        if main is None or labels.shape != main.shape[:2] or count.path[-1] != "labels":
            return total
        first = float((labels[:, 0] != IGNORED).sum())  # a causal loss does not score these
        if first and (scaling.normalizer is not None or scaling.replicas is not None):
            self._report("It is unknown whether its loss scores the first label of a row. Pass weight=.", 1)
            return 0.0
        return total - first

    def _give_up(self, key: Hashable, error: CannotSlice | CarriedState) -> None:
        self._remember(key, _Verdict(None, cause_of(error)))
        self._report(cause_of(error), 1)

    def _remember(self, key: Hashable, verdict: _Verdict) -> None:
        self._verdicts[key] = verdict
        if len(self._verdicts) > _MOST_VERDICTS:
            del self._verdicts[next(iter(self._verdicts))]

    def _report(self, cause: str, chunks: int, only_if_asked: bool = False) -> None:
        plan = self._engine.plan
        if plan.slices or not (only_if_asked or chunks >= len(plan.devices)):
            self._engine.warnings.fallback(
                ("slices", cause.partition(":")[0]),
                f"The model's rows are not sliced along the sequence, so long ones overlap little. {cause} "
                "Pass slices=1 to say that this is meant.",
            )


def _main_input(batch: Any) -> Tensor | None:
    """The batch's tokens or their embeddings, if it has enough of them."""
    found = list(sources(batch))
    embedded = next((each for each in found if each.path[-1:] == ("inputs_embeds",)), None)
    if (source := embedded or main_source(found, "input_ids")) is None or source.dim:
        return None
    if isinstance(main := source.value, Chunks):
        return _main_input(main.pieces[0])
    is_text = isinstance(main, Tensor) and (
        main.dim() == 3 if embedded else main.dim() == 2 and holds_classes(main)
    )
    return main if is_text and len(main) and main.shape[1] >= SHORTEST else None


def _has_markers(batch: Any) -> bool:
    return any(isinstance(leaf, Marker) for leaf in leaves(batch))


def by_name(module: nn.Module, args: Any, kwargs: Any) -> dict[str, Any]:
    """The arguments of a call that can pass a cache on, all as keywords."""
    _, *parameters = inspect.signature(type(module).forward).parameters.values()
    names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD] or ["input_ids"]
    if len(args) > len(names) or not (cache_name(module) or any(x.kind is x.VAR_KEYWORD for x in parameters)):
        raise CannotSlice("It takes no cache.")
    return dict(zip(names, args, strict=False)) | kwargs
