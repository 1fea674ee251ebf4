import inspect

import numpy as np
import pytest
from sklearn import datasets, neural_network
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from jitnet.sklearn import JitnetClassifier, JitnetRegressor
from tests.support import assert_close, blobs

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
PAIRS = {JitnetClassifier: neural_network.MLPClassifier, JitnetRegressor: neural_network.MLPRegressor}


@parametrize_with_checks([JitnetClassifier(threads=1), JitnetRegressor(threads=1)])
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("ours", PAIRS)
def test_the_arguments_are_scikit_learns(ours):
    defaults = {
        name: each.default for name, each in inspect.signature(PAIRS[ours]).parameters.items() if name != "loss"
    }
    assert ours().get_params() == defaults | {"dropout": 0, "class_weight": None, "threads": None, "loss": None}


@pytest.mark.parametrize("options", [{}, {"learning_rate": "invscaling", "nesterovs_momentum": False, "momentum": 0}])
@pytest.mark.parametrize("task", ["classes", "two classes", "labels", "values", "counts"])
def test_from_the_same_weights_it_trains_as_scikit_learn_does(task, options):
    x, y = blobs()
    y = {
        "classes": y,
        "two classes": y > 0,
        "labels": (x[:, :2] > 1).astype(int),
        "values": x[:, :2] ** 2,
        "counts": y,
    }[task]
    kind = JitnetRegressor if task in ("values", "counts") else JitnetClassifier
    options = options | {
        "solver": "sgd",
        "alpha": 0.5,
        "batch_size": 30,
        "shuffle": False,
        "warm_start": True,
        "max_iter": 1,
        "random_state": 0,
    }
    ours, theirs = (
        each(
            hidden_layer_sizes=(7,), activation="tanh", **options, **{"loss": "poisson"} if task == "counts" else {}
        ).fit(x, y)
        for each in (kind, PAIRS[kind])
    )
    theirs.coefs_, theirs.intercepts_ = ours.coefs_, ours.intercepts_
    for each in (ours, theirs):
        each.set_params(max_iter=4).fit(x, y)
    for own, expected in zip(ours.coefs_ + ours.intercepts_, theirs.coefs_ + theirs.intercepts_, strict=True):
        assert_close(own, expected, 1e-10)
    assert_close(ours.predict(x).astype(float), theirs.predict(x).astype(float), 1e-10)


def test_in_a_pipeline_and_a_parallel_search():
    x, y = datasets.load_wine(return_X_y=True)
    grid = {"jitnetclassifier__solver": ["adam", "lbfgs"], "jitnetclassifier__hidden_layer_sizes": [8, (8, 8)]}
    pipeline = make_pipeline(StandardScaler(), JitnetClassifier(learning_rate_init=0.01, random_state=0))
    assert (
        GridSearchCV(pipeline, grid, cv=3, n_jobs=2, error_score="raise").fit(x, y).cv_results_["mean_test_score"].min()
        > 0.9
    )


def test_early_stopping_dropout_class_weight_and_partial_fit():
    x, y = blobs(600)
    stopped = JitnetClassifier(
        early_stopping=True, n_iter_no_change=3, dropout=0.2, learning_rate_init=0.01, random_state=0
    ).fit(x, y)
    assert stopped.n_iter_ == len(stopped.validation_scores_) < 50
    assert stopped.best_validation_score_ > 0.95
    noise = np.zeros((600, 1))
    weighed = JitnetClassifier(class_weight={True: 4, False: 1}, solver="lbfgs").fit(noise, y == 0)
    assert weighed.predict_proba(noise[:1])[0] == pytest.approx([1 / 3, 2 / 3], abs=1e-3)
    online = JitnetClassifier(learning_rate_init=0.05, random_state=0)
    for rows in np.split(np.arange(600), 20):
        online.partial_fit(x[rows], y[rows], classes=[0, 1, 2])
    assert online.score(x, y) > 0.95


def test_numpy_flags_and_a_single_weight():
    x, y = blobs()
    assert JitnetClassifier(early_stopping=np.True_, max_iter=2).fit(x, y).validation_scores_
    plain, weighted = (JitnetRegressor(max_iter=2, alpha=0, random_state=0).fit(x, y, each) for each in (None, 2.0))
    assert_close(weighted.predict(x), plain.predict(x), 1e-10)


@pytest.mark.parametrize("kind", PAIRS)
def test_partial_fit_is_not_offered_with_lbfgs(kind):
    assert (hasattr(kind(), "partial_fit"), hasattr(kind(solver="lbfgs"), "partial_fit")) == (True, False)


@pytest.mark.parametrize("class_weight", ["balanced", {0: 1, 1: 4}])
def test_class_weights_count_in_partial_fit_on_single_samples(class_weight):
    online = JitnetClassifier((), solver="sgd", momentum=0, learning_rate_init=0.03, class_weight=class_weight)
    for index in range(600):
        online.partial_fit([[0.0]], [int(index % 5 == 2)], classes=[0, 1])
    assert online.predict_proba([[0.0]])[0, 1] == pytest.approx(0.5, abs=0.02)
