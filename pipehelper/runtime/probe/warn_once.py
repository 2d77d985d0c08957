"""The warnings of one pipeline, each given once."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence

from torch import nn

from pipehelper import _torch
from pipehelper._warn import warn
from pipehelper.placement import Plan
from pipehelper.placement.discover.layers import within
from pipehelper.runtime.layers.batch_norm import mixes_rows
from pipehelper.runtime.probe.recorder import ProbeReport

UNEVEN = "uneven"  # the topic of warnings about the balance

_EXPERT_CAPACITY = frozenset({"expert_capacity", "capacity_factor"})  # as routers that drop tokens call it
_LATE = " It first did so in this step, while chunks overlapped: this step may be wrong."


class WarnOnce:
    def __init__(self, model: nn.Module) -> None:
        self._given: set[Hashable] = set()
        self.fallbacks: list[str] = []
        self.has_explained_lost_overlap = False  # by a fallback that makes chunks go uncut or one at a time
        self.uncut_calls = 0  # in a row
        self._norms = weakref.WeakValueDictionary(
            (name, m) for name, m in model.named_modules() if isinstance(m, _torch.BatchNorm)
        )
        self._sequence_first = [
            name for name, m in model.named_modules() if vars(m).get("batch_first") is False
        ]
        self._routers = [name for name, m in model.named_modules() if _EXPERT_CAPACITY & vars(m).keys()]

    def has_warned(self, topic: Hashable) -> bool:
        return topic in self._given

    def once(self, topic: Hashable, message: str | None) -> None:
        if message is not None and topic not in self._given:
            self._given.add(topic)
            warn(message)

    def fallback(self, topic: Hashable, message: str) -> None:
        """Like `once`, for a call that has to do without some overlap. The pipeline keeps these."""
        if topic not in self._given:
            self.fallbacks.append(message)
            self.has_explained_lost_overlap |= topic != UNEVEN
        self.once(topic, message)

    def batch_norm(self) -> None:
        if (name := next((name for name, norm in self._norms.items() if mixes_rows(norm)), None)) is not None:
            self.once(
                "BatchNorm",
                f"BatchNorm ({name}) normalises each chunk by itself while training, so outputs and "
                "gradients are those of a loop over the chunks, not of the whole batch. Use fewer chunks, "
                "GroupNorm, or eval mode for these modules.",
            )

    def coupled_rows(self, probe: ProbeReport) -> None:
        """Where rows affect each other, a step in chunks is not the whole batch's."""
        self.batch_norm()
        if probe.cuts_sequences and self._sequence_first:
            self.once(
                "sequence first",
                f"The module {self._sequence_first[0]} has batch_first=False, and it looks as if the batch "
                "was cut along its sequences, which gives wrong results. Say where the rows are, as in "
                "Along(x, 1).",
            )
        if self._routers:
            self.once(
                "expert capacity",
                f"The module {self._routers[0]} limits how many tokens an expert takes. If it counts them "
                "across rows, each chunk has a limit of its own, and drops other tokens than the whole batch "
                "would. pipe.verify(batch) tells whether that is so.",
            )
        if probe.auxiliary_loss is not None:
            self.once(
                "auxiliary loss",
                f"The model's {probe.auxiliary_loss} is computed for each chunk by itself. A loss over the "
                "whole batch, such as experts' load balance, does not add up from its chunks: the gradient "
                "is that of a loop over the chunks.",
            )

    def misplaced_weights(self, model: nn.Module, plan: Plan) -> None:
        devices = {stage.device for stage in plan.stages}
        strays = (name for name, p in model.named_parameters() if p.device not in devices)
        if name := next((name for name in strays if not any(within(name, x) for x in plan.streamed)), None):
            self.once(
                "misplaced",
                f"{name} is on a device that has no stage, so it is copied at every step. It was probably "
                "added after the model was placed: build a new Pipeline.",
            )

    def moved_layer(self, name: str) -> None:
        self.once(
            "misplaced",
            f"The weights of {name} have left the device of their stage, so they are copied back at every "
            "step. If another Pipeline shares this layer, give both the same devices and balance.",
        )

    def probes_every_step(self, changed: Sequence[str]) -> None:
        if changed:
            cause = f"{changed[0]} changes between steps, and the call may read it. Pass it in the batch"
        else:
            cause = (
                "no two calls look alike. Keep compute_loss, the strings and flags that it closes over, and "
                "the structure of the batch the same, and pass values that change in the batch"
            )
        self.once(
            "probes",
            "Every step lets one chunk go ahead alone to see what the model does, which costs overlap. That "
            f"is because {cause}.",
        )

    def unrepeatable_draw(self) -> None:
        self.once(
            "unrepeatable draw",
            "The model drew random numbers in a new place, with a fused kernel. If that "
            "was inside a checkpoint, the backward pass may have drawn other ones, and this step's gradient "
            "may be wrong. Later steps allow for that place.",
        )

    def process_wide(self, block: str) -> None:
        self.fallback(
            block,
            f"The call uses {block}, whose state PyTorch shares among all threads, so its chunks run one at "
            'a time. Pass schedule="sequential" to say that this is meant.',
        )

    def switches(self, names: Sequence[str], overlapped: bool) -> None:
        self.fallback(
            ("switch", names[0]),
            f"The call switches {_some(names)}, which PyTorch shares among all threads, so its chunks now "
            f"run one at a time.{_LATE * overlapped} To overlap them, switch it outside the call. If no "
            f"result depends on it, pass harmless_state={[names[0]]}.",
        )

    def state(self, names: Sequence[str], overlapped: bool) -> None:
        self.fallback(
            ("state", names[0]),
            f"The model changes {_some(names)} during a call, and overlapping chunks would share that, so "
            f"they now run one at a time.{_LATE * overlapped} To overlap them, pass such values as arguments "
            "and results. If no result depends on them, name them in harmless_state.",
        )

    def carried(self, names: Sequence[str], too_late: bool) -> None:
        late = " That was seen too late for this step, which was wrong." * too_late
        self.fallback(
            ("carried", names[0], too_late),
            f"The model keeps one call's rows in {_some(names)} and reads them in the next, so chunks would "
            f"get each other's. Such calls now run uncut, without overlap.{late} If no result depends on "
            "that, name it in harmless_state.",
        )

    def left_by_one_chunk(self, names: Sequence[str]) -> None:
        self.once(
            "left by one chunk",
            f"After pipe(...), what the model keeps in {_some(names)} is the last chunk's alone. To use it, "
            "return it from the model, or read it in the compute_loss of forward_backward. If you do not use "
            "it, name it in harmless_state.",
        )


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
