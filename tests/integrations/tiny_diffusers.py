"""Tiny random denoisers of diffusers, with a training batch and a sampling pipeline for each."""

from collections.abc import Callable
from typing import NamedTuple

import diffusers
import torch

TEXT, WORDS, CHANNELS, SIDE = 16, 5, 4, 4
HEADS = {"attention_head_dim": 8, "num_attention_heads": 2}


class Family(NamedTuple):
    model: Callable
    inputs: Callable  # given the rows
    pipeline: Callable  # given the model
    prompts: Callable  # given the rows


def quiet(pipeline):
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def without(*names):
    return dict.fromkeys(names)


def texts(rows, pooled=True):
    sizes = {"prompt_embeds": (rows, WORDS, TEXT)} | (
        {"pooled_prompt_embeds": (rows, TEXT)} if pooled else {}
    )
    return {sign + name: torch.randn(size) for name, size in sizes.items() for sign in ("", "negative_")}


def vae():
    return diffusers.AutoencoderKL(
        block_out_channels=[4],
        latent_channels=CHANNELS,
        norm_num_groups=1,
        shift_factor=0.1,
        sample_size=SIDE,
    ).eval()


def flux(**options):
    sizes = {"joint_attention_dim": TEXT, "pooled_projection_dim": TEXT, "axes_dims_rope": [2, 2, 4], **HEADS}
    depth = {"num_layers": 1, "num_single_layers": 2}
    return diffusers.FluxTransformer2DModel(
        **{"in_channels": 4 * CHANNELS, "guidance_embeds": True, **depth, **sizes, **options}
    )


def flux_inputs(rows):
    return {
        "hidden_states": torch.randn(rows, SIDE, 4 * CHANNELS),
        "timestep": torch.rand(rows),
        "guidance": torch.tensor([3.5]).expand(rows),
        "pooled_projections": torch.randn(rows, TEXT),
        "encoder_hidden_states": torch.randn(rows, WORDS, TEXT),
        "txt_ids": torch.zeros(WORDS, 3),
        "img_ids": torch.rand(SIDE, 3),
    }


def flux_pipeline(model):
    absent = without("text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2")
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return quiet(diffusers.FluxPipeline(scheduler, vae(), transformer=model, **absent))


def sd3():
    text = dict.fromkeys(["joint_attention_dim", "caption_projection_dim", "pooled_projection_dim"], TEXT)
    return diffusers.SD3Transformer2DModel(
        SIDE, in_channels=CHANNELS, out_channels=CHANNELS, num_layers=2, pos_embed_max_size=8, **text, **HEADS
    )


def sd3_inputs(rows):
    return {
        "hidden_states": torch.randn(rows, CHANNELS, SIDE, SIDE),
        "timestep": 1000 * torch.rand(rows),
        "encoder_hidden_states": torch.randn(rows, WORDS, TEXT),
        "pooled_projections": torch.randn(rows, TEXT),
    }


def sd3_pipeline(model):
    absent = without(*(name + end for name in ("text_encoder", "tokenizer") for end in ("", "_2", "_3")))
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return quiet(diffusers.StableDiffusion3Pipeline(model, scheduler, vae(), **absent))


def wan():
    sizes = {"text_dim": TEXT, "freq_dim": 8, "ffn_dim": 16, "num_layers": 2, "rope_max_seq_len": 8}
    return diffusers.WanTransformer3DModel(in_channels=CHANNELS, out_channels=CHANNELS, **sizes, **HEADS)


def wan_inputs(rows):
    return {
        "hidden_states": torch.randn(rows, CHANNELS, 2, SIDE, SIDE),
        "timestep": 1000 * torch.rand(rows),
        "encoder_hidden_states": torch.randn(rows, WORDS, TEXT),
    }


def wan_pipeline(model):
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    absent = without("tokenizer", "text_encoder", "vae")
    return quiet(diffusers.WanPipeline(scheduler=scheduler, transformer=model, **absent))


def unet():
    return diffusers.UNet2DConditionModel(
        SIDE,
        block_out_channels=[8, 8],
        down_block_types=["DownBlock2D", "CrossAttnDownBlock2D"],
        up_block_types=["CrossAttnUpBlock2D", "UpBlock2D"],
        layers_per_block=1,
        norm_num_groups=2,
        attention_head_dim=2,
        cross_attention_dim=TEXT,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=2,
        projection_class_embeddings_input_dim=TEXT + 6 * 2,
    )


def unet_inputs(rows):
    return {
        "sample": torch.randn(rows, CHANNELS, SIDE, SIDE),
        "timestep": torch.randint(1000, (rows,)),
        "encoder_hidden_states": torch.randn(rows, WORDS, TEXT),
        "added_cond_kwargs": {"text_embeds": torch.randn(rows, TEXT), "time_ids": torch.rand(rows, 6)},
    }


def sdxl_pipeline(model):
    absent = without("text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2")
    scheduler = diffusers.EulerDiscreteScheduler(steps_offset=1)
    return quiet(diffusers.StableDiffusionXLPipeline(vae(), unet=model, scheduler=scheduler, **absent))


SQUARE = {"height": SIDE, "width": SIDE}
VIDEO = {"height": 8 * SIDE, "width": 8 * SIDE, "num_frames": 5}
FAMILIES = {
    "flux": Family(flux, flux_inputs, flux_pipeline, lambda n: texts(n) | SQUARE | {"true_cfg_scale": 2.0}),
    "sd3": Family(sd3, sd3_inputs, sd3_pipeline, lambda n: texts(n) | SQUARE),
    "wan": Family(wan, wan_inputs, wan_pipeline, lambda n: texts(n, pooled=False) | VIDEO),
    "sdxl": Family(unet, unet_inputs, sdxl_pipeline, lambda n: texts(n) | {"height": 8, "width": 8}),
}
