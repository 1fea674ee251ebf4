import itertools

import pytest

import jitnet as jn
from tests.support import assert_same_state, blobs, small_classifier

X, Y = blobs()


def fit(*callbacks, lr=0.05, trainer=None, **options):
    trainer = trainer or jn.Trainer(small_classifier(), optimizer=jn.SGD(lr))
    trainer.fit(X, Y, **{"epochs": 50, "batch_size": 45, **options}, callbacks=callbacks, progress=False)
    return trainer


def test_events_come_in_order_and_see_the_loss():
    events, listener = [], jn.Callback()
    for event in ("fit_begin", "epoch_begin", "step_begin", "step_end", "epoch_end", "fit_end"):
        setattr(listener, f"on_{event}", lambda run, event=event: events.append((event, run.step, run.loss)))
    history = fit(listener, epochs=1).history
    assert [event[:2] for event in events] == [
        ("fit_begin", 0), ("epoch_begin", 0), ("step_begin", 0), ("step_end", 1), ("step_begin", 1), ("step_end", 2),
        ("epoch_end", 2), ("fit_end", 2),
    ]  # fmt: skip
    assert (events[3][2] + events[5][2]) / 2 == pytest.approx(history["loss"][0])


def test_a_callback_stops_the_run_at_once():
    class StopAtThree(jn.Callback):
        def on_step_end(self, run):
            if run.step == 3:
                run.stop()

    trainer = fit(StopAtThree())
    assert (trainer.optimizer._state.steps, len(trainer.history["loss"])) == (3, 2)


@pytest.mark.parametrize("ending", ["patience", "epochs", "interrupt"])
def test_early_stopping_restores_the_best_weights_however_the_run_ends(ending):
    class Interrupt(jn.Callback):
        def on_epoch_begin(self, run):
            if run.epoch == 3 and ending == "interrupt":
                raise KeyboardInterrupt

    # Wrong labels, so that the first epoch is the best
    options = {"validation": (X, (Y + 1) % 3), "epochs": 3 if ending == "epochs" else 50}
    trainer = jn.Trainer(small_classifier(), optimizer=jn.SGD(0.05))
    try:
        fit(jn.EarlyStopping(4), Interrupt(), trainer=trainer, **options)
    except KeyboardInterrupt:
        assert ending == "interrupt"
    assert len(trainer.history["loss"]) == {"patience": 5, "epochs": 3, "interrupt": 2}[ending]
    assert_same_state(trainer.net.state_dict(), fit(epochs=1).net.state_dict())
    assert trainer.evaluate(*options["validation"])["loss"] == trainer.history["val_loss"][0]


def test_early_stopping_knows_that_accuracy_should_rise_and_starts_afresh():
    stopping = jn.EarlyStopping(3, monitor="accuracy")
    accuracies = fit(stopping).history["accuracy"]
    assert stopping.best_epoch == accuracies.index(max(accuracies)) + 1 > 1
    assert fit(stopping).history["accuracy"] == accuracies
    with pytest.raises(jn.UnknownNameError, match="no metric 'val_loss'"):
        fit(jn.EarlyStopping(monitor="val_loss"))


def test_stopping_on_a_small_change_of_the_loss():
    changes = [abs(a - b) for a, b in itertools.pairwise(fit(jn.StopOnLossChange(0.02)).history["loss"])]
    assert changes[-1] < 0.02 <= min(changes[:-1])


def test_stopping_on_a_small_change_of_the_weights():
    assert len(fit(jn.StopOnWeightChange(1e-3), lr=jn.StepDecay(0.1, 3, 1e-6, unit="epochs")).history["loss"]) == 4


def test_the_time_limit(monkeypatch):
    class Clock(jn.Callback):
        now = 0

        def on_step_begin(self, run):
            self.now += 1

    clock = Clock()
    monkeypatch.setattr("time.monotonic", lambda: clock.now)
    assert fit(clock, jn.TimeLimit(4.5)).optimizer._state.steps == 5
