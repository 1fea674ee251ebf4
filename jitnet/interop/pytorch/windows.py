"""PyTorch's convolutions, pooling and resampling."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from jitnet import ops
from jitnet.core.errors import ConversionError
from jitnet.interop.pytorch.arithmetic import first_winner, product, reduced
from jitnet.interop.pytorch.layers import scaled
from jitnet.interop.pytorch.reading import name_of
from jitnet.interop.pytorch.shapes import padded, sliced, stacked
from jitnet.interop.pytorch.translation import Translation, handles
from jitnet.interop.pytorch.values import Value, channels_first, channels_last, viewed
from jitnet.ops.dims import is_known

Sizes = Sequence[int]


def _in_each_rank(*patterns: str) -> str:
    return " ".join(pattern.format(rank) for pattern in patterns for rank in (1, 2, 3))


def _each_axis(given: Any, x: Value) -> list[int]:
    return np.broadcast_to(given, x.rank - 2).tolist()


def _through(layer: Any, x: Value) -> Value:
    return channels_first(layer(channels_last(x)), x)


@handles(_in_each_rank("conv{}d", "conv_transpose{}d"))
def _convolution(
    t: Translation, given: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int,
    output_padding: Any = None,
) -> Value:  # fmt: skip
    x, kernel = t.value(given), list(t.example("weight").shape[2:])
    if x.rank != len(kernel) + 2:
        raise ConversionError("its input has no batch")
    stride, dilation = _each_axis(stride, x), _each_axis(dilation, x)
    padding = padding if padding == "same" else _each_axis(0 if padding == "valid" else padding, x)
    options = {"kernel_size": kernel, "stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    options |= {} if output_padding is None else {"output_padding": _each_axis(output_padding, x)}
    tensors, kind = {"weight": weight, "bias": bias}, name_of(t.node.target)
    is_plain = x.has_batch and x.axes[0] in ((), (0,))
    if is_plain and (layer := t.weights.layer(kind, tensors, filters=t.dims[1], bias=bias is not None, **options)):
        return _through(layer, x)
    spans, w = [gap * (size - 1) for gap, size in zip(dilation, kernel, strict=True)], t.value(weight)
    widths = (
        [(span // 2, span - span // 2) for span in spans]
        if padding == "same"
        else list(zip(padding, padding, strict=True))
    )
    w = viewed(w, (groups, w.dims[0] // groups, *w.dims[1:]))
    if output_padding is not None:  # the same as a convolution of x with zeros between its cells
        for axis, step in enumerate(stride, 2):
            x = _spread_out(t, x, axis, step)
        sides = zip(spans, padding, options["output_padding"], strict=True)
        widths, stride = [(span - cut, span - cut + extra) for span, cut, extra in sides], [1] * len(kernel)
        w = w.on(ops.flip(w.node, sum(w.axes[3:], ()))).picking([0, 2, 1, *range(3, w.rank)])
    for axis, pair in enumerate(widths, 2):
        x = padded(t, x, axis, *pair)
    return scaled(t, _by_taps(t, x, w, stride, dilation), None, bias, len(kernel))


def _spread_out(t: Translation, x: Value, axis: int, step: int) -> Value:
    if step == 1:
        return x
    apart = padded(t, x.picking([*range(axis + 1), None, *range(axis + 1, x.rank)]), axis + 1, 0, step - 1)
    return sliced(viewed(apart, (*x.dims[:axis], x.dims[axis] * step, *x.dims[axis + 1 :])), axis, 0, 1 - step)


def _taps(x: Value, kernel: Sizes, stride: Sizes, dilation: Sizes) -> list[Value]:
    """For each cell of the window, the values that it meets."""
    taps = [x]
    for axis, (size, step, gap) in enumerate(zip(kernel, stride, dilation, strict=True), 2):
        taps = [
            sliced(each, axis, at * gap, (at + 1 - size) * gap or None, step) for each in taps for at in range(size)
        ]
    return taps


def _by_taps(t: Translation, x: Value, w: Value, stride: Sizes, dilation: Sizes) -> Value:
    """For a weight that is worked out or shared, of (groups, filters, channels, *kernel)."""
    (groups, filters, channels, *kernel), positions = w.dims, range(2, x.rank)
    taps = [each.picking([0, *positions, 1]) for each in _taps(x, kernel, stride, dilation)]
    cells = stacked(t, taps, -2)
    leading, matrices = cells.dims[:-2], viewed(w, (groups, filters, channels, len(taps)))
    cells = viewed(cells, (*leading, len(taps), groups, channels)).picking([*range(len(leading)), -2, -3, -1])
    rows, matrices = viewed(cells, (*leading, groups, 1, len(taps) * channels)), matrices.picking([0, 3, 2, 1])
    y = product(rows, viewed(matrices, (*[groups] * (groups > 1), len(taps) * channels, filters)))
    return replace(viewed(y, (*leading, groups * filters)).picking([0, -1, *range(1, len(leading))]), channels=1)


@handles(_in_each_rank("max_pool{}d", "max_pool{}d_with_indices"))
def _max_pool(
    t: Translation, given: Any, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> Any:
    x, gives_places = t.value(given), "indices" in name_of(t.node.target)
    size, stride, padding, dilation = (
        _each_axis(each, x) for each in (kernel_size, stride or kernel_size, padding, dilation)
    )
    if ceil_mode or max(dilation) > 1:
        wanted = t.sizes.dims((t.result[0] if gives_places else t.result).shape)
        for axis, (n, step, gap, before) in enumerate(zip(size, stride, dilation, padding, strict=True), 2):
            after = (wanted[axis] - 1) * step + (n - 1) * gap + 1 - x.dims[axis] - before if ceil_mode else before
            x = padded(t, x, axis, before, after, value=-math.inf)
        padding = [0] * len(size)
    if max(dilation) > 1:
        y, layer = first_winner(stacked(t, _taps(x, size, stride, dilation), 1), ops.argmax, 1, False)[0], None
    else:
        y = _through(layer := t.layer(f"max_pool{len(size)}d", size=size, stride=stride, padding=padding), x)
    return (y, layer) if gives_places else y


@handles(_in_each_rank("max_unpool{}d"))
def _max_unpool(t: Translation, given: Any, indices: Any) -> Value:
    x = t.value(given)
    y = _through(t.layer(f"max_unpool{x.rank - 2}d", pool=indices), x)
    if y.dims != t.dims:
        raise ConversionError("jitnet restores the size that the pooling was given")
    return y


@handles(_in_each_rank("avg_pool{}d"))
def _average_pool(
    t: Translation, given: Any, kernel_size: Any, stride: Any, padding: Any, ceil_mode: bool, count_include_pad: bool,
    divisor_override: Any = None,
) -> Value:  # fmt: skip
    x = t.value(given)
    if ceil_mode or divisor_override or (any(padding) and not count_include_pad):
        return _resampled(t, x)
    size, stride, padding = (_each_axis(each, x) for each in (kernel_size, stride or kernel_size, padding))
    return _through(t.layer(f"avg_pool{len(size)}d", size=size, stride=stride, padding=padding), x)


@handles(_in_each_rank("adaptive_avg_pool{}d", "adaptive_max_pool{}d"))
def _adaptive_pool(t: Translation, given: Any, output_size: Sizes) -> Any:
    x, kind = t.value(given), name_of(t.node.target)[:-2]
    if max(output_size) == 1 and ("avg" in kind or not all(map(is_known, x.dims[2:]))):
        y = reduced(x, ops.mean if "avg" in kind else ops.max, range(-len(output_size), 0), True)
    else:
        y = _through(t.layer(kind, size=list(output_size)), x)
    return y if "avg" in kind else (y, None)


@handles(_in_each_rank("upsample_nearest{}d", "upsample_nearest_exact{}d"))
@handles("upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d")
@handles("upsample_bilinear2d_aa upsample_bicubic2d_aa")
def _upsample(t: Translation, given: Any, align_corners: bool = False, scale_factors: Any = None) -> Value:
    x, name = t.value(given), name_of(t.node.target)
    scales = scale_factors or [after / before for before, after in zip(x.dims[2:], t.dims[2:], strict=True)]
    if x.axes[0] == (0,) and x.has_batch and not (align_corners or "cubic" in name or any(each % 1 for each in scales)):
        mode = "linear" if "linear" in name else "nearest"
        return _through(t.layer("upsample", scale=list(map(int, scales)), mode=mode), x)
    return _resampled(t, x)


def _resampled(t: Translation, x: Value) -> Value:
    """For an operation that is linear along each axis by itself. PyTorch gives its matrices, from unit vectors."""
    size = x.dims[2:]
    if not all(map(is_known, size)):
        raise ConversionError("it needs a fixed length")

    def answer(probe: Any) -> Any:
        return t.node.target(probe.expand(-1, 1, *size).double(), *t.node.args[1:], **t.node.kwargs)[:, 0]

    corner = answer(torch.ones(1, 1, *size)).flatten()[0]
    for axis, length in enumerate(size):
        units = torch.eye(length).view(length, 1, *(length if each == axis else 1 for each in range(len(size))))
        matrix = answer(units).movedim(1 + axis, 1).reshape(length, t.dims[2 + axis], -1)[..., 0]
        order = [each for each in range(x.rank) if each != 2 + axis] + [2 + axis]
        y = product(x.picking(order), t.value(matrix / corner if axis else matrix))
        x = y.picking(list(map(order.index, range(x.rank))))
    return replace(x, channels=1)
