import itertools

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
    net._store.values[:] = 7
    for _, parameter in net._named_parameters():
        assert parameter.value.ctypes.data % 64 == parameter.gradient.ctypes.data % 64 == 0
        assert (parameter.value == 7).all()
