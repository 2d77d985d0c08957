"""Tiny versions of diffusers' transformers and U-Nets, made from their signatures, and a denoising loss."""

import functools
import itertools
import re

import diffusers
import torch
from torch.nn import functional

from tests.breadth.configs import DEPTH, look_up
from tests.breadth.models import DoesNotRun
from tests.breadth.rows import LONGEST, Shared, arguments, mask

HEADS, HEAD, SIDE, FRAMES = 2, 16, 8, 2
WIDTH = HEADS * HEAD  # also of every embedding of text, so that one shape of input suits all
CHANNELS = 8

# The first pattern that matches an argument's whole name gives its value, if its default is a number.
NUMBERS = {
    r"num_(\w+_)?refiner\w*|num_(text|audio)_blocks|n_refiner_layers|\w*layers_per_block|num_res_blocks": 1,
    r"num_(hidden_|single_|mmdit_|single_dit_)?layers|n_layers|(dit_)?depth|num_visual_blocks": DEPTH,
    r"mmdit_layers": DEPTH,
    r"(in|out|io|vace_in)_channels|(in|out)_(visual_)?dim|latent_dim|audio_acoustic_hidden_dim": CHANNELS,
    r".*head_dim|d_kv": HEAD,
    r".*heads": HEADS,
    r"(norm_num_)?groups|num_experts": 4,
    r"sample_(size|height|width)": SIDE,
    r"max_text_seq_length|text_len(_t5)?|num_embeddings": LONGEST,
    r"rotary_dim|rope_freq_dim": HEAD // 2,
    r"condition_dim|addition_time_embed_dim": 8,
    r"(.*_)?dim(_t5|2)?|.*(hidden|intermediate)_size|d_model|d_ff": WIDTH,
    r"(caption|encoder_hidden_states)_channels": WIDTH,
    r"multiple_of|.*codebook_size|clip_text_pooled_in_channels": WIDTH,
}
# Arguments that default to None, although every checkpoint sets them.
UNSET = {
    r"(in|out)_channels": CHANNELS,
    r"cross_attention_dim|caption_channels|pooled_projection_dim": WIDTH,
    r"patch_size": 2,
    r"num_kv_heads": HEADS,
    r"num_embeds_ada_norm": 1000,
}
TIME = r"t|timesteps?|timestep_ratio"
# The conditions that are needed even where a signature calls them optional.
USUAL = (
    r"encoder_hidden_states$|encoder_attention_mask|pooled|(img|txt)_ids|num_frames|height|width|img_shapes"
)


def classes():
    """The models in diffusers' packages of transformers and U-Nets."""
    return [
        name
        for package, names in diffusers.models._import_structure.items()
        for name in names
        if package.startswith(("transformers.", "unets."))
    ]


def makers(name):
    """Ways to make a small model, to try in turn."""
    kind = getattr(diffusers.models, name)
    defaults = {key: one.default for key, one in arguments(kind).items() if one.default is not one.empty}
    small = {key: _shrink(key, value) for key, value in defaults.items()}
    filled = {key: look_up(UNSET, key) if value is None else value for key, value in small.items()}
    yield functools.partial(kind, **small)
    if filled != small:
        yield functools.partial(kind, **filled)


def _shrink(name, value):
    if "dropout" in name and value:
        return 0.0 if isinstance(value, float) else [0.0] * len(value)
    if type(value) is int:
        return look_up(NUMBERS, name) or value
    if not isinstance(value, list | tuple):
        return value
    if re.search("axes_dim|rope_dim|mrope_section", name) and sum(value) < 512:
        rest = [4] * (len(value) - 1) if len(value) > 2 else [8]  # the parts of a head, which must add up
        return [HEAD - sum(rest), *rest]
    if name == "block_out_channels":
        return [WIDTH] * len(value)
    if re.search("heads$|layers_per_block$", name):
        return [HEADS] * len(value)
    return [index for index in value if index < DEPTH] if re.search("_layer(_id)?s$", name) else value


