"""A cached predictor and a packed result must give what a new estimator and a large batch give."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_equal

from knn_fast import (
    KNeighborsClassifier,
    KNeighborsClassifierCV,
    KNeighborsRegressor,
    RadiusNeighborsClassifier,
    RadiusNeighborsRegressor,
)

RNG = np.random.default_rng(0)
X = RNG.integers(0, 12, (600, 3)).astype(float)  # many ties
Y = RNG.integers(0, 4, len(X))
QUERIES = RNG.integers(0, 12, (30, 3)) + 0.5
CHANGES = {
    "n_neighbors": 9,
    "radius": 4.0,
    "weights": "distance",
    "temperature": 0.1,
    "tie_break": "nearest",
    "include_ties": False,
    "max_distance": 2.2,
}


def run_queries(model, queries=QUERIES):
    method_names = ("predict", "predict_proba", "kneighbors")
    return [getattr(model, name)(queries) for name in method_names if hasattr(model, name)]


@pytest.mark.parametrize("weights", ["uniform", "softmax"])
@pytest.mark.parametrize(
    "model_class", [KNeighborsClassifier, KNeighborsRegressor, RadiusNeighborsClassifier, RadiusNeighborsRegressor]
)
def test_attribute_assignment_after_a_query_takes_effect(model_class, weights):
    params = {"weights": weights} | ({"radius": 3.0} if "Radius" in model_class.__name__ else {})
    for name in CHANGES.keys() & model_class().get_params().keys():
        model = model_class(**params).fit(X, Y)
        run_queries(model)
        setattr(model, name, CHANGES[name])
        assert_equal(run_queries(model), run_queries(model_class(**params | {name: CHANGES[name]}).fit(X, Y)))


@pytest.mark.parametrize("invalid_value", [True, 1.0])
def test_invalid_value_that_equals_the_cached_one_raises(invalid_value):
    model = KNeighborsClassifier(1).fit(X, Y)
    run_queries(model)
    model.n_neighbors = invalid_value
    for method in (model.predict, model.kneighbors):
        with pytest.raises((TypeError, ValueError), match="n_neighbors"):
            method(QUERIES)


def test_parameter_modified_in_place_takes_effect():
    model = KNeighborsClassifierCV(n_neighbors=[3], weights=["uniform"]).fit(X, Y)
    run_queries(model)
    model.best_params_["n_neighbors"] = 9
    assert_equal(run_queries(model), run_queries(KNeighborsClassifier(9, **get_distance_params(model)).fit(X, Y)))

    model = RadiusNeighborsRegressor(3.0).fit(X, Y)
    model.radius = np.array(3.0)
    run_queries(model)
    model.radius += 1
    assert_equal(run_queries(model), run_queries(RadiusNeighborsRegressor(4.0).fit(X, Y)))


def get_distance_params(model):
    return {name: value for name, value in model.best_params_.items() if name not in ("n_neighbors", "weights")}


@pytest.mark.parametrize("k", [1, 5, 40])
@pytest.mark.parametrize("model_class", [KNeighborsClassifier, KNeighborsRegressor])
def test_small_batch_matches_brute_force(model_class, k):
    distances = np.square(QUERIES[:, None] - X).sum(axis=2)
    is_neighbor = distances <= np.sort(distances)[:, k - 1 : k]
    class_counts = is_neighbor @ np.eye(4)[Y]
    expected = class_counts.argmax(axis=1)
    if model_class is KNeighborsRegressor:
        expected = class_counts @ np.arange(4) / is_neighbor.sum(axis=1)
    model = model_class(k).fit(X, Y)
    for query_count in (1, 2, 7, len(QUERIES)):
        assert_equal(model.predict(QUERIES[:query_count]), expected[:query_count])


@pytest.mark.parametrize("dtype", ["i1", ">i4", "f4", "U3", "S2", "M8[D]", "O"])
def test_small_batch_keeps_the_label_dtype(dtype):
    expected = KNeighborsClassifier(2).fit(X, Y).predict(QUERIES).astype(dtype)
    model = KNeighborsClassifier(2).fit(X, Y.astype(dtype))
    assert_equal(model.predict(QUERIES), expected.astype(model.classes_.dtype), strict=True)


def test_threads_share_a_state_with_different_parameters():
    model = KNeighborsClassifier().fit(X, Y)
    models = [copy.copy(model).set_params(n_neighbors=k) for k in (1, 5, 5, 9)]
    expected = [run_queries(KNeighborsClassifier(model.n_neighbors).fit(X, Y)) for model in models]
    with ThreadPoolExecutor(4) as pool:
        assert_equal(list(pool.map(run_queries, models * 20)), expected * 20)


def test_cache_is_not_pickled_and_does_not_keep_the_index_alive():
    model = KNeighborsClassifier().fit(X, Y)
    run_queries(model)
    assert pickle.loads(pickle.dumps(model._fitted)).predictor_cache.vote_entry == ((), None)
    index_reference = weakref.ref(model._fitted.index)
    gc.disable()
    try:
        model.fit(X, Y)
        assert index_reference() is None
    finally:
        gc.enable()
