"""Rows for transformers' speech, vision and image-text tasks, with the labels that each task scores.

Each task is a function that takes a model and yields ways to make a row of a given size.
"""

import functools

import torch
from torch.utils import _pytree

from tests.breadth import media
from tests.breadth.models import CLASSES, DoesNotRun
from tests.breadth.rows import accepted, arguments, mask, setting, targets, words

SIDE = 64


def ctc(model):
    def row(sound, padding, size):
        return accepted(model.forward, sound(size)) | {"labels": targets(size // 3, padding)}

    for sound in media.sounds(model):
        for padding in (-100, model.config.pad_token_id):
            yield functools.partial(row, sound, padding)


def speech_to_text(model):
    def row(sound, size):
        return accepted(model.forward, sound(size)) | {"labels": targets(19 - size)}

    for sound in media.sounds(model):
        if "input_ids" in arguments(model.forward) and not model.config.is_encoder_decoder:
            yield functools.partial(_prompt, model, "audio", sound)
            yield functools.partial(_prompt, model, "audio", functools.partial(_unmasked, sound))
        else:
            yield functools.partial(row, sound)


def _unmasked(sound, size):
    """Some models want a mask of the encoder's output, and can do without one."""
    return {name: value for name, value in sound(size).items() if "mask" not in name}


def detection(model):
    def row(size):
        inputs = _photo(model, size)
        count = _objects(size)
        boxes = torch.cat([0.3 + 0.4 * torch.rand(count, 2), 0.1 + 0.3 * torch.rand(count, 2)], 1)
        labels = {"class_labels": torch.randint(CLASSES, (count,)), "boxes": boxes}
        if "Segmentation" in type(model).__name__:
            labels["masks"] = _masks(count, inputs["pixel_values"].shape[-1])
        if "input_ids" in arguments(model.forward):  # the names of the classes, with BERT's full stops
            inputs["input_ids"] = torch.tensor([[101, 7, 102, 8, 102, 9, 102]])
        return inputs | {"labels": [labels]}

    yield row


def segmentation(model):
    def semantic(size):
        inputs = _photo(model, size)
        side = inputs["pixel_values"].shape[-1]
        labels = torch.randint(CLASSES, (1, side, side))
        labels[:, side * size // 16 :] = setting(
            model.config, "semantic_loss_ignore_index", "loss_ignore_index", default=255
        )
        return inputs | {"labels": labels}

    def universal(size):
        inputs, count = _photo(model, size), _objects(size)
        masks = _masks(count, inputs["pixel_values"].shape[-1])
        inputs |= {"mask_labels": [masks], "class_labels": [torch.randint(CLASSES, (count,))]}
        if "task_inputs" in arguments(model.forward):
            config = model.config
            texts = config.num_queries - config.text_encoder_n_ctx
            inputs["task_inputs"] = torch.randint(5, 20, (1, config.task_seq_len))
            inputs["text_inputs"] = torch.randint(5, 20, (1, texts, config.text_encoder_context_length))
        return inputs

    if "mask_labels" in arguments(model.forward):
        yield universal
    elif hasattr(model.config, "num_queries"):
        yield from detection(model)
    else:
        yield semantic


def _photo(model, size):
    side = setting(model.config, "image_size", default=SIDE)
    side = side if isinstance(side, int) else side[0]
    real = torch.ones(1, side, side, dtype=torch.long)
    real[..., side * (16 + size) // 32 :] = 0
    pixels = torch.randn(1, 3, side, side) * real
    return {"pixel_values": pixels} | accepted(model.forward, {"pixel_mask": real})


def _objects(size):
    return 1 + size % 4


def _masks(count, side):
    return (
        (torch.rand(count, 4, 4) < 0.4)
        .float()
        .repeat_interleave(side // 4, 1)
        .repeat_interleave(side // 4, 2)
    )


def contrastive(model):
    def row(medium, size):
        text = {"input_ids": words(size, model.config.get_text_config()), "attention_mask": mask(size)}
        return accepted(model.forward, medium(size)) | text | {"return_loss": True}

    sees = any(name.startswith("pixel_values") for name in arguments(model.forward))
    for medium in media.images(model) if sees else media.sounds(model):
        yield functools.partial(row, medium)


def image_to_text(model):
    def row(image, size):
        inputs = image(size) | {"labels": targets(19 - size)}
        if "input_ids" in arguments(model.forward) and "decoder_input_ids" not in arguments(model.forward):
            ids = words(size, model.config.get_text_config())
            labels = ids.masked_fill(mask(size) == 0, -100)
            inputs |= {"input_ids": ids, "attention_mask": mask(size), "labels": labels}
        return inputs

    for image in media.images(model):
        if _placeholder(model.config, "image") is not None:
            yield functools.partial(_prompt, model, "image", image)
        yield functools.partial(row, image)


def _placeholder(config, medium):
    return setting(config, f"{medium}_token_id", f"{medium}_token_index")


def _prompt(model, medium, layout, size):
    """Two words, a placeholder for each of the medium's features, and the answer. `collate` pads the rest."""
    inputs = accepted(model.forward, layout(size))
    inputs.pop("attention_mask", None)
    count, token = _count_features(model, medium, inputs), _placeholder(model.config, medium)
    text = torch.randint(5, 20, (1, size))
    ids = torch.cat([text[:, :2], torch.full((1, count), token), text[:, 2:]], 1)
    labels = ids.clone()
    labels[:, : 2 + count] = -100
    if model.config.is_encoder_decoder:
        labels = targets(19 - size)
    inputs |= {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}
    kinds = dict.fromkeys(
        ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids"), (ids == token).long()
    )
    question = {"qformer_input_ids": targets(size, 0), "qformer_attention_mask": mask(size)}
    return inputs | accepted(model.forward, kinds | question)


@torch.no_grad()
def _count_features(model, medium, inputs):
    """A processor would work this out. Here the model's own encoder tells."""
    if count := getattr(model.config, "num_query_tokens", None):
        return count
    name = f"get_{medium}_features"
    encode = next((getattr(part, name) for part in (model.base_model, model) if hasattr(part, name)), None)
    if encode is None:
        raise DoesNotRun(f"it has no {name}, to count the placeholders by")
    (_, values), *rest = inputs.items()
    features = encode(values, **accepted(encode, dict(rest)), return_dict=True).pooler_output
    return sum(part.shape[:-1].numel() for part in _pytree.tree_leaves(features))
