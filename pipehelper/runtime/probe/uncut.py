"""Say so when call after call runs as one chunk, although the user has not asked for that."""

from __future__ import annotations

from pipehelper.batch import Cut, leaves, tensors
from pipehelper.batch.containers import is_cache
from pipehelper.placement import Plan
from pipehelper.runtime.probe.warn_once import WarnOnce
from pipehelper.runtime.probe.workload import Guess
from pipehelper.schedules.traits import traits

_IN_A_ROW = 4  # fewer may be the last batches of an epoch and of its evaluation, or a user trying things out

_ONE_STAGE = (
    "the model has a single layer to place, {}. Name smaller parts of it with layers=, or put its blocks in "
    "an nn.ModuleList."
)
_NO_TENSOR = "their batches have no tensor to cut. Wrap a list of rows in PerRow(...), or pass chunks=."
_ONE_ROW = (
    "their batches have one row, and only a long one for a causal model of transformers can be sliced. Use "
    "more rows. If you accumulate gradients, pass those batches to forward_backward together, as "
    "Chunks([...]), or call attach(trainer)."
)
_TOO_SMALL = (
    "their batches are too small for several chunks to keep the devices busy. Use a larger batch, or pass "
    "chunks= to cut them anyway."
)


def note_call(plan: Plan, warnings: WarnOnce, pieces: Cut, guess: Guess | None) -> None:
    """`guess` is what chose the number of chunks, if the default did."""
    if len(pieces.rows) > 1:
        warnings.uncut_calls = 0
    elif not warnings.has_explained_lost_overlap and (cause := _cause(plan, pieces, guess)) is not None:
        warnings.uncut_calls += 1
        if warnings.uncut_calls >= _IN_A_ROW:
            warnings.fallback(
                "one chunk",
                f"The last {_IN_A_ROW} calls each ran as one chunk, so only one device worked at a time. "
                f"That is because {cause} Pass chunks=1 to say that this is meant.",
            )


def _cause(plan: Plan, pieces: Cut, guess: Guess | None) -> str | None:
    is_meant = (plan.chunks == 1 and "chunks" in plan._given) or traits(plan.schedule).is_serial
    if is_meant or len(plan.devices) == 1 or any(is_cache(type(leaf)) for leaf in leaves(pieces.chunks)):
        return None
    if len(plan.stages) == 1:
        return None if "balance" in plan._given else _ONE_STAGE.format(plan.stages[0].layers[0])
    if pieces.rows == [1]:
        return _ONE_ROW if tensors(pieces.chunks) else _NO_TENSOR
    by_default = plan.chunks or (guess and guess.chunks)  # an example fixes the default
    return _TOO_SMALL if by_default == 1 else None
