"""Convolution, pooling and the norms as operations: any weight, and derivatives of any order, against PyTorch."""

import numpy as np
import pytest

import jitnet as jn
from jitnet import ops
from jitnet.engine.program import profiling
from tests.support import assert_close, guarded_memory, random_values

torch = pytest.importorskip("torch")
F = torch.nn.functional


def compare(in_jitnet, in_torch, shape, *weight_shapes, batch=3):
    """The output, and the gradients of the weights and the input under a penalty on the input's gradient."""
    rng = np.random.default_rng(0)
    values = [random_values(rng, each) for each in ((batch, *shape), *weight_shapes)]
    x, weights = jn.Input(shape), [jn.Parameter(each.shape, each) for each in values[1:]]
    y = in_jitnet(x, *weights)
    slope = ops.grad(ops.sin(y), x)
    net = jn.Graph(x, [y, slope], dtype="float64")
    tensors = [torch.tensor(each, requires_grad=True) for each in values]
    expected = in_torch(tensors[0].movedim(-1, 1), *tensors[1:]).movedim(1, -1)
    expected = [expected, torch.autograd.grad(expected.sin().sum(), tensors[0], create_graph=True)[0]]
    for found, wanted in zip(net.forward(values[0], training=True), expected, strict=True):
        assert_close(found, wanted.detach().numpy(), 1e-9)
    seeds = [random_values(rng, each.shape) for each in expected]
    gradients = [net.backward(seeds), *(net.gradients()[each._node.layer.name] for each in weights)]
    for found, wanted in zip(
        gradients, torch.autograd.grad(expected, tensors, list(map(torch.tensor, seeds))), strict=True
    ):
        assert_close(found, wanted.numpy(), 1e-9, scale=1)
    return net, values[0]


@pytest.mark.parametrize(
    ("shape", "weight", "options"),
    [
        ((9, 4), (6, 2, 3), {"stride": 2, "dilation": 2, "groups": 2, "padding": 1}),
        ((7, 6, 3), (4, 3, 3, 2), {"stride": (2, 1), "padding": (1, 2)}),
        ((6, 6, 4), (4, 1, 3, 3), {"groups": 4}),
        ((4, 5, 2), (3, 2, 1, 1), {}),
        ((12, 12, 32), (32, 32, 3, 3), {"padding": 1}),
        ((4, 3, 5, 2), (1, 2, 2, 3, 2), {}),
    ],
)
def test_convolutions(shape, weight, options, watched):
    conv, transposed = (getattr(F, f"{name}{len(shape) - 1}d") for name in ("conv", "conv_transpose"))
    compare(lambda x, w: ops.conv(x, w / 9, **options), lambda x, w: conv(x, w / 9, **options), shape, weight)
    compare(lambda x, w: ops.conv(x / 9, w, **options), lambda x, w: conv(x / 9, w, **options), shape, weight)
    shape = (*shape[:-1], weight[0])
    options = options | ({"output_padding": 1} if options.get("stride") == 2 else {})
    compare(
        lambda x, w: ops.conv_transpose(x / 9, w, **options),
        lambda x, w: transposed(x / 9, w, **options),
        shape,
        weight,
    )


@pytest.mark.parametrize("options", [{}, {"stride": 2, "padding": 1}])
@pytest.mark.parametrize("name", ["max_pool", "avg_pool"])
def test_pooling(name, options, watched):
    compare(
        lambda x: getattr(ops, name)(x, 3, **options), lambda x: getattr(F, f"{name}2d")(x, 3, **options), (7, 8, 3)
    )


def test_weight_norm_and_spectral_norm(watched):
    def normalized(m, v, g, u):
        matrix = v.reshape(4, -1)
        right = u @ matrix
        sigma = ((matrix @ right) ** 2).sum() ** 0.5 / (right**2).sum() ** 0.5  # after one power iteration
        return v / sigma + g * v / (v**2).sum((1, 2, 3))[:, None, None, None] ** 0.5

    compare(
        lambda x, *weights: ops.conv(x, normalized(ops, *weights), padding=1),
        lambda x, *weights: F.conv2d(x, normalized(torch, *weights), padding=1),
        *((5, 5, 3), (4, 3, 3, 3), (4, 1, 1, 1), (4,)),
    )


