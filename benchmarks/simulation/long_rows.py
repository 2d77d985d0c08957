"""One long row in slices, against one device at a time: a training step, and the time to the first token.

The check on a short row sees only zeros here, so it passes the first method that it tries. That is the one
which it finds for a real Llama too, as tests/test_simulation.py shows.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

from accelerate import dispatch_model

from benchmarks.simulation.models import Tuning, build, tokens
from benchmarks.simulation.scripts import first_token, mapped_step, pipelined_step
from benchmarks.simulation.steps import Simulated, simulate, virtual_gpus
from pipehelper import Pipeline
from tests.vdev.replay import Machine

TASKS: dict[str, Tuning] = {"training": "full", "lora": "lora", "first-token": "frozen"}


class Sliced(NamedTuple):
    """One task in `slices` pieces, and under `device_map` with the same layers on each device."""

    task: str
    slices: int
    ours: Simulated
    baseline: Simulated

    def speed_up(self, host_scale: float = 1.0) -> float:
        machine = Machine(host_scale=host_scale, launch=host_scale * Machine.launch)
        return self.baseline.seconds_on(machine) / self.ours.seconds_on(machine)

    def __str__(self) -> str:
        return (
            f"{self.task} in {self.slices} slices: {self.speed_up():.2f}x (simulated); "
            f"{self.speed_up(2):.2f}x with a host half as fast, {self.speed_up(0):.2f}x with a free one\n"
            f"  sliced:     {self.ours}\n  device_map: {self.baseline}"
        )


def measure(
    task: str, count: int, length: int, slices: int | None = None, warmup: int = 2, **changes: Any
) -> Sliced:
    """With Llama 8B's shapes, on devices without a limit on their memory."""
    with virtual_gpus(count) as devices:
        make, batch = partial(build, "llama-8b", TASKS[task], **changes), tokens(1, length)
        trains, model = task != "first-token", make()
        # A prompt's head reads one token, which only an example can tell the plan.
        example = None if trains else {"input_ids": batch["input_ids"], "logits_to_keep": 1}
        with Pipeline(
            model, devices, slices=slices, example=example, optimizer=None if trains else "none"
        ) as pipe:
            step = (
                partial(pipelined_step, pipe, batch)
                if trains
                else partial(first_token, pipe, batch, devices[0])
            )
            ours, device_map = simulate(step, warmup=warmup), pipe.plan.device_map
        layers = model.config.num_hidden_layers
        del model, pipe, step  # or their memory would count in the baseline's peak
        plain = partial(
            mapped_step if trains else first_token, dispatch_model(make(), device_map), batch, devices[0]
        )
        return Sliced(task, _attention_calls(ours) // layers, ours, simulate(plain, warmup=0))


def _attention_calls(step: Simulated) -> int:
    return sum(
        entry.what.startswith("aten::_scaled_dot") and "backward" not in entry.what for entry in step.log
    )
