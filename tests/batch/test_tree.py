import dataclasses
import enum
import threading
from collections import ChainMap, UserDict, defaultdict, deque
from collections.abc import Mapping
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from pipehelper.batch import describe, leaves, map_tensors, named_leaves, snapshot, write_back
from pipehelper.batch.tree import MAX_DEPTH
from tests.batch.trees import CONTAINERS, Frozen, Pair, Record, assert_same

X, Y = torch.zeros(2), torch.ones(3)
every_container = pytest.mark.parametrize("make", CONTAINERS.values(), ids=CONTAINERS)


class Cache:
    def __init__(self, *layers):
        self.layers = list(layers)

    def reorder_cache(self, order): ...


def plus_one(tensor):
    return tensor + 1


@every_container
def test_mapping_keeps_the_type_and_leaves_the_original(make):
    tree = make(X, make("text", Y))
    assert_same(map_tensors(plus_one, tree), make(X + 1, make("text", Y + 1)))
    assert [id(leaf) for leaf in leaves(tree)] == [id(X), id("text"), id(Y)]


@every_container
def test_only_containers_with_a_change_are_copied(make):
    untouched = make(Y, None)
    tree = (make(X, None), untouched)
    assert map_tensors(lambda t: t, tree) is tree
    assert map_tensors(lambda t: t + 1 if t is X else t, tree)[1] is untouched


def test_paths_read_as_python():
    named = named_leaves({"a": [None, Pair(X, Record(1, {3: Y}))], "size": torch.Size([1, 2])})
    assert [describe(path, "batch") for path, _ in named] == [
        "batch['a'][0]",
        "batch['a'][1].left",
        "batch['a'][1].right.left",
        "batch['a'][1].right.right[3]",
        "batch['size']",
    ]
    assert dict(named)["a", 1, "left"] is X


def test_caches_are_entered_only_on_request():
    cache = Cache(Cache(X))
    assert leaves([cache]) == [cache]
    assert map_tensors(plus_one, cache) is cache
    assert map_tensors(plus_one, cache, caches=True).layers[0].layers[0].tolist() == [1, 1]
    assert cache.layers[0].layers[0] is X


def test_modules_and_classes_are_leaves():
    class Model(nn.Linear):
        def reorder_cache(self, order): ...

    tree = [Model(1, 1), Record, Cache]
    assert leaves(tree, caches=True) == tree


def test_the_extras_of_a_container_survive():
    class Attributes(dict):
        def __init__(self, **entries):
            super().__init__(entries)
            self.__dict__ = self

    @dataclasses.dataclass
    class Masked:
        ids: torch.Tensor

        def __post_init__(self):
            self.mask = self.ids * 5

    assert map_tensors(plus_one, defaultdict(list, a=X))["new"] == []
    assert map_tensors(plus_one, Attributes(a=X)).a.tolist() == [1, 1]
    assert map_tensors(plus_one, Masked(Y)).mask.tolist() == [6, 6, 6]


def test_a_mapping_with_hidden_storage_is_not_written_through():
    chain = ChainMap({"a": X})
    assert map_tensors(plus_one, chain)["a"].tolist() == [1, 1]
    assert chain["a"] is X


def test_a_mapping_that_cannot_be_rebuilt_is_named():
    class Fixed(Mapping):
        def __init__(self): ...
        def __getitem__(self, key):
            return X

        def __iter__(self):
            return iter("a")

        def __len__(self):
            return 1

    with pytest.raises(TypeError, match="Cannot rebuild a Fixed"):
        map_tensors(plus_one, Fixed())


@pytest.mark.parametrize("walk", [leaves, named_leaves, lambda tree: map_tensors(plus_one, tree)])
def test_the_limit_of_nesting(walk):
    tree = X
    for _ in range(MAX_DEPTH):
        tree = [tree]
    walk(tree)
    loop = {}
    loop["a"] = loop["b"] = [loop, loop]
    for unfit in ([tree], loop):
        with pytest.raises(ValueError, match="contains itself, or is nested more than 100"):
            walk(unfit)


def moved(tree):
    rebuilt = []
    return map_tensors(plus_one, tree, caches=True, rebuilt=rebuilt), rebuilt


def test_write_back_repeats_edits_of_a_list():
    skips, new = [X, Y], torch.ones(1)
    duplicate, rebuilt = moved(skips)
    duplicate.pop(0)
    duplicate.append(new)
    write_back(rebuilt)
    assert [id(item) for item in skips] == [id(Y), id(new)]


@pytest.mark.parametrize("cls", [dict, UserDict])
def test_write_back_repeats_edits_of_a_mapping(cls):
    inner = [X]
    state = cls(kept=X, gone=Y, changed=Y, inner=inner)
    duplicate, rebuilt = moved(state)
    del duplicate["gone"]
    duplicate.update(changed=1, added=2)
    duplicate["inner"].append(3)
    state["direct"] = 4
    write_back(rebuilt)
    assert state.pop("kept") is X and state.pop("inner") is inner
    assert inner[0] is X and inner[1:] == [3]
    assert state == {"changed": 1, "added": 2, "direct": 4}


def test_write_back_repeats_edits_of_attributes():
    record, cache = Record(X, Y), Cache(X)
    (ours, theirs), rebuilt = moved((record, cache))
    ours.right, ours.note = 1, 2
    del theirs.layers
    write_back(rebuilt)
    assert record.left is X and (record.right, record.note) == (1, 2)
    assert vars(cache) == {}


def test_only_mutable_containers_are_recorded():
    inner = [X]
    _, rebuilt = moved((Frozen(inner, X), Pair(X, X), [None]))
    assert [id(record.original) for record in rebuilt] == [id(inner)]


def test_a_list_passed_twice_stays_one_list():
    skips = [X]
    (one, other), rebuilt = moved((skips, {"again": skips}))
    one.append(1)
    other["again"].append(2)
    write_back(rebuilt)
    assert skips[1:] == [1, 2]


@every_container
def test_a_snapshot_shares_tensors_but_not_what_holds_them(make):
    inner = [X]
    saved = snapshot(make(inner, Y))
    inner.append(1)
    assert_same(saved, make([X], Y))
    assert leaves(saved)[0] is X


def test_a_snapshot_copies_plain_objects_and_follows_cycles():
    state = SimpleNamespace(cache=Cache(X), seen={1}, queue=deque([X]), generator=torch.Generator())
    state.itself = state.cache.owner = state
    saved = snapshot((state, state.cache))
    state.cache.layers[0] = Y
    state.seen.add(2)
    state.queue.pop()
    drawn = torch.rand(3, generator=state.generator)
    assert saved[0].itself is saved[0] is saved[1].owner and saved[0].cache is saved[1]
    assert saved[1].layers[0] is X and saved[0].seen == {1} and len(saved[0].queue) == 1
    assert torch.equal(torch.rand(3, generator=saved[0].generator), drawn)


def test_a_snapshot_shares_what_must_not_or_cannot_be_copied():
    class Owner:
        def __init__(self):
            self.handle = 1

        def __del__(self): ...

    class Refuses:
        def __init__(self):
            self.handle = 1

        def __reduce_ex__(self, protocol):
            raise RuntimeError

    mode = enum.Enum("Mode", "A").A
    shared = [nn.Linear(1, 1), plus_one, torch, Record, threading.Lock(), object(), mode, Owner(), Refuses()]
    assert all(a is b for a, b in zip(snapshot(shared), shared, strict=True))
