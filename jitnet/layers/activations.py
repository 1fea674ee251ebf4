"""Activations as layers, and the decorator that makes one from a formula."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from jitnet import ops
from jitnet.core import checks
from jitnet.core.checks import Shape
from jitnet.core.errors import ArgumentTypeError
from jitnet.core.formula_classes import formula_class, formula_options, is_being_decorated
from jitnet.engine.parameters import Parameter
from jitnet.formulas import activations as formulas
from jitnet.formulas.activations import ActivationFormula
from jitnet.ir.nodes import Node
from jitnet.layers.base import LAYERS, Layer
from jitnet.layers.initializers import constant
from jitnet.layers.specs import as_layer
from jitnet.primitives.arrangement import Broadcast
from jitnet.primitives.maps import Activate
from jitnet.primitives.scalar_formulas import traced


class Activation(Layer):
    """A layer that has no parameters and keeps the shape, and so can be another's `activation=`."""

    axes_mixed = 0


class Elementwise(Activation):
    """An activation made from a formula. Its options are the formula's."""

    _formula: ClassVar[ActivationFormula]
    __signature__: ClassVar[inspect.Signature]

    def __init__(self, *values: float, name: str | None = None, **named: float) -> None:
        super().__init__(name=name)
        vars(self).update(formula_options(type(self), values, named))

    def _forward(self, x: Node) -> Node:
        return Activate(self._formula, tuple(self._options().values()))(x)


class _Derived(Activation):
    """An activation whose derivative follows from its formula."""

    _function: ClassVar[Any]

    def __init__(self, *values: float, name: str | None = None, **named: float) -> None:
        super().__init__(name=name)
        vars(self).update(formula_options(type(self), values, named))

    def _forward(self, x: Node) -> Node:
        y = ops.astype(traced(self._function, ops.astype(x, None), *self._options().values()), None)
        return y if y.dims == x.dims else Broadcast()(y, x)


def _layer_class(base: type[Any], function: Callable[..., Any], **members: Any) -> type[Any]:
    _, *options = inspect.signature(function).parameters.values()
    name = inspect.Parameter("name", inspect.Parameter.KEYWORD_ONLY, default=None)
    return formula_class(base, function, [*options, name], **members)


def activation(derivative: Callable[..., Any] | None = None, *, name: str | None = None) -> Callable[..., Any]:
    """Turn a scalar function `f(x, *options)` into a layer class, registered under `name` or the function's own.

    `derivative` takes `x`, `y` (the output) or both, and then the same options. It is optional for a formula that
    `jn.ops` can express.
    """
    if derivative and is_being_decorated(derivative):
        return activation(name=name)(derivative)

    def decorate(function: Callable[..., Any]) -> type[Activation]:
        if derivative is None:
            cls = _layer_class(_Derived, function, _function=staticmethod(function))
        else:
            cls = _layer_class(Elementwise, function, _formula=formulas.with_derivative(derivative)(function))
        return LAYERS.register(name or function.__name__)(cls)

    return decorate


def _built_in(class_name: str, formula: ActivationFormula, *names: str) -> type[Elementwise]:
    cls = _layer_class(Elementwise, formula.function, _formula=formula, __module__=__name__)
    cls.__name__ = cls.__qualname__ = class_name
    return LAYERS.register(*names)(cls)


