"""A network as a table."""

from collections.abc import Mapping, Sequence

from jitnet.ir.nodes import Node
from jitnet.layers.base import Layer


class Summary(str):
    """Text that shows as itself at a prompt, not in quotes."""

    def __repr__(self) -> str:
        return str(self)


def summarize(nodes: Sequence[Node], layer_names: Mapping[Layer, str]) -> Summary:
    rows = [("Name", "Layer", "From", "Output", "Parameters")]
    names: dict[Node, str] = {}
    seen: set[Layer] = set()
    for node in nodes:
        if node.layer is None:
            names[node] = f"input:{len(names)}"
            rows.append((names[node], "Input", "", str(node.shape), ""))
            continue
        follows_on = node.inputs == (next(reversed(names), None),)
        sources = "" if follows_on else ", ".join(names[source] for source in node.inputs)
        if not isinstance(node.layer, Layer):
            names[node] = f"op:{len(rows) - sum(name.startswith('input:') for name in names.values()) - 1}"
            rows.append((names[node], repr(node.layer), sources, str(node.shape), ""))
            continue
        count = sum(each.size for _, each in node.layer._named_parameters() if each.learned)
        names[node] = layer_names[node.layer]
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
