"""The default tie rule, under which row order changes no prediction, and rows at infinite distance."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

from knn_fast import KNeighborsClassifier, KNeighborsClassifierCV, KNeighborsRegressor, KNeighborsRegressorCV


def make_tied_table(row_count, seed):
    """Return a table whose groups of duplicates have from one to hundreds of rows."""
    rng = np.random.default_rng(seed)
    sizes = np.where(rng.random(row_count) < 0.03, np.nan, rng.geometric(0.6, row_count))
    colors = rng.choice(["red", "green", "blue"], row_count, p=[0.8, 0.18, 0.02])
    return pd.DataFrame({"size": sizes, "color": colors}), rng.integers(3, size=row_count)


@pytest.mark.parametrize("tie_break", ["label", "nearest"])
@pytest.mark.parametrize("weights", ["uniform", "distance", "gaussian"])
@pytest.mark.parametrize("k", [1, 6])
def test_row_order_changes_no_default_prediction(tie_break, weights, k):
    (X, y), (Q, _) = make_tied_table(1500, 0), make_tied_table(300, 1)
    Q["size"] += np.arange(len(Q)) % 3 / 4
    order = np.random.default_rng(2).permutation(len(X))
    model, shuffled = (
        KNeighborsClassifier(k, weights=weights, tie_break=tie_break, scale="minmax").fit(X.iloc[rows], y[rows])
        for rows in (slice(None), order)
    )
    np.testing.assert_array_equal(shuffled.predict(Q), model.predict(Q))
    np.testing.assert_array_equal(shuffled.predict(None), model.predict(None)[order])
    np.testing.assert_allclose(shuffled.predict_proba(Q), model.predict_proba(Q), rtol=1e-12)


@pytest.mark.parametrize("cv_class", [KNeighborsClassifierCV, KNeighborsRegressorCV])
def test_row_order_changes_no_leave_one_out_score(cv_class):
    X, y = make_tied_table(600, 0)
    scores = [
        cv_class([1, 4, 30], weights="uniform", metric="euclidean", scale="minmax", feature_weights=None)
        .fit(X.iloc[rows], y[rows])
        .cv_results_["mean_test_score"]
        for rows in (slice(None), np.argsort(y))
    ]
    np.testing.assert_allclose(*scores, rtol=1e-9)


@pytest.mark.parametrize("weights", ["uniform", "distance", "triangular", lambda distances: 1 / (1 + distances)])
@pytest.mark.parametrize("container", [np.asarray, sp.csr_array])
def test_batch_with_large_ties_is_bit_identical_to_single_queries(weights, container):
    rng = np.random.default_rng(0)
    X = container(rng.geometric(0.7, size=(1500, 2)) - 1.0)
    Q = container(np.vstack([rng.integers(5, size=(40, 2)) / 2, 3 * rng.random((60, 2))]))
    model = KNeighborsRegressor(20, weights=weights).fit(X, rng.normal(size=1500), 0.5 + rng.random(1500))
    expected = [model.predict(Q[i : i + 1], return_std=True) for i in range(100)]
    np.testing.assert_array_equal(model.predict(Q, return_std=True), np.hstack(expected))


@pytest.mark.parametrize("weights", ["uniform", "distance"])
def test_self_query_on_duplicates_matches_class_counts(weights):
    rng = np.random.default_rng(0)
    groups, y = rng.integers(4, size=2000), rng.integers(3, size=2000)
    class_counts = np.zeros((4, 3))
    np.add.at(class_counts, (groups, y), 1)
    other_counts = class_counts[groups] - np.eye(3)[y]
    proba = KNeighborsClassifier(weights=weights).fit(groups[:, None], y).predict_proba(None)
    np.testing.assert_array_equal(proba, other_counts / other_counts.sum(axis=1, keepdims=True))


def test_every_tied_row_votes_by_default():
    X, y = pd.DataFrame({"color": ["red"] * 50}), ["no"] * 5 + ["yes"] * 45
    model = KNeighborsClassifier().fit(X, y)
    assert model.predict(X[:1]) == ["yes"]
    assert model.explain(X[:1]).rows.tolist() == list(range(50))
    assert model.kneighbors(X[:1])[1].tolist() == [list(range(5))]
    assert model.set_params(include_ties=False).predict(X[:1]) == ["no"]


@pytest.mark.parametrize("include_ties", [False, True])
@pytest.mark.parametrize("weights", ["uniform", "gaussian", np.ones_like])
def test_row_at_infinite_distance_does_not_vote(include_ties, weights):
    model = KNeighborsRegressor(2, weights=weights, metric="nan_euclidean", include_ties=include_ties)
    model.fit([[1, 1], [np.nan, 2]], [10, 1000])
    assert model.predict([[0, np.nan]]) == pytest.approx([10])
    assert model.explain([[0, np.nan]]).rows.tolist() == [0]
    with pytest.warns(UserWarning, match="no neighbors"):
        np.testing.assert_allclose(model.predict([[np.nan, np.nan], [0, np.nan]]), [np.nan, 10])


@pytest.mark.parametrize("method", ["predict", "predict_proba"])
@pytest.mark.parametrize("query_count", [1, 30_000])
def test_classifier_lists_queries_with_no_row_at_finite_distance(method, query_count):
    model = KNeighborsClassifier(2, metric="nan_euclidean").fit([[1, 1], [np.nan, 2]], ["a", "b"])
    Q = np.random.default_rng(0).random((query_count, 2))
    Q[-1] = np.nan
    with pytest.raises(ValueError, match=rf"No neighbors found for test samples \[{query_count - 1}\]"):
        getattr(model, method)(Q)
