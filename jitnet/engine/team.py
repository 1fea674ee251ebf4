"""Numba's threads: who may use them, and when that pays."""

import functools
import os
import threading

import numba

# Multiply-adds that take about as long as opening a parallel region saves
_WORTH_A_REGION = {"workqueue": 16_000_000}
_WORTH_A_FAST_REGION = 600_000
_REPLAYS_BETWEEN_TRIALS = 32


class Team:
    """The right to open a parallel region. Whoever cannot have it does all the lanes alone, with the same result.

    Two regions at once abort the process on `workqueue`, and so does any region in a forked child on GNU OpenMP.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.has_run = False
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        if self.has_run:
            self.lock.acquire(blocking=False)  # and never released

    @functools.cached_property
    def worthwhile_work(self) -> int:
        return _WORTH_A_REGION.get(threading_layer(), _WORTH_A_FAST_REGION)


TEAM = Team()


def threading_layer() -> str:
    """Start Numba's threads and return the name of the library behind them."""
    TEAM.has_run = True
    numba.get_num_threads()
    return numba.threading_layer()


class Trials:
    """Whether all threads or one have lately been faster. The bits are the same either way."""

    def __init__(self) -> None:
        self._replays, self.step_seconds = 0, {True: 0.0, False: 0.0}

    def favour_threads(self) -> bool:
        self._replays += 1
        is_faster = self.step_seconds[True] <= self.step_seconds[False]
        # One slow replay may have been chance, so threads get their next trial sooner.
        period = _REPLAYS_BETWEEN_TRIALS if is_faster else _REPLAYS_BETWEEN_TRIALS // 4
        is_trial = self._replays % period == 0
        return is_faster != is_trial
