"""Every cross-validation score equals that of refitting the base estimator on each fold."""

from functools import wraps
from unittest.mock import Mock

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn import metrics
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, LeaveOneGroupOut, LeaveOneOut, ShuffleSplit
from support.untuned import UntunedClassifierCV, UntunedRegressorCV

from knn_fast import KNeighborsClassifier, KNeighborsRegressor
from knn_fast._estimators.access import get_fitted_state
from knn_fast._model_selection.scorers import CLASSIFICATION_SCORERS, REGRESSION_SCORERS
from knn_fast._search import Index

BASE_CLASSES = {UntunedClassifierCV: KNeighborsClassifier, UntunedRegressorCV: KNeighborsRegressor}
FOLDS = KFold(3, shuffle=True, random_state=0)
GRID = {"n_neighbors": [1, 2, 7, "sqrt"], "weights": ["uniform", "distance", "triangular"]}
parametrize_cv_class = pytest.mark.parametrize("cv_class", BASE_CLASSES, ids=["classifier", "regressor"])


def make_tied_data(row_count=90, class_count=3):
    """Few distinct rows, so that ties at the k-th distance and in the vote are common. One outlier sets the range."""
    rng = np.random.default_rng(0)
    X = rng.integers(0, 4, (row_count, 3)) * [1, 1, 5]
    X[0, 0] = 30
    return X, (X[:, 1] + rng.integers(0, 2, row_count)) % class_count


def make_mixed_data(row_count=90):
    """Missing values, and categories so rare that some folds lack them."""
    X, y = make_tied_data(row_count)
    rng = np.random.default_rng(1)
    frame = pd.DataFrame({"a": np.where(rng.random(row_count) < 0.1, np.nan, X[:, 0]), "b": X[:, 1]})
    frame["town"] = rng.choice([*"aaaaaaaaaaaabbbbbbbbbbcdefghijk", None], row_count)
    frame["size"] = pd.Categorical(["XL", *rng.choice(["S", "M"], row_count - 1)], ["S", "M", "L", "XL"], ordered=True)
    return frame, y


def assert_matches_grid_search(cv_class, X, y, grid, *, cv=FOLDS, scoring=None, fit_params=None, **options):
    fit_params = fit_params or {}
    model = cv_class(cv=cv, scoring=scoring, **grid, **options).fit(X, y, **fit_params)
    grid_search = GridSearchCV(
        BASE_CLASSES[cv_class](**options), grid, cv=cv or LeaveOneOut(), scoring=scoring, error_score="raise"
    )
    grid_search.fit(X, y, **fit_params)
    assert [
        {name: candidate[name] for name in grid} for candidate in model.cv_results_["params"]
    ] == grid_search.cv_results_["params"]
    scores = [key for key in model.cv_results_ if key.endswith("test_score") and key != "rank_test_score"]
    assert len(scores) == 2 + (cv is not None) * grid_search.n_splits_
    for key in scores:
        np.testing.assert_allclose(model.cv_results_[key], grid_search.cv_results_[key], rtol=1e-11, atol=1e-13)
    assert model.best_score_ == pytest.approx(grid_search.best_score_)
    refitted = BASE_CLASSES[cv_class](**options | model.best_params_).fit(X, y, fit_params.get("sample_weight"))
    np.testing.assert_array_equal(model.predict(X), refitted.predict(X))
    np.testing.assert_array_equal(model.best_estimator_.predict(X), refitted.predict(X))


@parametrize_cv_class
@pytest.mark.parametrize("include_ties", [False, True])
def test_full_grid_on_tied_rows_matches_grid_search(cv_class, include_ties):
    grid = GRID | {"metric": ["manhattan", "cosine"], "scale": [None, "minmax", "standard"]}
    assert_matches_grid_search(cv_class, *make_tied_data(), grid, include_ties=include_ties)


