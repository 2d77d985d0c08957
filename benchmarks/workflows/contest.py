"""What every workflow is made of."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import diffusers
import tokenizers
import torch
import transformers as hf
from accelerate import dispatch_model
from torch import nn

from benchmarks.simulation.steps import Loop
from benchmarks.speed.check import Named
from pipehelper.placement import make_plan

_VOCABULARY = 2048  # the head then has as large a share of the work as in a model of 8B parameters
SPECIAL_TOKENS = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}


class Run(NamedTuple):
    """One side of a contest.

    Attributes:
        once: Makes one step, and returns its result on the host.
        loop: Makes steps as a user's script would, without fetching what only the comparison needs.
    """

    once: Callable[[], Named]
    loop: Loop


class Contest(NamedTuple):
    """Two runs that return the same tensors while the `dropouts` are off. `model` is the pipelined one."""

    stock: Run
    ours: Run
    model: nn.Module
    dropouts: Sequence[nn.Dropout] = ()


@dataclass(frozen=True)
class Setup:
    """The devices, and small models in float32.

    Attributes:
        devices: Those of both sides.
        options: What our line is given besides.
        layers: Those of the language model. Flux's depth follows from it.
        length: The tokens in a row.
        width: That of both models.
    """

    devices: Sequence[torch.device]
    options: Mapping[str, Any]
    layers: int = 8
    length: int = 256
    width: int = 512

    dtype: ClassVar[torch.dtype] = torch.float32
    prompt_length: ClassVar[int] = 16  # of an image

    @property
    def image_side(self) -> int:
        return 16 * int(self.length**0.5)  # a token stands for 16 by 16 pixels

    def llama(self) -> nn.Module:
        sizes = {"hidden_size": self.width, "intermediate_size": 3 * self.width, "vocab_size": _VOCABULARY}
        heads = {"num_hidden_layers": self.layers, "num_attention_heads": max(1, self.width // 64)}
        return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, **heads, **SPECIAL_TOKENS, use_cache=False))

    def flux(self) -> nn.Module:
        sizes = {"num_attention_heads": max(1, self.width // 64), "attention_head_dim": 64, "in_channels": 16}
        depth = {"num_layers": self.layers // 4, "num_single_layers": self.layers // 2}
        texts = {"joint_attention_dim": 64, "pooled_projection_dim": 64, "axes_dims_rope": (16, 24, 24)}
        return diffusers.FluxTransformer2DModel(**sizes, **depth, **texts)

    def device_mapped(self, model: nn.Module) -> nn.Module:
        """A copy for the stock tool. CPU workers share their memory, so there it needs no map."""
        if all(device.type == "cpu" for device in self.devices):
            return copy.deepcopy(model)
        return dispatch_model(
            copy.deepcopy(model), make_plan(model, self.devices, schedule="1f1b").device_map
        )


def tokenizer() -> hf.PreTrainedTokenizerFast:
    words = ["<pad>", "<eos>", *(f"w{number}" for number in range(2, _VOCABULARY))]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<eos>")


def text(tokens: int) -> str:
    return "".join(f" w{number}" for number in torch.randint(2, _VOCABULARY, (tokens,)).tolist())
