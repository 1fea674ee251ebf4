"""Uses of each function of `jn.ops`: (function of `m` and the values, *their shapes)."""

import numpy as np
from numpy import s_

from tests.ops.comparing import B

X, WIDE, CUBE = (B, 3, 4), (B, 37), (B, 2, 3, 4)
CASES = {}

for _name in [
    "abs",
    "arcsinh",
    "arctan",
    "asinh",
    "atan",
    "cos",
    "erf",
    "erfc",
    "exp",
    "expm1",
    "floor",
    "gelu",
    "isnan",
    "logical_not",
    "negative",
    "ones_like",
    "relu",
    "sigmoid",
    "sign",
    "silu",
    "sin",
    "softplus",
    "square",
    "stop_gradient",
    "tanh",
    "zeros_like",
]:
    CASES[_name] = lambda m, x, name=_name: getattr(m, name)(x) * x, WIDE
for _name in ("log", "log1p", "sqrt"):
    CASES[_name] = lambda m, x, name=_name: getattr(m, name)(x * x + 0.1), WIDE
for _name in [
    "add",
    "divide",
    "equal",
    "floor_divide",
    "greater",
    "greater_equal",
    "less",
    "less_equal",
    "logaddexp",
    "maximum",
    "minimum",
    "multiply",
    "not_equal",
    "remainder",
    "subtract",
]:
    CASES[_name] = lambda m, a, b, name=_name: getattr(m, name)(a, b) * a, (B, 3, 1), (B, 1, 4)
    CASES[f"{_name} of a parameter"] = lambda m, a, b, name=_name: getattr(m, name)(b, a) * b, X, (3, 1)
for _name in ("logical_and", "logical_or"):
    CASES[_name] = lambda m, a, b, name=_name: getattr(m, name)(m.relu(a), m.relu(b)) * a, X, (4,)
for _name in ("sum", "mean", "var", "std", "max", "min", "logsumexp", "norm"):
    for _axis in (None, 0, 1, -1, (1, 3), (0, -2)):
        _keep = _axis in (1, (0, -2))
        CASES[f"{_name} over {_axis}"] = (
            lambda m, x, f=_name, a=_axis, k=_keep: getattr(m, f)(x, axis=a, keepdims=k),
            CUBE,
        )
    CASES[f"{_name} of long rows"] = lambda m, x, f=_name: getattr(m, f)(x, axis=1), WIDE
for _name in ("softmax", "log_softmax", "cumsum", "positions", "flip"):
    for _axis in (0, 1, -1):
        CASES[f"{_name} along {_axis}"] = (
            lambda m, x, name=_name, axis=_axis: getattr(m, name)(x * x, axis) * x,
            X,
        )
for _name in ("argmax", "argmin"):
    for _axis in (0, 1, -1):
        CASES[f"{_name} along {_axis}"] = lambda m, x, name=_name, axis=_axis: getattr(m, name)(m.floor(x), axis), X
for _power in (0, 1, 2, 3, 7, -1, -2, 0.5, -0.5, 1.7):
    CASES[f"power {_power}"] = lambda m, x, power=_power: (0.9 + m.sin(x) / 2) ** power, WIDE
for _key in (
    s_[:, 1], s_[:, -1, 1:], s_[..., ::-1], s_[:, ::-2, 3:0:-2], s_[:, None, :, None], s_[1:], s_[0], s_[::-1, 2],
    s_[:, -2:, :-1], s_[..., None], s_[:, [2, 0, 0]], s_[..., np.array([[1, -1], [0, 1]])], s_[::2, :, 1], s_[None],
):  # fmt: skip
    CASES[f"index {_key}"] = lambda m, x, key=_key: m.index(x, key), X
for _mode in ("constant", "reflect", "edge"):
    CASES[f"pad {_mode}"] = lambda m, x, mode=_mode: m.pad(x, ((0, 0), (2, 0), (1, 3)), mode=mode), X
for _left, _right in (
    (WIDE, (37, 19)), (X, (4, 5)), (X, (B, 4, 2)), (X, (4,)), (CUBE, (B, 1, 4, 5)), (CUBE, (2, 4, 1)),
    ((B, 70, 150), (B, 150, 33)), ((B, 210, 140), (140, 50)),
):  # fmt: skip
    CASES[f"matmul {_left} {_right}"] = lambda m, a, b: m.matmul(a, b) / 9, _left, _right
for _subscripts, *_shapes in (
    ("bij,bkj->bik", X, (B, 2, 4)), ("bij,jk", X, (4, 2)), ("bi,ci->bc", WIDE, WIDE), ("...j,j->...", X, (4,)),
    ("bii->bi", (B, 3, 3)), ("bij,bij->b", X, X), ("bi,bj->bij", (B, 2), (B, 3)),
    ("bhij,hjk,k->bki", CUBE, (2, 4, 3), (3,)),
    ("bi,bj->ij", (B, 2), (B, 3)), ("bij->",
    X),
):  # fmt: skip
    CASES[f"einsum {_subscripts}"] = lambda m, *values, subscripts=_subscripts: m.einsum(subscripts, *values), *_shapes

