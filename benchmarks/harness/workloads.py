"""The models of stock layers that `jitnet bench train` times. Each trains with cross-entropy and Adam, in float32."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

import jitnet as jn
from jitnet.networks.internals import internals_of
from jitnet.primitives.convolution import Conv
from jitnet.primitives.products import MatMul
from jitnet.primitives.recurrence import Recurrence

Spec = dict[str, Any]
CLASSES = 10
LEARNING_RATE = 1e-3
_PATCH = 4  # pixels


@dataclass(frozen=True)
class Workload:
    layers: list[Spec]
    input_shape: tuple[int, ...]
    batch: int
    batches: int  # in the data set

    @property
    def decay(self) -> float:
        """Above zero, the optimizer is AdamW."""
        return 0.0

    def network(self, **options: Any) -> jn.Network:
        return jn.Sequential(self.layers, self.input_shape, **{"seed": 0, **options})

    def trainer(self, net: jn.Network, **options: Any) -> jn.Trainer:
        return jn.Trainer(net, "cross_entropy", jn.Adam(LEARNING_RATE), **options)

    def multiply_adds(self) -> int:
        """In the products of one step, if they are done in the plain way. The input needs no gradient."""
        nodes = internals_of(self.network()).timeline.nodes
        first, *_ = products = [node for node in nodes if isinstance(node.op, MatMul | Conv | Recurrence)]
        total = 3 * sum(node.op.multiply_adds(node) for node in products)
        if isinstance(first.op, Recurrence):
            return self.batch * (total - self.input_shape[0] * math.prod(first.inputs[1].dims))
        return self.batch * (total - first.op.multiply_adds(first))

    def describe(self) -> str:
        def word(spec: Spec) -> str:
            if spec["type"] == "conv2d":
                return f"conv{spec['kernel_size']}{'/2' if spec['stride'] == 2 else ''} {spec['filters']}"
            words = {"dense": "", "batch_norm": "norm", "max_pool2d": "pool"}
            return f"{words.get(spec['type'], spec['type'])} {spec.get('units', '')}".strip()

        words = [word(spec) for spec in self.layers if spec not in (RELU, FLATTEN)]
        return f"{' × '.join(map(str, self.input_shape))} → {', '.join(words)}"

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        """Noise around a pattern for each class, so that there is something to learn."""
        rng = np.random.default_rng(0)
        y = rng.integers(CLASSES, size=self.batch * self.batches)
        if len(self.input_shape) == 3:
            return _pictures(rng, y, *self.input_shape), y
        return _around_patterns(rng, y, self.input_shape, 0.1), y


def _around_patterns(rng: np.random.Generator, y: np.ndarray, shape: tuple[int, ...], strength: float) -> np.ndarray:
    patterns = rng.standard_normal((CLASSES, *shape), np.float32)
    return rng.standard_normal((len(y), *shape), np.float32) + np.float32(strength) * patterns[y]


def _pictures(rng: np.random.Generator, y: np.ndarray, height: int, width: int, channels: int) -> np.ndarray:
    """Grainy patches on black, like Fashion-MNIST's. On plain noise most ReLUs die, which would flatter jitnet."""
    patches = _around_patterns(rng, y, (-(-height // _PATCH), -(-width // _PATCH), channels), 0.6)
    pictures = np.clip(patches / 2, 0, 1).repeat(_PATCH, 1).repeat(_PATCH, 2)[:, :height, :width]
    return pictures * (1 - rng.random(pictures.shape, np.float32) / 4)


RELU: Spec = {"type": "relu"}
POOL: Spec = {"type": "max_pool2d", "size": 2}
NORM: Spec = {"type": "batch_norm"}
FLATTEN: Spec = {"type": "flatten"}


def dense_layers(*hidden: int) -> list[Spec]:
    layers = [layer for units in hidden for layer in ({"type": "dense", "units": units}, RELU)]
    return [*layers, {"type": "dense", "units": CLASSES}]


def conv(filters: int, size: int, padding: int) -> Spec:
    return {"type": "conv2d", "filters": filters, "kernel_size": size, "stride": 1, "padding": padding}


def _vgg_block(filters: int) -> list[Spec]:
    return [*[conv(filters, 3, 1), NORM, RELU] * 2, POOL]


def _mobilenet(channels: int, *blocks: tuple[int, int]) -> list[Spec]:
    """A block of (filters, stride) is a depthwise convolution and a pointwise one (Howard et al., 2017)."""
    convolutions = [conv(channels, 3, 1)]
    for filters, stride in blocks:
        convolutions += [conv(channels, 3, 1) | {"groups": channels, "stride": stride}, conv(filters, 1, 0)]
        channels = filters
    layers = [layer for each in convolutions for layer in (each | {"bias": False}, NORM, RELU)]
    return [*layers, {"type": "global_avg_pool"}, *dense_layers()]


WORKLOADS = {
    "tabular": Workload(dense_layers(64, 64), (32,), 32, 512),
    "mlp": Workload(dense_layers(256, 128), (784,), 128, 64),
    "lenet": Workload(
        [conv(6, 5, 0), RELU, POOL, conv(16, 5, 0), RELU, POOL, FLATTEN, *dense_layers(120, 84)], (28, 28, 1), 128, 32
    ),
    "cnn": Workload(
        [conv(32, 3, 1), RELU, POOL, conv(64, 3, 1), RELU, POOL, FLATTEN, *dense_layers(128)], (28, 28, 1), 128, 8
    ),
    "vgg": Workload([*_vgg_block(32), *_vgg_block(64), *_vgg_block(128), FLATTEN, *dense_layers()], (32, 32, 3), 64, 4),
    "lstm": Workload([{"type": "lstm", "units": 128}, *dense_layers()], (28, 28), 64, 16),
    "gru": Workload([{"type": "gru", "units": 64}, *dense_layers()], (100, 8), 32, 32),
}
# Only some of the benchmarks time it.
DEPTHWISE = {"mobile": Workload(_mobilenet(32, (64, 1), (128, 2), (128, 1), (256, 2), (256, 1)), (32, 32, 3), 32, 3)}
