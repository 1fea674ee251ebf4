"""The record of what ran where, and the table that `jn.explain` makes of it."""

import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

JITNET, PYTORCH = "jitnet", "PyTorch"
TOO_SMALL = "too small to gain from jitnet"
SECOND_DERIVATIVES = "its gradient is differentiated again"
SAVED_TENSOR_HOOKS = "a checkpoint around the call, or another hook, takes the tensors that it saves"


class ReportRow(NamedTuple):
    """Some operations of a model, and where they ran."""

    engine: str
    what: str
    reason: str = ""


Run = tuple[ReportRow, int]  # one run of a part, with the multiply-adds of its forward pass


class Usage(dict[ReportRow, tuple[int, int]]):
    """The number of runs of each part, and their multiply-adds."""

    def add(self, runs: Iterable[Run], times: int = 1) -> None:
        for part, multiply_adds in runs:
            count, total = self.get(part, (0, 0))
            self[part] = count + times, total + times * multiply_adds

    def merge(self, other: "Usage") -> None:
        for part, (more_runs, more_multiply_adds) in other.items():
            count, total = self.get(part, (0, 0))
            self[part] = count + more_runs, total + more_multiply_adds


class _CurrentCall(threading.local):
    """What this thread's innermost accelerated call gathers, and what it tells the modules that it calls."""

    runs: list[Run] | None = None
    gaining: set[Any] | None = None  # the entries within it that have run something in jitnet
    allowed: set[Any] | None = None  # in a call that is not traced, the only entries that need to try


CURRENT = _CurrentCall()


def note(part: ReportRow, multiply_adds: int = 0) -> None:
    if CURRENT.runs is not None:
        CURRENT.runs.append((part, multiply_adds))


class Explanation:
    """`share` is the part of the forward passes' multiply-adds so far that ran in jitnet, from 0 to 1."""

    def __init__(self, usage: Usage) -> None:
        self._usage = usage
        self._total = sum(multiply_adds for _, multiply_adds in usage.values())
        in_jitnet = sum(multiply_adds for part, (_, multiply_adds) in usage.items() if part.engine == JITNET)
        self.share: float = in_jitnet / self._total if self._total else 0.0

    def __repr__(self) -> str:
        if not self._usage:
            return "Nothing has run yet."
        rows = [("Ran in", "Share", "Runs", "What", "Why")]
        for part, (runs, multiply_adds) in sorted(self._usage.items(), key=lambda item: -item[1][1]):
            share = f"{multiply_adds / self._total:.1%}" if multiply_adds else ""
            rows.append((part.engine, share, f"{runs:,}", part.what, part.reason))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, f"{self.share:.1%} of the multiply-adds ran in jitnet."])
