"""A network as a table."""

from collections.abc import Mapping, Sequence

from jitnet.ir.nodes import Node
from jitnet.layers.base import Layer


class Summary(str):
    """Text that shows as itself at a prompt, not in quotes."""

    def __repr__(self) -> str:
        return str(self)


def node_names(nodes: Sequence[Node], layer_names: Mapping[Layer, str]) -> dict[Node, str]:
    """The inputs come first."""
    count = sum(node.layer is None for node in nodes)
    return {
        node: f"input:{place}" if place < count else layer_names.get(node.layer, f"op:{place - count}")
        for place, node in enumerate(nodes)
    }


def summarize(nodes: Sequence[Node], layer_names: Mapping[Layer, str]) -> Summary:
    rows = [("Name", "Layer", "From", "Output", "Parameters")]
    names = node_names(nodes, layer_names)
    seen: set[Layer] = set()
    for before, node in zip([None, *nodes], nodes, strict=False):
        sources = "" if node.inputs == (before,) else ", ".join(names[source] for source in node.inputs)
        if not isinstance(node.layer, Layer):
            rows.append((names[node], repr(node.layer) if node.layer else "Input", sources, str(node.shape), ""))
            continue
        count = sum(each.size for _, each in node.layer._named_parameters() if each.learned)
        shown = "" if not count else "shared" if node.layer in seen else f"{count:,}"
        rows.append((names[node], repr(node.layer), sources, str(node.shape), shown))
        seen.add(node.layer)
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in zip(*columns, strict=True)]
    learned = {each for layer in seen for _, each in layer._named_parameters() if each.learned}
    frozen = sum(each.size for each in learned if each.frozen)
    total = f"{sum(each.size for each in learned):,} parameters" + (f", {frozen:,} of them frozen" if frozen else "")
    return Summary("\n".join([*lines, total]))
