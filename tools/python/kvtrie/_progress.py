"""Shows how far a long call has come."""

import sys
import time

_REDRAW_SECONDS = 0.25
_ERASE_LINE = "\r\x1b[K"


class Progress:
    """One line on standard error, with the stage, its share that is done, and the time left."""

    def __init__(self, visible: bool | None) -> None:
        """If `visible` is None, the line is shown only on a terminal."""
        self.visible = bool(sys.stderr and sys.stderr.isatty()) if visible is None else visible
        self.stage = ""
        self.total = self.done = 0
        self.started = self.drawn = 0.0

    def begin(self, stage: str, total: int) -> None:
        """Begins a stage of `total` units, or of an unknown number if that is 0."""
        self.stage, self.total, self.done = stage, total, 0
        self.started = time.monotonic()
        self.draw(stage)

    def advance(self, amount: int) -> None:
        self.done = min(self.done + amount, self.total)
        now = time.monotonic()
        if self.done != 0 and now >= self.drawn + _REDRAW_SECONDS:
            left = round((now - self.started) * (self.total - self.done) / self.done)
            share = 100 * self.done // self.total
            self.draw(f"{self.stage} {share}%, {left // 60}:{left % 60:02} left")

    def end(self) -> None:
        if self.stage:
            self.begin("", 0)

    def draw(self, line: str) -> None:
        self.drawn = time.monotonic()
        if self.visible:
            print(_ERASE_LINE + line, end="", file=sys.stderr, flush=True)
