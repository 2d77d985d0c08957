"""A language model's head and loss, a few hundred tokens at a time, so that their logits never all exist.

The head returns a placeholder. If that reaches `cross_entropy` with no more than casts and views on the way,
PyTorch's `linear_cross_entropy` takes over. Any other use, such as capping, runs the head after all.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipehelper.batch import map_tensors
from pipehelper.runtime.context import LayerCall, LayerHook, Proceed
from pipehelper.runtime.layers.device_mode import auto_device
from pipehelper.runtime.layers.linear import LinearForward

LOGITS_AT_ONCE = 2**26  # 523 tokens of Llama 3, which is enough for a product to run at full speed

_DESCRIBE = frozenset({"__get__", "size", "dim", "numel", "is_floating_point", "is_inference"})
_RESHAPE = frozenset({"float", "view", "reshape", "flatten", "contiguous"})


def large_head(model: nn.Module, tokens: float) -> nn.Linear | None:
    """That of a model of transformers, if chunks with so many scored tokens need less room in pieces."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    if type(head) is not nn.Linear or head.bias is not None or type(head.weight) is not nn.Parameter:
        return None
    is_unpatched = isinstance(getattr(head.forward, "replaced", None), LinearForward)
    is_offered = hasattr(functional, "linear_cross_entropy")  # from torch 2.13 on
    # In pieces, a head that trains needs room for a second gradient.
    least = max(LOGITS_AT_ONCE, head.weight.numel() // 2 * head.weight.requires_grad)
    return head if is_unpatched and is_offered and tokens * head.out_features > least else None


class HeadInPieces(LayerHook):
    """For a chunk of which only the loss is used."""

    def __init__(self, head: nn.Linear) -> None:
        self._head = head

    def run_layer(self, proceed: Proceed, call: LayerCall) -> Any:
        if call.module is not self._head or len(call.args) != 1 or call.args[0].device != call.device:
            return proceed(call)
        x, kind = call.args[0], call.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
        if dtype == torch.float16:  # its gradient would be computed before a scaler keeps it from vanishing
            return proceed(call)
        head = _PutOff(proceed, call, self._head.weight, dtype)
        return _Logits.of(head, head.logits, (*x.shape[:-1], self._head.out_features), dtype)


class _PutOff:
    """One call of the head. Once it `has_run`, the model may have written to its logits."""

    def __init__(self, proceed: Proceed, call: LayerCall, weight: Tensor, dtype: torch.dtype) -> None:
        self._proceed, self.call, self._weight, self._dtype = proceed, call, weight, dtype
        self.has_run = False

    def logits(self) -> Any:
        self.has_run = True
        with auto_device(self.call.context.config.moves):  # PyTorch has turned that off by now
            return self._proceed(self.call)

    def loss(self, targets: Tensor, ignore_index: int, reduction: str) -> Tensor:
        x, device = self.call.args[0].flatten(0, -2).to(self._dtype), self.call.device
        weight = self.call.context.config.parameters.get(self._weight, device, self._dtype)
        rows = max(1, LOGITS_AT_ONCE // len(weight))
        options = nn.LinearCrossEntropyOptions(batch_chunk_size=rows, chunking_method=None)
        with torch.autocast(device.type, enabled=False):
            return functional.linear_cross_entropy(
                x, weight, targets, ignore_index=ignore_index, reduction=reduction, options=options
            )


class _Logits(Tensor):
    """The placeholder. It has the logits' shape, and a single NaN as its memory."""

    _head: _PutOff
    _real: Callable[[], Tensor]

    @classmethod
    def of(cls, head: _PutOff, real: Callable[[], Tensor], shape: Any, dtype: torch.dtype) -> _Logits:
        logits = (
            torch.full((), torch.nan, dtype=dtype, device=head.call.device).expand(shape).as_subclass(cls)
        )
        logits._head, logits._real = head, cache(real)
        return logits

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in _DESCRIBE:
            if not isinstance(answer := super().__torch_function__(func, types, args, kwargs), Tensor):
                return answer
        elif args and isinstance(self := args[0], cls) and not self._head.has_run:
            if name in _RESHAPE:
                like = func(torch.empty(self.shape, dtype=self.dtype, device="meta"), *args[1:], **kwargs)
                if like.shape[-1:] == self.shape[-1:]:  # each token keeps its row
                    return cls.of(
                        self._head, lambda: func(self._real(), *args[1:], **kwargs), like.shape, like.dtype
                    )
            elif func is functional.cross_entropy and self.dim() == 2 and _is_plain(args[1], kwargs):
                return self._head.loss(args[1], kwargs["ignore_index"], kwargs["reduction"]).to(self.dtype)
        given, named = map_tensors(lambda x: x._real() if isinstance(x, cls) else x, (args, kwargs))
        return func(*given, **named)


def _is_plain(targets: Tensor, options: dict[str, Any]) -> bool:
    is_unweighted = all(options[name] is None for name in ("weight", "size_average", "reduce"))
    return (
        is_unweighted
        and not options["label_smoothing"]
        and options["reduction"] != "none"
        and targets.dim() == 1
    )
