"""Find a model's layers, and read the arguments that name some of them."""

from __future__ import annotations

import inspect
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from numbers import Integral

from torch import nn

from pipehelper._torch import is_compiled_module, registered_modules
from pipehelper.placement.discover.order import in_order_of_use, mentions, share_a_loop, walks

Named = tuple[str, nn.Module]
LayerLists = str | nn.Module | Iterable[str | nn.Module]
Recompute = bool | int | str | nn.Module | Iterable[int | str | nn.Module]

LOOK_UPS = (nn.Embedding, nn.EmbeddingBag)

_LISTS = (nn.ModuleList, nn.Sequential)
_SIDE_BY_SIDE = re.compile(r"(^|_)(experts?|heads|branches)$")  # their entries run side by side


def qualify(owner: str, key: object) -> str:
    """The dotted name of a member. The model's own name is empty."""
    return f"{owner}.{key}" if owner else str(key)


def children(name: str, module: nn.Module) -> list[Named]:
    """Like `named_children`, with qualified names, and a module that is registered twice appears twice."""
    return [
        (qualify(name, key), child) for key, child in registered_modules(module).items() if child is not None
    ]


def is_called(module: nn.Module) -> bool:
    """Whether the module has a forward, unlike a `ModuleList`, a `ModuleDict` or a bare `Module`."""
    forward = inspect.getattr_static(type(module), "forward")
    return forward is not nn.Module.forward or is_compiled_module(module)


def size(module: nn.Module) -> int:
    """The number of parameters."""
    return sum(parameter.numel() for parameter in module.parameters())


def matrices(module: nn.Module) -> list[nn.Parameter]:
    """The weights that it multiplies by. Embeddings, norms and biases cost next to no work."""
    owners = (inner for inner in module.modules() if not isinstance(inner, LOOK_UPS))
    return [weight for owner in owners for weight in owner.parameters(recurse=False) if weight.dim() > 1]


def bulk(modules: Iterable[Named]) -> int:
    """The number of parameters in their `matrices`."""
    return sum(weight.numel() for _, module in modules for weight in matrices(module))


def find_layers(
    model: nn.Module, lists: LayerLists | None = None, stages: int = 1, count: int | None = None
) -> dict[str, nn.Module]:
    """Find the layers to spread, by qualified name.

    Args:
        model: The whole model.
        lists: The lists that hold them. By default those with the bulk of the model, and lists nested in them
            where a layer would otherwise be too large.
        stages: How many stages are wanted.
        count: How many layers the caller expects; nested lists are opened until there are as many.
    """
    chosen = _main_lists(model) if lists is None else _given_lists(model, lists)
    layers = [layer for named in chosen for layer in _entries(*named)]
    if lists is None and count != len(layers):
        layers = _unlisted_layers(model, chosen) or layers
    if not layers and lists is not None:
        raise ValueError(f"layers={lists!r} holds no module with a forward; name a list of layers.")
    if not layers:
        raise ValueError(
            f"{type(model).__name__} has no nn.ModuleList or nn.Sequential of layers to spread. Put its "
            "blocks in one, or name them, as in layers=['stem', 'body', 'head']."
        )
    if lists is not None:
        return dict(layers)
    if count is None:
        return dict(_refine(layers, stages))
    finer = layers
    while len(finer) < count and (opened := [part for one in finer for part in _open(*one)]) != finer:
        finer = opened
    refined = _refine(layers, stages)
    return dict(finer if len(finer) == count != len(refined) else refined)


def _entries(name: str, module: nn.Module) -> Iterator[Named]:
    for child_name, child in children(name, module):
        if is_called(child):
            yield child_name, child
        else:
            yield from _entries(child_name, child)


def _outermost_lists(name: str, module: nn.Module) -> Iterator[Named]:
    if isinstance(module, _LISTS) or _is_numbered(module):
        yield name, module
    else:
        for child in children(name, module):
            if not child[0].endswith("parametrizations"):  # torch's list of steps for a computed weight
                yield from _outermost_lists(*child)


def _is_numbered(module: nn.Module) -> bool:
    """Whether it is a dict of blocks that serves as a list. Others hold alternatives, such as adapters."""
    is_numbered = isinstance(module, nn.ModuleDict) and all(key[-1].isdigit() for key in module)
    return is_numbered and _repeats_blocks(module)


def _is_side_by_side(name: str) -> bool:
    return any(_SIDE_BY_SIDE.search(word) for word in name.split("."))


def _is_block(module: nn.Module) -> bool:
    return sum(any(True for _ in inner.parameters(recurse=False)) for inner in module.modules()) > 1


