import copy

import numpy as np
import pytest

import jitnet as jn
from jitnet import ops
from jitnet.networks.internals import internals_of
from tests.interop.exported import assert_exports
from tests.support import assert_close, kernels_of, needs_torch, random_values, randomize

MASKS = ["none", "shared", "for each head", "keys", "queries", "added", "learned"]


def plain_attention(q, k, v, causal, bias=0.0):
    scores = q @ k.mT / np.sqrt(q.shape[-1]) + bias
    scores = np.where(np.tri(*scores.shape[-2:]) if causal else True, scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


@needs_torch
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("kind", MASKS)
@pytest.mark.parametrize(
    ("batch", "queries", "keys", "width"), [(3, 5, 7, 3), (1, 70, 201, 37), (2, 130, 97, 16), (2, 1, 1, 1)]
)
def test_attention_equals_pytorchs(batch, queries, keys, width, kind, causal, watched):
    import torch

    rng = np.random.default_rng(0)
    values = [random_values(rng, (batch, 2, *shape)) for shape in ((queries, width), (keys, width), (keys, 2 * width))]
    nodes = [jn.Input(each.shape[1:]) for each in values]
    shapes = {
        "for each head": (batch, 2, queries, keys),
        "keys": (batch, 1, 1, keys),
        "queries": (batch, 1, queries, 1),
    }
    mask = rng.random(shapes.get(kind, (queries, keys))) < (0.6 if kind != "none" else 1)
    if kind != "none":
        mask[(0,) * (mask.ndim - 1)] = False  # a query that sees nothing
    added = np.where(mask, random_values(rng, mask.shape) * (kind in ("added", "learned")), -np.inf)
    options = {"none": {}, "shared": {"mask": mask}, "added": {"mask": added}}.get(kind)
    if kind == "learned":
        options = {"mask": mask, "bias": jn.Parameter(mask.shape, np.where(mask, added, 0))}
    inputs = nodes if options is not None else [*nodes, jn.Input(mask.shape[1:])]
    options = {"mask": inputs[-1]} if options is None else options

    given = [torch.tensor(each, requires_grad=True) for each in (*values, added)]
    hidden = torch.tensor(np.where(np.tri(queries, keys) if causal else True, 0, -np.inf))
    expected = torch.nn.functional.scaled_dot_product_attention(*given[:3], given[3] + hidden)
    expected.backward(torch.tensor(dy := random_values(rng, expected.shape)))
    with watched():
        net = jn.Graph(inputs, ops.attention(*nodes, causal, **options), dtype="float64")
        assert_close(net.forward([*values, mask][: len(inputs)]), expected.detach().numpy(), 1e-9, 1)
        found = [*net.backward(dy)[:3], *net.gradients().values()]
    for ours, theirs in zip(found, given, strict=False):
        assert_close(ours, theirs.grad.numpy(), 1e-9, 1)


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_float32_and_the_fused_gradient_agree_with_the_plain_formula(dropout, watched):
    x, rng = jn.Input((2, 100, 20)), np.random.default_rng(0)
    data, y = random_values(rng, (3, 2, 100, 20)), ops.attention(x, x[:, :1] * 2, ops.sin(x), True, dropout=dropout)
    with watched():
        net = jn.Graph(x, [y, ops.grad(y, x)], seed=0)
        expected = plain_attention(data, data[:, :1] * 2, np.sin(data), True)
        assert_close(net.predict(data)[0], expected)
        output, slopes = net.forward(data, training=True)
        assert_close(net.backward([np.ones_like(output), np.zeros_like(slopes)]), slopes)
    assert np.allclose(output, expected, atol=1e-4) == (not dropout)


def heads_of(x, xp, width=7):
    return xp.swapaxes(xp.reshape(x, (-1, 19, x.shape[-1] // width, width)), 1, 2)


def thirds(x):
    return [x[..., :21], x[..., 21:42], x[..., 42:]]


# Ways to cut (19, 63) into queries, keys and values, with whether any copy remains
CUTS = {
    "thirds": (lambda x, xp: [heads_of(each, xp) for each in thirds(x)], False),
    "another order": (lambda x, xp: [heads_of(each, xp) for each in thirds(x)[::-1]], False),
    "head by head": (lambda x, xp: [heads_of(x, xp, 21)[..., i : i + 7] for i in (0, 7, 14)], False),
    "apart": (lambda x, xp: [heads_of(x * factor, xp) for factor in (1.5, 0.5, 2)], False),
    "all the same": (lambda x, xp: [heads_of(x, xp)] * 3, False),
    "a part twice": (lambda x, xp: [heads_of(thirds(x)[i], xp) for i in (0, 1, 1)], True),
    "fewer queries": (lambda x, xp: [heads_of(x, xp)[:, :, 2:7], heads_of(x, xp), heads_of(x * 2, xp)], True),
    "every third feature": (lambda x, xp: [heads_of(x[..., i::3], xp) for i in range(3)], True),
}


@needs_torch
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("name", CUTS)
def test_heads_are_read_where_they_lie(name, causal, watched):
    import torch

    (cut, copies), rng, x = CUTS[name], np.random.default_rng(0), jn.Input((19, 63))
    given = torch.tensor(data := random_values(rng, (3, 19, 63)), requires_grad=True)
    expected = torch.nn.functional.scaled_dot_product_attention(*cut(given, torch), is_causal=causal).swapaxes(1, 2)
    expected.backward(torch.tensor(dy := random_values(rng, expected.shape)))
    with watched():
        net = jn.Graph(x, ops.swapaxes(ops.attention(*cut(x, ops), causal), 1, 2), dtype="float64")
        kernels = kernels_of(lambda: assert_close(net.forward(data), expected.detach().numpy(), 1e-9, 1))
        assert_close(net.backward(dy), given.grad.numpy(), 1e-9, 1)
    assert copies == any(kernel.name.startswith(("gather", "put", "transpose")) for kernel in kernels)


def test_dropout_drops_its_share_anew_in_each_head_and_pass():
    x = jn.Input((2, 50, 50))
    net, data = jn.Graph(x, ops.attention(0 * x, x, x, dropout=0.25)), np.tile(np.eye(50), (4, 2, 1, 1))
    weights = np.concatenate([net.forward(data, training=True) for _ in range(2)]).reshape(16, -1) * 50
    assert set(np.round(weights * 0.75, 4).ravel()) == {0, 1}
    assert weights.mean() == pytest.approx(1, abs=0.02)
    assert np.abs(np.corrcoef(weights) - np.eye(16)).max() < 0.1


def test_memory_is_linear_in_the_length():
    def size(steps):
        net = jn.Sequential([jn.TransformerBlock(2, 16, causal=True)], (steps, 8), seed=0)
        net.forward(np.ones((1, steps, 8)))
        return internals_of(net).plans._awaiting.plan.nbytes

    assert size(2048) < 4.1 * size(512)


def language_model(steps=None, **options):
    blocks = [jn.TransformerBlock(2, 10, True, **options) for _ in range(2)]
    layers = [jn.Embedding(9, 8), jn.PositionEmbedding(70), *blocks, jn.GRU(8, return_sequences=True), jn.Unembedding()]
    net = jn.Sequential(layers, (steps,), dtype="float64", seed=0)
    net.load_state_dict({key: value / 2 for key, value in randomize(net, np.random.default_rng(0)).items()})
    return net


@pytest.mark.parametrize(
    ("steps", "options"), [(None, {}), (70, {"rotary": True, "norm_first": False, "dropout": 0.1})]
)
def test_streams_equal_predict(steps, options):
    net, tokens = language_model(steps, **options), np.random.default_rng(0).integers(9, size=(2, 70))
    tokens[1, :5] = tokens[0, :5]
    expected, first = net.predict(tokens), net.stream()
    assert_close([first.step(each) for each in tokens[0, :5]], expected[0, :5])
    streams = first, first.copy() if steps else copy.copy(first)
    for step in range(5, 70):
        assert_close([each.step(row[step]) for each, row in zip(streams, tokens, strict=True)], expected[:, step])
    with pytest.raises(jn.DataError, match="longer than the 70 steps of layer '1'"):
        first.step(0)
    first.reset()
    assert_close(first.step(tokens[0, 0]), expected[0, 0])


def test_each_sequence_gets_what_it_would_alone(watched):
    rng, x, context = np.random.default_rng(0), jn.Input((None, 4)), jn.Input((None, 3))
    h = jn.MultiHeadAttention(2)([jn.TransformerBlock(2, 5, rotary=True)(jn.PositionEmbedding(7)(x)), context])
    pooled = ops.attention(jn.Parameter((1, 3), 0.5), context, context)
    data = [[random_values(rng, (n, width)) for n in own] for own, width in (((7, 1, 3), 4), ((2, 9, 5), 3))]
    with watched():
        net = jn.Graph([x, context], h * ops.sum(pooled, -1, True), dtype="float64", seed=0)
        outputs = net.forward(data)
        slopes, gradients = net.backward(outputs), net.gradients()
        for index, pair in enumerate(zip(*data, strict=True)):
            assert_close(net.forward([each[None] for each in pair])[0], outputs[index])
            for alone, together in zip(net.backward(outputs[index][None], accumulate=index > 0), slopes, strict=True):
                assert_close(alone[0], together[index])
    for key, gradient in net.gradients().items():
        assert_close(gradient, gradients[key], scale=1)


@needs_torch
@pytest.mark.parametrize("kind", ["self", "cross", "narrow context", "norm first", "norm after, no bias"])
def test_layers_take_pytorchs_weights_and_equal_it(kind):
    import torch

    shapes = [(5, 6), *{"cross": [(7, 6)], "narrow context": [(7, 4)]}.get(kind, [])]
    given = [torch.randn(3, *shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    if "norm" in kind:
        options = dict.fromkeys(["norm_first", "bias"], "first" in kind)
        module = torch.nn.TransformerEncoderLayer(6, 2, 9, 0, "gelu", batch_first=True, **options).double()
        layer = jn.TransformerBlock(2, 9, **options)
    else:
        module = torch.nn.MultiheadAttention(6, 2, kdim=shapes[-1][1], vdim=shapes[-1][1], batch_first=True).double()
        layer = jn.MultiHeadAttention(2)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter)
    expected = module(*given) if "norm" in kind else module(given[0], given[-1], given[-1])[0]
    expected.sin().sum().backward()
    inputs, arrays = list(map(jn.Input, shapes)), [each.detach().numpy() for each in given]
    net = jn.Graph(inputs, layer(inputs), dtype="float64")
    net.load_state_dict({f"0.{key}": value for key, value in module.state_dict().items()})
    assert_close(y := net.forward(arrays if len(arrays) > 1 else arrays[0]), expected.detach().numpy(), 1e-9)
    net.backward(np.cos(y))
    for key, parameter in module.named_parameters():
        assert_close(net.gradients()[f"0.{key}"], parameter.grad.numpy(), 1e-9, 1)


def test_rotary_turns_pairs_by_their_position():
    x, data = jn.Input((5, 4)), random_values(np.random.default_rng(0), (2, 5, 4))
    turned = (data[..., :2] + 1j * data[..., 2:]) * np.exp(1j * np.outer(range(5), [1, 0.1]))
    assert_close(jn.Graph(x, ops.rotary(x, 100)).predict(data), np.concatenate([turned.real, turned.imag], -1))


def test_positions_are_added_and_the_table_is_used_again():
    net = jn.Sequential([jn.Embedding(5, 3), jn.PositionEmbedding(4), jn.Unembedding()], (None,))
    tokens, (table, places) = np.array([[4, 0, 4]]), net.state_dict().values()
    assert_close(net.predict(tokens), (table[tokens] + places[:3]) @ table.T)


def test_a_tied_model_trains_saves_and_exports(tmp_path):
    net, tokens = language_model(rotary=True, bias=False), np.arange(12).reshape(2, 6) % 9
    assert [key for key in net.state_dict() if key.startswith(("0", "5"))] == ["0.weight"]
    jn.check_gradients(net, tokens, tokens[::-1], loss="cross_entropy")
    net.save(tmp_path / "net")
    np.testing.assert_array_equal(jn.load(tmp_path / "net").copy().predict(tokens), net.predict(tokens))
    assert_exports(net.astype("float32"), tmp_path, [tokens], [tokens[:1, :3]])


def test_misuse():
    x, data = jn.Input((None, 4)), np.full((1, 3, 4), 2.0)
    with pytest.raises(jn.ShapeError, match="queries have 4 features and keys 2"):
        ops.attention(x, x[..., :2], x)
    with pytest.raises(jn.DataError, match="only 0 and 1, got 2"):
        jn.Graph(x, ops.attention(x, x, x, mask=x[:, None, :, 0])).predict(data)
    with pytest.raises(jn.ShapeError, match="not a multiple of heads"):
        jn.MultiHeadAttention(3)(x)
    with pytest.raises(
        jn.ArgumentError, match=r"A stream cannot go with layer '0' \(MultiHeadAttention\), which looks ahead"
    ):
        jn.Sequential([jn.MultiHeadAttention(2)], (None, 4)).stream()
    for make in (lambda net: jn.Trainer(net, truncate=3), jn.OnlineLearner):
        with pytest.raises(jn.ArgumentError, match="carries no state"):
            make(language_model())
    with pytest.raises(jn.ShapeError, match="one Embedding before it, and found 0"):
        jn.Unembedding()(x)


def test_rtrl_goes_through_heads_in_a_loops_step():
    (data, y), changes = random_values(np.random.default_rng(0), (2, 1, 4, 5, 6)), []
    for algorithm in ("bptt", "rtrl"):
        x, attend = jn.Input((None, 5, 6)), jn.MultiHeadAttention(2)
        _, states = ops.scan(lambda state, step, f=attend: (ops.tanh(f(state + step)),) * 2, np.zeros((5, 6)), x)
        net = jn.Graph(x, states, dtype="float64", seed=0)
        before = next(iter(net.state_dict().values())).copy()
        jn.Trainer(net, "mse", jn.SGD(0.1), algorithm=algorithm).fit(data, y, progress=False)
        changes.append(next(iter(net.state_dict().values())) - before)
    assert_close(*changes, 1e-9)
