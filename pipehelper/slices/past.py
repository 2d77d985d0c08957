"""How a slice's layers get at the keys and values of the slices before it.

There are two ways. Any model that uses a cache can get them from the cache's `update`. But a layer that calls
`scaled_dot_product_attention` is better left to think that its slice is the whole row, with no mask. That
call is then replaced with `attention.attend`.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from pipehelper import _torch
from pipehelper.batch import tensors
from pipehelper.runtime.context import Anchor, LayerCall, LayerHook, Proceed
from pipehelper.runtime.layers.device_mode import auto_device
from pipehelper.runtime.layers.shortcuts import OwnMode
from pipehelper.runtime.memory.links import Links
from pipehelper.slices.attention import attend
from pipehelper.slices.masks import Band
from pipehelper.slices.store import Store
from pipehelper.slices.tokens import CannotSlice

_OTHER_ATTENTION = "Its attention is no plain call of scaled_dot_product_attention."


class PastFromCache(LayerHook):
    """For the slice that follows `start` tokens of the sequence in `store`."""

    def __init__(self, store: Store, start: int) -> None:
        self._store, self._start = store, start
        self._grad, self.updates = torch.is_grad_enabled(), 0

    def update(self, keys: Tensor, values: Tensor, index: int) -> tuple[Tensor, Tensor]:
        """That of the slice's cache."""
        if torch.is_grad_enabled() != self._grad:
            raise CannotSlice("Its attention runs without gradients at first, as in a reentrant checkpoint.")
        self.updates += 1
        return self._past_and_present(keys, values, index)

    def _past_and_present(self, keys: Tensor, values: Tensor, index: int) -> tuple[Tensor, Tensor]:
        extend = partial(self._store.extend, start=self._start)
        return extend(("keys", index), keys), extend(("values", index), values)

    def run_layer(self, proceed: Proceed, call: LayerCall) -> Any:
        before, output = self.updates, proceed(call)
        if self.updates > before and not call.is_replay:
            with auto_device(False):
                hidden = next((each for each in tensors(output) if each.requires_grad), None)
                call.context.anchor = None if hidden is None else Anchor.at(hidden)
        return output


class PastInAttention(PastFromCache):
    """`fills_cache` says that the caller wants the keys and values as the cache was given them."""

    def __init__(self, store: Store, start: int, length: int, links: Links, fills_cache: bool) -> None:
        super().__init__(store, start)
        self._shape, self._links, self._fills_cache = (1, length, start + length), links, fills_cache
        self._masks: dict[int, tuple[Tensor, Band]] = {}
        self._bands: dict[str, Band] = {}  # by layer
        self._biases: dict[tuple[Band, torch.device, torch.dtype], Tensor] = {}  # of the present turn
        self._stored: dict[int, tuple[Tensor, Tensor]] = {}  # by the present layer, each with its past
        self._layer, self._calls, self._awaits_attention = "", 0, False

    def _past_and_present(self, keys: Tensor, values: Tensor, index: int) -> tuple[Tensor, Tensor]:
        self._awaits_attention = True
        if self._fills_cache:
            wholes = super()._past_and_present(keys, values, index)
            for present, whole in zip((keys, values), wholes, strict=True):
                self._stored[id(present)] = present, whole
        return keys, values

    def before_layer(self, call: LayerCall) -> None:
        if call.layer.stages:  # before the copies begin, so that the mask stays behind
            take = partial(self._take_mask, call.layer.name)
            call.args, call.kwargs = tuple(map(take, call.args)), {k: take(x) for k, x in call.kwargs.items()}

    def run_layer(self, proceed: Proceed, call: LayerCall) -> Any:
        return super().run_layer(partial(self._run, proceed), call) if call.layer.stages else proceed(call)

    def before_turn(self) -> None:
        self._biases.clear()

    def after_forward(self) -> None:
        self._biases.clear()
        self._masks.clear()

    def after_backward(self) -> None:
        self._biases.clear()

    def _take_mask(self, layer: str, value: Any) -> Any:
        if not (isinstance(value, Tensor) and value.dtype == torch.bool and value.shape[1:] == self._shape):
            return value
        if id(value) not in self._masks:
            self._masks[id(value)] = value, Band(value)
        self._bands[layer] = self._masks[id(value)][1]
        return None

    def _run(self, proceed: Proceed, call: LayerCall) -> Any:
        self._layer, self._calls = call.layer.name, 0
        try:
            with _ReplaceAttention(self._attend):
                output = proceed(call)
            if self._awaits_attention:
                raise CannotSlice(_OTHER_ATTENTION)
            return output
        finally:
            self._stored, self._awaits_attention = {}, False

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        band = self._bands.get(self._layer)
        is_own_slice = query.dim() == 4 and query.shape[-2] == key.shape[-2] == self._shape[1]
        if attn_mask is not None or not (is_causal and is_own_slice) or (band is None and self._start):
            raise CannotSlice(_OTHER_ATTENTION)
        self._calls, self._awaits_attention = self._calls + 1, False
        query, key, value = _cast(query), self._with_past(_cast(key), 0), self._with_past(_cast(value), 1)
        if band is None:
            options = {"scale": scale, "enable_gqa": enable_gqa}
            return scaled_dot_product_attention(query, key, value, None, dropout_p, True, **options)  # type: ignore[arg-type]
        return attend(
            query, key, value, band, partial(self._bias, band, query.new_empty(0)), dropout_p, scale
        )

    def _with_past(self, present: Tensor, operand: int) -> Tensor:
        if id(present) in self._stored:
            return self._stored[id(present)][1]
        return self._store.extend((operand, self._layer, self._calls), present, self._start)

    def _bias(self, band: Band, like: Tensor) -> Tensor:
        if (key := (band, like.device, like.dtype)) not in self._biases:
            with _torch.no_function_modes():
                self._biases[key] = band.bias(like, self._links)
        return self._biases[key]


class _ReplaceAttention(OwnMode):
    def __init__(self, replacement: Callable[..., Tensor]) -> None:
        self._replacement = replacement

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._replacement if func is scaled_dot_product_attention else func)(*args, **(kwargs or {}))


def _cast(tensor: Tensor) -> Tensor:
    """As autocast would. Left to that, each slice would cast, and save, all of its past again."""
    kind = tensor.device.type
    is_cast = torch.is_autocast_enabled(kind) and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype(kind)) if is_cast else tensor
