"""The decorator that makes a loss from a formula."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

from jitnet.core.errors import ArgumentTypeError
from jitnet.core.formula_classes import formula_class, formula_options, is_being_decorated
from jitnet.formulas.losses import with_derivative
from jitnet.ir.nodes import Node
from jitnet.primitives.arrangement import Broadcast
from jitnet.primitives.scalar_formulas import traced
from jitnet.training.losses.base import LOSSES
from jitnet.training.losses.built_in import ElementwiseLoss


class _FormulaLoss(ElementwiseLoss):
    __signature__: ClassVar[inspect.Signature]

    def __init__(self, *values: float, **named: float) -> None:
        super().__init__()
        vars(self).update(formula_options(type(self), values, named))


class _DerivedLoss(_FormulaLoss):
    _function: ClassVar[Any]

    def _terms(self, output: Node, target: Node, weights: Node | None) -> Node:
        terms = traced(self._function, output, target, *self._options().values())
        return terms if terms.dims == output.dims else Broadcast()(terms, output)


def loss(derivative: Callable[..., Any] | None = None, *, name: str | None = None) -> Callable[..., Any]:
    """Turn a scalar function `f(output, target, *options)` into a loss class, registered under `name` or its own.

    `derivative` takes the same arguments and returns the derivative by the output. It is optional for a formula that
    `jn.ops` can express.
    """
    if derivative and is_being_decorated(derivative):
        return loss(name=name)(derivative)

    def decorate(function: Callable[..., Any]) -> type[ElementwiseLoss]:
        declared = list(inspect.signature(function).parameters.values())
        if len(declared) < 2 or len(inspect.signature(derivative or function).parameters) != len(declared):
            raise ArgumentTypeError(
                f"{function.__name__} and its derivative must both take (output, target, *options)."
            )
        cls: type[_FormulaLoss]
        if derivative is None:
            cls = formula_class(_DerivedLoss, function, declared[2:], _function=staticmethod(function))
        else:
            cls = formula_class(_FormulaLoss, function, declared[2:], _formula=with_derivative(derivative)(function))
        return LOSSES.register(name or function.__name__)(cls)

    return decorate
