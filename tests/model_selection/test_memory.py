"""Memory does not grow with the product of rows, candidates and classes or outputs."""

import tracemalloc

import numpy as np
import pytest
from sklearn.metrics import get_scorer
from support.untuned import UntunedClassifierCV, UntunedRegressorCV

from knn_fast._model_selection import fold_evaluation
from knn_fast._model_selection.grid import extend_k_values

ROW_COUNT, WIDTH = 3000, 300
RNG = np.random.default_rng(0)
X = RNG.normal(size=(ROW_COUNT, 3))
LABELS = np.arange(ROW_COUNT) % WIDTH
VALUES = RNG.normal(size=(ROW_COUNT, WIDTH))


def score_max_proba(model, X, y):
    return model.predict_proba(X).max(axis=1).mean()


@pytest.mark.parametrize(
    ("cv_class", "scoring", "y", "groups"),
    [
        (UntunedClassifierCV, "neg_log_loss", LABELS, None),
        (UntunedClassifierCV, "neg_brier_score", LABELS, None),
        (UntunedClassifierCV, score_max_proba, LABELS, None),
        (UntunedRegressorCV, "neg_mean_squared_error", VALUES, None),
        (UntunedRegressorCV, "neg_mean_absolute_error", VALUES, np.arange(ROW_COUNT) % 2),
    ],
)
def test_peak_memory_is_below_size_of_all_predictions(cv_class, scoring, y, groups):
    model = cv_class(range(1, 21), scoring=scoring, n_jobs=2)
    tracemalloc.start()
    try:
        model.fit(X, y, groups=groups)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 0.6 * 20 * VALUES.nbytes


@pytest.mark.parametrize("include_ties", [False, True])
@pytest.mark.parametrize(("cv", "groups"), [(None, None), (3, None), (None, np.arange(90) % 5)])
@pytest.mark.parametrize(
    ("cv_class", "scoring", "y"),
    [
        (UntunedClassifierCV, "neg_log_loss", LABELS[:90] % 9),
        (UntunedClassifierCV, get_scorer("neg_log_loss"), LABELS[:90] % 9),
        (UntunedRegressorCV, "r2", VALUES[:90, :9]),
    ],
)
def test_batching_does_not_change_scores(cv_class, scoring, y, cv, groups, include_ties, monkeypatch):
    model = cv_class([7, 1, "sqrt"], cv=cv, scoring=scoring, weights=["uniform", "distance"], include_ties=include_ties)
    expected = model.fit(X[:90].round(), y, groups=groups).cv_results_
    monkeypatch.setattr(fold_evaluation, "MAX_PREDICTION_VALUES", 1)
    monkeypatch.setattr(fold_evaluation, "MAX_BLOCK_VALUES", 500)
    actual = model.fit(X[:90].round(), y, groups=groups).cv_results_
    for name in ("mean_test_score", "std_test_score"):
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-12)


@pytest.mark.parametrize(("output_count", "expected_largest_k"), [(1, [144]), (200, [100]), (1000, [])])
def test_k_is_extended_less_with_many_outputs(output_count, expected_largest_k):
    assert extend_k_values(48, 48, 5000, output_count)[-1:] == expected_largest_k