def rows(model):
    """Yields ways to make a row: a signature does not tell an image from a video or a sequence of patches."""
    if not any(re.fullmatch(TIME, name) for name in arguments(model.forward)):
        raise DoesNotRun("it takes no timestep")
    config = model.config
    names = "in_channels", "in_visual_dim", "io_channels", "latent_dim", "embedding_dim"
    channels = next((config[name] for name in names if config.get(name)), CHANNELS)
    image, patches = (channels, SIDE, SIDE), (SIDE * SIDE // 4, channels)
    video = (channels, FRAMES, SIDE, SIDE), (FRAMES, *image), (FRAMES, SIDE, SIDE, channels)
    shapes = [image, patches, *video, (channels, 4 * SIDE), (channels,), (channels, 1, SIDE, SIDE)]
    if "3D" in type(model).__name__:
        shapes = [*video, *shapes]
    for shape, everything in itertools.product(dict.fromkeys(shapes), (True, False)):
        yield functools.partial(_row, model, shape, everything)


def _row(model, shape, everything, size):
    """With `everything`, also the conditions that the signature calls optional."""
    takes, known = arguments(model.forward), _conditions(model.config, shape, size)
    conditions = {}
    for name, argument in list(takes.items())[1:]:
        value = look_up(known, name)
        if value is not None and (everything or argument.default is argument.empty or re.match(USUAL, name)):
            conditions[name] = value
    sigmas = torch.rand(1)
    conditions |= {name: 1000 * sigmas for name in takes if re.fullmatch(TIME, name)}
    return {"latents": torch.randn(1, *shape), "noise": torch.randn(1, *shape), "sigmas": sigmas} | conditions


def _conditions(config, shape, size):
    half, axes = SIDE // 2, len(config.get("axes_dims_rope") or "thw")
    places = torch.cartesian_prod(torch.arange(half), torch.arange(half))
    return {
        r"encoder_hidden_states(_t5|_2)?|text_bth|image_embeds": torch.randn(1, LONGEST, WIDTH),
        r"context_latents|image_latents|control_hidden_states": torch.randn(1, *shape),
        r"image_embeddings": torch.randn(1, WIDTH),
        r"added_time_ids": torch.rand(1, 4),
        r"image_meta_size": torch.rand(1, 6),
        r"style|fps": torch.zeros(1, dtype=torch.long),
        r"prior_token_id": torch.randint(WIDTH, (1, half * half)),
        r"prior_token_drop": torch.tensor([False]),
        r"encoder_(attention_|hidden_states_)?mask(_2)?|text_embedding_mask(_t5)?": mask(size).bool(),
        r"text_lens": torch.tensor([size]),
        r"cap_feats": [torch.randn(size, WIDTH)],
        r"pooled_(projections|embeds)|proj_embedding": torch.randn(1, WIDTH),
        r"global_hidden_states|clip_text_pooled": torch.randn(1, 1, WIDTH),
        r"r_timestep|timestep_r" if "audio_acoustic_hidden_dim" in config else "r_timestep": torch.rand(1),
        r"guidance": torch.full((1,), 3.5) if config.get("guidance_embeds") else None,
        r"class_labels": torch.randint(10, (1,)) if config.get("num_embeds_ada_norm") else None,
        r"original_size|target_size|crop_coords": torch.randint(64, (1, 2)).float(),
        r"img_ids": Shared(functional.pad(places, (axes - 2, 0)).float()),
        r"txt_ids": Shared(torch.zeros(LONGEST, axes)),
        r"position_ids": Shared(functional.pad(places, (1, 0, LONGEST, 0))),
        r"img_shapes": [[(1, half, half)]],
        r"visual_rope_pos": Shared([torch.arange(FRAMES), torch.arange(half), torch.arange(half)]),
        r"text_rope_pos": Shared(torch.arange(LONGEST)),
        r"padding_mask": Shared(torch.zeros(1, 1, SIDE, SIDE)),
        r"num_frames": 1,
        r"height|width": half,
    }


def predict(model, batch):
    conditions = {name: value for name, value in batch.items() if name not in ("latents", "noise", "sigmas")}
    latents, noise = batch["latents"], batch["noise"]
    sigmas = batch["sigmas"].view(-1, *[1] * (latents.ndim - 1))
    output = model((1 - sigmas) * latents + sigmas * noise, **conditions)
    sample = output if isinstance(output, torch.Tensor) else output[0]
    return {"sample": torch.stack(sample) if isinstance(sample, list) else sample}


def denoising_loss(model, batch):
    """Flow matching, with a weight for each noise level. The noise is in the batch, so that runs agree."""
    sample = predict(model, batch)["sample"].flatten(1)
    target = (batch["noise"] - batch["latents"]).flatten(1).to(sample.device)
    # Some models also predict a variance, and some take more channels than they give.
    width = min(sample.shape[1], target.shape[1])
    errors = functional.mse_loss(sample[:, :width], target[:, :width], reduction="none").mean(1)
    return (errors * (0.5 + batch["sigmas"].to(sample.device))).mean()
