"""Batches that are made one row at a time, so that a row can be kept while the others change."""

import dataclasses
import inspect
from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional

from tests.breadth.models import LENGTHS

# A row's size sets its padding and its number of labels. No chunk weighs the same in both batches.
SIZES = (LENGTHS, (6, 8, 16, 15, 12, 5))
LONGEST, ROWS = max(LENGTHS), len(LENGTHS)
KEPT = 2  # neither the first row nor the last, since a model may serve its rows in order


def call_model(model, batch):
    return model(**batch)


def own_loss(model, batch):
    return model(**batch).loss


@dataclasses.dataclass
class Case:
    """A model, and what a user would train it with."""

    model: nn.Module
    batches: list[dict]  # one for each step
    mixed: dict  # the second batch, with row `KEPT` taken from the first
    compute_loss: Callable = own_loss
    predict: Callable = call_model


@dataclasses.dataclass
class Shared:
    """A tensor or list that is the same for all rows. It goes into the batch once, with no marker."""

    value: object


def case_of(model, make_row, **functions):
    """`make_row(size)` gives a batch of one row, padded to `LONGEST`."""
    return case_of_rows(model, *([make_row(size) for size in sizes] for sizes in SIZES), **functions)


def case_of_rows(model, first, second, **functions):
    mixed = [*second[:KEPT], first[KEPT], *second[KEPT + 1 :]]
    return Case(model, [collate(first), collate(second)], collate(mixed), **functions)


def collate(rows):
    return {name: _join(name, [row[name] for row in rows]) for name in rows[0]}


def _join(name, values):
    first = values[0]
    if isinstance(first, torch.Tensor):
        if first.ndim == 2:  # a prompt is as long as its image or sound makes it
            longest, padding = max(value.shape[1] for value in values), -100 if name == "labels" else 0
            values = [functional.pad(x, (0, longest - x.shape[1]), value=padding) for x in values]
        return torch.cat(values)
    if isinstance(first, list):
        return [item for value in values for item in value]
    return first.value if isinstance(first, Shared) else first


def mask(size, scale=1):
    return (torch.arange(LONGEST * scale) < size * scale).long()[None]


def words(size, config):
    """A row of ordinary tokens, ended and padded as a tokenizer would."""
    ids = torch.randint(5, 20, (1, LONGEST))
    if isinstance(end := getattr(config, "eos_token_id", None), int):
        ids[0, size - 1] = end
    return ids.masked_fill(mask(size) == 0, getattr(config, "pad_token_id", None) or 0)


def targets(count, padding=-100):
    return torch.randint(5, 20, (1, LONGEST)).masked_fill(mask(count) == 0, padding)


def arguments(function):
    return inspect.signature(function).parameters


def accepted(function, inputs):
    """Those of `inputs` that `function` names."""
    return {name: value for name, value in inputs.items() if name in arguments(function)}


def setting(config, *names, default=None):
    """The first of these fields that is set in `config`, or failing that in one of its parts."""
    for name in names:
        if (value := getattr(config, name, None)) is not None:
            return value
    parts = (part for part in vars(config).values() if hasattr(part, "model_type"))
    return next((value for part in parts if (value := setting(part, *names)) is not None), default)
