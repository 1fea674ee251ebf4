"""A neural-network engine in Python and Numba. The names in `__all__` are its public interface."""

import importlib
from typing import TYPE_CHECKING, Any

from jitnet import math, ops
from jitnet.core.compile import formula
from jitnet.core.errors import (
    ArgumentError,
    ArgumentTypeError,
    ConfigError,
    ConversionError,
    DataError,
    DeviceError,
    DeviceMemoryError,
    DivergenceError,
    FileAccessError,
    FileFormatError,
    GradientError,
    JitnetError,
    MissingExtraError,
    MissingFileError,
    ShapeError,
    StateError,
    TooLargeError,
    UnknownNameError,
)
from jitnet.core.threads import get_threads, set_threads
from jitnet.core.version import VERSION
from jitnet.data.digits import load_digits
from jitnet.data.idx import read_idx
from jitnet.data.images import read_images
from jitnet.ir.nodes import Input
from jitnet.layers.activations import (
    ELU,
    GELU,
    SELU,
    Abs,
    ArcSinH,
    ArcTan,
    Gaussian,
    GELUTanh,
    HardSigmoid,
    HardSwish,
    Hardswish,
    HardTanh,
    Identity,
    LeakyReLU,
    LeakyReLUShifted,
    LeCunTanh,
    Logistic,
    LogSoftmax,
    MaxMinusOne,
    Mish,
    PReLU,
    ReLU,
    ReLU6,
    ReLUTanh,
    Rescale,
    ScaledELU,
    Sigmoid,
    SiLU,
    Sine,
    Softmax,
    Softplus,
    Softsign,
    Swish,
    Tanh,
    activation,
)
from jitnet.layers.attention import MultiHeadAttention, TransformerBlock
from jitnet.layers.base import Layer, create_layer
from jitnet.layers.convolution import Conv1D, Conv2D, Conv3D, ConvTranspose1D, ConvTranspose2D, ConvTranspose3D
from jitnet.layers.custom import CustomLayer, register_layer
from jitnet.layers.custom_parameter import Parameter
from jitnet.layers.dropout import ChannelDropout, Dropout
from jitnet.layers.embedding import Embedding, PositionEmbedding, Unembedding
from jitnet.layers.linear import Dense
from jitnet.layers.lru import LRU
from jitnet.layers.module import Module
from jitnet.layers.norms import BatchNorm, GroupNorm, InstanceNorm, LayerNorm, RMSNorm
from jitnet.layers.pooling import (
    AdaptiveAvgPool,
    AdaptiveMaxPool,
    AvgPool1D,
    AvgPool2D,
    AvgPool3D,
    GlobalAvgPool,
    GlobalMaxPool,
    MaxPool1D,
    MaxPool2D,
    MaxPool3D,
)
from jitnet.layers.preparing import Augment, OneHot, Standardize
from jitnet.layers.recurrent import GRU, LSTM, RNN, Bidirectional
from jitnet.layers.shapes import Add, Concat, Flatten, LastStep, Multiply, Pad, Reshape
from jitnet.layers.unpooling import (
    AvgUnpool1D,
    AvgUnpool2D,
    AvgUnpool3D,
    MaxUnpool1D,
    MaxUnpool2D,
    MaxUnpool3D,
    Upsample,
)
from jitnet.networks.graph import Graph
from jitnet.networks.loading import load
from jitnet.networks.network import Network
from jitnet.networks.sequential import Sequential
from jitnet.networks.stream import Stream
from jitnet.pretrained.encoder import Encoder, load_encoder
from jitnet.pretrained.resnet import resnet18, resnet34, resnet50
from jitnet.products.winograd import set_winograd
from jitnet.training.callbacks import Callback, EarlyStopping, Run, StopOnLossChange, StopOnWeightChange, TimeLimit
from jitnet.training.gradient_check import check_gradients
from jitnet.training.losses.base import Loss
from jitnet.training.losses.built_in import (
    MAE,
    MSE,
    BinaryCrossEntropy,
    CrossEntropy,
    Hinge,
    Huber,
    KLDivergence,
    Poisson,
)
from jitnet.training.losses.ctc import CTC
from jitnet.training.losses.from_formulas import loss
from jitnet.training.losses.in_ops import Dice, Focal, Pinball
from jitnet.training.online import OnlineLearner
from jitnet.training.optim.base import Optimizer
from jitnet.training.optim.built_in import (
    SGD,
    Adadelta,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    NAdam,
    RMSprop,
    Rprop,
    update_rule,
)
from jitnet.training.optim.muon import Muon
from jitnet.training.optim.schedules import (
    Constant,
    CosineDecay,
    ExponentialDecay,
    MultiStepDecay,
    OneCycle,
    PolynomialDecay,
    ReduceOnPlateau,
    Schedule,
    StepDecay,
    TimeBasedDecay,
)
from jitnet.training.search import CrossEntropyMethod, EvolutionStrategy
from jitnet.training.trainer import Trainer

