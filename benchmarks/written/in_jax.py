"""As a user of JAX would write them: each gives the loss, from the weights, a batch and a random key."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import optax
from jax import numpy as jnp
from jitnet.benchmarks.written.edges import NODES, edges
from jitnet.benchmarks.written.solver import runge_kutta

Tree = dict[str, Any]


def _dense(w: Tree, name: str, x: Any) -> Any:
    return x @ w[f"{name}.weight"] + w.get(f"{name}.bias", 0)


def _conv(w: Tree, name: str, x: Any, stride: int = 1) -> Any:
    axes = ("NHWC", "HWIO", "NHWC")
    y = jax.lax.conv_general_dilated(x, w[f"{name}.weight"], (stride, stride), [(1, 1)] * 2, dimension_numbers=axes)
    return y + w.get(f"{name}.bias", 0)


def _group_norm(w: Tree, name: str, x: Any) -> Any:
    groups = jax.nn.standardize(x.reshape(len(x), -1, 8, x.shape[-1] // 8), (1, 3), epsilon=1e-5)
    return groups.reshape(x.shape) * w[f"{name}.weight"] + w[f"{name}.bias"]


def _vae(w: Tree, x: Any, target: Any, key: Any) -> Any:
    mean, log_var = jnp.split(_dense(w, "encoder.1", jax.nn.relu(_dense(w, "encoder.0", x))), 2, 1)
    z = mean + jax.random.normal(key, mean.shape) * jnp.exp(log_var / 2)
    logits = _dense(w, "decoder.1", jax.nn.relu(_dense(w, "decoder.0", z)))
    spread = (jnp.exp(log_var) + mean**2 - 1 - log_var).sum(1) / 2
    return ((jax.nn.softplus(logits) - target * logits).sum(1) + spread).mean()


def _pinn(mode: str, w: Tree, points: Any, target: Any, key: Any) -> Any:
    def u(h: Any) -> Any:
        for index in range(3):
            h = jnp.tanh(_dense(w, f"layers.{index}", h))
        return _dense(w, "layers.3", h)[:, 0]

    def slope(function: Callable[..., Any], axis: int) -> Callable[..., Any]:
        if mode == "forward":
            return lambda at: jax.jvp(function, (at,), (jnp.zeros_like(at).at[:, axis].set(1),))[1]
        return lambda at: jax.grad(lambda given: function(given).sum())(at)[:, axis]

    residual = slope(u, 0)(points) + u(points) * slope(u, 1)(points) - 0.01 * slope(slope(u, 1), 1)(points)
    return ((residual - target) ** 2).mean()


def _residual(w: Tree, x: Any, labels: Any, key: Any) -> Any:
    for index, stride in enumerate((1, 2)):
        x, block = jax.nn.relu(_conv(w, f"stems.{index}", x, stride)), f"blocks.{index}"
        y = jax.nn.relu(_group_norm(w, f"{block}.norms.0", _conv(w, f"{block}.convs.0", x)))
        y = _group_norm(w, f"{block}.norms.1", _conv(w, f"{block}.convs.1", y))
        gate = jax.nn.sigmoid(_dense(w, f"{block}.excite", jax.nn.relu(_dense(w, f"{block}.squeeze", y.mean((1, 2))))))
        x = jax.nn.relu(x + y * gate[:, None, None])
    return optax.softmax_cross_entropy_with_integer_labels(_dense(w, "head", x.mean((1, 2))), labels).mean()


def _layer_norm(w: Tree, name: str, x: Any) -> Any:
    return jax.nn.standardize(x, -1, epsilon=1e-5) * w[f"{name}.weight"] + w[f"{name}.bias"]


def _gpt(options: tuple[int, ...], w: Tree, ids: Any, following: Any, key: Any) -> Any:
    blocks, heads, table = options[2], options[4], w["tokens.weight"]  # matrices come transposed
    x = table.T[ids] + w["places.weight"].T
    for block in (f"blocks.{index}." for index in range(blocks)):
        h = _layer_norm(w, block + "norm1", x) @ w[block + "self_attn.in_proj_weight"]
        q, k, v = jnp.split((h + w[block + "self_attn.in_proj_bias"]).reshape(*ids.shape, 3 * heads, -1), 3, 2)
        x += _dense(
            w, block + "self_attn.out_proj", jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
        )
        h = jax.nn.gelu(_dense(w, block + "linear1", _layer_norm(w, block + "norm2", x)), approximate=False)
        x += _dense(w, block + "linear2", h)
    return optax.softmax_cross_entropy_with_integer_labels(_layer_norm(w, "norm", x) @ table, following).mean()


def _classified(w: Tree, features: Any, labels: Any) -> Any:
    return optax.softmax_cross_entropy_with_integer_labels(_dense(w, "head", features), labels).mean()


def _cell(w: Tree, x: Any, labels: Any, key: Any) -> Any:
    def step(h: Any, projected: Any) -> Any:
        for_gate, for_update = jnp.split(projected, 2, 1)
        f = jax.nn.sigmoid(for_gate + _dense(w, "gate", h))
        return (1 - f) * h + f * jnp.tanh(for_update + _dense(w, "update", f * h)), None

    zeros = jnp.zeros((len(x), len(w["head.weight"])))
    return _classified(w, jax.lax.scan(step, zeros, _dense(w, "inputs", x.swapaxes(0, 1)))[0], labels)


def _spiking(w: Tree, x: Any, labels: Any, key: Any) -> Any:
    def step(state: Any, current: Any) -> Any:
        voltage, spikes = state
        voltage = 0.9 * voltage + current + _dense(w, "recurrent", spikes) - spikes
        surrogate = jax.nn.sigmoid(4 * (voltage - 1))
        spikes = surrogate + jax.lax.stop_gradient((voltage > 1) - surrogate)
        return (voltage, spikes), spikes

    rest = jnp.zeros((len(x), len(w["head.weight"])))
    return _classified(w, jax.lax.scan(step, (rest, rest), _dense(w, "inputs", x.swapaxes(0, 1)))[1].mean(0), labels)


def _ode(options: tuple[int, ...], w: Tree, start: Any, labels: Any, key: Any) -> Any:
    def slope(y: Any) -> Any:
        return _dense(w, "layers.2", jnp.tanh(_dense(w, "layers.1", jnp.tanh(_dense(w, "layers.0", y)))))

    (steps,) = options
    return _classified(
        w, jax.lax.scan(lambda y, _: (runge_kutta(slope, y, 1 / steps), None), start, length=steps)[0], labels
    )


def _written_gru(w: Tree, x: Any, labels: Any, key: Any) -> Any:
    def step(h: Any, projected: Any) -> Any:
        given, own = jnp.split(projected, 3, 1), jnp.split(_dense(w, "state", h), 3, 1)
        candidate = jnp.tanh(given[2] + jax.nn.sigmoid(given[0] + own[0]) * own[2])
        return candidate + jax.nn.sigmoid(given[1] + own[1]) * (h - candidate), None

    zeros = jnp.zeros((len(x), len(w["head.weight"])))
    return _classified(w, jax.lax.scan(step, zeros, _dense(w, "inputs", x.swapaxes(0, 1)))[0], labels)


def _graph_network(w: Tree, graphs: Any, labels: Any, key: Any) -> Any:
    x, (sources, targets, weights) = graphs[0], edges()
    for layer in ("layers.0", "layers.1"):
        y = jax.ops.segment_sum(_dense(w, layer, x)[sources] * weights, targets, NODES)
        x = jax.nn.relu(y)
    return optax.softmax_cross_entropy_with_integer_labels(y, labels[0]).mean()


def ways(model: str, options: tuple[int, ...]) -> dict[str, Callable[..., Any]]:
    """Of writing a model. Optax has no update of only some rows, so there is none for Sparse."""
    found: dict[str, Any] = {
        "Vae": {"": _vae},
        "Pinn": {f"{mode} mode": functools.partial(_pinn, mode) for mode in ("reverse", "forward")},
        "Residual": {"": _residual},
        "Gpt": {"": functools.partial(_gpt, options)},
        "Sparse": {},
        "GraphNetwork": {"": _graph_network},
        "Cell": {"": _cell},
        "Spiking": {"": _spiking},
        "Ode": {"": functools.partial(_ode, options)},
        "WrittenGru": {"": _written_gru},
    }
    return found[model]
