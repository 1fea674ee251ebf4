"""A forecast's graph: smoothing, mixed with a linear path and with layers that see each window scaled by itself."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jitnet import ops
from jitnet.ir.nodes import Input, Node
from jitnet.layers.custom_parameter import Parameter
from jitnet.layers.linear import Dense
from jitnet.layers.module import Module
from jitnet.networks.graph import Graph
from jitnet.networks.network import Network
from jitnet.runs.forecasts.scaling import around_level
from jitnet.runs.forecasts.smoothing import smoothed
from jitnet.runs.recipe import SeriesInputs
from jitnet.runs.tables.network import hidden_layers, squashed

LEVELS = np.array([0.5, 0.1, 0.9])  # of the prediction, p10 and p90
_STEP_FEATURES, _STEP_UNITS = 4, 16


class Mixture(NamedTuple):
    """How the parts of a forecast are weighted."""

    learned: float = 0.0  # the share of the linear path with the layers' correction, beside the smoothing's
    layers: float = 0.0  # the share of that correction
    band_learned: float = 0.0  # the same two for the band
    band_layers: float = 0.0
    reach: float = 1.0  # the factor on the learned band
    width: float = 1.0  # the factor on the whole band
    slow: float = 1.0  # the factor on the slow movers' expected values

    @property
    def uses_linear(self) -> bool:
        return self.learned > 0 or self.band_learned > 0

    @property
    def uses_layers(self) -> bool:
        return self.learned * self.layers > 0 or self.band_learned * self.band_layers > 0

    def describe(self) -> str:
        shares = 1 - self.learned, self.learned * (1 - self.layers), self.learned * self.layers
        names = "exponential smoothing and Theta", "ridge regression", "the network"
        return "Forecast: " + ", ".join(
            f"{share:.0%} {name}" for share, name in zip(shares, names, strict=True) if share
        )


class _Forecaster(Module):
    """Its output is (steps, 3). Shifting and scaling the target does the same to it.

    `shares` says how much of the layers' output is taken, for the prediction and for the band. `reach` is the band's
    width at each step, before the layers have their say. Without `options` it has no layers.
    """

    def __init__(self, inputs: SeriesInputs, options: Mapping[str, Any] | None, linear: np.ndarray) -> None:
        self.inputs, self.options = inputs, options
        self.linear = Parameter(linear.shape, linear, learned=False)
        self.shares, self.reach = Parameter(2, 1.0, learned=False), Parameter(inputs.steps, 1.0, learned=False)

    def forward(self, x: Node) -> Node:
        inputs = self.inputs
        level, window, spread = around_level(x[:, : inputs.window], inputs.season, 1e-18)
        # Errors are about the size of the changes over a season, which may be far less than the spread.
        changes = window[:, inputs.season :] - window[:, : -inputs.season]
        noise, linear = (
            ops.mean(ops.abs(changes), 1, keepdims=True) + spread / 100,
            ops.concatenate([window, x[:, inputs.window, None]], 1) @ self.linear,
        )
        if self.options is None:
            y = ops.zeros_like(linear)[..., None] * np.zeros(3)
            return self._with_band(level + linear, noise, y)
        last_season = window[:, inputs.window - inputs.season + np.arange(inputs.steps) % inputs.season]
        seen = [
            window / spread,
            squashed(changes / noise) / 2,
            squashed((linear - last_season) / noise) / 2,
            noise / spread,
        ]
        recent, known = self._covariates(x)
        seen += recent
        if inputs.cycles:
            seen.append(x[:, -2 * len(inputs.cycles) :])
        h = hidden_layers(ops.concatenate(seen, 1), self.options)
        y = ops.reshape(Dense(3 * inputs.steps, init="zeros", name="head")(h), (-1, inputs.steps, 3))
        if known is not None:  # whose effect is much the same at every step, and so is learned once for all
            state = ops.reshape(
                Dense(_STEP_FEATURES * inputs.steps, name="state")(h), (-1, inputs.steps, _STEP_FEATURES)
            )
            mixed = Dense(_STEP_UNITS, activation="silu", name="mix")(ops.concatenate([known, state], -1))
            y = y + Dense(3, init="zeros", name="effect")(ops.concatenate([known, mixed], -1))
        return self._with_band(level + linear, noise, y)

    def _with_band(self, linear: Node, noise: Node, y: Node) -> Node:
        middle = (linear + self.shares[0] * noise * y[..., 0])[..., None]
        sides = (noise * self.reach)[..., None] * ops.softplus(self.shares[1] * y[..., 1:] + 1) * np.array([-1, 1])
        return ops.concatenate([middle, ops.stop_gradient(middle) + sides], -1)

    def _covariates(self, x: Node) -> tuple[list[Node], Node | None]:
        """What the layers see of them, and the known ones as (steps, features); each against its recent mean."""
        inputs, numbers = self.inputs, self.inputs.table.numbers[1:]
        count, known, start = (
            inputs.covariates,
            inputs.known_count,
            inputs.window + 1 + inputs.covariates * inputs.recent,
        )
        if not count:
            return [], None
        recent = ops.reshape(x[:, inputs.window + 1 : start], (-1, count, inputs.recent))
        mean, ones = ops.mean(recent, 2, keepdims=True), [1.0] * (count - len(numbers))
        usual = np.array([*(0 if each.relative else each.scale for each in numbers), *ones])[:, None]
        scale = usual + (usual == 0) * (ops.mean(ops.abs(recent), 2, keepdims=True) + 1e-9)
        seen = [ops.reshape(squashed((recent - mean) / scale), (-1, count * inputs.recent))]
        if not known:
            return seen, None
        ahead = ops.reshape(x[:, start : start + known * inputs.steps], (-1, known, inputs.steps))
        ahead = squashed((ahead - mean[:, -known:]) / scale[:, -known:])
        return [*seen, ops.reshape(ahead, (-1, known * inputs.steps))], ops.swapaxes(ahead, 1, 2)


def network(
    inputs: SeriesInputs, options: Mapping[str, Any] | None, linear: np.ndarray, settings: Mapping[str, Any]
) -> Graph:
    x = Input((inputs.width,))
    return Graph(x, _Forecaster(inputs, options, linear)(x), **settings)


def set_values(net: Network, **values: Any) -> None:
    net.load_state_dict({key: np.asarray(value, float) for key, value in values.items()}, strict=False)


def whole(inputs: SeriesInputs, net: Network | None, mixture: Mixture, settings: Mapping[str, Any]) -> Network:
    """The model that is saved. `net` is one that `network` made, and it is changed."""
    if net:
        reach = net.state_dict()["reach"] * mixture.reach * (1 if inputs.lags else mixture.width)
        set_values(net, shares=(mixture.layers, mixture.band_layers), reach=reach)
    if net and not inputs.lags:
        return net
    own, _, is_final = smoothed(x := Input((inputs.width,)), inputs, mixture.slow)
    middle, sides = own[..., :1], own[..., 1:] - own[..., :1]
    if net:
        learned = net.copy()(x[:, inputs.window - inputs.learned_window : -2])
        middle = middle + mixture.learned * (learned[..., :1] - middle)
        sides = sides + mixture.band_learned * (learned[..., 1:] - learned[..., :1] - sides)
    mixed = ops.concatenate([middle, middle + mixture.width * sides], -1)
    return Graph(x, ops.where(is_final[..., None], own, mixed), **settings)


def as_targets(y: np.ndarray) -> np.ndarray:
    """For `pinball`: each value beside whether it is there."""
    return np.stack([np.nan_to_num(y), ~np.isnan(y)], -1)


def pinball(outputs: Node, targets: Node) -> Node:
    errors = targets[..., :1] - outputs
    return ops.mean(ops.maximum(errors * LEVELS, errors * (LEVELS - 1)) * targets[..., 1:], (1, 2))
