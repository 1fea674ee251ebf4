"""Runs under mpiexec. Each rank also trains by itself, and must get the same weights as all do together."""

import os
import sys
from unittest import mock

import numpy as np
import pytest
from mpi4py import MPI

import jitnet as jn
from jitnet import ops
from jitnet.core import threads
from jitnet.data import arrays
from jitnet.engine import plan
from tests.networks.test_own_formulas import SquaredGain
from tests.support import assert_close, assert_same_state, blobs, small_classifier
from tests.training.test_divergence import Counting, root_of_error

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.Get_rank(), WORLD.Get_size()


def compare(layers, shape, x, y, trainer=None, **fit):
    results = []
    for comm in (None, WORLD):
        # Ranks that start from other weights get the first's.
        net = jn.Sequential(layers(), shape, seed=RANK if comm else 0, dtype="float64")
        options = {"optimizer": {"type": "sgd", "lr": 0.05, "momentum": 0.5}} | (trainer or {})
        learner = jn.Trainer(net, comm=comm, **options)
        figures = learner.fit(x, y, epochs=2, progress=False, **fit) | learner.evaluate(
            x, y, lengths=fit.get("lengths")
        )
        if comm:
            assert len(set(WORLD.allgather(net._internals.random_state))) == 1
            assert_same_state(net.state_dict(), WORLD.bcast(net.state_dict()))
        figures["step"] = learner.step(x[:1], y[:1])
        results.append((net.state_dict(), figures))
    (alone, expected), (together, figures) = results
    for key in alone:
        assert_close(together[key], alone[key], 1e-10, 1.0, key)
    assert_same_state(figures, expected, 1e-10)


def same_weights():
    rng, (x, y) = np.random.default_rng(0), blobs(23)
    metrics = {"metrics": ["accuracy", "confusion_matrix", "roc_auc"]}
    for batch in (7, 2):  # the last batches have two rows and one
        compare(lambda: [jn.Dense(9), "batch_norm", "relu", jn.Dense(3)], 5, x, y, metrics, batch_size=batch)
    weights, adam = rng.integers(3, size=23), {"type": "adam", "clip_norm": 0.5, "accumulate": 2}
    options = {"batch_size": 4, "sample_weight": weights, "validation": 0.3}
    compare(lambda: [jn.Dense(200), SquaredGain(), jn.Dense(3)], 5, x, y, {"optimizer": adam}, **options)
    images = rng.normal(size=(23, 8, 8, 2))
    compare(
        lambda: [jn.Conv2D(32, 3), "batch_norm", jn.Conv2D(32, 3), "relu", jn.MaxPool2D(2), "flatten", jn.Dense(3)],
        (8, 8, 2), images, y, batch_size=11, validation=(images[:5], y[:5]),
    )  # fmt: skip
    own = {"loss": lambda y, t: ops.mean(ops.abs(y - t[:, None])) + ops.mean(y**2) / 9}
    own["optimizer"] = {"type": "adam", "ema": 0.5}
    sparse = rng.integers(40, size=(23, 2))
    compare(
        lambda: [jn.Embedding(40, 4, sparse=True), jn.GroupNorm(2), jn.PReLU(), "flatten"],
        2,
        sparse,
        y,
        own,
        batch_size=7,
    )
    tokens, lengths = rng.integers(9, size=(23, 11)), rng.integers(1, 12, 23)
    for algorithm in ({}, {"truncate": 4}, {"algorithm": "rtrl"}):
        compare(
            lambda: [jn.Embedding(9, 3), jn.GRU(4), jn.Dense(3)],
            (None,),
            tokens,
            y,
            algorithm,
            batch_size=11,
            lengths=lengths,
        )


