import numpy as np
import pytest

import jitnet as jn
from jitnet.core.compile import kernel
from jitnet.engine import device
from jitnet.kernels.machine import FLUSH_DENORMALS, float_mode, set_float_mode
from jitnet.kernels.tiles.float import FloatTile
from tests.products.matmul_layer import SHAPES, compare_with_numpy


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("kinds", ["tensor tensor", "tensor parameter", "parameter tensor"])
@pytest.mark.parametrize("transposed", [(False, False), (False, True), (True, False), (True, True)])
def test_the_product_and_its_gradients_match_numpy(kinds, transposed, dtype, watched):
    for shapes in SHAPES:
        with watched():
            compare_with_numpy(kinds, shapes, transposed, dtype=dtype)


def test_sizes_that_do_not_fit():
    with pytest.raises(jn.ShapeError, match="3 columns cannot multiply one with 4 rows"):
        compare_with_numpy("tensor tensor", ((2, 3), (4, 2)), (False, False))


def test_each_thread_runs_the_set_up_of_a_tile(monkeypatch):
    class KeepsDenormals(FloatTile):
        @kernel
        def thread_set_up(here):
            set_float_mode(float_mode() & ~FLUSH_DENORMALS)

    def tiny_outputs():
        net = jn.Sequential([jn.Dense(1, bias=False)], 1)
        net.load_state_dict({"0.weight": [[1e-20]]})
        return net.predict(np.full((200, 1), 1e-20))

    assert not tiny_outputs().any()
    monkeypatch.setattr(device, "FloatTile", KeepsDenormals)
    assert tiny_outputs().all()
