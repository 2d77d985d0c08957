"""apex's micro-batch calculators, and the process-wide one."""

from __future__ import annotations

from collections.abc import Sequence

from pipehelper.batch_size import BatchSize, ConstantBatchSize, RampUpBatchSize
from pipehelper.integrations.apex import parallel_state, state


class Calculator(BatchSize):
    """A pipehelper calculator that also answers to apex's names."""

    def get(self) -> int:
        """The micro-batches that each replica runs in the next step."""
        return self.num_microbatches

    def get_current_global_batch_size(self) -> int:
        """The samples in the next step, over all replicas."""
        return self.global_batch_size


class ConstantNumMicroBatches(Calculator, ConstantBatchSize):
    """`pipehelper.ConstantBatchSize`, with apex's methods."""


class RampupBatchsizeNumMicroBatches(Calculator, RampUpBatchSize):
    """`pipehelper.RampUpBatchSize`, with apex's arguments and methods."""

    def __init__(
        self,
        start_batch_size: int,
        batch_size_increment: int,
        ramup_samples: int,  # as apex spells it
        global_batch_size: int,
        micro_batch_size: int,
        data_parallel_size: int,
    ) -> None:
        super().__init__(
            global_batch_size,
            micro_batch_size,
            data_parallel_size,
            start=start_batch_size,
            increment=batch_size_increment,
            samples=ramup_samples,
        )


def build_num_microbatches_calculator(
    rank: int,
    rampup_batch_size: Sequence[int | str] | None,
    global_batch_size: int,
    micro_batch_size: int,
    data_parallel_size: int,
) -> Calculator:
    """Make a calculator with `get()`, `get_current_global_batch_size()` and `update(consumed_samples)`.

    Args:
        rank: Unused; in apex it chooses who logs.
        rampup_batch_size: None for a constant size, or the first size, the increment and the samples that the
            ramp-up lasts. They may be strings, as from a command line.
        global_batch_size: The final size, over all replicas.
        micro_batch_size: The rows of one micro-batch.
        data_parallel_size: The number of replicas.
    """
    sizes = global_batch_size, micro_batch_size, data_parallel_size
    if rampup_batch_size is None:
        return ConstantNumMicroBatches(*sizes)
    try:
        # One string would unpack into its digits.
        values = () if isinstance(rampup_batch_size, str) else rampup_batch_size
        start, increment, samples = (int(value) if isinstance(value, str) else value for value in values)
    except (TypeError, ValueError):
        raise ValueError(
            "rampup_batch_size must be None or a list of three whole numbers, [start, increment, samples], "
            f"not {rampup_batch_size!r}."
        ) from None
    return RampupBatchsizeNumMicroBatches(start, increment, samples, *sizes)


def setup_microbatch_calculator(
    rank: int,
    rampup_batch_size: Sequence[int | str] | None,
    global_batch_size: int,
    micro_batch_size: int,
    data_parallel_size: int,
) -> None:
    """Install the process-wide calculator, once, or once more after `destroy_model_parallel`.

    The arguments are those of `build_num_microbatches_calculator`.
    """
    if state.calculator is not None and not state.calculator_is_left_over:
        raise RuntimeError(
            "The calculator is already set up. Replace it with _reconfigure_microbatch_calculator."
        )
    _reconfigure_microbatch_calculator(
        rank, rampup_batch_size, global_batch_size, micro_batch_size, data_parallel_size
    )


def _reconfigure_microbatch_calculator(
    rank: int,
    rampup_batch_size: Sequence[int | str] | None,
    global_batch_size: int,
    micro_batch_size: int,
    data_parallel_size: int,
) -> None:
    """Replace the process-wide calculator. A refusal keeps the old one."""
    calculator = build_num_microbatches_calculator(
        rank, rampup_batch_size, global_batch_size, micro_batch_size, data_parallel_size
    )
    if state.layout is not None and state.data_parallel_group() is not None:  # else the first step checks
        _check_replicas(calculator)
    state.calculator, state.calculator_is_left_over = calculator, False


def get_num_microbatches() -> int:
    """The micro-batches that each replica runs in the next step."""
    return _installed().num_microbatches


def get_micro_batch_size() -> int:
    """The rows of one micro-batch."""
    return _installed().micro_batch_size


def get_current_global_batch_size() -> int:
    """The samples in the next step, over all replicas."""
    return _installed().global_batch_size


def update_num_microbatches(consumed_samples: int, consistency_check: bool = True) -> None:
    """Give the process-wide calculator the running total of samples. A refusal changes nothing."""
    _installed().update(consumed_samples, consistency_check)


def check_replicas() -> None:
    """Refuse to step with a global batch size that is not the one being trained on."""
    _check_replicas(_installed())


def _check_replicas(calculator: BatchSize) -> None:
    if calculator.data_parallel_size != (replicas := parallel_state.get_data_parallel_world_size()):
        raise ValueError(
            f"The calculator's data_parallel_size is {calculator.data_parallel_size}, but the data-parallel "
            f"group's is {replicas}. Each process holds a whole pipeline, so start one for each replica, and "
            "pass parallel_state.get_data_parallel_world_size()."
        )


def _installed() -> BatchSize:
    if state.calculator is None:
        raise RuntimeError("There is no micro-batch calculator. Call setup_microbatch_calculator first.")
    return state.calculator
