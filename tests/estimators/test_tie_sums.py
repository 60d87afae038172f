"""Large ties vote through exact sums: equal to a vote on the full lists, with bounded work and memory."""

import tracemalloc
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from support.oracle import compute_distance_matrix
from support.tie_helpers import assert_matches_full_lists, select_voters

from knn_fast import KNeighborsClassifier, KNeighborsClassifierCV, KNeighborsRegressor, KNeighborsRegressorCV
from knn_fast._model import tie_search
from knn_fast._prediction import encode_regression_targets
from knn_fast._prediction.tie_sums import TieAdder, add_partial_sums
from knn_fast._search import executor

ROW_COUNT = 700


def make_tied_rows(rng):
    """Return rows whose groups of duplicates have from one to hundreds of rows, and queries that tie with several."""
    X = rng.geometric(0.6, size=(ROW_COUNT, 2)) - 1.0
    return X, np.vstack([rng.integers(6, size=(40, 2)) / 2, 3 * rng.random((30, 2))])


@pytest.mark.parametrize("scenario", ["queries", "self", "mask", "self_mask", "equal", "different", "updated"])
@pytest.mark.parametrize(
    ("model", "container", "has_row_weights"),
    [
        (KNeighborsRegressor(3, weights="gaussian", algorithm="kd_tree"), np.asarray, True),
        (KNeighborsRegressor(50, weights="softmax"), sp.csr_array, False),
        (KNeighborsClassifier(1, tie_break="nearest", algorithm="brute"), np.asarray, False),
        (KNeighborsClassifier(40, weights="triangular", algorithm="ball_tree"), np.asarray, True),
    ],
)
def test_prediction_matches_vote_on_full_lists(model, container, has_row_weights, scenario, monkeypatch):
    monkeypatch.setattr(executor, "MIN_PARALLEL_COST_NS", 20_000)
    monkeypatch.setattr(tie_search, "MAX_BLOCK_TIES", 200)
    rng = np.random.default_rng(0)
    X, Q = make_tied_rows(rng)
    y = rng.normal(size=(ROW_COUNT, 2)) if isinstance(model, KNeighborsRegressor) else rng.integers(3, size=X.shape)
    row_weights = rng.random(ROW_COUNT) * (rng.random(ROW_COUNT) < 0.9) if has_row_weights else np.ones(ROW_COUNT)
    is_self_query = scenario not in ("queries", "mask")
    distances = compute_distance_matrix(X, X if is_self_query else Q, "euclidean")
    is_allowed = np.tile(row_weights > 0, (len(distances), 1))
    if is_self_query:
        np.fill_diagonal(is_allowed, False)
    model, options = type(model)(**model.get_params()), {}
    if scenario in ("equal", "different"):
        keys = rng.integers(2, size=ROW_COUNT)
        is_allowed &= (keys[:, None] == keys) == (scenario == "equal")
        model.set_params(**{f"require_{scenario}": 2})
        X, container = np.c_[X, keys], np.asarray
    elif scenario.endswith("mask"):
        options["row_mask"] = rng.random(ROW_COUNT) < (0.9 if is_self_query else 0.5)
        is_allowed &= options["row_mask"]

    fitted_count = 620 if scenario == "updated" else ROW_COUNT
    first_weights, later_weights = np.split(row_weights, [fitted_count]) if has_row_weights else (None, None)
    model.fit(container(X[:fitted_count]), y[:fitted_count], first_weights)
    if scenario == "updated":
        model.add_rows(container(X[fitted_count:]), y[fitted_count:], later_weights)
        model.remove_rows(np.arange(0, ROW_COUNT, 9))
        is_live = np.arange(ROW_COUNT) % 9 != 0
        distances, is_allowed = distances[is_live], (is_allowed & is_live)[is_live]
    voters = select_voters(distances, model.n_neighbors, is_allowed)
    assert_matches_full_lists(model, None if is_self_query else container(Q), voters, **options)


