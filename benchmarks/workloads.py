"""The models that `jitnet bench train` times. Each trains with cross-entropy and Adam, in float32."""

from dataclasses import dataclass
from typing import Any

import numpy as np

Spec = dict[str, Any]
CLASSES = 10
LEARNING_RATE = 1e-3


@dataclass(frozen=True)
class Workload:
    layers: list[Spec]
    input_shape: tuple[int, ...]
    batch: int
    batches: int  # in the data set

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        """Noise with a faint pattern for each class, so that there is something to learn."""
        rng = np.random.default_rng(0)
        y = rng.integers(CLASSES, size=self.batch * self.batches)
        patterns = rng.standard_normal((CLASSES, *self.input_shape), np.float32)
        return rng.standard_normal((len(y), *self.input_shape), np.float32) + np.float32(0.1) * patterns[y], y


_RELU: Spec = {"type": "relu"}
_POOL: Spec = {"type": "max_pool2d", "size": 2}
_FLATTEN: Spec = {"type": "flatten"}


def _dense(*hidden: int) -> list[Spec]:
    layers = [layer for units in hidden for layer in ({"type": "dense", "units": units}, _RELU)]
    return [*layers, {"type": "dense", "units": CLASSES}]


def _conv(filters: int, size: int, padding: int) -> Spec:
    return {"type": "conv2d", "filters": filters, "kernel_size": size, "padding": padding}


def _vgg_block(filters: int) -> list[Spec]:
    return [*[_conv(filters, 3, 1), {"type": "batch_norm"}, _RELU] * 2, _POOL]


WORKLOADS = {
    "tabular": Workload(_dense(64, 64), (32,), 32, 512),
    "mlp": Workload(_dense(256, 128), (784,), 128, 64),
    "lenet": Workload(
        [_conv(6, 5, 0), _RELU, _POOL, _conv(16, 5, 0), _RELU, _POOL, _FLATTEN, *_dense(120, 84)], (28, 28, 1), 128, 32
    ),
    "cnn": Workload(
        [_conv(32, 3, 1), _RELU, _POOL, _conv(64, 3, 1), _RELU, _POOL, _FLATTEN, *_dense(128)], (28, 28, 1), 128, 8
    ),
    "vgg": Workload([*_vgg_block(32), *_vgg_block(64), *_vgg_block(128), _FLATTEN, *_dense()], (32, 32, 3), 64, 4),
    "lstm": Workload([{"type": "lstm", "units": 128}, *_dense()], (28, 28), 64, 16),
    "gru": Workload([{"type": "gru", "units": 64}, *_dense()], (100, 8), 32, 32),
}
