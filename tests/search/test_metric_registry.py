"""One registry record is all that Python needs for a new compiled metric."""

import numpy as np
import pytest
import scipy.sparse
from support import oracle

from knn_fast import KNeighborsRegressor, NearestNeighbors
from knn_fast._metrics import registry


@pytest.fixture
def register_metric(monkeypatch):
    """Return a function that registers the Manhattan formula under a new name, and returns that name."""

    def register(bound=None, sparse_bound=None, contribution=None):
        definition = registry.MetricDefinition("manhattan", bound, sparse_bound, contribution, power=1)
        monkeypatch.setitem(registry.COMPILED_METRICS, "custom", definition)
        monkeypatch.setattr(registry, "METRIC_NAMES", registry.METRIC_NAMES | {"custom"})
        return "custom"

    return register


def make_rows_and_queries(row_count, column_count):
    return np.split(np.random.default_rng(0).normal(size=(row_count + 20, column_count)), [row_count])


@pytest.mark.parametrize("algorithm", ["auto", "brute", "kd_tree", "ball_tree"])
@pytest.mark.parametrize("column_count", [3, 40])
def test_metric_without_a_bound_refines_every_row(algorithm, column_count, register_metric, measure_search_stats):
    X, Q = make_rows_and_queries(9000, column_count)
    model = NearestNeighbors(metric=register_metric(), algorithm=algorithm).fit(X)
    assert np.array_equal(model.kneighbors(Q), oracle.kneighbors(X, Q, 5, "manhattan"))
    assert measure_search_stats(model, Q).refined_count == len(X)


def test_sparse_input_requires_a_sparse_bound(register_metric):
    X, Q = make_rows_and_queries(200, 10)
    sparse_rows = scipy.sparse.csr_array(X)
    with pytest.raises(ValueError, match="'custom' not valid for sparse input"):
        NearestNeighbors(metric=register_metric(bound="norm")).fit(sparse_rows)
    model = NearestNeighbors(metric=register_metric(bound="norm", sparse_bound="l1")).fit(sparse_rows)
    assert np.array_equal(model.kneighbors(Q), oracle.kneighbors(X, Q, 5, "manhattan"))


def test_explain_splits_a_distance_only_as_the_record_specifies(register_metric):
    X, Q = make_rows_and_queries(200, 4)

    def explain_first_query(metric):
        return KNeighborsRegressor(n_neighbors=1, metric=metric).fit(X, X[:, 0]).explain(Q[:1])

    assert explain_first_query(register_metric(bound="norm")).column_shares is None
    explanation = explain_first_query(register_metric(bound="norm", contribution="power"))
    differences = np.abs(X[explanation.rows].ravel() - Q[0])
    np.testing.assert_allclose(np.ravel(explanation.column_shares), differences / differences.sum())
