from typing import NamedTuple

import pytest

from knn_fast._estimators.access import get_fitted_state
from knn_fast._search import SearchStats, make_knn_params


class MeanSearchStats(NamedTuple):
    scanned_count: float
    refined_count: float


@pytest.fixture
def measure_search_stats():
    """Return a function of (model, Q) that gives the mean work for one query of `model.kneighbors(Q)`."""

    def measure_stats(model, Q):
        state = get_fitted_state(model)
        queries = state.encode_queries(Q, type(model).__name__)
        stats = SearchStats()
        state.index.search(queries, make_knn_params(model.n_neighbors), model.n_jobs, stats=stats)
        return MeanSearchStats(stats.scanned_count / len(Q), stats.refined_count / len(Q))

    return measure_stats
