"""Each engine lives in a process of its own, because their thread pools would spin against each other.

The parent calls methods of one object in the child; arguments and results travel as pickles over its pipes.
"""

import contextlib
import importlib
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from jitnet.benchmarks.harness.machine import resident_bytes

from jitnet.core.errors import StateError

SETTLING_SECONDS = 0.03  # for one engine's threads to fall asleep before the next starts


class Process:
    """A child that serves the functions of `jitnet.benchmarks.<module>`, on the same cores as all the others."""

    def __init__(
        self, module: str, threads: int, environment: Mapping[str, str] | None = None, device: str = "cpu"
    ) -> None:
        self.module, self.started = module, time.perf_counter()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (closed on exit)
        counts = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS"), str(threads))
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, module, str(threads), device],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            env={**os.environ, **counts, "JAX_PLATFORMS": "cpu", **(environment or {})},
        )

    def call(self, method: str, *arguments: Any) -> Any:
        assert self._child.stdin
        assert self._child.stdout
        try:
            pickle.dump((method, arguments), self._child.stdin)
            self._child.stdin.flush()
            return pickle.load(self._child.stdout)
        except (EOFError, BrokenPipeError):
            self._child.wait()
            self._errors.seek(0)
            last_words = self._errors.read().decode(errors="replace").strip().splitlines()[-3:]
            raise StateError(f"The benchmark's {self.module} process ended: {' '.join(last_words)}") from None

    def resident_bytes(self, field: str = "VmRSS") -> int:
        return resident_bytes(field, self._child.pid) or 0

    def restart_peak(self) -> int:
        """Forget the peak so far, and return the resident bytes."""
        Path(f"/proc/{self._child.pid}/clear_refs").write_text("5")
        return self.resident_bytes()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._child.kill()
        with contextlib.suppress(BrokenPipeError), self._errors:
            self._child.communicate()


def _serve(module: str, threads: int, device: str) -> None:
    if hasattr(os, "sched_setaffinity"):  # the only limit on its threads that JAX heeds
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must stay out of the replies
    engine = importlib.import_module(f"jitnet.benchmarks.{module}").Engine()
    engine.device = device
    with contextlib.suppress(EOFError):
        while True:
            method, arguments = pickle.load(sys.stdin.buffer)
            pickle.dump(getattr(engine, method)(*arguments), replies)
            replies.flush()


if __name__ == "__main__":
    _serve(sys.argv[1], int(sys.argv[2]), sys.argv[3])
