"""Validate knn_fast's results against the direct formulas in float64, on a sample of the queries.

Dense distances come from SciPy's `cdist`, which applies the formula pair by pair. The tests' oracle also fixes the
order of summation, and would take minutes at these sizes.
"""

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.spatial.distance import cdist
from support.table_oracle import compute_table_distances
lazy from sklearn.model_selection import cross_val_score

import knn_fast

from .case import BenchmarkCase

SAMPLE_QUERY_COUNT = 16
BLOCK_ROWS = 4096
TOLERANCES = {"rtol": 1e-10, "atol": 1e-13}


def sample_query_indices(case: BenchmarkCase) -> np.ndarray:
    return np.linspace(0, case.queries.shape[0] - 1, SAMPLE_QUERY_COUNT).astype(int)


def compute_expected_distances(case: BenchmarkCase) -> np.ndarray | None:
    """Return the distance from each sampled query to every row."""
    if case.queries is None:
        return None
    indices = sample_query_indices(case)
    if isinstance(case.X, pd.DataFrame):
        return compute_table_distances(case.X, case.queries.iloc[indices], case.metric)
    if case.metric == "precomputed":
        return case.queries[indices]
    if sparse.issparse(case.X):
        return np.array([compute_sparse_distances(case.X, case.queries[[index]], case.metric) for index in indices])
    queries = case.queries[indices].astype(np.float64)
    blocks = (case.X[start : start + BLOCK_ROWS].astype(np.float64) for start in range(0, len(case.X), BLOCK_ROWS))
    return np.hstack([compute_dense_distances(queries, block, case) for block in blocks])


def compute_dense_distances(queries, X, case: BenchmarkCase) -> np.ndarray:
    if case.metric == "haversine":
        latitude_term, longitude_term = np.moveaxis(np.sin((queries[:, None] - X) / 2) ** 2, 2, 0)
        return 2 * np.arcsin(np.sqrt(latitude_term + np.cos(queries[:, :1]) * np.cos(X[:, 0]) * longitude_term))
    if case.metric == "nan_euclidean":
        squares = np.ma.masked_invalid((queries[:, None] - X) ** 2)
        return np.sqrt(squares.mean(axis=2).filled(np.inf) * X.shape[1])
    power = {"p": case.params["p"]} if "p" in case.params else {}
    name = "cityblock" if case.metric == "manhattan" else case.metric
    return cdist(queries, X, name, **power, **case.params.get("metric_params", {}))


def compute_sparse_distances(X, query, metric: str) -> np.ndarray:
    X, query = sparse.csr_array(X, dtype=np.float64), sparse.csr_array(query, dtype=np.float64)
    if metric == "cosine":
        return 1 - X @ query.toarray()[0] / np.sqrt((X * X).sum(axis=1) * (query * query).sum())
    differences = abs(X - query[np.zeros(X.shape[0], int)])
    return differences.sum(axis=1) if metric == "manhattan" else np.sqrt((differences * differences).sum(axis=1))


def check_neighbors(case: BenchmarkCase, expected_distances, all_distances, all_row_ids) -> None:
    """Each query has distinct nearest rows, at their true distances, in (distance, row id) order."""
    for distances, row_ids, expected in zip(all_distances, all_row_ids, expected_distances, strict=True):
        count = np.count_nonzero(expected <= case.radius) if case.radius else case.k
        assert len(set(row_ids)) == len(row_ids) == count
        np.testing.assert_allclose(distances, expected[row_ids], **TOLERANCES)
        np.testing.assert_allclose(distances, np.sort(np.partition(expected, count)[:count]), **TOLERANCES)
        np.testing.assert_array_equal(np.lexsort((row_ids, distances)), np.arange(count))


def check_labels(case: BenchmarkCase, expected_distances, model, predictions) -> None:
    indices = sample_query_indices(case)
    distances, row_ids = model.kneighbors(case.queries.take(indices, axis=0))
    check_neighbors(case, expected_distances, distances, row_ids)
    for prediction, expected in zip(np.ravel(predictions)[indices], expected_distances, strict=True):
        kth_distance = np.partition(expected, case.k - 1)[case.k - 1]
        labels, vote_counts = np.unique(case.y[expected <= kth_distance], return_counts=True)  # ties vote too
        assert prediction == labels[vote_counts.argmax()]


def check_grid_search(case: BenchmarkCase, model) -> None:
    results = model.cv_results_
    assert model.best_score_ == max(results["mean_test_score"])
    for candidate in (0, model.best_index_, -1):
        estimator = knn_fast.KNeighborsRegressor(**results["params"][candidate])
        expected = cross_val_score(estimator, case.X, case.y, cv=case.params["cv"]).mean()
        np.testing.assert_allclose(results["mean_test_score"][candidate], expected, rtol=1e-12)


def check_result(case: BenchmarkCase, expected_distances, model, result) -> None:
    """Raise unless `result`, which `model` returned for all queries, agrees with `expected_distances`."""
    if case.queries is None:
        check_grid_search(case, model)
    elif case.y is not None:
        check_labels(case, expected_distances, model, result)
    else:
        distances, row_ids = result
        indices = sample_query_indices(case)
        check_neighbors(case, expected_distances, distances[indices], row_ids[indices])
