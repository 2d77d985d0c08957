"""The ways in which processors lay out one row's image or sound.

A signature tells which inputs a model takes, but not their shapes. So each function here yields several
layouts, as functions of a row's size, and the first that the model runs on is used.
"""

import functools

import torch

from tests.breadth.configs import PIXELS, WIDTH
from tests.breadth.rows import LONGEST, accepted, arguments, mask, setting

SAMPLES, FRAMES = 640, 16  # for each unit of a row's size; enough to leave a CTC model more steps than labels
PIXEL_INPUTS = "pixel_values_images", "pixel_values", "pixel_values_videos"


def sounds(model):
    takes = arguments(model.forward)
    if "input_values" in takes:
        yield lambda size: _sound("input_values", size, SAMPLES)
        yield lambda size: _sound("input_values", size, SAMPLES, before=(1,))
    if "input_features" in takes:
        names = "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", "input_dim"
        bins = setting(model.config, *names, "feature_size", "input_size", default=80)
        yield lambda size: _sound("input_features", size, FRAMES, after=(bins,))
        yield lambda size: _sound("input_features", size, FRAMES, before=(bins,))
        yield lambda size: _sound("input_features", size, FRAMES, after=(WIDTH,))  # already embedded
        yield lambda size: _sound("input_features", size, FRAMES, after=(4 * bins,))  # stacked frames
        yield lambda size: _sound("input_features", size, FRAMES, before=(1,), after=(bins,))


def _sound(name, size, scale, before=(), after=()):
    heard = mask(size, scale)
    values = torch.randn(1, *before, LONGEST * scale, *after) * heard.view(-1, *[1] * len(after))
    return {name: values, **dict.fromkeys(("attention_mask", "padding_mask", "input_features_mask"), heard)}


def images(model):
    vision = getattr(model.config, "vision_config", None) or model.config
    patch = _side(setting(vision, "patch_size", "spatial_patch_size", default=16))
    side = _side(setting(vision, "image_size", default=4 * patch if patch >= 8 else PIXELS))
    takes, flat = arguments(model.forward), 3 * patch * patch
    if "image_grid_thw" in takes:
        merge = setting(model.config, "spatial_merge_size", "merge_size", default=2)
        frames = setting(vision, "temporal_patch_size", "patch_temporal", default=1)
        shapes = (frames * flat,), (flat,), (3, patch, patch), (frames, patch, patch, 3)
        layouts = [functools.partial(_packed, merge, shape) for shape in dict.fromkeys(shapes)]
    elif "flattened_patches" in takes:
        width = setting(vision, "patch_embed_hidden_size")
        layouts = [functools.partial(_numbered_patches, width)]
    elif {"spatial_shapes", "image_position_ids"} & set(takes):
        whole = 3 * setting(vision, "model_patch_size", default=patch) ** 2
        pool = setting(vision, "pooling_kernel_size", default=2)
        layouts = [functools.partial(_padded_patches, width, pool) for width in dict.fromkeys((flat, whole))]
    else:
        frames, image = setting(vision, "num_frames", default=2), (3, side, side)
        shapes = dict.fromkeys([image, (2, *image), (1, *image), (frames, *image), (4, flat)])
        name = next((name for name in PIXEL_INPUTS if name in takes), "pixel_values")
        layouts = [functools.partial(_whole, name, shape) for shape in shapes]
        if "image_sizes" in takes:
            layouts += [functools.partial(_sized, shape) for shape in shapes]
        if "aspect_ratio_ids" in takes:
            layouts = [functools.partial(_tiles, (vision.max_num_tiles, *image))]
    for layout in layouts:
        yield lambda size, layout=layout: accepted(model.forward, layout(size))


def _side(size):
    return size if isinstance(size, int) else size[-1]


def _whole(name, shape, size):
    """An image of a fixed size, or several tiles or frames of one."""
    return {name: torch.randn(1, *shape)}


def _sized(shape, size):
    return {"pixel_values": torch.randn(1, *shape), "image_sizes": torch.tensor([shape[-2:]])}


def _tiles(shape, size):
    real = (torch.arange(shape[0]) <= size % 2).long()
    return {
        "pixel_values": torch.randn(1, 1, *shape),
        "aspect_ratio_ids": torch.tensor([[1 + size % 2]]),
        "aspect_ratio_mask": real[None, None],
    }


def _packed(merge, shape, size):
    """The patches of all images follow each other, so the first dimension does not count rows."""
    height, width = merge * (1 + size % 2), merge * (1 + size % 3)
    return {
        "pixel_values": torch.randn(height * width, *shape),
        "image_grid_thw": torch.tensor([[1, height, width]]),
        "image_merge_sizes": torch.tensor([merge]),
    }


def _padded_patches(width, pool, size):
    across, most = 2 * pool, 4 * pool * pool
    down = pool * (1 + size % 2)
    places = torch.cartesian_prod(torch.arange(across), torch.arange(across)).flip(1)[None]
    real = (torch.arange(most) < down * across)[None]
    return {
        "pixel_values": torch.rand(1, most, width) * real[..., None],
        "pixel_attention_mask": real.long(),
        "spatial_shapes": torch.tensor([[down, across]]),
        "image_position_ids": places.masked_fill(~real[..., None], -1),
    }


def _numbered_patches(width, size):
    """Each patch starts with its line and column, and padding is all zeros."""
    places = 1 + torch.cartesian_prod(torch.arange(4), torch.arange(LONGEST // 4))
    patches = torch.cat([places, torch.randn(LONGEST, width)], 1)[None]
    return {"flattened_patches": patches * mask(size)[..., None]}
