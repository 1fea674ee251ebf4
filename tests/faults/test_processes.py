"""Threads, forks, rivals in the same process, shared caches, kills and full disks."""

import os
import random
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import jitnet as jn
from jitnet.storage.archive import read_archive
from tests.support import needs_torch, run_python

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")

TRAINED = """
import hashlib
import numpy as np
import jitnet as jn

rng = np.random.default_rng(0)
x, y = rng.normal(size=(300, 16, 16, 3)).astype("f4"), rng.integers(4, size=300)

def trained():
    layers = [jn.Conv2D(32, 3), "batch_norm", "relu", jn.Conv2D(32, 3), jn.MaxPool2D(2), "flatten", jn.Dropout(0.1)]
    net = jn.Sequential([*layers, jn.Dense(4)], (16, 16, 3), seed=0)
    jn.Trainer(net).fit(x, y, progress=False)
    return net

def digest(net):
    return hashlib.sha256(net.predict(x).tobytes()).hexdigest()
"""

SHARED = """
import copy, multiprocessing, pickle
from concurrent.futures import ThreadPoolExecutor
import joblib

net, sizes = trained(), [1, 300, 7, 64, 2, 33, 150, 5] * 8
expected = {size: net.copy().predict(x[:size]) for size in set(sizes)}
for size, answer in zip(sizes, ThreadPoolExecutor(8).map(lambda size: net.predict(x[:size]), sizes)):
    np.testing.assert_array_equal(answer, expected[size])
twins = [pickle.loads(pickle.dumps(net)), copy.deepcopy(net)]
answers = [twin.predict(x) for twin in twins] + joblib.Parallel(2)([joblib.delayed(net.predict)(x)])
with multiprocessing.get_context("fork").Pool(1) as pool:
    answers.append(pool.apply(net.predict, [x]))
for answer in answers:
    np.testing.assert_allclose(answer, expected[300], rtol=1e-4, atol=1e-5)  # joblib's workers have fewer threads
print(digest(net))
"""


@posix_only
def test_one_network_in_threads_and_processes_on_each_threading_layer():
    libraries = Path(sys.prefix, "lib")  # where pip puts TBB
    layers = ["workqueue", *["omp"] * (sys.platform == "linux"), *["tbb"] * any(libraries.glob("libtbb.so*"))]
    environments = ({"NUMBA_THREADING_LAYER": layer, "LD_LIBRARY_PATH": str(libraries)} for layer in layers)
    assert len({run_python(TRAINED + SHARED, **environment) for environment in environments}) == 1


@needs_torch
def test_pytorch_before_or_after_changes_nothing():
    use_torch = "import torch; torch.set_num_threads(2); a = torch.ones(300, 300); assert (a @ a)[0, 0] == 300\n"
    show = "print(digest(trained()))\n"
    scripts = (TRAINED + show + use_torch + show + use_torch, use_torch + TRAINED + show)
    digests = [line for script in scripts for line in run_python(script).split()]
    assert digests == digests[:1] * 3


@posix_only
def test_a_fork_while_another_thread_predicts():
    code = """
import os, signal, threading
net = trained()
threading.Thread(target=lambda: [net.predict(x[:1]) for _ in iter(int, 1)], daemon=True).start()
expected = digest(net)
for _ in range(15):
    if os.fork() == 0:
        signal.alarm(60)
        os._exit(digest(net) != expected)
    assert os.wait()[1] == 0
print("done", flush=True)
os._exit(0)
"""
    assert run_python(TRAINED + code) == "done"


def test_eight_processes_on_an_empty_cache(tmp_path):
    code = """
import jitnet as jn
net = jn.Sequential([jn.Dense(1)], 1, seed=0)
print(jn.Trainer(net, "mse", jn.SGD(0.1)).fit([[1], [2]], [2, 4], epochs=9, progress=False)["loss"][-1])
"""
    with ThreadPoolExecutor(8) as pool:
        losses = list(pool.map(lambda _: run_python(code, NUMBA_CACHE_DIR=str(tmp_path)), range(8)))
    assert set(losses) == {run_python(code, NUMBA_CACHE_DIR=str(tmp_path))}


