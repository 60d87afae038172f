"""The parallel counting sort, in one pass and in two."""

import numpy as np
import pytest
from support.search_helpers import force_parallel_execution

from knn_fast._search.counting_sort import MAX_SINGLE_PASS_KEYS, sort_by_key


@pytest.mark.parametrize("n_jobs", [1, 3])
@pytest.mark.parametrize("key_count", [1, 7, MAX_SINGLE_PASS_KEYS, MAX_SINGLE_PASS_KEYS + 1, 4096, 70_001])
@pytest.mark.parametrize("item_count", [0, 5, 40_000])
def test_sort_by_key_matches_stable_argsort(item_count, key_count, n_jobs, monkeypatch):
    force_parallel_execution(monkeypatch)
    keys = np.random.default_rng(0).integers(key_count, size=item_count, dtype=np.int32)
    order, key_offsets = sort_by_key(keys, key_count, n_jobs)
    np.testing.assert_array_equal(order, np.argsort(keys, kind="stable"))
    np.testing.assert_array_equal(key_offsets, np.searchsorted(np.sort(keys), np.arange(key_count + 1)))
