"""PyTorch modules that compute what jitnet's layers do."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

import jitnet as jn


class _Function(nn.Module):
    def __init__(self, function: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.forward = function


class _Recurrent(nn.Module):
    def __init__(self, layer: Any, features: int) -> None:
        super().__init__()
        both_ways = isinstance(layer, jn.Bidirectional)
        layer = layer.layer if both_ways else layer
        options = {"nonlinearity": layer.nonlinearity} if isinstance(layer, jn.RNN) else {}
        kind = getattr(nn, type(layer).__name__)
        self.cells = kind(features, layer.units, batch_first=True, bidirectional=both_ways, **options)
        self.return_sequences = layer.return_sequences

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        sequence, state = self.cells(x)
        last = state[0] if isinstance(state, tuple) else state
        return sequence if self.return_sequences else last.transpose(0, 1).flatten(1)


class _SelfAttention(nn.MultiheadAttention):
    def __init__(self, layer: Any, steps: int, features: int) -> None:
        super().__init__(features, layer.heads, bias=layer.bias, batch_first=True)
        mask = nn.Transformer.generate_square_subsequent_mask(steps) if layer.causal else None
        self.register_buffer("mask", mask, persistent=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x, x, x, need_weights=False, attn_mask=self.mask, is_causal=self.mask is not None)[0]


_ACTIVATIONS: dict[type, Callable[[Any], nn.Module]] = {
    jn.Abs: lambda _: _Function(torch.abs),
    jn.ArcTan: lambda _: _Function(torch.atan),
    jn.ELU: lambda layer: nn.ELU(layer.alpha),
    jn.GELU: lambda _: nn.GELU(),
    jn.GELUTanh: lambda _: nn.GELU("tanh"),
    jn.HardSwish: lambda _: nn.Hardswish(),
    jn.ReLU6: lambda _: nn.ReLU6(),
    jn.HardSigmoid: lambda _: nn.Hardsigmoid(),
    jn.HardTanh: lambda _: nn.Hardtanh(),
    jn.LeakyReLU: lambda layer: nn.LeakyReLU(layer.slope),
    jn.MaxMinusOne: lambda _: nn.Threshold(-1, -1),
    jn.Mish: lambda _: nn.Mish(),
    jn.ReLU: lambda _: nn.ReLU(),
    jn.SELU: lambda _: nn.SELU(),
    jn.Sigmoid: lambda _: nn.Sigmoid(),
    jn.Softplus: lambda layer: nn.Softplus(layer.beta),
    jn.Softsign: lambda _: nn.Softsign(),
    jn.Swish: lambda _: nn.SiLU(),
    jn.Tanh: lambda _: nn.Tanh(),
}


def _padding(widths: list[int], mode: str) -> nn.Module:
    return _Function(lambda x: nn.functional.pad(x, widths, mode.replace("edge", "replicate")))


def is_channels_first(layer: Any, shape: tuple[int, ...]) -> bool:
    """Whether PyTorch wants this layer's input with the channels before the positions."""
    spatial = (
        jn.BatchNorm, jn.GlobalAvgPool, jn.GlobalMaxPool, jn.Upsample, jn.GroupNorm, jn.InstanceNorm, jn.PReLU, jn.Pad,
        jn.AdaptiveAvgPool, jn.AdaptiveMaxPool, jn.ChannelDropout,
    )  # fmt: skip
    return len(shape) > 1 and (hasattr(layer, "_axes") or isinstance(layer, spatial))


