"""PyTorch's modules as jitnet's layers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from jitnet.core.errors import ConversionError
from jitnet.layers.base import create_layer


class Counterpart(NamedTuple):
    """`channels_first` says how PyTorch lays out the input, or is None if that does not matter."""

    kind: str
    options: dict[str, Any]
    channels_first: bool | None = None

    def layer(self, name: str) -> Any:
        return create_layer(self.kind, **self.options, name=name)


def require_option(module: Any, name: str, *allowed: Any) -> None:
    value = getattr(module, name, allowed[0])
    if value not in allowed and not (isinstance(value, tuple | list) and set(value) <= set(allowed)):
        raise ConversionError(f"jitnet has no {name}={value!r}")


def _options(module: Any, *names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names if hasattr(module, name)}


def _convolution(module: Any) -> Counterpart:
    require_option(module, "padding_mode", "zeros")
    names = ["kernel_size", "stride", "padding", "dilation", "groups", *["output_padding"] * module.transposed]
    options = {"filters": module.out_channels, "bias": module.bias is not None, **_options(module, *names)}
    return Counterpart(type(module).__name__, options, True)


def _pooling(module: Any) -> Counterpart:
    for name, usual in {"ceil_mode": False, "dilation": 1, "divisor_override": None}.items():
        require_option(module, name, usual)
    if np.any(module.padding):
        require_option(module, "count_include_pad", True)
    return Counterpart(
        type(module).__name__,
        {"size": module.kernel_size, "stride": module.stride or None, "padding": module.padding},
        True,
    )


def _batch_norm(module: Any) -> Counterpart:
    require_option(module, "track_running_stats", True)
    require_option(module, "affine", True)
    if module.momentum is None:
        raise ConversionError("jitnet has no momentum=None")
    return Counterpart("batch_norm", {"eps": module.eps, "momentum": module.momentum}, True)


def _layer_norm(module: Any) -> Counterpart:
    require_option(module, "normalized_shape", module.normalized_shape[-1:])
    require_option(module, "elementwise_affine", True)
    if module.bias is None:
        raise ConversionError("jitnet has no bias=False")
    return Counterpart("layer_norm", {"eps": module.eps}, False)


def _embedding(module: Any) -> Counterpart:
    for name, usual in {"padding_idx": None, "max_norm": None, "scale_grad_by_freq": False}.items():
        require_option(module, name, usual)
    return Counterpart("embedding", {"vocabulary": module.num_embeddings, "size": module.embedding_dim}, False)


def _upsample(module: Any) -> Counterpart:
    require_option(module, "mode", "nearest", "nearest-exact")
    require_option(module, "size", None)
    scale = np.asarray(module.scale_factor).astype(int)
    require_option(module, "scale_factor", *scale.reshape(-1))
    return Counterpart("upsample", {"scale": scale.tolist()}, True)


def _plain(kind: str, **required: Any) -> Callable[[Any], Counterpart]:
    def convert(module: Any) -> Counterpart:
        for name, value in required.items():
            require_option(module, name, value)
        return Counterpart(kind, _options(module, "alpha", "beta"))

    return convert


MODULES: dict[type, Callable[[Any], Counterpart]] = {
    **{getattr(nn, f"{kind}{n}d"): _convolution for kind in ("Conv", "ConvTranspose") for n in (1, 2, 3)},
    **{getattr(nn, f"{kind}{n}d"): _pooling for kind in ("MaxPool", "AvgPool") for n in (1, 2, 3)},
    **{getattr(nn, f"BatchNorm{n}d"): _batch_norm for n in (1, 2, 3)},
    **{
        getattr(nn, name): _plain(name)
        for name in (
            "ReLU",
            "ELU",
            "SELU",
            "SiLU",
            "Mish",
            "Sigmoid",
            "Hardsigmoid",
            "Softplus",
            "Softsign",
            "Tanh",
            "Identity",
        )
    },
    nn.GELU: _plain("gelu", approximate="none"),
    nn.Hardtanh: _plain("hard_tanh", min_val=-1, max_val=1),
    nn.LeakyReLU: lambda module: Counterpart("leaky_relu", {"slope": module.negative_slope}),
    nn.Dropout: lambda module: Counterpart("dropout", {"rate": module.p}),
    nn.Linear: lambda module: Counterpart(
        "dense", {"units": module.out_features, "bias": module.bias is not None}, False
    ),
    nn.Embedding: _embedding,
    nn.LayerNorm: _layer_norm,
    nn.Upsample: _upsample,
    nn.UpsamplingNearest2d: _upsample,
}


def module_for(function: str) -> type | None:
    """The module that does what a function of this name does."""
    wanted = {"interpolate": "upsample"}.get(function, function.replace("_", ""))
    others = [
        nn.Softmax,
        nn.LogSoftmax,
        *(getattr(nn, f"{kind}{n}d") for kind in ("AdaptiveAvgPool", "MaxUnpool") for n in (1, 2, 3)),
    ]
    stateless = [kind for kind in (*MODULES, *others) if not hasattr(kind, "reset_parameters")]
    return next((kind for kind in stateless if kind.__name__.lower() == wanted), None)
