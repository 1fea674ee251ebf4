"""Hooks that let `torch.export` read `nn.TransformerEncoder` and `nn.TransformerDecoder` as they really run."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn


def make_exportable(root: nn.Module) -> None:
    """For jitnet's own copy of a module."""
    for module in root.modules():
        if isinstance(module, nn.TransformerEncoder | nn.TransformerDecoder):
            module.register_forward_pre_hook(_without_search_for_a_causal_mask, with_kwargs=True)
        if isinstance(module, nn.TransformerEncoder) and getattr(module, "use_nested_tensor", False):
            module.use_nested_tensor = False
            module.layers[-1].register_forward_hook(functools.partial(_zero_padding, root), with_kwargs=True)


def _without_search_for_a_causal_mask(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """Without a hint they look at the mask's values, which export cannot. The mask is applied either way."""
    declared = inspect.signature(module.forward)
    given = declared.bind(*args, **kwargs)
    for hint in ("is_causal", "tgt_is_causal"):
        if hint in declared.parameters and given.arguments.get(hint) is None:
            given.arguments[hint] = False
    return given.args, given.kwargs


def _zero_padding(root: nn.Module, layer: nn.Module, args: Any, kwargs: dict[str, Any], output: Tensor) -> Tensor:
    """In inference, an encoder skips padding at the end of its sequences, and gives zeros there."""
    mask = kwargs.get("src_key_padding_mask")
    is_learning = layer.training or (root.training and any(x.requires_grad for x in (output, *layer.parameters())))
    if is_learning or mask is None or kwargs.get("src_mask") is not None or output.ndim != 3:
        return output
    if not torch.backends.mha.get_fastpath_enabled():
        return output
    is_padding = mask != 0
    has_a_gap = ((is_padding.to(output.dtype).cumsum(1) > 0) & ~is_padding).any(1, keepdim=True)
    return output.masked_fill((is_padding & ~has_a_gap)[..., None], 0.0)
