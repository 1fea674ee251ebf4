"""Training and evaluation."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from jitnet.core import checks
from jitnet.core.errors import ArgumentError, ArgumentTypeError
from jitnet.core.ranks import ranks_of
from jitnet.data.splits import split_rng
from jitnet.engine.plan_cache import capacity_for
from jitnet.networks.internals import internals_of
from jitnet.networks.network import Network, one_or_list, require_network
from jitnet.primitives.norms import BatchNorm
from jitnet.storage.files import PathLike
from jitnet.training.callbacks import CALLBACKS, Callback, Run
from jitnet.training.checkpoint import Checkpoint, checksums, fingerprint
from jitnet.training.custom_statistics import custom_statistics
from jitnet.training.fitting import Fitting
from jitnet.training.losses.base import LossLike
from jitnet.training.losses.functions import FunctionLoss
from jitnet.training.objective import Objective, refuse_overrides
from jitnet.training.optim.base import Optimizer, OptimizerLike, as_optimizer
from jitnet.training.optim.saving import optimizer_spec
from jitnet.training.samples import ClassWeights, Samples, check_samples, hold_out
from jitnet.training.sources import (
    MEMBERS,
    Arrays,
    Batches,
    PaddingCheck,
    Part,
    Source,
    is_iterable_of_batches,
    is_one_data_set,
    members_of,
)
from jitnet.training.steps.carrying import windowing_for
from jitnet.training.steps.divergence import divergence
from jitnet.training.steps.runner import Runner

_SHUFFLE_STREAM = 2
Method = TypeVar("Method", bound=Callable[..., Any])


def _ending_together(method: Method) -> Method:
    @functools.wraps(method)
    def guarded(self: "Trainer", *arguments: Any, **options: Any) -> Any:
        with self._ranks.ending_together():
            return method(self, *arguments, **options)

    return cast(Method, guarded)


def _weight_sums(training: Source) -> list[str | None]:
    weights = [each.sample_weights for each in training.samples.targets] if isinstance(training, Arrays) else []
    return [None if each is None else f"{each.sum():.6g}" for each in weights]


class Trainer:
    """Trains one network with one optimizer.

    Args:
        loss: A name, an object or a function of nodes, `f(outputs, targets)`; or a list with one for each output.
        optimizer: A name or an object.
        metrics: Names or functions `f(targets, predictions)`, or a list of them for each output. The default is
            accuracy for a classifier.
        loss_weights: How much each output's loss counts.
        seed: Fixes shuffling and the validation split. The default is the network's.
        algorithm: "bptt", or "rtrl", which gives the same gradient with memory that does not grow with the length.
        truncate: Let BPTT's gradient flow only within windows of this many steps. The state carries on.
        precision: "bf16" rounds the factors of training's matrix products to bfloat16. Sums and weights stay float32.
        comm: An mpi4py communicator, whose ranks share out each batch. All make the same calls with the same data.
    """

    _epochs_for_a_line = 1  # of progress

    def __init__(
        self,
        net: Network,
        loss: LossLike | Sequence[LossLike] = "cross_entropy",
        optimizer: OptimizerLike = "adam",
        *,
        metrics: Any = None,
        loss_weights: Sequence[float] | None = None,
        seed: int | None = None,
        algorithm: str = "bptt",
        truncate: int | None = None,
        precision: str = "full",
        comm: Any = None,
    ) -> None:
        require_network(net)
        self.seed = net.seed if seed is None else checks.integer("seed", seed, 0)
        self._objective = Objective(net, loss, loss_weights, metrics, precision)
        self._ranks = ranks_of(comm)
        windowing = windowing_for(net, self._objective, algorithm, truncate)
        self._runner = Runner(net, self._objective, as_optimizer(optimizer), windowing, self._ranks)
        with self._ranks.ending_together():
            self._start_alike()
        if self._ranks.size > 1:
            internals_of(net).timeline.require_separate_samples("Training over MPI")
        refuse_overrides(net, self.optimizer)
        self.optimizer._attach(net)
        self.history: dict[str, list[Any]] = {}  # of the latest `fit`, also if that was cut short
        self.validation_rows = np.zeros(0, np.int64)  # those that the latest `fit` held out

    def _start_alike(self) -> None:
        """Give all ranks the weights and the seeds of the first."""
        net, ranks = self.net, self._ranks
        if ranks.size == 1:
            return
        if net.device != "cpu":
            raise ArgumentError(f"Training over MPI is for networks on the CPU, and this one is on {net.device}.")
        if self._runner.windowing and any(isinstance(node.op, BatchNorm) for node in internals_of(net).timeline.nodes):
            raise ArgumentError("Over MPI, BatchNorm cannot go with truncate or RTRL. Use LayerNorm.")
        if not all(each.frozen for each in custom_statistics(net)):
            raise ArgumentError(
                "Over MPI, the statistics of a CustomLayer would see only a share of each batch. Freeze the layer, or "
                "train in one process."
            )
        for each in self._objective.losses:
            if each._is_in_python:
                raise ArgumentError(
                    f"Over MPI, the value_and_grad of {type(each).__name__} would see only a share of each batch. "
                    "Write the loss as a @jn.loss."
                )
        values = internals_of(net).flat.values
        ranks.require_same(
            {
                "the network's size": f"{values.size} {values.dtype} values",
                "what is frozen": [key for key, each in internals_of(net).parameters.items() if each.frozen],
                "the loss": repr(one_or_list(self._objective.losses)),
                "the optimizer": optimizer_spec(self.optimizer, net),
            }
        )
        ranks.take_from_first(values)
        internals_of(net).store.note_new_weights()
        self.seed, internals_of(net).random_state = ranks.gather((self.seed, internals_of(net).random_state))[0]

    @property
    def net(self) -> Network:
        return self._runner.net

    @property
    def optimizer(self) -> Optimizer:
        return self._runner.optimizer

    @property
    def loss(self) -> Any:
        return one_or_list([each._function if type(each) is FunctionLoss else each for each in self._objective.losses])

    @_ending_together
    def step(self, x: Any, y: Any = None, sample_weight: Any = None, *, lengths: Any = None) -> float:
        """One update on one batch. Returns the loss before it."""
        samples = self._check(x, y, sample_weight, lengths)
        count = len(samples.rows)
        burst = self._runner.burst(Part(samples, count, capacity_for(count), is_last=False), learns=True)
        if burst.diverged:
            what = f"the loss or its gradient is not finite at step {self.optimizer._state.steps + 1}"
            raise divergence(what, burst.culprit)
        return burst.last_loss(self._objective.loss_weights)

    @_ending_together
    def evaluate(
        self, x: Any, y: Any = None, sample_weight: Any = None, *, lengths: Any = None, batch_size: int | None = None
    ) -> dict[str, Any]:
        """The loss and the metrics, in prediction mode, on arrays or on an iterable of batches."""
        if y is None and sample_weight is None and lengths is None and self._is_batches(x):
            return self._runner.evaluate(Batches("x", x, 1, self._check, self._ranks, self._objective.needs_targets))
        return self._runner.evaluate(self._for_evaluation(self._check(x, y, sample_weight, lengths), batch_size))

    @_ending_together
    def fit(
        self,
        x: Any,
        y: Any = None,
        *,
        epochs: int = 1,
        batch_size: int = 32,
        validation: Any = None,
        shuffle: bool = True,
        progress: bool = True,
        callbacks: Sequence[Callback] | None = None,
        sample_weight: Any = None,
        class_weight: Any = None,
        lengths: Any = None,
        groups: Any = None,
        split: str = "random",
        checkpoint: PathLike | None = None,
        resume: bool = False,
    ) -> dict[str, list[Any]]:
        """Train, and return each metric's value for each epoch.

        Args:
            x: The inputs; or, without `y`, an iterable of batches. A batch is `(x, y[, sample_weight[, lengths]])`, or
                a mapping with those keys.
            validation: A fraction or an array of row numbers to hold out, data in the form of a batch, or an iterable
                of batches.
            sample_weight: One weight for each sample, or for each position of each sample's output.
            class_weight: A list, a mapping from classes, or "balanced". It stays out of the metrics and of
                `val_loss`, and gives a `val_weighted_loss`.
            lengths: Of each sequence, if x is padded. A list of arrays needs none.
            groups: A label for each sample. A held-out fraction takes whole groups.
            split: "random" (stratified for a classifier) or "last", for data in time order.
            checkpoint: A file to keep the run's state in: often, at the end, and after Ctrl-C or SIGTERM.
            resume: Go on from that file, if it exists. The other arguments must be as they were, but for `epochs`.
        """
        epochs = checks.integer("epochs", epochs)
        batch_size = checks.integer("batch_size", batch_size)
        callbacks = callbacks if isinstance(callbacks, list | tuple) else [callbacks]  # type: ignore[list-item]
        listeners = [CALLBACKS.resolve(each, Callback) for each in callbacks if each is not None]
        is_fraction = np.isscalar(validation) and validation != 0
        if not is_fraction and (groups is not None or split != "random"):
            raise ArgumentError("groups and split say how to hold out a fraction, so they need one: validation=0.1.")
        is_fraction |= isinstance(validation, np.ndarray) and validation.ndim == 1 and validation.dtype.kind in "iu"
        if checks.flag("resume", resume) and checkpoint is None:
            raise ArgumentError("resume=True needs the file to go on from: checkpoint=path.")
        self._start_alike()
        keeper = None if checkpoint is None else Checkpoint(checkpoint, resume, self._ranks)
        self.seed = keeper.saved_seed(self.seed) if keeper else self.seed
        held_out, padding = None, PaddingCheck(self._check)
        if not (validation is None or is_fraction or np.isscalar(validation)):
            held_out = self._validation_source(validation, epochs, batch_size, padding.validation)

        training: Source
        self.validation_rows = np.zeros(0, np.int64)
        if y is None and self._is_batches(x):
            if is_fraction or sample_weight is not None or lengths is not None or isinstance(class_weight, str):
                raise ArgumentError(
                    "An iterable of batches cannot go with a validation fraction, sample_weight, lengths or "
                    '"balanced". Pass validation data, and weights and lengths as the last members of each batch.'
                )
            weigh = self._class_weights(class_weight, None)
            check = (lambda *batch: weigh(padding.training(*batch))) if weigh else padding.training
            training = Batches("x", x, epochs, check, self._ranks, self._objective.needs_targets)
        else:
            samples = padding.training(x, y, sample_weight, lengths, "")
            if is_fraction:
                rng = split_rng(self.seed)
                samples, rest = hold_out(samples, self.net, self._objective.losses[0], validation, split, groups, rng)
                held_out, self.validation_rows = self._for_validation(rest, batch_size), rest.rows
            weigh = self._class_weights(class_weight, samples)
            training = Arrays(weigh(samples) if weigh else samples, batch_size)

        run = Run(self, self.net, epochs)
        self.history = run.history
        shuffle_seed = (self.seed, _SHUFFLE_STREAM) if checks.flag("shuffle", shuffle) else None
        if keeper or self._ranks.size > 1:
            kinds = ", ".join(type(each).__name__ for each in listeners)
            identity = {"seed": self.seed, "shuffling": shuffle, "the list of callbacks": kinds} | fingerprint(training)
            uses = {"epochs": epochs, "having a checkpoint": bool(keeper), "having validation data": bool(held_out)}
            self._ranks.require_same(identity | uses | {"the sum of the weights": _weight_sums(training)})
            if keeper:
                keeper.identity = identity
                keeper.checksums = self._ranks.on_first(lambda: checksums(training, held_out, self.net.dtype))
        Fitting(self._runner, run, training, held_out, weigh, listeners, shuffle_seed, progress, keeper).run_epochs()
        return run.history

    def _check(self, x: Any, y: Any, sample_weight: Any, lengths: Any, prefix: str = "") -> Samples:
        in_steps = self._runner.windowing is not None
        return check_samples(self.net, self._objective, x, y, sample_weight, lengths, prefix, in_steps, self._ranks)

    def _is_batches(self, given: Any) -> bool:
        """Without targets, a list of arrays is the network's inputs, or sequences."""
        is_data = isinstance(given, list | tuple) and not all(isinstance(each, tuple | Mapping) for each in given)
        return is_iterable_of_batches(given) and (self._objective.needs_targets or not is_data)

    def _for_validation(self, samples: Samples, batch: int) -> Arrays:
        """A loss that looks across the batch is comparable only at the same batch size."""
        return self._for_evaluation(samples, batch if samples.graph.timeline.across_batch else None)

    def _class_weights(self, given: Any, training: Samples | None) -> ClassWeights | None:
        return None if given is None else ClassWeights(self.net, self._objective.losses, given, training)

    def _for_evaluation(self, samples: Samples, batch: int | None = None) -> Arrays:
        return Arrays(
            samples, self._runner.evaluation_batch(samples) if batch is None else checks.integer("batch_size", batch)
        )

    def _validation_source(self, given: Any, epochs: int, batch: int, check: Callable[..., Samples]) -> Source:
        if not (self._objective.needs_targets or isinstance(given, Mapping) or self._is_batches(given)):
            given = dict(zip(MEMBERS, given if isinstance(given, tuple) else [given], strict=False))
        if is_one_data_set(given):
            return self._for_validation(check(*members_of(given), "validation "), batch)
        if isinstance(given, tuple) or not is_iterable_of_batches(given):
            raise ArgumentTypeError(f"validation must be a fraction, (x, y) or batches, got {type(given).__name__}.")
        return Batches("validation", given, epochs, check, self._ranks, self._objective.needs_targets)
