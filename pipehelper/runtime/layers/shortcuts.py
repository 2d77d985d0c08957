"""When a fused layer or a step's copy of a weight may stand in for PyTorch's own operators.

That is only while nothing on the thread could tell the difference. A function mode can tell either. A
dispatch mode or a saved-tensor hook can tell only a fused layer, as autocast itself caches its copies.
"""

from __future__ import annotations

from weakref import WeakKeyDictionary

from torch import nn
from torch.overrides import TorchFunctionMode

from pipehelper import _torch


class OwnMode(TorchFunctionMode):
    """A function mode of the runtime's, to which a shortcut makes no difference."""


def in_users_function_mode() -> bool:
    """Whether one is on, other than ours and that of the default device."""
    for index in range(_torch.function_mode_depth()):
        mode = _torch.function_mode_at(index)
        if not (isinstance(mode, OwnMode) or type(mode) is _torch.DefaultDeviceMode):
            return True
    return False


_declined: WeakKeyDictionary[object, set[tuple[int, int]]] = WeakKeyDictionary()
"""For a checkpoint, the calls in it that were not fused: the number of tensors saved before, and an id."""


def may_fuse(module: nn.Module, is_plain: bool) -> bool:
    """Whether this call of `module` may be fused. `is_plain` says that it meets no patch or function mode.

    A fused layer saves other tensors than PyTorch's operators do. So a checkpoint's replay decides as the
    first call did, although a mode or a patch may have come or gone since.
    """
    is_unseen = is_plain and not (_torch.dispatch_mode_depth() or _torch.in_forward_mode())
    if (hooks := _torch.saved_tensor_hooks()) is None:
        return is_unseen
    if not _torch.is_checkpoints_hook(hooks[0]):
        return False
    if is_unseen and not _declined:
        return True
    checkpoint, saved, is_replay = _torch.progress_of_checkpoint(hooks[0])
    if is_replay:
        return (saved, id(module)) not in _declined.get(checkpoint, ())
    if not is_unseen:
        _declined.setdefault(checkpoint, set()).add((saved, id(module)))
    return is_unseen