CASES |= {
    "operators": (lambda m, a, b: (2 - a) / (3 + b * b) - (-a) * abs(b) + 1 / (2 + a**2) + 2**a + (+b), X, (4,)),
    "a number as a parameter": (lambda m, a, b: a * b + b, X, ()),
    "power of nodes": (lambda m, a, b: m.power(a * a + 0.5, b), X, (B, 1, 4)),
    "a long broadcast": (lambda m, a, b, c: a * b + c, (B, 50, 48), (B, 1, 48), (50, 1)),
    "parameters alone": (lambda m, x, a, b: x @ m.tanh(a @ b + m.sum(a)), X, (4, 3), (3, 2)),
    "where": (lambda m, a, b: m.where(m.less(a, b), a * a, m.exp(b)), X, (4,)),
    "clip": (lambda m, x: m.clip(x, -0.5, 0.7) * x, X),
    "var with ddof": (lambda m, x: m.var(x, axis=1, ddof=1), X),
    "max with ties": (lambda m, x: m.max(m.floor(x) + (x - m.stop_gradient(x)), axis=1), WIDE),
    "matmul from the left": (lambda m, x, w: w @ x, X, (2, 3)),
    "matmul by a transpose": (lambda m, x, w: x @ m.transpose(w), WIDE, (5, 37)),
    "matmul of pairs of samples": (lambda m, a, b: a @ m.transpose(b) / 9, WIDE, WIDE),
    "matmul over the batch": (lambda m, a, b: m.transpose(a) @ b / 9, WIDE, (B, 3)),
    "reshape": (lambda m, x: m.reshape(x, (-1, 2, 6)), X),
    "reshape with another -1": (lambda m, x: m.reshape(x, (-1, -1, 2)), X),
    "reshape of a parameter": (lambda m, x, w: x * m.reshape(w, (3, 4)), X, (12,)),
    "transpose": (lambda m, x: m.transpose(x, (0, 3, 1, -2)), CUBE),
    "transpose of the batch": (lambda m, x: m.transpose(x), CUBE),
    "swapaxes": (lambda m, x: m.swapaxes(x, 1, -1), CUBE),
    "moveaxis": (lambda m, x: m.moveaxis(x, -1, 1), CUBE),
    "expand_dims": (lambda m, x: m.expand_dims(x, (1, -1)), X),
    "squeeze": (lambda m, x: m.squeeze(x), (B, 1, 3, 1)),
    "broadcast_to": (lambda m, x: m.broadcast_to(x, (-1, 2, 3, 5)), (B, 1, 3, 1)),
    "diagonal": (lambda m, x: m.diagonal(x, axis1=1, axis2=3), (B, 3, 2, 3)),
    "diagonal of pairs of samples": (lambda m, x: m.diagonal(x @ m.transpose(x)), (B, 3)),
    "concatenate": (lambda m, a, b: m.concatenate([a, b, a], -2), X, (B, 1, 4)),
    "concatenate of batches": (lambda m, a, b: m.concatenate([a, b], 0), X, X),
    "stack": (lambda m, a, b: m.stack([a, b * a], -1), X, X),
    "split": (lambda m, x: m.multiply(*m.split(x, 2, -1)), X),
    "split at places": (lambda m, x: m.concatenate(m.split(x, [1, 3], 2)[::-1], 2), X),
    "pad with a value": (lambda m, x: m.pad(x, ((0, 0), (1, 1), (0, 2)), constant_values=1.5), X),
    "sort": (lambda m, x: m.sort(x, 1) * m.sort(x, descending=True), CUBE),
    "argsort": (lambda m, x: m.argsort(m.floor(2 * x)) * x + m.argsort(m.floor(x), descending=True), WIDE),
    "argsort of long rows": (lambda m, x: m.argsort(m.floor(9 * x)) * x + m.argsort(x, descending=True), (B, 150)),
    "top_k of few": (lambda m, x: m.top_k(x, 2)[0] * m.top_k(x, 2)[1], WIDE),
    "top_k": (lambda m, x: m.top_k(x, 5)[0] * m.top_k(x, 5)[1], WIDE),
    **{
        f"segment_{kind} {case}": (
            lambda m, x, name=f"segment_{kind}", given=given: getattr(m, name)(
                x * x[..., :1], *given(m, x)[:2], axis=given(m, x)[2]
            ),
            (B, 6, 4),
        )
        for kind in ("sum", "max")
        for case, given in {
            "by shared indices": lambda m, x: (np.array([3, 0, 0, 4, 3, 0]), 5, 1),
            "by each sample's": lambda m, x: (m.argmax(x, 2), 4, 1),
            "by each value's": lambda m, x: (m.argsort(x, 1) // 3, 2, 2),
            "along the batch": lambda m, x: (m.argmax(x[:, 0], 1), 4, 0),
        }.items()
    },
    "take": (lambda m, x, w: m.take(w, m.argmax(x, 2), 0), X, (4, 5)),
    "take_along_axis": (lambda m, x: m.take_along_axis(x, m.argmax(m.sin(5 * x), 1, keepdims=True), 1), X),
    "one_hot": (lambda m, x: m.one_hot(m.argmax(x, -1), 4) * x, X),
}
