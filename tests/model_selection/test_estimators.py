"""Folds, the default grid, fitted attributes, the plot and invalid input."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from sklearn.exceptions import NotFittedError
from sklearn.metrics import accuracy_score
from sklearn.model_selection import LeaveOneOut
from sklearn.utils.estimator_checks import parametrize_with_checks
from support.untuned import UntunedClassifierCV, UntunedRegressorCV

import knn_fast
from knn_fast import KNeighborsClassifier, KNeighborsClassifierCV, KNeighborsRegressorCV
from knn_fast._model_selection.folds import make_folds
from knn_fast._model_selection.grid import make_default_k_values
from knn_fast._prediction import encode_class_targets, encode_regression_targets

RNG = np.random.default_rng(0)
X = RNG.normal(size=(120, 3)) * [1, 1, 100]
Y = (X[:, 0] + RNG.normal(size=120) / 2 > 0).astype(int)

# scikit-learn is optional, so the estimators implement its protocol without inheriting from it.
with pytest.warns(UserWarning, match="does not inherit from"):
    parametrize_estimator_checks = parametrize_with_checks([KNeighborsClassifierCV(), KNeighborsRegressorCV()])


@parametrize_estimator_checks
def test_check_estimator(estimator, check):
    check(estimator)


def test_default_k_values_grow_geometrically():
    assert make_default_k_values(10_000, 9_999) == [*range(1, 11), 12, 15, 19, 24, 30, 38, 48]
    assert make_default_k_values(30, 29) == list(range(1, 11))
    assert make_default_k_values(400, 399) == [*range(1, 11), 12, 15, 19, 20]


@pytest.mark.parametrize(("cv", "expected_max_k"), [(None, 5), (2, 3), (3, 4)])
def test_default_k_values_fit_smallest_fold(cv, expected_max_k):
    assert max(KNeighborsRegressorCV(cv=cv).fit(X[:6], X[:6, 0]).cv_results_["param_n_neighbors"]) == expected_max_k


def test_integer_folds_are_shuffled_repeatable_and_stratified():
    y = np.repeat([0, 1, 2], [50, 23, 4])

    def list_test_ids(targets, seed=0):
        folds = make_folds(4, None, y, targets, None, seed)
        assert all(sorted([*fold.train_ids, *fold.test_ids]) == list(range(77)) for fold in folds)
        assert sorted(np.concatenate([fold.test_ids for fold in folds])) == list(range(77))
        return [fold.test_ids.tolist() for fold in folds]

    class_counts = np.array([np.bincount(y[test_ids]) for test_ids in list_test_ids(encode_class_targets(y))])
    assert np.ptp(class_counts, axis=0).max() <= 1 and np.ptp(class_counts.sum(axis=1)) <= 1
    for targets in (encode_class_targets(y), encode_regression_targets(y)):
        assert list_test_ids(targets) == list_test_ids(targets) != list_test_ids(targets, seed=1)


@pytest.mark.parametrize(("cv", "fold_count"), [(6, 6), (4, 4)])
def test_no_group_is_split_between_train_and_test(cv, fold_count):
    groups = np.array(list("abcdef") * 20)
    folds = make_folds(cv, X, Y, encode_class_targets(Y), groups, 0)
    assert len(folds) == fold_count
    assert not any(set(groups[fold.train_ids]) & set(groups[fold.test_ids]) for fold in folds)


def test_fitted_model_equals_best_candidate(tmp_path):
    model = UntunedClassifierCV(np.array([1, 9]), weights=("distance", "gaussian"), scale=["standard", None])
    results = model.fit(X, Y).cv_results_
    assert model.best_params_["scale"] == "standard"
    assert model.best_params_ == results["params"][model.best_index_]
    assert model.best_score_ == results["mean_test_score"].max() == pytest.approx(model.score(None, Y))
    assert results["rank_test_score"].tolist() == pd.Series(-results["mean_test_score"]).rank(method="min").tolist()
    assert len(pd.DataFrame(results)) == 8

    base_model = KNeighborsClassifier(**model.best_params_).fit(X, Y)
    model.save(tmp_path / "model")
    for equivalent_model in (model, pickle.loads(pickle.dumps(model)), knn_fast.load(tmp_path / "model")):
        assert equivalent_model.n_neighbors_ == base_model.n_neighbors_
        np.testing.assert_array_equal(equivalent_model.predict_proba(X + 0.1), base_model.predict_proba(X + 0.1))
        np.testing.assert_array_equal(equivalent_model.kneighbors(X), base_model.kneighbors(X))
        assert str(equivalent_model.explain(X + 0.1)) == str(base_model.explain(X + 0.1))


@pytest.mark.parametrize("cv_class", [UntunedClassifierCV, UntunedRegressorCV])
def test_equal_candidates_tie_and_first_is_selected(cv_class):
    model = cv_class([3] * 11, cv=3).fit(X, Y)
    assert model.cv_results_["rank_test_score"].tolist() == [1] * 11
    assert model.best_index_ == 0


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"n_neighbors": []}, {}, "n_neighbors is an empty list"),
        ({"n_neighbors": [3, 0]}, {}, "n_neighbors must be"),
        ({"n_neighbors": [3, None]}, {}, "n_neighbors must be"),
        ({"n_neighbors": [120]}, {}, "n_neighbors = 120"),
        ({"n_neighbors": [100], "cv": 2}, {}, "n_neighbors = 100, n_samples_fit = 60"),
        ({"weights": ["uniform", "far"]}, {}, "weights must be"),
        ({"metric": ["l1", "l3"]}, {}, "Unknown metric 'l3'"),
        ({"scale": [None, "big"]}, {}, "scale must be"),
        ({"cv": 1}, {}, "between 2 and n_samples=120; got cv=1"),
        ({"cv": 121}, {}, "between 2 and n_samples=120; got cv=121"),
        ({"cv": "loo"}, {}, "cv must be"),
        ({"cv": 0.2}, {}, "cv must be"),
        ({"cv": [([0, 1], [])]}, {}, "rows to test"),
        ({"cv": 3}, {"groups": [1, 2] * 60}, "between 2 and n_groups=2; got cv=3"),
        ({}, {"groups": [1] * 120}, "at least 2 distinct values"),
        ({"cv": 3}, {"groups": [1, 2]}, "groups has shape"),
        ({"scoring": "r2"}, {}, "scoring must be one of"),
        ({"scoring": accuracy_score}, {}, "make_scorer"),
        ({"cv": LeaveOneOut}, {}, "cv must be"),
        ({}, {"groups": ["a", None] * 60}, "groups must be of one type"),
        ({"scoring": "roc_auc"}, {"y": np.arange(120) % 3}, "two classes"),
        ({"scoring": "f1_macro"}, {"y": np.column_stack([Y, Y])}, "one output"),
        ({"scoring": "roc_auc", "cv": LeaveOneOut()}, {}, "score is NaN"),
        ({"cv": [(range(9), [9])]}, {"sample_weight": np.arange(120) != 9}, "sample_weight of zero"),
        ({"cv": 3}, {"y": Y[:-1]}, "inconsistent numbers"),
        ({"cv": 3, "scale": None}, {"X": np.where(np.arange(120)[:, None] == 117, np.nan, X)}, "row 117"),
    ],
)
def test_invalid_fit_raises_and_leaves_model_unchanged(options, arguments, message):
    model = KNeighborsClassifierCV().fit(X[:50], Y[:50])
    before = model.best_params_, model.best_score_, model.predict(X).tolist()
    with pytest.raises(ValueError, match=message):
        model.set_params(**options).fit(**{"X": X, "y": Y} | arguments)
    assert (model.best_params_, model.best_score_, model.predict(X).tolist()) == before


def test_plot_draws_curves_bands_and_best_candidate():
    with pytest.raises(NotFittedError):
        KNeighborsClassifierCV().plot()
    model = UntunedClassifierCV([9, 1, "sqrt"], cv=4, weights=["uniform", "distance"]).fit(X, Y)
    axes = model.plot(Figure().subplots())
    uniform, distance, best = axes.lines
    means, errors = model.cv_results_["mean_test_score"], model.cv_results_["std_test_score"] / 2
    assert (uniform.get_label(), distance.get_label()) == ("weights=uniform", "weights=distance")
    assert distance.get_xydata().tolist() == [[1, means[3]], [9, means[1]], [11, means[5]]]
    assert best.get_xydata().tolist() == [[model.n_neighbors_, model.best_score_]]
    assert axes.collections[1].get_paths()[0].vertices[:, 1].max() == (means + errors)[1::2].max()
    assert "accuracy" in axes.get_ylabel()


@pytest.mark.parametrize("cv", [None, 3])
def test_progress_bar_counts_every_test_row(cv, capsys):
    UntunedClassifierCV(cv=cv, metric=["l1", "l2"], verbose=True).fit(X, Y)
    assert "240/240" in capsys.readouterr().err


def test_folds_need_neither_scikit_learn_nor_scipy():
    code = """
import sys
sys.modules["sklearn"] = sys.modules["scipy"] = None
from knn_fast import KNeighborsClassifierCV
X, y = [[x] for x in [*range(9), *range(90, 99)]], [0] * 9 + [1] * 9
model = KNeighborsClassifierCV(cv=3, scoring="f1_macro").fit(X, y)
print(model.best_score_, model.explain([[95]]).predictions)
"""
    root = Path(knn_fast.__file__).parents[1]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True).strip() == "1.0 [1]"
