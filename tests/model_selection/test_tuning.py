"""The "tune" defaults, and scores that neither learned weights nor copies of a row inflate."""

import pickle

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import sparse
from sklearn.metrics import get_scorer
from sklearn.model_selection import GridSearchCV, KFold
from support.untuned import UntunedClassifierCV, UntunedRegressorCV

import knn_fast
from knn_fast import KNeighborsClassifier, KNeighborsClassifierCV, KNeighborsRegressor, KNeighborsRegressorCV
from knn_fast._learning.row_order import compute_row_order
from knn_fast._model_selection import distance_fitter, validation_plan
from knn_fast._model_selection.folds import assign_folds
from knn_fast._prediction import encode_class_targets, encode_regression_targets


def make_data(row_count=450, seed=0):
    """Two of eight columns matter."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 8)) * [1, 1, *[30] * 6]
    return X, X[:, 0] * X[:, 1] + rng.normal(size=row_count) / 10


def list_values(model, name):
    return list(dict.fromkeys(model.cv_results_[f"param_{name}"]))


@pytest.mark.parametrize("cv", [None, 3])
def test_default_learns_weights_and_equals_best_candidate(cv, tmp_path):
    (X, y), (X_test, y_test) = make_data(), make_data(seed=1)
    model = KNeighborsRegressorCV(cv=cv).fit(X, y)
    assert list_values(model, "feature_weights") == ["learn"]  # the other distances were dropped
    assert model.score(X_test, y_test) > 0.8 > 0.2 > UntunedRegressorCV().fit(X, y).score(X_test, y_test)
    model.save(tmp_path / "model")
    loaded = knn_fast.load(tmp_path / "model")
    assert loaded.best_params_ == model.best_params_
    refitted = KNeighborsRegressor(**model.best_params_).fit(X, y)
    for other in (refitted, loaded, pickle.loads(pickle.dumps(model)), model.best_estimator_):
        np.testing.assert_array_equal(other.predict(X_test), model.predict(X_test))


def test_random_labels_score_near_chance():
    """The best of many scores averages 0.55, with a standard deviation of 0.03 for one table."""
    rng = np.random.default_rng(0)
    tables = [(rng.normal(size=(300, 150)), rng.permutation(300) % 2) for _ in range(3)]
    for model in KNeighborsClassifierCV(), KNeighborsClassifierCV(feature_weights="learn"):
        assert np.mean([model.fit(X, y).best_score_ for X, y in tables]) < 0.58


@pytest.mark.parametrize("include_ties", [False, True])
def test_leave_one_out_uses_weights_learned_from_other_parts(include_ties):
    X, y = make_data(90)
    X = X.round()
    options = {"scale": None, "include_ties": include_ties}
    targets = encode_regression_targets(y)
    part_indices = assign_folds(3, targets, compute_row_order(X, targets, None), None, None, 0)
    predictions = np.empty(90)
    for part_index in range(3):
        is_test = part_indices == part_index
        weights = KNeighborsRegressor(feature_weights="learn", **options).fit(X[~is_test], y[~is_test]).feature_weights_
        predictions[is_test] = (
            KNeighborsRegressor(4, feature_weights=weights, **options).fit(X, y).predict(None)[is_test]
        )
    for scoring in ("neg_mean_absolute_error", get_scorer("neg_mean_absolute_error")):
        model = UntunedRegressorCV([4], feature_weights="learn", scoring=scoring, **options).fit(X, y)
        assert model.best_score_ == pytest.approx(-np.abs(predictions - y).mean())


def test_list_of_feature_weights_matches_grid_search():
    X, y = make_data(90)
    grid = {"feature_weights": [None, "learn", {0: 40}], "n_neighbors": [2, 5], "scale": [None, "standard"]}
    model = UntunedRegressorCV(cv=KFold(2), **grid).fit(X, y)
    expected = GridSearchCV(KNeighborsRegressor(), grid, cv=KFold(2)).fit(X, y).cv_results_
    assert [{name: params[name] for name in grid} for params in model.cv_results_["params"]] == expected["params"]
    np.testing.assert_allclose(model.cv_results_["mean_test_score"], expected["mean_test_score"])


@pytest.mark.parametrize("cv", [None, 3])
def test_learned_weights_do_not_identify_groups(cv):
    """Within a group, `site` predicts the target exactly. Between groups only `signal` does."""
    rng = np.random.default_rng(0)
    groups = np.arange(400) // 20
    group_targets = rng.normal(size=20)
    y = group_targets[groups]
    X = pd.DataFrame({"site": rng.normal(size=20)[groups], "signal": y + rng.normal(size=400) / 2})
    grouped = KNeighborsRegressorCV(feature_weights="learn", metric="l1", cv=cv).fit(X, y, groups=groups)
    ungrouped = KNeighborsRegressorCV(feature_weights="learn", metric="l1", cv=cv).fit(X, y)
    assert grouped.feature_weights_.argmax() == 1 and ungrouped.feature_weights_.argmax() == 0
    assert grouped.best_score_ < 0.9 < ungrouped.best_score_


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("cv", [None, 5])
def test_copies_with_random_labels_score_near_chance(cv, convert):
    rng = np.random.default_rng(0)
    X, y = rng.random((200, 12)) * (rng.random((200, 12)) < 0.5), rng.permutation(200) % 2
    assert KNeighborsClassifierCV(cv=cv).fit(convert(np.tile(X, (2, 1))), np.tile(y, 2)).best_score_ < 0.62


def test_copies_are_held_out_like_groups():
    X, y = make_data(40)
    original_ids = np.repeat(np.arange(40), np.arange(40) % 3 + 1)
    X, y = X[original_ids], y[original_ids]
    detected, given = (UntunedRegressorCV([1, 5]).fit(X, y, groups=groups) for groups in (None, original_ids))
    np.testing.assert_allclose(detected.cv_results_["mean_test_score"], given.cv_results_["mean_test_score"])
    with pytest.raises(ValueError, match="its copies"):
        UntunedRegressorCV([len(X) - 1]).fit(X, y)


@pytest.mark.parametrize("column_count", [3, 7])
def test_coincidentally_equal_rows_are_neighbors(column_count):
    X = np.random.default_rng(0).integers(0, 2, (600, column_count))
    assert KNeighborsClassifierCV().fit(X, X.sum(axis=1) % 2).best_score_ > 0.97


def test_k_values_are_extended_only_if_best_is_last():
    rng = np.random.default_rng(0)
    X = rng.random((600, 1))
    assert max(list_values(UntunedRegressorCV().fit(X, X[:, 0]), "n_neighbors")) == 24
    noisy = UntunedRegressorCV().fit(X, X[:, 0] + rng.normal(size=600))
    k_values = list_values(noisy, "n_neighbors")
    assert k_values == sorted(k_values) and 24 < noisy.n_neighbors_ <= k_values[-1] / 1.5


def test_large_input_is_scored_on_holdout_sample(monkeypatch):
    monkeypatch.setattr(validation_plan, "MAX_LEAVE_ONE_OUT_ROWS", 500)
    X, y = make_data(1000)
    y = y > 0
    model = UntunedClassifierCV(scale="standard").fit(X, y)
    targets = encode_class_targets(y)
    is_test = assign_folds(5, targets, compute_row_order(X, targets, None), None, None, 0) == 0
    expected = KNeighborsClassifier(**model.best_params_).fit(X[~is_test], y[~is_test]).score(X[is_test], y[is_test])
    assert (model.best_score_, model.n_splits_, model.n_samples_fit_) == (pytest.approx(expected), 200, 1000)
    assert UntunedClassifierCV([3]).fit(X, y).n_splits_ == 1000  # nothing is tuned

    learned_row_ids = []
    learn_weights = distance_fitter.learn_feature_weights

    def record_rows(*arguments, row_ids, **options):
        learned_row_ids.append(row_ids)
        return learn_weights(*arguments, row_ids=row_ids, **options)

    monkeypatch.setattr(distance_fitter, "learn_feature_weights", record_rows)
    assert KNeighborsClassifierCV(n_jobs=1).fit(X, y).best_score_ > 0.85
    without_holdout, all_rows = learned_row_ids
    assert without_holdout.tolist() == np.flatnonzero(~is_test).tolist() and all_rows is None


@pytest.mark.parametrize(
    ("options", "convert", "expected_metrics", "expected_scales", "expected_weights"),
    [
        ({}, np.asarray, ["euclidean", "manhattan"], [None, "standard"], [None, "learn"]),
        (
            {},
            lambda X: np.where(X > 50, np.nan, X),
            ["euclidean", "manhattan"],
            ["minmax", "standard"],
            [None, "learn"],
        ),
        ({}, lambda X: np.tile(X, 40), ["euclidean", "cosine"], [None, "standard"], [None]),
        ({}, sparse.csr_array, ["euclidean", "cosine"], ["auto"], [None]),
        ({"p": 3}, np.asarray, ["minkowski"], [None, "standard"], [None]),
        ({"metric": "cosine"}, np.asarray, ["cosine"], ["auto"], [None]),
        ({"metric": "precomputed"}, lambda X: abs(X[:, :1] - X[:, 0]), ["precomputed"], ["auto"], [None]),
        (
            {"metric": ["l1", "chebyshev"], "scale": "minmax"},
            np.asarray,
            ["l1", "chebyshev"],
            ["minmax"],
            [None, "learn"],
        ),
    ],
)
def test_tune_expands_to_values_that_suit_input(options, convert, expected_metrics, expected_scales, expected_weights):
    X, y = make_data(60)
    model = KNeighborsRegressorCV([3], **options).fit(convert(X), y)
    assert list_values(model, "metric") == expected_metrics
    assert list_values(model, "scale") == expected_scales
    assert list_values(model, "feature_weights") == expected_weights


def test_screening_keeps_every_listed_value():
    X, y = make_data()
    model = KNeighborsRegressorCV([3], metric=["l2", "chebyshev"], feature_weights=[1] * 8).fit(X, y)
    assert list_values(model, "metric") == ["l2", "chebyshev"]
    assert list_values(model, "scale") == ["standard"]
    assert "feature_weights" not in model.best_params_


def test_fitted_estimator_as_input_keeps_its_distance():
    X, y = make_data(60)
    source = KNeighborsRegressor(p=1, scale="minmax", feature_weights={0: 3}).fit(X, y)
    model = KNeighborsRegressorCV().fit(source, y)
    np.testing.assert_array_equal(model.kneighbors(X, 3), source.kneighbors(X, 3))


def test_legend_is_outside_axes_and_inside_figure():
    figure = Figure(layout="constrained")
    axes = KNeighborsRegressorCV().fit(*make_data(60)).plot(figure.subplots())
    figure.draw_without_rendering()
    legend_box = axes.get_legend().get_window_extent()
    assert 0 <= legend_box.y0 < legend_box.y1 <= axes.xaxis.label.get_window_extent().y0
    assert (len(axes.lines), len(axes.get_legend().get_texts())) == (5 * 4 + 1, 6 + 1)
