"""The parameter `missing`, compared with differences that are computed pair by pair from the tables."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from support.table_oracle import assert_libraries_agree_with_oracle, compute_table_differences, compute_table_distances

import knn_fast
from knn_fast import KNeighborsClassifier, KNeighborsRegressor, KNeighborsRegressorCV, NearestNeighbors

RULES = ["expected", "max_distance"]


def make_table(row_count, seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "normal": rng.normal(10, 3, row_count),
            "skewed": rng.exponential(size=row_count),
            "two_valued": rng.choice(["a", "b"], row_count, p=[0.9, 0.1]),
            "dominated": rng.choice(list("pqrs"), row_count, p=[0.7, 0.1, 0.1, 0.1]),
            "hashed": [f"key{value}" for value in rng.integers(40, size=row_count)],
        }
    )
    return table.mask(rng.random(table.shape) < 0.2)


TRAIN, QUERIES = make_table(150, 0), make_table(30, 1)
TARGETS = np.random.default_rng(2).normal(size=len(TRAIN))


@pytest.mark.parametrize("missing", RULES)
@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "gower"])
def test_neighbors_match_oracle(metric, missing):
    assert_libraries_agree_with_oracle(TRAIN, QUERIES, metric, k=7, missing=missing)


def test_default_is_root_mean_square_difference():
    model = NearestNeighbors(n_neighbors=3, scale="minmax").fit([[0.0], [4.0], [np.nan]])
    distances, row_ids = model.kneighbors([[1.0], [np.nan]])
    assert row_ids.tolist() == [[0, 2, 1], [0, 1, 2]]
    np.testing.assert_allclose(distances, [[1 / 4, np.sqrt(5) / 4, 3 / 4], [np.sqrt(8) / 4] * 3])


def test_unscaled_table_accepts_only_missing_categories():
    train = pd.DataFrame({"number": [0.0] * 5, "text": ["a", "a", "a", "b", None]})
    model = NearestNeighbors(n_neighbors=4, scale=None).fit(train)
    np.testing.assert_allclose(model.kneighbors(train[:1])[0], [[0, 0, 0, np.sqrt(1 / 4)]])
    with pytest.raises(ValueError, match="NaN in column 'number'"):
        model.kneighbors(train.assign(number=np.nan))


def test_column_without_training_values_adds_nothing():
    model = NearestNeighbors(n_neighbors=2, scale="minmax").fit([[0.0, np.nan], [1.0, np.nan]])
    assert model.kneighbors([[0.75, 1e12]])[0].tolist() == [[0.25, 0.75]]


def test_distances_do_not_depend_on_row_order():
    order = np.random.default_rng(3).permutation(len(TRAIN))
    expected, _ = NearestNeighbors().fit(TRAIN).kneighbors(QUERIES)
    np.testing.assert_array_equal(NearestNeighbors().fit(TRAIN.iloc[order]).kneighbors(QUERIES)[0], expected)


@pytest.mark.parametrize("missing", RULES)
def test_explanation_shares_match_oracle(missing):
    explanation = KNeighborsRegressor(missing=missing).fit(TRAIN, TARGETS).explain(QUERIES)
    squares = compute_table_differences(TRAIN, QUERIES, missing)[explanation.queries, explanation.rows] ** 2
    np.testing.assert_allclose(explanation.column_shares, squares / squares.sum(axis=1, keepdims=True), rtol=1e-8)


def test_explanation_of_sparse_query_uses_distributions():
    X, query = np.array([[0, 0, np.nan], [0, 1, 0], [1, 3, 2]]), np.array([[0, 0.5, 0]])
    model = KNeighborsRegressor(n_neighbors=3, scale="minmax").fit(X, [1, 2, 3])
    shares = model.explain(sparse.csr_array(query)).column_shares
    np.testing.assert_allclose(shares.toarray(), model.explain(query).column_shares)


@pytest.mark.parametrize("missing", RULES)
def test_saved_model_keeps_its_distances(missing, tmp_path):
    model = NearestNeighbors(missing=missing).fit(TRAIN)
    model.save(tmp_path / "model.knn")
    for restored in knn_fast.load(tmp_path / "model.knn"), pickle.loads(pickle.dumps(model)):
        assert restored.missing == missing
        np.testing.assert_array_equal(restored.kneighbors(QUERIES), model.kneighbors(QUERIES))


@pytest.mark.parametrize("missing", RULES)
def test_cross_validation_fits_distributions_to_each_fold(missing):
    train_ids, test_ids = np.arange(100), np.arange(100, len(TRAIN))
    params = {"weights": "uniform", "metric": "euclidean", "scale": "minmax", "feature_weights": None}
    search = KNeighborsRegressorCV(n_neighbors=[4], cv=[(train_ids, test_ids)], scoring="r2", missing=missing, **params)
    fold_model = KNeighborsRegressor(4, missing=missing, **params).fit(TRAIN.iloc[train_ids], TARGETS[train_ids])
    expected_score = fold_model.score(TRAIN.iloc[test_ids], TARGETS[test_ids])
    assert search.fit(TRAIN, TARGETS).best_score_ == pytest.approx(expected_score, rel=1e-12)
    expected_distances = np.sort(compute_table_distances(TRAIN, QUERIES, "euclidean", missing))[:, :4]
    np.testing.assert_allclose(search.kneighbors(QUERIES)[0], expected_distances, rtol=1e-9)


def test_nan_euclidean_skips_missing_categories():
    train = pd.DataFrame({"number": [0.0, 10.0, np.nan], "text": [None, "b", "b"]})
    model = NearestNeighbors(n_neighbors=3, metric="nan_euclidean").fit(train)
    distances, _ = model.kneighbors(pd.DataFrame({"number": [5.0], "text": ["a"]}))
    np.testing.assert_allclose(distances, np.sqrt([[2 * 0.25, 1.25, 2]]))


def test_unknown_rule_is_rejected():
    with pytest.raises(ValueError, match="missing must be 'expected' or 'max_distance'; got 'mean'"):
        KNeighborsClassifier(n_neighbors=1, missing="mean").fit([[0.0]], [0])
