"""The activations' formulas in float64. Their derivatives are taken numerically, so that they are independent."""

import math

import numpy as np


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def elu(x, alpha):
    return np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))


FORMULAS = {
    "abs": np.abs,
    "arcsinh": lambda x: 1.2567348023993685 * (np.arcsinh(x) + 1) / 2,
    "arctan": np.arctan,
    "elu": elu,
    "gaussian": lambda x: np.exp(-(x**2)),
    "gelu": lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "hard_swish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "relu6": lambda x: np.clip(x, 0, 6),
    "hard_sigmoid": lambda x: np.clip(x / 6 + 0.5, 0, 1),
    "hard_tanh": lambda x: np.clip(x, -1, 1),
    "identity": lambda x: x,
    "leaky_relu": lambda x, slope: np.where(x > 0, x, slope * x),
    "leaky_relu_shifted": lambda x: np.where(x + 0.5 > 0, x + 0.5, 0.001 * (x + 0.5)),
    "lecun_tanh": lambda x: 1.7159 * np.tanh(2 * x / 3),
    "max_minus_one": lambda x: np.maximum(x, -1),
    "mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "relu": lambda x: np.maximum(x, 0),
    "relu_tanh": lambda x, slope: x * sigmoid(x) * np.where(x < 0, slope, 1),
    "rescale": lambda x, scale, offset: scale * x + offset,
    "selu": lambda x: 1.0507009873554805 * elu(x, 1.6732632423543772),
    "sigmoid": sigmoid,
    "sine": lambda x, frequency: np.sin(frequency * x),
    "softplus": lambda x, beta: np.logaddexp(0, beta * x) / beta,
    "softsign": lambda x: x / (1 + np.abs(x)),
    "swish": lambda x: x * sigmoid(x),
    "tanh": np.tanh,
}
KINKS = np.array([-3, -1, -0.5, 0, 1, 3, 6])
STEP = 1e-4


def derivative(function, x):
    """Five-point differences, good to 1e-9. They are wrong within two steps of a kink."""
    near, far = (function(x + k * STEP) - function(x - k * STEP) for k in (1, 2))
    return (8 * near - far) / (12 * STEP)


def away_from_kinks(x):
    return np.where(np.abs(x[..., None] - KINKS).min(-1) < 3 * STEP, np.float32(0.123), x)
