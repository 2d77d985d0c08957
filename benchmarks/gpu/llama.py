"""A Llama of a billion random weights, and batches for it."""

from __future__ import annotations

import torch
import transformers as hf
from torch import Tensor

from benchmarks.gpu.hardware import Hardware

Batch = dict[str, Tensor]

# The layers of Llama 3.2 1B. Its vocabulary is four times as large, and the plain model's logits for a
# whole batch would then not fit a card of 24 GiB.
_REAL = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 32000}
_REAL |= {"num_attention_heads": 32, "num_key_value_heads": 8}
_TOY = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4, "vocab_size": 64}
_TOY |= {"num_attention_heads": 2, "num_key_value_heads": 1}


def config(hardware: Hardware) -> hf.LlamaConfig:
    return hf.LlamaConfig(**(_TOY if hardware.is_toy else _REAL), tie_word_embeddings=True, use_cache=False)


def build(hardware: Hardware) -> hf.PreTrainedModel:
    """The same weights each time. They are drawn on the first card, which is much quicker than the host."""
    torch.manual_seed(0)
    with hardware.cards[0]:
        return hf.AutoModelForCausalLM.from_config(config(hardware), dtype=torch.bfloat16).train()


def batch(hardware: Hardware, rows: int, length: int) -> Batch:
    """Random tokens on the first card. At toy size the rows are short, whatever `length` is."""
    shape = rows, min(length, 8) if hardware.is_toy else length
    ids = torch.randint(config(hardware).vocab_size, shape, generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids.to(hardware.cards[0]), "labels": ids.to(hardware.cards[0])}


def chunks(hardware: Hardware) -> int:
    """Two for each worker, so that several are under way at once."""
    return 2 if hardware.is_toy else 2 * len(hardware.workers)


def distance(found: Tensor | None, expected: Tensor) -> float:
    """Relative to the norm of `expected`. A gradient that is missing or not a number is infinitely wrong."""
    if found is None:
        return torch.inf
    difference = found.to(expected.device).float() - expected.float()
    return float((difference.norm() / expected.float().norm()).nan_to_num(torch.inf, torch.inf))