@pytest.mark.parametrize("output_count", [1, 2])
def test_running_means_are_bit_identical_to_vote(output_count):
    X, _ = make_tied_data(3000)
    rng = np.random.default_rng(0)
    X, y = X + rng.integers(0, 9, X.shape), rng.normal(size=(3000, output_count))

    def scorer(model, X_test, _, sample_weight=None):
        return np.array_equal(model.predict(X_test), model.predict(X_test.copy()))

    model = UntunedRegressorCV([40, 1, 9], weights=["uniform", "distance", "inverse_square"], cv=2, scoring=scorer)
    for sample_weight in (None, rng.random(3000)):
        assert model.fit(X, y, sample_weight).cv_results_["mean_test_score"].tolist() == [1] * 9


@parametrize_cv_class
def test_mixed_table_matches_grid_search(cv_class):
    grid = {"n_neighbors": [1, 4], "metric": ["euclidean", "gower", "hamming"], "scale": ["auto", "standard"]}
    assert_matches_grid_search(cv_class, *make_mixed_data(), grid, feature_weights={"b": 2})


@pytest.mark.parametrize("include_ties", [False, True])
@parametrize_cv_class
def test_streamed_batch_matches_grid_search(cv_class, include_ties):
    X, y = make_tied_data(6000)
    X = X + np.random.default_rng(2).integers(0, 9, X.shape)
    assert_matches_grid_search(
        cv_class, X, y, {"n_neighbors": [3, 80], "weights": ["gaussian"]}, include_ties=include_ties
    )


@pytest.mark.parametrize("include_ties", [False, True])
@pytest.mark.parametrize(
    ("cv_class", "scoring"), [(UntunedClassifierCV, "accuracy"), (UntunedRegressorCV, "neg_mean_absolute_error")]
)
def test_leave_one_out_matches_grid_search(cv_class, scoring, include_ties):
    grid = {"n_neighbors": [1, 4], "weights": ["uniform", "inverse_square"]}
    assert_matches_grid_search(cv_class, *make_tied_data(40), grid, cv=None, scoring=scoring, include_ties=include_ties)


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("scoring", [*CLASSIFICATION_SCORERS, *REGRESSION_SCORERS])
def test_named_scorers_match_grid_search(scoring, is_weighted):
    cv_class = UntunedClassifierCV if scoring in CLASSIFICATION_SCORERS else UntunedRegressorCV
    X, y = make_tied_data(class_count=2 if scoring in ("average_precision", "f1", "roc_auc") else 3)
    fit_params = {"sample_weight": np.arange(len(y)) % 4} if is_weighted else {}
    assert_matches_grid_search(
        cv_class, X, y, {"n_neighbors": [1, 6], "weights": ["distance"]}, scoring=scoring, fit_params=fit_params
    )


@pytest.mark.parametrize("labels", [[0, 1], [1, 2], [-1, 1]])
def test_f1_positive_class_matches_grid_search(labels):
    X, y = make_tied_data(class_count=2)
    assert_matches_grid_search(UntunedClassifierCV, X, np.take(labels, y), {"n_neighbors": [3]}, scoring="f1")


@pytest.mark.parametrize("scoring", [*CLASSIFICATION_SCORERS, *REGRESSION_SCORERS])
def test_leave_one_out_scores_all_rows_together(scoring):
    cv_class = UntunedClassifierCV if scoring in CLASSIFICATION_SCORERS else UntunedRegressorCV
    X, y = make_tied_data(class_count=2)
    scorer = metrics.get_scorer(scoring)
    expected = [scorer(BASE_CLASSES[cv_class](k).fit(X, y), None, y) for k in (1, 5)]
    for scoring_value in (scoring, scorer):
        np.testing.assert_allclose(
            cv_class([1, 5], scoring=scoring_value).fit(X, y).cv_results_["mean_test_score"], expected
        )


class FixedPredictions:
    """Gives a scikit-learn scorer the out-of-fold predictions of one refitted model for each group."""

    def __init__(self, model, X, y, groups, sample_weight):
        self.__sklearn_tags__ = model.__sklearn_tags__
        self.classes_ = np.unique(y)
        splits = list(LeaveOneGroupOut().split(X, y, groups))
        row_order = np.concatenate([test_ids for _, test_ids in splits]).argsort()
        for name in ("predict", "predict_proba"):
            if hasattr(model, name):
                by_group = [
                    getattr(model.fit(X[train_ids], y[train_ids], sample_weight[train_ids]), name)(X[test_ids])
                    for train_ids, test_ids in splits
                ]
                predictions = np.concatenate(by_group)[row_order]
                setattr(self, name, wraps(getattr(model, name))(lambda X, predictions=predictions: predictions))


