"""The loop over epochs behind `Trainer.fit`."""

import contextlib
import math
import sys
from collections.abc import Sequence
from dataclasses import astuple, replace
from typing import Any

import numpy as np

from jitnet.core import checks, native
from jitnet.data.arrays import value_range
from jitnet.networks.internals import internals_of
from jitnet.networks.loading import damage_explained
from jitnet.training.callbacks import Callback, Run, wants_each_step
from jitnet.training.checkpoint import Checkpoint
from jitnet.training.optim.schedules import Fit
from jitnet.training.progress import Progress
from jitnet.training.samples import ClassWeights, Samples
from jitnet.training.sources import Arrays, Part, Source
from jitnet.training.steps.divergence import divergence
from jitnet.training.steps.runner import Runner
from jitnet.training.tally import Tally

_SAVED = ("epoch", "step", "loss", "figures", "history", "stop_reason")


class Fitting:
    """One call of `fit`. `shuffle_seed` is None for no shuffling."""

    def __init__(
        self,
        runner: Runner,
        run: Run,
        training: Source,
        validation: Source | None,
        class_weights: ClassWeights | None,
        callbacks: Sequence[Callback],
        shuffle_seed: Sequence[int] | None,
        show_progress: bool,
        checkpoint: Checkpoint | None,
    ) -> None:
        self._runner, self._run, self._training, self._validation = runner, run, training, validation
        self._callbacks, self._shuffle_seed, self._optimizer = callbacks, shuffle_seed, runner.optimizer
        self._progress = Progress(show_progress and runner.ranks.rank == 0, run.epochs, training.sample_count)
        self._most_steps = 1 if any(map(wants_each_step, callbacks)) else sys.maxsize
        self._checkpoint, self._class_weights = checkpoint, class_weights
        # For each output, the sum and the number of its weights. Of an iterable's, those that have come so far.
        self._weight_totals = np.zeros((len(runner.objective.losses), 2))
        if isinstance(training, Arrays):
            self._count_weights(training.samples)
        self._tally: Tally | None = None  # while an epoch is under way

    def run_epochs(self) -> None:
        run, optimizer, batches = self._run, self._optimizer, self._training.batch_count
        with contextlib.ExitStack() as stack:
            if self._checkpoint:
                stack.enter_context(self._checkpoint.holding_signals(says=self._progress.enabled))
            stack.enter_context(native.on_compile(self._progress.compiling))
            stack.callback(self._progress.close)
            stack.callback(setattr, optimizer, "_fit", None)
            if batches:
                steps_per_epoch = math.ceil(batches / optimizer.accumulate)
                optimizer._fit = Fit(optimizer._state.steps, optimizer._state.epochs, steps_per_epoch, run.epochs)
            run.lr = optimizer._latest_rate()
            for callback in self._callbacks:
                callback.on_fit_begin(run)
                stack.callback(callback.on_fit_end, run)
            self._resume()
            self._share_stop()
            while self._tally or (run.epoch < run.epochs and not run.stop_reason):
                self._save()
                self._run_epoch()
                self._tally = None
            self._save(is_last=True)
            if run.stop_reason:
                self._progress.say(f"Stopped in epoch {run.epoch}: {run.stop_reason}.")

    def _save(self, *, is_last: bool = False) -> None:
        def progress() -> dict[str, Any]:
            return {name: getattr(self._run, name) for name in _SAVED} | {
                "fit": self._optimizer._fit and astuple(self._optimizer._fit),
                "tally": self._tally and self._tally.memory(),
                "weight_totals": self._weight_totals.tolist(),
                "weighs_validation": self._class_weights is not None,
                "callbacks": [callback.memory() for callback in self._callbacks],
            }

        if self._checkpoint:
            self._checkpoint.save_if_due(self._run.net, self._optimizer, progress, is_last=is_last)

    def _resume(self) -> None:
        run = self._run
        if not self._checkpoint or (progress := self._checkpoint.restore(run.net, self._optimizer)) is None:
            return
        with damage_explained(self._checkpoint.path):
            run.history.update({name: [*values] for name, values in progress["history"].items()})
            run.epoch, run.step = (checks.count(name, progress[name]) for name in ("epoch", "step"))
            run.loss = float(progress["loss"])
            run.figures = {**progress["figures"]}
            run.stop_reason = progress["stop_reason"]
            if self._optimizer._fit:
                step, epoch = (checks.count("fit", each) for each in progress["fit"][:2])
                self._optimizer._fit = replace(self._optimizer._fit, first_step=step, first_epoch=epoch)
            run.lr = self._optimizer._latest_rate()
            if not isinstance(self._training, Arrays):  # whose weights were all counted at the start
                self._weight_totals[:] = progress["weight_totals"]
            self._class_weights = self._class_weights if progress["weighs_validation"] else None
            for callback, memory in zip(self._callbacks, progress["callbacks"], strict=True):
                callback.remember(memory)
            if progress["tally"]:
                self._tally = Tally(self._runner.objective)
                self._tally.remember(progress["tally"])
        is_over = not self._tally and run.epoch >= run.epochs
        hint = " All epochs are done; ask for more to train on." if is_over else ""
        self._progress.say(f"Resuming after step {run.step:,}.{hint}")

    def _tell(self, event: str) -> None:
        for callback in self._callbacks:
            getattr(callback, event)(self._run)
        self._share_stop()

    def _share_stop(self) -> None:
        if self._callbacks:  # a time limit, for one, may be reached on one rank only
            self._run.stop_reason = next(filter(None, self._runner.ranks.gather(self._run.stop_reason)), None)

    def _run_epoch(self) -> None:
        run = self._run
        if self._tally is None:
            run.epoch, self._tally = run.epoch + 1, Tally(self._runner.objective)
            self._tell("on_epoch_begin")
        state, tally, done = self._optimizer._state, self._tally, self._tally.samples
        self._progress.begin_epoch(run.epoch)
        # Seeded by the optimizer's count of epochs, so that two fits of one epoch equal one fit of two
        rng = None if self._shuffle_seed is None else np.random.default_rng([*self._shuffle_seed, state.epochs])
        for part in self._training.parts(rng):
            self._train_on(part.after(done) if done else part, tally)
            done = max(0, done - len(part.samples.rows))
            if run.stop_reason:
                break
        if not tally.samples:
            return
        state.epochs += 1
        flat = internals_of(run.net).flat
        self._runner.ranks.take_from_first(flat.values)  # other hosts may have rounded otherwise
        internals_of(run.net).store.note_new_weights()
        if not all(math.isfinite(end) for part in flat.parts for end in value_range(flat.values[part])):
            raise divergence(f"the weights are not finite after step {run.step} (epoch {run.epoch})")
        run.figures = tally.results() | self._validate() | {"lr": run.lr}
        for name, value in run.figures.items():
            run.history.setdefault(name, []).append(value)
        if run.epoch in (1, run.epochs) or run.epoch % run.trainer._epochs_for_a_line == 0:
            self._progress.end_epoch(run.epoch, run.figures)
        for schedule in self._optimizer._schedules():
            schedule._observe(run.figures)
        self._tell("on_epoch_end")

    def _count_weights(self, samples: Samples) -> None:
        self._weight_totals += [targets.weight_totals(samples.rows) for targets in samples.targets]

    def _with_mean_weights(self, part: Part) -> Part:
        if not isinstance(self._training, Arrays):
            self._count_weights(part.samples)
        if all(targets.weights is None for targets in part.samples.targets):
            return part
        return replace(part, samples=replace(part.samples, mean_weights=np.divide(*self._weight_totals.T).tolist()))

    def _train_on(self, part: Part, tally: Tally) -> None:
        run = self._run
        while len(part.samples.rows) and not run.stop_reason:
            self._tell("on_step_begin")
            if run.stop_reason:
                return
            part = part if part.samples.mean_weights else self._with_mean_weights(part)
            # One burst at a time, since a callback may freeze a layer or change the optimizer, and so the plan
            burst = self._runner.burst(part, learns=True, tally=tally, most_steps=self._most_steps)
            run.step += len(burst.totals[0])
            if burst.diverged:
                what = f"the loss or its gradient is not finite at step {run.step + 1} (epoch {run.epoch})"
                raise divergence(what, burst.culprit)
            part, run.loss = part.after(len(burst.rows)), burst.last_loss(self._runner.objective.loss_weights)
            run.lr = self._optimizer._latest_rate()
            if self._progress.enabled:
                self._progress.update(run.epoch, tally.samples, tally.loss)
            self._tell("on_step_end")
            self._save()

    def _validate(self) -> dict[str, Any]:
        if self._validation is None:
            return {}
        metrics = self._runner.evaluate(self._validation, self._class_weights)
        if not math.isfinite(metrics["loss"]):
            raise divergence(f"the validation loss is not finite after step {self._run.step} (epoch {self._run.epoch})")
        return {f"val_{name}": value for name, value in metrics.items()}
