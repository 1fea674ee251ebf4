"""PyTorch's dense layers, embeddings and norms. Where a layer cannot have the weights, operations take its place."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from jitnet import ops
from jitnet.core.errors import ConversionError
from jitnet.interop.pytorch.arithmetic import mapped, product, reduced
from jitnet.interop.pytorch.shapes import taken
from jitnet.interop.pytorch.translation import Translation, handles
from jitnet.interop.pytorch.values import Value, aligned, channels_first, channels_last, viewed
from jitnet.ir.nodes import in_order
from jitnet.ir.sizes import is_per_sample
from jitnet.layers.embedding import Embedding


def suits_layers(x: Value) -> bool:
    return is_per_sample(x.node.dims)


def _along_last(x: Value, layer: Any) -> Value:
    (node,), frame = aligned([x], [[-1]])
    return replace(frame.value(layer(node), -1), channels=x.rank - 1)


def scaled(t: Translation, x: Value, weight: Any, bias: Any, later_axes: int = 0) -> Value:
    for function, given in ((operator.mul, weight), (operator.add, bias)):
        if given is not None:
            factor = t.value(given)
            x = mapped(t, function, x, factor.picking([*range(factor.rank), *[None] * later_axes]))
    return x


@handles("linear")
def linear(t: Translation, given: Any, weight: Any, bias: Any) -> Value:
    x, owner = t.value(given), t.weights.owners.get(weight) if torch.is_tensor(weight) else None
    if suits_layers(x) and 0 not in x.axes[-1] and torch.is_tensor(weight) and weight.ndim == 2:
        if (
            isinstance(owner, Embedding)
            and not owner.sparse
            and any(node.layer is owner for node in in_order([x.node]))
        ):
            return scaled(t, _along_last(x, t.layer("unembedding", embedding=owner)), None, bias)
        if layer := t.weights.layer(
            "dense", {"weight": weight, "bias": bias}, units=len(weight), bias=bias is not None
        ):
            return _along_last(x, layer)
    matrix = t.value(weight)
    return scaled(t, product(x, matrix.picking(range(matrix.rank)[::-1])), None, bias)


@handles("bilinear")
def _bilinear(t: Translation, x: Any, input2: Any, weight: Any, bias: Any) -> Value:
    w, other = t.value(weight), t.value(input2)
    matrices = product(t.value(x), viewed(w.picking([1, 0, 2]), (w.dims[1], w.dims[0] * w.dims[2])))
    matrices = viewed(matrices, (*matrices.dims[:-1], w.dims[0], w.dims[2]))
    y = product(matrices, other.picking([*range(other.rank), None]))
    return scaled(t, y.picking(range(y.rank - 1)), None, bias)


@handles("embedding")
def _embedding(
    t: Translation, weight: Any, indices: Any, padding_idx: int, scale_grad_by_freq: bool, sparse: bool
) -> Value:
    if scale_grad_by_freq:
        raise ConversionError("jitnet has no scale_grad_by_freq=True")
    x, (rows, size) = t.value(indices), t.example().shape
    options = {
        "vocabulary": rows,
        "size": size,
        "sparse": sparse,
        "padding_idx": None if padding_idx < 0 else padding_idx,
    }
    if suits_layers(x) and (layer := t.weights.layer("embedding", {"weight": weight}, **options)):
        return Value(layer(x.node), (*x.axes, ((len(x.node.dims),) if size > 1 else ())), x.rank)
    table = t.value(weight)
    if padding_idx >= 0:
        is_padding = (torch.arange(rows) == padding_idx)[:, None]
        table = mapped(t, lambda each, stays: ops.where(stays, ops.stop_gradient(each), each), table, is_padding)
    return replace(taken(table, 0, x), channels=x.rank)


def _standardized(t: Translation, x: Value, axes: Sequence[int], eps: float, *, centers: bool = True) -> Value:
    x = mapped(t, operator.sub, x, reduced(x, ops.mean, axes, True)) if centers else x
    return mapped(
        t, lambda each, square: each * (square + eps) ** -0.5, x, reduced(x.on(x.node**2), ops.mean, axes, True)
    )


@handles("layer_norm")
def _layer_norm(
    t: Translation, given: Any, normalized_shape: Sequence[int], weight: Any, bias: Any, eps: float
) -> Value:
    x, tensors = t.value(given), {"weight": weight, "bias": bias}
    if suits_layers(x) and len(normalized_shape) == 1 and weight is not None and eps > 0:  # noqa: SIM102
        if layer := t.weights.layer("layer_norm", tensors, eps=eps, bias=bias is not None):
            return _along_last(x, layer)
    return scaled(t, _standardized(t, x, range(-len(normalized_shape), 0), eps), weight, bias)


@handles("rms_norm")
def _rms_norm(t: Translation, x: Any, normalized_shape: Sequence[int], weight: Any, eps: float | None) -> Value:
    eps = torch.finfo(t.result.dtype).eps if eps is None else eps
    return scaled(t, _standardized(t, t.value(x), range(-len(normalized_shape), 0), eps, centers=False), weight, None)


@handles("group_norm instance_norm")
def _group_norm(
    t: Translation, given: Any, weight: Any, bias: Any, eps: float, num_groups: int = 0, running_mean: Any = None
) -> Value:
    if running_mean is not None:
        raise ConversionError("jitnet has no track_running_stats=True here")
    x, (kind, options) = t.value(given), ("group_norm", {"groups": num_groups}) if num_groups else ("instance_norm", {})
    if weight is not None and bias is not None:  # noqa: SIM102
        if layer := t.weights.layer(kind, {"weight": weight, "bias": bias}, **options, eps=eps, affine=True):
            return channels_first(layer(channels_last(x)), x)
    y = channels_first(t.layer(kind, **options, eps=eps, affine=False)(channels_last(x)), x)
    return scaled(t, y, weight, bias, x.rank - 2)


@handles("batch_norm")
def _batch_norm(
    t: Translation, given: Any, weight: Any, bias: Any, running_mean: Any, running_var: Any, training: bool,
    momentum: float, eps: float,
) -> Value:  # fmt: skip
    x = t.value(given)
    if running_mean is None:
        return scaled(t, _standardized(t, x, [0, *range(2, x.rank)], eps), weight, bias, x.rank - 2)
    statistics, affine = {"running_mean": running_mean, "running_var": running_var}, {"weight": weight, "bias": bias}
    if (
        (training and not t.in_training)
        or not (name := t.weights.path_of(statistics))
        or not isinstance(momentum, float | int)
    ):
        raise ConversionError(
            "jitnet's batch norm has statistics of its own, a fixed momentum, and learns only in training"
        )
    is_own = t.weights.path_of(affine) == name
    fixed = {"weight": torch.ones_like(running_mean), "bias": torch.zeros_like(running_mean)}
    layer: Any = t.weights.layer(
        "batch_norm", statistics | (affine if is_own else fixed), name, momentum=momentum, eps=eps
    )
    if t.in_training and not training:
        t.weights.frozen |= {f"{layer.name}.{key}" for key in statistics}
    (node,), frame = aligned([x], [[1]])
    y = replace(frame.value(layer(node), 1), channels=1)
    return y if is_own else scaled(t, y, weight, bias, x.rank - 2)


@handles("prelu")
def _prelu(t: Translation, given: Any, weight: Any) -> Value:
    x, slopes = t.value(given), t.value(weight)
    slopes = slopes.picking([*range(slopes.rank), *[None] * (x.rank - 2)])
    return mapped(t, lambda each, slope: ops.where(each > 0, each, slope * each), x, slopes)


@handles("weight_norm")
def _weight_norm(t: Translation, given: Any, g: Any, dim: int) -> Value:
    v = t.value(given)
    squares = reduced(v.on(v.node**2), ops.sum, [axis for axis in range(v.rank) if axis != dim], True)
    return mapped(t, lambda each, length, total: each * (length * total**-0.5), v, g, squares)
