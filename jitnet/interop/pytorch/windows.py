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
from jitnet.interop.pytorch.values import Value, arranged, channels_first, channels_last, single, whole
from jitnet.ir.sizes import is_known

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
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    options |= {} if output_padding is None else {"output_padding": _each_axis(output_padding, x)}
    tensors, kind = {"weight": weight, "bias": bias}, name_of(t.node.target)
    is_plain = x.has_batch and x.axes[0] in ((), (0,))
    of_layer = {"filters": t.dims[1], "kernel_size": kernel, "bias": bias is not None}
    if is_plain and (layer := t.weights.layer(kind, tensors, **of_layer, **options)):
        return _through(layer, x)
    return scaled(t, _convolved(t.sizes.with_batch(x), t.value(weight), options), None, bias, len(kernel))


def _convolved(x: Value, weight: Value, options: dict[str, Any]) -> Value:
    """With any weight. If the first axis holds several images of each sample, a kernel of 1 slides over them."""
    for axis in range(1, x.rank):
        x = single(x, axis)[0]
    for axis in range(weight.rank):
        weight = single(weight, axis)[0]
    images = [own for own in x.axes[0] if own]
    if any(0 in group for group in x.axes[1:]) or weight.has_batch or len(images) + x.rank > 5:
        raise ConversionError("its first axis must be the batch, and the samples must share its weight")
    order, kernel = [0, *images, *(own for (own,) in (*x.axes[2:], x.axes[1]))], [own for (own,) in weight.axes]
    neutral = {"stride": 1, "dilation": 1, "padding": 0, "output_padding": 0}
    options = {
        key: [*[neutral[key]] * len(images), *value] if isinstance(value, list) else value
        for key, value in options.items()
    }
    function: Any = ops.conv_transpose if "output_padding" in options else ops.conv
    y = function(
        arranged(x.node, order), arranged(weight.node, [*kernel[:2], *[None] * len(images), *kernel[2:]]), **options
    )
    others = whole(y, (len(order) - 1, *range(1 + len(images), len(order) - 1))).axes
    return Value(y, (tuple(map(order.index, x.axes[0])), *others), channels=1)


def _taps(x: Value, kernel: Sizes, stride: Sizes, dilation: Sizes) -> list[Value]:
    """For each cell of the window, the values that it meets."""
    taps = [x]
    for axis, (size, step, gap) in enumerate(zip(kernel, stride, dilation, strict=True), 2):
        taps = [
            sliced(each, axis, at * gap, (at + 1 - size) * gap or None, step) for each in taps for at in range(size)
        ]
    return taps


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
