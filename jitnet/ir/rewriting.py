"""The one way in which a graph is changed: it is rebuilt from its inputs on, one node at a time."""

from collections import Counter
from collections.abc import Callable, Sequence

from jitnet.ir.nodes import Node, in_order
from jitnet.ir.operators import expanding
from jitnet.ir.primitive import Output, label, read_inputs

# Takes a node whose inputs have been rewritten. Returns a node with the same value, or None if it does not apply.
Rule = Callable[[Node, "Rewriter"], Node | None]


def rebuilt(
    roots: Sequence[Node], make: Callable[[Node, tuple[Node, ...]], Node], new: dict[Node, Node] | None = None
) -> list[Node]:
    """The roots of a new graph, in which `make(node, new_inputs)` has taken the place of each operation.

    `new` maps old nodes to new ones. It may come with replacements, as for the inputs, and it is filled in.
    """
    new = {} if new is None else new
    with expanding():
        for node in in_order(roots, new):
            inputs = tuple(new[source] for source in node.inputs)
            new[node] = label(make(node, inputs), inputs, node.origin) if node.op else node
    return [new[node] for node in roots]


class Rewriter:
    """Applies rules until none matches, and merges equal nodes. It remembers its results from call to call.

    Args:
        rules: Tried in order on each node.
        roots: The whole graph, for rules that ask how a node is used.
    """

    def __init__(self, rules: Sequence[Rule], roots: Sequence[Node] = ()) -> None:
        self._rules = rules
        self._new: dict[Node, Node] = {}
        self._made: dict[tuple[object, tuple[Node, ...]], Node] = {}
        self._absorbed: dict[Node, Node] = {}
        nodes = in_order(roots, (), read_inputs)
        self._uses = Counter([*roots, *(x for y in nodes if not isinstance(y.op, Output) for x in read_inputs(y))])
        self._with_outputs = {node.inputs[0] for node in nodes if isinstance(node.op, Output)}

    def __call__(self, root: Node) -> Node:
        return rebuilt([root], self._rewritten, self._new)[0]

    def is_used_once(self, node: Node) -> bool:
        """Whether only one operation reads the node's value. Its further outputs do not count."""
        return self._uses[node] == 1

    def has_used_outputs(self, node: Node) -> bool:
        """Whether any of its further outputs is read."""
        return node in self._with_outputs

    def absorb(self, producer: Node, fused: Node) -> Node:
        """Note that `fused` does the work of `producer`, and so gives its further outputs from now on."""
        self._absorbed[producer] = fused
        return fused

    def _rewritten(self, old: Node, inputs: tuple[Node, ...]) -> Node:
        while isinstance(old.op, Output) and inputs[0] in self._absorbed:
            inputs = (self._absorbed[inputs[0]], *inputs[1:])
        node = old.with_inputs(inputs)
        if old in self._with_outputs:
            self._with_outputs.add(node)
        for rule in self._rules:
            if (replacement := rule(node, self)) is not None:
                assert replacement.dims == node.dims, f"The rule {rule.__name__} changed the sizes of {node}."
                node = self(label(replacement, inputs, node.origin))
                break
        else:
            node = self._made.setdefault((node.op, node.inputs), node)
        self._new[node] = node
        if node is not old:
            self._uses[node] += self._uses[old]
            if old in self._with_outputs:
                self._with_outputs.add(node)
        return node
