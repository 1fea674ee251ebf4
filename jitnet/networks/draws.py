"""Which uses of a random layer share their draws, as those of an `Augment` on an image and on its mask must."""

from collections import Counter
from collections.abc import Hashable, Sequence

from jitnet.ops.nodes import Node, in_order


def draw_keys(outputs: Sequence[Node]) -> dict[Node, Hashable]:
    """A key for each use of a layer that `_shares_draws`. Uses with equal keys draw alike.

    Uses on different values share. One on a value that the layer has already been given, or on its own result, is meant
    to give another view, and so does not.
    """
    nodes = in_order(outputs)
    if not any(node.layer and node.layer._shares_draws for node in nodes):
        return {}
    keys: dict[Node, Hashable] = {}
    first: dict[Hashable, Node] = {}
    same: dict[Node, Node] = {}  # the first node that is computed in the same way
    repeats: Counter[Node] = Counter()
    for node in nodes:
        sources = tuple(same[source] for source in node.inputs)
        same[node] = first.setdefault((node.layer, sources), node) if node.layer else node
        if node.layer and node.layer._shares_draws:
            depth = sum(earlier.layer is node.layer for earlier in in_order(sources))
            keys[node] = node.layer, depth, repeats[same[node]]
            repeats[same[node]] += 1
    return keys
