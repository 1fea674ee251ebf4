"""Each activation in ONNX's operations. An entry takes the graph, the input and the layer's options."""

import math
from collections.abc import Callable

from jitnet.formulas.activations import ARCSINH_SCALE
from jitnet.layers import activations as layers

ACTIVATIONS: dict[type, Callable[..., str]] = {
    layers.Abs: lambda g, x: g("Abs", x),
    layers.ArcSinH: lambda g, x: g("Mul", g("Add", g("Asinh", x), 1.0), ARCSINH_SCALE / 2),
    layers.ArcTan: lambda g, x: g("Atan", x),
    layers.ELU: lambda g, x, alpha: g("Elu", x, alpha=alpha),
    layers.Gaussian: lambda g, x: g("Exp", g("Neg", g("Mul", x, x))),
    layers.GELU: lambda g, x: g("Mul", g("Mul", x, g("Add", g("Erf", g("Div", x, math.sqrt(2))), 1.0)), 0.5),
    layers.HardSigmoid: lambda g, x: g("HardSigmoid", x, alpha=1 / 6, beta=0.5),
    layers.HardTanh: lambda g, x: g("Clip", x, -1.0, 1.0),
    layers.Identity: lambda g, x: x,
    layers.LeakyReLU: lambda g, x, slope: g("LeakyRelu", x, alpha=slope),
    layers.LeakyReLUShifted: lambda g, x: g("LeakyRelu", g("Add", x, 0.5), alpha=0.001),
    layers.LeCunTanh: lambda g, x: g("Mul", g("Tanh", g("Mul", x, 2 / 3)), 1.7159),
    layers.LogSoftmax: lambda g, x: g("LogSoftmax", x, axis=-1),
    layers.MaxMinusOne: lambda g, x: g("Max", x, -1.0),
    layers.Mish: lambda g, x: g("Mul", x, g("Tanh", g("Softplus", x))),
    layers.ReLU: lambda g, x: g("Relu", x),
    layers.ReLUTanh: lambda g, x, slope: g("LeakyRelu", g("Mul", x, g("Sigmoid", x)), alpha=slope),
    layers.Rescale: lambda g, x, scale, offset: g("Add", g("Mul", x, scale), offset),
    layers.SELU: lambda g, x: g("Selu", x),
    layers.Sigmoid: lambda g, x: g("Sigmoid", x),
    layers.Sine: lambda g, x, frequency: g("Sin", g("Mul", x, frequency)),
    layers.Softmax: lambda g, x: g("Softmax", x, axis=-1),
    layers.Softplus: lambda g, x, beta: g("Div", g("Softplus", g("Mul", x, beta)), beta),
    layers.Softsign: lambda g, x: g("Softsign", x),
    layers.Swish: lambda g, x: g("Mul", x, g("Sigmoid", x)),
    layers.Tanh: lambda g, x: g("Tanh", x),
}
