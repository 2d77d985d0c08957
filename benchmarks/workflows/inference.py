"""Scoring and sampling. Each run returns what its user would keep."""

from __future__ import annotations

from functools import partial
from typing import Any

import diffusers
import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from benchmarks.speed.check import Named
from benchmarks.workflows.contest import Contest, Setup, text, tokenizer
from pipehelper import parallelize


def scoring(setup: Setup) -> Contest:
    """lm-eval's log-likelihoods of 32 continuations, in batches of 16."""
    pairs = [(text(setup.length - 8), text(8)) for _ in range(32)]
    requests = [Instance("loglikelihood", {}, pair, index) for index, pair in enumerate(pairs)]

    def run(judge: HFLM) -> Named:
        return [("scores", torch.tensor([x for x, _ in judge.loglikelihood(requests, disable_tqdm=True)]))]

    model = setup.llama().eval()
    models = setup.device_mapped(model), parallelize(model, setup.devices, optimizer="none")
    stock, ours = (HFLM(each, tokenizer=tokenizer(), batch_size=16) for each in models)
    return Contest(partial(run, stock), partial(run, ours))


def sampling(setup: Setup) -> Contest:
    """Flux's own pipeline draws 8 images in 4 steps. Encoding the prompts and decoding are left out."""
    sizes = {"num_attention_heads": max(1, setup.width // 64), "attention_head_dim": 64, "in_channels": 16}
    depth = {"num_layers": setup.layers // 4, "num_single_layers": setup.layers // 2}
    texts = {"joint_attention_dim": 64, "pooled_projection_dim": 64, "axes_dims_rope": (16, 24, 24)}
    model = diffusers.FluxTransformer2DModel(**sizes, **depth, **texts).eval()
    prompts = {"prompt_embeds": torch.randn(8, 16, 64), "pooled_prompt_embeds": torch.randn(8, 64)}
    side = 16 * int(setup.length**0.5)  # a token stands for 16 by 16 pixels

    def run(pipeline: Any) -> Named:
        given = {name: x.to(setup.devices[0]) for name, x in prompts.items()}
        options = {"height": side, "width": side, "num_inference_steps": 4, "output_type": "latent"}
        return [
            ("latents", pipeline(**given, **options, generator=torch.Generator().manual_seed(0))[0].cpu())
        ]

    def pipeline_of(transformer: Any) -> Any:
        absent = dict.fromkeys(["vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"])
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
        pipeline = diffusers.FluxPipeline(scheduler, transformer=transformer, **absent)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    stock, ours = map(
        pipeline_of, (setup.device_mapped(model), parallelize(model, setup.devices, optimizer="none"))
    )
    return Contest(partial(run, stock), partial(run, ours))