@pytest.mark.parametrize("layout", ["kd_tree", "brute", "sparse", "updated"])
def test_query_that_ties_with_every_row_gets_their_mean(layout):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(50_000, 3)), rng.normal(size=50_000)
    X[:3] = 0  # under the cosine metric, at distance 1 from every row
    container = sp.csr_array if layout == "sparse" else np.asarray
    model = KNeighborsRegressor(metric="cosine", algorithm=layout if layout in ("kd_tree", "brute") else "auto")
    if layout == "updated":
        model.fit(X[:42_000], y[:42_000]).add_rows(X[42_000:], y[42_000:])
    else:
        model.fit(container(X), y)
    mean, std = model.predict(container(X[:1]), return_std=True)
    assert_allclose([mean[0], std[0]], [y.mean(), y.std()], rtol=1e-12)
    if model._get_state().index.algorithm == "kd_tree":  # the others take seconds for a self-query
        assert_allclose(model.predict(None)[:3], (y.sum() - y[:3]) / (len(y) - 1), rtol=1e-12)


def test_memory_does_not_grow_with_the_size_of_a_tie():
    rng = np.random.default_rng(0)
    peak_bytes = []
    for row_count in (50_000, 400_000):
        model = KNeighborsClassifier(metric="cosine", n_jobs=1)
        model.fit(rng.normal(size=(row_count, 3)), rng.integers(3, size=row_count)).predict([[1.0, 2, 3]])
        tracemalloc.start()
        model.predict(np.zeros((1, 3)))
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[1] < 1.2 * peak_bytes[0]
    assert peak_bytes[1] < 400_000 * 16  # one list of all rows


@pytest.mark.parametrize("scenario", ["queries", "mask", "self", "regressor_cv", "log_loss"])
def test_rows_of_large_groups_are_not_listed(scenario, monkeypatch):
    listed_counts = []
    sum_ties = tie_search.TieSearch._sum_ties

    def count_listed_rows(self, selection, result):
        listed_counts.extend(np.diff(result.query_offsets))
        return sum_ties(self, selection, result)

    monkeypatch.setattr(tie_search.TieSearch, "_sum_ties", count_listed_rows)
    rng = np.random.default_rng(0)
    X, y = rng.integers(2, size=(4000, 2)).astype(float), rng.integers(3, size=4000)
    fixed = {"weights": "uniform", "metric": "euclidean", "scale": None, "feature_weights": None}
    if scenario == "regressor_cv":
        KNeighborsRegressorCV([1, 5], **fixed).fit(X, y)
    elif scenario == "log_loss":
        KNeighborsClassifierCV([1, 5], scoring="neg_log_loss", **fixed).fit(X, y)
    else:
        model = KNeighborsRegressor(weights="distance").fit(X, y, 1 + rng.random(4000))
        row_mask = rng.random(4000) < 0.9 if scenario == "mask" else None
        model.predict(None if scenario == "self" else rng.random((500, 2)), row_mask=row_mask)
    assert len(listed_counts) >= 500
    assert max(listed_counts) <= (34 if scenario == "mask" else 6)


@pytest.mark.parametrize("scoring", ["accuracy", "neg_log_loss"])
def test_cv_scores_equal_those_of_a_function_that_gets_every_row(scoring):
    rng = np.random.default_rng(0)
    X, y = pd.DataFrame(make_tied_rows(rng)[0]), rng.integers(3, size=ROW_COUNT)
    fixed = {"metric": "euclidean", "scale": None, "feature_weights": None, "scoring": scoring}
    summed, listed = (
        KNeighborsClassifierCV([1, 8, 60, 200], weights=weights, **fixed).fit(X, y).cv_results_["mean_test_score"]
        for weights in ("uniform", np.ones_like)
    )
    assert_array_equal(summed, listed)


def test_sums_are_exact_in_any_order_and_grouping():
    rng = np.random.default_rng(0)
    y = np.ldexp(rng.normal(size=300), rng.integers(-1074, 1000, size=300))
    adder = TieAdder(encode_regression_targets(np.r_[y, -y[:100]]), None, has_squares=False)
    whole = adder.sum_rows(np.arange(400), np.array([0, 400]))
    parts = adder.sum_rows(rng.permutation(400), np.arange(0, 401, 50))
    merged = add_partial_sums([(np.zeros(8, np.int64), parts)], 1)
    assert sum(map(Fraction, whole.digits[whole.slots == 1])) == sum(map(Fraction, y[100:]))
    assert_array_equal(merged.digits[merged.slots == 1], whole.digits[whole.slots == 1])


def test_standard_deviation_of_a_tie_survives_a_large_mean():
    y = 1e9 + np.random.default_rng(0).normal(size=200)
    model = KNeighborsRegressor().fit(np.zeros((200, 1)), y, np.full(200, 0.3))
    assert_allclose(model.predict([[1]], return_std=True), [[y.mean()], [y.std()]], rtol=1e-6)