@pytest.mark.parametrize("scoring", [*CLASSIFICATION_SCORERS, *REGRESSION_SCORERS])
def test_leave_one_group_out_scores_pooled_predictions(scoring):
    cv_class = UntunedClassifierCV if scoring in CLASSIFICATION_SCORERS else UntunedRegressorCV
    X, y = make_tied_data(60, class_count=2)
    groups = np.argsort(np.argsort(y, kind="stable")) // 4  # most groups have one class
    sample_weight = (np.arange(60) % 3 + 1.0) * (groups != 2)
    scorer = metrics.get_scorer(scoring)
    # As under leave-one-out, the scaling is learned once, from all rows.
    factors = get_fitted_state(BASE_CLASSES[cv_class](scale="standard").fit(X, y)).encoder.scaling.factor
    expected = []
    for k in (1, 5):
        predictions = FixedPredictions(BASE_CLASSES[cv_class](k, feature_weights=factors), X, y, groups, sample_weight)
        expected.append(scorer(predictions, X, y, sample_weight=sample_weight))
    for scoring_value in (scoring, scorer):
        model = cv_class([1, 5], scoring=scoring_value, scale="standard").fit(X, y, sample_weight, groups)
        np.testing.assert_allclose(model.cv_results_["mean_test_score"], expected)
        assert model.n_splits_ == 15


