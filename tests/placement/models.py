"""Small models, each with one habit that placement must cope with."""

import torch
import transformers
from torch import nn


class Block(nn.Module):
    def __init__(self, width=8, hidden=None):
        super().__init__()
        self.up, self.down = nn.Linear(width, hidden or width), nn.Linear(hidden or width, width)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(x)))


def stack(layers=8, width=8):
    return nn.Sequential(*(Block(width) for _ in range(layers)))


class Language(nn.Module):
    """Registers its parts in the reverse of the order in which it uses them."""

    def __init__(self, layers=4, width=8, vocabulary=8, tied=False):
        super().__init__()
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.norm = nn.LayerNorm(width)
        self.scale = nn.Parameter(torch.ones(()))
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.register_buffer("offset", torch.ones(width), persistent=False)
        self.embed = nn.Embedding(vocabulary, width)
        if tied:
            self.head.weight = self.embed.weight

    def reset_parameters(self):
        nn.init.ones_(self.scale)
        self.offset = torch.ones(len(self.offset))

    def forward(self, tokens):
        x = self._begin(tokens).to(self.head.weight.dtype)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x)) * self.scale

    def _begin(self, tokens):
        return self.embed(tokens) + self.offset


def llama(**changes):
    sizes = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=4, num_attention_heads=2)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**{**sizes, "vocab_size": 64, **changes}))


def gpt2(**changes):
    sizes = dict(
        n_embd=32, n_layer=4, n_head=2, n_positions=64, vocab_size=64, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**{**sizes, **changes}))


def t5(**changes):
    sizes = dict(d_model=32, d_ff=64, d_kv=8, num_heads=2, num_layers=2, vocab_size=64)
    config = transformers.T5Config(**{**sizes, "decoder_start_token_id": 0, **changes})
    return transformers.T5ForConditionalGeneration(config)


def tokens(rows=8, length=16):
    ids = torch.randint(1, 64, (rows, length))
    return {"input_ids": ids, "labels": ids}


def where(model):
    named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    return {name: tensor.device for name, tensor in named}


def layer_names(plan):
    return [name for stage in plan.stages for name in stage.layers]


def squared(model, chunk):
    return model(chunk).square().mean()
