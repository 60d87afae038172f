"""`describe_columns`, checked against pandas, and the notebook views."""

from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import knn_fast
from knn_fast import KNeighborsClassifier, KNeighborsClassifierCV, NearestNeighbors, RadiusNeighborsRegressor
from knn_fast._model import column_report

MARKUP = '<img src="x"> & </td>'
LABELS = [MARKUP, "b"] * 3


@pytest.fixture(scope="module")
def table():
    return pd.DataFrame(
        {
            "id": range(6),
            "size": [1.5, np.nan, 4, -2.5, 0, np.nan],
            MARKUP: ["a", "b", None, "c", "a", "a"],
            "grade": pd.Categorical(["low", "high"] * 3, ["low", "middle", "high"], ordered=True),
            "date": pd.date_range("2024-01-01", periods=6),
            "vector": [None, [0, np.nan], [3, 0], [0, 4], [1, 1], [2, 2]],
        }
    )


@pytest.fixture(scope="module")
def model(table):
    return KNeighborsClassifier(2, ignore_features="auto", feature_weights={"size": 0.5}).fit(table, LABELS)


def read_html_rows(html):
    """Parsing as XML also fails on unbalanced or unescaped markup."""
    root = ElementTree.fromstring(html)
    assert root.find(".//img") is None
    return [["".join(cell.itertext()) for cell in row] for row in root.iter("tr")]


def test_describe_columns(table, model, monkeypatch, tmp_path):
    monkeypatch.setattr(column_report, "_BLOCK_VALUES", 10)
    start, end = table["date"].min().timestamp(), table["date"].max().timestamp()
    expected = [
        ("id", None, None, None, None, None, None, None, 0, "identifier"),
        ("size", "number", -2.5, 4, None, None, 2, 6.5, 0.5, None),
        (MARKUP, "category", None, None, 3, None, 1, None, 1, None),
        ("grade", "ordered category", None, None, 3, None, 0, 2, 1, None),
        ("date", "date", start, end, None, None, 0, end - start, 1, None),
        ("vector", "vector", 0, 4, None, 2, 2, 5, 1, None),
    ]
    report = model.describe_columns()
    assert list(report) == list(map(pytest.approx, expected))
    assert report["size"] == report[1]
    model.save(tmp_path / "model.knn")
    assert knn_fast.load(tmp_path / "model.knn").describe_columns() == report
    for library in ("pandas", "polars", "pyarrow"):
        assert report.to_frame(library).shape == (6, 10)
    assert report.to_frame()["missing_count"].tolist()[1:] == [2, 1, 0, 0, 2]
    assert " ".join(repr(report).splitlines()[5].split()) == "date date 2024-01-01 to 2024-01-06 0 5 days 1"
    assert [row[0] for row in read_html_rows(report._repr_html_())[1:]] == list(table)


def test_wide_sparse_model_is_abbreviated():
    rows = sp.random_array((20, 100), density=0.2, rng=0)
    model = NearestNeighbors(ignore_features=[3]).fit(rows)
    report = model.describe_columns()
    assert [report[index].maximum for index in range(4, 100)] == rows.toarray().max(axis=0)[4:].tolist()
    assert "and 60 more" in repr(report)
    assert "and 60 more. Ignored in all: 1." in model._repr_html_()


def test_model_view_lists_settings_and_columns_by_weight(table, model):
    names, values, _header, *rows = read_html_rows(model._repr_html_())
    assert dict(zip(names, values, strict=True)) == {
        "metric": "euclidean",
        "scale": "minmax",
        "weights": "uniform",
        "n_neighbors": "2",
    }
    assert rows[0] == [MARKUP, "3 categories", "1"]
    assert rows[-2:] == [["size", "number", "0.5"], ["id", "ignored: identifier", ""]]
    assert "radius" in RadiusNeighborsRegressor().fit(table, range(6))._repr_html_()
    assert KNeighborsClassifier()._repr_html_() is None


def test_cv_view_shows_the_selected_parameters(table):
    model = KNeighborsClassifierCV([1, 3], weights=["uniform", "distance"]).fit(table, LABELS)
    names, values, *_ = read_html_rows(model._repr_html_())
    settings = dict(zip(names, values, strict=True))
    assert settings["n_neighbors"] == str(model.best_params_["n_neighbors"])
    assert settings["weights"] == model.best_params_["weights"]
    assert float(settings["cross-validated accuracy"]) == pytest.approx(model.best_score_, abs=1e-4)


def test_explanation_view_has_the_neighbors_as_text(table, model):
    explanation = model.explain(table[2:3])
    _header, *rows = read_html_rows(explanation._repr_html_())
    assert [row[:2] for row in rows] == [[str(row_id), LABELS[row_id]] for row_id in explanation.rows]
    assert any(MARKUP in row[-1] for row in rows)
    assert "No queries" in model.explain(table[:0])._repr_html_()


def test_dask_describes_a_replicated_model_only(model):
    da = pytest.importorskip("dask.array")
    from knn_fast import dask

    assert dask.KNeighborsClassifier.from_local(model).describe_columns() == model.describe_columns()
    with pytest.raises(ValueError, match="not supported for a sharded model"):
        dask.NearestNeighbors().fit(da.ones((6, 2), chunks=3)).describe_columns()
