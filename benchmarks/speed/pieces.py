"""Each model taken apart by hand, as `torch.distributed.pipelining` needs it: embedding, layers, head.

The pieces call the model's own modules. The last one returns the chunk's mean loss, so no logits are kept.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

State = tuple[Tensor, ...]
Inputs = dict[str, Any]


class Piece(NamedTuple):
    """`run(inputs, *state)` returns the next state.

    `inputs` holds the chunk, and lasts for one stage: what its layers share, such as a mask, is kept there.
    """

    run: Callable[..., State]
    modules: Sequence[nn.Module]


def of_transformer(model: Any) -> list[Piece]:
    def layer(block: nn.Module, inputs: Inputs, x: Tensor) -> State:
        return (block(x),)

    return [
        Piece(lambda inputs: (model.embedding(inputs["input_ids"]),), [model.embedding]),
        *(Piece(partial(layer, block), [block]) for block in model.blocks),
        Piece(lambda inputs, x: (model.judge(x, inputs["labels"]),), [model.norm, model.head]),
    ]


def of_gpt2(model: Any) -> list[Piece]:
    body = model.transformer

    def embed(inputs: Inputs) -> State:
        ids = inputs["input_ids"]
        return (body.wte(ids) + body.wpe(torch.arange(ids.shape[1], device=ids.device)),)

    def layer(block: nn.Module, inputs: Inputs, x: Tensor) -> State:
        return (block(x),)

    return [
        Piece(embed, [body.wte, body.wpe]),
        *(Piece(partial(layer, block), [block]) for block in body.h),
        _causal_head(model, body.ln_f),
    ]


def of_lora(adapted: Any) -> list[Piece]:
    from transformers.masking_utils import create_causal_mask

    model = adapted.get_base_model()
    body = model.model

    def layer(block: nn.Module, inputs: Inputs, x: Tensor) -> State:
        if "rotation" not in inputs:
            inputs["rotation"] = body.rotary_emb(x, torch.arange(x.shape[1], device=x.device)[None])
            inputs["mask"] = create_causal_mask(model.config, x, inputs["attention_mask"], None)
        return (block(x, attention_mask=inputs["mask"], position_embeddings=inputs["rotation"]),)

    # The frozen embedding goes with the first layer: as a stage of its own it would have no backward.
    def first(inputs: Inputs) -> State:
        return layer(body.layers[0], inputs, body.embed_tokens(inputs["input_ids"]))

    return [
        Piece(first, [body.embed_tokens, body.rotary_emb, body.layers[0]]),
        *(Piece(partial(layer, block), [body.rotary_emb, block]) for block in body.layers[1:]),
        _causal_head(model, body.norm),
    ]


def of_t5(model: Any) -> list[Piece]:
    """Both stacks' embeddings and position biases are made first, and travel on to where they are used.

    torch's zero-bubble schedules fail on a later stage whose work does not all follow from what it receives.
    """
    encoder, decoder = model.encoder, model.decoder
    attentions = [stack.block[0].layer[0].SelfAttention for stack in (encoder, decoder)]
    biases = [attention.relative_attention_bias for attention in attentions]

    def embed(inputs: Inputs) -> State:
        state: list[Tensor] = []
        for key, attention in zip(("input_ids", "decoder_input_ids"), attentions, strict=True):
            length = inputs[key].shape[1]
            state += [model.shared(inputs[key]), attention.compute_bias(length, length)]
        return tuple(state)

    def encode(block: nn.Module, inputs: Inputs, x: Tensor, bias: Tensor, *for_decoder: Tensor) -> State:
        x = block(x, None, bias)[0]
        if block is encoder.block[-1]:
            return encoder.final_layer_norm(x), *for_decoder
        return x, bias, *for_decoder

    def decode(block: nn.Module, inputs: Inputs, memory: Tensor, x: Tensor, bias: Tensor) -> State:
        x, _, inputs["cross_bias"] = block(x, None, bias, memory, None, inputs.get("cross_bias"))
        return (x,) if block is decoder.block[-1] else (memory, x, bias)

    def head(inputs: Inputs, x: Tensor) -> State:
        logits = model.lm_head(decoder.final_layer_norm(x) * model.model_dim**-0.5)
        return (functional.cross_entropy(logits.flatten(0, 1), inputs["labels"].flatten()),)

    def layer(run: Callable[..., State], block: nn.Module) -> Piece:
        leaves = [
            module for module in block.modules() if not list(module.children()) and module not in biases
        ]
        return Piece(partial(run, block), leaves + [encoder.final_layer_norm] * (block is encoder.block[-1]))

    return [
        Piece(embed, [model.shared, *biases]),
        *(layer(encode, block) for block in encoder.block),
        *(layer(decode, block) for block in decoder.block),
        Piece(head, [decoder.final_layer_norm, model.lm_head]),
    ]


def _causal_head(model: Any, norm: nn.Module) -> Piece:
    def head(inputs: Inputs, x: Tensor) -> State:
        return (model.loss_function(model.lm_head(norm(x)), inputs["labels"], model.config.vocab_size),)

    return Piece(head, [norm, model.lm_head])
