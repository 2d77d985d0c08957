"""`SavedState`, which lets an extra run of the user's code leave no trace."""

import collections
import dataclasses
import functools
import queue
import threading
import types

import pytest
import torch
from torch import nn

from pipehelper.runtime.state.saved import SavedState
from pipehelper.runtime.state.tables import contents
from pipehelper.runtime.state.writes import SMALL


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object = None


class Counter:
    def __init__(self):
        self.calls = 0

    def __call__(self, *_):
        self.calls += 1


def holder():
    model = nn.Sequential(nn.Embedding(4, 3, max_norm=0.1), nn.BatchNorm1d(3))
    model.register_buffer("small", torch.tensor([1.0, torch.nan]))
    model.register_buffer("large", torch.zeros(SMALL + 1))
    model.flag, model.items, model.recent = 0, [1], collections.deque([1], maxlen=1)
    model.pair, model.generator = (Slotted(), {"a": 1, "b": 2}), torch.Generator().manual_seed(0)
    model.method, model.partial = Counter().__call__, functools.partial(Counter.__call__, Counter())
    model[1].register_forward_hook(Counter())
    return model


CHANGES = {
    "flag": lambda m: setattr(m, "flag", 1),
    "new": lambda m: setattr(m, "new", torch.ones(2, requires_grad=True) * 2),
    "items": lambda m: m.items.append(2),
    "recent": lambda m: m.recent.append(2),
    "pair.0.value": lambda m: setattr(m.pair[0], "value", 1),
    "pair.1.a": lambda m: m.pair[1].pop("a"),
    "generator": lambda m: torch.rand(1, generator=m.generator),
    "method.calls": lambda m: m.method(),
    "partial.0.calls": lambda m: m.partial(),
    "1.hooks.0.calls": lambda m: m[1].eval()(torch.ones(2, 3)).sum() + m[1].train().eps,
    "small": lambda m: m.small.data.mul_(2),
    "large": lambda m: m.large.data[3:5].add_(1),
    "0.weight": lambda m: m[0](torch.arange(4)),
    "1.weight": lambda m: setattr(m[1].weight, "data", torch.zeros(5)),
    "1.bias": lambda m: nn.init.constant_(m[1].bias, 2),
    "1.bias.requires_grad": lambda m: m[1].bias.requires_grad_(False),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_named_and_undone_again_and_again(name):
    model = holder()
    weights = {key: value.clone() for key, value in model.state_dict().items()}
    saved = SavedState(model)
    with saved.guarding_writes():
        CHANGES[name](model)
    for _ in range(2):
        assert list(saved.changes()) == [name]
        saved.restore()
        assert not saved.changes()
        torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0, equal_nan=True)
        assert list(model.pair[1]) == ["a", "b"]
        CHANGES[name](model)


def test_changed_values_are_copies_without_a_graph():
    model = holder()
    saved = SavedState(model)
    model[1](torch.full((2, 3), 10.0))
    CHANGES["new"](model)
    changes = saved.changes()
    saved.restore()
    assert changes["1.running_mean"].tolist() == [1, 1, 1]
    assert not changes["new"].requires_grad


def test_hooks_that_a_run_adds_are_removed():
    model, calls = nn.Linear(2, 2), Counter()
    saved = SavedState(model)
    model.register_forward_hook(calls, with_kwargs=True)
    model.register_full_backward_hook(calls)
    saved.restore()
    model(torch.ones(2, requires_grad=True)).sum().backward()
    assert calls.calls == 0


def test_others_are_restored_without_entering_their_objects():
    metrics, total, cell = collections.defaultdict(list, loss=[1]), torch.zeros(()), types.CellType(0)
    trainer = types.SimpleNamespace(metrics=metrics, step=0, loader=Counter())
    listed, waiting = [Counter()], queue.Queue()
    saved = SavedState(nn.Linear(2, 2), [trainer, total, cell, listed, waiting, 3, None])
    metrics["loss"].append(2)
    metrics["accuracy"].append(1)
    total += 1
    trainer.step = cell.cell_contents = 1
    trainer.loader()
    listed[0]()
    waiting.put(1)
    assert not saved.changes()
    saved.restore()
    assert (metrics, total, trainer.step, cell.cell_contents) == ({"loss": [1]}, 0, 0, 0)
    assert trainer.loader.calls == listed[0].calls == waiting.qsize() == 1


def test_a_quantised_layer_works_after_its_first_call_is_undone():
    bitsandbytes = pytest.importorskip("bitsandbytes")
    layer = bitsandbytes.nn.Linear8bitLt(16, 16, has_fp16_weights=False).to("cpu")
    saved, x = SavedState(layer), torch.randn(2, 16, dtype=torch.float16)
    with saved.guarding_writes():
        first = layer(x)
    saved.restore()
    assert torch.equal(layer(x), first)


@pytest.mark.parametrize("kind", [collections.deque, collections.OrderedDict.fromkeys])
def test_a_table_is_read_while_another_thread_writes_to_it(kind):
    table, done = kind(range(50)), threading.Event()

    def write():
        while not done.is_set():
            if isinstance(table, collections.deque):
                table.rotate()
            else:
                table["passing"] = None
                del table["passing"]

    (writer := threading.Thread(target=write)).start()
    try:
        assert all(len(contents(table)) >= 50 for _ in range(20_000))
    finally:
        done.set()
        writer.join()
