"""Slices round otherwise than a whole row, and with 16 bits a trained model's layers amplify that.

For SmolLM2-135M in bfloat16, the worst layer's cache is off by 2.5%. The median parameter's gradient is off
by 4%, and the worst one's by up to 33%. A wrong shift of the labels moves the median by 40% or more.
"""

from __future__ import annotations

from dataclasses import replace
from statistics import median

from pipehelper.check.outcome import Digest, Outcome, are_close, gradient_errors

_COARSE = 1e-2  # the tolerances of 16-bit numbers are above this
_FOR_TENSORS = 3  # times the tolerance, for an output that is no single number
_FOR_ONE_GRADIENT = 7  # in bfloat16, that is still short of a gradient that is lost


def without_rounding(found: Outcome, expected: Outcome, tolerance: float) -> Outcome:
    """`found`, with the expected values wherever rounding in 16 bits explains the difference."""
    if tolerance < _COARSE:
        return found
    outputs = dict(found.outputs)
    for path, x in expected.outputs.items():
        if isinstance(x, Digest) and x.shape and are_close(outputs.get(path), x, _FOR_TENSORS * tolerance):
            outputs[path] = x
    errors = list(gradient_errors(found.gradients, expected.gradients).values()) or [0.0]
    is_close = median(errors) <= tolerance and all(x <= _FOR_ONE_GRADIENT * tolerance for x in errors)
    return replace(found, outputs=outputs, gradients=expected.gradients if is_close else found.gradients)