# Forks a run for each line that it reads, which spares fifty starts of Python. The runs do little but save.
RUNS = """
import os, sys
import numpy as np
import jitnet as jn
from jitnet.training import checkpoint
checkpoint._LEAST_SECONDS = checkpoint._SECONDS_FOR_EACH_SAVING = 0
jn.set_threads(1)

class Saves(jn.Callback):
    def on_step_end(self, run):
        run.net.save("model")

def fit(epochs):
    net = jn.Sequential([jn.Dense(300), jn.Dense(2)], 300, seed=0)
    options = {"callbacks": [Saves()], "checkpoint": "checkpoint", "resume": True, "progress": False}
    jn.Trainer(net, optimizer=jn.Adam(1e-5)).fit(np.eye(300), np.arange(300) % 2, epochs=epochs, **options)

fit(1)
"""
KILLED = """
for _ in sys.stdin:
    if os.fork() == 0:
        print(os.getpid(), flush=True)
        fit(10**6)
    print(os.wait()[1], flush=True)
"""


@posix_only
def test_fifty_kills(tmp_path):
    rng, steps, pipes = random.Random(0), [], dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", RUNS + KILLED], cwd=tmp_path, text=True, **pipes) as parent:
        for _ in range(50):
            print(file=parent.stdin, flush=True)
            child = int(parent.stdout.readline())
            time.sleep(rng.uniform(0, 0.25))
            os.kill(child, signal.SIGKILL)
            assert int(parent.stdout.readline()) == signal.SIGKILL
            for name in ("model", "checkpoint"):
                assert jn.load(tmp_path / name).output_shape == (2,)
            steps.append(read_archive(tmp_path / "checkpoint")[1]["progress"]["step"])
    assert steps == sorted(steps)
    assert steps[-1] > steps[0]


WRITES_IN_VAIN = """
before = {name: open(name, "rb").read() for name in os.listdir()}
for write in (lambda: fit(2), lambda: jn.load("checkpoint").save("model")):
    try:
        write()
    except jn.FileAccessError as error:
        print(error)
assert before == {name: open(name, "rb").read() for name in os.listdir()}
"""


@posix_only
def test_a_write_that_fails_in_the_middle_of_a_file(tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))"
    said = run_python(RUNS + limit + WRITES_IN_VAIN, cwd=tmp_path).splitlines()
    assert said == ["Cannot write checkpoint: File too large.", "Cannot write model: File too large."]


def run_on_own_mounts(mounts, code, cwd, **environment):
    """In a namespace, so that the mounts need no rights and end with the process."""
    in_namespace = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if not shutil.which("unshare") or subprocess.run([*in_namespace, mounts], cwd=cwd, capture_output=True).returncode:
        pytest.skip("this system allows no mount namespace")
    command = [*in_namespace, f'{mounts} && exec "$0" -c "$1"', sys.executable, code]
    done = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_a_disk_that_is_full(tmp_path):
    code = (
        "open('../filler', 'wb', buffering=0).write(bytes(8 << 20))" + WRITES_IN_VAIN + "os.remove('../filler'); fit(2)"
    )
    mounts = 'mount -t tmpfs -o size=8m none "$PWD" && cd "$PWD" && mkdir run && cd run'
    said = run_on_own_mounts(mounts, RUNS + code, tmp_path)
    assert said == [f"Cannot write {name}: No space left on device." for name in ("checkpoint", "model")]


def test_a_read_only_install_and_home(tmp_path):
    shutil.copytree(Path(jn.__file__).parent, tmp_path / "jitnet", ignore=shutil.ignore_patterns("__pycache__"))
    code = """
import os
import jitnet as jn
net = jn.Sequential([jn.Dense(1)], 1, seed=0)
history = jn.Trainer(net, "mse", jn.SGD(0.1)).fit([[1], [2]], [2, 4], epochs=50, progress=False)
print(os.path.relpath(jn.__file__), os.access(".", os.W_OK), history["loss"][-1] < 0.1)
"""
    mounts = 'mount --bind "$PWD" "$PWD" && mount -o remount,bind,ro "$PWD" && cd "$PWD"'
    places = dict.fromkeys(("HOME", "XDG_CACHE_HOME"), str(tmp_path)) | {"NUMBA_CACHE_DIR": ""}
    assert run_on_own_mounts(mounts, code, tmp_path, **places) == ["jitnet/__init__.py False True"]
