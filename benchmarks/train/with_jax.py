"""JAX's side of `jitnet bench train`: `jit` around each step, or around a scan over a whole epoch."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from jax import numpy as jnp
from jitnet.benchmarks.harness.workloads import LEARNING_RATE, Spec, Workload
from jitnet.benchmarks.written import in_jax
from jitnet.benchmarks.written.workloads import Written

Tree = dict[str, Any]


def _last_state(spec: Spec, weights: Tree, x: Any) -> Any:
    def step(state: tuple[Any, Any], given: Any) -> tuple[tuple[Any, Any], None]:
        h, c = state
        fed_back = h @ weights["weight_hh"] + weights["bias_hh"]
        if spec["type"] == "rnn":
            return (jnp.tanh(given + fed_back), c), None
        if spec["type"] == "lstm":
            write, forget, candidate, read = jnp.split(given + fed_back, 4, -1)
            c = jax.nn.sigmoid(forget) * c + jax.nn.sigmoid(write) * jnp.tanh(candidate)
            return (jax.nn.sigmoid(read) * jnp.tanh(c), c), None
        reset, update, candidate = jnp.split(given, 3, -1)
        own = jnp.split(fed_back, 3, -1)
        candidate = jnp.tanh(candidate + jax.nn.sigmoid(reset + own[0]) * own[2])
        return (candidate + jax.nn.sigmoid(update + own[1]) * (h - candidate), c), None

    zeros = jnp.zeros((len(x), spec["units"]))
    return jax.lax.scan(step, (zeros, zeros), x.swapaxes(0, 1) @ weights["weight_ih"] + weights["bias_ih"])[0][0]


def _apply(spec: Spec, weights: Tree, x: Any) -> tuple[Any, Tree]:
    """The output, and the layer's new statistics."""
    match spec["type"]:
        case "dense":
            return x @ weights["weight"] + weights["bias"], {}
        case "conv2d":
            padding, axes = [(spec["padding"],) * 2] * 2, ("NHWC", "HWIO", "NHWC")
            y = jax.lax.conv_general_dilated(
                x, weights["weight"], (spec["stride"],) * 2, padding, None, None, axes, spec.get("groups", 1)
            )
            return y + weights.get("bias", 0), {}
        case "global_avg_pool":
            return x.mean((1, 2)), {}
        case "max_pool2d":
            window = (1, spec["size"], spec["size"], 1)
            return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, window, window, "VALID"), {}
        case "batch_norm":
            mean, variance = x.mean((0, 1, 2)), x.var((0, 1, 2))
            y = (x - mean) * (jax.lax.rsqrt(variance + 1e-5) * weights["weight"]) + weights["bias"]
            return y, {"running_mean": mean, "running_var": variance}
        case "rnn" | "lstm" | "gru":
            return _last_state(spec, weights, x), {}
        case "relu":
            return jax.nn.relu(x), {}
        case "flatten":
            return x.reshape(len(x), -1), {}
    raise NotImplementedError(spec["type"])


def _loss_of_layers(workload: Workload, parameters: Tree, x: Any, y: Any, key: Any) -> tuple[Any, Tree]:
    statistics: Tree = {}
    for index, spec in enumerate(workload.layers):
        own = {key.partition(".")[2]: w for key, w in parameters.items() if key.startswith(f"{index}.")}
        x, new = _apply(spec, own, x)
        statistics |= {f"{index}.{key}": value for key, value in new.items()}
    return optax.softmax_cross_entropy_with_integer_labels(x, y).mean(), statistics


def _without_statistics(loss: Callable[..., Any]) -> Any:
    return lambda *given: (loss(*given), {})


def _numbered(step: Callable[..., Any], data: Any, state: Any, number: Any, batches: Any) -> tuple[Any, ...]:
    """The count stays on the device, which saves a transfer each step."""
    return *step(data, state, batches[number]), number + 1


def _epoch(step: Callable[..., Any], data: Any, state: Any, batches: Any) -> tuple[Any, Any]:
    return jax.lax.scan(functools.partial(step, data), state, batches)


class Engine:
    def load(
        self, workload: Workload, weights: dict[str, np.ndarray], x: np.ndarray, y: np.ndarray, also: Any
    ) -> list[str]:
        self.batch, self.data = workload.batch, (jnp.asarray(x), jnp.asarray(y))
        self.weights = {key: w.transpose(*range(2, w.ndim), 1, 0) if w.ndim > 1 else w for key, w in weights.items()}
        self.optimizer = (
            optax.adamw(LEARNING_RATE, weight_decay=workload.decay) if workload.decay else optax.adam(LEARNING_RATE)
        )
        self.rng = np.random.default_rng(0)

        ways = {"": functools.partial(_loss_of_layers, workload)}
        if isinstance(workload, Written):
            ways = {
                way: _without_statistics(loss) for way, loss in in_jax.ways(workload.model, workload.options).items()
            }
        self.runners = {}
        for way, loss_of in ways.items():
            step = functools.partial(self._step, loss_of)
            self.runners[f"jit, {way}".rstrip(", ")] = jax.jit(
                functools.partial(_numbered, step), donate_argnums=(1, 2)
            )
            # XLA runs convolutions inside a loop many times slower, which would only add minutes to the benchmark.
            if x.ndim != 4:
                self.runners[f"jit and scan, {way}".rstrip(", ")] = jax.jit(
                    functools.partial(_epoch, step), donate_argnums=1
                )
        return list(self.runners)

    def _step(self, loss_of: Callable[..., Any], data: Any, state: Any, rows: Any) -> tuple[Any, Any]:
        parameters, running, moments = state
        key = jax.random.fold_in(jax.random.key(0), moments[0].count)
        (loss, new), gradients = jax.value_and_grad(loss_of, has_aux=True)(
            parameters, data[0][rows], data[1][rows], key
        )
        changes, moments = self.optimizer.update(gradients, moments, parameters)
        running = {key: 0.9 * running[key] + 0.1 * new[key] for key in running}
        return (optax.apply_updates(parameters, changes), running, moments), loss

    def _fresh_state(self) -> Any:
        arrays = {key: jnp.array(value) for key, value in self.weights.items()}
        running = {key: arrays.pop(key) for key in list(arrays) if "running" in key}
        return jax.block_until_ready((arrays, running, self.optimizer.init(arrays)))

    def _run(self, variant: str, state: Any, order: np.ndarray) -> tuple[Any, Any]:
        batches = jnp.asarray(order.reshape(-1, self.batch))
        if "scan" in variant:
            return self.runners[variant](self.data, state, batches)
        losses, number = [], jnp.zeros((), int)
        for _ in range(len(batches)):
            state, loss, number = self.runners[variant](self.data, state, number, batches)
            losses.append(loss)
        return state, losses

    def first_losses(self, variant: str, steps: int) -> list[float]:
        return list(map(float, self._run(variant, self._fresh_state(), np.arange(steps * self.batch))[1]))

    def time_epochs(self, variant: str, epochs: int) -> float:
        state, began = self._fresh_state(), time.perf_counter()
        for _ in range(epochs):
            state, _ = self._run(variant, state, self.rng.permutation(len(self.data[1])))
        jax.block_until_ready(state)
        return time.perf_counter() - began
