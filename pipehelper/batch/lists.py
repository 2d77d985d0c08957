"""Which lists of tensors or objects have one item for each row.

A list may be as long as the batch has rows by chance. If each of its items could be cut by itself, that is
what happens, unless something else in the batch shows that the items are rows.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pipehelper.batch.containers import is_cache
from pipehelper.batch.custom import as_custom
from pipehelper.batch.markers import Marker
from pipehelper.batch.rows import Source, holds_rows, main_source
from pipehelper.batch.tree import SCALARS, Path, leaves, named_leaves, named_sequences, tensors

_MOST_FIELDS = 4


class Lists:
    """The lists and plain tuples of a batch, or of the piece of one that is found at `prefix`.

    Attributes:
        found: Each by its path, outer ones first.
        in_doubt: Those that may have an item for each row, but were not taken to.
    """

    def __init__(self, batch: Any, prefix: Path = (), call: bool = False) -> None:
        self._root = prefix
        self.found = {
            prefix + path: node
            for path, node in named_sequences(batch)
            if node and not (call and len(path) < 2) and (path or isinstance(node, list))
        }
        self.in_doubt: list[Path] = []

    def main(self, found: Sequence[Source], main_input: str | None) -> Source | None:
        """What defines the rows: the usual tensor, or a list that it is only one item of."""
        main = main_source(found, main_input)
        if main is None or not self.found or main.is_list:
            return main
        around = [path for path in _prefixes(main.path) if path in self.found and self._may_be_rows(path)]
        around.sort(key=lambda path: (1, -len(self.found[path])) if self._is_record(path) else (0, 0))
        for path in around:
            node = self.found[path]
            peers = {other for other, items in self.found.items() if len(items) == len(node)}
            if any(not is_inside(s.path, peers) and s.rows not in (1, len(node)) for s in found):
                continue
            own = {source.rows for source in found if source.path[: len(path)] == path}
            if own == {len(node)} and not _are_images(node):
                continue  # Either reading gives the same rows, so `per_row` decides.
            sizes = own.union(source.rows for source in found if source.path[: len(path)] != path) - {1}
            disagree = len(sizes) > 1 or 0 in sizes or any(_holds_objects(self.found[p]) for p in peers)
            if disagree or _is_named_for_rows(path, node, main.rows):
                self._note_square(path)
                return Source(path, node, 0)
            if len(own) > 1 or self._resembles_samples(path, peers):
                self.in_doubt.append(path)
        return main

    def main_without_tensors(self) -> Source | None:
        """The first of the outermost lists, if they all have one length."""
        lists = [path for path in self.found if not self._is_fields(path)]
        outer = [path for path in lists if not is_inside(path, lists)]
        outer = [path for path in outer if isinstance(self.found[path], list)] or outer
        if len({len(self.found[path]) for path in outer}) != 1:
            return None
        node = self.found[outer[0]]
        is_data = any(leaf is not None and not callable(leaf) for leaf in leaves(node))
        return Source(outer[0], node, 0) if is_data or _holds_objects(node) else None

    def per_row(self, rows: int, main: Source | None) -> set[Path]:
        """The lists whose items are rows. Those of plain values need no judgement, and are left out."""
        is_listed = main is not None and main.is_list
        chosen = {main.path} if main is not None and is_listed else set()
        undecided = []
        for path, node in self.found.items():
            if len(node) != rows or path in chosen or is_inside(path, chosen) or _speaks_for_itself(node):
                continue
            has_main = main is not None and main.path[: len(path)] == path
            held = tensors(node)
            if _holds_objects(node) or not all(_can_be_cut(tensor, rows) for tensor in held):
                if not has_main and _has_no_other_reading(node, is_listed):
                    chosen.add(path)
                    self._note_square(path)
            elif any(tensor.ndim for tensor in held) and are_alike(node) and not (has_main and is_listed):
                if is_listed or _is_named_for_rows(path, node, rows):
                    chosen.add(path)
                else:
                    undecided.append(path)
        is_proven = bool(chosen) or rows == 1
        trusted = [main.value] if main is not None and isinstance(main.value, Tensor) else []
        for path in undecided:
            node = self.found[path]
            if is_proven and are_mappings(node):
                chosen.add(path)
            elif not is_inside(path, chosen) and not self._is_surely_not_rows(path, trusted):
                self.in_doubt.append(path)
        return chosen

    def _note_square(self, path: Path) -> None:
        """Rows of fields and fields of rows look the same where there are as many of each."""
        node = self.found[path]
        inner = (list, tuple) if self._is_fields(path) else list
        if all(isinstance(item, inner) and len(item) == len(node) for item in node):
            self.in_doubt.append(path)

    def _may_be_rows(self, path: Path) -> bool:
        node = self.found[path]
        if not are_alike(node) or _speaks_for_itself(node):
            return False
        # Beyond dimension 0, the fields of a batch differ as they like, but sequences of tokens do not.
        return not self._is_record(path) or len(_later_sizes(node)) <= 1 or _are_images(node)

    def _is_fields(self, path: Path) -> bool:
        """Whether this is a batch such as a DataLoader's `[x, y]`."""
        node = self.found[path]
        return path == self._root and len(node) <= _MOST_FIELDS and not are_mappings(node)

    def _is_record(self, path: Path) -> bool:
        """Whether each of its places is likely to have a meaning of its own."""
        node = self.found[path]
        return self._is_fields(path) or (isinstance(node, tuple) and not are_mappings(node))

    def _resembles_samples(self, path: Path, peers: set[Path]) -> bool:
        node = self.found[path]
        if self._is_fields(path):
            return len(node) > 2 and _are_images(node)
        if any(is_target(peer) for peer in peers - {path}) or _are_images(node):
            return len(node) > 1 + self._is_record(path)
        return len(node) > 2 and isinstance(node, list) and any(x.ndim == 1 for x in tensors(node[0]))

    def _is_surely_not_rows(self, path: Path, trusted: Sequence[Tensor]) -> bool:
        node = self.found[path]
        held = tensors(node)
        if self._is_record(path) and (len(node) == 2 or have_rows(held, len(node))):
            return True
        return are_layers(held, len(node), [x for x in trusted if all(x is not own for own in held)])


