import time

import numba

from jitnet.kernels.machine import ticks


def test_the_counter_of_time_rises():
    read = numba.njit(lambda: ticks())
    before = read()
    time.sleep(0.001)
    assert read() > before
