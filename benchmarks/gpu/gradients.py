"""Compares the pipeline's gradients with the plain model's, parameter by parameter."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import NamedTuple

from torch import Tensor, nn

from benchmarks.gpu import llama
from benchmarks.gpu.hardware import Hardware
from benchmarks.gpu.report import Report, table, verbatim
from pipehelper import Pipeline

_STEPS = 4  # the first probes, and the automatic schedule changes its order once it has measured
_ROUNDING = 2**-7  # two roundings to bf16, allowed for adding up the chunks' gradients


class Errors(NamedTuple):
    """One parameter's relative distances: of each gradient from the float32 one, and between the two."""

    plain: float
    pipelined: float
    between: float

    @property
    def is_rounding(self) -> bool:
        return self.pipelined <= 2 * self.plain + _ROUNDING < 1


def run(hardware: Hardware, report: Report) -> bool:
    report.add("### Gradients")
    chunks = llama.chunks(hardware)
    batch = llama.batch(hardware, chunks + 1, 256)  # one chunk is larger than the others
    exact = _plain_gradients(llama.build(hardware).float(), batch)
    plain = _plain_gradients(llama.build(hardware), batch)
    hardware.free_memory()

    model, errors = llama.build(hardware), defaultdict(list)
    with hardware.linked(), Pipeline(model, hardware.workers, chunks=chunks, optimizer="sgd") as pipe:
        for _ in range(_STEPS):
            model.zero_grad()
            pipe.forward_backward(batch)
            for name, parameter in model.named_parameters():
                pairs = (
                    (plain[name], exact[name]),
                    (parameter.grad, exact[name]),
                    (parameter.grad, plain[name]),
                )
                errors[name].append(Errors(*(llama.distance(*pair) for pair in pairs)))
    worst = {name: max(steps, key=lambda each: each.pipelined) for name, steps in errors.items()}
    print(*(f"{name}: {each}" for name, each in worst.items()), sep="\n")

    rows, length = batch["input_ids"].shape
    report.add(
        f"{model.num_parameters():,} random parameters in {len(hardware.workers)} stages, and {rows} rows of "
        f"{length} tokens in {chunks} chunks. Each figure is a relative distance, and the largest over the "
        f"layers and over {_STEPS} steps. The log has every parameter.",
        table(
            ("Parameter", "Plain, from float32", "Pipelined, from float32", "Between the two"), _rows(worst)
        ),
    )
    rule = f"twice as far from the float32 gradient as the plain model's in bf16, plus {_ROUNDING:.3f}"
    if wrong := [f"{name}: {each.pipelined:.1e}" for name, each in worst.items() if not each.is_rounding]:
        report.add(f"**{len(wrong)} of {len(worst)} gradients are more than {rule}.**", verbatim(wrong[:10]))
    else:
        report.add(f"All {len(worst)} gradients agree: none is more than {rule}.")
    return not wrong


def _plain_gradients(model: nn.Module, batch: llama.Batch) -> dict[str, Tensor]:
    model(**batch).loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def _rows(errors: dict[str, Errors]) -> list[list[str]]:
    kinds = defaultdict(list)
    for name, each in errors.items():
        kinds[re.sub(r"\.\d+\.", ".*.", name)].append(each)
    return [
        [f"`{kind}`", *(f"{max(column):.1e}" for column in zip(*found, strict=True))]
        for kind, found in kinds.items()
    ]
