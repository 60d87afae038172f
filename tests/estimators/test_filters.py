"""max_distance, row_mask and the constraint columns, against filters that are evaluated on the raw values."""

import datetime
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from support import oracle
from support.filter_cases import CONSTRAINTS, FEATURES, find_expected_neighbors, make_visits, pad_neighbors
from support.search_helpers import assert_kneighbors_equal

import knn_fast
from knn_fast import (
    KNeighborsClassifier,
    KNeighborsRegressor,
    KNeighborsTransformer,
    NearestNeighbors,
    RadiusNeighborsClassifier,
    RadiusNeighborsRegressor,
)
from knn_fast._estimators.access import get_fitted_state
from knn_fast._persistence.constraint_format import deserialize_constraints, serialize_constraints

TRAIN, QUERIES = make_visits(300, seed=0), make_visits(40, seed=1)
ROW_MASK = np.random.default_rng(2).random(len(TRAIN)) < 0.6
CONSTRAINT_SETS = [{name: column} for name, column in CONSTRAINTS.items()] + [CONSTRAINTS]


def select_columns(table, constraints):
    return None if table is None else table[[*FEATURES, *constraints.values()]]


def assert_graph_equal(graph, expected):
    assert np.diff(graph.indptr).tolist() == [len(neighbors.row_ids) for neighbors in expected]
    assert graph.indices.tolist() == [row_id for neighbors in expected for row_id in neighbors.row_ids]


@pytest.mark.parametrize("constraints", [{}, *CONSTRAINT_SETS], ids=str)
@pytest.mark.parametrize("queries", [QUERIES, None], ids=["queries", "self"])
@pytest.mark.parametrize(("max_distance", "row_mask"), [(None, None), (1.0, None), (2.0, ROW_MASK)])
def test_searches_and_graphs(constraints, queries, max_distance, row_mask):
    model = NearestNeighbors(n_neighbors=6, radius=1.5, max_distance=max_distance, **constraints)
    model.fit(select_columns(TRAIN, constraints))
    Q = select_columns(queries, constraints)
    expected = find_expected_neighbors(TRAIN, queries, constraints, 6, max_distance, row_mask)
    assert_kneighbors_equal(model.kneighbors(Q, row_mask=row_mask), pad_neighbors(expected, 6))
    assert_graph_equal(model.kneighbors_graph(Q, row_mask=row_mask), expected)

    expected = find_expected_neighbors(TRAIN, queries, constraints, None, 1.5, row_mask)
    row_ids = model.radius_neighbors(Q, return_distance=False, row_mask=row_mask)
    assert [ids.tolist() for ids in row_ids] == [neighbors.row_ids.tolist() for neighbors in expected]
    assert_graph_equal(model.radius_neighbors_graph(Q, row_mask=row_mask), expected)


def test_max_distance_as_an_argument_replaces_the_parameter():
    model = NearestNeighbors(n_neighbors=4, max_distance=0.5).fit([[0], [1], [3]])
    assert model.kneighbors([[0]], return_distance=False).tolist() == [[0, -1, -1, -1]]
    assert model.kneighbors([[0], [0]], 3, max_distance=[1, np.inf])[1].tolist() == [[0, 1, -1], [0, 1, 2]]


@pytest.mark.parametrize("queries", [QUERIES, None], ids=["queries", "self"])
@pytest.mark.parametrize("k", [3, None])
def test_predictions_use_only_qualifying_rows(queries, k):
    y = np.arange(len(TRAIN)) % 3
    if k is None:
        classifier = RadiusNeighborsClassifier(2.0, outlier_label=0, **CONSTRAINTS)
        regressor = RadiusNeighborsRegressor(2.0, **CONSTRAINTS)
    else:
        classifier = KNeighborsClassifier(k, max_distance=2.0, outlier_label=0, **CONSTRAINTS)
        regressor = KNeighborsRegressor(k, max_distance=2.0, **CONSTRAINTS)
    classifier.fit(TRAIN, y)
    regressor.fit(TRAIN, y)
    expected = find_expected_neighbors(TRAIN, queries, CONSTRAINTS, k, 2.0, ROW_MASK, include_ties=True)
    labels = [y[neighbors.row_ids] for neighbors in expected]
    assert 0 < sum(len(votes) == 0 for votes in labels) < len(labels) / 1.5
    proba = [np.bincount(votes, minlength=3) / len(votes) if len(votes) else [1, 0, 0] for votes in labels]

    np.testing.assert_allclose(classifier.predict_proba(queries, row_mask=ROW_MASK), proba)
    np.testing.assert_array_equal(classifier.predict(queries, row_mask=ROW_MASK), np.argmax(proba, axis=1))
    with pytest.warns(UserWarning, match="predicting NaN"):
        means = regressor.predict(queries, row_mask=ROW_MASK)
    np.testing.assert_allclose(means, [votes.mean() if len(votes) else np.nan for votes in labels])
    explanation = classifier.explain(queries, row_mask=ROW_MASK)
    assert explanation.rows.tolist() == [row_id for neighbors in expected for row_id in neighbors.row_ids]
    assert not explanation.column_shares[:, len(FEATURES) :].any()
    assert str(explanation)


