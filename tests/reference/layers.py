"""Layers as plain float64 NumPy.

Each takes (layer, weights, x, training) and returns (y, backward), where backward(dy) gives (dx, weights' gradients).
"""

import functools
import math

import numpy as np

from tests.reference import activations, recurrent


def _sum_to_channels(values):
    return values.reshape(-1, values.shape[-1]).sum(0)


def _with_bias(weights, y, backward):
    def backward_with_bias(dy):
        dx, dweight = backward(dy)
        return dx, {"weight": dweight} | ({"bias": _sum_to_channels(dy)} if "bias" in weights else {})

    return y + weights.get("bias", 0), backward_with_bias


def dense(layer, weights, x, training):
    w = weights["weight"]
    return _with_bias(weights, x @ w.T, lambda dy: (dy @ w, dy.reshape(-1, len(w)).T @ x.reshape(-1, w.shape[1])))


def _meetings(small, large, kernel, stride, dilation, before):
    """Each (cell of the small side, tap, cell of the large side) at which a window covers something."""
    for position in np.ndindex(*small):
        for tap in np.ndindex(*kernel):
            cell = tuple(
                p * s + t * d - b for p, s, t, d, b in zip(position, stride, tap, dilation, before, strict=True)
            )
            if all(0 <= index < length for index, length in zip(cell, large, strict=True)):
                yield (slice(None), *position), tap, (slice(None), *cell)


