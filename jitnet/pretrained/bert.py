"""BERT (Devlin et al., 2019). RoBERTa and DistilBERT are the same network, with other sizes and names."""

from collections.abc import Callable
from dataclasses import dataclass

from jitnet import ops
from jitnet.ir.nodes import Node
from jitnet.layers.embedding import Embedding
from jitnet.layers.linear import Dense
from jitnet.layers.module import Module
from jitnet.layers.norms import LayerNorm
from jitnet.primitives.attention import PackedAttention

# The columns of the input, which has a row for each token. The last is 0 for a prompt that pooling leaves out.
TOKEN, SEGMENT, POSITION, IS_POOLED = range(4)
Attend = Callable[[Node], Node]  # from queries, keys and values side by side to the heads' results side by side


@dataclass(frozen=True)
class Architecture:
    vocabulary: int
    positions: int
    segments: int  # zero if the two texts of a pair are not told apart
    width: int
    depth: int
    heads: int
    hidden: int
    activation: str
    eps: float
    dropout: float
    attention_dropout: float
    drops_attended: bool  # whether dropout follows attention too


def _dense(units: int, **options: object) -> Dense:
    return Dense(units, init="zeros", **options)  # type: ignore[arg-type]  # the published weights come next


class Adapter(Module):
    """A low-rank update to a dense layer, which starts at zero (Hu et al., 2022)."""

    def __init__(self, units: int, rank: int, alpha: float) -> None:
        self.down, self.up, self.factor = Dense(rank, bias=False, init="lecun"), _dense(units, bias=False), alpha / rank

    def forward(self, x: Node) -> Node:
        return self.up(self.down(x) * self.factor)


class Block(Module):
    def __init__(self, sizes: Architecture) -> None:
        self.sizes, self.adapters = sizes, dict[str, Adapter]()
        self.qkv, self.attended, self.attention_norm = (
            _dense(3 * sizes.width),
            _dense(sizes.width),
            LayerNorm(eps=sizes.eps),
        )
        self.expand, self.contract = _dense(sizes.hidden, activation=sizes.activation), _dense(sizes.width)
        self.output_norm = LayerNorm(eps=sizes.eps)

    def add_adapters(self, rank: int, alpha: float) -> None:
        self.adapters = {
            name: Adapter(getattr(self, name).units, rank, alpha) for name in ("qkv", "attended", "contract")
        }

    def _adapted(self, name: str, x: Node) -> Node:
        y = getattr(self, name)(x)
        return y + self.adapters[name](x) if self.adapters else y

    def forward(self, x: Node, attend: Attend) -> Node:
        rate = self.sizes.dropout
        attended = self._adapted("attended", attend(self._adapted("qkv", x)))
        x = self.attention_norm(x + ops.dropout(attended, rate if self.sizes.drops_attended else 0.0))
        return self.output_norm(x + ops.dropout(self._adapted("contract", self.expand(x)), rate))


class Bert(Module):
    """From (batch, tokens, 4) to (batch, tokens, width).

    With `offsets`, which are the tokens' positions in their own texts, the batch is the tokens of all the texts in a
    row: from (batch, 4) to (batch, width). That form has no padding, and only predicts.
    """

    def __init__(self, sizes: Architecture) -> None:
        self.name, self.sizes = "bert", sizes
        self.tokens = Embedding(sizes.vocabulary, sizes.width, init="zeros")
        self.positions = Embedding(sizes.positions, sizes.width, init="zeros")
        self.segments = Embedding(sizes.segments, sizes.width, init="zeros") if sizes.segments else None
        self.norm, self.blocks = LayerNorm(eps=sizes.eps), [Block(sizes) for _ in range(sizes.depth)]

    def forward(self, ids: Node, offsets: Node | None = None) -> Node:
        x = self.tokens(ids[..., TOKEN])
        if self.segments:
            x = x + self.segments(ids[..., SEGMENT])
        x = ops.dropout(self.norm(x + self.positions(ids[..., POSITION])), self.sizes.dropout)
        for block in self.blocks:
            x = block(
                x, self._attend if offsets is None else lambda qkv: PackedAttention(self.sizes.heads)(qkv, offsets)
            )
        return x

    def _attend(self, qkv: Node) -> Node:
        heads, width = self.sizes.heads, self.sizes.width
        # Each from (batch, tokens, width) to (batch, heads, tokens, width / heads)
        q, k, v = (ops.swapaxes(ops.reshape(x, (-1, None, heads, width // heads)), 1, 2) for x in ops.split(qkv, 3, -1))
        y = ops.attention(q, k, v, dropout=self.sizes.attention_dropout)
        return ops.reshape(ops.swapaxes(y, 1, 2), (-1, None, width))
