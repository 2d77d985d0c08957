"""A model as a row of parts: its layers, and all else that holds weights, in order of use."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise, takewhile

from torch import Tensor, nn

from pipehelper.placement.discover.layers import children, companions, is_called, qualify, within
from pipehelper.placement.discover.order import Path, in_order_of_use, mentions


@dataclass(frozen=True, eq=False)
class Part:
    """Something that goes to one device whole.

    Attributes:
        name: Its qualified name.
        module: None for a parameter or buffer that belongs directly to an ancestor of the layers.
        tensors: Its parameters and buffers, also those that it shares.
        is_layer: Whether it is one of the layers.
    """

    name: str
    module: nn.Module | None
    tensors: tuple[Tensor, ...]
    is_layer: bool = False


def tensors_of(module: nn.Module, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Tensor]]:
    """The parameters and buffers, under every name that they have."""
    return chain(
        module.named_parameters(prefix, recurse, remove_duplicate=False),
        module.named_buffers(prefix, recurse, remove_duplicate=False),
    )


def find_parts(model: nn.Module, layers: Collection[str]) -> list[Part]:
    """List the parts in the order in which the model's code seems to use them."""
    goes_with = companions(model, layers)
    # Keep only the names. `walk` is a reference cycle, and would keep any modules that it captures alive.
    layers = frozenset(layers)
    opened = {
        name[:end] for name in (*layers, *goes_with) for end, letter in enumerate(name) if letter == "."
    }

    def walk(name: str, module: nn.Module, hints: Sequence[Path]) -> Iterator[Part]:
        # An ancestor may reach through this module, as in `self.transformer.wte(x)`.
        paths = [*hints, *mentions(module)]
        members: dict[str, Tensor | nn.Module] = dict(tensors_of(module, recurse=False))
        members |= children("", module)
        listed = isinstance(module, nn.ModuleList)
        for key in list(members) if listed else in_order_of_use(list(members), paths):
            member, qualified = members[key], qualify(name, key)
            if isinstance(member, Tensor):
                yield Part(qualified, None, (member,))
            elif qualified in opened or not is_called(member):
                yield from walk(qualified, member, [path[1:] for path in paths if path[:1] == (key,)])
            elif (tensors := (*member.parameters(), *member.buffers())) or qualified in layers:
                yield Part(qualified, member, tensors, qualified in layers)

    parts = list(walk("", model, ()))
    if not goes_with:
        return parts
    position = {part.name: index for index, part in enumerate(parts)}

    def rank(part: Part) -> tuple[int, int]:
        layer = next((layer for name, layer in goes_with.items() if within(part.name, name)), part.name)
        return position[layer], position[part.name]

    return sorted(parts, key=rank)


def edges_between(parts: Sequence[Part]) -> list[int]:
    """Where a stage may begin or end, as indexes into `parts`: once between layers, and after the last."""
    layers = [index for index, part in enumerate(parts) if part.is_layer]
    edges = [0]
    for before, after in pairwise(layers):
        # An encoder's last norm stays with the encoder, and the decoder's embedding goes with the decoder.
        edge, left, right = after, parts[before], parts[after]
        while edge > before + 1 and _closeness(parts[edge - 1], right) >= _closeness(parts[edge - 1], left):
            edge -= 1
        edges.append(edge)
    if any(part.module is not None for part in parts[layers[-1] + 1 :]):
        edges.append(layers[-1] + 1)
    return [*edges, len(parts)]


def _closeness(part: Part, layer: Part) -> tuple[int, bool]:
    """How close the two are in the module tree, and whether they have one index in their lists."""
    one, other = part.name.split("."), layer.name.split(".")
    shared = sum(takewhile(bool, map(operator.eq, one, other)))
    return shared, one[shared + 1 : shared + 2] == other[shared + 1 : shared + 2] != []
