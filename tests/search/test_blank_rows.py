"""A self-query searches once for all rows that are all missing, or all zero under cosine."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.tie_helpers import assert_matches_full_lists, select_voters

from knn_fast import KNeighborsRegressor
from knn_fast._search import SearchParams, SearchStats


@pytest.mark.parametrize("blank_count", [6, 60])
@pytest.mark.parametrize(("params", "blank_value"), [({"scale": "minmax"}, np.nan), ({"metric": "cosine"}, 0)])
def test_self_query_equals_separate_queries_and_refines_blank_rows_once(params, blank_value, blank_count):
    rng = np.random.default_rng(0)
    row_count, k = 600, 4
    X = rng.normal(size=(row_count, 3))
    X[: 3 * blank_count : 3] = blank_value
    row_weights = rng.random(row_count) * (np.arange(row_count) != 3)
    model = KNeighborsRegressor(k, **params).fit(X, rng.normal(size=row_count), row_weights)
    distances = np.full((row_count, row_count), np.inf)
    sorted_distances, row_ids = model.kneighbors(X, row_count - 1)
    np.put_along_axis(distances, row_ids, sorted_distances, axis=1)
    voters = select_voters(distances, k, ~np.eye(row_count, dtype=bool))
    assert_matches_full_lists(model, None, voters)
    nearest = voters.query_offsets[:-1, None] + np.arange(k)
    assert_array_equal(model.kneighbors(), (voters.distances[nearest], voters.row_ids[nearest]))

    index, self_stats, other_stats = model._get_state().index, SearchStats(), SearchStats()
    index.search(None, SearchParams(k), stats=self_stats)
    index.search(np.delete(X, np.s_[3 : 3 * blank_count : 3], axis=0), SearchParams(k + 1), stats=other_stats)
    assert self_stats.refined_count < other_stats.refined_count + 3 * row_count
