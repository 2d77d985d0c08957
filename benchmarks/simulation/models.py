"""transformers' own models in the shapes of published ones, with weights that take no memory."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
import transformers as hf
from torch import Tensor, nn

Tuning = Literal["full", "frozen", "lora", "qlora"]

_SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")
SHAPES = {
    "llama-8b": ("llama", (32, 4096, 14336, 32, 128256)),  # Llama 3.1 8B
    "qwen-32b": ("qwen2", (64, 5120, 27648, 40, 152064)),  # Qwen2.5 32B
    "llama-70b": ("llama", (80, 8192, 28672, 64, 128256)),  # Llama 3.1 70B
}
_COMMON = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "tie_word_embeddings": False}
_RANK = 16
_BLOCK, _NESTED_BLOCK = 64, 256  # weights for each scale, and scales for each scale of theirs


def build(
    name: str, tuning: Tuning = "full", *, dropout: float = 0.0, pinned: bool = False, **changes: Any
) -> nn.Module:
    """A causal language model in bf16, on the host. Call it inside `virtual_gpus`.

    Args:
        name: One of `SHAPES`.
        tuning: What trains. "lora" puts peft's adapters of rank 16 on every linear layer but the head, and
            "qlora" also makes those layers bitsandbytes' `Linear4bit`, in NF4 with quantised scales.
            A "frozen" model is in evaluation mode.
        dropout: That of the adapters.
        pinned: Whether the weights are in pinned memory.
        changes: To the configuration, such as `num_hidden_layers=4`.
    """
    model = blank(partial(untuned, name, **{"use_cache": tuning == "frozen"} | changes), pinned)
    if tuning == "qlora":
        quantise(model, partial(_in_4_bits, pinned=pinned))
    if tuning in ("lora", "qlora"):
        return _fill(with_adapters(model, lazily=True, lora_dropout=dropout), pinned)
    return model.requires_grad_(tuning == "full").train(tuning == "full")


def blank(make: Callable[[], nn.Module], pinned: bool = False) -> nn.Module:
    """The model that `make` returns, on the host and with zeros for weights."""
    if torch.empty(1 << 16).fill_(1).any():
        raise RuntimeError("Build the model inside virtual_gpus(), or its weights would take real memory.")
    with torch.device("meta"):
        model = make()
    return _fill(model, pinned)


def untuned(name: str, **changes: Any) -> hf.PreTrainedModel:
    """One of `SHAPES` in bf16, with random weights on the default device."""
    config = hf.AutoConfig.for_model(SHAPES[name][0], **settings_of(name) | changes)
    return hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa")


def settings_of(name: str) -> dict[str, Any]:
    """The published configuration of one of `SHAPES`."""
    return dict(zip(_SIZES, SHAPES[name][1], strict=True)) | _COMMON


def with_adapters(model: hf.PreTrainedModel, lazily: bool = False, **options: Any) -> nn.Module:
    """`lazily` leaves the adapters on the meta device. `options` are for peft's `LoraConfig`."""
    import peft

    lora = peft.LoraConfig(r=_RANK, target_modules="all-linear", task_type="CAUSAL_LM", **options)
    return peft.get_peft_model(model, lora, low_cpu_mem_usage=lazily).train()


def quantise(model: hf.PreTrainedModel, in_4_bits: Callable[[nn.Linear], nn.Module]) -> None:
    """Leave the model as `from_pretrained` would, which needs a file of weights to read."""
    layers = model.model.layers
    for name in [name for name, module in layers.named_modules() if isinstance(module, nn.Linear)]:
        layers.set_submodule(name, in_4_bits(layers.get_submodule(name)))
    vars(model).update(is_quantized=True, is_loaded_in_4bit=True, quantization_method="bitsandbytes")


def tokens(rows: int, length: int) -> dict[str, Tensor]:
    """A batch on the host with no padding, in which every token is scored."""
    ids = torch.randint(1000, (rows, length), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids.clone()}


def _fill(model: nn.Module, pinned: bool) -> nn.Module:
    """Give zeros on the host to whatever is on the meta device."""
    return model._apply(lambda x: torch.zeros_like(x, device="cpu", pin_memory=pinned) if x.is_meta else x)


def _in_4_bits(linear: nn.Linear, pinned: bool) -> nn.Module:
    import bitsandbytes as bnb

    def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.zeros(shape, dtype=dtype, pin_memory=pinned)

    count, dtype, state_of = linear.weight.numel(), linear.weight.dtype, bnb.functional.QuantState
    nested = state_of(
        zeros(-(-count // (_BLOCK * _NESTED_BLOCK))),
        code=zeros(256),
        blocksize=_NESTED_BLOCK,
        dtype=torch.float32,
    )
    scales = zeros(count // _BLOCK, dtype=torch.uint8)
    state = state_of(scales, linear.weight.shape, zeros(16), _BLOCK, "nf4", dtype, zeros(), nested)
    layer = bnb.nn.Linear4bit(
        linear.in_features, linear.out_features, False, dtype, quant_type="nf4", device="meta"
    )
    packed = zeros(count // 2, 1, dtype=torch.uint8)
    layer.weight = bnb.nn.Params4bit(
        packed, quant_state=state, quant_type="nf4", module=layer, bnb_quantized=True
    )
    layer.bias, layer.quant_state = linear.bias, state
    return layer
