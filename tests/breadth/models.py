"""A tiny model and a ragged batch for each class that transformers lists under five tasks."""

import copy
import inspect
from dataclasses import replace

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto

from tests.breadth.configs import PIXELS, RECIPES, shrink

TASKS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "sequence": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "image": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
}
LENGTHS = (16, 11, 5, 16, 7, 13)  # cut in four, the chunks differ in rows, padding and scored labels
TARGET_LENGTHS = (4, 12, 9, 3, 12, 6)
CLASSES = 3
MOST_PARAMETERS = 40e6


class DoesNotRun(Exception):
    """The architecture cannot be tried, for a reason that has nothing to do with pipelines."""


def architectures():
    """The task and model type of each class, by its name. A class listed twice counts once."""
    found = {}
    for task, table in TASKS.items():
        for model_type, names in table.items():
            for name in [names] if isinstance(names, str) else names:
                found.setdefault(name, (task, model_type))
    return found


def build(name, first=None):
    """The smallest model of this class that trains on one device, and its batch. `first` is a `Recipe`'s."""
    task, model_type = architectures()[name]
    reasons = []
    for recipe in RECIPES:
        torch.manual_seed(0)
        try:
            return _build(getattr(transformers, name), task, model_type, replace(recipe, first=first or {}))
        except Exception as error:
            reasons.append(f"{type(error).__name__}: {' '.join(str(error).split())[:200]}")
    raise DoesNotRun(" | ".join(dict.fromkeys(reasons)))


def _build(kind, task, model_type, recipe):
    full = (kind.config_class or transformers.CONFIG_MAPPING[model_type])()
    config = shrink(full, recipe, idle="text" if task == "image" else "vision|audio|vq|tokenizer")
    for part in (config, config.get_text_config()):
        if getattr(part, "pad_token_id", None) is None:
            part.pad_token_id = 0
    if task == "causal" and hasattr(config, "is_decoder"):
        config.is_decoder = True
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = config.pad_token_id
    if task in ("sequence", "image"):
        config.num_labels = CLASSES
    with torch.device("meta"):
        if (size := kind(config).num_parameters()) > MOST_PARAMETERS:
            raise DoesNotRun(f"{size / 1e6:.0f} million parameters remain")
    model, batch = kind(config).float().train(), _batch(kind, task, config)
    perturb(model)
    _freeze_norms(model, batch)
    unused = copy.deepcopy(model)
    loss = model(**copy.deepcopy(batch)).loss
    loss.backward()
    if not all(x.isfinite().all() for x in (loss, *(p.grad for p in model.parameters())) if x is not None):
        raise DoesNotRun("its loss or gradient is not finite")
    if not torch.equal(loss, copy.deepcopy(unused)(**copy.deepcopy(batch)).loss):
        raise DoesNotRun("it draws random numbers even without dropout, so no two runs agree")
    return unused, batch


def _batch(kind, task, config):
    rows = len(LENGTHS)
    classes = torch.arange(rows) % CLASSES
    classes[1] = -100
    if task == "image" and kind.main_input_name != "input_ids":
        vision = getattr(config, "vision_config", config)
        side = getattr(vision, "image_size", None) or PIXELS
        shape = (side, side) if isinstance(side, int) else side
        pixels = torch.randn(rows, getattr(vision, "num_channels", 3), *shape)
        return {kind.main_input_name: pixels, "labels": classes}

    text = config.get_text_config()
    ids, mask = _tokens(LENGTHS, text)
    if task in ("sequence", "image"):
        labels = classes
    elif task == "seq2seq" and config.is_encoder_decoder:
        labels, scored = _tokens(TARGET_LENGTHS, text)
        labels[~scored] = -100
    else:
        labels = ids.masked_fill(~mask, -100)
        labels[::2, 1:3] = -100  # a prompt, or tokens that were not masked
    batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}
    if not {"attention_mask", "kwargs"} & set(inspect.signature(kind.forward).parameters):
        del batch["attention_mask"]
    return batch


def _tokens(lengths, config):
    """Rows of ordinary tokens, each ended and padded as a tokenizer would, and their mask."""
    lengths = torch.tensor(lengths)
    ids = torch.randint(5, 20, (len(lengths), int(lengths.max())))
    if isinstance(end := getattr(config, "eos_token_id", None), int) and end != config.pad_token_id:
        ids[torch.arange(len(lengths)), lengths - 1] = end
    mask = torch.arange(ids.shape[1]) < lengths[:, None]
    return ids.masked_fill(~mask, config.pad_token_id), mask


@torch.no_grad()
def perturb(model):
    """Make the gradient comparable, and make it reach every weight."""
    for parameter in model.parameters():
        if parameter.is_floating_point():  # a gate or a layer scale that starts at zero hides all behind it
            parameter.add_(torch.randn_like(parameter), alpha=0.02)
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0


@torch.no_grad()
def _freeze_norms(model, batch):
    # BatchNorm in training is no function of one row. It is frozen, with statistics that suit the weights.
    if norms := [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]:
        for norm in norms:
            norm.momentum = 1.0
        model(**batch)
        for norm in norms:
            norm.eval()
