"""Weights are learned in memory, and then serve Dask queries."""

import dask.array as da
import numpy as np
import pytest

import knn_fast
from knn_fast.dask import KNeighborsClassifier, KNeighborsRegressor

X = np.random.default_rng(0).normal(size=(100, 4))


def test_from_local_keeps_learned_weights():
    local_model = knn_fast.KNeighborsRegressorCV().fit(X, X[:, 0])
    assert local_model.best_params_["feature_weights"] == "learn"
    model = KNeighborsRegressor.from_local(local_model)
    np.testing.assert_array_equal(model.feature_weights_, local_model.feature_weights_)
    np.testing.assert_array_equal(model.predict(X + 0.1).compute(), local_model.predict(X + 0.1))


def test_sharded_fit_rejects_learning():
    with pytest.raises(ValueError, match="not supported for sharded rows"):
        KNeighborsRegressor(feature_weights="learn").fit(da.from_array(X, (50, 4)), X[:, 0])


def test_from_local_keeps_adjustment():
    regressor = knn_fast.KNeighborsRegressor(weights="adjusted").fit(X, X[:, 0])
    moments = KNeighborsRegressor.from_local(regressor).predict(da.from_array(X + 0.1, (30, 4)), return_std=True)
    np.testing.assert_array_equal(da.compute(*moments), regressor.predict(X + 0.1, return_std=True))
    classifier = knn_fast.KNeighborsClassifier(weights="adjusted").fit(X, X[:, 0] > 0)
    model = KNeighborsClassifier.from_local(classifier)
    np.testing.assert_array_equal(model.predict(None).compute(), classifier.predict(None))
    np.testing.assert_array_equal(model.predict_proba(X + 0.1).compute(), classifier.predict_proba(X + 0.1))


def test_sharded_model_rejects_adjustment():
    rows = da.from_array(X, (50, 4))
    with pytest.raises(ValueError, match="not supported for sharded rows"):
        KNeighborsRegressor(weights="adjusted").fit(rows, X[:, 0])
    with pytest.raises(ValueError, match="Call fit again"):
        KNeighborsRegressor().fit(rows, X[:, 0]).set_params(weights="adjusted").predict(X)
