"""Sparse embeddings, the average of the weights, blending, and learning from a score."""

import numpy as np
import pytest

import jitnet as jn
from jitnet import ops
from tests.support import assert_close, assert_same_state, blobs, needs_torch, small_classifier

RNG = np.random.default_rng(0)
IDS, TARGETS = RNG.integers(60, size=(48, 3)), RNG.normal(size=(48, 1))
BATCHES = [slice(start, start + 8) for start in range(0, 48, 8)]


def recommender(**options):
    """The table is used twice, once on a computed index."""
    x, table = jn.Input(3), jn.Embedding(61, 5, padding_idx=7, name="table", **{"sparse": True, **options})
    score = ops.sum(table(x[:, :2]), axis=1) * table(x[:, 2] + 1)
    return jn.Graph(x, jn.Dense(1, name="head")(score), dtype="float64", seed=0)


def by_hand(net, optimizer, through=lambda net: None):
    for rows in BATCHES:
        net.backward(jn.MSE().value_and_grad(net.forward(IDS[rows]), TARGETS[rows])[1])
        through(net)
        optimizer.step(net)


@needs_torch
@pytest.mark.parametrize("way", ["fit", "by hand", "set_gradients"])
def test_a_sparse_step_is_that_of_sparse_adam(way, watched):
    import torch

    with watched():
        net = recommender()
        w = {key: torch.tensor(value, requires_grad=True) for key, value in net.state_dict().items()}
        if way == "fit":
            jn.Trainer(net, "mse", jn.Adam(0.1, eps=1e-3)).fit(
                IDS, TARGETS, batch_size=8, shuffle=False, progress=False
            )
        else:
            by_hand(net, jn.Adam(0.1, eps=1e-3), lambda net: way == "by hand" or net.set_gradients(net.gradients()))
    table, *head = w.values()
    optimizers = torch.optim.SparseAdam([table], 0.1, eps=1e-3), torch.optim.Adam(head, 0.1, eps=1e-3)
    for rows in BATCHES:
        found = torch.nn.functional.embedding(torch.tensor(IDS[rows] + [0, 0, 1]), table, 7, sparse=True)
        y = (found[:, :2].sum(1) * found[:, 2]) @ head[0].T + head[1]
        ((y - torch.tensor(TARGETS[rows])) ** 2).mean().backward()
        if way == "set_gradients":  # which cannot tell a row that was used from one that was not
            table.grad = table.grad.to_dense().to_sparse(1)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_state(net.state_dict(), {key: value.detach().numpy() for key, value in w.items()}, 1e-11)
    assert not net.state_dict()["table.weight"][7].any()


@pytest.mark.parametrize("options", [{}, {"clip_norm": 0.1}, {"accumulate": 4, "clip_norm": 0.1}], ids=str)
def test_with_plain_sgd_sparse_and_dense_are_the_same(options):
    nets = [recommender(sparse=sparse) for sparse in (False, True)]
    for net in nets:
        trainer = jn.Trainer(net, "mse", jn.SGD(0.05, **options))
        trainer.fit(IDS, TARGETS, batch_size=7, epochs=2, progress=False)
        net.set_gradients({key: np.ones_like(each) for key, each in net.gradients().items()})
        trainer.step(IDS[:2], TARGETS[:2])
    assert_same_state(nets[1].state_dict(), nets[0].state_dict(), 1e-12)
    assert_same_state(nets[1].gradients(), nets[0].gradients(), 1e-12)


@pytest.mark.parametrize("options", [{}, {"truncate": 2}, {"algorithm": "rtrl"}], ids=str)
def test_only_the_rows_of_real_steps_decay(options):
    net = jn.Sequential([jn.Embedding(9, 2, sparse=True, padding_idx=-1), jn.GRU(2)], (None,), seed=0)
    before, trainer = net.state_dict()["0.weight"], jn.Trainer(net, "mse", jn.AdamW(0.1, weight_decay=0.5), **options)
    for first in (1, 5):
        trainer.step([np.array([first, 8, 2]), np.array([3])], np.ones((2, 2)))
        changed, before = (net.state_dict()["0.weight"] != before).any(1), net.state_dict()["0.weight"]
        reached = {2, 3} if "truncate" in options else {first, 2, 3}  # the target is two steps after the first
        assert set(np.flatnonzero(changed)) == reached


def test_init_is_a_deviation_or_a_name():
    first = [recommender(init=init).state_dict()["table.weight"] for init in (1.0, 0.01, "zeros")]
    assert_close(first[1], first[0] / 100, 1e-6)
    assert first[0].std() == pytest.approx(1, abs=0.15)
    assert not first[2].any()


@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_average_weighs_each_update_and_resumes(accumulate, tmp_path):
    class Keeps(jn.Callback):
        def on_step_end(self, run):
            states.extend([run.net.state_dict()] * (run.step % accumulate == 0))

    def trained(epochs, **options):
        net = jn.Sequential([jn.Dense(4), jn.BatchNorm(), jn.Dense(3)], 5, seed=0, dtype="float64")
        trainer = jn.Trainer(net, optimizer=jn.Adam(0.1, ema=0.8, accumulate=accumulate))
        trainer.fit(*blobs(), epochs=epochs, batch_size=15, progress=False, **options)
        return trainer.optimizer.averaged().state_dict()

    states = []
    average, shares = trained(2, callbacks=[Keeps()]), 0.8 ** np.arange(len(states))[::-1]
    assert_same_state(average, {key: np.average([each[key] for each in states], 0, shares) for key in average}, 1e-12)
    trained(1, checkpoint=tmp_path / "run")
    assert_same_state(trained(2, checkpoint=tmp_path / "run", resume=True), average, 1e-12)
    with pytest.raises(jn.StateError, match="no average yet"):
        jn.Adam().averaged()


def test_blend():
    target, source, x = small_classifier(seed=1), small_classifier(seed=2), blobs()[0]
    before, other, _ = target.state_dict(), source.state_dict(), target.predict(x)
    target.blend(source, 0.25)
    assert_same_state(target.state_dict(), {key: 0.75 * before[key] + 0.25 * other[key] for key in other}, 1e-6)
    target.blend(source, 1)
    np.testing.assert_array_equal(target.predict(x), source.predict(x))
    with pytest.raises(jn.ShapeError, match=r"has \(16, 5\) where the other has \(3, 5\)"):
        target.blend(jn.Sequential([jn.Dense(3)], 5), 0.5)


@pytest.mark.parametrize("kind", [jn.CrossEntropyMethod, jn.EvolutionStrategy])
def test_a_search_finds_the_best_weights_and_leaves_frozen_ones(kind):
    net = jn.Sequential([jn.Dense(3), jn.Dense(2)], 2, seed=0).freeze(0)
    before, best = net.state_dict(), np.linspace(-1, 1, 8)
    search = kind(net)
    with pytest.raises(jn.StateError, match="call ask first"):
        search.tell(np.zeros(64))
    for _ in range(150):
        candidates = search.ask()
        search.use(candidates[3])
        search.tell(-np.abs(candidates - best).max(1))
    after = net.state_dict()
    assert np.abs(np.r_[after["1.weight"].T.ravel(), after["1.bias"]] - best).max() < 0.06
    np.testing.assert_array_equal(after["0.weight"], before["0.weight"])
    search.ask()
    with pytest.raises(jn.DataError, match=r"scores\[0\] is nan"):
        search.tell(np.full(64, np.nan))
