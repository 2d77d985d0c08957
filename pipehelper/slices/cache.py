"""The caches of transformers: the one that a slice is given, and the one that its caller gets back.

This imports transformers, so it is itself imported only once a model of that library is to be sliced.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer

from pipehelper.runtime.context import thread
from pipehelper.slices.store import Store
from pipehelper.slices.tokens import CannotSlice

Update = Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]
"""Takes a layer's new keys, its new values and its index, and returns those that it should attend to."""


class SliceCache(Cache):
    """Tells the model that `past` tokens came before. It holds no tensors, so a replay can copy it.

    `in_document` says that those are counted from the start of a packed document, and not of the row.
    """

    def __init__(self, past: int, update: Update, in_document: bool = False) -> None:
        super().__init__(layers=[])
        self._past, self._update, self._in_document = past, update, in_document
        self._added: dict[int, int] = {}

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        self._added[layer_idx] = keys.shape[-2]
        return self._update(keys, values, layer_idx)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        layer = None if thread.context is None else thread.context.layer
        if self._in_document and layer is not None:
            raise CannotSlice("Its layers count tokens from the start of a row, across packed documents.")
        return self._past + self._added.get(layer_idx, 0)

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.get_seq_length(layer_idx) + query_length, 0  # a sliding window is left to the mask

    def __bool__(self) -> bool:
        return True

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise CannotSlice("Its layers keep a recurrent state, or something else that is no keys and values.")

    has_previous_state = update_conv_state = update_recurrent_state = update_compressed_states = _refuse
    get_conv_state = get_recurrent_state = get_compression_tail = update_indexer = _refuse


def windows_of(config: Any) -> list[float]:
    """The most keys that each layer attends to."""
    layers = DynamicCache(config=config).layers
    return [getattr(layer, "sliding_window", math.inf) for layer in layers] or [math.inf]


def filled(cache: Any, config: Any, stores: Sequence[Store], output: Tensor | None) -> Any:
    """`cache`, or a new one, as one call on all the tokens would have left it. It empties the stores.

    There is a store for each part of the rows. `output` is for `Entry.whole`.
    """
    cache = DynamicCache(config=config) if cache is None else cache
    for index in sorted(key[1] for key in stores[0].entries if isinstance(key, tuple) and key[0] == "keys"):
        keys, values = (
            _joined([store.entries.pop((name, index)).whole(output) for store in stores])
            for name in ("keys", "values")
        )
        layer = cache.layers[index] if index < len(cache.layers) else None
        if type(layer) is DynamicLayer and not cache.offloading:  # its `update` would make a second copy
            layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
        else:
            cache.update(keys, values, index)
    return cache


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))
