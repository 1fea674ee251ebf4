import cProfile
import gc
import itertools
import pstats
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jitnet as jn
from jitnet.engine.memory import Lifetime, place


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 4), st.integers(1, 500)), max_size=20))
def test_buffers_that_are_alive_together_never_overlap(spans):
    lifetimes = {key: Lifetime(first, first + length, size) for key, (first, length, size) in enumerate(spans)}
    offsets, total = place(lifetimes)
    assert all(offsets[key] % 64 == 0 and offsets[key] + life.size <= total for key, life in lifetimes.items())
    for (a, one), (b, other) in itertools.combinations(lifetimes.items(), 2):
        if one.first <= other.last and other.first <= one.last:
            assert offsets[a] + one.size <= offsets[b] or offsets[b] + other.size <= offsets[a]


def test_memory_is_reused():
    assert place({step: Lifetime(step, step + 1, 64) for step in range(9)})[1] == 128


def test_parameters_lie_aligned_in_one_buffer():
    net = jn.Sequential([jn.Dense(3), jn.BatchNorm(), jn.Dense(7)], (5,))
    net._internals.flat.values[:] = 7
    for _, parameter in net._named_parameters():
        assert parameter.value.ctypes.data % 64 == parameter.gradient.ctypes.data % 64 == 0
        assert (parameter.value == 7).all()


@pytest.mark.parametrize("first", [{"type": "dense"}, {"type": "lstm", "return_sequences": True}])
def test_plans_that_are_kept_take_less_than_twice_the_largest(first):
    def allocated_after(sizes):
        net = jn.Sequential([first | {"units": 128}, jn.Dense(512)], (None, 1))
        net.predict(np.zeros((1, 1, 1)))
        gc.disable()  # so that a plan in a cycle of references would count
        tracemalloc.start()
        try:
            for batch, steps in sizes:
                net.predict(np.zeros((batch, steps, 1)))
            return tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
            gc.enable()

    sizes = [(batch, steps) for batch in (64, 32, 16) for steps in (96, 128, 112, 80, 64, 56)]
    assert allocated_after(sizes) < 2 * allocated_after([(64, 128)])


def test_the_work_of_setting_up_grows_with_the_layers_and_not_their_square():
    def calls_for(count):
        with cProfile.Profile() as profile:
            net = jn.Sequential([jn.Dense(1) for _ in range(count)], 1)
            jn.Trainer(net, "mse").step([[0]], [0])
        return pstats.Stats(profile).total_calls

    calls_for(2)
    assert calls_for(800) < 8.5 * calls_for(100)
