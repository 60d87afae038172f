"""Files written in format 1 must load in every release. Never regenerate them."""

from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import knn_fast

FILES = Path(__file__).with_name("version_1")


def test_classifier_on_a_mixed_table():
    """Manhattan distance, k=3, class_weight={"wasp": 2}, feature_weights={"island": 0.5}, and these rows.

    mass  island     size  seen        label  sample weight
    0     Biscoe     S     2020-01-01  ant    1
    10    Dream      M     2020-01-02  bee    3
    20    Tørgersen  L     2020-01-03  wasp   1
    -     Dream      S     2020-01-04  ant    1
    40    -          L     2020-01-05  bee    0
    """
    model = knn_fast.load(FILES / "classifier.knn")
    queries = pd.DataFrame(
        {
            "seen": [date(2020, 1, 5), date(2020, 1, 1)],
            "mass": [40, np.nan],
            "island": ["Tørgersen", "Elsewhere"],
            "size": ["L", "S"],
        }
    )
    distances, row_ids = model.kneighbors(queries)
    assert row_ids.tolist() == [[2, 1, 3], [0, 1, 3]]
    np.testing.assert_allclose(distances, [[1, 2.5, 2.75], [1.5, 2.25, 2.25]], rtol=1e-15)
    assert model.predict(queries).tolist() == ["bee", "bee"]
    assert model.predict_proba(queries).tolist() == [[1 / 6, 3 / 6, 2 / 6], [2 / 5, 3 / 5, 0]]
    assert repr(model) == (
        "KNeighborsClassifier(class_weight={'wasp': 2}, feature_weights={'island': 0.5}, include_ties=False, "
        "metric='manhattan', missing='max_distance', n_neighbors=3)"
    )


def test_regressor_on_a_sparse_graph():
    """Three rows with the values (1, 10), (2, 20) and (4, 40), and k=2."""
    model = knn_fast.load(FILES / "regressor.knn")
    assert model.predict([[5, 1, 2]]).tolist() == [[3, 30]]
    assert [array.tolist() for array in model.kneighbors(None, 1)] == [[[1], [1], [2]], [[1], [0], [1]]]


def test_radius_classifier_with_dates_and_large_integers():
    """The rows (2**60, 1) and (2**60 + 1, 2) under Hamming distance, within 0.25."""
    model = knn_fast.load(FILES / "radius.knn")
    with pytest.warns(UserWarning, match="not in training classes"):
        labels = model.predict([[2**60, 1], [2**60 + 1, 2], [2**60 + 1, 1]])
    assert labels.tolist() == [date(2020, 1, 1), date(2021, 1, 1), date(1999, 1, 1)]


def test_cross_validated_regressor():
    """The rows 0, 1, 3 and 7 with ten times those values, and k of 1 or 2 by mean absolute error."""
    model = knn_fast.load(FILES / "chosen.knn")
    assert type(model) is knn_fast.KNeighborsRegressorCV
    assert model.cv_results_["mean_test_score"].tolist() == [-(10 + 10 + 20 + 40) / 4, -(20 + 5 + 25 + 50) / 4]
    assert (model.best_params_["n_neighbors"], model.best_score_, model.n_splits_) == (1, -20, 4)
    assert model.predict([[6]]).tolist() == [70]
