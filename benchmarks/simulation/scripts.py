"""What a user's script does in one step, with a pipeline and under accelerate's `device_map`."""

from __future__ import annotations

import torch
from accelerate import dispatch_model
from torch import Tensor, nn

from pipehelper import Pipeline

Batch = dict[str, Tensor]


def pipelined_step(pipe: Pipeline, batch: Batch) -> None:
    pipe.model.zero_grad()
    pipe.forward_backward(batch)


def mapped_step(model: nn.Module, batch: Batch, first: torch.device) -> None:
    """`device_map` takes the whole batch in one call, which is its fastest way."""
    model.zero_grad()
    model(**{name: tensor.to(first) for name, tensor in batch.items()}).loss.backward()


def first_token(model: nn.Module | Pipeline, batch: Batch, first: torch.device) -> Tensor:
    prompt = {name: batch[name].to(first) for name in ("input_ids", "attention_mask")}
    return model.generate(**prompt, max_new_tokens=1, do_sample=False).cpu()


def score(model: nn.Module | Pipeline, batch: Batch, first: torch.device) -> Tensor:
    """The logits of every position, as a harness for evaluation asks for them."""
    with torch.no_grad():
        return model(input_ids=batch["input_ids"].to(first), use_cache=False).logits


def offloaded_by_accelerate(model: nn.Module, resident: int, device: torch.device) -> nn.Module:
    """The first layers stay on the device, and so does all that is no layer."""
    places = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"), str(device))
    for index in range(model.config.num_hidden_layers):
        places[f"model.layers.{index}"] = str(device) if index < resident else "cpu"
    return dispatch_model(model, places)
