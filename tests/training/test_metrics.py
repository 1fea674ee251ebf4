"""Each metric against scikit-learn's, through `evaluate` in several batches."""

import numpy as np
import pytest
from sklearn import metrics as sk

import jitnet as jn

RNG = np.random.default_rng(0)
WEIGHTS = pytest.mark.parametrize("weights", [None, RNG.integers(4, size=200) / 2], ids=["plain", "weighted"])


def check(loss, outputs, y, weights, expected):
    net = jn.Sequential([jn.Identity()], outputs.shape[1:], dtype="float64")
    actual = jn.Trainer(net, loss, metrics=list(expected)).evaluate(outputs, y, weights, batch_size=17)
    for name, value in expected.items():
        np.testing.assert_allclose(actual[name], value, rtol=1e-10, err_msg=name)


def by_labels(y, predicted, weights, average):
    options = {"sample_weight": weights, "average": average, "zero_division": 0}
    return {
        "accuracy": sk.accuracy_score(y, predicted, sample_weight=weights),
        **{name: getattr(sk, f"{name}_score")(y, predicted, **options) for name in ("precision", "recall", "f1")},
        "iou": sk.jaccard_score(y, predicted, **options),
    }


@WEIGHTS
@pytest.mark.parametrize("one_hot", [False, True])
def test_several_classes(weights, one_hot):
    y, w = RNG.integers(5, size=200), {"sample_weight": weights}
    logits = RNG.normal(size=(200, 5)) + np.eye(5)[y] - [0, 0, 0, 0, 9]  # the last is never predicted
    p = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    expected = by_labels(y, p.argmax(1), weights, "macro") | {
        "top_2_accuracy": sk.top_k_accuracy_score(y, p, k=2, **w),
        "roc_auc": sk.roc_auc_score(y, p, multi_class="ovr", **w),
        "average_precision": sk.average_precision_score(np.eye(5)[y], p, **w),
        "confusion_matrix": sk.confusion_matrix(y, p.argmax(1), **w),
    }
    check("cross_entropy", logits, np.eye(5)[y] if one_hot else y, weights, expected)


@WEIGHTS
@pytest.mark.parametrize("shape", [(3,), (8,), (70,), (4, 11)])
def test_metrics_of_classes_alone_take_the_first_of_tied_scores(weights, shape):
    logits = RNG.normal(size=(200, *shape)).round()
    y, predicted = (logits + RNG.normal(size=logits.shape)).argmax(-1), logits.argmax(-1).ravel()
    w = {"sample_weight": None if weights is None else np.repeat(weights, y[0].size)}
    expected = {
        "accuracy": sk.accuracy_score(y.ravel(), predicted, **w),
        "confusion_matrix": sk.confusion_matrix(y.ravel(), predicted, labels=range(shape[-1]), **w),
    }
    check("cross_entropy", logits, y, weights, expected)


@WEIGHTS
@pytest.mark.parametrize("loss", ["cross_entropy", "binary_cross_entropy", "hinge"])
def test_two_classes_with_tied_scores(weights, loss):
    y, w = RNG.integers(2, size=200), {"sample_weight": weights}
    score = (RNG.normal(size=200) + y).round() - 0.5
    expected = by_labels(y, score > 0, weights, "binary") | {
        "roc_auc": sk.roc_auc_score(y, score, **w),
        "average_precision": sk.average_precision_score(y, score, **w),
        "confusion_matrix": sk.confusion_matrix(y, score > 0, **w),
    }
    check(loss, np.c_[-score, score] if loss == "cross_entropy" else score[:, None], y, weights, expected)


@WEIGHTS
def test_several_labels(weights):
    y = RNG.integers(2, size=(200, 3))
    logits = RNG.normal(size=(200, 3)) + 2 * y - 1
    expected = by_labels(y, logits > 0, weights, "macro") | {
        "roc_auc": sk.roc_auc_score(y, logits, sample_weight=weights),
        "confusion_matrix": sk.multilabel_confusion_matrix(y, logits > 0, sample_weight=weights),
    }
    check("binary_cross_entropy", logits, y, weights, expected)


@WEIGHTS
def test_regression(weights):
    y = np.c_[RNG.normal(size=200), 1e4 + RNG.normal(size=200), np.full(200, 0.5)]
    outputs, expected = y + RNG.normal(size=y.shape), {}
    for name, function in [("rmse", sk.root_mean_squared_error), ("mae", sk.mean_absolute_error), ("r2", sk.r2_score)]:
        expected[name] = function(y, outputs, sample_weight=weights)
        expected[f"{name}_per_output"] = function(y, outputs, sample_weight=weights, multioutput="raw_values")
    check("mse", outputs, y, weights, expected)


def test_a_function_gets_targets_and_probabilities():
    figures = jn.Trainer(jn.Sequential(["identity"], (3,)), metrics=[sk.log_loss]).evaluate(
        RNG.normal(size=(50, 3)), np.arange(50) % 3
    )
    assert figures["log_loss"] == pytest.approx(figures["loss"])


def test_an_unknown_name_lists_the_near_matches():
    with pytest.raises(jn.UnknownNameError, match="'roc_auc'"):
        jn.Trainer(jn.Sequential(["identity"], (3,)), metrics=["rocauc"])
