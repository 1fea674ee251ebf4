"""`jitnet warmup`: small models that between them call every built-in kernel."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from jitnet.benchmarks.cases import OWN_FORMULAS, cases

import jitnet as jn
from jitnet.core.threads import using_threads
from jitnet.engine.rounding import rounding_tile
from jitnet.kernels.behind_pooling import MOST_PIECES, MOST_VECTORS, InputSums, WeightSums
from jitnet.kernels.finishing import ACTIVATIONS, Finish
from jitnet.kernels.tiles.float import CopyColumns
from jitnet.kernels.winograd_transforms import FILTER, INPUT, OUTPUT, Transform
from jitnet.pretrained.bert import Architecture, Bert
from jitnet.products.winograd import PATCH_SIDES

_FLOAT32 = np.dtype(np.float32)


def _routines() -> None:
    """Which of these a model needs depends on its sizes."""
    for (kernel, _), sides in PATCH_SIDES.items():
        for side, role, is_forward in itertools.product(sides, (INPUT, FILTER, OUTPUT), (True, False)):
            Transform.address(_FLOAT32, side, kernel, role, is_forward)
    for routine, pieces in itertools.product((InputSums, WeightSums), range(1, MOST_PIECES + 1)):
        for vectors in range(1, MOST_VECTORS // pieces + 1):
            routine.address(_FLOAT32, pieces, vectors)
    CopyColumns.address(_FLOAT32)
    for activation, has_residual in itertools.product(range(len(ACTIVATIONS)), (0, 1)):
        Finish.address(_FLOAT32, activation, has_residual)
    rounding_tile()


def _use(layers: list[Any], shape: tuple[int, ...], batch: int, dtype: str = "float32") -> None:
    net = jn.Sequential([*layers, "flatten", jn.Dense(3)], shape, seed=0)
    x, y = np.ones((batch, *shape), dtype), np.zeros(batch, int)
    with using_threads(2):
        jn.Trainer(net).fit(x, y, batch_size=batch, validation=(x, y), progress=False)
        net.predict(x[:1])


def _transpose() -> None:
    x = jn.Input((16, 16))
    jn.Graph(x, jn.ops.swapaxes(x, 1, 2)).predict(np.ones((2, 16, 16)))


def _encode() -> None:
    ids, offsets = jn.Input((4,), "int64"), jn.Input((1,))
    net = jn.Graph([ids, offsets], Bert(Architecture(9, 9, 2, 256, 1, 4, 256, "gelu", 1e-5, 0, 0, True))(ids, offsets))
    with using_threads(2):
        for tokens, precision in itertools.product((8, 512), ("full", "int8")):
            net.predict([np.ones((tokens, 4), int), np.zeros((tokens, 1))], batch_size=tokens, precision=precision)


def steps() -> list[Callable[[], object]]:
    """The comparisons of the two devices reach the kernels that they share. The rest are for the CPU's own."""
    shared = [functools.partial(case, "cpu") for name, case in cases(small=True).items() if name != OWN_FORMULAS]
    first, pool = {"type": "conv2d", "filters": 32, "kernel_size": 3, "padding": 1}, {"type": "max_pool2d", "size": 2}
    models: list[tuple[Any, ...]] = [
        ([first, pool, first, pool, first, "batch_norm", pool], (32, 32, 1), 8),
        *(([first, first], (side, side, 32), 4) for side in (8, 32)),
        ([first | {"type": "conv3d"}] * 2, (4, 8, 8, 32), 4),
        ([{"type": "dense", "units": 300}] * 2, (300,), 16),
        *(([], (4,), 8, dtype) for dtype in ("float64", "uint8", "int8", "int16", "uint16", "int32", "int64")),
        *(([{"type": cell, "units": 4}], (3, 2), 8) for cell in ("rnn", "gru", "lstm")),
    ]
    return [*shared, *(functools.partial(_use, *model) for model in models), _transpose, _encode, _routines]
