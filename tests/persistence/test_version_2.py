"""Files written in format 2 must load in every release. Never regenerate them."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import knn_fast
from knn_fast.cli import main

FILES = Path(__file__).with_name("version_2")


def test_updated_regressor_with_constraints():
    """k=1, with `id` ignored, require_equal="ward" and require_earlier="day". Row 4 was added, and row 1 removed.

    ward  day         mass  color  y
    A     2020-01-01  0     red    1
    A     2020-01-02  4     red    2
    B     2020-01-03  -     blue   3
    A     2020-01-04  8     blue   4
    C     2020-01-05  2     green  5
    """
    model = knn_fast.load(FILES / "updated.knn")
    days = pd.to_datetime(["2020-01-09", "2020-01-04", "2020-01-09", "2020-01-09"])
    queries = pd.DataFrame({"ward": list("AABC"), "day": days, "mass": 4, "color": ["red", "blue", "blue", "green"]})
    distances, row_ids = model.kneighbors(queries)
    assert row_ids.ravel().tolist() == [0, 0, 2, 4]
    fitted_std = np.std([0, 4, 8])
    np.testing.assert_allclose(distances.ravel(), [4 / 8, math.hypot(4 / 8, 1), fitted_std / 8, 2 / 8], rtol=1e-15)
    assert model.predict(queries).tolist() == [1, 1, 3, 5]
    assert model.add_rows(queries[:1], [6]).tolist() == [5]


def test_classifier_on_float16_vectors():
    """The vectors (1, 0), (0, 2) and (-1, 0) under the inner product, with k=2 and softmax weights at 0.5."""
    model = knn_fast.load(FILES / "vectors.knn")
    queries = pd.DataFrame({"embedding": [[1.0, 1.0]]})
    assert [array.tolist() for array in model.kneighbors(queries)] == [[[-2, -1]], [[1, 0]]]
    weights = np.array([math.exp(1 / 0.5), math.exp(2 / 0.5), 0])
    np.testing.assert_allclose(model.predict_proba(queries)[0], weights / weights.sum(), rtol=1e-14)


def test_outlier_factor():
    """The rows 0, 1 and 3, with k=1."""
    model = knn_fast.load(FILES / "outliers.knn")
    assert model.negative_outlier_factor_ == pytest.approx([-1, -1, -2])
    assert model.score_samples([[11]]) == pytest.approx([-8 / 2])


def test_imputer():
    """The rows (0, 10), (1, 20), (9, -) and (10, 40), with k=2 and an indicator."""
    assert knn_fast.load(FILES / "imputer.knn").transform([[8, np.nan]]).tolist() == [[8, 30, 1]]


def test_tuned_regressor():
    """The rows 0, 1, 3 and 7 with ten times those values; k of 1 or 2, with and without learned weights."""
    model = knn_fast.load(FILES / "tuned.knn")
    assert {params["feature_weights"] for params in model.cv_results_["params"]} == {None, "learn"}
    assert (model.best_params_["n_neighbors"], model.best_score_) == (1, -(10 + 10 + 20 + 40) / 4)
    assert model.predict([[6]]).tolist() == [70]


def test_adjusted_regressor():
    """The rows 0, 2, ..., 198 with ten times those values, and k=1. The model keeps 0.85 of the slope."""
    predictions = knn_fast.load(FILES / "adjusted.knn").predict([[100.5], [31.5]])
    assert predictions == pytest.approx([1000 + 0.85 * 5, 320 - 0.85 * 5], abs=1e-3)


def test_command_line_input_format(tmp_path):
    """Fitted with `-k 1 --decimal , --missing=-999 --century-start 1950` to these rows.

    price;sold;y
    1.200,5 €;25/03/55;old
    900 €;25/12/01;new
    -999;01/02/80;middle
    """
    queries, output = tmp_path / "queries.csv", tmp_path / "output.csv"
    queries.write_text("price;sold\n1.200 €;01/02/56\n-999;01/02/80\n901 €;01/02/00\n", encoding="utf-8")
    assert main(["predict", str(FILES / "command_line.knn"), str(queries), "-o", str(output)]) == 0
    assert output.read_text().split() == ["prediction", "old", "middle", "new"]
