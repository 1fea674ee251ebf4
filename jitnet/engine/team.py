"""Numba's threads: who may use them, and when that pays."""

import functools
import os
import threading
import time

import numba

# Multiply-adds that take about as long as opening a parallel region saves
_WORTH_A_REGION = {"workqueue": 16_000_000}
_WORTH_A_FAST_REGION = 600_000
_REPLAYS_BETWEEN_TRIALS = 8
_COST_OF_TRIALS = 0.005  # the share of the time that trials on one thread may lose
# Seconds that threads may lose: after a rest, and at most, which lets an idle machine's rare delays pass
_FIRST_CREDIT, _MOST_CREDIT = 0.001, 0.02
_REST_FOR_EACH_LOSS, _LONGEST_REST = 50, 1.0


class Team:
    """The right to open a parallel region. Whoever cannot have it does all the shards alone, with the same result.

    Two regions at once abort the process on `workqueue`, and so does any region in a forked child on GNU OpenMP.

    A region ends only when all its threads have been given a core, which on a busy machine takes milliseconds. So when
    regions have lately lost more time than they saved, the team rests for a while.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.has_run = False
        self.rests_until, self._credit = 0.0, _MOST_CREDIT
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def note_speed_up(self, speed_up: float, began: float) -> None:
        """Of a region that has just ended, over one thread doing all its shards."""
        now = time.perf_counter()
        self._credit = min(self._credit + (speed_up - 1) * (now - began), _MOST_CREDIT)
        if self._credit < 0:
            loss = max(-self._credit, (1 - speed_up) * (now - began))
            self.rests_until, self._credit = now + min(_REST_FOR_EACH_LOSS * loss, _LONGEST_REST), _FIRST_CREDIT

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
        together, alone = self.step_seconds[True], self.step_seconds[False]
        is_faster = together <= alone
        # One slow replay may have been chance, so threads get their next trial soon.
        wait = (alone / together - 1) / _COST_OF_TRIALS if is_faster and together else 0
        self._replays += 1
        if is_trial := self._replays >= max(wait, _REPLAYS_BETWEEN_TRIALS):
            self._replays = 0
        return is_faster != is_trial
