"""Whether a training step on the example will be cut along the sequence, and what that does to its memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from pipehelper.placement.cost.costs import Cost
from pipehelper.placement.solve.chunks import default_chunks
from pipehelper.schedules import Schedule, patterns
from pipehelper.schedules.traits import traits

# The fewest tokens that make a slice worth its turns.
_WORTH_IT_ON_CPU, _WORTH_IT_ON_ACCELERATOR = 128, 256
_DIVIDED = ("kept", "working", "received", "shared", "deferred", "slight", "retained")


def default_slices(work: float, length: int, chunks: int, workers: Sequence[torch.device]) -> int:
    """How many slices to give each of so many chunks of rows. `work` is as for `default_chunks`."""
    if chunks >= 2 * len(workers):
        return 1
    on_cpu = all(device.type == "cpu" for device in workers)
    most = length // (_WORTH_IT_ON_CPU if on_cpu else _WORTH_IT_ON_ACCELERATOR)
    return max(1, min(most, default_chunks(work, workers) // chunks))


def sliced_order(schedule: str, layout: Sequence[int], chunks: int, slices: int) -> Schedule:
    """The turns of a sliced training step. Slices of one size may be taken to go back in any order."""
    kind, placement = traits(schedule), tuple(layout)
    turns = patterns.sliced(placement, [slices] * chunks, kind.is_tuned or kind.splits_backward)
    return patterns.distribute(placement, chunks * slices, turns)


@dataclass(frozen=True)
class Slicing:
    """An example that can be sliced.

    Attributes:
        given: The number of slices, if the caller chose it.
        work: Its tokens, times the parameters of a mean layer.
        length: Of its rows.
        workers: The device of each worker that has a stage.
        keys_per_input: The size of a layer's keys and values beside its input, for a model that has not
            filled a cache on the example.
    """

    given: int | None
    work: float
    length: int
    workers: Sequence[torch.device]
    keys_per_input: float

    def count(self, chunks: int) -> int:
        """The slices of each of so many chunks. A slice has at least two tokens."""
        wanted = self.given or default_slices(self.work, self.length, chunks, self.workers)
        return max(1, min(wanted, self.length // 2))

    def of_one_slice(self, cost: Cost, is_layer: bool, count: int) -> Cost:
        """A chunk's cost with the memory of one of its slices. The work stays that of the chunk."""
        keys = (cost.cached or int(self.keys_per_input * cost.received)) * is_layer
        whole = replace(cost, kept=max(cost.received, cost.kept - keys) if keys else cost.kept)
        share = replace(whole, **{name: getattr(whole, name) // count for name in _DIVIDED})
        # A slice's attention makes a gradient for all the keys and values before it.
        return replace(share, working=share.working + keys, cached=0, stored=keys // count)


def slicing_of(
    model: nn.Module,
    example: Any,
    given: int | None,
    layer_parameters: float,
    workers: Sequence[torch.device],
) -> Slicing | None:
    """None unless the example has labels for a causal model of transformers that keeps no recurrent state.

    Only the pipeline's check on a short row can tell for certain, and that needs the real weights.
    """
    configured = (m for m in model.modules() if hasattr(vars(m).get("config"), "get_text_config"))
    decoder = next(configured, None)
    if decoder is None or not isinstance(example, Mapping) or "labels" not in example:
        return None
    whole, rows = vars(decoder)["config"], example.get("input_ids", example.get("inputs_embeds"))
    config = whole.get_text_config()
    is_causal = hasattr(decoder, "generate") and not getattr(whole, "is_encoder_decoder", False)
    kinds = getattr(config, "layer_types", None) or ()
    is_recurrent = getattr(decoder, "_is_stateful", False) or any(
        "attention" not in kind or "linear" in kind for kind in kinds
    )
    if not is_causal or is_recurrent or not isinstance(rows, Tensor) or rows.dim() < 2:
        return None
    heads = getattr(config, "num_attention_heads", None) or 1
    keys = 2 * (getattr(config, "num_key_value_heads", None) or heads) / heads
    return Slicing(given, len(rows) * rows.shape[1] * layer_parameters, rows.shape[1], workers, keys)
