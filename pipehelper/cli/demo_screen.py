"""How the demo looks: in colour and live on a terminal, as plain lines in a log."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

from pipehelper import Plan, Profile
from pipehelper.cli.drawing import draw

_WIDEST, _INDENT = 100, 2
_CURVE = 20  # columns


class Screen:
    """Nothing that it is given is read as markup."""

    def __init__(self) -> None:
        self._console = Console(markup=False, highlight=False, emoji=False)
        self._console.width = min(self._console.width, _WIDEST)
        self._room = max(1, self._console.width - _INDENT)
        self._ascii = self._console.options.ascii_only

    def section(self, title: str) -> None:
        self._console.print()
        self._console.rule(Text(title, "bold cyan"), align="left", style="dim")

    def say(self, text: str) -> None:
        self._show(self._text(text))

    def note(self, text: str) -> None:
        self._show(self._text(text, "dim"))

    def code(self, line: str) -> None:
        self._show(Text(f"\n  {line}", "bold"))

    def verdict(self, headline: str, detail: str, *, good: bool) -> None:
        self._show(Text.assemble((headline, "bold green" if good else "bold red"), " ", detail))

    def placement(self, plan: Plan) -> None:
        headline, stages, *_ = str(plan).split("\n\n")
        self.say(f"{headline}\n\n{stages}")

    def training(self, losses: Iterable[float], steps: int) -> None:
        """Follow the losses as they come."""
        seen: list[float] = []
        live = self._console.is_interactive
        columns = (
            TextColumn(f"{'':{_INDENT}}step"),
            MofNCompleteColumn(),
            BarColumn(24, complete_style="cyan", finished_style="green"),
            TextColumn("loss {task.description}", markup=False),
            TimeRemainingColumn(compact=True, elapsed_when_finished=True),
        )
        # No thread of its own for redrawing: it would take the interpreter from the workers.
        progress = Progress(*columns, console=self._console, auto_refresh=False)
        task = progress.add_task("", total=steps)
        try:
            if live:
                progress.start()
            for step, loss in enumerate(losses, 1):
                seen.append(loss)
                if live:
                    figures = f"{loss:.2f} {self._curve(seen, steps)}"
                    progress.update(task, advance=1, description=figures, refresh=True)
                elif step in (1, steps) or step % math.ceil(steps / 7) == 0:
                    bar = "#" * (24 * step // steps)
                    self.say(f"step {step:{len(str(steps))}}/{steps} [{bar:24}] loss {loss:.2f}")
        finally:
            if live:
                progress.stop()
        if steps > 1:
            fell = seen[-1] < seen[0]
            headline = f"The loss {'fell' if fell else 'went'} from {seen[0]:.2f} to {seen[-1]:.2f}"
            self.verdict(headline, "on the training text.", good=fell)

    def bars(self, seconds: Mapping[str, float]) -> None:
        margin, longest = max(map(len, seconds)), max(seconds.values())
        room = max(1, min(40, self._room - margin - 20))
        for (label, time), colour in zip(seconds.items(), ("bright_black", "green"), strict=True):
            bar = ("#" if self._ascii else "█") * round(room * time / longest)
            self._show(Text.assemble(f"{label:{margin}}  ", (bar, colour), f"  {1000 * time:.0f} ms a step"))

    def timeline(self, profile: Profile) -> None:
        self._show(draw(profile.timeline, self._console, self._room))
        for advice in profile.advice:
            self.note(advice)

    def sample(self, prompt: str, written: str) -> None:
        self._show(self._text(prompt, "dim") + self._text(written, "italic"))
        self._console.print()

    def _curve(self, losses: Sequence[float], steps: int) -> str:
        if self._ascii or not all(map(math.isfinite, losses)):
            return ""
        stride = math.ceil(steps / _CURVE)
        means = [statistics.fmean(losses[start : start + stride]) for start in range(0, len(losses), stride)]
        low, spread = min(means), max(means) - min(means)
        curve = "".join("▁▂▃▄▅▆▇█"[round(7 * (mean - low) / spread) if spread else -1] for mean in means)
        return curve.ljust(math.ceil(steps / stride))

    def _text(self, text: str, style: str = "") -> Text:
        encoding = self._console.encoding
        return Text(text.encode(encoding, "replace").decode(encoding), style)

    def _show(self, text: Text) -> None:
        for line in text.wrap(self._console, self._room):
            line.pad_left(_INDENT)
            line.rstrip()
            self._console.print(line)
