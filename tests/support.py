"""Small models, and the comparison with the unsplit model that most tests make."""

import copy

import torch
from torch import nn
from torch.nn import functional

from pipehelper import Pipeline, schedules

SCHEDULES = ("auto", *schedules.NAMES)
WIDTH, VOCABULARY = 8, 11


class Block(nn.Module):
    def __init__(self, width=WIDTH, dropout=0.0):
        super().__init__()
        self.norm, self.up, self.down = (
            nn.LayerNorm(width),
            nn.Linear(width, 2 * width),
            nn.Linear(2 * width, width),
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, x, mask=None):
        update = self.dropout(self.down(functional.gelu(self.up(self.norm(x)))))
        return x + (update if mask is None else update * mask)


class LanguageModel(nn.Module):
    """An embedding, blocks that all take one mask, and a head that is tied unless told otherwise."""

    def __init__(self, layers=8, width=WIDTH, vocabulary=VOCABULARY, dropout=0.0, tied=True):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.layers = nn.ModuleList(Block(width, dropout) for _ in range(layers))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, ids):
        x = self.embed(ids)
        mask = (ids > 0).unsqueeze(-1).to(x.dtype)
        for layer in self.layers:
            x = layer(x, mask)
        return self.head(self.norm(x))


def tokens(rows=9, length=6, vocabulary=VOCABULARY):
    """A batch for `LanguageModel` whose rows have unequal numbers of scored labels."""
    ids, labels = torch.randint(vocabulary, (2, rows, length))
    labels[torch.arange(length) >= torch.randint(1, length + 1, (rows, 1))] = -100
    return {"ids": ids, "labels": labels}


def language_loss(model, batch):
    return functional.cross_entropy(model(batch["ids"]).flatten(0, 1), batch["labels"].flatten())


def mlp(layers=8, width=WIDTH):
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(layers)))


def pairs(rows=9, width=WIDTH):
    return torch.randn(rows, width), torch.randn(rows, width)


def squared_error(model, batch):
    return functional.mse_loss(model(batch[0]), batch[1])


def gradients(model):
    return {name: None if p.grad is None else p.grad.cpu().clone() for name, p in model.named_parameters()}


def assert_same_gradients(model, reference, **tolerances):
    """Parameter by parameter. One that gets no gradient must get none in both."""
    expected = gradients(reference)
    assert any(gradient is not None for gradient in expected.values())
    torch.testing.assert_close(gradients(model), expected, **(tolerances or {"rtol": 1e-4, "atol": 1e-5}))


def assert_trains_like_unsplit(model, devices, batch, compute_loss, *, steps=2, weight=None, **options):
    """Compare loss and gradients with the whole batch's. The first step probes, and the second does not."""
    reference = copy.deepcopy(model)
    expected = compute_loss(reference, copy.deepcopy(batch))
    expected.backward()
    pipe = Pipeline(model, devices, **{"chunks": 4, "timeout": 60, **options})
    for _ in range(steps):
        model.zero_grad()
        result = pipe.forward_backward(copy.deepcopy(batch), compute_loss, weight=weight)
        torch.testing.assert_close(result.loss.cpu(), expected.detach(), rtol=1e-4, atol=1e-5)
        assert_same_gradients(model, reference)
    return pipe
