"""RTRL and truncated BPTT in a Trainer."""

import tracemalloc

import numpy as np
import pytest

import jitnet as jn
from jitnet.training.rtrl import needs as rtrl_needs
from tests.support import assert_same_state, guarded_memory, needs_torch
from tests.training.sequences import (
    CELLS,
    FEATURES,
    LENGTHS,
    OUTPUTS,
    assert_same_gradients,
    data,
    gradients_of,
    network,
    randomized,
    stack,
)  # fmt: skip


def assert_rtrl_is_exact(net):
    given = (net, *data(net), LENGTHS)
    expected = gradients_of(*given)
    with guarded_memory():
        assert_same_gradients(gradients_of(*given, algorithm="rtrl"), expected)


@pytest.mark.parametrize("sequences", [True, False])
@pytest.mark.parametrize("cell", CELLS)
def test_rtrl_equals_bptt(cell, sequences):
    assert_rtrl_is_exact(network([CELLS[cell](19, return_sequences=sequences), jn.Dense(OUTPUTS)]))
    assert_rtrl_is_exact(stack(cell, sequences))


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("cell", ["lstm", "lru"])
def test_rtrl_in_float32_on_any_number_of_threads(cell, threads):
    jn.set_threads(threads)
    layers = [jn.Dense(7), CELLS[cell](21, return_sequences=True), jn.GRU(16, return_sequences=True), jn.Dense(OUTPUTS)]
    for net in (network(layers, dtype="float32"), network([jn.LRU(70), jn.Dense(OUTPUTS)], dtype="float32")):
        expected = gradients_of(net.astype("float64"), *data(net), LENGTHS)[1]
        assert_same_state(gradients_of(net, *data(net), LENGTHS, algorithm="rtrl")[1], expected, 1e-5)


def test_rtrl_through_every_kind_of_layer_and_join():
    tokens, shared, cell = jn.Input((None,)), jn.Dense(4), jn.GRU(4, return_sequences=True)
    a = jn.LayerNorm()(jn.Embedding(7, 4)(tokens))
    b = jn.LRU(4, return_sequences=True)(shared(jn.Softmax()(shared(a))))
    c = cell(jn.BatchNorm(name="still")(cell(jn.Multiply()([a, b]))))
    d = jn.LSTM(3, return_sequences=True)(jn.Concat()([jn.Add()([b, c]), jn.GELU()(a)]))
    net = randomized(jn.Graph(tokens, jn.Dense(OUTPUTS)(jn.Concat()([d, b])), dtype="float64")).freeze("still")
    assert_rtrl_is_exact(net)
    assert_rtrl_is_exact(net.freeze("0", cell.name))


def test_rtrl_with_targets_for_steps_and_for_sequences():
    x = jn.Input((None, FEATURES))
    states = jn.LSTM(4, return_sequences=True)(x)
    net = randomized(jn.Graph(x, [jn.Dense(OUTPUTS)(states), jn.Dense(3)(jn.GRU(3)(states))], dtype="float64"))
    (x, y, weights), labels = data(stack("gru")), np.arange(len(LENGTHS)) % 3
    given = (net, x, [y, labels], [weights, None], LENGTHS, ["mse", "cross_entropy"])
    assert_same_gradients(gradients_of(*given, algorithm="rtrl"), gradients_of(*given))


def test_rtrl_with_dropout_is_the_derivative_of_its_loss():
    net = network([jn.Dense(6), jn.Dropout(0.3), jn.GRU(5, return_sequences=True), jn.Dropout(0.3), jn.RNN(OUTPUTS)])
    weights, rng = net.state_dict(), np.random.default_rng(0)
    direction = {key: rng.normal(size=value.shape) for key, value in weights.items()}

    def at(distance):
        net.load_state_dict({key: value + distance * direction[key] for key, value in weights.items()})
        net._internals.random_state = 5
        return gradients_of(net, *data(net), LENGTHS, algorithm="rtrl")

    slope = sum(np.vdot(gradient, direction[key]) for key, gradient in at(0)[1].items())
    assert slope == pytest.approx((at(1e-6)[0] - at(-1e-6)[0]) / 2e-6, rel=1e-6)


@pytest.mark.parametrize("options", [{"algorithm": "rtrl"}, {"truncate": 19}])
@pytest.mark.parametrize("sequences", [True, False])
def test_whole_fits_agree(options, sequences):
    tail = [jn.Dense(OUTPUTS)] if sequences else [jn.BatchNorm(), jn.Dense(OUTPUTS)]
    nets = [network([jn.LSTM(5, return_sequences=sequences), *tail])]
    nets.append(nets[0].copy())
    x, y, weights = data(nets[0], lengths := np.tile(LENGTHS, 4))
    histories = [
        jn.Trainer(net, "mse", jn.Adam(0.01, accumulate=2), metrics="r2", **own).fit(
            x, y, sample_weight=weights, lengths=lengths, epochs=3, batch_size=7, validation=0.25, progress=False
        )
        for net, own in zip(nets, ({}, options), strict=True)
    ]
    assert_same_state(nets[1].state_dict(), nets[0].state_dict(), 1e-7)
    assert histories[1] == {name: pytest.approx(values) for name, values in histories[0].items()}


