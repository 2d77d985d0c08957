"""The copies that recomputed layers keep of their inputs.

The layer or the model may overwrite an input before the replay, in any chunk, so the replay needs a copy.
The original is then usually freed, so the copy costs no memory.
"""

from __future__ import annotations

import threading
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from pipehelper import _torch
from pipehelper.batch import snapshot, tensors
from pipehelper.runtime.memory.aliases import alias_groups, clone_group, has_gaps

_STRIDES = "_pipehelper_strides"  # on the compact clone of a view with gaps: the strides of that view


class InputClones:
    """Those of one step. A tensor that many layers or chunks take, such as a mask, is copied once.

    With `parks`, one that needs a gradient is copied for each layer, since it leaves the device with that.
    """

    def __init__(self, parks: bool = False) -> None:
        self._parks = parks
        # The references are weak, so that the backward pass can free clones as it goes.
        self._made: dict[tuple[Any, ...], list[weakref.ref[Tensor]]] = {}
        self._lock = threading.Lock()

    def keep(self, arguments: Any) -> tuple[Any, list[Tensor]]:
        """A copy of all in `arguments` that could change, and the tensors that were cloned for it."""
        given = [tensor for tensor in tensors(arguments) if not isinstance(tensor, nn.Parameter)]
        clones: dict[int, Tensor] = {}
        for group in alias_groups(given):
            clones.update(zip(map(id, group), self._clone(group), strict=True))

        def clone_of(tensor: Tensor) -> Tensor:
            if id(tensor) not in clones and not isinstance(tensor, nn.Parameter):  # one inside a plain object
                given.append(tensor)
                clones[id(tensor)] = self._clone([tensor])[0]
            return clones.get(id(tensor), tensor)

        return snapshot(arguments, clone_of), given

    def _clone(self, group: list[Tensor]) -> list[Tensor]:
        key = tuple((id(tensor), _torch.version(tensor), tensor.requires_grad) for tensor in group)
        with self._lock:
            references = self._made.get(key, ())
        alive = [tensor for reference in references if (tensor := reference()) is not None]
        may_share = not (self._parks and any(tensor.requires_grad for tensor in group))
        if may_share and len(alive) == 2 * len(group):  # the originals are alive, so their ids are not reused
            return alive[len(group) :]
        if is_compact := len(group) == 1 and has_gaps(group[0]):
            clones = [group[0].clone()]
        else:
            clones = clone_group(group)
        for tensor, clone in zip(group, clones, strict=True):
            if type(tensor) is Tensor:
                vars(clone).update(vars(tensor))
        if is_compact:
            vars(clones[0]).setdefault(_STRIDES, group[0].stride())
        with self._lock:
            self._made[key] = [weakref.ref(tensor) for tensor in (*group, *clones)]
        return clones


def for_replay(kept: Any, will_write: bool) -> Any:
    """The arguments for one replay. What was kept stays as it is, since there may be another."""
    if will_write:
        kept, _ = InputClones().keep(kept)
    restored: dict[int, Tensor] = {}

    def with_strides(clone: Tensor) -> Tensor:
        # An operator may take another way, and save other tensors, if its input has other strides.
        if (strides := getattr(clone, _STRIDES, None)) is not None and id(clone) not in restored:
            view = torch.empty_strided(clone.shape, strides, dtype=clone.dtype, device=clone.device)
            restored[id(clone)] = view.copy_(clone)
        return restored.get(id(clone), clone)

    return snapshot(kept, with_strides)
