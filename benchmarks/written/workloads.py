"""The sizes, the data and the losses of the written models."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jitnet.benchmarks.harness.workloads import CLASSES, LEARNING_RATE, Workload
from jitnet.benchmarks.written import in_jitnet
from jitnet.benchmarks.written.edges import FEATURES, NODES

import jitnet as jn
from jitnet.networks.internals import internals_of


@dataclass(frozen=True)
class Written(Workload):
    """`model` names a class in each engine's file, which takes the `options`."""

    model: str
    summary: str
    options: tuple[int, ...] = ()

    @property
    def decay(self) -> float:
        return 0.1 * (self.model == "Gpt")

    def network(self, **options: Any) -> jn.Network:
        x = jn.Input(self.input_shape)
        net = jn.Graph(x, getattr(in_jitnet, self.model)(*self.options)(x), **{"seed": 0, **options})
        if self.model == "Vae":  # each engine draws its own noise, which must start faint for their losses to agree
            net.load_state_dict({"encoder.1.bias": np.repeat([0.0, -12.0], 20)}, strict=False)
        return net

    def trainer(self, net: jn.Network, **options: Any) -> jn.Trainer:
        losses = {"Vae": in_jitnet.elbo, "Pinn": in_jitnet.squared, "Autoencoder": "mse"}
        loss: Any = losses.get(self.model, "cross_entropy")
        return jn.Trainer(net, loss, jn.Adam(LEARNING_RATE, decoupled_decay=self.decay), **options)

    def multiply_adds(self) -> int:
        """Roughly: two products go back for each that goes forward."""
        nodes = internals_of(self.network()).timeline.nodes
        return 3 * self.batch * sum(node.op.multiply_adds(node) for node in nodes if node.op)

    def describe(self) -> str:
        return self.summary

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        rng, shape = np.random.default_rng(0), (self.batch * self.batches, *self.input_shape)
        match self.model:
            case "Vae" | "Autoencoder":
                images = rng.random(shape, np.float32) ** 4
                return images, images
            case "Pinn":  # with a source term, since u = 0 would otherwise solve it
                points = 2 * rng.random(shape, np.float32) - 1
                return points, np.sin(3 * points[:, 1]) * points[:, 0]
            case "Gpt":  # a random walk over the tokens
                walk = rng.integers(4, size=(shape[0], shape[1] + 1)).cumsum(1) % self.options[0]
                return np.ascontiguousarray(walk[:, :-1]), np.ascontiguousarray(walk[:, 1:])
            case "GraphNetwork":  # bags of words
                return (rng.random(shape) < 0.013).astype(np.float32), rng.integers(CLASSES, size=shape[:2])
            case "Sparse":
                return rng.integers(self.options[0], size=shape), rng.integers(CLASSES, size=shape[0])
        return super().data()


def gpt(tokens: int, steps: int, blocks: int, width: int, heads: int, hidden: int, batch: int) -> Written:
    summary = f"{steps} of {tokens} tokens → {blocks} blocks of {width}, {heads} heads, hidden {hidden}"
    return Written([], (steps,), batch, 8, "Gpt", summary, (tokens, steps, blocks, width, heads, hidden))


WRITTEN = {
    "gpt": gpt(65, 64, 4, 128, 4, 512, batch=12),
    "vae": Written([], (784,), 128, 32, "Vae", "784 → 400 → 2 × 20 → 400 → 784, with noise and the KL term"),
    "pinn": Written([], (2,), 256, 64, "Pinn", "2 → 32 → 32 → 32 → 1, tanh; the residual u_t + u u_x − 0.01 u_xx"),
    "residual": Written(
        [], (32, 32, 3), 64, 4, "Residual", "32 × 32 × 3 → blocks of 32 and 64, GroupNorm, squeeze-excite"
    ),
    **{
        f"sparse-{name}": Written([], (8,), 512, 128, "Sparse", f"8 rows of {rows:,} × 32 → 64, 10", (rows,))
        for name, rows in (("150k", 150_000), ("1.5m", 1_500_000))
    },
}
RESEARCH = {
    "cell": Written([], (200, 16), 32, 8, "Cell", "200 × 16 → a minimal gated unit of 64, 10", (64,)),
    "spiking": Written([], (200, 32), 32, 8, "Spiking", "200 × 32 → 128 recurrent leaky neurons, 10", (128,)),
    "ode": Written([], (4,), 32, 8, "Ode", "50 steps of RK4 through 4 → 64 → 64 → 4 with tanh, 10", (50,)),
    "written-gru": Written([], (100, 8), 32, 32, "WrittenGru", "the gru workload, in ops.scan", (64,)),
    "graph": Written([], (NODES, FEATURES), 1, 4, "GraphNetwork", "2,708 nodes × 1,433 → graph convolutions of 16, 10"),
}
