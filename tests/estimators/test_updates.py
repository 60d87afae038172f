"""`add_rows` and `remove_rows`."""

import copy
import math
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import dask.array as da
import differential_updates
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from support import oracle

import knn_fast
import knn_fast.dask
from knn_fast import KNeighborsClassifier, KNeighborsRegressor, NearestNeighbors
from knn_fast._estimators.access import get_fitted_state, get_predictor
from knn_fast._search import segmented_index, segments

X = np.random.default_rng(0).random((700, 3))
LABELS = np.arange(700) % 3
SECRET_NUMBER = -12345.678


@pytest.fixture(params=["file", "pickle", "state_pickle"])
def serialize(request, tmp_path):
    """A function that returns the bytes of a model, and the model that they restore."""

    def serialize_model(model):
        if request.param == "file":
            model.save(tmp_path / "model.knn")
            return (tmp_path / "model.knn").read_bytes(), knn_fast.load(tmp_path / "model.knn")
        if request.param == "pickle":
            content = pickle.dumps(model)
            return content, pickle.loads(content)
        content = pickle.dumps(get_fitted_state(model))  # what Dask sends to its workers
        return content, copy.copy(model)._set_state(pickle.loads(content))

    return serialize_model


def assert_same_neighbors(first, second, queries):
    for actual, expected in zip(first.kneighbors(queries), second.kneighbors(queries), strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("first_seed", range(0, 120, 30))
def test_random_updates_equal_exhaustive_search(first_seed):
    for seed in range(first_seed, first_seed + 30):
        differential_updates.check_seed(seed)


@pytest.mark.parametrize(
    ("estimator", "method"),
    [
        (KNeighborsClassifier(weights="distance", class_weight={0: 2}), "predict_proba"),
        (KNeighborsClassifier("sqrt"), "predict"),
        (KNeighborsRegressor(metric=lambda row, query: abs(row - query).max()), "predict"),
        (KNeighborsRegressor(metric="canberra", verbose=True), "predict"),
        (knn_fast.RadiusNeighborsClassifier(0.3), "predict_proba"),
        (knn_fast.RadiusNeighborsRegressor(0.3, weights="distance"), "predict"),
    ],
)
def test_updated_model_predicts_as_new_fit(estimator, method):
    y = np.column_stack([LABELS, LABELS[::-1] // 2])
    updated = copy.copy(estimator).fit(X[:600], y[:600])
    updated.add_rows(X[600:], y[600:])
    updated.remove_rows(range(0, 700, 10))
    refitted = copy.copy(estimator).fit(X[updated.row_ids_], y[updated.row_ids_])
    for queries in (X[:1], X[:12] + 0.01):
        np.testing.assert_equal(getattr(updated, method)(queries), getattr(refitted, method)(queries))


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_matrix])
def test_explanation_and_graphs_use_row_ids(convert):
    updated = KNeighborsRegressor().fit(convert(X[:600]), X[:600, 0])
    updated.add_rows(convert(X[600:]), X[600:, 0])
    updated.remove_rows([0, 5, 650])
    row_ids = updated.row_ids_
    refitted = KNeighborsRegressor().fit(convert(X[row_ids]), X[row_ids, 0])
    actual, expected = updated.explain(None), refitted.explain(None)
    np.testing.assert_array_equal(actual.rows, row_ids[expected.rows])
    assert abs(actual.column_shares - expected.column_shares).max() == 0
    assert updated.score(None, X[row_ids, 0]) == refitted.score(None, X[row_ids, 0])
    assert (updated.kneighbors_graph()[:, row_ids] != refitted.kneighbors_graph()).nnz == 0
    graphs = [knn_fast.kneighbors_graph(model, 3, include_self=True) for model in (updated, refitted)]
    assert (graphs[0][:, row_ids] != graphs[1]).nnz == 0
    assert_same_neighbors(NearestNeighbors().fit(updated), refitted, None)


def test_column_report_describes_remaining_rows():
    model = NearestNeighbors().fit(pd.DataFrame({"size": [9, 1, 2], "color": ["red", "blue", "blue"]}))
    model.add_rows({"size": 3, "color": "green"})
    model.remove_rows(0)
    report = model.describe_columns()
    assert (report["size"].minimum, report["size"].maximum, report["color"].category_count) == (1, 3, 2)
    assert "3 rows" in model._repr_html_()


def test_added_times_interleave_with_earlier_constraint(serialize):
    days = pd.to_datetime(["2020-01-05", "2020-01-01", "2020-01-03", "2020-01-07"])
    table = pd.DataFrame({"x": [0.0, 1, 2, 3], "day": days})
    model = NearestNeighbors(n_neighbors=2, require_earlier="day").fit(table[:2])
    model.add_rows(table[2:])
    for updated in (model, serialize(model)[1]):
        assert updated.kneighbors()[1].tolist() == [[1, 2], [-1, -1], [1, -1], [2, 1]]


def test_sparse_model_with_excluded_column_is_restored(serialize):
    model = NearestNeighbors(ignore_features=[1]).fit(sparse.csr_array(X))
    assert_same_neighbors(serialize(model)[1], model, X)


@pytest.mark.parametrize("is_live", [np.ones(700, bool), np.zeros(3, bool), np.arange(699), None])
def test_file_with_invalid_live_rows_is_rejected(is_live):
    model = NearestNeighbors().fit(X)
    model.remove_rows(0)
    with pytest.raises(ValueError, match="live rows"):
        NearestNeighbors._from_document(model._to_document() | {"live_rows": is_live})


def test_transformer_has_column_for_each_row_id():
    transformer = knn_fast.KNeighborsTransformer(n_neighbors=1).fit([[0], [1], [5]])
    transformer.add_rows([[2]])
    transformer.remove_rows(1)
    assert transformer.transform([[1.5]]).toarray().tolist() == [[1.5, 0, 0, 0.5]]
    assert len(transformer.get_feature_names_out()) == transformer.n_samples_fit_ == 4


def test_scaling_and_learned_weights_stay_as_fitted(serialize):
    model = knn_fast.KNeighborsRegressorCV(n_neighbors=[3, 5]).fit(X[:100], X[:100, 0])
    weights, params, distances = model.feature_weights_, model.best_params_, model.kneighbors(X[200:205], 1)[0]
    model.remove_rows(model.add_rows(X[100:150] * 100 + 50, X[100:150, 0])[:10])
    _, restored = serialize(model)
    for updated in (model, restored):
        assert np.array_equal(updated.feature_weights_, weights)
        assert updated.best_params_ == params
        assert np.array_equal(updated.best_estimator_.kneighbors(X[200:205], 1)[0], distances)


def test_new_categories_differ_from_each_other(serialize):
    model = NearestNeighbors(n_neighbors=4).fit(pd.DataFrame({"color": ["red"], "note": pd.Categorical([None])}))
    model.add_rows(pd.DataFrame({"color": ["blue", "amber", "blue"], "note": ["x", "x", "y"]}))
    for updated in (model, serialize(model)[1]):
        distances, row_ids = updated.kneighbors({"color": "blue", "note": "x"})
        assert row_ids.tolist() == [[1, 2, 3, 0]]
        assert distances.tolist() == [[0, 1, 1, math.sqrt(2)]]


def test_new_large_integers_stay_distinct_under_hamming(serialize):
    model = NearestNeighbors(n_neighbors=1, metric="hamming").fit([[1], [2]])
    model.add_rows([[2**60 + 1], [2**60 + 2], [2**60 + 3]])
    model.remove_rows(2)
    content, restored = serialize(model)
    assert str(2**60 + 1).encode() not in content
    for updated in (model, restored):
        distances, row_ids = updated.kneighbors([[2**60 + 1], [2**60 + 2], [2**60 + 3]])
        assert (distances.ravel().tolist(), row_ids.ravel().tolist()) == ([1, 0, 0], [0, 3, 4])


def test_new_class_is_sorted_and_not_truncated():
    model = KNeighborsClassifier(1).fit([[0], [1]], ["b", "d"])
    model.add_rows([[2], [3]], ["a long label", "d"])
    assert model.classes_.tolist() == ["a long label", "b", "d"]
    assert model.predict([[0], [1], [2], [3]]).tolist() == ["b", "d", "a long label", "d"]


def test_most_frequent_outlier_label_follows_remaining_rows():
    model = knn_fast.RadiusNeighborsClassifier(outlier_label="most_frequent").fit([[0]] * 5, [1, 1, 1, 2, 2])
    model.remove_rows([0, 1])
    assert model.predict([[9]]).tolist() == [2]


@pytest.mark.parametrize("is_added", [False, True])
def test_removed_values_are_not_written(serialize, is_added):
    table = pd.DataFrame(
        {
            "number": [SECRET_NUMBER, *range(20)],
            "category": ["secret category", *["a", "b", None, "c"] * 5],
            "group": ["secret group", *"uv" * 10],
        }
    )
    y, weights = np.array(["secret class", *"pq" * 10]), np.array([-SECRET_NUMBER, *[1] * 20])
    model = KNeighborsClassifier(20, require_different="group", outlier_label="most_frequent")
    if is_added:
        row_id = model.fit(table[1:], y[1:]).add_rows(table[:1], y[:1], weights[:1])
    else:
        row_id = 0
        model.fit(table, y, weights)
    secrets = [b"secret category", b"secret group", "secret class".encode("utf-32-le")]
    secrets += [np.float64(SECRET_NUMBER).tobytes(), np.float64(-SECRET_NUMBER).tobytes()]
    assert all(secret in serialize(model)[0] for secret in secrets)

    model.remove_rows(row_id)
    content, restored = serialize(model)
    assert not any(secret in content for secret in [*secrets, b"secret"])
    assert_same_neighbors(restored, model, table)
    assert restored.add_rows(table[:2], y[:2]).tolist() == model.add_rows(table[:2], y[:2]).tolist() == [21, 22]
    assert_same_neighbors(restored, model, table)


def test_removed_sparse_row_and_target_are_not_written(serialize):
    model = KNeighborsRegressor().fit(sparse.csr_array(X), X[:, 0] + 1)
    model.remove_rows(0)
    content, _ = serialize(model)
    assert [X[row_id, 1].tobytes() in content for row_id in (0, 1)] == [False, True]
    assert [(X[row_id, 0] + 1).tobytes() in content for row_id in (0, 1)] == [False, True]


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda model: model.add_rows(X[:2, :2], [0, 9]), "features|columns"),
        (lambda model: model.add_rows([[0, 0, 0], [0, np.inf, 0]], [0, 9]), "row 1"),
        (lambda model: model.add_rows(X[:2], [9]), "inconsistent numbers"),
        (lambda model: model.add_rows(X[:2]), "requires y"),
        (lambda model: model.add_rows(None, [0]), "not None"),
        (lambda model: model.add_rows(X[:2], ["0", "1"]), "one type"),
        (lambda model: model.add_rows(X[:2], [[0, 1], [1, 0]]), "2 outputs"),
        (lambda model: model.add_rows(X[:2], [0, 9], [1, -1]), "not negative"),
        (lambda model: model.remove_rows([1, 110]), "from 0 to 109"),
        (lambda model: model.remove_rows([-1]), "has -1"),
        (lambda model: model.remove_rows([1, 3]), "Row 3 has already been removed"),
        (lambda model: model.remove_rows([True, False]), "flatnonzero"),
        (lambda model: model.remove_rows([1.0]), "integers"),
        (lambda model: model.remove_rows(model.row_ids_), "at least one"),
    ],
)
def test_failed_update_changes_nothing(update, message):
    model = KNeighborsClassifier().fit(X[:100], LABELS[:100])
    model.add_rows(X[100:110], LABELS[100:110])
    model.remove_rows(3)
    content = pickle.dumps(model)
    with pytest.raises((ValueError, TypeError), match=message):
        update(model)
    assert pickle.dumps(model) == content
    assert model.add_rows(X[:1], [0]).tolist() == [110]