def test_a_query_without_neighbors_is_listed_in_the_error():
    model = KNeighborsClassifier(1, max_distance=1).fit([[0], [1]], ["a", "b"])
    with pytest.raises(ValueError, match=r"No neighbors found for test samples \[1\].*outlier_label"):
        model.predict([[0], [5]])


def test_more_ties_than_one_pass_keeps_are_all_counted():
    rng = np.random.default_rng(0)
    X, y = np.column_stack([np.zeros(900), rng.integers(2, size=900)]), rng.random(900)
    predictions = KNeighborsRegressor(3, require_equal=1).fit(X, y).predict(None)
    group_sums, group_sizes = np.bincount(X[:, 1].astype(int), y), np.bincount(X[:, 1].astype(int))
    groups = X[:, 1].astype(int)
    np.testing.assert_allclose(predictions, (group_sums[groups] - y) / (group_sizes[groups] - 1))


def test_transformer_and_graph_functions():
    transformer = KNeighborsTransformer(n_neighbors=3, max_distance=2.0, **CONSTRAINTS).fit(TRAIN)
    expected = find_expected_neighbors(TRAIN, QUERIES, CONSTRAINTS, 4, 2.0, ROW_MASK)
    assert_graph_equal(transformer.transform(QUERIES, row_mask=ROW_MASK), expected)
    constraints = {"require_equal": "region"}
    model = NearestNeighbors(max_distance=1.0, **constraints).fit(select_columns(TRAIN, constraints))
    for include_self, queries in [(True, TRAIN), (False, None)]:
        expected = find_expected_neighbors(TRAIN, queries, constraints, 3, 1.0)
        assert_graph_equal(knn_fast.kneighbors_graph(model, 3, include_self=include_self), expected)


@pytest.mark.parametrize("kind", ["array", "sparse", "precomputed", "precomputed graph"])
def test_a_constraint_column_is_given_by_position(kind):
    rng = np.random.default_rng(0)
    X, groups = rng.integers(3, size=(50, 4)).astype(float), rng.integers(3, size=50)
    distances = oracle.compute_distance_matrix(X, X)
    table = np.column_stack([distances if kind.startswith("precomputed") else X, groups])
    if kind in ("sparse", "precomputed graph"):
        columns = np.tile(np.arange(table.shape[1]), len(table))
        table = scipy.sparse.csr_array((table.ravel(), columns, np.arange(51) * table.shape[1]))
    metric = "precomputed" if kind.startswith("precomputed") else "euclidean"
    model = NearestNeighbors(n_neighbors=20, metric=metric, require_equal=-1).fit(table)
    for queries in (table, None):
        qualifies = groups[:, None] == groups
        expected = oracle.select_neighbors(distances, 20, eligible=qualifies, is_self_query=queries is None)
        assert_kneighbors_equal(model.kneighbors(queries), pad_neighbors(expected, 20))


def list_neighbors(model, queries):
    return [sorted(row_ids.tolist()) for row_ids in model.radius_neighbors(queries, return_distance=False)]


@pytest.mark.parametrize(
    "values",
    [
        [2**62, 2**62 + 1, 2**62 + 2],
        [-np.inf, 0.5, 2**70 + 1],
        pd.to_datetime([1_700_000_000 * 10**9 + offset for offset in range(3)]),
        [datetime.date(1500, 1, 1), datetime.date(2024, 1, 1), datetime.date(9999, 12, 31)],
        pd.Categorical(["low", "mid", "high"], ["low", "mid", "high"], ordered=True),
    ],
    ids=["large integers", "mixed numbers", "nanoseconds", "distant dates", "ordered categories"],
)
def test_values_are_compared_exactly(values):
    table = pd.DataFrame({"x": 0.0, "key": pd.Series(values, dtype=object if isinstance(values, list) else None)})
    expected_by_param = {
        "require_equal": [[], [1], [0]],
        "require_different": [[0, 1], [0], [1]],
        "require_earlier": [[], [], [1]],
    }
    for name, expected in expected_by_param.items():
        model = NearestNeighbors(**{name: "key"}).fit(table.iloc[[2, 1]])
        assert list_neighbors(model, table) == expected
        assert list_neighbors(pickle.loads(pickle.dumps(model)), table) == expected


