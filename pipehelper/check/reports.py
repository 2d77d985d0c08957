"""What the check tells the user."""

from __future__ import annotations

from pipehelper import _torch
from pipehelper.check.verdicts import Verdict, Way
from pipehelper.runtime.engine import Engine
from pipehelper.runtime.layers.batch_norm import mixes_rows


class Reports:
    def __init__(self, engine: Engine) -> None:
        self._model, self._warnings = engine.model, engine.warnings
        self._covered: set[tuple[str, Way]] = set()

    def fallback(self, title: str, verdict: Verdict, quietly: bool) -> None:
        """`quietly` is for a call inside one that is being checked, whose own report will cover it."""
        if verdict.way is Way.CUT or verdict.calls > 1 or (title, verdict.way) in self._covered:
            return
        if quietly:
            self._covered.add((title, verdict.way))
        elif verdict.way is Way.UNCHECKED or not verdict.is_undecided or verdict.checks:  # once may be chance
            message = f"{title} {_consequence(verdict)} {verdict.cause}{self._hint(verdict)}"
            self._warnings.fallback((title, verdict.way, verdict.cause.partition(":")[0]), message)

    def checks_every_call(self) -> None:
        self._warnings.once(
            "checks",
            "Every call is checked anew, whole against in chunks, which costs several passes, because no two "
            "look alike. Keep the strings and flags of the model, the loss and the batch the same.",
        )

    def wrong_weight(self) -> None:
        self._warnings.once(
            "given weight",
            "The loss is not a mean over what weight= counts. The check has found the chunks' right shares, "
            "and uses those. Leave weight= out.",
        )

    def unit_of_replicas(self) -> None:
        self._warnings.once(
            "unit of replicas",
            "The loss is not a mean over the scored labels or the rows that replicas count by default. Its "
            "chunks are weighted rightly, but the replicas are not. Pass weight= to say what counts.",
        )

    def unit_of_normalizer(self, normalizer: float, rows: float) -> None:
        self._warnings.once(
            "normalizer",
            f"normalizer is {normalizer:g}, which may count targets. But all the rows of this batch have as "
            f"many, so the call weighs its {rows:g} rows. If normalizer does count targets, pass "
            "weight=lambda chunk: <its number of targets>.",
        )

    def _hint(self, verdict: Verdict) -> str:
        norms = (item for item in self._model.named_modules() if isinstance(item[1], _torch.BatchNorm))
        name = next((name for name, norm in norms if mixes_rows(norm)), None)
        if name is None or verdict.way is not Way.WHOLE or verdict.is_undecided:
            return ""
        return f" BatchNorm ({name}) mixes the rows; in eval mode it would not."


def _consequence(verdict: Verdict) -> str:
    if verdict.way is Way.UNCHECKED:
        return "is cut into chunks unchecked, so its result may differ from the whole batch's."
    if verdict.way is Way.WHOLE:
        return "runs uncut, in one chunk, so the devices take turns."
    names = " and ".join(name or "the model" for name in verdict.inner)
    return (
        f"runs on the whole batch, and only the calls of {names} inside it are cut into overlapping chunks."
    )
