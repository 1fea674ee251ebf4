"""The estimators for data frames."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.utils.estimator_checks import parametrize_with_checks

import jitnet as jn
from jitnet.sklearn import JitnetTableClassifier, JitnetTableRegressor
from tests.cli.support import NAMES, jitnet, sales, write


@pytest.fixture
def frame(tmp_path):
    return pd.read_csv(write(tmp_path / "sales.csv", [NAMES, *sales()]), parse_dates=["day"])


def test_it_is_what_the_command_trains(frame, tmp_path):
    x, y = frame.drop(columns="price"), frame["price"]
    model = JitnetTableRegressor(folds=2, epochs=30, drop=-1, random_state=3).fit(x, y)
    options = ["--folds", 2, "--epochs", 30, "--drop", "grade", "--seed", 3, "--out", tmp_path / "run"]
    jitnet("train", "--data", tmp_path / "sales.csv", "--target", "price", *options)
    np.testing.assert_allclose(model.predict(x), jn.load_predictor(tmp_path / "run").predict(x), 1e-6)
    assert model.score(x, y) > 0.9 < model.validation_["r2"]
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(jn.load_predictor(tmp_path / "model").predict(x), model.predict(x))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(x[x.columns[::-1]]), model.predict(x))


@pytest.mark.parametrize("labels", [["9", "10"], [True, False], [2.0, -1.0]])
def test_labels_keep_their_type_and_scikit_learns_order(labels):
    x = np.random.default_rng(0).normal(size=(90, 2))
    y = np.array(labels)[(x[:, 0] > 0) * 1]
    model = JitnetTableClassifier(quick=True).fit(x, y, groups=np.arange(90) // 3)
    assert model.classes_.tolist() == sorted(labels)
    assert (model.classes_[model.predict_proba(x).argmax(1)] == y).mean() > 0.9


def test_in_a_search_and_misuse(frame):
    x, y = frame.drop(columns="grade"), frame["grade"]
    search = GridSearchCV(JitnetTableClassifier(quick=True), {"epochs": np.array([1, 30])}, cv=2).fit(x, y)
    assert search.best_params_ == {"epochs": 30}
    with pytest.raises(NotFittedError):
        clone(search.best_estimator_).predict(x)
    with pytest.raises(jn.DataError, match="X has 200 rows, but grade has 199"):
        JitnetTableClassifier().fit(x, y[1:])
    with pytest.raises(jn.ConfigError, match="folds should be"):
        JitnetTableClassifier(folds=0).fit(x, y)
    with pytest.raises(jn.DataError, match="spellings of one class"):
        JitnetTableClassifier(quick=True, epochs=1).fit(x, ["cat", "Cat", "dog", "dog"] * 50)


@parametrize_with_checks([JitnetTableClassifier(quick=True, epochs=10), JitnetTableRegressor(quick=True, epochs=10)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_columns_that_go_by_position_must_be_those_of_fit():
    x = np.random.default_rng(0).normal(size=(30, 4))
    for trained_on in (x[:, 1:], pd.DataFrame(x[:, 1:], columns=["a", "b", "c"])):
        model = JitnetTableRegressor(quick=True, epochs=1, drop=0).fit(trained_on, x[:, 1])
        for given in (x, x.tolist(), x[:, 2:]):
            with pytest.raises(jn.DataError, match="is expecting 3 features"):
                model.predict(given)
    with pytest.raises(jn.DataError, match="X has 4 features"):
        model.fit(x[:, 1:], x[:, 1]).predict(pd.DataFrame(x))
    assert not hasattr(model, "feature_names_in_")


def test_a_frames_categories_and_counters_are_taken_as_meant():
    x = pd.DataFrame({"count": np.arange(60), "kind": pd.Categorical(np.arange(60) % 30)})
    inputs = JitnetTableRegressor(quick=True, epochs=1).fit(x, np.sqrt(x["count"])).predictor_._model.recipe.inputs
    assert [[each.column for each in part] for part in (inputs.numbers, inputs.categories)] == [["count"], ["kind"]]
