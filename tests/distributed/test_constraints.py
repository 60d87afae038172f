"""Constraint columns and max_distance give the same neighbors on shards and replicas as in memory."""

import dask
import dask.dataframe as dd
import numpy as np
import pytest
from support.filter_cases import CONSTRAINTS, FEATURES, find_expected_neighbors, make_visits, pad_neighbors
from support.search_helpers import assert_kneighbors_equal

import knn_fast
import knn_fast.dask

TRAIN, QUERIES = make_visits(120, seed=0), make_visits(30, seed=1)
LABELS = np.arange(len(TRAIN)) % 3


@pytest.fixture(autouse=True)
def use_small_shards():
    with dask.config.set({"scheduler": "synchronous", "array.chunk-size": "2kB"}):
        yield


@pytest.mark.parametrize("is_sharded", [True, False])
@pytest.mark.parametrize(("constraints", "max_distance"), [(CONSTRAINTS, None), (CONSTRAINTS, 1.5), ({}, 0.0)])
def test_filters_match_the_oracle(is_sharded, constraints, max_distance):
    columns = [*FEATURES, *constraints.values()]
    params = {"max_distance": max_distance, "outlier_label": 1, **constraints}
    X = dd.from_pandas(TRAIN[columns], npartitions=6) if is_sharded else TRAIN[columns]
    model = knn_fast.dask.KNeighborsClassifier(8, **params).fit(X, LABELS)
    local_model = knn_fast.KNeighborsClassifier(8, **params).fit(TRAIN[columns], LABELS)
    for queries in (QUERIES, None):
        expected = pad_neighbors(find_expected_neighbors(TRAIN, queries, constraints, 8, max_distance), 8)
        lazy_queries = None if queries is None else dd.from_pandas(queries, npartitions=2)
        assert_kneighbors_equal(dask.compute(*model.kneighbors(lazy_queries)), expected)
        assert_kneighbors_equal(model.to_local().kneighbors(queries), expected)
        np.testing.assert_array_equal(model.predict_proba(lazy_queries).compute(), local_model.predict_proba(queries))


def test_radius_search_on_shards():
    model = knn_fast.dask.NearestNeighbors(radius=1.5, **CONSTRAINTS).fit(dd.from_pandas(TRAIN, npartitions=4))
    assert len(model._source.shards) > 1
    row_ids = model.radius_neighbors(QUERIES, return_distance=False).compute()
    expected = find_expected_neighbors(TRAIN, QUERIES, CONSTRAINTS, None, 1.5)
    assert [ids.tolist() for ids in row_ids] == [neighbors.row_ids.tolist() for neighbors in expected]


def test_the_most_frequent_label_is_not_supported_on_shards():
    model = knn_fast.dask.KNeighborsClassifier(outlier_label="most_frequent")
    with pytest.raises(ValueError, match="not supported for sharded data"):
        model.fit(dd.from_pandas(TRAIN[FEATURES], npartitions=2), LABELS)
