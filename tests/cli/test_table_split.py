"""A table's scores come from rows that are new to the model."""

import numpy as np
import pandas as pd
import pytest

from jitnet.sklearn import JitnetTableClassifier
from tests.cli.support import jitnet, metrics
from tests.cli.test_averaging import columns
from tests.cli.test_tables import prepared, train

OWN_LAYERS = ("--set", "model=[{type: dense, units: 64, activation: relu}, {type: dense, units: 2}]")
DAYS = np.datetime64("2021-03-01") + np.arange(300)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def noise(rng, rows, count=6):
    return {f"x{index}": rng.normal(size=rows).round(3) for index in range(count)}


def repeated(values, order):
    return {name: np.asarray(each)[order] for name, each in values.items()}


def stay_together(data, keys):
    parts = [*(data.folds or data.split[:1]), data.split[1]]
    return sum(len(set(keys[rows])) for rows in parts) == len(set(keys))


def is_at_random(data):
    return "(at random)" in data.notes[0]


@pytest.mark.parametrize("options", [("--folds", 2, "--epochs", 15), ("--quick",), (*OWN_LAYERS, "--lr", 0.03)])
def test_copies_of_noise_score_as_noise(rng, options):
    rows = repeated(noise(rng, 120) | {"y": rng.integers(2, size=120)}, rng.permutation(480) % 120)
    said = train(columns(id=np.arange(480), **rows), "--target", "y", *options).stderr
    assert "Copies: 360 row(s)" in said
    assert metrics("run")["validation"]["accuracy"] < 0.7


def test_the_estimators_keep_copies_together_unless_told_not_to(rng):
    frame = pd.DataFrame(repeated(noise(rng, 120) | {"y": rng.integers(2, size=120)}, np.arange(480) % 120))
    grouped, leaky = (JitnetTableClassifier(quick=True, split=each) for each in (None, "random"))
    scores = [each.fit(frame.drop(columns="y"), frame["y"]).validation_["accuracy"] for each in (grouped, leaky)]
    assert scores[0] < 0.7 < 0.9 < scores[1]


