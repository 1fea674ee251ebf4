"""Running exported files in onnxruntime, at its default level of optimization."""

import numpy as np
import onnx
import onnxruntime

import jitnet as jn
from tests.support import assert_close


def session_for(path):
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


def export(net, folder):
    jn.export_onnx(net, folder / "net.onnx")
    return session_for(folder / "net.onnx")


def run(session, inputs, **lengths):
    """The outputs for a list with an array for each input."""
    required = [each for each in session.get_inputs() if each.name.startswith("input")]
    given = {
        each.name: np.asarray(x, np.int64 if "int" in each.type else np.float32)
        for each, x in zip(required, inputs, strict=True)
    }
    return session.run(None, given | {name: np.asarray(each, np.int64) for name, each in lengths.items()})


def predictions(net, inputs, lengths=None):
    """As `run` gives them."""
    outputs = net.predict(inputs if len(inputs) > 1 else inputs[0], lengths=lengths)
    return outputs if len(net._internals.links) > 1 else [outputs]


def assert_same_outputs(actual, expected):
    for found, wanted in zip(actual, expected, strict=True):
        assert_close(found, wanted, 1e-5, 1.0)


def assert_exports(net, folder, *batches):
    session = export(net, folder)
    for inputs in batches:
        assert_same_outputs(run(session, inputs), predictions(net, inputs))