def test_empty_updates_change_nothing():
    model = KNeighborsClassifier().fit(X, LABELS)
    assert model.add_rows(X[:0], []).tolist() == []
    model.remove_rows([])
    assert_same_neighbors(model, KNeighborsClassifier().fit(X, LABELS), X)
    assert model.predict(X[:0]).shape == (0,)
    assert model.kneighbors(X[:0])[1].shape == (0, 5)


def test_too_few_rows_error_counts_remaining_rows():
    model = NearestNeighbors(n_neighbors=3).fit(X[:5])
    model.remove_rows([0, 1])
    with pytest.raises(ValueError, match="n_samples_fit = 3, n_samples = 3: too few training rows, as each"):
        model.kneighbors()


def test_unsupported_updates_raise():
    with pytest.raises(ValueError, match="not fitted"):
        NearestNeighbors().add_rows(X)
    with pytest.raises(ValueError, match="no sample_weight"):
        NearestNeighbors().fit(X).add_rows(X, sample_weight=1)
    with pytest.raises(ValueError, match="precomputed"):
        NearestNeighbors(metric="precomputed").fit(X[:3]).remove_rows(0)
    with pytest.raises(ValueError, match="balanced"):
        KNeighborsClassifier(class_weight="balanced").fit(X, LABELS).add_rows(X, LABELS)
    ordered = pd.DataFrame({"size": pd.Categorical(["S", "M"], ordered=True)})
    with pytest.raises(ValueError, match=r"'XL' .* has no rank"):
        NearestNeighbors().fit(ordered).add_rows({"size": "XL"})
    for model in (knn_fast.LocalOutlierFactor().fit(X), knn_fast.dask.NearestNeighbors()):
        with pytest.raises(NotImplementedError, match="add_rows"):
            model.add_rows(X)
        with pytest.raises(NotImplementedError, match="remove_rows"):
            model.remove_rows(0)


