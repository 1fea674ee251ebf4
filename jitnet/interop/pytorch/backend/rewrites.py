"""Equivalent forms of some ATen operations, of which jitnet can take more.

Each rule is given the fake arguments by their names, and returns a function to trace in the operation's place, or None.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from jitnet.interop.pytorch.backend.nodes import example
from jitnet.interop.pytorch.reading import arguments_of, name_of
from jitnet.interop.pytorch.translation import handles

Rewrite = Callable[..., Tensor] | None
_RULES: dict[str, Callable[[Any, dict[str, Any]], Rewrite]] = {}


def rewrite_of(node: fx.Node) -> Rewrite:
    rule = _RULES.get(name_of(node.target))
    if rule is None or "out" in arguments_of(node):
        return None
    return rule(node.target, fx.node.map_arg(arguments_of(node), example))


@handles("dropout feature_dropout", _RULES)
def _dropout(target: Any, given: dict[str, Any]) -> Rewrite:
    """PyTorch draws the mask, exactly as its own dropout would. The product is then an ordinary operation."""
    by_channel, is_in_place = name_of(target) == "feature_dropout", target._schema.is_mutable
    if not (isinstance(given["p"], float) and given["p"] < 1):
        return None

    def dropout(x: Tensor, p: float, train: bool) -> Tensor:
        if not (train and p):
            return x
        mask = x.new_empty(*x.shape[:2], *[1] * (x.ndim - 2)) if by_channel else torch.empty_like(x)
        mask.bernoulli_(1 - p).div_(1 - p)
        return x.mul_(mask) if is_in_place else x * mask

    return dropout


@handles("scaled_dot_product_attention", _RULES)
def _attention_with_dropout(target: Any, given: dict[str, Any]) -> Rewrite:
    """PyTorch itself takes these steps when there is dropout, so the mask is the same."""
    if not (isinstance(given["dropout_p"], float) and 0 < given["dropout_p"] < 1) or given["enable_gqa"]:
        return None

    def attention(
        query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0,
        is_causal: bool = False, *, scale: float | None = None,
    ) -> Tensor:  # fmt: skip
        scores = (query * (1 / math.sqrt(query.size(-1)) if scale is None else scale)) @ key.transpose(-2, -1)
        factor: Any = 1 / (1 - dropout_p)
        if is_causal:
            scores = scores + scores.new_full(scores.shape[-2:], -math.inf).triu(1)
        elif attn_mask is not None:
            if attn_mask.dtype == torch.bool:
                attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -math.inf)
            sees_any = (attn_mask != -math.inf).any(-1, keepdim=True)  # a query that sees no key gives zeros
            scores, factor = scores + attn_mask.masked_fill(~sees_any, 0.0), sees_any.to(query.dtype) * factor
        # The mask is kept for the backward pass, and is as large as the scores, so it holds truth values.
        is_kept = scores.new_empty(scores.shape, dtype=torch.bool).bernoulli_(1 - dropout_p)
        return (torch.where(is_kept, scores.softmax(-1), 0.0) @ value) * factor

    return attention


@handles("matmul mm", _RULES)
def _product_with_a_matrix(target: Any, given: dict[str, Any]) -> Rewrite:
    """As a dense layer, it reads the matrix where it lies and takes on the activation that follows."""
    _, matrix = given.values()
    return (lambda x, weight: functional.linear(x, weight.t())) if matrix.ndim == 2 else None


@handles("addmm", _RULES)
def _product_with_a_bias(target: Any, given: dict[str, Any]) -> Rewrite:
    is_dense = given["self"].ndim == 1 and given["beta"] == given["alpha"] == 1 and not target._schema.is_mutable
    return (lambda bias, x, weight, **_: functional.linear(x, weight.t(), bias)) if is_dense else None


@handles("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d", _RULES)
def _convolution_without_a_batch(target: Any, given: dict[str, Any]) -> Rewrite:
    if given["input"].ndim == given["weight"].ndim:
        return None
    return lambda x, *others: target(x.unsqueeze(0), *others).squeeze(0)


@handles("batch_norm", _RULES)
def _batch_norm_without_parameters(target: Any, given: dict[str, Any]) -> Rewrite:
    if given["weight"] is not None or given["bias"] is not None:
        return None
    return lambda x, _weight, _bias, *others: target(x, x.new_ones(x.size(1)), x.new_zeros(x.size(1)), *others)
