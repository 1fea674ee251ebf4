"""The layers and optimizers that `jitnet bench layers` times, and their sizes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jitnet.benchmarks.harness.workloads import Spec

import jitnet as jn
from jitnet.layers.activations import Activation, Identity
from jitnet.layers.base import LAYERS
from jitnet.networks.internals import internals_of
from jitnet.training.optim.base import OPTIMIZERS


@dataclass(frozen=True)
class Piece:
    """Layers in a row on `inputs` arrays of `shape`, the batch included; or, with `optimizer`, its step on them."""

    layers: list[Spec]
    shape: tuple[int, ...]
    inputs: int = 1
    optimizer: Spec | None = None
    rectifies_inputs: bool = False

    def network(self) -> jn.Network:
        inputs = [jn.Input(self.shape[1:]) for _ in range(self.inputs)]
        node: Any = [jn.ReLU()(x) for x in inputs] if self.rectifies_inputs else inputs
        for spec in self.layers:
            node = jn.create_layer(spec["type"], **{key: spec[key] for key in spec if key != "type"})(node)
        return jn.Graph(inputs, node, seed=0)

    def arrays(self, net: jn.Network) -> tuple[list[np.ndarray], np.ndarray]:
        """The inputs, and a gradient for the output."""
        rng, limit = np.random.default_rng(0), internals_of(net).index_limits[0]
        inputs = [
            rng.integers(limit, size=self.shape).astype(np.float32)
            if limit
            else rng.standard_normal(self.shape, np.float32)
            for _ in range(self.inputs)
        ]
        return inputs, rng.standard_normal((self.shape[0], *internals_of(net).output_shapes[0]), np.float32)


def _piece(kind: str, shape: tuple[int, ...], inputs: int = 1, /, **options: Any) -> Piece:
    return Piece([{"type": kind, **options}], shape, inputs)


_VALUES = (1, 25088)
_PHOTOS = (5, 256, 256, 3)
_MAPS = {1: (32, 256, 32), 2: (32, 28, 28, 32), 3: (8, 12, 12, 12, 16)}

_LAYERS = {
    "dense 25088 → 4096, batch 1": _piece("dense", _VALUES, units=4096),
    "dense 784 → 256, batch 128": _piece("dense", (128, 784), units=256),
    "conv2d 3 → 3 on photos": _piece("conv2d", _PHOTOS, filters=3, kernel_size=3),
    "conv_transpose2d 3 → 3 on photos": _piece("conv_transpose2d", _PHOTOS, filters=3, kernel_size=3),
    "max_pool2d 3, stride 1, on photos": _piece("max_pool2d", _PHOTOS, size=3, stride=1),
    "avg_pool2d 3, stride 1, on photos": _piece("avg_pool2d", _PHOTOS, size=3, stride=1),
    "avg_pool1d 512, stride 2": _piece("avg_pool1d", (4, 2048, 32), size=512, stride=2),
    "conv2d depthwise": _piece("conv2d", _MAPS[2], filters=32, kernel_size=3, padding=1, groups=32),
    **{f"conv{n}d": _piece(f"conv{n}d", shape, filters=32, kernel_size=3, padding=1) for n, shape in _MAPS.items()},
    **{
        f"conv_transpose{n}d": _piece(f"conv_transpose{n}d", shape, filters=16, kernel_size=4, stride=2, padding=1)
        for n, shape in _MAPS.items()
    },
    **{
        f"{kind}{n}d": _piece(f"{kind}{n}d", shape, size=2)
        for kind in ("max_pool", "avg_pool", "avg_unpool")
        for n, shape in _MAPS.items()
    },
    **{
        f"max_unpool{n}d with its pooling": Piece(
            [{"type": f"max_pool{n}d", "size": 2}, {"type": f"max_unpool{n}d"}], shape
        )
        for n, shape in _MAPS.items()
    },
    **{kind: _piece(kind, _MAPS[2]) for kind in ("upsample", "global_avg_pool", "batch_norm")},
    **{kind: _piece(kind, _MAPS[2]) for kind in ("global_max_pool", "instance_norm", "prelu")},
    **{kind: _piece(kind, _MAPS[2], size=5) for kind in ("adaptive_avg_pool", "adaptive_max_pool")},
    "upsample bilinear": _piece("upsample", _MAPS[2], mode="bilinear"),
    "group_norm": _piece("group_norm", _MAPS[2], groups=8),
    "channel_dropout": _piece("channel_dropout", (64, 10, 10, 128), rate=0.2),
    "pad by reflecting": _piece("pad", _MAPS[2], padding=2, mode="reflect"),
    "multi_head_attention": _piece("multi_head_attention", (8, 256, 128), heads=4, causal=True),
    "transformer_block": _piece("transformer_block", (8, 128, 128), heads=4, hidden=512),
    "position_embedding": _piece("position_embedding", (32, 64, 128), length=64),
    "unembedding with its embedding": Piece(
        [{"type": "embedding", "vocabulary": 1000, "size": 64}, {"type": "unembedding"}], (32, 20)
    ),
    "rms_norm": _piece("rms_norm", (32, 64, 256)),
    **{kind: _piece(kind, _MAPS[2], 2) for kind in ("add", "multiply", "concat")},
    # PyTorch's backward pass of a concatenation makes views, which leaves the work to the layers before it.
    "concat of two ReLUs": Piece([{"type": "concat"}], _MAPS[2], 2, rectifies_inputs=True),
    **{kind: _piece(kind, (32, 50, 32), units=64, return_sequences=True) for kind in ("rnn", "gru", "lstm", "lru")},
    "bidirectional lstm": _piece("bidirectional", (32, 50, 32), layer={"type": "lstm", "units": 64}),
    "last_step": _piece("last_step", (32, 50, 32)),
    "standardize": _piece("standardize", _MAPS[2], mean=0.5, std=2),
    "one_hot": _piece("one_hot", (512, 50), sizes=[20] * 10),
    "augment": _piece("augment", (128, 32, 32, 3), flip=True, shift=4, cutout=8),
    "layer_norm": _piece("layer_norm", (32, 64, 256)),
    "embedding": _piece("embedding", (32, 100), vocabulary=10_000, size=64),
    "dropout": _piece("dropout", _VALUES, rate=0.5),
    **{
        name: _piece(name, _VALUES)
        for name in LAYERS.names()
        if issubclass(LAYERS[name], Activation) and LAYERS[name] is not Identity
    },
}

# A million parameters in eight arrays
_MODEL = [{"type": "dense", "units": 512}] * 4
_OPTIMIZERS: dict[str, Spec] = {name: {"type": name} for name in OPTIMIZERS.names()}
_OPTIMIZERS["sgd with momentum"] = {"type": "sgd", "momentum": 0.9}

PIECES = _LAYERS | {f"{name} step": Piece(_MODEL, (8, 512), optimizer=spec) for name, spec in _OPTIMIZERS.items()}
