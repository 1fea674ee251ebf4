"""PyTorch's random operations."""

import operator
from typing import Any

from jitnet import ops
from jitnet.interop.pytorch.arithmetic import mapped
from jitnet.interop.pytorch.reading import name_of
from jitnet.interop.pytorch.shapes import expanded
from jitnet.interop.pytorch.translation import Translation, handles
from jitnet.interop.pytorch.values import Value
from jitnet.ir.sizes import is_per_sample

# What stands for a draw when a conversion is checked. For one of yes or no, it is the chance.
QUIET_NORMAL, QUIET_UNIFORM = 0.3, 0.6


def _drawn(t: Translation, shape: Any, *, is_normal: bool = False) -> Value:
    x = expanded(t, QUIET_NORMAL if is_normal else QUIET_UNIFORM, shape)
    return x if t.is_quiet else x.on((ops.random_normal_like if is_normal else ops.random_uniform_like)(x.node))


handles("rand rand_like")(lambda t, _: _drawn(t, t.result.shape))
handles("randn randn_like")(lambda t, _: _drawn(t, t.result.shape, is_normal=True))


@handles("uniform")
def _uniform(t: Translation, _: Any) -> Value:
    low, high = t.example("from"), t.example("to")
    return mapped(t, lambda x: low + (high - low) * x, _drawn(t, t.result.shape))


@handles("normal")
def _normal(t: Translation, first: Any, std: Any, mean: Any = None) -> Value:
    noise = _drawn(t, t.result.shape, is_normal=True)
    return mapped(t, lambda x, center, scale: center + scale * x, noise, first if mean is None else mean, std)


@handles("bernoulli")
def _bernoulli(t: Translation, x: Any, p: Any = None) -> Value:
    chance, noise = x if p is None else p, _drawn(t, t.result.shape)
    return (
        mapped(t, ops.stop_gradient, expanded(t, chance, t.result.shape))
        if t.is_quiet
        else mapped(t, operator.lt, noise, chance)
    )


@handles("dropout feature_dropout")
def dropped(t: Translation, given: Any, p: float, train: bool) -> Value:
    x, by_channel = t.value(given), name_of(t.node.target) == "feature_dropout"
    if p == 1 and train:
        return mapped(t, operator.mul, x, 0.0)
    if t.is_quiet or not (train and p):
        return x
    if t.in_training and is_per_sample(x.node.dims) and not by_channel:
        return x.on(t.layer("dropout", rate=p)(x.node))
    noise = (
        _drawn(t, (*t.result.shape[:2], *[1] * (x.rank - 2))) if by_channel else x.on(ops.random_uniform_like(x.node))
    )
    y = mapped(t, lambda each, draw: each * ((draw >= p) / (1 - p)), x, noise)
    return mapped(t, ops.if_training, y, x) if t.in_training else y
