"""Tiny GPT-2 and Llama. Only the ranks' server imports this, so the tests' own process need not."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

VOCABULARY = 32


def build(name):
    shared = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.2}
    if name == "gpt2":
        no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
        return GPT2LMHeadModel(GPT2Config(n_layer=3, n_embd=16, n_head=2, **no_dropout, **shared))
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=3, **sizes, **shared))


def padded(rows=8, length=7):
    ids = torch.randint(VOCABULARY, (rows, length))
    mask = torch.arange(length) < torch.randint(2, length + 1, (rows, 1))
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
