"""Every private PyTorch name that pipehelper relies on, so that a new release is checked in one place."""

from __future__ import annotations

import gc
import inspect
import logging
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from operator import attrgetter
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils.hooks import RemovableHandle

BatchNorm = nn.modules.batchnorm._BatchNorm
NormBase = nn.modules.batchnorm._NormBase
DefaultDeviceMode = DeviceContext  # the function mode of `with torch.device(...)` and `set_default_device`
no_function_modes = torch._C.DisableTorchFunction
push_function_mode = torch._C._push_on_torch_function_stack
pop_function_mode = torch._C._pop_torch_function_stack


def version(tensor: Tensor) -> int | None:
    """How often the tensor was written in place. Inference tensors keep no count."""
    return None if tensor.is_inference() else tensor._version


writes: Callable[[Tensor], int] = attrgetter("_version")
"""`version`, quickly, for a tensor that is known to keep a count."""


def registered_modules(module: nn.Module) -> dict[str, nn.Module | None]:
    """A module's children. Unlike `named_children`, it repeats one that is registered twice."""
    return module._modules


def move_own_tensors(module: nn.Module, device: torch.device | str) -> None:
    """Like `module.to(device)`, but the submodules stay where they are."""
    nn.Module._apply(module, lambda tensor: tensor.to(device), recurse=False)


APPLY = "_apply"  # the method of a module that converts all its tensors


def conversion(*args: Any, **kwargs: Any) -> tuple[torch.device | None, torch.dtype | None, Any]:
    """The device, dtype and memory format that these arguments of `Tensor.to` ask for."""
    kwargs.pop("copy", None)
    device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
    return device, dtype, layout


def share_memory(a: Tensor, b: Tensor) -> bool:
    dense = a.layout is b.layout is torch.strided
    return dense and torch._C._is_alias_of(a, b)  # type: ignore[attr-defined]


def owns_its_memory(tensor: Tensor) -> bool:
    """Whether no other tensor lives in the same storage."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) <= 2  # the tensor, and our look at it


def is_dense(tensor: Tensor) -> bool:
    """Whether its elements fill a block of memory, in any order. A copy then has the same strides."""
    return bool(torch.ops.aten.is_non_overlapping_and_dense(tensor))


def base_of(tensor: Tensor) -> Tensor | None:
    return tensor._base


def has_tensor_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def accumulator_hook_tables(parameter: Tensor, dummy: Any = print) -> list[dict[int, Any]]:
    """The Python pre-hooks and post-hooks of the node that adds to `.grad`, which a graph must be holding.

    A node shows its tables only to the handle of a hook, so `dummy` is registered for a moment.
    """
    with no_function_modes():
        node = torch.autograd.graph.get_gradient_edge(parameter).node
    with node.register_prehook(dummy) as before, node.register_hook(dummy) as after:
        return [before.hooks_dict_ref(), after.hooks_dict_ref()]  # type: ignore[list-item]


def may_have_accumulator(tensor: Tensor) -> bool:
    """The node that adds to `.grad` refers to its tensor, so a tensor with a single user has none."""
    return bool(tensor._use_count() > 1)  # type: ignore[attr-defined]


def hooks_registered() -> int:
    """How many Python hooks of any kind this process has registered so far."""
    return RemovableHandle.next_id


def _hook_tables(tensor: Tensor) -> list[dict[int, Any]]:
    """Those that hold any hook."""
    tables = [tensor._backward_hooks, tensor._post_accumulate_grad_hooks]
    if (
        tensor.is_leaf
        and tensor.requires_grad
        and tensor.layout is torch.strided
        and may_have_accumulator(tensor)
    ):
        tables += accumulator_hook_tables(tensor)
    return [table for table in tables if table]


def has_hooks(tensor: Tensor) -> bool:
    """On the tensor, or on the node that adds to its `.grad`. Ask only while no chunk is running."""
    return bool(_hook_tables(tensor))


def hooks_suspended(parameters: Iterable[Tensor]) -> AbstractContextManager[None]:
    return _emptied(table for parameter in parameters for table in _hook_tables(parameter))


@contextmanager
def _emptied(hook_tables: Iterable[dict[Any, Any] | None]) -> Iterator[None]:
    tables = [table for table in hook_tables if table]
    kept = [dict(table) for table in tables]
    try:
        for table in tables:
            table.clear()
        yield
    finally:
        for table, hooks in zip(tables, kept, strict=True):
            table.update(hooks)


def has_accumulation_hooks(parameter: Tensor) -> bool:
    return bool(parameter._post_accumulate_grad_hooks)


def accumulation_hooks_suspended(parameters: Iterable[Tensor]) -> AbstractContextManager[None]:
    return _emptied(p._post_accumulate_grad_hooks for p in parameters)


def registries(
    module: nn.Module,
) -> tuple[tuple[dict[str, Any], ...], dict[str, Any], tuple[dict[int, Any], ...]]:
    """A module's own tables: of parameters and children, of buffers, and of forward hooks."""
    return (
        (module._parameters, module._modules),
        module._buffers,
        (module._forward_pre_hooks, module._forward_hooks),
    )


HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)
PARAMETERS = "_parameters"
CALL_TABLES = (PARAMETERS, "_modules", *HOOK_TABLES)
"""The attributes in which a module keeps what its call goes by, other than buffers."""


def global_hook_tables() -> dict[str, dict[int, Any]]:
    """The forward hooks that apply to all modules, under the names of a module's own tables."""
    tables = {name: getattr(nn.modules.module, f"_global{name}", None) for name in HOOK_TABLES}
    return {name: table.copy() for name, table in tables.items() if table}


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


# Compiling

COMPILED_CALL = "_compiled_call_impl"  # the attribute that `Module.compile` sets


def is_scripted(module: nn.Module) -> bool:
    """TorchScript is on its way out of PyTorch, and its class may follow."""
    return isinstance(module, getattr(torch.jit, "ScriptModule", ()))


def is_compiled(function: object) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")


def allow_compilations_for(devices: int) -> None:
    """Give each device as many variants of a function as Dynamo allows in all.

    Newer releases keep the limits in context variables, which chunks inherit from their caller.
    """
    from torch._dynamo import config

    for name, usual in {"recompile_limit": 8, "accumulated_recompile_limit": 256}.items():
        setattr(config, name, max(getattr(config, name), usual * devices))


def is_compiled_module(module: object) -> bool:
    """Whether this came from `torch.compile(module)` or `module.compile()`."""
    return "_orig_mod" in getattr(module, "_modules", ()) or getattr(module, COMPILED_CALL, None) is not None


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable`, without importing the compiler before the first call."""
    return torch._disable_dynamo(function)


# Thread-local state


def top_function_mode() -> object:
    depth = torch._C._len_torch_function_stack()
    return torch._C._get_function_stack_at(depth - 1) if depth else None


function_mode_depth = torch._C._len_torch_function_stack
are_function_modes_enabled = torch._C._is_torch_function_mode_enabled
function_mode_at = torch._C._get_function_stack_at
dispatch_mode_depth = torch._C._len_torch_dispatch_stack
is_multithreading_enabled = torch._C._is_multithreading_enabled


def active_modes() -> tuple[list[Any], list[Any]]:
    """This thread's function modes and dispatch modes, outermost first."""
    return (
        [torch._C._get_function_stack_at(i) for i in range(torch._C._len_torch_function_stack())],
        [torch._C._get_dispatch_stack_at(i) for i in range(torch._C._len_torch_dispatch_stack())],
    )


@contextmanager
def modes_pushed(function_modes: list[Any], dispatch_modes: list[Any]) -> Iterator[None]:
    """Turn on modes that another thread has entered, without entering them again."""
    with ExitStack() as stack:
        for mode in function_modes:
            push_function_mode(mode)
            stack.callback(pop_function_mode)
        for mode in dispatch_modes:
            torch._C._push_on_torch_dispatch_stack(mode)
            stack.callback(torch._C._pop_torch_dispatch_stack, getattr(mode, "_mode_key", None))
        yield


def active_modes_outside_checkpoints() -> tuple[list[Any], list[Any]]:
    """`active_modes`, without those by which a selective checkpoint keeps the results of operators."""
    function_modes, dispatch_modes = active_modes()
    return function_modes, [m for m in dispatch_modes if type(m).__module__ != "torch.utils.checkpoint"]


@contextmanager
def modes_replaced(function_modes: list[Any], dispatch_modes: list[Any]) -> Iterator[None]:
    """`modes_pushed`, with this thread's present modes off."""
    present = active_modes()
    with ExitStack() as stack:
        for _ in present[0]:
            stack.callback(push_function_mode, pop_function_mode())
        for mode in reversed(present[1]):
            torch._C._pop_torch_dispatch_stack(getattr(mode, "_mode_key", None))
            stack.callback(torch._C._push_on_torch_dispatch_stack, mode)
        stack.enter_context(modes_pushed(function_modes, dispatch_modes))
        yield


def saved_tensor_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


pop_saved_tensor_hooks = torch._C._autograd._pop_saved_tensors_default_hooks


def is_profiling() -> bool:
    """Whether `torch.profiler` is running anywhere in the process."""
    return torch.autograd.profiler._is_profiler_enabled


def profiles_this_thread() -> bool:
    return torch._C._autograd._profiler_enabled()


# Autograd

in_transform = torch._C._are_functorch_transforms_active
is_transformed = torch._C._functorch.is_functorch_wrapped_tensor


def outside_transforms() -> AbstractContextManager[object]:
    """A block that the `torch.func` transforms under way do not see."""
    return torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack()


def in_forward_mode() -> bool:
    """Whether any thread is computing tangents, as `torch.func.jvp` does."""
    return torch.autograd.forward_ad._current_level >= 0


def process_wide_block() -> str | None:
    """The name of a block, if one is open, whose end on one thread would ruin another thread's results."""
    if in_forward_mode():
        return "forward-mode differentiation"
    return "parametrize.cached()" if nn.utils.parametrize._cache_enabled else None


NO_BACKWARD = -1
_ignored_backward: ContextVar[int] = ContextVar("ignored_backward", default=NO_BACKWARD)


def backward_id() -> int:
    found = torch._C._current_graph_task_id()
    return NO_BACKWARD if found == _ignored_backward.get() else found


@contextmanager
def outside_backward() -> Iterator[None]:
    """A block that does not count as part of the backward pass under way. One that it begins does count."""
    token = _ignored_backward.set(torch._C._current_graph_task_id())
    try:
        yield
    finally:
        _ignored_backward.reset(token)


def in_backward() -> bool:
    return backward_id() != NO_BACKWARD


class Checkpoints(NamedTuple):
    """The checkpoints that some code runs in, each as an object that is the same in its replay."""

    open: list[object]  # those that are running their function for the first time
    replayed: object | None  # the one around them that is running its function again


def checkpoints() -> Checkpoints:
    """Those of the calling code: PyTorch's non-reentrant kind, and any autograd function.

    Nothing public tells which checkpoint is being replayed, so this reads the call stack.
    """
    found: list[object] = []
    frame = inspect.currentframe()
    while (frame := frame and frame.f_back) is not None:
        code = frame.f_code
        if code.co_name in ("forward", "backward"):
            if code.co_varnames[:1] == ("ctx",) and isinstance(ctx := frame.f_locals.get("ctx"), FunctionCtx):
                if code.co_name == "backward":
                    return Checkpoints(found, ctx)
                found.append(ctx)
        elif code.co_filename == torch.utils.checkpoint.__file__:
            if _is_replay(code):
                return Checkpoints(found, frame.f_locals["frame"])
            generator = frame.f_locals.get("gen") if "gen" in code.co_varnames else None
            if generator is not None and generator.gi_suspended:  # or else its function is not running
                found.append(generator.gi_frame.f_locals["new_frame"])
    return Checkpoints(found, None)


def is_checkpoints_hook(pack: Callable[..., Any]) -> bool:
    """Whether this saved-tensor hook belongs to a non-reentrant checkpoint, or to its replay."""
    return getattr(pack, "__module__", None) == "torch.utils.checkpoint"


def progress_of_checkpoint(pack: Callable[..., Any]) -> tuple[object, int, bool]:
    """The checkpoint of such a hook, how many tensors the hook has saved, and whether it serves a replay."""
    pack = inspect.unwrap(pack)
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
    if "frame" in cells:
        frame = cells["frame"].cell_contents
        return frame, len(frame.weak_holders), False
    frame = cells["target_frame_ref"].cell_contents()
    return frame, frame.recomp_counter[cells["gid"].cell_contents], True


def running_function() -> FunctionCtx | None:
    """The node of the autograd function in whose `forward` this is, if that takes a `ctx`."""
    frame = inspect.currentframe()
    while (frame := frame and frame.f_back) is not None:
        code = frame.f_code
        if code.co_argcount and isinstance(first := frame.f_locals.get(code.co_varnames[0]), FunctionCtx):
            return None if code.co_name == "backward" else first
    return None


def homes_of_inputs(node: Any) -> list[Tensor | torch.device | None]:
    """For each input of an autograd function that needs a gradient: itself if a leaf, or else its device."""
    edges = (edge for edge in node.next_functions if edge[0] is not None)
    found = (next(edges, (None, 0)) if needs else (None, 0) for needs in node.needs_input_grad)
    return [each and getattr(each, "variable", each._input_metadata[index].device) for each, index in found]


def backward_method(node: Any) -> str:
    """The name under which autograd looks for the backward pass on the node of an autograd function."""
    return "apply_boxed" if getattr(node._forward_cls, "boxed_grads_call", False) else "apply"


def may_replay(checkpoint: object) -> bool:
    """Whether one of `checkpoints().open` can run code again. Most autograd functions are only kernels."""
    if (function := getattr(checkpoint, "_forward_cls", None)) is None:
        return True
    code = getattr(inspect.unwrap(function.backward), "__code__", None)
    return code is None or not _NAMES_OF_A_REPLAY.isdisjoint(code.co_names)


def is_foreign(checkpoint: object) -> bool:
    """Whether one of `checkpoints()` is an autograd function other than PyTorch's own checkpoint."""
    return getattr(checkpoint, "_forward_cls", None) not in (None, torch.utils.checkpoint.CheckpointFunction)


def in_foreign_checkpoint() -> bool:
    """Whether this runs inside an autograd function that is a checkpoint, but not PyTorch's own."""
    return any(is_foreign(each) and may_replay(each) for each in checkpoints().open)


_NAMES_OF_A_REPLAY = frozenset({"enable_grad", "set_grad_enabled", "fork_rng", "set_rng_state", "backward"})


def clear_frames(error: BaseException) -> None:
    """Free what the frames of an error, and of those that led to it, hold on to.

    A cleared frame still holds its function's closure. That has the inputs in the replay of a checkpoint,
    and in the call of a module with hooks.
    """
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in seen:
        frames = [frame for frame, _ in traceback.walk_tb(cause.__traceback__)]
        # A frame that was just returning is missing from the traceback, but its callee still refers to it.
        for frame in dict.fromkeys([*frames, *(each.f_back for each in frames if each.f_back)]):
            if _is_replay(frame.f_code) and (checkpoint := frame.f_locals.get("frame")) is not None:
                for cell in checkpoint.recompute_fn.__closure__:
                    cell.cell_contents = None
                vars(checkpoint).clear()
            with suppress(RuntimeError):  # the frame is still running
                frame.clear()
                len(frame.f_locals)  # before Python 3.13 this is a copy, which reading brings up to date
                _clear_call_with_hooks(frame)
        seen.append(cause)
        cause = cause.__cause__ or cause.__context__


def _clear_call_with_hooks(frame: FrameType) -> None:
    if frame.f_code.co_qualname != "Module._call_impl.<locals>.inner":
        return
    for function in gc.get_referents(frame):
        if type(function) is FunctionType and function.__code__ is frame.f_code:
            for name, cell in zip(frame.f_code.co_freevars, function.__closure__ or (), strict=True):
                if name in ("args", "kwargs", "result"):
                    cell.cell_contents = None


def _is_replay(code: CodeType) -> bool:
    return code.co_name == "unpack_hook" and code.co_filename == torch.utils.checkpoint.__file__


def autograd_scope() -> tuple[bool, object, int]:
    """A value that differs inside a checkpoint, and inside another backward pass.

    Its first part says whether this is the `forward` of an autograd function. Nothing else turns
    forward-mode gradients off, except for inference mode.
    """
    in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return in_function, torch._C._autograd._top_saved_tensors_default_hooks(False), backward_id()


def in_custom_function() -> bool:
    return autograd_scope()[0]


def backward_fills_every_grad() -> bool:
    """In a backward pass: whether it is a plain `backward()`, with no `inputs` and no `create_graph`."""
    return torch.autograd._is_checkpoint_valid() and not torch.is_grad_enabled()


def node_number(node: Any) -> int:
    """Each thread numbers the nodes that it adds to graphs, in order."""
    return int(node._sequence_nr())


def next_node_number() -> int:
    return int(torch._C._autograd._get_sequence_nr())


def backward_retains_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its checks for `torch.func` transforms, which cost a third of the call."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def backward(roots: Sequence[Any], gradients: Sequence[Tensor], retain_graph: bool = False) -> None:
    """Run backward on this thread alone, newest node first. Function modes stay on, for recomputed code."""
    with torch.autograd.set_multithreading_enabled(False):
        torch.autograd.graph._engine_run_backward(
            tuple(roots),
            tuple(gradients),
            retain_graph,
            False,
            (),
            allow_unreachable=True,
            accumulate_grad=True,
        )


def forget_failed_backward() -> None:
    """Free the nodes and gradients that a failed backward left in this thread's queue.

    They are discarded as they come up, so run a backward whose only node comes after all of them.
    """
    with torch.enable_grad():
        root = torch.zeros((), device="cpu", requires_grad=True).clone()
    root.grad_fn._set_sequence_nr(0)  # type: ignore[union-attr]
    backward([root], [torch.ones_like(root)])


def fake_tensor_mode() -> Any:
    """Tensors made under it have a shape and a device but no data. They may meet real tensors later.

    Asking one for its address raises. By default it would give 0, and a kernel that is launched on that
    address ruins the CUDA context for the rest of the process.
    """
    from torch._functorch import config
    from torch._subclasses import FakeTensorMode

    with config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        return FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)


def inner_tensors(tensor: Any) -> list[Tensor]:
    """Those that hold the data of a wrapper subclass, such as a quantised weight. Others have none."""
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    return [inner for name in names if isinstance(inner := getattr(tensor, name), Tensor)]


def with_inner_tensors(tensor: Any, replace: Callable[[Tensor], Tensor]) -> Tensor:
    """A wrapper subclass like `tensor`, around the replacements of its `inner_tensors`."""
    names, context = tensor.__tensor_flatten__()
    inner = {name: replace(x) if isinstance(x := getattr(tensor, name), Tensor) else x for name in names}
    return type(tensor).__tensor_unflatten__(inner, context, tensor.shape, tensor.stride())


def as_parameter_like(data: Tensor, parameter: nn.Parameter) -> Tensor:
    """A leaf of the class of `parameter`, made without that class's constructor, which may quantise."""
    return Tensor._make_subclass(type(parameter), data, parameter.requires_grad)


def make_scalers_copies_to_host_blocking() -> None:
    """`GradScaler` copies its scale to the device of each gradient, and never waits for that."""
    replicator: Any = torch.amp.grad_scaler._MultiDeviceReplicator
    get = replicator.get

    def get_and_wait(self: Any, device: torch.device) -> Tensor:
        is_new, copy = device not in self._per_device_tensors, get(self, device)
        if is_new and copy.is_cpu and not self.master.is_cpu:
            torch.accelerator.current_stream(self.master.device).synchronize()
        return copy

    replicator.get = get_and_wait


def is_fake(tensor: Tensor) -> bool:
    """Whether the tensor was made under `fake_tensor_mode`."""
    return isinstance(tensor, torch._subclasses.FakeTensor)


def flop_formula(operator: Any) -> Callable[..., int] | None:
    """PyTorch's count of an operator's floating-point operations, given its arguments and `out_val=`."""
    from torch.utils.flop_counter import flop_registry

    return flop_registry.get(operator.overloadpacket)


@contextmanager
def quiet_fake_tensors() -> Iterator[None]:
    """Stop fake tensors from logging a traceback for each error that they raise anyway."""
    logger, silence = logging.getLogger("torch._subclasses.fake_tensor"), logging.Filter("nothing")
    logger.addFilter(silence)
    try:
        yield
    finally:
        logger.removeFilter(silence)


def swap_contents(one: Tensor, other: Tensor) -> None:
    """`torch.utils.swap_tensors` for plain tensors: each keeps its class, attributes and weak references."""
    torch._C._swap_tensor_impl(one, other)


def is_persistent(module: nn.Module, buffer: str) -> bool:
    """Whether the module's buffer of this name is in its `state_dict`."""
    return buffer not in module._non_persistent_buffers_set


def after_backward(callback: Callable[[], None]) -> None:
    """In a backward pass: call this when it has ended."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


# Random operators

Draw = Callable[[torch.Generator | None], Any]
"""Runs a random operator with this generator, or with the default one."""

_AroundDraw = Callable[[torch.device, Draw], Any]
_draw_kernels: list[torch.library.Library] = []
_draw_kernels_lock = threading.Lock()


def intercept_draws(around: _AroundDraw) -> None:
    """From now on, `around(device, draw)` runs every random operator that is given no generator.

    Only the first call has an effect. A dispatch mode could do this for one thread, but it would send every
    other operator through Python as well, and turn `torch.compile` off.
    """
    with _draw_kernels_lock:
        if not _draw_kernels:
            _draw_kernels.append(_register_draw_kernels(around))


@cache
def intercept_checkpoints(change: Callable[[Callable[..., Any], bool], tuple[Any, bool]]) -> None:
    """From now on, `change` may replace what a checkpoint replays, and its `preserve_rng_state`."""

    def offered(begin: Callable[..., Any]) -> Callable[..., Any]:
        def begin_checkpoint(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            if torch.is_grad_enabled() and _PRESERVES in kwargs:
                function, kwargs[_PRESERVES] = change(function, kwargs[_PRESERVES])
            elif torch.is_grad_enabled() and args:
                function, preserves = change(function, args[0])
                args = (preserves, *args[1:])
            return begin(function, *args, **kwargs)

        return begin_checkpoint

    module: Any = torch.utils.checkpoint
    name = "_checkpoint_without_reentrant_generator"
    name += "_impl" * hasattr(module, f"{name}_impl")  # from torch 2.14 on
    with _checkpoints_lock:  # or two threads might wrap the same function, and one change would be lost
        setattr(module, name, offered(getattr(module, name)))
        module.CheckpointFunction.apply = staticmethod(offered(module.CheckpointFunction.apply))


_PRESERVES = "preserve_rng_state"
_checkpoints_lock = threading.Lock()


@cache
def intercept_functions(around: Callable[[type, Callable[..., Any], Any, Any], Any]) -> None:
    """From now on, `around(cls, apply, args, kwargs)` makes each call of an autograd function.

    Before torch 2.14, `Function.apply` ends by calling that of its base, so this also holds where a library
    has kept `apply` in a variable. Since then it is native code, and such a variable leads past us.
    """
    function = torch.autograd.function
    base: Any = (
        function._SingleLevelFunction if inspect.ismethod(function.Function.apply) else function.Function
    )
    native = vars(torch._C._FunctionBase)["apply"]

    def apply(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        return around(cls, native.__get__(None, cls), args, kwargs)

    base.apply = classmethod(apply)


def _register_draw_kernels(around: _AroundDraw) -> torch.library.Library:
    key = torch.DispatchKey.BackendSelect  # every call passes it, and these operators have no kernel there

    @uncompiled
    def draw(operator: Any, position: int, keys: Any, *args: Any, **kwargs: Any) -> Any:
        run = partial(operator.redispatch, keys.remove(key), *args, **kwargs)
        tensor = next(x for x in (*args, *kwargs.values()) if isinstance(x, Tensor))
        if len(args) > position or kwargs.get("generator") is not None or tensor.is_meta or is_fake(tensor):
            return run()
        return around(tensor.device, lambda generator: run(generator=generator))

    library = torch.library.Library("aten", "IMPL")
    for schema in torch._C._jit_get_all_schemas():
        names = [argument.name for argument in schema.arguments]
        name = f"{schema.name}.{schema.overload_name}".removesuffix(".")
        if not (name.startswith("aten::") and "generator" in names and torch._C._dispatch_has_kernel(name)):
            continue
        # The others, such as `rand` and `dropout`, are built from those that have kernels of their own.
        if torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU"):
            packet = getattr(torch.ops.aten, schema.name.removeprefix("aten::"))
            operator = getattr(packet, schema.overload_name or "default")
            library.impl(
                operator, partial(draw, operator, names.index("generator")), key.name, with_keyset=True
            )
    return library


# Operators and traced graphs

_aten = torch.ops.aten
ITEM, CAST = _aten._local_scalar_dense.default, _aten._to_copy.default
UNSAFE_VIEW, GROUPED_MM = _aten._unsafe_view.default, _aten._grouped_mm.default
PACK, UNPACK = "_pack_padded_sequence", "_pad_packed_sequence"  # as a function mode sees them
COMPARE_TYPES = "_has_compatible_shallow_copy_type"


def operator_arguments(target: object) -> Sequence[Any]:
    """The declared arguments of an operator, each with a `name`, `default_value` and `alias_info`."""
    return target._schema.arguments if isinstance(target, torch._ops.OpOverload) else ()


def storage_id(tensor: Tensor) -> int:
    """Equal for views of one tensor, also where that has no memory."""
    return tensor.untyped_storage()._cdata


def is_tracing_error(error: BaseException) -> bool:
    """Whether the tracer gave up, as opposed to the traced code being wrong."""
    origins = ("torch.fx", "torch._subclasses", "torch._dynamo", "torch._export", "torch.export")
    return type(error).__module__.startswith(origins) or "tensor subclasses" in str(error)


def fake_sibling(fake: Any, meta: Tensor) -> Tensor:
    """A fake tensor of the same mode and device as `fake`, with the shape and the memory of `meta`."""
    return type(fake)(fake.fake_mode, meta, fake.fake_device)


# State


def _watched_version(table: dict[Any, Any]) -> int:
    """From Python 3.12 on, torch counts with a watcher, which misses an `update` of an empty dict."""
    return 2 * torch._C._dynamo.guards.dict_version(table) + (dict.__len__(table) > 0)


dict_version: Callable[[dict[Any, Any]], int] = (
    _watched_version if sys.version_info >= (3, 12) else torch._C._dynamo.guards.dict_version
)
"""A number that changes with every write to the dict, even one that is undone."""


def holders_of(tensor: Tensor) -> int:
    """How many references PyTorch itself has to the tensor. A graph that saves it adds one."""
    return tensor._use_count()  # type: ignore[attr-defined]


def attributes_in_compiled_code() -> set[str]:
    """The names in the guards of all that has been compiled. Such code reads them past any descriptor."""
    import re

    if (dynamo := sys.modules.get("torch._dynamo")) is None:
        return set()
    codes = filter(None, (reference() for reference in list(dynamo.convert_frame.input_codes.seen)))
    entries = (entry for code in codes for entry in dynamo.eval_frame._debug_get_cache_entry_list(code))
    guards = (part for entry in entries for part in getattr(entry.guard_manager, "code_parts", ()))
    return {name for guard in guards for name in re.findall(r"(?:\.|__dict__\[')(?!__dict__)(\w+)", guard)}


class Switch(NamedTuple):
    """A setting that all threads share."""

    name: str
    get: Callable[[], Any]
    set: Callable[[Any], Any]


def process_wide_switches() -> Iterator[Switch]:
    """A precision has an old switch and a new one. The old one comes first, since it sets both."""
    native: Any = torch._C
    yield Switch("torch.set_default_dtype", torch.get_default_dtype, torch.set_default_dtype)
    yield Switch(
        "torch.use_deterministic_algorithms",
        lambda: (native._get_deterministic_algorithms(), native._get_deterministic_algorithms_warn_only()),
        lambda value: native._set_deterministic_algorithms(value[0], warn_only=value[1]),
    )
    kernels = ("flash", "mem_efficient", "math", "cudnn", "overrideable")
    named = [("sdpa_kernel", f"_get_{kernel}_sdp_enabled", f"_set_sdp_use_{kernel}") for kernel in kernels]
    for name, settings in {
        "sdpa_kernel": ("sdp_priority_order", "math_sdp_allow_fp16_bf16_reduction"),
        "torch.backends.cudnn": (
            "cudnn_enabled",
            "cudnn_benchmark",
            "cudnn_deterministic",
            "cudnn_allow_tf32",
        ),
        "torch.backends.mkldnn": ("mkldnn_enabled", "mkldnn_deterministic"),
        "torch.set_float32_matmul_precision": ("float32_matmul_precision",),
        "torch.backends.cuda.matmul": ("cublas_allow_fp16_accumulation",),
    }.items():
        named += [(name, f"_get_{setting}", f"_set_{setting}") for setting in settings]
    for name, getter, setter in named:
        yield Switch(name, getattr(native, getter), getattr(native, setter))
    for name, *where in (
        ("torch.backends.fp32_precision", "generic", "all"),
        ("torch.backends.cudnn", "cuda", "all"),
        ("torch.backends.cudnn", "cuda", "conv"),
        ("torch.backends.cudnn", "cuda", "rnn"),
        ("torch.backends.cuda.matmul", "cuda", "matmul"),
        ("torch.backends.mkldnn", "mkldnn", "matmul"),
    ):
        read, write = native._get_fp32_precision_getter, native._set_fp32_precision_setter
        yield Switch(name, partial(read, *where), partial(write, *where))
    fast_path = torch.backends.mha
    yield Switch("torch.backends.mha", fast_path.get_fastpath_enabled, fast_path.set_fastpath_enabled)