def _repeats_blocks(module: nn.Module) -> bool:
    """Whether a list is a stack, rather than the few steps of a stem, a head or a feed-forward block."""
    kinds = Counter((type(entry), _is_block(entry)) for _, entry in _entries("", module) if size(entry))
    return any(times >= (2 if block else 4) for (_, block), times in kinds.items())


def _main_lists(model: nn.Module) -> list[Named]:
    found = [named for named in _outermost_lists("", model) if next(_entries(*named), None)]
    found = [named for named in found if not _is_side_by_side(named[0])] or found
    # A list registered under two names is one list.
    found = list({id(module): (name, module) for name, module in reversed(found)}.values())[::-1]
    found.sort(key=lambda named: -size(named[1]))
    if not found:
        return []
    largest = size(found[0][1])
    kinds = {type(entry) for _, entry in _entries(*found[0]) if _is_block(entry)}
    chosen: list[Named] = []
    for name, module in found:
        entries = [entry for _, entry in _entries(name, module)]
        blocks = [entry for entry in entries if _is_block(entry)]
        # A convolutional network's first lists have few parameters, but as much work as its last.
        stacked = any(type(block) in kinds for block in blocks) or (blocks and _repeats_blocks(module))
        if stacked or 10 * size(module) >= largest:
            chosen.append((name, module))
    return [
        named
        for rank, named in enumerate(chosen)
        if not any(_in_step(model, larger[0], named[0]) for larger in chosen[:rank])
    ]


def _unlisted_layers(model: nn.Module, lists: list[Named]) -> list[Named]:
    """The layers of a model whose bulk is in blocks that no list holds. It is empty for any other model."""
    groups = list(_sibling_blocks("", model, None))
    largest = max(map(bulk, groups), default=0)
    blocks = [block for group in groups if 10 * bulk(group) >= largest for block in group]
    stacks = [named for named in lists if _repeats_blocks(named[1])]
    outside = [named for named in lists if not any(within(named[0], name) for name, _ in blocks)]
    if bulk(blocks) <= 2 * bulk({*stacks, *outside}):
        return []
    return blocks + [layer for named in stacks if named in outside for layer in _entries(*named)]


def _sibling_blocks(name: str, module: nn.Module, owner: nn.Module | None) -> Iterator[list[Named]]:
    """Groups of attributes that are numbered or of one class, and the entries of dicts that are walked."""
    if isinstance(module, _LISTS) or _is_side_by_side(name):
        return
    members = children(name, module)
    group = [member for member in members if is_called(member[1]) and matrices(member[1])]
    if not isinstance(module, nn.ModuleDict):
        kinds = Counter(type(child) for _, child in group)
        group = [(key, child) for key, child in group if key[-1].isdigit() or kinds[type(child)] > 1]
    elif not is_called(module) and (owner is None or not walks(owner, name.rpartition(".")[2])):
        group = []  # it holds alternatives, such as one block for each language
    if len(group) >= 4 or sum(_is_block(child) for _, child in group) >= 2:
        yield group
        members = [member for member in members if member not in group]
    for member in members:
        yield from _sibling_blocks(*member, module)


def _in_step(model: nn.Module, first: str, second: str) -> bool:
    """Whether two sibling lists are walked together, as in `zip(self.attentions, self.norms)`."""
    (parent, _, one), (other_parent, _, other) = first.rpartition("."), second.rpartition(".")
    if parent != other_parent or any(is_called(model.get_submodule(name)) for name in (first, second)):
        return False
    return share_a_loop(model.get_submodule(parent), one, other)


