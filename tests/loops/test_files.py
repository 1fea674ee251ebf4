import copy
import pickle

import numpy as np
import onnxruntime
import pytest

import jitnet as jn
from jitnet.compiler import recomputing
from jitnet.primitives.loops.loop import Loop
from tests.loops.bodies import network_of, random_inputs, random_model, random_weights
from tests.loops.test_random_bodies import LENGTHS, with_second_derivatives
from tests.support import assert_close, assert_same_state


def network(seed, **options):
    model = random_model(seed, reverse=seed % 2 == 1, nested=seed % 3 != 0)
    return network_of(with_second_derivatives(model) if seed % 4 == 2 else model, random_weights(seed), **options)


def padded(sequences):
    return np.array([np.pad(x, ((0, max(LENGTHS) - len(x)), (0, 0)), constant_values=0) for x in sequences], np.float32)


@pytest.mark.parametrize("seed", range(3))
def test_saved_pickled_and_copied(seed, tmp_path):
    net, inputs = network(seed), random_inputs(seed, [4] * 3)
    net.save(tmp_path / "net.safetensors")
    for twin in (jn.load(tmp_path / "net.safetensors"), pickle.loads(pickle.dumps(net)), copy.deepcopy(net)):
        assert twin.summary() == net.summary()
        for actual, expected in zip(twin.predict(inputs), net.predict(inputs), strict=True):
            np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("seed", range(10))
def test_onnx(seed, tmp_path):
    net, (sequences, given) = network(seed, dtype="float32"), random_inputs(seed, LENGTHS)
    jn.export_onnx(net, tmp_path / "net.onnx")
    session, x = onnxruntime.InferenceSession(tmp_path / "net.onnx"), padded(sequences)
    for lengths in (None, np.array(LENGTHS)):
        feed = {"input0": x, "input1": given.astype(np.float32)} | ({} if lengths is None else {"lengths0": lengths})
        for actual, expected in zip(session.run(None, feed), net.predict([x, given], lengths=lengths), strict=True):
            assert_close(actual, expected, 2e-5, 1)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("lengths", [[10] * 3, [11, 2, 6]])
def test_recomputing_in_pieces_gives_the_same_gradients(seed, lengths, monkeypatch):
    inputs, found, loops = random_inputs(seed, lengths), [], []
    make = Loop.__init__
    monkeypatch.setattr(Loop, "__init__", lambda *given, **named: loops.append(make(*given, **named)))
    for most in (recomputing._MOST_STORED_VALUES, 0):
        monkeypatch.setattr(recomputing, "_MOST_STORED_VALUES", most)
        net, before = network(seed, steps=None if len(set(lengths)) > 1 else 10), len(loops)
        net.backward(net.forward(inputs, training=True))
        found.append((net.gradients(), len(loops) - before))
    assert_same_state(found[1][0], found[0][0], 1e-11)
    assert found[1][1] > found[0][1]
