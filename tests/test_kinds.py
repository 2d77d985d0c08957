"""Which calls share what was learnt of the first."""

import copy
import gc
import types
import weakref
from functools import partial, wraps

import pytest
import torch
from torch import nn
from torch.nn import functional

from pipehelper import Chunks, Pipeline
from pipehelper.batch import cut
from pipehelper.batch.containers import _slots, kind_of
from pipehelper.calls.kinds import kind_of_call, variables_of
from tests.support import assert_same_gradients

X = torch.ones(4, 3)
RECORD = []


def causal(model, chunk):
    return functional.cross_entropy(
        model(chunk["ids"])[:, :-1].flatten(0, 1), chunk["labels"][:, 1:].flatten()
    )


def masked(model, chunk):
    return functional.cross_entropy(model(chunk["ids"]).flatten(0, 1), chunk["labels"].flatten())


class Holder:
    def __init__(self, inner):
        self.inner, self.steps = inner, 0

    def __call__(self, *args):
        return self.compute(*args)

    def compute(self, *args):
        return self.inner(*args)


class Objective(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args):
        return self.inner(*args)


def by_key(function):
    table = {"loss": function}
    return lambda *args: table["loss"](*args)


WRAPPERS = {
    "decorator": lambda f: torch.autocast("cpu", enabled=False)(lambda *args: f(*args)),
    "wraps": lambda f: wraps(masked)(lambda *args: f(*args)),
    "default": lambda f: lambda *args, f=f: f(*args),
    "partial": lambda f: partial(lambda inner, *args: inner(*args), f),
    "method": lambda f: Holder(f).compute,
    "object": Holder,
    "module": Objective,
    "dictionary": by_key,
}


def kind(function=masked, batch=X, chunks=2):
    return kind_of_call(function, cut(batch, chunks))


@pytest.mark.parametrize("depth", [1, 4])
@pytest.mark.parametrize("name", WRAPPERS)
def test_wrapped_losses_differ_and_fresh_wrappers_do_not(name, depth):
    def wrapped(function):
        for _ in range(depth):
            function = WRAPPERS[name](function)
        return function

    assert kind(wrapped(causal)) != kind(wrapped(masked))
    assert len({kind(wrapped(causal)), kind(wrapped(causal))}) == 1


def test_the_second_loss_behind_a_decorator_gets_its_own_weights():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 9))
    batch = {"ids": torch.randint(9, (8, 4)), "labels": torch.randint(9, (8, 4))}
    batch["labels"][:3, :3] = -100
    reference, wrap = copy.deepcopy(model), torch.autocast("cpu", enabled=False)
    with Pipeline(model, ["cpu", "cpu"], chunks=4) as pipe:
        for loss in (causal, masked):
            pipe.forward_backward(batch, wrap(loss))
            loss(reference, batch).backward()
    assert_same_gradients(model, reference)


def test_numbers_count_by_being_zero_and_small_ones_by_their_magnitude():
    def closing_over(number):
        options = types.SimpleNamespace(alpha=number, unread=str(number))
        return kind(lambda: number), kind(lambda: options.alpha)

    assert all(a != b for a, b in zip(closing_over(0.0), closing_over(0.5), strict=True))
    assert closing_over(0.5) == closing_over(0.2) != closing_over(0.002)
    assert len(set(map(closing_over, range(2, 50)))) == 1


def test_an_index_into_a_list_of_losses():
    losses = [causal, causal, causal, masked]
    assert len({kind(lambda index=index: losses[index]) for index in (2, 3)}) == 2


def test_options_in_the_batch():
    options = [None, "a", "b", True, False, ["a"] * 4, X, 0.0, 0.5, causal, masked]
    kinds = {kind(batch={"x": X, "option": option}) for option in options}
    assert len(kinds | {kind(batch={"x": X})}) == len(options) + 1
    calls = [cut(((mode,), {"x": X}), 2, call=True) for mode in "ab"]
    assert len({kind_of_call(None, call) for call in calls}) == 2


@pytest.mark.filterwarnings("error")
def test_the_rows_do_not_change_the_kind():
    def batch(start, stop):
        rows = range(start, stop)
        return {
            "x": torch.ones(len(rows), 3),
            "step": stop,
            "text": [f"row {row}" for row in rows],
            "ids": tuple(map(str, rows)),
            "flags": [row % 2 == 0 for row in rows],
            "tags": [list(range(row)) for row in rows],
            "image": [torch.ones(9, row) if row % 2 else None for row in rows],
            "targets": [{"boxes": torch.ones(row, 4)} for row in rows],
            "states": [torch.ones(len(rows), 3)] * 2,
        }

    spans = [(0, 8), (0, 1), (1, 2), (1, 3), (2, 5), (3, 7)]
    assert len({kind(batch=batch(*span), chunks=chunks) for span in spans for chunks in (1, 2, 8)}) == 1
    named = [Chunks({"x": X, "id": f"{step}-{index}"} for index in range(2)) for step in range(3)]
    assert len({kind(batch=each) for each in named}) == 1


def test_a_kind_keeps_nothing_alive():
    def make():
        model, tensor = nn.Linear(2, 2), torch.ones(4)

        class Loss:
            def __call__(self):
                return model(tensor)

        return kind(Holder(Loss()), (tensor, model)), [weakref.ref(model), weakref.ref(tensor)]

    found, references = make()
    kind_of.cache_clear()  # These two remember classes, whatever becomes of the kind.
    _slots.cache_clear()
    gc.collect()
    assert hash(found) is not None and not any(reference() for reference in references)


def test_the_variables_of_a_function():
    count, default, argument, appended = 7, {}, set(), []
    add = appended.append

    def loss(given, table=default):
        nonlocal count
        count += 1
        RECORD.append(add(torch.ones(1), nn.Linear, masked))

    holder = Holder(partial(loss, argument))
    found = variables_of(torch.no_grad()(holder.compute))
    for wanted in (RECORD, default, argument, appended, holder, *loss.__closure__):
        assert sum(value is wanted for value in found) == 1
    assert not any(isinstance(value, (type, types.ModuleType, types.FunctionType)) for value in found)
