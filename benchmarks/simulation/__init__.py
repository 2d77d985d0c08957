"""Runs the real runtime on models of real shapes, and says how long GPUs would take.

    with virtual_gpus(4) as devices:
        pipe = Pipeline(build("llama-8b", "lora"), devices)
        batch = tokens(rows=16, length=2048)
        print(simulate(lambda: pipe.forward_backward(batch)))

All values are zeros, from which the check can prove nothing, so give `parallelize` `check=False`.
docs/performance.md has the method and its limits.
"""

from benchmarks.simulation.models import SHAPES, build, tokens
from benchmarks.simulation.steps import Simulated, simulate, simulate_loop, virtual_gpus
from tests.vdev.replay import Machine

__all__ = ["SHAPES", "Machine", "Simulated", "build", "simulate", "simulate_loop", "tokens", "virtual_gpus"]
