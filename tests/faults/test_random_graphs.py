"""Random branching networks on sequences of random lengths, between guard values."""

import numpy as np
import pytest

import jitnet as jn
from tests.support import assert_close
from tests.training.sequences import FEATURES, OUTPUTS, assert_same_gradients, data, gradients_of, randomized

WIDTHS = [1, 2, 3, 5, 9, 17]
CELLS = [jn.RNN, jn.GRU, jn.LSTM, jn.LRU]


def random_layer(rng, is_causal):
    width, cell = int(rng.choice(WIDTHS)), CELLS[rng.integers(len(CELLS))]
    layers = [
        jn.Dense(width, activation=rng.choice([None, "relu", "tanh"])),
        cell(width, return_sequences=True),
        cell(width, return_sequences=True),
        jn.LayerNorm(eps=0.1),
        jn.create_layer(rng.choice(["swish", "softmax", "identity"])),
    ]
    if not is_causal:
        layers += [
            jn.Bidirectional(cell(width, return_sequences=True)),
            jn.Conv1D(width, int(rng.integers(1, 5)), padding="same", dilation=int(rng.integers(1, 3))),
            jn.BatchNorm(eps=0.1),
        ]
    return layers[rng.integers(len(layers))]


def random_graph(rng, is_causal):
    """Each step applies a new layer, applies an earlier one again, or joins two branches."""
    nodes = [jn.Input((None, FEATURES))]
    nodes.append(jn.Dense(int(rng.choice(WIDTHS)))(nodes[0]))
    for _ in range(rng.integers(2, 7)):
        last, other, choice = nodes[-1], nodes[rng.integers(1, len(nodes))], rng.random()
        if choice < 0.25:
            join = [jn.Concat, jn.Add, jn.Multiply][rng.integers(3) * (last.shape == other.shape)]
            nodes.append(join()([last, other]))
        elif choice < 0.45 and [each.shape for each in other.inputs] == [last.shape]:
            nodes.append(other.layer(last))
        else:
            nodes.append(random_layer(rng, is_causal)(last))
    ends = [jn.Identity(), jn.GRU(3), *([] if is_causal else [jn.LastStep(), jn.GlobalAvgPool()])]
    output = jn.Dense(OUTPUTS)(ends[rng.integers(len(ends))](nodes[-1]))
    return randomized(jn.Graph(nodes[0], output, dtype="float64", seed=0))


@pytest.mark.parametrize("seed", range(30))
def test_random_graphs(seed, watched):
    rng, is_causal = np.random.default_rng(seed), seed % 2
    jn.set_threads(int(rng.integers(1, 4)))
    lengths = rng.integers(1, 14, rng.integers(2, 8))
    with watched():
        net = random_graph(rng, is_causal)
        x, y, weights = data(net, lengths, seed)
        jn.check_gradients(net, np.nan_to_num(x), lengths=lengths, probes=2)

        padded = net.predict(x, lengths=lengths)
        for sequence, length, together in zip(x, lengths, padded, strict=True):
            alone = net.predict(sequence[None, :length])[0]
            assert_close(together[: len(alone)], alone, scale=1)

        if is_causal:
            stream = net.stream()
            steps = [stream.step(step) for step in x[-1, : lengths[-1]]]
            assert_close(np.array(steps) if y.ndim == 3 else steps[-1], alone, scale=1)
            whole = gradients_of(net, x, y, weights, lengths)
            for options in ({"algorithm": "rtrl"}, {"truncate": 13}):
                assert_same_gradients(gradients_of(net, x, y, weights, lengths, **options), whole)
