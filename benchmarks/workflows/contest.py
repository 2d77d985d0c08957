"""What every workflow is made of."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import tokenizers
import torch
import transformers as hf
from accelerate import dispatch_model
from torch import nn

from benchmarks.speed.check import Named
from pipehelper.placement import make_plan

_VOCABULARY = 2048  # the head then has as large a share of the work as in a model of 8B parameters


class Contest(NamedTuple):
    """Two runs that return the same tensors while the `dropouts` are off."""

    stock: Callable[[], Named]
    ours: Callable[[], Named]
    dropouts: Sequence[nn.Dropout] = ()


@dataclass(frozen=True)
class Setup:
    """The devices, and the size of the models. `length` is the number of tokens in a row."""

    devices: Sequence[torch.device]
    width: int
    layers: int
    length: int

    def llama(self) -> hf.LlamaForCausalLM:
        sizes = {"hidden_size": self.width, "intermediate_size": 3 * self.width, "vocab_size": _VOCABULARY}
        heads = {"num_hidden_layers": self.layers, "num_attention_heads": max(1, self.width // 64)}
        tokens = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
        return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, **heads, **tokens, use_cache=False))

    def device_mapped(self, model: nn.Module) -> nn.Module:
        """A copy for the stock tool. CPU workers share their memory, so there it needs no map."""
        if all(device.type == "cpu" for device in self.devices):
            return copy.deepcopy(model)
        return dispatch_model(copy.deepcopy(model), make_plan(model, self.devices).device_map)


def tokenizer() -> hf.PreTrainedTokenizerFast:
    words = ["<pad>", "<eos>", *(f"w{number}" for number in range(2, _VOCABULARY))]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<eos>")


def text(tokens: int) -> str:
    return "".join(f" w{number}" for number in torch.randint(2, _VOCABULARY, (tokens,)).tolist())
