"""The functions of `jn.ops` under the same names, on NumPy's arrays and on PyTorch's tensors."""

import functools
import math
import operator
import types

import numpy as np

_erf = np.vectorize(math.erf, otypes=[float])


def _logsumexp(x, axis=None, keepdims=False):
    return np.log(np.exp(x).sum(axis, keepdims=keepdims))


def _positions(x, axis):
    return np.arange(float(x.shape[axis])).reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


def _in_floats(function):
    return lambda *values, **options: np.asarray(function(*values, **options), float)


def _argsort(x, axis=-1, descending=False):
    return np.argsort(-x if descending else x, axis, kind="stable").astype(float)


def _sort(x, axis=-1, descending=False):
    return np.flip(np.sort(x, axis), axis) if descending else np.sort(x, axis)


def _index_for_each_value(x, indices, axis):
    indices = np.asarray(indices, int)
    return np.broadcast_to(
        indices.reshape(indices.shape + (1,) * min(x.ndim - indices.ndim, x.ndim - axis - 1)), x.shape
    )


def _segments(reduce):
    def function(x, indices, count, axis):
        indices = _index_for_each_value(x, indices, axis)
        return np.stack([reduce(np.ma.array(x, mask=indices != each), axis).filled(0) for each in range(count)], axis)

    return function


_TRUTHS = [
    "less",
    "less_equal",
    "greater",
    "greater_equal",
    "equal",
    "not_equal",
    "logical_and",
    "logical_or",
    "logical_not",
    "isnan",
]


class _Numpy(types.SimpleNamespace):
    def __getattr__(self, name):
        return getattr(np, name)


NUMPY = _Numpy(
    **{name: _in_floats(getattr(np, name)) for name in (*_TRUTHS, "argmax", "argmin")},
    index=operator.getitem,
    asinh=np.arcsinh,
    atan=np.arctan,
    erf=_erf,
    erfc=np.vectorize(math.erfc, otypes=[float]),
    gelu=lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    relu=lambda x: np.maximum(x, 0),
    sigmoid=lambda x: 1 / (1 + np.exp(-x)),
    silu=lambda x: x / (1 + np.exp(-x)),
    softplus=lambda x: np.logaddexp(x, 0),
    stop_gradient=lambda x: x,
    logsumexp=_logsumexp,
    softmax=lambda x, axis=-1: np.exp(x - _logsumexp(x, axis, True)),
    log_softmax=lambda x, axis=-1: x - _logsumexp(x, axis, True),
    norm=lambda x, axis=None, keepdims=False: np.sqrt(np.square(x).sum(axis, keepdims=keepdims)),
    positions=_positions,
    sort=_sort,
    argsort=_argsort,
    top_k=lambda x, k: (_sort(x, descending=True)[..., :k], _argsort(x, descending=True)[..., :k]),
    segment_sum=_segments(np.ma.sum),
    segment_max=_segments(np.ma.max),
    one_hot=lambda x, classes: np.eye(classes)[x.astype(int)],
    take=lambda x, indices, axis: np.take(x, np.asarray(indices, int), axis),
    take_along_axis=lambda x, indices, axis=-1: np.take_along_axis(x, np.asarray(indices, int), axis),
    reshape=lambda x, shape: x.reshape(len(x) if shape[0] == -1 else shape[0], *shape[1:]),
    broadcast_to=lambda x, shape: np.broadcast_to(x, [len(x) if size == -1 else size for size in shape]),
)


@functools.cache
def on_tensors():
    import torch

    def as_array(x):
        return x.detach().numpy() if torch.is_tensor(x) else x

    def constant(name):
        return lambda *values, **options: torch.tensor(getattr(NUMPY, name)(*map(as_array, values), **options))

    def rearranging(name):
        """NumPy says where each cell goes, since PyTorch lacks negative steps and most of these arguments."""

        def function(x, *values, constant_values=0.0, **options):
            cells = torch.cat([torch.tensor([constant_values]).double(), x.reshape(-1)])
            places = np.arange(1, len(cells)).reshape(x.shape)
            moved = getattr(NUMPY, name)(places, *map(as_array, values), **options)
            return [cells[each.copy()] for each in moved] if name == "split" else cells[torch.tensor(moved.copy())]

        return function

    def reducing(function, **fixed):
        def reduce(x, axis=None, keepdims=False, ddof=0):
            axes = tuple(range(x.ndim)) if axis is None else axis
            return function(x, dim=axes, keepdim=keepdims, **({"correction": ddof} if fixed else {}))

        return reduce

    def of_tensors(function):
        return lambda *values: function(*(torch.as_tensor(each, dtype=torch.float64) for each in values))

    def segments(reduce):
        def function(x, indices, count, axis):
            places = torch.tensor(_index_for_each_value(as_array(x), as_array(indices), axis).copy())
            zeros = x.new_zeros(*x.shape[:axis], count, *x.shape[axis + 1 :])
            return zeros.scatter_reduce(axis, places, x, reduce, include_self=False)

        return function

    plain = [
        "abs",
        "add",
        "arcsinh",
        "arctan",
        "asinh",
        "atan",
        "cos",
        "divide",
        "erf",
        "erfc",
        "exp",
        "expm1",
        "floor",
        "log",
        "log1p",
        "logaddexp",
        "matmul",
        "maximum",
        "minimum",
        "multiply",
        "negative",
        "ones_like",
        "remainder",
        "sigmoid",
        "sign",
        "sin",
        "sqrt",
        "square",
        "subtract",
        "tanh",
        "zeros_like",
    ]
    moves = [
        "broadcast_to",
        "diagonal",
        "expand_dims",
        "flip",
        "index",
        "moveaxis",
        "pad",
        "reshape",
        "split",
        "squeeze",
        "swapaxes",
        "take",
        "take_along_axis",
        "transpose",
    ]
    return types.SimpleNamespace(
        **{name: of_tensors(getattr(torch, name)) for name in plain},
        **{name: getattr(torch.nn.functional, name) for name in ("gelu", "relu", "silu", "softplus")},
        **{name: getattr(torch, name) for name in ("clip", "concatenate", "cumsum", "einsum", "stack")},
        **{name: constant(name) for name in (*_TRUTHS, "argmax", "argmin", "floor_divide", "one_hot", "positions")},
        **{name: rearranging(name) for name in moves},
        **{name: reducing(getattr(torch, name)) for name in ("sum", "mean", "logsumexp")},
        **{name: reducing(getattr(torch, name), has_correction=True) for name in ("var", "std")},
        sort=lambda x, axis=-1, descending=False: x.sort(axis, descending).values,
        argsort=lambda x, axis=-1, descending=False: x.argsort(dim=axis, descending=descending, stable=True).double(),
        top_k=torch.topk,
        segment_sum=segments("sum"),
        segment_max=segments("amax"),
        max=reducing(torch.amax),
        min=reducing(torch.amin),
        norm=reducing(torch.linalg.vector_norm),
        power=torch.pow,
        softmax=lambda x, axis=-1: torch.softmax(x, axis),
        log_softmax=lambda x, axis=-1: torch.log_softmax(x, axis),
        stop_gradient=torch.detach,
        where=of_tensors(lambda condition, a, b: torch.where(condition != 0, a, b)),
    )
