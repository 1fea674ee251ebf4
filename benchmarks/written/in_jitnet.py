"""As a user of jitnet would write them."""

from typing import Any

import numpy as np
from jitnet.benchmarks.written.edges import NODES, edges
from jitnet.benchmarks.written.solver import runge_kutta

import jitnet as jn
from jitnet import ops


class Vae(jn.Module):
    def __init__(self) -> None:
        self.encoder = [jn.Dense(400, activation="relu"), jn.Dense(40)]
        self.decoder = [jn.Dense(400, activation="relu"), jn.Dense(784)]

    def forward(self, x: Any) -> Any:
        for layer in self.encoder:
            x = layer(x)
        mean, log_var = x[:, :20], x[:, 20:]
        z = ops.if_training(mean + ops.random_normal_like(mean) * ops.exp(log_var / 2), mean)
        for layer in self.decoder:
            z = layer(z)
        return z, mean, log_var


class Autoencoder(jn.Module):
    def __init__(self, hidden: int, code: int) -> None:
        self.layers = [*(jn.Dense(units, activation="relu") for units in (hidden, code, hidden)), jn.Dense(784)]

    def forward(self, x: Any) -> Any:
        for layer in self.layers:
            x = layer(x)
        return x


def elbo(outputs: Any, target: Any) -> Any:
    logits, mean, log_var = outputs
    spread = ops.sum(ops.exp(log_var) + mean**2 - 1 - log_var, axis=1) / 2
    return ops.sum(ops.softplus(logits) - target * logits, axis=1) + spread


class Pinn(jn.Module):
    """Gives the residual of Burgers' equation at points (t, x)."""

    def __init__(self) -> None:
        self.layers = [*(jn.Dense(32, activation="tanh") for _ in range(3)), jn.Dense(1)]

    def forward(self, points: Any) -> Any:
        u = points
        for layer in self.layers:
            u = layer(u)
        slopes = ops.grad(u, points)
        curvature = ops.grad(slopes[:, 1], points)
        return slopes[:, 0] + u[:, 0] * slopes[:, 1] - 0.01 * curvature[:, 1]


def squared(residual: Any, target: Any) -> Any:
    return ops.mean((residual - target) ** 2)


