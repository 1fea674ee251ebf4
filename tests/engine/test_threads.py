import math

import numba
import numpy as np
import pytest

from jitnet.engine import team
from jitnet.engine.team import Trials
from tests.support import blobs, run_python, small_classifier

TRAIN = """
import hashlib, os
from concurrent.futures import ThreadPoolExecutor
import numpy as np
import jitnet as jn
from jitnet.engine.team import Trials

def train(_=None):
    jn.set_threads(3)
    rng = np.random.default_rng(0)
    net = jn.Sequential([jn.Dense(512), "relu", jn.Dense(4)], (512,), seed=0)
    jn.Trainer(net).fit(rng.normal(size=(900, 512)), rng.integers(4, size=900), batch_size=128, progress=False)
    return hashlib.sha256(b"".join(map(bytes, net.state_dict().values()))).hexdigest()

results = [train(), *ThreadPoolExecutor(4).map(train, range(4))]
if hasattr(os, "fork"):
    if os.fork() == 0:
        os._exit(train() != results[0])
    assert os.wait()[1] == 0
assert np.float32(1e-37) / np.float32(100) > 0, "denormals are still flushed"
print(*set(results))
"""


def test_the_bits_do_not_depend_on_who_does_the_work():
    """On the default threading layer, on `workqueue` and on one thread; from several threads, and after a fork."""
    settings = [{}, {"NUMBA_THREADING_LAYER": "workqueue"}, {"NUMBA_NUM_THREADS": "1"}]
    assert len({digest for each in settings for digest in run_python(TRAIN, **each).split()}) == 1


def test_the_team_rests_while_regions_lose_time_and_not_for_a_rare_delay(monkeypatch):
    monkeypatch.undo()
    now, own = 100.0, team.Team()
    monkeypatch.setattr(team.time, "perf_counter", lambda: now)

    def region(alone, taken):
        own.note_speed_up(alone / taken, now - taken)
        return own.rests_until > now

    assert not any(region(4e-4, 6e-3 if index % 100 == 0 else 2e-4) for index in range(1000))
    assert any(region(4e-4, 6e-3) for _ in range(5))
    now = own.rests_until
    assert not region(4e-4, 6e-4)  # whose threads had gone to sleep
    assert region(4e-4, 6e-3)


@pytest.mark.skipif(numba.config.NUMBA_NUM_THREADS < 2, reason="needs two threads")
def test_a_resting_team_opens_no_region_and_gives_the_same_bits(monkeypatch):
    net, x, speed_ups = small_classifier(), blobs()[0], []
    monkeypatch.setattr(team.TEAM, "note_speed_up", lambda speed_up, _: speed_ups.append(speed_up))
    monkeypatch.setattr(team.TEAM, "rests_until", 0)
    expected = net.predict(x)
    assert 0 < min(speed_ups) <= max(speed_ups) <= 2.1
    speed_ups.clear()
    team.TEAM.rests_until = math.inf
    np.testing.assert_array_equal(net.predict(x), expected)
    assert not speed_ups


@pytest.mark.parametrize(("together", "alone", "most_lost"), [(1.0, 1.9, 0.006), (1.0, 1.01, 0.006), (1.3, 1.0, 0.04)])
def test_trials_find_the_faster_way_and_cost_little(together, alone, most_lost):
    trials, seconds, total = Trials(), {True: together, False: alone}, 0
    for _ in range(2000):
        way = trials.favour_threads()
        trials.step_seconds[way] = seconds[way]
        total += seconds[way]
    assert 0 < total / 2000 / min(together, alone) - 1 < most_lost