def test_dask_accepts_updated_model():
    model = KNeighborsClassifier().fit(X[:600], LABELS[:600])
    model.add_rows(X[600:], LABELS[600:])
    model.remove_rows(range(50))
    distributed = knn_fast.dask.KNeighborsClassifier.from_local(model)
    for queries, local_queries in ((da.from_array(X, chunks=(300, 3)), X), (None, None)):
        predictions = distributed.predict(queries)
        assert predictions.shape == model.predict(local_queries).shape
        assert np.array_equal(predictions.compute(scheduler="sync"), model.predict(local_queries))


def test_copies_are_updated_independently():
    model = KNeighborsRegressor(1).fit([[0], [1]], [0, 1])
    model.add_rows([[2]], [2])
    duplicate = copy.copy(model)
    model.add_rows([[3]], [30])
    duplicate.add_rows([[3]], [-30])
    assert (model.predict([[3]]).item(), duplicate.predict([[3]]).item()) == (30, -30)


def test_model_owns_added_rows():
    rows, y = X[600:].copy(), X[600:, 0].copy()
    model = KNeighborsRegressor(1).fit(X[:600], X[:600, 0])
    model.add_rows(rows, y)
    rows[:], y[:] = 0, 0
    assert np.array_equal(model.predict(X), X[:, 0])


