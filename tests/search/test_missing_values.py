"""Missing values must not loosen the bounds. differential.py checks that the bounds are valid."""

import numpy as np
import pytest

from knn_fast._metrics import resolve_metric
from knn_fast._preprocessing import fit_encoder
from knn_fast._search import Index, SearchParams, SearchStats
from knn_fast._search.planner.plan import TreePlan

QUERY_COUNT = 50
K = 5


def build_index(column_count, metric, missing, algorithm, missing_fraction=0.05):
    """Return an index over 20,000 Gaussian rows with NaNs, and queries of the same kind."""
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(20_000 + QUERY_COUNT, column_count))
    rows[rng.random(rows.shape) < missing_fraction] = np.nan
    encoder, X = fit_encoder(rows[QUERY_COUNT:], metric_name=metric, scale="minmax", missing=missing)
    return Index(X, resolve_metric(metric, 2, None), encoder.scaling, algorithm=algorithm), rows[:QUERY_COUNT]


@pytest.mark.parametrize(("column_count", "algorithm"), [(4, "kd_tree"), (16, "brute"), (64, "auto")])
@pytest.mark.parametrize(
    ("metric", "missing"),
    [
        ("euclidean", "expected"),
        ("manhattan", "expected"),
        ("euclidean", "max_distance"),
        ("nan_euclidean", "expected"),
    ],
)
def test_few_rows_are_refined(metric, missing, column_count, algorithm):
    index, queries = build_index(column_count, metric, missing, algorithm)
    stats = SearchStats()
    index.search(queries, SearchParams(K), n_jobs=1, stats=stats)
    assert stats.refined_count / QUERY_COUNT < 0.01 * index.row_count


def test_planner_keeps_tree_in_low_dimension():
    index, _ = build_index(5, "euclidean", "expected", "auto")
    assert isinstance(index.plan, TreePlan)
