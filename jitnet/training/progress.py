"""What `fit` shows on standard error: a bar on a terminal, and plain lines elsewhere."""

import contextlib
import sys
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from jitnet.core import messages, native

_PLAIN_LINE_SECONDS = 30


def format_metrics(metrics: Mapping[str, Any]) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in metrics.items() if np.ndim(value) == 0)


def _now() -> float:
    """On a clock that stands still while kernels compile, which would spoil the speed and the time left."""
    return time.monotonic() - native.seconds_compiling()


def _clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"


class Progress:
    """`samples` is the number in one epoch, or None if that is not known."""

    def __init__(self, enabled: bool, epochs: int, samples: int | None) -> None:
        self.enabled, self._epochs, self._samples = enabled, epochs, samples
        self._has_said_compiling = False
        self._live: Any = None
        self._first_epoch: int | None = None
        self._began = self._epoch_began = self._last_line = _now()
        self._speed = 0.0

    def say(self, line: str) -> None:
        if self._live:
            with contextlib.suppress(OSError):  # as when the terminal has been closed
                self._live.console.print(line, markup=False, highlight=False, soft_wrap=True)
        elif self.enabled:
            messages.say(line)
        self._last_line = _now()

    def compiling(self) -> None:
        if not self._has_said_compiling:
            self._has_said_compiling = True
            self.say("Compiling kernels for this processor. Built-in ones are kept, so later runs start at once.")

    def begin_epoch(self, epoch: int) -> None:
        self._epoch_began = _now()
        if self._first_epoch is None:
            self._first_epoch, self._began = epoch, self._epoch_began
            if self.enabled and sys.stderr.isatty():
                from rich.console import Console
                from rich.live import Live

                self._live = Live(console=Console(stderr=True), transient=True, refresh_per_second=5)
                self._live.start()

    def update(self, epoch: int, done: int, loss: float) -> None:
        now = _now()
        self._speed = done / max(now - self._epoch_began, 1e-9)
        if self._live or now - self._last_line > _PLAIN_LINE_SECONDS:
            share = done / self._samples if self._samples else None
            text = f"loss {loss:.4g}  {self._speed:,.0f} samples/s{self._time_left(epoch, share)}"
            if self._live:
                self._live.update(self._bar(self._title(epoch), share, text))
            else:
                self.say(f"{self._title(epoch)}  {'' if share is None else f'{share:.0%}  '}{text}")

    def end_epoch(self, epoch: int, metrics: Mapping[str, Any]) -> None:
        if not self.enabled:
            return
        left = self._time_left(epoch, 1.0) if epoch < self._epochs else ""
        self.say(f"{self._title(epoch)}  {format_metrics(metrics)}  {self._speed:,.0f} samples/s{left}")

    def close(self) -> None:
        if self._live:
            with contextlib.suppress(OSError):
                self._live.stop()
            self._live = None

    def _title(self, epoch: int) -> str:
        return f"Epoch {epoch:{len(str(self._epochs))}}/{self._epochs}"

    def _time_left(self, epoch: int, share: float | None) -> str:
        if not share:
            return ""
        epochs_done = epoch - (self._first_epoch or 1) + share
        return f"  {_clock((_now() - self._began) / epochs_done * (self._epochs - epoch + 1 - share))} left"

    @staticmethod
    def _bar(title: str, share: float | None, text: str) -> Any:
        from rich.progress_bar import ProgressBar
        from rich.table import Table

        row = Table.grid(padding=(0, 2))
        row.add_row(title, ProgressBar(None if share is None else 1.0, share or 0, width=20), text)
        return row