@needs_torch
@pytest.mark.parametrize("sequences", [True, False])
@pytest.mark.parametrize("k", [1, 4, 20])
def test_truncation_equals_pytorch_with_a_detached_state(k, sequences):
    import torch

    net, module = network([jn.LSTM(OUTPUTS, return_sequences=sequences)]), torch.nn.LSTM(FEATURES, OUTPUTS).double()
    module.load_state_dict({f"{key[2:]}_l0": torch.tensor(value) for key, value in net.state_dict().items()})
    (x, y, weights), total, divisor = data(net), 0, 0
    for index, length in enumerate(LENGTHS):
        state, outputs = None, []
        for part in np.split(x[index, :length], range(k if sequences else (length - 1) % k + 1, length, k)):
            output, state = module(torch.tensor(part), state and tuple(each.detach() for each in state))
            outputs.append(output)
        own = (index, slice(length)) if sequences else index
        errors = (torch.cat(outputs) if sequences else outputs[-1][-1]) - torch.tensor(np.nan_to_num(y[own]))
        total = total + (errors.square().mean(-1) * torch.tensor(weights[own])).sum()
        divisor = divisor + weights[own].sum()
    (total / divisor).backward()
    expected = total.item() / divisor, {f"0.{key[:-3]}": each.grad.numpy() for key, each in module.named_parameters()}
    with guarded_memory():
        assert_same_gradients(gradients_of(net, x, y, weights, LENGTHS, truncate=k), expected, 1e-11)


@pytest.mark.parametrize("options", [{"algorithm": "rtrl"}, {"truncate": 5}])
def test_plans_do_not_grow_with_the_length(options):
    def held_after(steps):
        trainer = jn.Trainer(network([jn.LSTM(16), jn.Dense(OUTPUTS)]), "mse", **options)
        x, y = np.zeros((2, steps, FEATURES)), np.zeros((2, OUTPUTS))
        tracemalloc.start()
        trainer.step(x, y)
        held = tracemalloc.take_snapshot().filter_traces([tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)])
        tracemalloc.stop()
        return sum(trace.size for trace in held.traces)

    held_after(10)
    assert held_after(3000) == held_after(10) > 0


def test_one_lru_needs_two_values_for_each_parameter():
    net = network([jn.LRU(64), jn.Dense(OUTPUTS)])
    assert rtrl_needs.Needs(net._internals.timeline.recurrent).values == 2 * (128 * FEATURES + 3 * 64)


class Doubled(jn.CustomLayer):
    axes_mixed = 0

    def forward(self, x, training):
        return 2 * x, None

    def backward(self, saved, dy):
        return 2 * dy, {}


@pytest.mark.parametrize(
    ("layers", "options", "message"),
    [
        ([jn.Bidirectional(jn.GRU(2))], {"algorithm": "rtrl"}, r"\(Bidirectional\), which looks ahead.*bptt"),
        ([jn.Bidirectional(jn.GRU(2))], {"truncate": 3}, "looks ahead"),
        ([jn.BatchNorm(), jn.GRU(2)], {"algorithm": "rtrl"}, "LayerNorm"),
        ([jn.Conv1D(2, 3), jn.GRU(2)], {"algorithm": "rtrl"}, "neighbouring steps"),
        ([jn.Dense(2), Doubled(), jn.GRU(2)], {"algorithm": "rtrl"}, "custom layer"),
        ([jn.GRU(2)], {"algorithm": "rtrl", "truncate": 2}, "goes with"),
        ([jn.GRU(2)], {"truncate": 0}, "at least 1"),
        ([jn.GRU(2)], {"algorithm": "rtlr"}, "Did you mean 'rtrl'"),
    ],
)
def test_refusals(layers, options, message):
    with pytest.raises(jn.ArgumentError, match=message):
        jn.Trainer(network(layers), "mse", **options)


def test_sensitivities_that_do_not_fit_are_refused(monkeypatch):
    monkeypatch.setattr(rtrl_needs, "memory_limit", lambda: 1e7)
    with pytest.raises(jn.ArgumentError, match=r"need .* MB.*fewer units.*truncate"):
        jn.Trainer(network([jn.LSTM(64)]), "mse", algorithm="rtrl")
    trainer = jn.Trainer(network([jn.LSTM(32)]), "mse", algorithm="rtrl")
    with pytest.raises(jn.ArgumentError, match="a smaller batch"):
        trainer.step(np.zeros((8, 2, FEATURES)), np.zeros((8, 32)))
