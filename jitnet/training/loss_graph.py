"""A network's graph, carried on through its loss functions."""

from collections.abc import Sequence
from typing import NamedTuple

from jitnet import ops
from jitnet.compiler.timeline import Timeline
from jitnet.core.checks import Shape
from jitnet.core.errors import ArgumentError
from jitnet.ir.nodes import Node, in_order
from jitnet.ir.operators import expanding
from jitnet.ir.primitive import label
from jitnet.ir.sizes import is_per_sample
from jitnet.layers.base import Layer
from jitnet.networks import assembly, sharing
from jitnet.networks.internals import internals_of
from jitnet.networks.network import Network
from jitnet.ops.functions.fixing import hold_fixed
from jitnet.primitives.arrangement import Broadcast
from jitnet.primitives.sources import GivenTarget
from jitnet.training.losses.base import Loss
from jitnet.training.losses.functions import FunctionLoss
from jitnet.training.losses.on_nodes import Terms, ends_in_link


class TargetForm(NamedTuple):
    """Of something that a loss function is given."""

    loss: int
    shape: Shape  # of a sample, or of a step
    steps_of: int | None = None  # the output whose steps it has


class LossGraph:
    """The timeline's outputs are, for each loss, what it takes, and then what its metrics take.

    A single function is given all the network's outputs, and its metrics the first.
    """

    def __init__(self, net: Network, losses: Sequence[Loss], forms: Sequence[TargetForm], is_padded: bool) -> None:
        outputs, inputs = net._outputs, internals_of(net).timeline.inputs
        terms: dict[int, Node] = {}
        for index, loss in enumerate(losses):
            if isinstance(loss, FunctionLoss):
                targets = [_target(place, form, outputs) for place, form in enumerate(forms) if form.loss == index]
                own = outputs if len(losses) == 1 else [outputs[index]]
                terms[index] = _with_others_fixed(net, loss._terms_of_outputs(own, targets, is_padded=is_padded))
                _require_own(net, loss, terms[index], own)
        nodes = in_order([*inputs, *outputs, *terms.values()])
        new: dict[Node, Node] = {}
        assembly.expanded(nodes, new)
        called = {node.inputs[0]: node.layer.loss for node in nodes if isinstance(node.layer, Terms)}
        called |= {y: loss for y, loss in zip(outputs, losses, strict=False) if not isinstance(loss, FunctionLoss)}
        # For each output, how its loss makes probabilities of it
        self.links = [called[y]._link_for(y.dims[-1] if y.shape else 1) if y in called else None for y in outputs]
        observed = [
            assembly.without_final(new[y]) if y in called and ends_in_link(new[y], called[y]) else new[y]
            for y in outputs[: len(losses)]
        ]
        self.is_one_for_all = [index in terms and not terms[index].dims for index in range(len(losses))]
        taken = [
            _for_each_sample(new[terms[index]], inputs[0]) if index in terms else each
            for index, each in enumerate(observed)
        ]
        self.timeline = Timeline(inputs, [*taken, *observed])


def _target(place: int, form: TargetForm, outputs: Sequence[Node]) -> Node:
    target = GivenTarget(place, 1 if form.steps_of is None else 2, form.shape)(outputs[form.steps_of or 0])
    target.origin = "the targets"
    return target


def _for_each_sample(terms: Node, x: Node) -> Node:
    if is_per_sample(terms.dims):
        return terms
    with expanding():
        return label(Broadcast()(ops.sum(terms), GivenTarget(-1, 1, ())(x)), [terms, x], "the loss")


def _with_others_fixed(net: Network, terms: Node) -> Node:
    """Another network that the loss calls keeps its weights. With one store for both, each sees all updates."""
    held = set(internals_of(net).parameters.values())
    called = [node for node in in_order([terms], set(net._nodes)) if isinstance(node.layer, Network)]
    others = {node for node in called if not held.issuperset(internals_of(node.layer).parameters.values())}
    for other in (node.layer for node in others):
        if (other.dtype, other.device) != (net.dtype, net.device):
            raise ArgumentError(
                f"The loss function calls a network of {other.dtype} on {other.device}, but trains one of {net.dtype} "
                f"on {net.device}."
            )
        networks = [internals_of(each) for each in (*net._networks(), *other._networks())]
        sharing.settle(networks, net.dtype, internals_of(net).store.device, has_layout=False)

    new = {node: node for node in net._nodes}
    for node in in_order([terms], new):
        same = node.with_inputs([new[x] for x in node.inputs])
        new[node] = hold_fixed(same, *same.inputs) if node in others else same
    return new[terms]


def _require_own(net: Network, loss: Loss, terms: Node, outputs: Sequence[Node]) -> None:
    nodes = in_order([terms])
    added, held = [node for node in nodes if node not in set(net._nodes)], set(internals_of(net).parameters.values())
    for node in added:
        if node.layer is None:
            raise ArgumentError(f"The loss function {loss!r} uses a jn.Input that is not one of this network's.")
        if isinstance(node.layer, Layer) and not isinstance(node.layer, Network):
            own = dict(node.layer._named_parameters()) or node.layer._make_parameters(*(x.shape for x in node.inputs))
            if not held.issuperset(own.values()):
                raise ArgumentError(
                    f"The loss function {loss!r} uses {node.layer!r}, whose weights are not the network's, so nothing "
                    "would train or save them. Use it in the Graph, and give its result to the loss as an output."
                )
    assembly.make_parameters(added)  # which checks their shapes
    if not any(isinstance(node.layer, Layer) or node in outputs for node in in_order([terms], sources=_values_read)):
        raise ArgumentError(f"The result of the loss function {loss!r} does not depend on the network.")


def _values_read(node: Node) -> Sequence[Node]:
    return () if isinstance(node.layer, GivenTarget) else node.inputs