class Block(jn.Module):
    def __init__(self, channels: int) -> None:
        self.convs = [jn.Conv2D(channels, 3, padding=1, bias=False) for _ in range(2)]
        self.norms = [jn.GroupNorm(8) for _ in range(2)]
        self.squeeze, self.excite = jn.Dense(channels // 4, activation="relu"), jn.Dense(channels, activation="sigmoid")

    def forward(self, x: Any) -> Any:
        y = ops.relu(self.norms[0](self.convs[0](x)))
        y = self.norms[1](self.convs[1](y))
        gate = self.excite(self.squeeze(ops.mean(y, axis=(1, 2))))
        return ops.relu(x + y * gate[:, None, None])


class Residual(jn.Module):
    def __init__(self) -> None:
        self.stems = [jn.Conv2D(32, 3, padding=1), jn.Conv2D(64, 3, stride=2, padding=1)]
        self.blocks, self.head = [Block(32), Block(64)], jn.Dense(10)

    def forward(self, x: Any) -> Any:
        for stem, block in zip(self.stems, self.blocks, strict=True):
            x = block(ops.relu(stem(x)))
        return self.head(ops.mean(x, axis=(1, 2)))


class Sparse(jn.Module):
    def __init__(self, rows: int) -> None:
        self.table = jn.Embedding(rows, 32, sparse=True)
        self.hidden, self.head = jn.Dense(64, activation="relu"), jn.Dense(10)

    def forward(self, ids: Any) -> Any:
        return self.head(self.hidden(ops.reshape(self.table(ids), (-1, 8 * 32))))


class Gpt(jn.Module):
    def __init__(self, tokens: int, steps: int, blocks: int, width: int, heads: int, hidden: int) -> None:
        self.tokens, self.places = jn.Embedding(tokens, width, init=0.02), jn.PositionEmbedding(steps)
        self.blocks = [jn.TransformerBlock(heads, hidden, causal=True) for _ in range(blocks)]
        self.norm, self.head = jn.LayerNorm(), jn.Unembedding(self.tokens)

    def forward(self, ids: Any) -> Any:
        x = self.places(self.tokens(ids))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


class Cell(jn.Module):
    """The minimal gated unit of Zhou et al. (2016)."""

    def __init__(self, units: int) -> None:
        self.inputs, self.gate, self.update = (jn.Dense(size, bias=False) for size in (2 * units, units, units))
        self.head = jn.Dense(10)

    def forward(self, x: Any) -> Any:
        def step(h: Any, projected: Any) -> Any:
            for_gate, for_update = ops.split(projected, 2, axis=-1)
            f = ops.sigmoid(for_gate + self.gate(h))
            return (1 - f) * h + f * ops.tanh(for_update + self.update(f * h)), None

        projected = self.inputs(x)
        return self.head(ops.scan(step, ops.zeros_like(projected[:, 0, : self.gate.units]), projected)[0])


class Spiking(jn.Module):
    """Recurrent leaky integrate-and-fire neurons, which are read by their rates."""

    def __init__(self, units: int) -> None:
        self.inputs, self.recurrent, self.head = jn.Dense(units), jn.Dense(units, bias=False), jn.Dense(10)

    def forward(self, x: Any) -> Any:
        def step(state: Any, current: Any) -> Any:
            voltage, spikes = state
            voltage = 0.9 * voltage + current + self.recurrent(spikes) - spikes
            surrogate = ops.sigmoid(4 * (voltage - 1))
            spikes = surrogate + ops.stop_gradient((voltage > 1) - surrogate)
            return (voltage, spikes), spikes

        currents = self.inputs(x)
        rest = ops.zeros_like(currents[:, 0])
        return self.head(ops.mean(ops.scan(step, (rest, rest), currents)[1], axis=1))


class Ode(jn.Module):
    """A neural ODE from time 0 to 1, by the classical Runge-Kutta method."""

    def __init__(self, steps: int) -> None:
        self.steps, self.head = steps, jn.Dense(10)
        self.layers = [jn.Dense(64, activation="tanh"), jn.Dense(64, activation="tanh"), jn.Dense(4)]

    def slope(self, y: Any) -> Any:
        for layer in self.layers:
            y = layer(y)
        return y

    def forward(self, start: Any) -> Any:
        return self.head(
            ops.scan(lambda y, _: (runge_kutta(self.slope, y, 1 / self.steps), None), start, length=self.steps)[0]
        )


class WrittenGru(jn.Module):
    """The built-in GRU's equations."""

    def __init__(self, units: int) -> None:
        self.inputs, self.state, self.head = jn.Dense(3 * units), jn.Dense(3 * units), jn.Dense(10)

    def forward(self, x: Any) -> Any:
        def step(h: Any, x: Any) -> Any:
            given, own = ops.split(self.inputs(x), 3, axis=-1), ops.split(self.state(h), 3, axis=-1)
            reset, update = ops.sigmoid(given[0] + own[0]), ops.sigmoid(given[1] + own[1])
            candidate = ops.tanh(given[2] + reset * own[2])
            return candidate + update * (h - candidate), None

        return self.head(ops.scan(step, np.zeros(self.state.units // 3), x)[0])


class GraphNetwork(jn.Module):
    def __init__(self) -> None:
        self.layers = [jn.Dense(16), jn.Dense(10)]

    def forward(self, x: Any) -> Any:
        sources, targets, weights = edges()
        for layer in self.layers:
            y = ops.segment_sum(layer(x)[:, sources] * weights, targets, NODES, axis=1)
            x = ops.relu(y)
        return y