if TYPE_CHECKING:
    from jitnet.interop.onnx.export import export_onnx
    from jitnet.interop.pytorch.acceleration import accelerate, explain
    from jitnet.interop.pytorch.transfer import from_torch, to_torch
    from jitnet.runs.predict.predictor import Predictor, load_predictor

__version__ = VERSION

# These bring in further libraries, so they are imported when they are first used.
_ON_DEMAND = {
    "Predictor": "runs.predict.predictor",
    "load_predictor": "runs.predict.predictor",
    "export_onnx": "interop.onnx.export",
    "from_torch": "interop.pytorch.transfer",
    "to_torch": "interop.pytorch.transfer",
    "accelerate": "interop.pytorch.acceleration",
    "explain": "interop.pytorch.acceleration",
}


def __getattr__(name: str) -> Any:
    if name not in _ON_DEMAND:
        raise AttributeError(f"module 'jitnet' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jitnet.{_ON_DEMAND[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


__all__ = [
    "CTC",
    "ELU",
    "GELU",
    "GRU",
    "LRU",
    "LSTM",
    "MAE",
    "MSE",
    "RNN",
    "SELU",
    "SGD",
    "Abs",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "AdaptiveAvgPool",
    "AdaptiveMaxPool",
    "Add",
    "ArcSinH",
    "ArcTan",
    "ArgumentError",
    "ArgumentTypeError",
    "Augment",
    "AvgPool1D",
    "AvgPool2D",
    "AvgPool3D",
    "AvgUnpool1D",
    "AvgUnpool2D",
    "AvgUnpool3D",
    "BatchNorm",
    "Bidirectional",
    "BinaryCrossEntropy",
    "Callback",
    "ChannelDropout",
    "Concat",
    "ConfigError",
    "Constant",
    "Conv1D",
    "Conv2D",
    "Conv3D",
    "ConvTranspose1D",
    "ConvTranspose2D",
    "ConvTranspose3D",
    "ConversionError",
    "CosineDecay",
    "CrossEntropy",
    "CrossEntropyMethod",
    "CustomLayer",
    "DataError",
    "Dense",
    "DeviceError",
    "DeviceMemoryError",
    "Dice",
    "DivergenceError",
    "Dropout",
    "EarlyStopping",
    "Embedding",
    "Encoder",
    "EvolutionStrategy",
    "ExponentialDecay",
    "FileAccessError",
    "FileFormatError",
    "Flatten",
    "Focal",
    "GELUTanh",
    "Gaussian",
    "GlobalAvgPool",
    "GlobalMaxPool",
    "GradientError",
    "Graph",
    "GroupNorm",
    "HardSigmoid",
    "HardSwish",
    "HardTanh",
    "Hardswish",
    "Hinge",
    "Huber",
    "Identity",
    "Input",
    "InstanceNorm",
    "JitnetError",
    "KLDivergence",
    "LastStep",
    "Layer",
    "LayerNorm",
    "LeCunTanh",
    "LeakyReLU",
    "LeakyReLUShifted",
    "LogSoftmax",
    "Logistic",
    "Loss",
    "MaxMinusOne",
    "MaxPool1D",
    "MaxPool2D",
    "MaxPool3D",
    "MaxUnpool1D",
    "MaxUnpool2D",
    "MaxUnpool3D",
    "Mish",
    "MissingExtraError",
    "MissingFileError",
    "Module",
    "MultiHeadAttention",
    "MultiStepDecay",
    "Multiply",
    "Muon",
    "NAdam",
    "Network",
    "OneCycle",
    "OneHot",
    "OnlineLearner",
    "Optimizer",
    "PReLU",
    "Pad",
    "Parameter",
    "Pinball",
    "Poisson",
    "PolynomialDecay",
    "PositionEmbedding",
    "Predictor",
    "RMSNorm",
    "RMSprop",
    "ReLU",
    "ReLU6",
    "ReLUTanh",
    "ReduceOnPlateau",
    "Rescale",
    "Reshape",
    "Rprop",
    "Run",
    "ScaledELU",
    "Schedule",
    "Sequential",
    "ShapeError",
    "SiLU",
    "Sigmoid",
    "Sine",
    "Softmax",
    "Softplus",
    "Softsign",
    "Standardize",
    "StateError",
    "StepDecay",
    "StopOnLossChange",
    "StopOnWeightChange",
    "Stream",
    "Swish",
    "Tanh",
    "TimeBasedDecay",
    "TimeLimit",
    "TooLargeError",
    "Trainer",
    "TransformerBlock",
    "Unembedding",
    "UnknownNameError",
    "Upsample",
    "accelerate",
    "activation",
    "check_gradients",
    "create_layer",
    "explain",
    "export_onnx",
    "formula",
    "from_torch",
    "get_threads",
    "load",
    "load_digits",
    "load_encoder",
    "load_predictor",
    "loss",
    "math",
    "ops",
    "read_idx",
    "read_images",
    "register_layer",
    "resnet18",
    "resnet34",
    "resnet50",
    "set_threads",
    "set_winograd",
    "to_torch",
    "update_rule",
]
