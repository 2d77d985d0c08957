"""Kernels that CUDA has and the CPU lacks."""

import functools

import torch


def lstm_cell(input_gates, hidden_gates, cx, input_bias=None, hidden_bias=None):
    i, f, g, o = (_biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)).chunk(4, 1)
    cy = f.sigmoid() * cx + i.sigmoid() * g.tanh()
    return o.sigmoid() * cy.tanh(), cy, cx.new_empty(0)


def gru_cell(input_gates, hidden_gates, hx, input_bias=None, hidden_bias=None):
    ir, iz, in_ = _biased(input_gates, input_bias).chunk(3, 1)
    hr, hz, hn = _biased(hidden_gates, hidden_bias).chunk(3, 1)
    n = (in_ + (ir + hr).sigmoid() * hn).tanh()
    return n + (iz + hz).sigmoid() * (hx - n), hx.new_empty(0)


def histc(values, bins=100, min=0, max=0):
    """Takes integers too, which is how mixtures of experts count their tokens."""
    floats = values if values.is_floating_point() else values.double()
    return torch.histc(floats, bins, min, max, out=floats.new_empty(0)).to(values.dtype)


def _biased(gates, bias):
    return gates if bias is None else gates + bias


@functools.cache  # the kernels last as long as the library object
def register():
    library = torch.library.Library("aten", "IMPL")
    library.impl("histc", histc, "PrivateUse1")
    # nn.LSTM and nn.GRU pick these on any accelerator. Autograd is to see their parts.
    for key in ("AutogradPrivateUse1", "PrivateUse1"):
        library.impl("_thnn_fused_lstm_cell", lstm_cell, key)
        library.impl("_thnn_fused_gru_cell", gru_cell, key)
    return library