class _Convolution:
    def __init__(self, layer, weight, small, large):
        span = np.array(layer.dilation) * (np.array(layer.kernel_size) - 1) + 1
        needed = np.maximum((np.array(small) - 1) * layer.stride + span - large, 0)
        before = {"same": needed // 2, "causal": span - 1}.get(layer.padding, layer.padding)
        self.meetings = list(_meetings(small, large, layer.kernel_size, layer.stride, layer.dilation, before))
        self.small, self.large, self.weight = small, large, weight
        # Groups, as a full weight that is zero between them
        self.is_in_group = np.kron(np.eye(layer.groups), np.ones((len(weight) // layer.groups, weight.shape[1]))) > 0
        self.full = np.zeros((*self.is_in_group.shape, *layer.kernel_size))
        self.full[self.is_in_group] = weight.reshape(-1, *layer.kernel_size)

    def shrink(self, large):
        small = np.zeros((len(large), *self.small, len(self.full)))
        for position, tap, cell in self.meetings:
            small[position] += large[cell] @ self.full[(..., *tap)].T
        return small

    def grow(self, small):
        large = np.zeros((len(small), *self.large, self.full.shape[1]))
        for position, tap, cell in self.meetings:
            large[cell] += small[position] @ self.full[(..., *tap)]
        return large

    def gradient(self, small, large):
        full = np.zeros_like(self.full)
        for position, tap, cell in self.meetings:
            full[(..., *tap)] += small[position].T @ large[cell]
        return full[self.is_in_group].reshape(self.weight.shape)


def conv(layer, weights, x, training):
    size, span = np.array(x.shape[1:-1]), np.array(layer.dilation) * (np.array(layer.kernel_size) - 1) + 1
    reach = size - 1 if layer.padding in ("same", "causal") else size + 2 * np.array(layer.padding) - span
    product = _Convolution(layer, weights["weight"], reach // layer.stride + 1, size)
    return _with_bias(weights, product.shrink(x), lambda dy: (product.grow(dy), product.gradient(dy, x)))


def conv_transpose(layer, weights, x, training):
    size, span = np.array(x.shape[1:-1]), np.array(layer.dilation) * (np.array(layer.kernel_size) - 1) + 1
    if layer.padding == "same":
        large = size * layer.stride
    else:
        large = (size - 1) * layer.stride - 2 * np.array(layer.padding) + span + layer.output_padding
    product = _Convolution(layer, weights["weight"], size, large)
    return _with_bias(weights, product.grow(x), lambda dy: (product.shrink(dy), product.gradient(x, dy)))


def _pool_meetings(layer, large):
    stride = layer.stride or layer.size
    small = (np.array(large) + 2 * np.array(layer.padding) - layer.size) // stride + 1
    return small, list(_meetings(small, large, layer.size, stride, [1] * len(large), layer.padding))


def _selection(layer, x, shares):
    """Pooling as a sum with a share for each meeting, and its adjoint."""
    small, meetings = _pool_meetings(layer, x.shape[1:-1])

    def shrink(large):
        pooled = np.zeros((len(large), *small, large.shape[-1]))
        for (position, _, cell), share in zip(meetings, shares, strict=True):
            pooled[position] += large[cell] * share
        return pooled

    def grow(pooled):
        large = np.zeros((*x.shape[:-1], pooled.shape[-1]))
        for (position, _, cell), share in zip(meetings, shares, strict=True):
            large[cell] += pooled[position] * share
        return large

    return shrink, grow


def max_selection(layer, x):
    small, meetings = _pool_meetings(layer, x.shape[1:-1])
    best = np.full((len(x), *small, x.shape[-1]), -np.inf)
    winner = np.full(best.shape, -1)
    for index, (position, _, cell) in enumerate(meetings):
        winner[position] = np.where(x[cell] > best[position], index, winner[position])
        best[position] = np.maximum(best[position], x[cell])
    return _selection(layer, x, [winner[position] == index for index, (position, _, _) in enumerate(meetings)])


def mean_selection(layer, x):
    return _selection(layer, x, [1 / math.prod(layer.size)] * len(_pool_meetings(layer, x.shape[1:-1])[1]))


def _pool(selection, layer, weights, x, training):
    shrink, grow = selection(layer, x)
    return shrink(x), lambda dy: (grow(dy), {})


def avg_unpool(layer, weights, x, training):
    size = (np.array(x.shape[1:-1]) - 1) * (layer.stride or layer.size) + layer.size - 2 * np.array(layer.padding)
    shrink, grow = mean_selection(layer, np.zeros((len(x), *(layer.output_size or size), x.shape[-1])))
    return grow(x), lambda dy: (shrink(dy), {})


def _along_positions(matrices, x):
    """A matrix (new size, size) for each axis between the batch and the channels."""

    def apply(each_matrix, values):
        for axis, matrix in enumerate(each_matrix, 1):
            values = np.moveaxis(np.tensordot(matrix, values, (1, axis)), 0, axis)
        return values

    return apply(matrices, x), lambda dy: (apply([matrix.T for matrix in matrices], dy), {})


def pad(layer, weights, x, training):
    widths = np.broadcast_to(layer.padding, (x.ndim - 2, 2))
    return _along_positions(
        [np.pad(np.eye(n), (w, (0, 0)), layer.mode) for n, w in zip(x.shape[1:], widths, strict=False)], x
    )


def _adaptive_windows(layer, x):
    pairs = zip(x.shape[1:], np.broadcast_to(layer.size, x.ndim - 2), strict=False)
    return [[slice(math.floor(i * n / m), math.ceil((i + 1) * n / m)) for i in range(m)] for n, m in pairs]


def adaptive_avg_pool(layer, weights, x, training):
    pairs = zip(x.shape[1:], _adaptive_windows(layer, x), strict=False)
    return _along_positions([np.array([np.eye(n)[window].mean(0) for window in windows]) for n, windows in pairs], x)


def _maxima(windows, x):
    axes, places = tuple(range(1, x.ndim - 1)), list(np.ndindex(*map(len, windows)))
    cells = [(slice(None), *(own[i] for own, i in zip(windows, place, strict=True))) for place in places]
    y = np.stack([x[each].max(axes) for each in cells], 1)

    def backward(dy):
        dx = np.zeros_like(x)
        for index, each in enumerate(cells):
            wins = x[each] == x[each].max(axes, keepdims=True)
            dx[each] += wins / wins.sum(axes, keepdims=True) * np.expand_dims(dy.reshape(y.shape)[:, index], axes)
        return dx, {}

    return y.reshape(len(x), *map(len, windows), -1), backward


def global_max_pool(layer, weights, x, training):
    y, backward = _maxima([[slice(None)]] * (x.ndim - 2), x)
    return y.reshape(len(x), -1), backward


def group_norm(layer, weights, x, training):
    grouped = x.reshape(len(x), -1, groups := getattr(layer, "groups", x.shape[-1]), x.shape[-1] // groups)
    normal, through = _norm(layer, {"weight": 1.0}, grouped, (1, 3))
    normal, scale = normal.reshape(x.shape), weights.get("weight", 1.0)

    def backward(dy):
        own = {"weight": _sum_to_channels(dy * normal), "bias": _sum_to_channels(dy)} if weights else {}
        return through((dy * scale).reshape(grouped.shape))[0].reshape(x.shape), own

    return normal * scale + weights.get("bias", 0), backward


def rms_norm(layer, weights, x, training):
    root, w = np.sqrt((x * x).mean(-1, keepdims=True) + layer.eps), weights["weight"]
    return x / root * w, lambda dy: (
        dy * w / root - x * (dy * w * x).mean(-1, keepdims=True) / root**3,
        {"weight": _sum_to_channels(dy * x / root)},
    )


def prelu(layer, weights, x, training):
    slope = np.where(x > 0, 1, weights["weight"])
    return x * slope, lambda dy: (
        dy * slope,
        {"weight": (dy * np.minimum(x, 0)).reshape(-1, len(weights["weight"])).sum(0)},
    )


def upsample(layer, weights, x, training):
    scales = np.broadcast_to(layer.scale, x.ndim - 2)
    if layer.mode != "nearest":
        return _along_positions(
            [
                np.array([np.interp((np.arange(n * s) + 0.5) / s, np.arange(n) + 0.5, row) for row in np.eye(n)]).T
                for n, s in zip(x.shape[1:], scales, strict=False)
            ],
            x,
        )
    y = np.kron(x, np.ones((1, *scales, 1)))
    split = [len(x), *(n for pair in zip(x.shape[1:-1], scales, strict=True) for n in pair), x.shape[-1]]
    return y, lambda dy: (dy.reshape(split).sum(tuple(range(2, len(split) - 1, 2))), {})


def global_avg_pool(layer, weights, x, training):
    axes = tuple(range(1, x.ndim - 1))
    return x.mean(axes), lambda dy: (np.expand_dims(dy, axes) * np.ones_like(x) / math.prod(x.shape[1:-1]), {})


def _norm(layer, weights, x, axes, fixed=None):
    mean, variance = fixed or (x.mean(axes, keepdims=True), x.var(axes, keepdims=True))
    normal = (x - mean) / np.sqrt(variance + layer.eps)

    def backward(dy):
        dnormal = dy * weights["weight"]
        if not fixed:
            dnormal = (
                dnormal - dnormal.mean(axes, keepdims=True) - normal * (dnormal * normal).mean(axes, keepdims=True)
            )
        return dnormal / np.sqrt(variance + layer.eps), _sum_to_channels(dy * normal)

    return _with_bias(weights, normal * weights["weight"], backward)


def batch_norm(layer, weights, x, training):
    fixed = None if training and x[..., 0].size > 1 else (weights["running_mean"], weights["running_var"])
    return _norm(layer, weights, x, tuple(range(x.ndim - 1)), fixed)


def embedding(layer, weights, x, training):
    chosen = np.eye(layer.vocabulary)[x.astype(int)]
    rows = (chosen * (np.arange(layer.vocabulary) != layer.padding_idx)).reshape(-1, layer.vocabulary).T
    return chosen @ weights["weight"], lambda dy: (0 * x, {"weight": rows @ dy.reshape(-1, layer.size)})


def softmax(layer, weights, x, training):
    y = np.exp(x - np.logaddexp.reduce(x, -1, keepdims=True))
    jacobian = y[..., None] * (np.eye(x.shape[-1]) - y[..., None, :])
    return y, lambda dy: ((jacobian @ dy[..., None])[..., 0], {})


def log_softmax(layer, weights, x, training):
    y = x - np.logaddexp.reduce(x, -1, keepdims=True)
    jacobian = np.eye(x.shape[-1]) - np.exp(y)[..., None]
    return y, lambda dy: ((jacobian @ dy[..., None])[..., 0], {})


def flatten(layer, weights, x, training):
    if not layer.channels_first:
        return x.reshape(len(x), -1), lambda dy: (dy.reshape(x.shape), {})
    moved = np.moveaxis(x, -1, 1)
    return moved.reshape(len(x), -1), lambda dy: (np.moveaxis(dy.reshape(moved.shape), 1, -1), {})


def last_step(layer, weights, x, training):
    return x[:, -1], lambda dy: (np.concatenate([0 * x[:, 1:], dy[:, None]], 1), {})


def one_hot(layer, weights, x, training):
    plain = x.shape[-1] - len(layer.sizes)
    columns = [np.floor(x[..., plain + i, None]) == np.arange(size) for i, size in enumerate(layer.sizes)]
    return np.concatenate([x[..., :plain], *columns], -1), lambda dy: (
        np.concatenate([dy[..., :plain], 0 * x[..., plain:]], -1),
        {},
    )


def _elementwise(formula, layer, weights, x, training):
    function = functools.partial(formula, **layer._options())
    return function(x), lambda dy: (dy * activations.derivative(function, x), {})


LAYERS = {
    "dense": dense,
    **dict.fromkeys(["rnn", "gru", "lstm"], recurrent.recurrent),
    "last_step": last_step,
    "one_hot": one_hot,
    "standardize": lambda layer, _, x, __: ((x - layer.mean) / layer.std, lambda dy: (dy / layer.std, {})),
    "lru": recurrent.lru,
    "bidirectional": recurrent.bidirectional,
    "batch_norm": batch_norm,
    "layer_norm": lambda layer, weights, x, training: _norm(layer, weights, x, -1),
    "embedding": embedding,
    "softmax": softmax,
    "log_softmax": log_softmax,
    "flatten": flatten,
    "reshape": lambda layer, weights, x, _: (x.reshape(len(x), *layer.shape), lambda dy: (dy.reshape(x.shape), {})),
    "upsample": upsample,
    "pad": pad,
    "adaptive_avg_pool": adaptive_avg_pool,
    "adaptive_max_pool": lambda layer, weights, x, training: _maxima(_adaptive_windows(layer, x), x),
    "global_max_pool": global_max_pool,
    **dict.fromkeys(["group_norm", "instance_norm"], group_norm),
    "rms_norm": rms_norm,
    "prelu": prelu,
    "global_avg_pool": global_avg_pool,
    **{name: functools.partial(_elementwise, formula) for name, formula in activations.FORMULAS.items()},
    "relu": lambda layer, weights, x, _: (np.maximum(x, 0), lambda dy: (dy * (x > 0), {})),  # exact beside its kink
}
for axes in (1, 2, 3):
    LAYERS[f"conv{axes}d"], LAYERS[f"conv_transpose{axes}d"] = conv, conv_transpose
    LAYERS[f"max_pool{axes}d"] = functools.partial(_pool, max_selection)
    LAYERS[f"avg_pool{axes}d"] = functools.partial(_pool, mean_selection)
    LAYERS[f"avg_unpool{axes}d"] = avg_unpool


def run_chain(named_layers, weights, x, training):
    """`named_layers` has (name, registered name, layer) for each. The gradients are keyed like `weights`."""
    steps = []
    for name, kind, layer in named_layers:
        own = {key.removeprefix(f"{name}."): value for key, value in weights.items() if key.startswith(f"{name}.")}
        x, backward = LAYERS[kind](layer, own, x, training)
        steps.append((name, backward))

    def backward_all(dy):
        gradients = {}
        for name, backward in reversed(steps):
            dy, own = backward(dy)
            gradients |= {f"{name}.{key}": value + gradients.get(f"{name}.{key}", 0) for key, value in own.items()}
        return dy, gradients

    return x, backward_all
