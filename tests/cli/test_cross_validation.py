"""`fit` and `evaluate` without -k, and the flags of cross-validation."""

import re

import numpy as np
import pandas as pd
import pytest
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.metrics import get_scorer

import knn_fast
from knn_fast._model_selection.baseline import compute_baseline_score
from knn_fast._model_selection.scorers import CLASSIFICATION_SCORERS, REGRESSION_SCORERS
from knn_fast._prediction import encode_class_targets, encode_regression_targets


@pytest.fixture
def table(run_cli):
    """The file "in.csv". Only `signal` predicts `y` for a new patient, and `site` identifies the patient."""
    rng = np.random.default_rng(0)
    patients = np.arange(300) // 15
    y = (patients % 4 == 0).astype(int)
    columns = {"noise": rng.normal(size=300), "site": rng.random(20)[patients], "signal": rng.normal(2 * y)}
    frame = pd.DataFrame(columns).round(3).assign(patient=patients, y=y)
    frame.to_csv("in.csv", index=False)
    return frame


def read_number(output, label):
    return float(re.search(rf"{label}:? +(-?[\d.]+)", output)[1])


@pytest.mark.parametrize(
    ("flags", "params", "has_groups"),
    [
        (["--ignore", "patient"], {}, False),
        (["--ignore", "patient", "--metric", "l2", "--scale", "none"], {"metric": "l2", "scale": None}, False),
        (["--groups", "patient", "--scoring", "roc_auc", "--folds", 4], {"scoring": "roc_auc", "cv": 4}, True),
        (["--groups", "patient", "--ignore", "patient", "--class-weight", "1=2.5"], {"class_weight": {1: 2.5}}, True),
    ],
)
def test_fit_without_k_matches_tuned_estimator(run_cli, table, flags, params, has_groups):
    output = run_cli("fit", "in.csv", "--target", "y", "-o", "m", *flags)
    X, groups = table[["noise", "site", "signal"]], table.patient if has_groups else None
    expected = knn_fast.KNeighborsClassifierCV(**params).fit(X, table.y, groups=groups)
    assert f"{expected.best_score_:.4f}" in output
    np.testing.assert_array_equal(knn_fast.load("m").predict_proba(X + 0.01), expected.predict_proba(X + 0.01))


def test_evaluate_reports_baseline_held_out_recalls_and_columns(run_cli, table):
    output = run_cli("evaluate", "in.csv", "--target", "y", "--groups", "patient", "--class-weight", "balanced")
    assert "leave-one-group-out, over 20 groups" in output
    assert read_number(output, "most frequent class") == 0.5
    recalls = [read_number(output.split("recall")[1], f"{label} +{count}") for label, count in [(0, 225), (1, 75)]]
    assert np.mean(recalls) == pytest.approx(read_number(output, "best class-weighted accuracy"), abs=1e-4)
    assert 0.7 < np.mean(recalls) < 0.95
    assert re.search(r"column +weight\n +signal +1.00\n", output)


@pytest.mark.parametrize("scoring", [*CLASSIFICATION_SCORERS, *REGRESSION_SCORERS])
def test_baseline_score_matches_dummy_estimator(scoring):
    X, y, weights = np.zeros((20, 1)), (np.arange(20) > 5).astype(int), np.arange(20.0) % 3
    is_classification = scoring in CLASSIFICATION_SCORERS
    dummy = (DummyClassifier() if is_classification else DummyRegressor()).fit(X, y, weights)
    targets = encode_class_targets(y) if is_classification else encode_regression_targets(y)
    expected = get_scorer(scoring)(dummy, X, y, sample_weight=weights)
    assert compute_baseline_score(scoring, targets, weights) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--scoring", "r2"], "scoring must be one of"),
        (["--scoring", "f1", "-k", 3], "Omit -k"),
        (["--groups", "y"], "cannot be the target"),
        (["--groups", "ward"], "ward"),
        (["--groups", "patient", "--missing", "7"], "every row needs a group"),
        (["--class-weight", "2=3"], "not a class"),
        (["--class-weight", "balanced", "--task", "regression"], "needs classes"),
    ],
)
def test_invalid_flag_is_reported(run_cli, table, flags, message):
    assert message in run_cli("fit", "in.csv", "--target", "y", "-o", "m", *flags, status=1)
