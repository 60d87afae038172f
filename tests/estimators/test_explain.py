"""Explanations agree with the model, and with manually computed contributions."""

import tracemalloc
from dataclasses import replace
from pathlib import Path

import narwhals as nw
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from support.table_oracle import compute_table_differences

import knn_fast
from knn_fast import KNeighborsClassifier, KNeighborsRegressor, RadiusNeighborsClassifier, RadiusNeighborsRegressor
from knn_fast._model.voters import collect_voters

PENGUINS = pd.read_csv(Path(__file__).parents[2] / "examples" / "penguins.csv")
TABLE, SPECIES = PENGUINS.drop(columns="species"), PENGUINS["species"]
RNG = np.random.default_rng(0)
X, QUERIES = RNG.integers(0, 4, (60, 4)), RNG.integers(0, 4, (9, 4))
Y = RNG.integers(0, 3, 60)


def compute_pair_contributions(row, query, **params):
    return KNeighborsRegressor(1, **params).fit([row], [0]).explain([query]).column_shares[0]


@pytest.mark.parametrize("queries", [QUERIES, None])
@pytest.mark.parametrize(
    "model",
    [
        KNeighborsClassifier(4),
        KNeighborsClassifier(4, weights="distance", class_weight="balanced"),
        KNeighborsClassifier(4, weights="gaussian", include_ties=True),
        RadiusNeighborsClassifier(3, weights="triangular"),
    ],
    ids=repr,
)
def test_vote_shares_add_up_to_the_probabilities(model, queries):
    explanation = model.fit(X, Y, sample_weight=np.arange(60) % 3).explain(queries)
    shares = np.zeros((len(explanation.predictions), 3))
    np.add.at(shares, (explanation.queries, explanation.labels), explanation.vote_shares)
    np.testing.assert_allclose(shares, model.predict_proba(queries))
    np.testing.assert_array_equal(explanation.predictions, model.predict(queries))
    np.testing.assert_array_equal(explanation.labels, Y[explanation.rows])
    squares = (X[explanation.rows] - (X if queries is None else queries)[explanation.queries]) ** 2
    np.testing.assert_allclose(explanation.distances**2, squares.sum(axis=1))
    np.testing.assert_allclose(explanation.column_shares * explanation.distances[:, None] ** 2, squares)


def test_multi_output_regression():
    values = np.column_stack([Y, X[:, 0] / 3])
    model = KNeighborsRegressor(3, weights="inverse_square", include_ties=False).fit(X, values)
    explanation = model.explain(QUERIES)
    np.testing.assert_allclose(
        (explanation.labels * explanation.vote_shares[:, None]).reshape(9, 3, 2).sum(axis=1), model.predict(QUERIES)
    )
    assert list(explanation.to_frame())[:6] == ["query", "prediction_0", "prediction_1", "row", "label_0", "label_1"]
    assert str(explanation).startswith("Query 0: predicted {:.6g}, {:.6g}\n".format(*explanation.predictions[0]))


@pytest.mark.parametrize(("metric", "power"), [("euclidean", 2), ("manhattan", 1), ("gower", 1)])
def test_column_shares_of_a_mixed_table(metric, power):
    train, queries = TABLE[::2], TABLE[1::2].replace({"island": {"Dream": "Elsewhere"}})
    explanation = KNeighborsClassifier(metric=metric).fit(train, SPECIES[::2]).explain(queries[queries.columns[::-1]])
    terms = compute_table_differences(train, queries)[explanation.queries, explanation.rows] ** power
    np.testing.assert_allclose(explanation.column_shares, terms / terms.sum(axis=1, keepdims=True))
    assert explanation.columns == tuple(TABLE)


@pytest.mark.parametrize(
    ("row", "query", "params", "terms"),
    [
        ([0, 0, 5], [3, 4, 5], {}, [9, 16, 0]),
        ([0, 0], [3e-170, 4e-170], {}, [9, 16]),
        ([0, 0], [1, 1], {"feature_weights": [1, 2]}, [1, 4]),
        ([0, 0], [1, 2], {"p": 3, "metric_params": {"w": [2, 1]}}, [2, 8]),
        ([0, 0], [1, 2], {"metric": "sqeuclidean"}, [1, 4]),
        ([0, 0], [1, 2], {"metric": "seuclidean", "metric_params": {"V": [1, 8]}}, [2, 1]),
        ([0, 0, 0], [2, 1, -2], {"metric": "chebyshev"}, [1, 0, 1]),
        (["a", "b", "c"], ["a", "x", None], {"metric": "hamming"}, [0, 1, 1]),
        ([0, 1, 2, 0], [0, 5, 0, 1], {"metric": "jaccard"}, [0, 0, 1, 1]),
        ([0, np.nan, 0], [1, 7, 2], {"metric": "nan_euclidean"}, [1, 0, 4]),
        ([10, 0], [3, 4], {"metric": "cosine"}, [4, 16]),
        ([0, 0], [3, 4], {"metric": "cosine"}, [9, 16]),
        ([5, 6, 7], [0, 2, 1], {"metric": "correlation"}, [0, 1, 1]),
        ([0, 0], [1, 2], {"metric": "mahalanobis", "metric_params": {"VI": [[2, 1], [1, 3]]}}, [4, 14]),
        ([np.pi / 3, 0], [0, np.pi], {"metric": "haversine"}, [1, 2]),
    ],
)
def test_column_shares_under_each_metric(row, query, params, terms):
    np.testing.assert_allclose(
        compute_pair_contributions(row, query, **params), np.divide(terms, sum(terms)), atol=1e-15
    )