Abs = _built_in("Abs", formulas.absolute, "abs")
ArcSinH = _built_in("ArcSinH", formulas.arcsinh, "arcsinh")
ArcTan = _built_in("ArcTan", formulas.arctan, "arctan")
ELU = _built_in("ELU", formulas.elu, "elu")
Gaussian = _built_in("Gaussian", formulas.gaussian, "gaussian")
GELU = _built_in("GELU", formulas.gelu, "gelu")
GELUTanh = _built_in("GELUTanh", formulas.gelu_tanh, "gelu_tanh")
HardSigmoid = _built_in("HardSigmoid", formulas.hard_sigmoid, "hard_sigmoid")
HardSwish = Hardswish = _built_in("HardSwish", formulas.hard_swish, "hard_swish")
HardTanh = _built_in("HardTanh", formulas.hard_tanh, "hard_tanh")
LeakyReLU = _built_in("LeakyReLU", formulas.leaky_relu, "leaky_relu")
LeakyReLUShifted = _built_in("LeakyReLUShifted", formulas.leaky_relu_shifted, "leaky_relu_shifted")
LeCunTanh = _built_in("LeCunTanh", formulas.lecun_tanh, "lecun_tanh")
MaxMinusOne = _built_in("MaxMinusOne", formulas.max_minus_one, "max_minus_one")
Mish = _built_in("Mish", formulas.mish, "mish")
ReLU = _built_in("ReLU", formulas.relu, "relu")
ReLU6 = _built_in("ReLU6", formulas.relu6, "relu6")
ReLUTanh = _built_in("ReLUTanh", formulas.relu_tanh, "relu_tanh")
Rescale = _built_in("Rescale", formulas.rescale, "rescale")
SELU = ScaledELU = _built_in("SELU", formulas.selu, "selu", "scaled_elu")
Sigmoid = Logistic = _built_in("Sigmoid", formulas.logistic, "sigmoid", "logistic")
Sine = _built_in("Sine", formulas.sine, "sine")
Softsign = _built_in("Softsign", formulas.softsign, "softsign")
Swish = SiLU = _built_in("Swish", formulas.swish, "swish", "silu")
Tanh = _built_in("Tanh", formulas.hyperbolic_tangent, "tanh")


@LAYERS.register("softplus")
class Softplus(Elementwise):
    """log(1 + exp(beta × x)) / beta"""

    _formula = formulas.scaled_softplus

    def __init__(self, beta: float = 1.0, *, name: str | None = None) -> None:
        Layer.__init__(self, name=name)
        self.beta = checks.number("beta", beta, above=0)


@LAYERS.register("prelu")
class PReLU(Layer):
    """x if x > 0, else a learned slope × x. There is one slope, or one `per_channel`, and it starts at `init`."""

    axes_mixed = 1

    def __init__(self, init: float = 0.25, *, per_channel: bool = False, name: str | None = None) -> None:
        super().__init__(name=name)
        self.init, self.per_channel = checks.number("init", init), checks.flag("per_channel", per_channel)

    def _make_parameters(self, *shapes: Shape) -> dict[str, Parameter]:
        shape = shapes[0][-1:] if self.per_channel else (1,)
        return {"weight": Parameter(shape, functools.partial(constant, self.init), is_weight=False)}

    def _forward(self, x: Node, weight: Node) -> Node:
        return x * ops.where(x > 0, 1.0, weight)


@LAYERS.register("identity", "linear")
class Identity(Activation):
    """x"""

    def _forward(self, x: Node) -> Node:
        return x


@LAYERS.register("softmax")
class Softmax(Activation):
    """exp(x) / Σ exp(x) over the last axis"""

    axes_mixed = 1

    def _forward(self, x: Node) -> Node:
        return ops.softmax(x)


@LAYERS.register("log_softmax")
class LogSoftmax(Activation):
    """x − log Σ exp(x) over the last axis"""

    axes_mixed = 1

    def _forward(self, x: Node) -> Node:
        return ops.log_softmax(x)


ActivationLike = str | Mapping[str, Any] | Activation | type[Activation] | None


def as_activation(given: ActivationLike) -> Activation | None:
    """A layer from what `activation=` accepts: a name, a layer, its class, or a mapping with a `type`."""
    if isinstance(given, str) and given in LAYERS and not issubclass(LAYERS[given], Activation):
        layer: object = given
    elif isinstance(given, type) and issubclass(given, Activation):
        layer = given()
    else:
        layer = as_layer(given) if isinstance(given, str | Mapping) else given
    if layer is None or isinstance(layer, Activation):
        return layer
    raise ArgumentTypeError(f"activation must be an activation such as 'relu' or jn.LeakyReLU(0.1), got {given!r}.")
