"""The mode in which models of real sizes run on the virtual devices without their values."""

import contextlib
from unittest import mock

import torch

from tests.vdev._backend import native


@contextlib.contextmanager
def shapes_only():
    """Make large data free, on the devices and on the host and for all threads.

    A tensor of floats or bytes with 65,536 elements or more reads as zeros and takes no real memory. An op
    that would read or make one is logged, and its results are counted against the device's capacity, but it
    computes nothing. Other tensors keep real values, and fresh memory reads as zeros.

    Attention is one fused kernel, and the 4-bit layers of bitsandbytes launch the kernels that they would.
    """
    from torch.nn.attention import bias  # it is slow to import

    with contextlib.ExitStack() as stack:
        if not native().vdev_set_shapes_only(True):
            stack.callback(native().vdev_set_shapes_only, False)
            # Without CUDA, torch would turn `causal_lower_right` into a dense mask.
            stack.enter_context(mock.patch.object(bias, "can_use_flash_attention", _is_on_a_device))
            stack.callback(_register_4bit_kernels()._destroy)
        yield


def _is_on_a_device(parameters):
    return parameters.query.device.type == "vdev"


def _register_4bit_kernels():
    """Its `gemm_4bit` calls these two and then multiplies, as it does on CUDA for all but small batches."""
    library = torch.library.Library("bitsandbytes", "IMPL")
    library.impl("dequantize_4bit", _dequantize_4bit, "PrivateUse1")
    library.impl("dequantize_blockwise", _dequantize_blockwise, "PrivateUse1")
    return library


def _dequantize_4bit(packed, absmax, blocksize, quant_type, shape, dtype):
    result = packed.new_empty(shape, dtype=dtype)
    torch.ops.vdev.launch.default("bitsandbytes::dequantize_4bit", [packed, absmax], [result])
    return result


def _dequantize_blockwise(codes, absmax, code, blocksize, dtype):
    result = torch.empty_like(codes, dtype=dtype)
    torch.ops.vdev.launch.default("bitsandbytes::dequantize_blockwise", [codes, absmax, code], [result])
    return result
