"""Negative distances, softmax weights and float16 rows give the same results on shards and replicas as in memory."""

import dask
import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import knn_fast
import knn_fast.dask

RNG = np.random.default_rng(0)
X = (RNG.normal(size=(400, 8)) * np.geomspace(0.1, 3, 400)[:, None]).astype(np.float16)
Q = RNG.normal(size=(30, 8)).astype(np.float16)


@pytest.fixture(autouse=True)
def use_small_shards():
    with dask.config.set({"scheduler": "synchronous", "array.chunk-size": "2kB"}):
        yield


@pytest.mark.parametrize("is_sharded", [True, False])
def test_results_match_local_model(is_sharded):
    params = {"metric": "inner_product", "weights": "softmax", "temperature": 3.0}
    y = np.arange(len(X)) % 3
    model = knn_fast.dask.KNeighborsClassifier(**params).fit(da.from_array(X, (100, -1)) if is_sharded else X, y)
    local_model = knn_fast.KNeighborsClassifier(**params).fit(X.astype(np.float64), y)
    assert_array_equal(model.predict_proba(Q).compute(), local_model.predict_proba(Q))
    neighbors = dask.compute(*model.kneighbors(Q, max_distance=-12))
    assert_array_equal(neighbors, local_model.kneighbors(Q, max_distance=-12))


def test_negative_radius_needs_inner_product():
    model = knn_fast.dask.NearestNeighbors(metric="inner_product").fit(da.from_array(X, (100, -1)))
    row_ids = model.radius_neighbors(Q, -9, return_distance=False).compute()
    assert list(map(len, row_ids)) == (Q.astype(float) @ X.astype(float).T >= 9).sum(axis=1).tolist()
    with pytest.raises(ValueError, match="radius must be 0 or more"):
        knn_fast.dask.NearestNeighbors().fit(X).radius_neighbors(Q, -9)
