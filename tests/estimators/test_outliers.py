"""`LocalOutlierFactor`, against scikit-learn and against the definition."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn import neighbors

import knn_fast
from knn_fast import LocalOutlierFactor
from knn_fast._model import outlier_factor
from knn_fast._model.canonical_order import make_canonical_searcher
from knn_fast._search import make_knn_params


def compute_expected_factors(distances, k):
    """Evaluate the definition, with its rule for duplicates, on a square distance matrix."""
    distances = distances + np.diag(np.full(len(distances), np.inf))
    neighbor_ids = np.argsort(distances, axis=1, kind="stable")[:, :k]
    k_distances = []
    for row in np.sort(distances, axis=1)[:, :-1]:
        positive = row[row > 0][:k]
        k_distances.append(row[k - 1] or positive[(len(positive) - 1) // 2])
    reachability = np.maximum(np.take_along_axis(distances, neighbor_ids, 1), np.take(k_distances, neighbor_ids))
    densities = 1 / reachability.mean(axis=1)
    return densities[neighbor_ids].mean(axis=1) / densities


def make_rows_with_duplicates():
    rng = np.random.default_rng(0)
    repeated = rng.normal(size=(4, 2)).repeat([5, 6, 25, 300], axis=0)
    return rng.permutation(np.vstack([rng.normal(size=(150, 2)), repeated]))


@pytest.mark.parametrize("params", [{}, {"metric": "manhattan", "contamination": 0.1}, {"n_neighbors": 1, "p": 3}])
def test_scores_and_labels_match_scikit_learn(params):
    X, queries = np.split(np.random.default_rng(0).standard_t(3, size=(900, 4)), [600])
    model = LocalOutlierFactor(novelty=True, **params).fit(X)
    expected = neighbors.LocalOutlierFactor(novelty=True, **params).fit(X)
    assert_allclose(model.negative_outlier_factor_, expected.negative_outlier_factor_, rtol=1e-7)
    assert_allclose(model.decision_function(queries), expected.decision_function(queries), atol=1e-6)
    assert_array_equal(model.predict(queries), expected.predict(queries))
    assert_array_equal(LocalOutlierFactor(**params).fit_predict(X), expected.predict())
    assert model.score_samples(queries[:0]).shape == (0,)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_duplicates_follow_definition(convert):
    X = make_rows_with_duplicates()
    factors = -LocalOutlierFactor(5).fit(convert(X)).negative_outlier_factor_
    assert_allclose(factors, compute_expected_factors(cdist(X, X), 5))
    assert factors.max() < 10


@pytest.mark.parametrize("container", ["dense", "sparse", "frame"])
@pytest.mark.parametrize("max_stored_neighbors", [0, 10**6])
def test_row_order_changes_no_score(container, max_stored_neighbors, monkeypatch):
    monkeypatch.setattr(outlier_factor, "MAX_STORED_NEIGHBORS", max_stored_neighbors)
    rng = np.random.default_rng(0)
    X, queries = np.split(rng.geometric(0.4, (400, 3)) - 1.0, [300])
    order = rng.permutation(len(X))
    convert = {
        "dense": np.asarray,
        "sparse": sparse.csr_array,
        "frame": lambda rows: pd.DataFrame(
            {"a": rows[:, 0], "b": rows[:, 1], "c": [f"c{value}" for value in rows[:, 2]]}
        ),
    }[container]
    model, shuffled = (LocalOutlierFactor(6, novelty=True).fit(convert(rows)) for rows in (X, X[order]))
    assert_allclose(shuffled.negative_outlier_factor_, model.negative_outlier_factor_[order], rtol=1e-12)
    assert_allclose(shuffled.score_samples(convert(queries)), model.score_samples(convert(queries)), rtol=1e-12)


def test_tied_rows_follow_definition_in_canonical_order():
    X = np.random.default_rng(0).geometric(0.4, (300, 3)) - 1.0
    model = LocalOutlierFactor(6).fit(X)
    _, row_ids = make_canonical_searcher(model._make_searcher(make_knn_params(6)))
    expected = compute_expected_factors(cdist(X[row_ids], X[row_ids]), 6)
    assert_allclose(-model.negative_outlier_factor_[row_ids], expected)


def test_outlier_beside_duplicates_is_detected_at_any_magnitude():
    X = np.array([0.0] * 100 + [1.0] * 10 + [50.0])[:, None]
    for magnitude in (1e-30, 1, 1e30):
        assert_array_equal(LocalOutlierFactor().fit_predict(X * magnitude), [1] * 110 + [-1])


def test_identical_rows_are_inliers_and_any_other_row_is_novel():
    model = LocalOutlierFactor(3, novelty=True).fit(np.ones((30, 2)))
    assert_allclose(model.negative_outlier_factor_, -1)
    assert_array_equal(model.predict([[1, 1], [1, 1.01]]), [1, -1])


def test_precomputed_distances_with_duplicates():
    X = make_rows_with_duplicates()
    model = LocalOutlierFactor(5, metric="precomputed")
    assert_allclose(-model.fit(cdist(X, X)).negative_outlier_factor_, compute_expected_factors(cdist(X, X), 5))
    graph = knn_fast.kneighbors_graph(X, 5, mode="distance")  # a duplicate has no positive entry here
    assert -model.fit(graph).negative_outlier_factor_.min() < 10


def test_streamed_graph_gives_bit_identical_scores(monkeypatch):
    X = make_rows_with_duplicates()
    monkeypatch.setattr(outlier_factor, "_BLOCK_NEIGHBORS", 1000)
    expected = LocalOutlierFactor().fit(X).negative_outlier_factor_
    monkeypatch.setattr(outlier_factor, "MAX_STORED_NEIGHBORS", 0)
    assert_array_equal(LocalOutlierFactor().fit(X).negative_outlier_factor_, expected)


def test_mixed_table_follows_definition_and_survives_save_and_pickle(tmp_path):
    rng = np.random.default_rng(1)
    frame = pd.DataFrame({"id": range(80), "size": rng.normal(size=80), "kind": rng.choice(["a", "b", "c"], 80)})
    sizes, kinds = frame["size"].to_numpy() / np.ptp(frame["size"]), frame["kind"].to_numpy()
    distances = np.hypot(sizes[:, None] - sizes, kinds[:, None] != kinds)
    model = LocalOutlierFactor(6, novelty=True, contamination=0.2, ignore_features=["id"]).fit(frame)
    assert_allclose(-model.negative_outlier_factor_, compute_expected_factors(distances, 6))

    queries = pd.DataFrame({"kind": ["a", "unseen"], "size": [0.0, 0.0]})
    assert_array_equal(model.predict(queries), [1, -1])
    model.set_params(n_neighbors=2).save(tmp_path / "model.knn")
    for restored in (knn_fast.load(tmp_path / "model.knn"), pickle.loads(pickle.dumps(model))):
        assert restored.n_neighbors_ == 6
        assert_array_equal(restored.decision_function(queries), model.decision_function(queries))
        assert_array_equal(restored.predict(), model.predict())
    assert b"knn_fast._" not in pickle.dumps(model)


def test_failed_fit_leaves_model_unchanged():
    X = np.arange(20.0).reshape(10, 2)
    model = LocalOutlierFactor(2, metric="nan_euclidean").fit(X)
    with pytest.raises(ValueError, match="row 10 has fewer than n_neighbors=2 rows at a finite distance"):
        model.fit(np.vstack([X, [np.nan, np.nan]]))
    assert model.n_samples_fit_ == len(model.negative_outlier_factor_) == 10


@pytest.mark.parametrize("params", [{"contamination": 0}, {"contamination": 0.6}, {"novelty": "yes"}])
def test_invalid_parameter_is_named(params):
    with pytest.raises(ValueError, match=f"{next(iter(params))} must be"):
        LocalOutlierFactor(**params).fit(np.eye(30))


@pytest.mark.parametrize(
    "changes", [{"n_neighbors": 30}, {"offset": "low"}, {"densities": np.ones(3)}, {"k_distances": np.zeros(30)}]
)
def test_malformed_file_is_rejected(changes, tmp_path, monkeypatch):
    model = LocalOutlierFactor().fit(np.eye(30))
    document = model._to_document()
    document["outlier_factor"] |= changes
    monkeypatch.setattr(model, "_to_document", lambda: document)
    model.save(tmp_path / "model.knn")
    with pytest.raises(ValueError, match="is damaged"):
        knn_fast.load(tmp_path / "model.knn")