def companions(model: nn.Module, layers: Iterable[str]) -> dict[str, str]:
    """Map each entry of a list that is walked in step with the layers' own to the layer that it goes with.

    Both lists may hold layers, as in a block of a U-Net. The second list's then go with the first's.
    """
    lists: dict[str, dict[str, list[str]]] = {}  # the layers in each entry of each of their ancestors
    for layer in layers:
        entry = layer
        while name := entry.rpartition(".")[0]:
            lists.setdefault(name, {}).setdefault(entry, []).append(layer)
            entry = name
    found = {}
    for name, entries in lists.items():
        parent, _, key = name.rpartition(".")
        holder, own = model.get_submodule(parent), list(entries.values())
        for sibling, module in children(parent, holder):
            if sibling != name and isinstance(module, nn.ModuleList) and _in_step(model, name, sibling):
                follows = in_order_of_use([key, sibling.rpartition(".")[2]], mentions(holder))[0] == key
                if sibling in lists and not (follows and len(module) == len(own)):
                    continue
                for index, (entry, _) in enumerate(theirs := children(sibling, module)):
                    found[entry] = own[index * len(own) // len(theirs)][-follows]
    return found


def _open(name: str, layer: nn.Module, is_wrapper: bool = False) -> list[Named]:
    """The layers nested in a layer, or the layer itself if it is not mostly a stack of them.

    A wrapper of the whole model is opened however much its embeddings and its head weigh.
    """
    lists = [
        (inner_name, inner)
        for inner_name, inner in _outermost_lists(name, layer)
        if _repeats_blocks(inner) and not _is_side_by_side(inner_name)
    ]
    if not lists or (not is_wrapper and 4 * bulk(lists) < 3 * bulk([(name, layer)])):
        return [(name, layer)]
    return [entry for named in lists for entry in _entries(*named)]


def _refine(layers: list[Named], stages: int) -> list[Named]:
    """Open the layers that hold more than a stage's share, and all of them while they are too few."""
    total = sum(size(layer) for _, layer in layers)
    while True:
        too_few = sum(size(layer) > 0 for _, layer in layers) < stages
        finer: list[Named] = []
        for name, layer in layers:
            if too_few or size(layer) * stages > total:
                finer += _open(name, layer, is_wrapper=4 * size(layer) > 3 * total)
            else:
                finer.append((name, layer))
        if finer == layers:
            return layers
        layers = finer


def _given_lists(model: nn.Module, lists: LayerLists) -> list[Named]:
    """Resolve the `layers` argument. A module that is no list comes back as a list of one."""
    several = isinstance(lists, Iterable) and not isinstance(lists, str | nn.Module)
    found: dict[str, nn.Module] = {}
    for given in lists if several else [lists]:  # type: ignore[union-attr]
        name = name_of(model, given, "layers")
        if clash := [other for other in found if within(name, other) or within(other, name)]:
            raise ValueError(f"layers names both {clash[0]!r} and {name!r}, which overlap; keep one of them.")
        found[name] = model.get_submodule(name)
    chosen: list[Named] = []
    for name, module in found.items():
        if isinstance(module, _LISTS) or not is_called(module):
            chosen.append((name, module))
        elif several and name:
            parent, _, key = name.rpartition(".")
            holder = nn.Module()
            registered_modules(holder)[key] = module
            chosen.append((parent, holder))
        else:
            raise ValueError(
                f"layers must name an nn.ModuleList or nn.Sequential, but {name or 'the model'!r} is a "
                f"{type(module).__name__}. {_lists_of(model)}"
            )
    return chosen


def within(name: str, ancestor: str) -> bool:
    """Whether `name` is `ancestor` or lies inside it."""
    return not ancestor or name == ancestor or name.startswith(f"{ancestor}.")


def name_of(model: nn.Module, given: object, argument: str) -> str:
    """The qualified name of a submodule that `argument` gives by name or as an object."""
    if not isinstance(given, str | nn.Module):
        raise ValueError(f"{argument} takes modules of the model or their names, not {given!r}.")
    for name, module in model.named_modules(remove_duplicate=False):
        if given is module or given == name:
            return name
    what = repr(given) if isinstance(given, str) else f"the {type(given).__name__} given"
    raise ValueError(f"{argument}: {what} is not a module of the model. {_lists_of(model)}")


def _lists_of(model: nn.Module) -> str:
    names = [repr(name) for name, _ in _outermost_lists("", model)]
    return f"Its lists are {', '.join(names[:8])}." if names else "It has no list of layers."


def choose_recomputed(model: nn.Module, layers: dict[str, nn.Module], recompute: Recompute) -> frozenset[str]:
    """Resolve the `recompute` argument against layers that are in order of use."""
    names = list(layers)
    if recompute is None or isinstance(recompute, bool):
        return frozenset(names if recompute else ())
    if isinstance(recompute, Integral):
        if int(recompute) < 1:
            raise ValueError(
                f"recompute={recompute} means nothing; give k >= 1 for every k-th layer, or False."
            )
        return frozenset(names[:: int(recompute)])
    chosen: set[str] = set()
    several = isinstance(recompute, Iterable) and not isinstance(recompute, str | nn.Module)
    for given in recompute if several else [recompute]:  # type: ignore[union-attr]
        if isinstance(given, Integral) and not isinstance(given, bool):
            if not -len(names) <= int(given) < len(names):
                raise ValueError(
                    f"recompute names layer {given}, but there are {len(names)}, counted from 0."
                )
            chosen.add(names[int(given)])
            continue
        name = name_of(model, given, "recompute")
        inside = [layer for layer in names if within(layer, name) or layers[layer] is given]
        if not inside:
            raise ValueError(f"recompute: {name!r} is not a layer; the layers are {names[0]} to {names[-1]}.")
        chosen.update(inside)
    return frozenset(chosen)
