"""A record of real steps: who was busy when, and what held the pipeline back."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from functools import cached_property

import torch

from pipehelper.runtime.executor.timer import TurnTiming, mark
from pipehelper.schedules import Span, Timeline

_HOST_BOUND = 0.8  # the share of the time that the interpreter may be busy before devices starve
_WORTH_IT = 1.1  # devices busy at once, below which one would do
_BUSY_ENOUGH = 0.8
_LINK_BOUND = 0.7  # a forward pass is bound by the link long before the slower backward pass is


class Profile:
    """The steps that ran inside `with pipe.profile()`. It prints as a chart, and shows as one in a notebook.

    Read it after the block has ended.
    """

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._devices = devices
        self._timings: list[TurnTiming] = []
        self._uploads: list[TurnTiming] = []
        self._origins: dict[torch.device, tuple[torch.Event, float]] = {}
        self._is_open = True
        for device in set(devices):
            if (event := mark(device)) is not None:
                event.synchronize()  # pins the device's clock to the host's
                self._origins[device] = event, time.perf_counter()

    @cached_property
    def timeline(self) -> Timeline:
        """Every turn, in seconds. Accelerators are timed by their own events.

        If weights were streamed, the workers' rows are followed by one for the uploads of each.
        """
        if self._is_open:
            raise RuntimeError("The profile is still recording. Read it after the `with` block.")
        labels = [
            f"{device} #{i}" if self._devices.count(device) > 1 else device
            for i, device in enumerate(self._devices)
        ]
        spans = list(map(self._span, self._timings))
        spans += [self._span(each)._replace(device=len(labels) + each.worker) for each in self._uploads]
        return Timeline(spans, labels + [f"to {label}" for label in labels if self._uploads], "s")

    @property
    def busy(self) -> tuple[float, ...]:
        """For each worker, the share of the time from the first turn to the last in which it ran one."""
        return self.timeline.busy[: len(self._devices)]

    @property
    def idle(self) -> tuple[float, ...]:
        """For each worker, the rest of that time."""
        return self.timeline.idle[: len(self._devices)]

    @property
    def advice(self) -> tuple[str, ...]:
        """What limits these steps, where the record shows it."""
        timeline, notes = self.timeline, []
        if self._uploads:
            return self._advice_on_links()
        if len(self._devices) < 2 or not timeline.makespan:
            return ()
        if not any(timing.turn.chunk for timing in self._timings):
            return ("The batch ran as one chunk, so nothing overlapped. Use a larger batch, or chunks=.",)
        host = sum(timing.host_busy for timing in self._timings) / timeline.makespan
        turns = sum(timing.host_end - timing.host_start for timing in self._timings) / timeline.makespan
        # CPU workers that compute keep several cores busy. Those that share the interpreter add up to one.
        host_bound = host > _HOST_BOUND and (
            bool(self._origins) or (host < _WORTH_IT and turns > _WORTH_IT * host)
        )
        if host_bound:
            notes.append(
                f"The host is the limit: it was busy launching work for {min(host, 1):.0%} of the time. Use "
                "fewer and larger chunks, a larger batch, or compiled layers."
            )
        if sum(timeline.busy) < _WORTH_IT or (host_bound and not self._origins):
            notes.append(
                "The devices hardly worked at the same time. If the model fits one device, that is faster."
            )
        elif not host_bound and min(timeline.busy) < 0.6 * max(timeline.busy):
            busiest = timeline.labels[timeline.busy.index(max(timeline.busy))]
            notes.append(f"The stages are unequal. Move layers away from {busiest} with balance=.")
        elif not host_bound and max(timeline.busy) < _BUSY_ENOUGH:
            notes.append(
                f"Even the busiest device is idle for {min(timeline.idle):.0%} of the time. If that is "
                'within steps, use more chunks, or two stages on each device: schedule="interleaved".'
            )
        return tuple(notes)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a picture (`.svg`), or a trace that Perfetto opens (`.json`)."""
        self.timeline.save(path)

    def __repr__(self) -> str:
        return "Profile(recording)" if self._is_open else "\n".join([str(self.timeline), *self.advice])

    def _repr_svg_(self) -> str:
        return self.timeline._repr_svg_()

    def _add(self, timings: Sequence[TurnTiming]) -> None:
        self._timings += timings

    def _add_upload(self, timing: TurnTiming) -> None:
        self._uploads.append(timing)

    def _advice_on_links(self) -> tuple[str, ...]:
        """A turn includes the wait for its weights, so turns do not show whether a device was busy."""
        if (share := max(self.timeline.busy[len(self._devices) :])) < _LINK_BOUND:
            return ()
        return (
            f"The link is the limit: it was uploading weights for {share:.0%} of the time. One upload serves "
            "all the tokens of a step, so use a larger batch, more accumulation steps, or quantised weights.",
        )

    def _close(self) -> None:
        self._is_open = False

    def _span(self, timing: TurnTiming) -> Span:
        seconds, start = timing.seconds(), timing.host_start
        if timing.start is not None:
            origin, moment = self._origins[self._devices[timing.worker]]
            start = moment + origin.elapsed_time(timing.start) / 1000
        return Span(timing.turn, timing.worker, start, start + seconds)