def is_inside(path: Path, outer: Container[Path]) -> bool:
    """Whether `path` leads into one of the `outer` containers."""
    return any(prefix in outer for prefix in _prefixes(path))


def is_target(path: Path) -> bool:
    """Whether its name says that the loss is about this."""
    name = path[-1] if path else None
    return isinstance(name, str) and (name == "y" or name.endswith(("label", "labels", "target", "targets")))


def are_alike(items: Sequence[Any]) -> bool:
    """Whether the items other than `None` could be samples of one data set."""
    present = [item for item in items if item is not None]
    if are_mappings(present):
        return bool(set(present[0]).intersection(*present))
    if len({(x.ndim, x.dtype) if isinstance(x, Tensor) else type(x) for x in present}) != 1:
        return False
    is_nested = isinstance(present[0], (list, tuple))
    firsts = [x[0] for x in present if x and x[0] is not None] if is_nested else []
    return not firsts or are_alike(firsts)


def are_mappings(items: Sequence[Any]) -> bool:
    classes = set(map(type, items)) - {type(None)}
    return bool(classes) and all(issubclass(cls, Mapping) for cls in classes)


def have_rows(held: Sequence[Tensor], rows: int) -> bool:
    return all(tensor.shape[:1] == (rows,) for tensor in held)


def are_layers(held: Sequence[Tensor], rows: int, trusted: Sequence[Tensor]) -> bool:
    """Whether these are hidden states that begin as a `trusted` input does, or a pyramid of feature maps."""
    if not have_rows(held, rows) or any(tensor.ndim < 2 for tensor in held):
        return False
    if {tensor.shape[:2] for tensor in held} <= {tensor.shape[:2] for tensor in trusted}:
        return True
    widths = [tensor.shape[-1] for tensor in held]
    is_ordered = sorted(set(widths)) in (widths, widths[::-1])
    return is_ordered and all(tensor.ndim > 3 for tensor in held)


def _prefixes(path: Path) -> list[Path]:
    return [path[:length] for length in range(len(path))]


def _later_sizes(items: Sequence[Any]) -> set[torch.Size]:
    return {item.shape[1:] for item in items if isinstance(item, Tensor)}


def _are_images(items: Sequence[Any]) -> bool:
    return all(isinstance(item, Tensor) and item.ndim == 3 and len(item) == 3 for item in items)


def _is_named_for_rows(path: Path, items: Sequence[Any], rows: int) -> bool:
    """Targets are never shared by all rows, and a stack of images would have four dimensions."""
    if is_target(path):
        has_boxes = all(isinstance(item, Mapping) and "boxes" in item for item in items)
        return has_boxes or not any(have_rows(tensors(item), rows) for item in items if item is not None)
    return path[-1:] in (("images",), ("image",), ("pixel_values",)) and _are_images(items)


def _speaks_for_itself(items: Sequence[Any]) -> bool:
    """A marker or an object with several rows says how it is cut, and a cache belongs to a layer."""
    others = _other_than_tensors(items)
    return any(isinstance(x, Marker) or is_cache(type(x)) or len(as_custom(x) or ()) > 1 for x in others)


def _holds_objects(items: Sequence[Any]) -> bool:
    return any(map(holds_rows, _other_than_tensors(items)))


def _other_than_tensors(items: Sequence[Any]) -> list[Any]:
    found = (leaf for _, leaf in named_leaves(items, registered=False))
    return [leaf for leaf in found if type(leaf) not in SCALARS and not isinstance(leaf, Tensor)]


def _can_be_cut(tensor: Tensor, rows: int) -> bool:
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and (not tensor.ndim or len(tensor) in (1, rows))


def _has_no_other_reading(items: Sequence[Any], is_listed: bool) -> bool:
    """Whether items that cannot each be cut are rows, and not a record that lacks a marker."""
    stacked = [item for item in items if isinstance(item, Tensor) and not item.is_nested]
    if isinstance(items, list):
        return are_alike(items) or not any(have_rows([item], len(items)) for item in stacked)
    is_pair = len(stacked) == 2 and stacked[0].shape == stacked[1].shape  # such as rotary tables
    return are_alike(items) and (is_listed or not is_pair)
