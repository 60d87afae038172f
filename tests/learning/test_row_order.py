"""Tuning, weight learning and the additive model do not depend on the order of the training rows."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from knn_fast import KNeighborsClassifierCV, KNeighborsRegressor, KNeighborsRegressorCV
from knn_fast._learning import additive_model, feature_weights
from knn_fast._learning.row_order import hash_rows
from knn_fast._model_selection import validation_plan
from knn_fast._model_selection.cv_results import rank_scores


def make_tied_table(level_count, row_count=600, seed=0):
    generator = np.random.default_rng(seed)
    a, b, c, d = generator.integers(level_count, size=(4, row_count))
    X = pd.DataFrame({"a": a, "b": np.where(b == 0, np.nan, b), "c": c, "d": np.array(["x", "y", "z"])[d % 3]})
    return X, (a + a * b / level_count) / level_count + (d % 3 == 1) + generator.normal(size=row_count) / 2


def assert_order_has_no_effect(model, X, y, queries, **row_arguments):
    outputs = []
    for row_ids in np.arange(len(y)), np.random.default_rng(1).permutation(len(y)):
        rows = X.iloc[row_ids] if isinstance(X, pd.DataFrame) else X[row_ids]
        model.fit(rows, y[row_ids], **{name: values[row_ids] for name, values in row_arguments.items()})
        predictions = getattr(model, "predict_proba", model.predict)(queries)
        outputs.append(np.append(predictions, getattr(model, "best_score_", 0)))
    assert_allclose(*outputs, atol=1e-9)


@pytest.fixture(params=[False, True], ids=["all rows", "samples"])
def sample_limits(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(validation_plan, "MAX_LEAVE_ONE_OUT_ROWS", 300)
        monkeypatch.setattr(validation_plan, "MAX_SCREENING_TRAIN_ROWS", 200)
        monkeypatch.setattr(feature_weights, "MAX_SAMPLE_ROWS", 200)
        monkeypatch.setattr(additive_model, "MAX_SAMPLE_ROWS", 200)


@pytest.mark.usefixtures("sample_limits")
class TestShuffledRows:
    @pytest.mark.parametrize("level_count", [2, 6])
    def test_tuned_regressor(self, level_count):
        X, y = make_tied_table(level_count)
        assert_order_has_no_effect(KNeighborsRegressorCV(), X, y, make_tied_table(7, 50, seed=2)[0])

    def test_tuned_classifier_with_row_weights(self):
        X, y = make_tied_table(4)
        weights = np.random.default_rng(3).choice([0, 0.1, 0.7], len(y))
        assert_order_has_no_effect(KNeighborsClassifierCV(class_weight="balanced"), X, y > 1, X, sample_weight=weights)

    def test_copies_with_a_few_different_targets(self):
        X = np.random.default_rng(0).normal(size=(300, 4))
        y = np.tile(X[:, 0] * X[:, 1] > 0, 2)
        y[:20] ^= True
        assert_order_has_no_effect(KNeighborsClassifierCV(), np.tile(X, (2, 1)), y, X + 0.1)

    def test_groups(self):
        X, y = make_tied_table(4)
        assert_order_has_no_effect(KNeighborsRegressorCV([9]), X, y.round(), X, groups=np.arange(len(y)) % 20)

    def test_sparse_rows(self):
        X = np.random.default_rng(0).poisson(0.3, (600, 8))
        assert_order_has_no_effect(KNeighborsRegressorCV(), sparse.csr_array(X), make_tied_table(4)[1] + X[:, 0], X)

    def test_learned_weights_and_additive_model(self):
        X, y = make_tied_table(4)
        assert_order_has_no_effect(KNeighborsRegressor(weights="adjusted", feature_weights="learn"), X, y, X)


@pytest.mark.usefixtures("sample_limits")
def test_best_score_of_random_targets_on_equal_rows_is_near_zero():
    X, _ = make_tied_table(2)
    assert abs(KNeighborsRegressorCV().fit(X, np.random.default_rng(1).normal(size=len(X))).best_score_) < 0.12


def test_hash_depends_only_on_the_values():
    rows = np.indices([3] * 9).reshape(9, -1).T
    hashes = hash_rows(rows)
    assert len(np.unique(hashes)) == len(rows)
    for converted in rows.astype(np.float32), np.where(rows, rows, -0.0), sparse.csr_array(rows):
        assert_array_equal(hash_rows(converted), hashes)


def test_scores_that_differ_by_rounding_have_one_rank():
    scores = np.array([0.3, 0.1 + 0.2, np.nan, -np.inf, -0.3, -0.1 - 0.2, 0, 0.300001])
    assert rank_scores(scores).tolist() == [2, 2, 8, 7, 5, 5, 4, 1]