def equivalent(layer: Any, shape: tuple[int, ...], *, after_channels_first: bool = False) -> nn.Module | None:
    """The module for a layer whose input has `shape`, or None if PyTorch has no such thing."""
    name = type(layer).__name__.replace("D", "d") if hasattr(layer, "_axes") else ""
    channels, axes = shape[-1], len(shape) - 1
    linear = ("", "linear", "bilinear", "trilinear")[min(axes, 3)]
    if name.startswith("Conv"):
        options = {key: getattr(layer, key) for key in ("stride", "padding", "dilation", "groups", "bias")}
        extra = {"output_padding": layer.output_padding} if "Transpose" in name else {}
        return getattr(nn, name)(channels, layer.filters, layer.kernel_size, **options, **extra)
    if name.startswith("MaxUnpool"):  # with its pooling, which hands it the places of the maxima
        pool = getattr(nn, name.replace("Unpool", "Pool"))(layer._partner.size, return_indices=True)
        unpool = getattr(nn, name)(layer._partner.size)
        return _Function(lambda x: unpool(*pool(x)))
    if "Pool" in name:
        return getattr(nn, name)(layer.size, layer.stride, layer.padding)
    if isinstance(layer, jn.Flatten):
        # In jitnet's order, which for PyTorch's faster layout is also the one that copies nothing
        return _Function(lambda x: (x.movedim(1, -1) if after_channels_first else x).flatten(1))
    makers: dict[type, Callable[[Any], nn.Module]] = {
        **_ACTIVATIONS,
        **dict.fromkeys([jn.RNN, jn.GRU, jn.LSTM, jn.Bidirectional], lambda _: _Recurrent(layer, channels)),
        jn.BatchNorm: lambda _: getattr(nn, f"BatchNorm{max(1, len(shape) - 1)}d")(channels, layer.eps, layer.momentum),
        jn.Dense: lambda _: nn.Linear(channels, layer.units, layer.bias),
        jn.Dropout: lambda _: nn.Dropout(layer.rate),
        jn.Embedding: lambda _: nn.Embedding(layer.vocabulary, layer.size, layer.padding_idx),
        jn.GlobalAvgPool: lambda _: _Function(lambda x: x.mean(tuple(range(2, x.ndim)))),
        jn.LayerNorm: lambda _: nn.LayerNorm(channels, layer.eps),
        jn.LogSoftmax: lambda _: nn.LogSoftmax(-1),
        jn.Softmax: lambda _: nn.Softmax(-1),
        jn.Upsample: lambda _: nn.Upsample(None, layer.scale, "nearest" if layer.mode == "nearest" else linear),
        jn.GlobalMaxPool: lambda _: _Function(lambda x: x.amax(tuple(range(2, x.ndim)))),
        jn.AdaptiveAvgPool: lambda _: getattr(nn, f"AdaptiveAvgPool{axes}d")(layer.size),
        jn.AdaptiveMaxPool: lambda _: getattr(nn, f"AdaptiveMaxPool{axes}d")(layer.size),
        jn.ChannelDropout: lambda _: getattr(nn, f"Dropout{axes}d")(layer.rate),
        jn.GroupNorm: lambda _: nn.GroupNorm(layer.groups, channels, layer.eps, layer.affine),
        jn.InstanceNorm: lambda _: getattr(nn, f"InstanceNorm{axes}d")(channels, layer.eps, affine=layer.affine),
        jn.RMSNorm: lambda _: nn.RMSNorm(channels, layer.eps),
        jn.PReLU: lambda _: nn.PReLU(channels if layer.per_channel else 1),
        jn.Pad: lambda _: _padding(np.broadcast_to(layer.padding, (axes, 2))[::-1].ravel().tolist(), layer.mode),
        jn.MultiHeadAttention: lambda _: _SelfAttention(layer, *shape),
        jn.TransformerBlock: lambda _: nn.TransformerEncoderLayer(
            channels, layer.heads, layer.hidden, layer.dropout, "gelu", batch_first=True, norm_first=layer.norm_first
        ),
        jn.Add: lambda _: _Function(torch.add),
        jn.Multiply: lambda _: _Function(torch.mul),
        jn.Concat: lambda _: _Function(lambda *parts: torch.cat(parts, layer.axis)),
    }
    return makers[type(layer)](layer) if type(layer) in makers else None


def own_key(key: str) -> str:
    """jitnet's key for one of these modules' keys."""
    return key.replace("cells.", "").replace("_l0", "")


def load_weights(module: nn.Module, weights: dict[str, np.ndarray]) -> None:
    keys = {own_key(key): key for key in module.state_dict()}
    counters = {key: value for key, value in module.state_dict().items() if key.endswith("num_batches_tracked")}
    module.load_state_dict(counters | {keys[key]: torch.from_numpy(value) for key, value in weights.items()})


def layouts(rank: int) -> dict[str, Any]:
    """The memory formats for a channels-first tensor of this rank."""
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(rank)
    return {"contiguous": torch.contiguous_format} | ({"channels last": last} if last else {})


def in_layout(tensor: torch.Tensor, layout: Any) -> torch.Tensor:
    """A copy with that format's own strides, which `contiguous` does not give a tensor with one channel."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, memory_format=layout).copy_(tensor)


def wait(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()