def test_copies_are_found_whatever_tells_them_apart(rng):
    order = np.r_[np.arange(300), np.tile(np.arange(10), 15)]  # a rare class that was oversampled
    rows = repeated(noise(rng, 300) | {"y": np.arange(300) < 10}, order)
    rows |= {"comment": [f"this is remark number {i}" for i in range(450)], "batch": rng.integers(5, size=450)}
    data = prepared(columns(**rows), target="y", drop=["batch"], validation=0.2)
    assert stay_together(data, order)
    assert all(data.y[part].any() for part in (*data.folds, data.split[1]))

    order, shops = np.arange(600) % 200, rng.integers(40, size=200)
    rows = repeated({"size": rng.integers(3, size=200), "kind": shops % 4, "y": rng.normal(size=200)}, order)
    assert stay_together(prepared(columns(**rows), target="y"), order)
    rows = repeated(noise(rng, 200) | {"y": rng.integers(2, size=200)}, order) | {"shop": np.arange(600) // 2}
    rows["shop"][200:] += 1000
    data = prepared(columns(**rows), target="y", group="shop")
    assert stay_together(data, order)
    assert stay_together(data, rows["shop"])


def test_rows_that_are_equal_by_coincidence_are_not_copies(rng):
    first, second = rng.integers(10, size=(2, 1000))
    prices, names = rng.normal(size=(10, 10)), np.array([*"abcdefghij"])
    assert is_at_random(prepared(columns(a=names[first], b=names[second], y=prices[first, second]), target="y"))
    towns = rng.integers(100, size=1000)
    place = repeated(noise(rng, 100, 2), towns)
    assert is_at_random(prepared(columns(**place, y=rng.integers(2, size=1000)), target="y"))
    assert is_at_random(prepared(columns(**place, y=place["x0"] + rng.normal(size=1000)), target="y"))


@pytest.mark.parametrize(
    ("name", "form", "count", "options"),
    [
        ("patient_id", "{}", 100, {}),
        ("patient_id", "{}", 100, {"drop": ["patient_id"], "quick": True}),
        ("subject", "{}", 12, {}),
        ("cow", "C-{:03}", 30, {}),
        ("author", "Ann {}", 100, {}),
        ("order_id", "{}", 400, {}),
    ],
)
@pytest.mark.parametrize("classifies", [True, False])
def test_rows_that_share_an_id_and_a_target_stay_together(rng, name, form, count, options, classifies):
    ids, own = rng.permutation(600) % count, rng.normal(size=count)
    y = own[ids] > 0 if classifies else own[ids] + rng.normal(0, 0.03 * (count > 20), 600)
    data = prepared(columns(**{name: [*map(form.format, ids)]}, **noise(rng, 600, 2), y=y), target="y", **options)
    assert stay_together(data, ids)
    assert name not in data.recipe.inputs.used
    assert any(f"share a value of {name!r}" in note for note in data.notes)


def test_a_category_that_says_much_is_no_id(rng):
    ids, x, own = rng.permutation(900) % 45, rng.normal(size=900), rng.normal(size=45)
    towns = [f"town {each}" for each in ids]
    for rows, options in [
        (columns(store_id=ids, x=x, y=own[ids] + 0.5 * x), {}),
        (columns(town=towns, x=x, y=own[ids] + 0.05 * x), {}),
        (columns(island=np.minimum(ids // 8, 2), x=x, y=ids // 8 == 0), {}),
        (columns(gain=np.where(ids < 40, 0, np.arange(900) // 20), x=x, y=(ids >= 40) | (x > 1)), {}),
        (columns(kind_id=ids, x=x, y=towns), {"drop": ["kind_id"]}),
        (columns(store_id=ids, x=x, y=own[ids]), {"categorical": ["store_id"]}),
        (columns(store_id=ids, x=x, y=own[ids]), {"split": "random"}),
        (columns(day=np.repeat(DAYS[:20], 45), store_id=ids, x=x, y=own[ids] + 0.05 * x), {}),
    ]:
        assert is_at_random(prepared(rows, target="y", **options))


@pytest.mark.parametrize("options", [("--folds", 2, "--epochs", 15, "--set", "blend=false"), ("--quick",)])
def test_a_random_walk_is_scored_on_its_future(options):
    walk = np.random.default_rng(3).normal(size=300).cumsum()
    result = train(columns(day=DAYS, y=walk), "--target", "y", *options)
    assert "in order of 'day', so the validation scores come from 60 later rows" in result.stderr
    found = metrics("run")
    assert found["validation"]["r2"] < 0.3 < 0.7 < found["shuffled"]["r2"]
    assert found["baseline"]["rmse"] == pytest.approx(np.sqrt(np.mean((walk[240:] - walk[:240].mean()) ** 2)), rel=0.1)
    assert "shuffled: " in result.stdout


@pytest.mark.parametrize(
    ("name", "times"),
    [
        ("day", DAYS[::-1]),
        ("day", np.tile(DAYS[:50], 6)),
        ("sold", DAYS[np.sort(np.arange(300) ** 2 % 293)]),
        ("year", np.repeat(np.arange(2001, 2021), 15)),
        ("timestamp", 1_700_000_000 + 61 * np.arange(300)),
    ],
)
def test_time_order_in_its_forms(rng, name, times):
    data = prepared(columns(**{name: times}, **noise(rng, 300, 2), y=rng.integers(2, size=300)), target="y")
    assert times[np.concatenate(data.backtest.split)].max() < times[data.backtest.later].min()
    assert 55 <= len(data.backtest.later) <= 65
    assert sorted(np.concatenate(data.folds)) == [*range(300)]  # the model itself learns from all times


def test_later_rows_share_no_group_with_training_and_unordered_dates_are_no_time(rng):
    rows, shops = noise(rng, 300, 2) | {"y": rng.normal(size=300)}, np.arange(300) % 30
    backtest = prepared(columns(day=DAYS, shop=shops, **rows), target="y", group="shop").backtest
    assert not set(shops[backtest.later]) & set(shops[backtest.split[0]])
    assert prepared(columns(born=rng.permutation(DAYS), **rows), target="y").backtest is None
    assert prepared(columns(day=DAYS, **rows), target="y", split="random").backtest is None
    arguments = ["--data", "data.csv", "--target", "y", "--window", 3, "--split", "random"]
    assert "split is not for time series" in jitnet("train", *arguments, code=1).stderr
