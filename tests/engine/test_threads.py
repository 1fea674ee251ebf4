from tests.support import run_python

TRAIN = """
import hashlib, os
from concurrent.futures import ThreadPoolExecutor
import numpy as np
import jitnet as jn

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
