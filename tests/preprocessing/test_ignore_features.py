"""`ignore_features`. The oracle is a model fitted on the table without those columns."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal

import knn_fast
from knn_fast import KNeighborsClassifier, KNeighborsClassifierCV, KNeighborsRegressorCV, NearestNeighbors

FEATURES = ["size", "color", "grade"]


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "customer_id": np.arange(60) * 7,
            "size": rng.normal(size=60),
            "comment": [f"this is comment number {i}" for i in range(60)],
            "color": rng.choice(["red", "green"], 60),
            "grade": rng.integers(3, size=60),
        }
    )


LABELS = np.arange(60) // 20


def assert_same_neighbors(model, queries, expected_model, expected_queries):
    assert_array_equal(model.kneighbors(queries), expected_model.kneighbors(expected_queries))


@pytest.mark.parametrize("selection", [["comment", "customer_id"], [0, -3], [True, False, True, False, False], "auto"])
def test_ignored_columns_do_not_affect_results(table, selection, tmp_path):
    model = KNeighborsClassifier(ignore_features=selection, categorical_features=[4], feature_weights=[9, 2, 9, 3, 4])
    model.fit(table, LABELS).save(tmp_path / "model.knn")
    expected = KNeighborsClassifier(categorical_features=[2], feature_weights=[2, 3, 4]).fit(table[FEATURES], LABELS)
    for restored in (model, knn_fast.load(tmp_path / "model.knn"), pickle.loads(pickle.dumps(model))):
        assert restored.ignored_features_ == ["customer_id", "comment"]
        assert restored.n_features_in_ == 5
        assert list(restored.feature_names_in_) == list(table)
        for queries in (table, table[FEATURES[::-1]], table.to_numpy(), table[FEATURES].to_numpy()):
            assert_same_neighbors(restored, queries, expected, table)
    explanation = model.explain(table)
    assert explanation.columns == tuple(table)
    assert_array_equal(explanation.column_shares[:, [1, 3, 4]], expected.explain(table).column_shares)
    assert not explanation.column_shares[:, [0, 2]].any()


@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
def test_matrix_columns_are_ignored_by_position(convert):
    rows = np.random.default_rng(1).normal(size=(60, 4))
    rows[:, 1] = np.nan
    used = rows[:, [0, 2, 3]]
    model = KNeighborsClassifier(ignore_features=[1]).fit(convert(rows), LABELS)
    expected = KNeighborsClassifier().fit(used, LABELS)
    assert model.ignored_features_ == [1]
    assert_same_neighbors(model, convert(rows), expected, used)
    assert_same_neighbors(model, convert(used), expected, used)
    shares = sp.csr_array(model.explain(convert(rows)).column_shares).toarray()
    np.testing.assert_allclose(shares[:, [0, 2, 3]], expected.explain(used).column_shares)
    with pytest.raises(ValueError, match="expecting 4 features as input, or 3 without"):
        model.predict(convert(rows[:, :2]))


def test_errors_report_the_input_index():
    with pytest.raises(ValueError, match="column 2"):
        NearestNeighbors(ignore_features=[0]).fit([[0, 1, 2], [3, 4, np.inf]])


def test_ignored_column_is_not_read(table):
    unreadable = table[FEATURES].assign(payload=[{"key": 1}] * 60)
    model = NearestNeighbors(ignore_features=["payload"]).fit(unreadable)
    assert_same_neighbors(model, unreadable, NearestNeighbors().fit(table[FEATURES]), table)


@pytest.mark.parametrize("cv_class", [KNeighborsClassifierCV, KNeighborsRegressorCV])
def test_cv_ignores_an_identifier_that_leaks_the_target(table, cv_class):
    model = cv_class([3]).fit(table, LABELS)
    assert model.ignored_features_ == model.best_estimator_.ignored_features_ == ["customer_id", "comment"]
    assert model.best_score_ == cv_class([3]).fit(table[FEATURES], LABELS).best_score_
    assert cv_class([3], ignore_features=None).fit(table, LABELS).best_score_ > model.best_score_


def test_plain_estimators_use_every_column(table):
    assert NearestNeighbors().fit(table).ignored_features_ == []


def test_auto_keeps_columns_that_other_parameters_refer_to(table):
    params = {"categorical_features": ["comment"], "feature_weights": {"customer_id": 2}}
    assert NearestNeighbors(ignore_features="auto", **params).fit(table).ignored_features_ == []
    model = NearestNeighbors(ignore_features="auto", metric_params={"w": [1, 2]})
    assert model.fit(table[["customer_id", "size"]]).ignored_features_ == []


def test_auto_does_not_hide_numbers_written_as_text(table):
    with pytest.raises(ValueError, match="'price' is mostly numbers"):
        NearestNeighbors(ignore_features="auto").fit(table.assign(price=[f"${i},000" for i in range(60)]))


@pytest.mark.parametrize(
    ("columns", "params", "message"),
    [
        (FEATURES, {"ignore_features": "size"}, "must be None, 'auto', or a list"),
        (FEATURES, {"ignore_features": ["weight"]}, "names column 'weight', which X does not have"),
        (FEATURES, {"ignore_features": FEATURES}, "No feature is left"),
        (["comment"], {"ignore_features": "auto"}, "such as column 'comment'"),
        (FEATURES, {"ignore_features": [0], "feature_weights": [1, 0, 0]}, "zero for every column that is not"),
        (["size", "grade"], {"ignore_features": [0], "metric": "precomputed"}, "X holds distances"),
    ],
)
def test_invalid_selection_raises(table, columns, params, message):
    with pytest.raises(ValueError, match=message):
        NearestNeighbors(**params).fit(table[columns])


def test_dask_takes_a_list_and_rejects_auto(table):
    dd = pytest.importorskip("dask.dataframe")
    from knn_fast.dask import NearestNeighbors as DaskNearestNeighbors

    partitioned = dd.from_pandas(table, npartitions=3)
    model = DaskNearestNeighbors(ignore_features=["customer_id", "comment"]).fit(partitioned)
    assert model.ignored_features_ == ["customer_id", "comment"]
    expected = NearestNeighbors().fit(table[FEATURES]).kneighbors(table, return_distance=False)
    assert_array_equal(model.kneighbors(partitioned, return_distance=False).compute(), expected)
    with pytest.raises(ValueError, match="'auto' is not supported for partitioned data"):
        DaskNearestNeighbors(ignore_features="auto").fit(partitioned)