def test_concurrent_queries_see_whole_updates():
    """Each update adds or removes four rows at one point, with a class that no other row has."""
    model = KNeighborsClassifier(4, include_ties=False, n_jobs=1).fit(X + 10, np.full(len(X), 1000))
    point, is_finished = np.zeros((4, 3)), Event()

    def apply_updates(first_label):
        row_ids = []
        for label in range(first_label, first_label + 30):
            row_ids.append(model.add_rows(point, [label] * 4))
            model.remove_rows(row_ids[-1])
        return np.concatenate(row_ids)

    def run_queries():
        while not is_finished.is_set():
            assert model.predict_proba(point[:1]).max() == 1
            graph = model.kneighbors_graph(point[:1], mode="distance")
            graph.check_format()
            assert np.count_nonzero(graph.data) in (0, 4)

    with ThreadPoolExecutor(3) as pool:
        reader = pool.submit(run_queries)
        try:
            row_ids = np.concatenate(list(pool.map(apply_updates, [0, 100])))
        finally:
            is_finished.set()
        reader.result()
    assert sorted(row_ids) == list(range(700, 940))
    assert model.row_ids_.tolist() == list(range(700))


def test_amortized_cost_and_segment_count_are_logarithmic(monkeypatch):
    indexed_counts = []

    def record_build(rows, *args, **kwargs):
        indexed_counts.append(len(rows))
        return knn_fast._search.Index(rows, *args, **kwargs)

    monkeypatch.setattr(segmented_index, "Index", record_build)
    monkeypatch.setattr(segments, "MIN_SEGMENT_ROWS", 0)
    model = NearestNeighbors().fit(X[:1])
    for row in X[1:]:
        model.add_rows(row[None])
        assert len(get_fitted_state(model).index.segments) <= math.log(model.n_samples_fit_, segments.MERGE_RATIO) + 1
    assert sum(indexed_counts) < 2 * len(X) * math.log2(len(X))
    assert np.array_equal(model.kneighbors(X[:9])[1], oracle.kneighbors(X, X[:9], 5)[1])
    indexed_counts.clear()
    for row_id in range(len(X) - 1):
        model.remove_rows(row_id)
    assert sum(indexed_counts) < 7 * len(X)


