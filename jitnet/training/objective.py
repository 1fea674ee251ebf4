"""What a network is trained for: a loss, a weight and some metrics for each of its outputs."""

import itertools
import operator
from typing import TYPE_CHECKING, Any

import numpy as np

from jitnet.core import checks, cpu
from jitnet.core.errors import ArgumentError, DeviceError
from jitnet.core.ranks import Ranks
from jitnet.data.arrays import one_for_each
from jitnet.layers.activations import Sigmoid, Softmax
from jitnet.networks.network import Network
from jitnet.training.losses import as_loss
from jitnet.training.metrics import Metric, Outcomes, as_metric
from jitnet.training.samples import Samples

if TYPE_CHECKING:
    from jitnet.training.stepper import Burst


def _require_bfloat16(net: Network) -> None:
    if net.dtype != np.float32 or net.device != "cpu":
        raise ArgumentError(f'precision="bf16" needs a float32 network on the CPU, got {net.dtype} on {net.device}.')
    if not cpu.has_bfloat16():
        raise DeviceError(
            f'precision="bf16" needs a processor with AVX512-BF16, such as AMD Zen 4 or Intel Sapphire Rapids. This '
            f"one, {cpu.name()}, has none, so leave precision out."
        )


class Objective:
    def __init__(self, net: Network, loss: Any, loss_weights: Any, metrics: Any, precision: str = "full") -> None:
        self.in_bfloat16 = checks.choice("precision", precision, ("full", "bf16")) == "bf16"
        if self.in_bfloat16:
            _require_bfloat16(net)
        count, self.columns = len(net._output_shapes), [shape[-1] for shape in net._output_shapes]

        def for_each(name: str, given: Any, is_list: bool) -> list[Any]:
            if not is_list or (count == 1 and len(given) == 1):
                return [given[0] if is_list else given] * count
            return [member for _, member in one_for_each(name, given, count, "outputs")]

        self.losses = [as_loss(each) for each in for_each("loss", loss, isinstance(loss, list | tuple))]
        weights = for_each("loss_weights", 1.0 if loss_weights is None else loss_weights, np.ndim(loss_weights) > 0)
        self.loss_weights = [checks.number("Each of loss_weights", each, minimum=0) for each in weights]
        is_nested = isinstance(metrics, list | tuple) and any(isinstance(each, list | tuple) for each in metrics)
        self.metrics: list[list[Metric]] = []
        self.absorbs_final: list[bool] = []
        outputs = zip(
            self.losses, for_each("metrics", metrics, is_nested), net._output_shapes, net._final_nodes(), strict=True
        )
        for each, names, shape, final in outputs:
            each._check_output(shape)
            names = ["accuracy"] * each._classifies if names is None else names
            self.metrics.append([as_metric(name) for name in (names if isinstance(names, list | tuple) else [names])])
            if len({metric.name for metric in self.metrics[-1]}) < len(self.metrics[-1]):
                raise ArgumentError("Two metrics have the same name. Define each function with def and its own name.")
            link = {Softmax: "softmax", Sigmoid: "sigmoid"}.get(type(final.layer))
            if link == each._link == "softmax" and final.shape[-1] != shape[-1]:
                raise ArgumentError(
                    f"The final softmax is over {final.shape[-1]} values, but the output has {shape[-1]} classes."
                )
            if link and each._link and link != each._link:
                raise ArgumentError(
                    f"The network ends in a {link}, but {each!r} applies a {each._link} to logits. Remove that layer, "
                    f"or use {'cross_entropy' if link == 'softmax' else 'binary_cross_entropy'}."
                )
            self.absorbs_final.append(link is not None and link == each._link)
        self.prefixes = [""] if count == 1 else [f"output{index}_" for index in range(count)]


class Tally:
    """An epoch's figures, gathered a burst at a time. Every sample counts by its weight, whatever its batch's size."""

    def __init__(self, objective: Objective) -> None:
        self._objective, self.samples = objective, 0
        self._sums = [[0.0, 0.0] for _ in objective.losses]  # of the terms, and of what their mean divides by
        self._parts: list[list[list[Any]]] = [[[] for _ in metrics] for metrics in objective.metrics]

    def memory(self) -> Any:
        return [self.samples, self._sums, self._parts]

    def remember(self, memory: Any) -> None:
        samples, sums, parts = memory
        self.samples = checks.count("samples", samples)
        self._sums = np.array(sums, float).reshape(len(self._sums), 2).tolist()
        for own, saved in zip(itertools.chain(*self._parts), itertools.chain(*parts), strict=True):
            own += saved
        if self.samples:
            self.figures()  # damage shows now, while the file can be named

    def add(self, burst: "Burst") -> None:
        self.samples += len(burst.rows)
        for sums, totals, divisors in zip(self._sums, burst.totals, burst.divisors, strict=True):
            sums[:] = sums[0] + sum(totals.tolist()), sums[1] + sum(divisors.tolist())

    def add_outputs(self, samples: Samples, index: int, rows: np.ndarray, outputs: np.ndarray) -> None:
        """What the output numbered `index` gave for some rows of its targets."""
        if metrics := self._objective.metrics[index]:
            outcomes = self._outcomes(index, samples, rows, outputs)
            for metric, parts in zip(metrics, self._parts[index], strict=True):
                parts.append(metric.summarize(outcomes))

    def add_summaries(self, own: "Tally", ranks: Ranks) -> None:
        """Take over what each rank's tally has of its outputs."""
        for other in ranks.gather(own._parts):
            for parts, more in zip(itertools.chain(*self._parts), itertools.chain(*other), strict=True):
                parts += more

    def _outcomes(self, index: int, samples: Samples, rows: np.ndarray, kept: np.ndarray) -> Outcomes:
        loss, given = self._objective.losses[index], samples.metric_weights[index]
        outputs = kept.reshape(-1, self._objective.columns[index])
        targets = samples.targets[index].values[rows].reshape(len(outputs), -1)
        if given is None:
            weights = np.ones(len(outputs))
        else:
            weights = np.repeat(given[rows].astype(np.float64), len(outputs) // (len(rows) * given.shape[1]))
            outputs, targets, weights = outputs[weights > 0], targets[weights > 0], weights[weights > 0]
        return Outcomes(outputs, targets, weights, loss._link, 0.0 if loss._classifies else 0.5)

    @property
    def loss(self) -> float:
        return sum(map(operator.mul, self._objective.loss_weights, self._means()))

    def _means(self) -> list[float]:
        return [total / divisor if divisor else 0.0 for total, divisor in self._sums]

    def figures(self) -> dict[str, Any]:
        figures: dict[str, Any] = {"loss": self.loss}
        for index, prefix in enumerate(self._objective.prefixes):
            figures.setdefault(f"{prefix}loss", self._means()[index])
            for metric, parts in zip(self._objective.metrics[index], self._parts[index], strict=True):
                figures[prefix + metric.name] = metric.combine(parts)
        return figures
