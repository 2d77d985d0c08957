"""The pipeline interface of `apex.transformer`, in one process, on `pipehelper.Pipeline`.

apex runs one process for each stage. Here one process holds them all: `build_model` returns every stage, and
the `forward_backward_*` functions take that list and return the last stage's reports. The process-wide state
that this interface implies lives in this package alone.
"""

from pipehelper.integrations.apex import parallel_state
from pipehelper.integrations.apex.calculators import (
    ConstantNumMicroBatches,
    RampupBatchsizeNumMicroBatches,
    _reconfigure_microbatch_calculator,
    build_num_microbatches_calculator,
    get_current_global_batch_size,
    get_micro_batch_size,
    get_num_microbatches,
    setup_microbatch_calculator,
    update_num_microbatches,
)
from pipehelper.integrations.apex.forward_backward import (
    _forward_backward_pipelining_with_interleaving,
    forward_backward_no_pipelining,
    forward_backward_pipelining_without_interleaving,
    get_forward_backward_func,
)
from pipehelper.integrations.apex.microbatches import get_kth_microbatch
from pipehelper.integrations.apex.models import (
    _get_params_for_weight_decay_optimization,
    build_model,
    get_model_type,
    listify_model,
)
from pipehelper.integrations.apex.parallel_state import ModelType, average_losses_across_data_parallel_group
from pipehelper.integrations.apex.steps import Batch, FwdStepFunc, backward_step, forward_step

__all__ = [
    "Batch",
    "ConstantNumMicroBatches",
    "FwdStepFunc",
    "ModelType",
    "RampupBatchsizeNumMicroBatches",
    "_forward_backward_pipelining_with_interleaving",
    "_get_params_for_weight_decay_optimization",
    "_reconfigure_microbatch_calculator",
    "average_losses_across_data_parallel_group",
    "backward_step",
    "build_model",
    "build_num_microbatches_calculator",
    "forward_backward_no_pipelining",
    "forward_backward_pipelining_without_interleaving",
    "forward_step",
    "get_current_global_batch_size",
    "get_forward_backward_func",
    "get_kth_microbatch",
    "get_micro_batch_size",
    "get_model_type",
    "get_num_microbatches",
    "listify_model",
    "parallel_state",
    "setup_microbatch_calculator",
    "update_num_microbatches",
]
