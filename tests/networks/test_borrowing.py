"""Prediction reads a large batch where it lies, so no kernel may write to it or stray beyond it."""

import ctypes
import mmap
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jitnet as jn
from jitnet.engine.operands import Buffer
from jitnet.networks import passes
from tests.layers.cases import cases, inputs_for
from tests.layers.test_registry import NAMES, build
from tests.support import random_values, randomize


def at_the_edge(x, is_last):
    """A copy that touches a page which cannot be read."""
    page = mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, (x.nbytes // page + 3) * page), np.uint8)
    for start in (0, len(memory) - page):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), ctypes.c_size_t(page), 0) == 0
    inside = memory[page:-page]
    copy = (inside[-x.nbytes :] if is_last else inside[: x.nbytes]).view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


def read_only(x):
    """Which is never borrowed."""
    return np.broadcast_to(x, x.shape)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("name", NAMES)
def test_every_layer_keeps_within_a_borrowed_batch(name, monkeypatch):
    monkeypatch.setattr(passes, "_LENT_BYTES", 0)

    @settings(max_examples=4)
    @given(cases(name), st.sampled_from([1, 3, 5, 37]), st.integers(1, 3))
    def check(case, batch, threads):
        jn.set_threads(threads)
        net, rng = build(name, case), np.random.default_rng(0)
        randomize(net, rng)
        x = inputs_for(net, batch, rng).astype(np.float32)
        borrowed = [at_the_edge(x, is_last) for is_last in (False, True)]
        for result in [net.predict(each) for each in borrowed]:
            np.testing.assert_array_equal(result, net.predict(read_only(x)))
        np.testing.assert_array_equal(borrowed, [x, x])

    check()


def test_only_a_batch_in_the_plans_own_layout_is_borrowed(monkeypatch):
    moves, move_to = [], Buffer.move_to
    monkeypatch.setattr(Buffer, "move_to", lambda buffer, array: (moves.append(array), move_to(buffer, array)))
    net = jn.Sequential([jn.Dense(3)], 300, seed=0)
    x = random_values(np.random.default_rng(0), (600, 300)).astype(np.float32)
    results = [net.predict(other) for other in (read_only(x), np.asfortranarray(x))]
    assert not moves
    np.testing.assert_array_equal(results, [net.predict(x)] * 2)
    assert sum(len(each) for each in moves if np.shares_memory(each, x)) == len(x)
    np.testing.assert_array_equal(net.predict(x[:256].astype(np.float64)), results[0][:256])  # the plan has let go


def test_an_input_that_python_reads_too_is_copied():
    x = random_values(np.random.default_rng(0), (64, 300)).astype(np.float32)
    given = jn.Input(300)
    same, _ = jn.Graph(given, [jn.Identity()(given), jn.Dense(3)(given)]).predict(x)
    np.testing.assert_array_equal(same, x)
