"""Containers of every kind, arbitrary nestings of them, and a comparison that minds their types."""

import dataclasses
from collections import OrderedDict, UserDict, defaultdict, namedtuple
from types import MappingProxyType

import torch
from hypothesis import strategies as st

Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass
class Record:
    left: object
    right: object


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    left: object
    right: object


@dataclasses.dataclass
class Derived:
    left: object
    other: dataclasses.InitVar[object]
    right: object = dataclasses.field(init=False)

    def __post_init__(self, other):
        self.right = other


class Batch(dict):
    """A dict whose constructor takes something else."""

    def __init__(self, left, right):
        super().__init__(left=left, right=right)


class Items(list):
    pass


CONTAINERS = {
    "tuple": lambda a, b: (a, b),
    "list": lambda a, b: [a, b],
    "dict": lambda a, b: {"left": a, 7: b},
    "OrderedDict": lambda a, b: OrderedDict(right=a, left=b),
    "defaultdict": lambda a, b: defaultdict(list, left=a, right=b),
    "UserDict": lambda a, b: UserDict(left=a, right=b),
    "mappingproxy": lambda a, b: MappingProxyType({"left": a, "right": b}),
    "dict subclass": Batch,
    "list subclass": lambda a, b: Items([a, b]),
    "named tuple": Pair,
    "structseq": lambda a, b: torch.return_types.max((a, b)),
    "dataclass": Record,
    "frozen with slots": Frozen,
    "init=False": Derived,
}


def nestings(leaf):
    """Trees of ``leaf``. No container holds only plain values, which could pass for one value per row."""
    plain = st.sampled_from([None, 3, 0.5, "text", True, torch.Size([2, 2]), torch.float16])
    kinds = st.sampled_from(list(CONTAINERS.values()))

    def wrap(inner):
        return st.builds(
            lambda kind, a, b, swap: kind(*[a, b][::swap]),
            kinds,
            inner,
            inner | plain,
            st.sampled_from([1, -1]),
        )

    return st.recursive(leaf, wrap, max_leaves=6)


def tensors(rows, dim=0):
    """Tensors with ``rows`` along ``dim``, in which no two values are equal."""

    def make(sizes, extra):
        shape = list(sizes[: max(dim, -dim - 1) + extra])
        shape.insert(dim if dim >= 0 else len(shape) + 1 + dim, rows)
        return torch.arange(float(torch.Size(shape).numel())).reshape(shape).clone().requires_grad_()

    return st.builds(make, st.tuples(*[st.integers(1, 3)] * 3), st.integers(0, 1))


def entries(node):
    """A container's entries, or ``None`` for a leaf. Written apart from the walk that it checks."""
    if dataclasses.is_dataclass(node):
        return [(field.name, getattr(node, field.name)) for field in dataclasses.fields(node)]
    if hasattr(node, "keys"):
        return list(node.items())
    if isinstance(node, (list, tuple)) and not isinstance(node, torch.Size):
        return list(enumerate(node))
    return None


def flat(node):
    found = entries(node)
    return [node] if found is None else [leaf for _, value in found for leaf in flat(value)]


def tensors_in(node):
    return [leaf for leaf in flat(node) if isinstance(leaf, torch.Tensor)]


def assert_same(actual, expected, *, values=True):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert not values or torch.equal(actual, expected)
    elif entries(expected) is None:
        assert actual == expected
    else:
        assert [key for key, _ in entries(actual)] == [key for key, _ in entries(expected)]
        for (_, ours), (_, theirs) in zip(entries(actual), entries(expected), strict=True):
            assert_same(ours, theirs, values=values)


def anything():
    """Arbitrary input, mostly unfit."""
    shapes = st.lists(st.integers(0, 3), max_size=3)
    leaf = shapes.map(torch.zeros) | st.sampled_from([None, 1, float("nan"), "a", b"b", object(), len, {1}])
    return st.recursive(
        leaf,
        lambda inner: (
            st.lists(inner, max_size=3)
            | st.lists(inner, max_size=3).map(tuple)
            | st.dictionaries(st.sampled_from(["a", "loss", 0]), inner)
        ),
        max_leaves=6,
    )
