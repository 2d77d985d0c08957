"""What it takes, beyond `configs`, to shrink a model that sees or hears."""

import re

import transformers
from transformers import PreTrainedConfig

from tests.breadth.configs import DEPTH, HEADS, VOCABULARY, WIDTH, Recipe, shrink
from tests.breadth.media import FRAMES
from tests.breadth.models import CLASSES
from tests.breadth.rows import LONGEST

# The first pattern that matches a field's whole name gives its value, or a function of its default.
MEDIA = {
    r"mask_(time|feature)_prob": 0.0,
    r"num_denoising": 0,  # these queries are drawn at random
    r"apply_spec_augment|use_cache|use_pretrained_backbone": False,
    r"is_training": True,
    r"max_source_positions": LONGEST * FRAMES // 2,
    r"num_queries": lambda count: min(count, 12),
    r"train_num_points": 64,
    r"pos_embed_rescale": lambda _: None,  # drawn at random too
    r"mm_tokens_per_image": 4,
    r"n_window": 8,
    r"text_encoder_n_ctx": 4,
    r"projector_scale_factors": lambda factors: factors or [1.0],
    r"window_size": lambda size: 2 if isinstance(size, int) and size < 15 else size,  # else not patches
}
NARROW = MEDIA | {
    r"conv_dim|(neck_)?hidden_sizes": lambda x: [32] * len(x) if isinstance(x, list | tuple) else x and WIDTH,
    r"(\w+_)?(feedforward_dim|dim_feedforward)|mask_dim|text_encoder_width": WIDTH,
    r"(mask_|fpn_)?feature_size": lambda size: min(size, WIDTH),
}


def _wide_heads(size):
    """Multimodal rotary positions divide a head into sections of fixed sizes, which must add up."""
    return MEDIA | {
        r"head_dim": lambda default: default or size,
        r"num_key_value_heads": 1,
        r"num_attention_heads": 2,
        r"(out_|text_)?hidden_size|(vision_output|projector_input|projector_output)_dim": 2 * size,
        r"intermediate_size": 8 * size,
    }


RECIPES = (
    Recipe(first=NARROW, inherit=True),
    Recipe(first=MEDIA, inherit=True),
    Recipe(first=MEDIA, lenient=True),
    Recipe(first=_wide_heads(64), lenient=True),
    Recipe(first=_wide_heads(128), lenient=True),
    Recipe(first=MEDIA, inherit=True, depth=None, lenient=True),
    Recipe(first=MEDIA, inherit=True, widths=False),
)
SPECIAL = r"(?!pad|eos|bos|sep|decoder_start)\w+_token_(id|index)"


def small_config(kind, recipe):
    full = _default(kind)
    config = shrink(full, recipe, idle="$^")  # no part is idle
    text = config.get_text_config()
    _fit(config, full)
    if hasattr(config, "image_grid_pinpoints"):  # one tile beside the whole image
        config.image_grid_pinpoints = [[config.vision_config.image_size] * 2]
    if hasattr(config, "stage_names"):  # the model is its own backbone, and its head reads every stage
        config.out_indices = list(range(1, DEPTH + 1))
    # Shrinking can give two special tokens one number, or the number of an ordinary word.
    special = {name for name in vars(config) if re.fullmatch(SPECIAL, name)}
    if "audio_start_token_id" in special:  # such models read this one too, but have no default for it
        special.add("vision_start_token_id")
    for number, name in enumerate(sorted(special)):
        setattr(config, name, VOCABULARY // 2 + number)
    for part in (config, text):
        if getattr(part, "pad_token_id", None) is None:
            part.pad_token_id = 0
        if config.is_encoder_decoder and getattr(part, "decoder_start_token_id", None) is None:
            part.decoder_start_token_id = part.pad_token_id
    config.num_labels = CLASSES
    return config


def _default(kind):
    config = kind.config_class()
    if getattr(config, "vision_config", True) is None:
        config = kind.config_class(vision_config={})
    backbone = getattr(config, "backbone_config", None)
    if getattr(backbone, "model_type", None) == "timm_backbone":  # transformers has a ResNet of its own
        config.backbone_config = transformers.ResNetConfig(out_indices=backbone.out_indices)
    return config


def _fit(config, full):
    """Mend what depends on a field that has shrunk, here and in every part."""
    patch, side = getattr(config, "patch_size", None), getattr(config, "image_size", None)
    if isinstance(patch, int) and isinstance(side, int) and patch >= 8:
        config.image_size = 4 * patch
    if isinstance(heads := getattr(config, "num_heads", None), list | tuple):
        config.num_heads = [HEADS] * len(heads)
    if hasattr(config, "stage_names"):  # a backbone hands on as many of its last stages as before
        config.out_indices = list(range(len(config.stage_names)))[-len(full.out_indices) :]
    if hasattr(config, "intermediate_layers_indices"):  # their outputs are joined to the last layer's
        config.intermediate_layers_indices, config.vision_output_dim = [1], 2 * config.hidden_size
    for name, part in vars(config).items():
        if isinstance(part, PreTrainedConfig) and hasattr(full, name):
            _fit(part, getattr(full, name))