def test_large_integers_are_compared_exactly_with_floats():
    model = NearestNeighbors(require_earlier="key").fit(pd.DataFrame({"x": 0.0, "key": [2**60 - 1, 2**60]}))
    assert list_neighbors(model, pd.DataFrame({"x": 0.0, "key": [2.0**60]})) == [[0]]


def test_queries_of_any_type_and_saved_models_agree(tmp_path):
    model = KNeighborsClassifier(max_distance=2.0, outlier_label=7, **CONSTRAINTS).fit(TRAIN, np.arange(300) % 3)
    expected = pad_neighbors(find_expected_neighbors(TRAIN, QUERIES, CONSTRAINTS, 5, 2.0), 5)
    model.save(tmp_path / "model.knn")
    for copy in (knn_fast.load(tmp_path / "model.knn"), pickle.loads(pickle.dumps(model))):
        assert (copy.get_params(), copy.outlier_label_, copy.ignored_features_) == (model.get_params(), [7], [])
        for queries in (QUERIES.iloc[:, ::-1], pl.from_pandas(QUERIES), QUERIES.to_dict("records")):
            assert_kneighbors_equal(copy.kneighbors(queries), expected)
    for index, record in enumerate(QUERIES.to_dict("records")):
        assert model.kneighbors([record])[1].tolist() == [expected[1][index].tolist()]


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"require_equal": "city"}, "require_equal names column 'city', which X does not have"),
        ({"require_earlier": "region"}, "require_earlier column 'region' holds text"),
        ({"require_equal": "day", "require_earlier": "day"}, "no row could be a neighbor"),
        ({"max_distance": -1}, "max_distance must be None or a number >= 0"),
    ],
)
def test_invalid_parameters(params, message):
    with pytest.raises(ValueError, match=message):
        NearestNeighbors(**params).fit(TRAIN)


def test_invalid_queries():
    model = NearestNeighbors(**CONSTRAINTS).fit(TRAIN)
    with pytest.raises(ValueError, match=r"X lacks columns.*'region'"):
        model.kneighbors(QUERIES.drop(columns="region"))
    with pytest.raises(ValueError, match="column 'patient' holds numbers in the training data"):
        model.kneighbors(QUERIES.assign(patient="P7"))
    with pytest.raises(TypeError, match="row_mask must hold a boolean"):
        model.kneighbors(QUERIES, row_mask=np.arange(300))
    with pytest.raises(ValueError, match=r"row_mask has shape \(40,\), but the model has 300"):
        model.kneighbors(QUERIES, row_mask=np.ones(40, bool))
    with pytest.raises(ValueError, match="max_distance must be a number, or one for each of 40"):
        model.kneighbors(QUERIES, max_distance=[1, 2])


def test_an_empty_batch_and_rows_of_weight_zero():
    model = KNeighborsRegressor(4, **CONSTRAINTS).fit(TRAIN, np.arange(300), sample_weight=ROW_MASK)
    expected = find_expected_neighbors(TRAIN, None, CONSTRAINTS, 4, row_mask=ROW_MASK)
    assert_kneighbors_equal(model.kneighbors(), pad_neighbors(expected, 4))
    assert model.predict(QUERIES[:0]).shape == (0,)
    assert model.kneighbors(QUERIES[:0], row_mask=ROW_MASK)[1].shape == (0, 4)


@pytest.mark.parametrize(
    ("entry_index", "field", "corrupt"),
    [
        (0, "codes", lambda codes: codes[1:]),
        (0, "codes", lambda codes: codes + 9),
        (1, "codes", lambda codes: codes - 1),
        (1, "values", np.zeros_like),
        (2, "values", np.flip),
        (2, "relation", str.upper),
        (2, "input_index", lambda index: 0),
    ],
)
def test_inconsistent_saved_constraints_are_rejected(entry_index, field, corrupt):
    state = get_fitted_state(NearestNeighbors(**CONSTRAINTS).fit(TRAIN))
    entries = serialize_constraints(state.constraints)
    assert deserialize_constraints(entries, state.encoder.layout, len(TRAIN)) is not None
    entries[entry_index][field] = corrupt(entries[entry_index][field])
    with pytest.raises(ValueError, match=r"constraint|require_earlier"):
        deserialize_constraints(entries, state.encoder.layout, len(TRAIN))