def test_self_query_lists_only_the_first_rows_of_a_large_group():
    rows, labels = np.arange(3000.0)[:, None] % 4, np.arange(3000) % 7 // 3
    model = KNeighborsClassifier().fit(rows[:2900], labels[:2900])
    model.add_rows(rows[2900:], labels[2900:])
    predictor, neighbor_counts = get_predictor(model), []

    def compute_proba(result):
        neighbor_counts.extend(np.diff(result.query_offsets))
        return predictor.vote.compute_proba(result)

    proba = predictor.search_and_reduce(None, compute_proba)
    assert np.array_equal(proba, KNeighborsClassifier().fit(rows, labels).predict_proba(None))
    assert max(neighbor_counts) == 7 + 25  # k + 2 of 725 rows in the first segment, and a small group in the second


def test_vote_over_large_ties_has_bounded_memory():
    model = KNeighborsClassifier().fit(np.zeros((30_000, 1)), np.arange(30_000) % 3)
    model.add_rows([[0]], [2])
    tracemalloc.start()
    try:
        predictions = model.predict(np.arange(2000.0)[:, None] % 20)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (predictions == 2).all()
    assert peak_bytes < 100 << 20  # all neighbors would take 960 MB


def test_category_added_after_reload_has_frequency_zero():
    model = NearestNeighbors(n_neighbors=3).fit(pd.DataFrame({"color": ["red", "blue", None]}))
    model.remove_rows([1])
    model = pickle.loads(pickle.dumps(model))
    green = pd.DataFrame({"color": ["green"]})
    model.add_rows(green)
    distances, row_ids = model.kneighbors(green)
    assert (distances.tolist(), row_ids.tolist()) == ([[0, 1, 1]], [[3, 0, 2]])
    assert model.kneighbors(pd.DataFrame({"color": [None]}))[0].tolist() == [[math.sqrt(0.5)] * 3]
