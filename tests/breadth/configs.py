"""Shrink any transformers configuration, by the names of its fields and never by its architecture."""

import dataclasses
import re

from transformers import PreTrainedConfig

VOCABULARY, WIDTH, HEADS, DEPTH, PIXELS = 128, 64, 4, 4, 64
HEAD = WIDTH // HEADS

DEPTHS = r"(\w+_)?(num_hidden_layers|num_layers|n_layers?|(en|de)coder_layers)|depth|num_layers_per_stack"
DEPTHS += r"|n_(input|recurrent|output)_layers|num_(blocks|global_layers|self_attends_per_block)"

# The first pattern that matches a field's whole name gives its largest value. None keeps it.
ALWAYS = {
    r"type_vocab_size|.*divisible_by": None,
    r".*vocab_size.*|.*_group_vocab": VOCABULARY,
    r"(num|n)_(\w+_)?experts|moe_num_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts": 2,
    r"(mamba_)?(n_groups?|expand)|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers": 1,
    r"max_position_embeddings|n_positions|max_seq_len": 512,
    r"window_size": 2,  # of an image, whose last stage has no more patches than that
    r"sliding_window(_size)?|attention_window|(mamba_|attention_)?chunk_size|local_attention": 8,
}
WIDTHS = {
    r"rotary_dim": HEAD // 2,
    r"qk_head_dim": 2 * HEAD,  # a part with positions, and a part without
    r"(\w+_)?(head_?dim|head_size|d_head)|d_kv|dim_head|kv_channels|query_pre_attn_scalar": HEAD,
    r".*(key_value|kv|key)_heads": HEADS // 2,
    r".*heads|n_head": HEADS,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size).*|d_ff|dff|dim_ff|d_inner|mlp_dim": WIDTH,
    r"feed_forward_size|d_model|n_embd|(emb_|hidden_)?dim": WIDTH,
    r".*(hidden_size|embed_dim|embedding_size|embedding_dim|_proj_dim).*": WIDTH,
    r"d_latents|mamba_d_ssm|lru_width|projection_(dim|size)|pooler_output_size|prediction_head_size": WIDTH,
    r".*_rank|.*d_state|.*state_size|num_latents": HEAD,
}
# For defaults that do not run as they are.
REQUIRED = r"head_dim|vocab_size|(num|n)_\w*experts(_per_tok)?|moe_intermediate_size"
LENIENT = {
    r".*(key_value|kv)_heads": HEADS,
    r"use_cache|axial_pos_embds": False,
    r"num_kv_shared_layers": 0,
    r"n_group|topk_group": 1,
    r"num_(self|cross)_attention_heads": 1,
    r"default_language": "en_XX",
}


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What to cut down besides vocabularies, experts and windows."""

    depth: int | None = DEPTH
    widths: bool = True
    lenient: bool = False  # fill in the fields that were left empty, and do without the optional parts
    pixels: int | None = PIXELS
    first: dict = dataclasses.field(default_factory=dict)  # rules that come before all others
    inherit: bool = False  # keep what a configuration sets in its parts, instead of the parts' own defaults


# Each keeps more of the default, since fields depend on each other in ways that their names do not tell.
RECIPES = (
    Recipe(),
    Recipe(lenient=True),
    Recipe(depth=None, lenient=True),
    Recipe(widths=False),
    Recipe(depth=None, widths=False),
    Recipe(widths=False, pixels=None),
)


def shrink(full, recipe, idle, is_idle=False):
    """A small configuration like `full`, without dropout. Fields that need no change are derived anew.

    The parts whose names match `idle` will get no input, and keep one layer.
    """
    depth = 1 if is_idle else recipe.depth
    depths = {v for name, v in vars(full).items() if re.fullmatch(DEPTHS, name) and type(v) is int}
    changes, own = {}, vars(type(full)() if recipe.inherit else full)
    for field in dataclasses.fields(full):
        name, value = field.name, vars(full).get(field.name)
        if isinstance(value, PreTrainedConfig):
            changes[name] = shrink(value, recipe, idle, is_idle or bool(re.search(idle, name)))
        elif (small := _shrink_field(name, value, recipe, depth, depths)) != value or own.get(name) != value:
            changes[name] = small
    return type(full)(**changes)


def _shrink_field(name, value, recipe, depth, depths):
    if (rule := look_up(recipe.first, name)) is not None:
        return rule(value) if callable(rule) else rule
    if recipe.lenient and (given := look_up(LENIENT, name)) is not None:
        return given
    if re.search("drop|jitter", name) and isinstance(value, float | list | tuple):
        return 0.0 if isinstance(value, float) else type(value)([0.0] * len(value))
    if isinstance(value, list | tuple) and depth:
        if len(value) in depths and len(value) > depth:
            return _every_kind(value, depth)
        if name == "image_size":
            return type(value)(min(side, recipe.pixels or side) for side in value)
        if name == "depths":
            return type(value)(min(blocks, 2) for blocks in value)
    most = look_up(ALWAYS | (WIDTHS if recipe.widths else {}) | {"image_size": recipe.pixels}, name)
    if value is None and recipe.lenient and re.fullmatch(REQUIRED, name):
        return most
    if type(value) is not int:
        return value
    if re.search(r"token_(id|index)$", name):
        return value if value < VOCABULARY else VOCABULARY - 1 - value % 16
    if re.fullmatch(DEPTHS, name):
        return depth if depth and value > 1 else value
    return min(value, most or value)


def look_up(table, name):
    return next((value for pattern, value in table.items() if re.fullmatch(pattern, name)), None)


def _every_kind(per_layer, depth):
    """The first entries of a list with one for each layer, but keeping the first of each kind."""
    firsts = sorted({per_layer.index(entry) for entry in per_layer})[:depth]
    others = [index for index in range(len(per_layer)) if index not in firsts]
    return type(per_layer)(per_layer[index] for index in sorted([*firsts, *others[: depth - len(firsts)]]))
