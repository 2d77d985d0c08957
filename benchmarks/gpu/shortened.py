"""A few layers of a large model, so that one card can run them both resident and streamed."""

from __future__ import annotations

from typing import Any

import torch
import transformers as hf
from torch import nn

from benchmarks.gpu.hardware import Hardware
from benchmarks.simulation.models import SHAPES, Tuning, quantise, untuned, with_adapters
from benchmarks.simulation.scripts import Batch
from pipehelper import Pipeline
from pipehelper.placement import make_plan

_LAYERS, _TOY_LAYERS = 8, 4
_LENGTH = 2000
_TOY = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}


def build(hardware: Hardware, name: str, tuning: Tuning) -> nn.Module:
    """The same random weights each time, on the first card."""

    def made(layers: int) -> hf.PreTrainedModel:
        changes = {"num_hidden_layers": layers, "vocab_size": _vocabulary(hardware, name), "use_cache": False}
        with hardware.cards[0]:
            model = untuned(name, **changes, **(_TOY if hardware.is_toy else {}))
        if tuning == "qlora":
            quantise(model, _in_4_bits)
        return model

    torch.manual_seed(0)
    model = made(count := _TOY_LAYERS if hardware.is_toy else _LAYERS)
    if tuning == "qlora":
        # Eight such layers are too small to gain from streaming, and twelve at once too large in bf16.
        model.model.layers.extend(made(count // 2).model.layers)
        model.config.num_hidden_layers = len(model.model.layers)
    if tuning in ("lora", "qlora"):
        return with_adapters(model, init_lora_weights=False)  # or half of the gradients would be zeros
    return model.requires_grad_(tuning == "full").train(tuning == "full")


def batch(hardware: Hardware, name: str, tokens: int) -> Batch:
    shape = (2, 4) if hardware.is_toy else (tokens // _LENGTH, _LENGTH)
    ids = torch.randint(_vocabulary(hardware, name), shape, generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids.to(hardware.cards[0]), "labels": ids.to(hardware.cards[0])}


def streaming(hardware: Hardware, model: nn.Module, **options: Any) -> Pipeline:
    """A pipeline that is allowed less and less memory, until it streams most of the layers."""
    card, count = hardware.cards[0], model.config.num_hidden_layers
    whole = make_plan(model, [card], recompute=True, **options).memory[0]
    layer = (whole.peak - whole.activations) // (count + 2)  # the embedding and the head weigh two at most
    limit = whole.peak - count // 4 * layer
    while (
        len((pipe := Pipeline(model, [card], offload=True, memory=limit, **options)).plan.streamed)
        <= count // 2
    ):
        limit -= layer // 2
    return pipe


def _vocabulary(hardware: Hardware, name: str) -> int:
    """It shrinks with the layers, so that the head keeps its share of the work."""
    depth, *_, words = SHAPES[name][1]
    return 32 if hardware.is_toy else words * _LAYERS // depth // 64 * 64


def _in_4_bits(linear: nn.Linear) -> nn.Module:
    import bitsandbytes as bnb

    weight = linear.weight.data
    layer = bnb.nn.Linear4bit(*weight.shape[::-1], False, weight.dtype, quant_type="nf4", device="meta")
    layer.weight = bnb.nn.Params4bit(weight, quant_type="nf4", module=layer).to(weight.device)
    layer.bias = linear.bias
    return layer
