"""Losses of one output value against its target, each with its derivative by the output."""

from collections.abc import Callable
from dataclasses import dataclass

from jitnet.core.compile import formula
from jitnet.formulas.math import Scalar, clip, exp, sigmoid, sign, softplus


@dataclass(frozen=True)
class LossFormula:
    function: Callable[..., Scalar]
    derivative: Callable[..., Scalar]


def with_derivative(derivative: Callable[..., Scalar]) -> Callable[[Callable[..., Scalar]], LossFormula]:
    return lambda function: LossFormula(formula(function), formula(derivative))


@with_derivative(lambda output, target: 2 * (output - target))
def squared_error(output: Scalar, target: Scalar) -> Scalar:
    return (output - target) * (output - target)


@with_derivative(lambda output, target: sign(output - target))
def absolute_error(output: Scalar, target: Scalar) -> Scalar:
    return abs(output - target)


@with_derivative(lambda output, target, delta: clip(output - target, -delta, delta))
def huber(output: Scalar, target: Scalar, delta: Scalar) -> Scalar:
    error = abs(output - target)
    return 0.5 * error * error if error < delta else delta * (error - 0.5 * delta)


@with_derivative(lambda logit, target: sigmoid(logit) - target)
def binary_cross_entropy(logit: Scalar, target: Scalar) -> Scalar:
    # log(1 + exp(z)) − t z, arranged so that a confident right answer does not cancel
    return softplus(-abs(logit)) + logit * (1 - target if logit > 0 else -target)


@formula
def _side(target: Scalar) -> Scalar:
    return 1.0 if target > 0 else -1.0


@with_derivative(lambda output, target: -_side(target) if _side(target) * output < 1 else 0.0)
def hinge(output: Scalar, target: Scalar) -> Scalar:
    shortfall = 1 - _side(target) * output
    return 0.0 if shortfall < 0 else shortfall


@with_derivative(lambda output, target: exp(output) - target)
def poisson(output: Scalar, target: Scalar) -> Scalar:
    return exp(output) - target * output


@with_derivative(lambda term, slope: slope)
def worked_out(term: Scalar, slope: Scalar) -> Scalar:
    """For a loss whose terms and slopes come from Python, and only need scaling."""
    return term


@with_derivative(lambda term, unused: 1.0)
def as_given(term: Scalar, unused: Scalar) -> Scalar:
    """For terms that operations have worked out, and that only need weighting."""
    return term
