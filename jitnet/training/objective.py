"""What a network is trained for: a loss, a weight and some metrics for each of its outputs."""

import itertools
from typing import Any

import numpy as np

from jitnet.core import checks
from jitnet.core.errors import ArgumentError
from jitnet.core.options import overrides
from jitnet.data.arrays import one_for_each
from jitnet.engine.rounding import checked_precision
from jitnet.networks.internals import internals_of
from jitnet.networks.network import Network
from jitnet.training.loss_graph import LossGraph, TargetForm
from jitnet.training.losses.functions import FunctionLoss, as_loss
from jitnet.training.losses.on_nodes import ends_in_link
from jitnet.training.metrics import Metric, as_metric
from jitnet.training.optim.base import Optimizer


def refuse_overrides(net: Network, optimizer: Optimizer) -> None:
    """Training replays plans, and so never calls these methods."""
    networks = [net, *(layer for _, layer in net._named_layers() if isinstance(layer, Network))]
    for each, name in itertools.product(networks, ("forward", "backward")):
        if overrides(each, Network, name):
            raise ArgumentError(
                f"{type(each).__name__} replaces {name}, which training would not call. Write the model as a "
                "jn.Module or a jn.CustomLayer, or train it in a loop of your own."
            )
    optimizer._require_own_step()


class Objective:
    def __init__(self, net: Network, loss: Any, loss_weights: Any, metrics: Any, precision: str = "full") -> None:
        self.precision = checked_precision(precision, net.dtype, net.device, trains=True)
        self.evaluation_precision = "full"
        self._net, self._graphs = net, dict[Any, LossGraph]()
        shapes = [shape or (1,) for shape in internals_of(net).output_shapes]
        self.columns = [shape[-1] for shape in shapes]
        is_list = isinstance(loss, list | tuple)
        loss = loss if is_list else as_loss(loss)
        count = 1 if isinstance(loss, FunctionLoss) else len(shapes)

        def for_each(name: str, given: Any, is_list: bool) -> list[Any]:
            if not is_list or (count == 1 and len(given) == 1):
                return [given[0] if is_list else given] * count
            return [member for _, member in one_for_each(name, given, count, "outputs")]

        self.losses = [as_loss(each) for each in for_each("loss", loss, is_list)]
        self.has_functions = any(isinstance(each, FunctionLoss) for each in self.losses)
        self.needs_targets = any(getattr(each, "_needs_targets", True) for each in self.losses)
        weights = for_each("loss_weights", 1.0 if loss_weights is None else loss_weights, np.ndim(loss_weights) > 0)
        self.loss_weights = [checks.number("Each of loss_weights", each, minimum=0) for each in weights]
        is_nested = isinstance(metrics, list | tuple) and any(isinstance(each, list | tuple) for each in metrics)
        self.metrics: list[list[Metric]] = []
        for each, names, shape in zip(self.losses, for_each("metrics", metrics, is_nested), shapes, strict=False):
            each._check_output(shape)
            if names is None:
                names = ["accuracy"] if each._classifies else []
            self.metrics.append([as_metric(name) for name in (names if isinstance(names, list | tuple) else [names])])
            if len({metric.name for metric in self.metrics[-1]}) < len(self.metrics[-1]):
                raise ArgumentError("Two metrics have the same name. Define each function with def and its own name.")
        self.absorbs_final = any(list(map(ends_in_link, internals_of(net).timeline.outputs, self.losses)))
        self.prefixes = [""] if count == 1 else [f"output{index}_" for index in range(count)]

    def class_count(self, index: int, link: str | None) -> int:
        """Of an output whose metrics need only each row's predicted class, and otherwise 0."""
        is_one_of_many = self.columns[index] > 1 and link != "sigmoid"
        is_enough = is_one_of_many and all(each.needs_only_classes for each in self.metrics[index])
        return self.columns[index] if is_enough else 0

    def graph_for(self, forms: tuple[TargetForm, ...], is_padded: bool) -> LossGraph:
        """A loss function runs here: once for each shape of its targets."""
        if (key := (forms, is_padded and self.has_functions)) not in self._graphs:
            self._graphs[key] = LossGraph(self._net, self.losses, *key)
        return self._graphs[key]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_graphs": {}}
