"""Multi-head attention and the transformer block. Their keys are those of PyTorch's modules."""

from collections.abc import Mapping, Sequence
from typing import Any

from jitnet import ops
from jitnet.core import checks
from jitnet.core.checks import Shape
from jitnet.core.errors import ShapeError
from jitnet.engine.parameters import Parameter
from jitnet.ir.nodes import Node
from jitnet.layers.activations import ActivationLike, as_activation
from jitnet.layers.base import LAYERS, Layer
from jitnet.layers.linear import Dense
from jitnet.layers.norms import LayerNorm
from jitnet.layers.specs import to_spec


def _keyed(prefix: str, layer: Layer, *shapes: Shape) -> dict[str, Parameter]:
    return {prefix + key: parameter for key, parameter in layer._make_parameters(*shapes).items()}


def _under(prefix: str, weights: Mapping[str, Node]) -> dict[str, Node]:
    """The inverse of `_keyed`."""
    return {key.removeprefix(prefix): each for key, each in weights.items() if key.startswith(prefix)}


class _WithHeads(Layer):
    def __init__(self, heads: int, causal: bool, rotary: bool, dropout: float, bias: bool, name: str | None) -> None:
        super().__init__(name=name)
        self.heads, self.dropout = checks.integer("heads", heads), checks.number("dropout", dropout, minimum=0, below=1)
        self.causal, self.rotary = checks.flag("causal", causal), checks.flag("rotary", rotary)
        self.bias = checks.flag("bias", bias)

    def _check(self, *inputs: Node) -> None:
        if any(len(x.shape) != 2 or x.shape[1] is None for x in inputs):
            raise ShapeError("it needs (steps, features). Indices need an Embedding.")
        if (features := inputs[0].shape[1]) % (2 * self.heads if self.rotary else self.heads):
            raise ShapeError(
                f"its {features} features are not a multiple of {'twice heads' if self.rotary else 'heads'}."
            )

    def _dense(self, units: int) -> Dense:
        return Dense(units, bias=self.bias)


@LAYERS.register("multi_head_attention")
class MultiHeadAttention(_WithHeads):
    """Attention within x, of (steps, features); or, given [x, context], from x to the context.

    Args:
        causal: A step sees only those up to its own.
        rotary: Turn the queries and the keys with `ops.rotary`.
        dropout: The share of the attention weights that training drops.
    """

    def __init__(
        self, heads: int, causal: bool = False, *, rotary: bool = False, dropout: float = 0.0, bias: bool = True,
        name: str | None = None,
    ) -> None:  # fmt: skip
        super().__init__(heads, causal, rotary, dropout, bias, name)

    def _takes(self, count: int) -> str | None:
        return None if count in (1, 2) else "one or two"

    def _make_parameters(self, *shapes: Shape) -> dict[str, Parameter]:
        (_, width), context = shapes[0], shapes[-1]
        parameters = _keyed("in_proj_", self._dense(3 * width), shapes[0])
        if context[1] != width:
            del parameters["in_proj_weight"]
            for letter, shape in zip("qkv", (shapes[0], context, context), strict=True):
                parameters |= _keyed(f"{letter}_proj_", Dense(width, bias=False), shape)
        return parameters | _keyed("out_proj.", self._dense(width), shapes[0])

    def _forward(self, x: Node, context: Node | None = None, **weights: Node) -> Node:
        width = x.shape[1]
        if context is None:
            parts = ops.split(self._dense(3 * width)._forward(x, **_under("in_proj_", weights)), 3, axis=-1)
        else:
            parts = self._projected((x, context, context), weights)
        # Each from (batch, steps, width) to (batch, heads, steps, width / heads)
        q, k, v = (ops.swapaxes(ops.reshape(each, (-1, None, self.heads, width // self.heads)), 1, 2) for each in parts)
        q, k = map(ops.rotary, (q, k)) if self.rotary else (q, k)
        y = ops.attention(q, k, v, self.causal, dropout=self.dropout)
        joined = ops.reshape(ops.swapaxes(y, 1, 2), (-1, None, width))
        return self._dense(width)._forward(joined, **_under("out_proj.", weights))

    def _projected(self, inputs: Sequence[Node], weights: Mapping[str, Node]) -> list[Node]:
        if "in_proj_weight" in weights:
            matrices = ops.split(weights["in_proj_weight"], 3, axis=1)
        else:
            matrices = [weights[f"{letter}_proj_weight"] for letter in "qkv"]
        parts = list(map(ops.matmul, inputs, matrices))
        return list(map(ops.add, parts, ops.split(weights["in_proj_bias"], 3))) if self.bias else parts


@LAYERS.register("transformer_block")
class TransformerBlock(_WithHeads):
    """Self-attention and then a network with `hidden` units on each step, each added to its input.

    With `norm_first`, layer norm comes before each of the two, and otherwise after each sum. `dropout` acts on the
    attention weights, the hidden units and both results. The other arguments are those of `MultiHeadAttention`.
    """

    def __init__(
        self, heads: int, hidden: int, causal: bool = False, *, norm_first: bool = True,
        activation: ActivationLike = "gelu", rotary: bool = False, dropout: float = 0.0, bias: bool = True,
        eps: float = 1e-5, name: str | None = None,
    ) -> None:  # fmt: skip
        super().__init__(heads, causal, rotary, dropout, bias, name)
        self.hidden, self.norm_first = checks.integer("hidden", hidden), checks.flag("norm_first", norm_first)
        self.activation, self.eps = as_activation(activation), checks.positive("eps", eps)

    def _options(self) -> dict[str, Any]:
        return {**super()._options(), "activation": self.activation and to_spec(self.activation)}

    def _parts(self, width: int) -> dict[str, Layer]:
        return {
            "self_attn.": MultiHeadAttention(
                self.heads, self.causal, rotary=self.rotary, dropout=self.dropout, bias=self.bias
            ),
            "linear1.": Dense(self.hidden, bias=self.bias, activation=self.activation),
            "linear2.": self._dense(width),
            **{f"norm{number}.": LayerNorm(eps=self.eps, bias=self.bias) for number in (1, 2)},
        }

    def _make_parameters(self, *shapes: Shape) -> dict[str, Parameter]:
        parameters: dict[str, Parameter] = {}
        for prefix, layer in self._parts(shapes[0][1]).items():
            parameters |= _keyed(prefix, layer, (1, self.hidden) if prefix == "linear2." else shapes[0])
        return parameters

    def _forward(self, x: Node, **weights: Node) -> Node:
        parts = self._parts(x.shape[1])

        def through(name: str, h: Node) -> Node:
            return parts[f"{name}."]._forward(h, **_under(f"{name}.", weights))

        def dropped(h: Node) -> Node:
            return ops.dropout(h, self.dropout)

        def attended(h: Node) -> Node:
            return dropped(through("self_attn", h))

        def fed_forward(h: Node) -> Node:
            return dropped(through("linear2", dropped(through("linear1", h))))

        for norm, branch in (("norm1", attended), ("norm2", fed_forward)):
            x = x + branch(through(norm, x)) if self.norm_first else through(norm, x + branch(x))
        return x
