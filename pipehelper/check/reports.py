"""What the check tells the user."""

from __future__ import annotations

from pipehelper import _torch
from pipehelper.check.subjects import Subject
from pipehelper.check.verdicts import Verdict, Way
from pipehelper.runtime.engine import Engine
from pipehelper.runtime.layers.batch_norm import mixes_rows


class Reports:
    def __init__(self, engine: Engine) -> None:
        self._model, self._warnings = engine.model, engine.warnings
        self._covered: set[tuple[str, Way]] = set()

    def fallback(self, subject: Subject, verdict: Verdict, is_checking: bool) -> None:
        if verdict.way is Way.CUT or verdict.is_reported or not verdict.cause:
            return
        verdict.is_reported, topic = True, (subject.title, verdict.way)
        is_chance = verdict.way is Way.WHOLE and verdict.is_undecided and not verdict.checks
        if is_checking:  # the report on the call around this one will cover it
            self._covered.add(topic)
        elif not is_chance and not (subject.is_inner and topic in self._covered):
            message = f"{subject.title} {_consequence(verdict)} {verdict.cause}{self._hint(verdict)}"
            self._warnings.fallback((topic, verdict.cause.partition(":")[0]), message)

    def unweighted_chunks(self, verdict: Verdict) -> None:
        if verdict.cause and not verdict.is_undecided:
            self._warnings.fallback(
                "Chunks",
                "The Chunks are weighted by their scored labels or their rows, and the result is that of a "
                f"loop over them. {verdict.cause} Pass weight= to say what each chunk should count.",
            )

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
            f"normalizer is {normalizer:g}, which may count targets. But this call does not show what its "
            f"loss is a mean over, so it weighs its {rows:g} rows. If normalizer does count targets, pass "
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
