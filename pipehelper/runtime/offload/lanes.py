"""What one worker's device holds, as it goes from stage to stage."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple
from weakref import WeakSet

import torch
from torch import nn

from pipehelper.runtime.config import Layer
from pipehelper.runtime.executor.timer import TurnTiming, start_timing, stop_timing
from pipehelper.runtime.memory.links import Links
from pipehelper.runtime.memory.parameters import ParameterStore
from pipehelper.runtime.offload.gradients import Gradient
from pipehelper.runtime.offload.mirrors import Mirror
from pipehelper.runtime.offload.transfers import TransferQueue
from pipehelper.runtime.offload.twins import Twins
from pipehelper.schedules.schedule import Kind, Turn


class _Transfer(NamedTuple):
    """Holding the mirrors keeps their memory from being freed under the job's copies."""

    job: Future[torch.Event]
    mirrors: list[Mirror]
    gradients: Sequence[Gradient] = ()


class StreamedStage:
    """All that comes and goes together.

    Attributes:
        index: Its place in the plan.
        layers: Its layers.
        twins: Those of each layer, by its name, once the stage has been loaded.
        inputs: What its layers keep for their replays. Each goes when the backward pass has used it.
        users: The chunks that are at work in it. It is not evicted while there are any.
        will_go_back: Whether a backward pass is expected.
        uploads: Those that the device has not been told to wait for.
    """

    def __init__(self, index: int) -> None:
        self.index = index
        self.layers: list[tuple[nn.Module, Layer]] = []
        self.twins: dict[str, Twins] = {}
        self.inputs: WeakSet[Mirror] = WeakSet()
        self.users: set[object] = set()
        self.will_go_back = False
        self.uploads: list[_Transfer] = []

    @property
    def weights(self) -> list[Mirror]:
        return [mirror for twins in self.twins.values() for mirror in twins.mirrors]


class Lane:
    """One worker's stages, in order. `record` is given the timing of each upload, if anybody wants those."""

    def __init__(
        self,
        worker: int,
        device: torch.device,
        links: Links,
        parameters: ParameterStore,
        record: Callable[[TurnTiming], None] | None,
    ) -> None:
        self._worker, self._device, self._parameters, self._record = worker, device, parameters, record
        self._up, self._down = map(TransferQueue, links.host_streams(device))
        self.stages: list[StreamedStage] = []
        self._lock = threading.RLock()  # a chunk that leaves its path works outside its turns
        self._loaded: list[StreamedStage] = []
        self._downloads: list[_Transfer] = []
        self._at: tuple[StreamedStage, bool] | None = None
        self._laps = 0

    def enter(self, stage: StreamedStage, user: object, backward: bool) -> None:
        """Have the device wait for `stage`, and begin to upload the one that comes after it."""
        with self._lock:
            for other in self._loaded:
                other.users.discard(user)
            if self._at != (stage, backward):
                self._at, wanted = None, [stage, *self._following(stage, backward)]
                self._finish_downloads()
                for other in [each for each in self._loaded if not (each in wanted or each.users)]:
                    self._leave(other)
                for each in wanted:
                    self._load(each, backward)
                self._finish_uploads(stage)
                self._at = stage, backward
            stage.users.add(user)

    def finish(self) -> None:
        """Send the host all that it is owed."""
        with self._lock:
            self._at = None
            for stage in self.stages:
                self._leave(stage)
            self._finish_downloads()

    def close(self) -> None:
        """Stop the threads and free the memory, with or without `finish`. The lane can be used again."""
        with self._lock:
            self._at = None
            self._up.close()
            self._down.close()
            self._downloads, self._loaded = [], [stage for stage in self._loaded if stage.users]
            for stage in self.stages:
                stage.uploads = []
                for twins in stage.twins.values():
                    twins.remove()
                    twins.take_gradients()
                if not stage.users:  # else a thread is stuck in it
                    self._evict(stage)

    def _following(self, stage: StreamedStage, backward: bool) -> list[StreamedStage]:
        index, last = self.stages.index(stage), len(self.stages) - 1
        self._laps += index == 0 and not backward
        if backward or (index == last and stage.will_go_back):
            return self.stages[max(0, index - 1) : index]
        # A second lap is taken for decoding, which goes on to a third.
        return self.stages[:1] if index == last and self._laps > 1 else self.stages[index + 1 : index + 2]

    def _load(self, stage: StreamedStage, backward: bool) -> None:
        if stage not in self._loaded:
            self._loaded.append(stage)
        for module, layer in stage.layers:
            if layer.name not in stage.twins:
                stage.twins[layer.name] = Twins(layer.name, module, self._device)
        wanted = [*stage.weights, *(stage.inputs if backward else ())]
        if absent := [mirror for mirror in wanted if not mirror.is_resident]:
            for mirror in absent:
                mirror.allocate()
            job = self._up.submit(partial(self._upload, stage.index, absent))
            stage.uploads.append(_Transfer(job, absent))

    def _upload(self, stage: int, mirrors: list[Mirror]) -> None:
        timing = self._record and start_timing(Turn(stage, Kind.UPLOAD, 0), self._worker, self._device)
        for mirror in mirrors:
            mirror.upload()
        if self._record and timing:
            self._record(stop_timing(timing, self._device))

    def _leave(self, stage: StreamedStage) -> None:
        self._finish_uploads(stage)
        self._evict(stage)
        if stage in self._loaded:
            self._loaded.remove(stage)
        inputs = [mirror for mirror in stage.inputs if not mirror.is_saved]
        gradients = [gradient for twins in stage.twins.values() for gradient in twins.take_gradients()]
        if inputs or gradients:
            job = self._down.submit(partial(_download, inputs, gradients))
            self._downloads.append(_Transfer(job, inputs, gradients))

    def _evict(self, stage: StreamedStage) -> None:
        for mirror in (*stage.weights, *stage.inputs):
            mirror.evict()
        self._parameters.forget({twin for twins in stage.twins.values() for twin in twins.weights.values()})

    def _finish_uploads(self, stage: StreamedStage) -> None:
        for upload in stage.uploads:
            self._up.finish(upload.job)
        stage.uploads = []

    def _finish_downloads(self) -> None:
        while self._downloads:
            job, inputs, gradients = self._downloads.pop(0)
            self._down.finish(job)
            for mirror in inputs:
                mirror.evict()
            for gradient in gradients:
                gradient.accumulate()


def _download(inputs: Sequence[Mirror], gradients: Sequence[Gradient]) -> None:
    for mirror in inputs:
        mirror.download()
    for gradient in gradients:
        gradient.download()
