"""Two names that transformers has changed since 5.17, the oldest release that we support."""

import transformers as hf

_IS_RENAMED = hasattr(hf.PreTrainedModel, "activation_checkpointing_enable")

CACHE = "cache" if _IS_RENAMED else "past_key_values"
"""The argument, and the field of an output, that holds the keys and values."""

CHECKPOINTING = "activation_checkpointing" if _IS_RENAMED else "gradient_checkpointing"
"""The argument of a trainer that turns on the model's own checkpoints."""


def enable_checkpointing(model, *options):
    getattr(model, f"{CHECKPOINTING}_enable")(*options)


def cache_of(output):
    return getattr(output, CACHE)


def with_cache(cache):
    """The keyword argument that hands a model this cache."""
    return {CACHE: cache}
