"""Arrays of more than 2³¹ elements. It needs 3 GB of disk, so it runs only when it is named:

pytest tests/faults/beyond_32_bits.py
"""

import numpy as np

import jitnet as jn
from tests.support import assert_same_state


def test_rows_beyond_the_reach_of_32_bits(tmp_path):
    rows, width, rng = 2**21 + 2**16, 1024, np.random.default_rng(0)
    x, y = np.memmap(tmp_path / "x", np.uint8, "w+", shape=(rows, width)), np.arange(rows) % 3
    x[-64:] = rng.integers(256, size=(64, width))
    assert (rows - 64) * width > 2**31

    def network():
        return jn.Sequential([jn.Rescale(1 / 255), jn.Dense(3)], width, seed=0)

    whole, end = network(), network()
    np.testing.assert_allclose(whole.predict(x)[-64:], end.predict(np.array(x[-64:])), rtol=1e-5, atol=1e-6)
    options = {"batch_size": 16, "shuffle": False, "progress": False}
    jn.Trainer(whole).fit(x, y, validation=np.arange(rows - 64), **options)
    jn.Trainer(end).fit(np.array(x[-64:]), y[-64:], **options)
    assert_same_state(whole.state_dict(), end.state_dict())


def test_a_batch_beyond_the_reach_of_32_bits():
    """One tensor inside the plan has 2³¹ values and more, so this one needs 9 GB of memory."""
    layers = [jn.Upsample(2**16), jn.BatchNorm(momentum=1), jn.GlobalAvgPool()]
    net, x = jn.Sequential(layers, (1, 16)), np.random.default_rng(0).normal(size=(2**11 + 8, 1, 16))
    trainer = jn.Trainer(net, "mse", jn.SGD(1e-9))
    trainer.fit(x, (x[:, 0] - x.mean(0)) / x.std(0), batch_size=len(x), progress=False)
    np.testing.assert_allclose(net.state_dict()["1.running_mean"], x.mean((0, 1)), atol=1e-5)
    assert trainer.history["loss"][0] < 1e-4