def shared_decisions():
    class StopsOnOneRank(jn.Callback):
        def on_step_end(self, run):
            if run.step == 2 and RANK == 1:
                run.stop()

    class StopsAtOnce(jn.Callback):
        def on_fit_begin(self, run):
            if RANK == 1:
                run.stop()

    (x, y), trainer = blobs(), jn.Trainer(small_classifier(), comm=WORLD)
    for callback in (StopsOnOneRank(), StopsAtOnce()):
        trainer.fit(x, y, batch_size=8, epochs=5, callbacks=[callback], progress=False)
    assert trainer.optimizer._state.steps == 2
    regression = jn.Trainer(small_classifier(), "mse", comm=WORLD)
    with mock.patch.object(arrays, "is_finite", wraps=arrays.is_finite) as scan:
        regression.evaluate(x, x[:, :3])
    assert [call.args[0].shape for call in scan.call_args_list] == [(len(x) // SIZE, 5), (len(x) // SIZE, 3)]
    with pytest.raises(jn.DataError, match=r"y\[89, 2\] is nan"):
        regression.fit(x, np.where(x == x[-1, 2], np.nan, x)[:, :3])

    with pytest.raises(jn.ArgumentError, match=r"same network, data and options.*rank 1"):
        trainer.fit(x + (RANK == 1), y)
    with pytest.raises(
        jn.ArgumentError, match=r"MPI cannot go with ops.var at on_each_rank.py:\d+, which looks across"
    ):
        jn.Trainer(small_classifier(), lambda y: ops.var(y, axis=0), comm=WORLD).fit(x)
    with pytest.raises(jn.ArgumentError, match="more batches"):
        trainer.fit(((x, y) for _ in range(2 + RANK)), progress=False)
    with pytest.raises(jn.ArgumentError, match="sum of the weights"):
        trainer.fit(x, y, class_weight={0: 1 + RANK})
    with pytest.raises(jn.ArgumentError, match="the optimizer"):
        jn.Trainer(small_classifier(), optimizer=jn.SGD(0.1 + RANK), comm=WORLD)
    with pytest.raises(jn.DataError, match=r"x\[89, 4\] is nan"):
        trainer.fit(np.where(x == x[-1, -1], np.nan, x), y)
    with pytest.raises(jn.DataError, match=r"x\[5, 0\] is 5"):
        jn.Trainer(jn.Sequential([jn.Embedding(5, 2), "flatten"], 1), comm=WORLD).fit(np.arange(6)[:, None], [0] * 6)
    with pytest.raises(jn.DivergenceError, match="step 1 "):
        regression.fit(x, 1e30 * (x[:, :3] == x[0, 0]), batch_size=90, progress=False)
    with pytest.raises(jn.DivergenceError, match="step 1"):  # only one rank's gradient is not finite
        jn.Trainer(small_classifier(), root_of_error, comm=WORLD).step(x, np.arange(90))
    with pytest.raises(jn.ArgumentError, match="statistics of a CustomLayer"):
        jn.Trainer(jn.Sequential([Counting()], 1), "mse", comm=WORLD)


def failure(how):
    class Fails(jn.Callback):
        def on_step_end(self, run):
            if RANK == 1 and run.step == 3:
                if how == "death":
                    os.kill(os.getpid(), 9)
                raise OSError("the disk is on fire")

    jn.Trainer(small_classifier(), comm=WORLD)
    if how == "outside" and RANK == 1:
        raise OSError("the disk is on fire")
    if how == "exit" and RANK == 1:
        sys.exit("the disk is on fire")
    jn.Trainer(small_classifier(), comm=WORLD).fit(*blobs(), epochs=5, callbacks=[Fails()])


if __name__ == "__main__":
    if sys.argv[1:]:
        failure(sys.argv[1])
    jn.Trainer(small_classifier(), comm=WORLD)
    assert threads.get_threads() <= max(1, len(threads.usable_cores()) // SIZE)
    # Shards of their own on each rank, and not as many on all
    jn.set_threads(1 + RANK % 2)
    plan._WORK_PER_THREAD = 1
    same_weights()
    shared_decisions()
    # A communicator that the program frees, and one that it keeps to the end
    for half in (WORLD.Dup(), WORLD.Split(RANK // 2)):
        jn.Trainer(small_classifier(), comm=half).step(*blobs())
        if half.size == SIZE:
            half.Free()
    print("agrees")
    if RANK == 1:  # and the others leave it to the exit
        MPI.Finalize()
