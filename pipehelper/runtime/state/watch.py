"""One step's watch over the attributes that calls are known to change."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from pipehelper.runtime.observations import Observations
from pipehelper.runtime.state import descriptors
from pipehelper.runtime.state.carried import has_rows_first
from pipehelper.runtime.state.views import History, Rule, View
from pipehelper.runtime.state.walk import Attribute


class Watch:
    """It gives each of `chunks`, which come in a loop's order and with their rows, its views."""

    def __init__(
        self, rules: Mapping[Attribute, Rule], chunks: Sequence[tuple[Observations, int]], runs_alone: bool
    ) -> None:
        self.histories = {
            attribute: History(attribute, rule, runs_alone)
            for attribute, rule in rules.items()
            if attribute.owner() is not None
        }
        self._is_installed = False
        for seen, rows in chunks:
            seen.attributes = {
                (id(history.owner), attribute.key): View(history, rows)
                for attribute, history in self.histories.items()
            }

    @contextmanager
    def installed(self) -> Iterator[None]:
        try:
            self._is_installed = True
            descriptors.install(self, {(type(h.owner), h.attribute.key) for h in self.histories.values()})
            yield
        finally:
            self._remove()

    def follow(self, rules: Mapping[Attribute, Rule]) -> None:
        """Go by what a study has found, for the rest of its step."""
        for attribute, history in self.histories.items():
            if attribute in rules:
                history.rule, history.runs_alone = rules[attribute], False

    def crosses_layers(self) -> bool:
        """Whether some value was used outside the layer that holds it, and so perhaps on another device."""
        views = (view for history in self.histories.values() for view in history.views)
        return any(view.read_elsewhere or view.wrote_elsewhere for view in views)

    def carrying(self) -> list[str]:
        """The names of the attributes in which a chunk found another's rows."""
        return [a.name for a, history in self.histories.items() if any(v.took_rows for v in history.views)]

    def disagreeing(self) -> list[str]:
        """The names of those that did not behave as in a loop over the chunks."""
        return [a.name for a, history in self.histories.items() if not history.agrees_with_a_loop()]

    def settle(self) -> list[str]:
        """Leave in each attribute what the whole batch would have. Returns those that hold only a part."""
        partial = []
        for attribute, history in self.histories.items():
            rule, last = history.rule, history.left_for(len(history.views))
            if history.runs_alone or not rule.is_private or last is history.start:
                continue
            joined = _joined(history.views) if rule.is_joined else None
            descriptors.store(history.owner, attribute.key, last.value if joined is None else joined)
            if rule.is_partial and joined is None:
                partial.append(attribute.name)
        return partial

    def close(self) -> None:
        self._remove()  # an interrupt may have struck in `installed`
        for history in self.histories.values():
            history.views.clear()  # they refer to each other, and hold activations
        self.histories = {}

    def _remove(self) -> None:
        if self._is_installed:
            descriptors.remove(self)
            self._is_installed = False


def _joined(views: Sequence[View]) -> torch.Tensor | None:
    parts: list[Any] = [view.own and view.own.value for view in views]
    if not all(has_rows_first(part, view.rows) for part, view in zip(parts, views, strict=True)):
        return None
    return torch.cat(parts) if len({(x.shape[1:], x.dtype, x.device) for x in parts}) == 1 else None