def test_a_weight_that_depends_on_the_batch():
    compare(
        lambda x, w: ops.conv(x, w * x.mean() / 9, padding=1),
        lambda x, w: F.conv2d(x, w * x.mean() / 9, padding=1),
        *((12, 12, 32), (32, 32, 3, 3)),
    )


def test_a_gradient_penalty_through_a_convolutional_critic(watched, tmp_path):
    def critic(x, first, bias, second, last):
        x = jn.BatchNorm()(ops.max_pool(ops.relu(ops.conv(x, first, padding=1) + bias), 2))
        x = jn.GroupNorm(2)(jn.LeakyReLU(0.2)(ops.conv(x, second, stride=2)))
        return jn.Flatten(channels_first=True)(ops.avg_pool(jn.LayerNorm()(x), 2, stride=1)) @ last

    def in_torch(x, first, bias, second, last):
        x = F.batch_norm(F.max_pool2d(F.conv2d(x, first, bias, padding=1).relu(), 2), None, None, training=True)
        x = F.group_norm(F.leaky_relu(F.conv2d(x, second, stride=2), 0.2), 2)
        return F.avg_pool2d(F.layer_norm(x.movedim(1, -1), (6,)).movedim(-1, 1), 2, 1).flatten(1) @ last

    net, x = compare(critic, in_torch, (12, 12, 2), (4, 2, 3, 3), (4,), (6, 4, 2, 2), (24, 1))
    net.save(tmp_path / "critic")
    assert_close(jn.load(tmp_path / "critic").predict(x)[1], net.predict(x)[1])
    runtime = pytest.importorskip("onnxruntime")
    jn.export_onnx(net, tmp_path / "critic.onnx")
    exported = runtime.InferenceSession(tmp_path / "critic.onnx").run(None, {"input": x.astype(np.float32)})
    assert_close(exported[1], net.predict(x)[1], 1e-4)


def test_gradients_go_through_dropout_augmentation_and_embeddings():
    x, ids = jn.Input((4, 4, 2)), jn.Input((4, 4))
    rows = jn.Embedding(3, 2, padding_idx=0)(ids)
    y = ops.sin(jn.Dropout(0.5)(jn.Augment(flip=True, shift=1)(x * rows)))
    with guarded_memory():
        net = jn.Graph([x, ids], [y, ops.grad(y, x)], dtype="float64", seed=0)
        values = random_values(np.random.default_rng(0), (5, 4, 4, 2))
        y, slope = net.forward([values, np.arange(80).reshape(5, 4, 4) % 3], training=True)
        assert_close(slope, net.backward([np.ones_like(y), np.zeros_like(slope)])[0])
    assert 0.1 < (slope != 0).mean() < 0.4


def test_plain_operations_make_the_same_calls_as_layers():
    def plain(x):
        conv, dense = jn.Parameter((8, 3, 3, 3), 0.1), jn.Parameter((72, 5), 0.1)
        x = ops.max_pool(ops.relu(ops.conv(x, conv) + jn.Parameter(8, 0.0)), 2)
        return ops.relu(ops.reshape(x, (-1, 72)) @ dense + jn.Parameter(5, 0.0))

    def kernels(net):
        with profiling() as programs:
            jn.Trainer(net).step(np.ones((16, 8, 8, 3)), np.zeros(16))
        return [call.kernel for calls, _ in programs for call in calls]

    x = jn.Input((8, 8, 3))
    layers = [jn.Conv2D(8, 3), jn.ReLU(), jn.MaxPool2D(2), jn.Flatten(), jn.Dense(5), jn.ReLU()]
    assert kernels(jn.Graph(x, plain(x))) == kernels(jn.Sequential(layers, (8, 8, 3)))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: ops.conv(x, np.ones((2, 4, 3, 3))), r"weight must be \(filters, 3, \*kernel\)"),
        (lambda x: ops.conv(x, np.ones((2, 3, 3))), r"needs \(length, channels\)"),
        (lambda x: ops.conv(x, x), "no batch"),
        (lambda x: ops.conv_transpose(x, np.ones((2, 3, 3, 3))), r"weight must be \(3, filters"),
        (lambda x: ops.max_pool(x, 9), "larger than the padded input"),
        (lambda x: ops.avg_pool(x[:, 0, 0], 1), "one to three axes"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(jn.ShapeError, match=message):
        mistake(jn.Input((8, 8, 3)))