def test_uint8_differences_do_not_overflow():
    row, query = np.array([[0, 255], [200, 155]], np.uint8)
    np.testing.assert_allclose(compute_pair_contributions(row, query), [0.8, 0.2])


@pytest.mark.parametrize("metric", ["cosine", "euclidean", "manhattan"])
def test_sparse_rows_give_sparse_shares(metric):
    rows = sparse.random_array((40, 300), density=0.02, format="csr", random_state=0)
    from_sparse = KNeighborsClassifier(metric=metric, include_ties=False).fit(rows[:30], Y[:30]).explain(rows[30:])
    from_dense = (
        KNeighborsClassifier(metric=metric, include_ties=False)
        .fit(rows[:30].toarray(), Y[:30])
        .explain(rows[30:].toarray())
    )
    np.testing.assert_allclose(from_sparse.column_shares.toarray(), from_dense.column_shares)
    assert str(from_sparse) == str(from_dense)
    assert from_sparse.to_frame().shape == (50, 6)


def test_precomputed_metric_has_no_column_shares():
    explanation = KNeighborsClassifier(1, metric="precomputed").fit([[0, 2], [2, 0]], ["a", "b"]).explain([[3, 1]])
    assert explanation.column_shares is None
    assert str(explanation).splitlines()[1:] == ["  row  label  distance    vote", "    1  b         1.000  100.0%"]


def test_text_format():
    table = pd.DataFrame({"age": [20, 30, 40], "town": ["Ayr", "Ayr", "Bath"]})
    model = KNeighborsClassifier(3).fit(table, ["no", "yes", "yes"])
    assert str(model.explain(table[1:2])).splitlines() == [
        "Query 0: predicted yes",
        "  row  label  distance   vote  distance comes from",
        "    1  yes       0.000  33.3%  (an exact match)",
        "    0  no       0.5000  33.3%  age 100%",
        "    2  yes       1.118  33.3%  town 80%, age 20%",
    ]


def test_long_text_is_truncated():
    text = str(KNeighborsClassifier(25, include_ties=False).fit(X, Y).explain(QUERIES))
    assert text.count("Query") == text.count("  ... and 5 more\n") == 5
    assert text.endswith("... and 4 more. to_frame() has all the queries.")


def test_query_without_neighbors():
    with pytest.warns(UserWarning, match="no neighbors"):
        explanation = RadiusNeighborsRegressor(1).fit([[0], [1]], [3, 5]).explain([[9], [2]])
    assert str(explanation).startswith("Query 0: predicted nan, with no neighbor\n\nQuery 1: predicted 5\n")
    assert explanation.queries.tolist() == [1]


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_to_frame(library):
    explanation = KNeighborsClassifier(3).fit(TABLE, SPECIES).explain(TABLE[200:202])
    frame = nw.from_native(explanation.to_frame(library))
    assert frame.implementation.value == library
    assert frame.schema["label"] == frame.schema["prediction"] == nw.String
    assert frame["query"].to_list() == [0, 0, 0, 1, 1, 1]
    assert frame["label"].to_list() == SPECIES[frame["row"].to_list()].tolist()
    np.testing.assert_array_equal(
        frame.select([f"share_of_{name}" for name in TABLE]).to_numpy(), explanation.column_shares
    )


def test_large_tie_is_truncated_but_votes_in_full():
    rows, labels = np.r_[np.zeros(300), 5, 6][:, None], ["a"] * 120 + ["b"] * 182
    explanation = KNeighborsClassifier(2).fit(rows, labels).explain([[6], [0]])
    assert explanation.predictions.tolist() == ["b", "b"]
    assert explanation.omitted_counts.tolist() == [0, 198]
    assert explanation.rows.tolist() == [301, 300, *range(102)]
    np.testing.assert_allclose(explanation.vote_shares[2:], 1 / 300)
    assert str(explanation).endswith("... and 280 more")


@pytest.mark.parametrize("weights", ["uniform", "distance", "gaussian", "triangular", "softmax"])
@pytest.mark.parametrize("variant", ["plain", "weighted", "self-query", "updated", "max_distance"])
@pytest.mark.parametrize("estimator", [knn_fast.KNeighborsClassifier, knn_fast.KNeighborsRegressor])
def test_summed_ties_give_the_voters_of_complete_lists(estimator, variant, weights):
    rng = np.random.default_rng(0)
    X = np.vstack([rng.integers(2, size=(500, 2)), np.full((50, 2), 5), rng.normal(9, 1, (30, 2))])
    y = rng.integers(3, size=len(X))
    model = estimator(4, weights=weights, max_distance=3 if variant == "max_distance" else None)
    model.fit(X, y, rng.random(len(X)) if variant == "weighted" else None)
    if variant == "updated":
        model.add_rows(X[:40], y[:40])
        model.remove_rows([0, 1, 2])
    queries = None if variant == "self-query" else np.vstack([rng.random((9, 2)), [[0.5, 0.5], [-99, 0]], X[490::9]])
    predictor = model._make_predictor(model._get_state())
    actual = collect_voters(predictor, predictor.vote, queries)
    expected = collect_voters(predictor, replace(predictor.vote, sums_ties=False), queries)
    assert expected.omitted_counts.any()
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_array, expected_array, rtol=1e-12)


def test_explain_holds_no_list_of_all_tied_rows():
    rng = np.random.default_rng(0)
    model = knn_fast.KNeighborsClassifier(metric="cosine", n_jobs=1)
    model.fit(rng.normal(size=(400_000, 4)), rng.integers(2, size=400_000)).explain(np.ones((1, 4)))
    tracemalloc.start()
    try:
        explanation = model.explain(np.zeros((3, 4)))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert explanation.omitted_counts.tolist() == [400_000 - 105] * 3
    assert peak_bytes < 400_000 * 8
