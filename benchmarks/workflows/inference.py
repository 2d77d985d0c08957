"""Scoring and sampling. Each run returns what its user would keep."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import diffusers
import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from torch import nn

from benchmarks.simulation.steps import repeating
from benchmarks.speed.check import Named
from benchmarks.workflows.contest import Contest, Run, Setup, text, tokenizer
from pipehelper import parallelize


def scoring(setup: Setup) -> Contest:
    """lm-eval's log-likelihoods of 32 continuations, in batches of 16."""
    pairs = [(text(setup.length - 8), text(8)) for _ in range(32)]
    requests = [Instance("loglikelihood", {}, pair, index) for index, pair in enumerate(pairs)]

    def run(model: nn.Module) -> Callable[[], Named]:
        return partial(score, HFLM(model, tokenizer=tokenizer(), batch_size=16))

    def score(judge: HFLM) -> Named:
        return [("scores", torch.tensor([x for x, _ in judge.loglikelihood(requests, disable_tqdm=True)]))]

    return _contest(setup, setup.llama().eval(), run)


def sampling(setup: Setup) -> Contest:
    """Flux's own pipeline draws 8 images in 4 steps. Encoding the prompts and decoding are left out."""
    model = setup.flux().eval()
    prompts = {
        "prompt_embeds": torch.randn(8, setup.prompt_length, model.config.joint_attention_dim),
        "pooled_prompt_embeds": torch.randn(8, model.config.pooled_projection_dim),
    }
    prompts, side = (
        {name: x.to(setup.devices[0], setup.dtype) for name, x in prompts.items()},
        setup.image_side,
    )

    def run(transformer: nn.Module) -> Callable[[], Named]:
        absent = dict.fromkeys(["vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"])
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
        pipeline = diffusers.FluxPipeline(scheduler, transformer=transformer, **absent)
        pipeline.set_progress_bar_config(disable=True)
        return partial(draw, pipeline)

    def draw(pipeline: Any) -> Named:
        options = {"height": side, "width": side, "num_inference_steps": 4, "output_type": "latent"}
        latents = pipeline(**prompts, **options, generator=torch.Generator().manual_seed(0))[0]
        return [("latents", latents.cpu())]

    return _contest(setup, model, run)


def _contest(setup: Setup, model: nn.Module, run: Callable[[nn.Module], Callable[[], Named]]) -> Contest:
    mapped = setup.device_mapped(model)
    stock, ours = run(mapped), run(parallelize(model, setup.devices, optimizer="none", **setup.options))
    return Contest(Run(stock, repeating(stock)), Run(ours, repeating(ours)), model)
