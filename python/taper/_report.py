"""What a workflow tells of itself: while it runs, and at its end."""

import html
import math
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from taper._errors import note

NOTE, INFO, WARNING, PROGRESS, STEP, EPOCH = range(6)  # as in taper.h
TALLEST_FRAME = 900  # pixels


@dataclass(frozen=True, kw_only=True, repr=False)
class Report:
    """What came of a workflow. `report["loss"]` is short for `report.json["loss"]`."""

    losses: list[float]
    """The mean loss of each step of training."""
    text: str = ""
    """What the command prints."""
    json: dict[str, Any] = field(default_factory=dict)
    """What the command prints with --json."""
    html: str = ""
    """A page that needs no other file, as a notebook shows it."""

    def __getitem__(self, key: str) -> Any:
        return self.json[key]

    def __contains__(self, key: str) -> bool:
        return key in self.json

    def __repr__(self) -> str:
        return self.text.rstrip()

    def _repr_html_(self) -> str:
        """A frame keeps the page's styles and the notebook's apart."""
        height = 220 + 22 * self.text.count("\n") + 340 * self.html.count("<svg")
        style = f"width:100%;height:{min(height, TALLEST_FRAME)}px;border:0"
        return f'<iframe sandbox style="{style}" srcdoc="{html.escape(self.html)}"></iframe>'


class Listener:
    """Turns the library's events into warnings, calls of `on_step` and a progress bar."""

    def __init__(
        self,
        progress: bool,
        on_step: Callable[[int, float], object] | None,
        warns: bool = True,
        folder: str = "",
    ) -> None:
        self.folder = folder
        self.progress, self.on_step, self.warns = progress, on_step, warns
        self.losses: list[float] = []
        self.bar: Any = None
        self.phase: str | None = None

    def __call__(
        self, kind: int, text: str, phase: str | None, done: int, total: int, loss: float
    ) -> None:
        if kind in (NOTE, WARNING) and self.warns:
            note(self.reworded(text))
        elif kind == STEP:
            self.losses.append(loss)
            if self.on_step:
                self.on_step(done, loss)
        elif self.progress and kind in (INFO, EPOCH, PROGRESS):
            from tqdm.auto import tqdm

            if kind != PROGRESS:
                tqdm.write(text, sys.stderr)
                return
            if phase != self.phase:
                self.close()
                self.phase = phase
                self.bar = tqdm(desc=phase, total=total or None, initial=done, leave=False)
            if not math.isnan(loss):
                self.bar.set_postfix(loss=loss, refresh=False)
            self.bar.total = total or None
            self.bar.update(done - self.bar.n)

    def reworded(self, text: str) -> str:
        """Without the temporary files in `folder`, which the user has never heard of."""
        if not self.folder:
            return text
        folder = re.escape(self.folder)
        text = re.sub(rf"{folder}/model\.pt2: |(?<=the loss) '{folder}/loss\.pt2'", "", text)
        return re.sub(rf"(?:the teacher )?('?){folder}/(\w+)\.pt2\1", r"the \2", text)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