def test_leave_one_group_out_builds_one_index_for_all_groups(monkeypatch):
    X, y = make_tied_data()
    index_class = Mock(wraps=Index)
    monkeypatch.setattr("knn_fast._model.state.Index", index_class)
    UntunedClassifierCV([1, 5]).fit(X, y, groups=np.arange(len(y)) // 3)
    assert index_class.call_count == 2  # for the scores, and for the fitted model
    with pytest.raises(ValueError, match="exceeds the 4 rows that remain when a group is held out"):
        UntunedClassifierCV(5).fit(X, y, groups=np.arange(len(y)) < 4)


def test_leave_one_group_out_std_is_between_groups():
    X, y = make_tied_data()
    groups = np.arange(len(y)) % 6
    pooled, per_group = (UntunedClassifierCV(cv=cv).fit(X, y, groups=groups) for cv in (None, LeaveOneGroupOut()))
    group_scores = [per_group.cv_results_[f"split{i}_test_score"] for i in range(6)]
    np.testing.assert_allclose(pooled.cv_results_["std_test_score"], np.std(group_scores, axis=0, ddof=1))


@parametrize_cv_class
@pytest.mark.parametrize(
    "scorer", [lambda model, X, y: model.score(X[:9], y[:9]), lambda model, X, y: model.kneighbors(X)[0].mean()]
)
def test_pooled_callable_scorer_cannot_search_test_rows(cv_class, scorer):
    X, y = make_tied_data(60)
    groups = np.arange(60) % 3
    with pytest.raises(ValueError, match="LeaveOneGroupOut"):
        cv_class(3, scoring=scorer).fit(X, y, groups=groups)
    assert_matches_grid_search(
        cv_class, X, y, {"n_neighbors": [3]}, cv=LeaveOneGroupOut(), scoring=scorer, fit_params={"groups": groups}
    )


def test_jackknife_std_approximates_exact_std():
    """With classes of equal size, balanced accuracy is accuracy, whose standard deviation between rows is known."""
    rng = np.random.default_rng(0)
    y = rng.permutation(4000) % 2
    X = rng.normal(y[:, None], 1, (4000, 2))
    exact, estimated = (
        UntunedClassifierCV(scoring=scoring).fit(X, y).cv_results_["std_test_score"].mean()
        for scoring in ("accuracy", "balanced_accuracy")
    )
    assert 0.6 < estimated / exact < 1.5


def test_class_weights_are_learned_in_each_fold():
    X, y = make_tied_data()
    fit_params = {"sample_weight": np.arange(len(y)) % 3}
    options = {"class_weight": "balanced", "tie_break": "nearest"}
    assert_matches_grid_search(UntunedClassifierCV, X, y, GRID, scoring="accuracy", fit_params=fit_params, **options)


def test_default_score_includes_class_weights():
    X, y = make_tied_data()
    class_weight = {0: 9, 1: 1, 2: 3}
    model = UntunedClassifierCV([1, 6], class_weight=class_weight).fit(X, y)
    base_models = [KNeighborsClassifier(k, class_weight=class_weight).fit(X, y) for k in (1, 6)]
    expected = [base_model.score(None, y, [class_weight[label] for label in y]) for base_model in base_models]
    np.testing.assert_allclose(model.cv_results_["mean_test_score"], expected)


@parametrize_cv_class
def test_multiple_outputs_match_grid_search(cv_class):
    X, y = make_tied_data()
    assert_matches_grid_search(cv_class, X, np.column_stack([y, X[:, 0] > 1]), GRID)


@parametrize_cv_class
def test_splitters_match_grid_search(cv_class):
    X, y = make_tied_data()
    assert_matches_grid_search(cv_class, X, y, GRID, cv=GroupKFold(3), fit_params={"groups": np.arange(len(y)) % 7})
    assert_matches_grid_search(cv_class, X, y, GRID, cv=ShuffleSplit(2, train_size=0.5, test_size=0.2, random_state=0))


@parametrize_cv_class
@pytest.mark.parametrize("scoring", [None, lambda model, X, y: model.score(X, y)])
def test_precomputed_distances_match_grid_search(cv_class, scoring):
    X, y = make_tied_data()
    assert_matches_grid_search(cv_class, cdist(X, X), y, GRID, metric="precomputed", scoring=scoring)


@parametrize_cv_class
@pytest.mark.parametrize("scoring", [None, lambda model, X, y: model.score(X, y)])
def test_sparse_rows_match_grid_search(cv_class, scoring):
    X, y = make_tied_data()
    assert_matches_grid_search(
        cv_class, sparse.csr_array(X), y, GRID | {"metric": ["cosine", "euclidean"]}, scoring=scoring
    )


def test_callable_weights_and_metric_match_grid_search():
    grid = {"n_neighbors": [2, 5], "weights": [lambda d: 1 / (1 + d)], "metric": [lambda a, b: abs(a - b).max(), "l1"]}
    assert_matches_grid_search(UntunedRegressorCV, *make_tied_data(30), grid)


@parametrize_cv_class
def test_callable_scorer_can_read_table_and_run_other_queries(cv_class):
    def scorer(model, X, y):
        mask = (X["b"] > 0).to_numpy()
        return model.score(X, y) + model.score(X[mask], y[mask]) + model.kneighbors(X)[0].mean()

    assert_matches_grid_search(cv_class, *make_mixed_data(), GRID, scoring=scorer)


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.table, lambda frame: frame.to_numpy().tolist()])
def test_callable_scorer_receives_input_container_type(convert):
    X, y = make_tied_data()
    X = convert(pd.DataFrame(X, columns=list("abc")))

    def scorer(model, rows, labels):
        assert type(rows) is type(X) and type(labels) is pl.Series
        return model.score(rows[:], labels)

    from_name, from_callable = (
        UntunedClassifierCV(cv=3, scoring=scoring_value).fit(X, pl.Series(y)) for scoring_value in ("accuracy", scorer)
    )
    np.testing.assert_allclose(from_callable.cv_results_["mean_test_score"], from_name.cv_results_["mean_test_score"])


@pytest.mark.parametrize("scoring", ["accuracy", "neg_log_loss", metrics.get_scorer("roc_auc_ovr")])
def test_one_search_for_each_fold_metric_and_scale(scoring, monkeypatch):
    searches = []
    for name in ("search", "search_and_reduce", "stream"):
        method = getattr(Index, name)
        monkeypatch.setattr(Index, name, lambda *arguments, method=method: searches.append(1) or method(*arguments))
    grid = GRID | {"metric": ["l1", "l2"], "scale": [None, "minmax"]}
    UntunedClassifierCV(cv=3, scoring=scoring, **grid).fit(*make_tied_data())
    assert len(searches) == 3 * 2 * 2
