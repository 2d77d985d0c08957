"""Every private PyTorch name that pipehelper relies on, so that a new release is checked in one place."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

BatchNorm = nn.modules.batchnorm._BatchNorm
NormBase = nn.modules.batchnorm._NormBase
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


def share_memory(a: Tensor, b: Tensor) -> bool:
    dense = a.layout is b.layout is torch.strided
    return dense and torch._C._is_alias_of(a, b)  # type: ignore[attr-defined]


def owns_its_memory(tensor: Tensor) -> bool:
    """Whether no other tensor lives in the same storage."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) <= 2  # the tensor, and our look at it


def base_of(tensor: Tensor) -> Tensor | None:
    return tensor._base


def has_hooks(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


@contextmanager
def hooks_suspended(parameters: Sequence[Tensor]) -> Iterator[None]:
    tables = [
        table for p in parameters for table in (p._backward_hooks, p._post_accumulate_grad_hooks) if table
    ]
    kept = [dict(table) for table in tables]
    try:
        for table in tables:
            table.clear()
        yield
    finally:
        for table, hooks in zip(tables, kept, strict=True):
            table.update(hooks)


def registries(
    module: nn.Module,
) -> tuple[tuple[dict[str, Any], ...], dict[str, Any], tuple[dict[int, Any], ...]]:
    """A module's own tables: of parameters and children, of buffers, and of forward hooks."""
    return (
        (module._parameters, module._modules),
        module._buffers,
        (module._forward_pre_hooks, module._forward_hooks),
    )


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


def saved_tensor_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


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


def in_custom_function() -> bool:
    """Whether this is the `forward` of an autograd function, which alone turns both kinds of gradient off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def backward_fills_every_grad() -> bool:
    """In a backward pass: whether it is a plain `backward()`, with no `inputs` and no `create_graph`."""
    return torch.autograd._is_checkpoint_valid() and not torch.is_grad_enabled()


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
    """Tensors made under it have a shape and a device but no data. They may meet real tensors later."""
    from torch._subclasses import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)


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
