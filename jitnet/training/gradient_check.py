"""Backward passes against finite differences."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jitnet.core.errors import GradientError
from jitnet.data.arrays import as_numbers, one_for_each
from jitnet.engine.mirrors import on_host
from jitnet.ir.nodes import DType
from jitnet.networks.internals import internals_of
from jitnet.networks.network import Network, one_or_list, require_network
from jitnet.training.losses.functions import FunctionLoss, as_loss
from jitnet.training.optim.built_in import SGD
from jitnet.training.trainer import Trainer

_STEP = 1e-6
_STEPS_IN_TIME = 12


def check_gradients(
    net: Network,
    x: Any = None,
    y: Any = None,
    *,
    lengths: Any = None,
    loss: Any = None,
    tolerance: float = 1e-5,
    probes: int = 20,
) -> dict[str, float]:
    """Compare a network's gradients with central differences, in training mode, on a float64 copy.

    Args:
        x: A small batch; by default three random samples.
        lengths: Of its sequences, if it is padded.
        y: Targets for `loss`.
        loss: A loss, its name or a function, to check it too. By default the output is weighted at random and summed.
        tolerance: The largest error allowed, relative to the size of the array's gradient.
        probes: How many values of each array are nudged.

    Returns:
        The error for each parameter and input. Raises `GradientError` if any is above the tolerance.
    """
    rng = np.random.default_rng(0)
    twin = require_network(net).astype("float64")
    kinds = zip(internals_of(twin).index_limits, internals_of(twin).timeline.inputs, strict=True)
    limits = [limit or (None if node.dtype is DType.FLOAT else 2) for limit, node in kinds]  # of whole numbers
    if x is None:
        shapes = [[size or _STEPS_IN_TIME for size in shape] for shape in internals_of(twin).input_shapes]
        inputs = [
            rng.integers(limit, size=(3, *shape)) if limit else rng.normal(size=(3, *shape))
            for shape, limit in zip(shapes, limits, strict=True)
        ]
    else:
        inputs = [
            np.array(as_numbers(*each), None if limit else np.float64)
            for each, limit in zip(one_for_each("x", x, len(limits), "inputs"), limits, strict=True)
        ]
    example = twin.predict(one_or_list(inputs), lengths=lengths)
    weights = [
        rng.normal(size=output.shape)
        for output in (example if len(internals_of(twin).output_shapes) > 1 else [example])
    ]
    loss, random_state = loss and as_loss(loss), internals_of(twin).random_state

    # A function is part of a trainer's plan, which gives no gradients for the inputs.
    trainer = Trainer(twin, loss, SGD(0.0)) if isinstance(loss, FunctionLoss) else None

    def value_and_gradient() -> tuple[float, Any]:
        internals_of(twin).random_state = random_state  # the same dropout every time
        if trainer:
            return trainer.step(one_or_list(inputs), y, lengths=lengths), None
        output = twin.forward(one_or_list(inputs), training=True, lengths=lengths)
        if loss is not None:
            return loss.value_and_grad(output, y)
        outputs = output if len(weights) > 1 else [output]
        return sum(map(np.vdot, outputs, weights)), one_or_list(weights)

    dout = value_and_gradient()[1]
    dx: Any = [] if trainer else twin.backward(dout)
    pairs = {key: (each.value, each.gradient.copy()) for key, each in twin._learned().items() if each.trainable}
    for index, (array, gradient) in enumerate(zip(inputs, dx if trainer or len(inputs) > 1 else [dx], strict=False)):
        if limits[index] is None:
            pairs[f"input[{index}]" if len(inputs) > 1 else "input"] = (array, gradient)
    errors = {key: _error(lambda: value_and_gradient()[0], *pair, rng, probes) for key, pair in pairs.items()}
    wrong = ", ".join(f"{key} ({error:.1e})" for key, error in errors.items() if not error <= tolerance)
    if wrong:
        raise GradientError(
            f"These gradients differ from finite differences by more than {tolerance:g}: {wrong}. "
            "The fault is in the last layer listed or in one after it."
        )
    return errors


def _error(
    value: Callable[[], float], array: np.ndarray, gradient: np.ndarray, rng: np.random.Generator, probes: int
) -> float:
    centre, worst = value(), 0.0
    rounding = 1e-8 * max(abs(centre), 1.0)  # what float64 leaves in a difference quotient, with a margin
    for cell in rng.choice(array.size, min(probes, array.size), replace=False):
        original, slopes = array.flat[cell], []
        for step in (_STEP, -_STEP):
            on_host(array).flat[cell] = original + step
            slopes.append((value() - centre) / step)
        on_host(array).flat[cell] = original
        # At a kink, such as ReLU's, anything between the two one-sided slopes is right.
        miss = np.abs(gradient.flat[cell] - np.mean(slopes)) - abs(slopes[0] - slopes[1]) / 2 - rounding
        worst = np.maximum(worst, miss / max(np.abs(gradient).max(), *map(abs, slopes), rounding))
    return float(worst)
