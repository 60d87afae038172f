"""The `cv_results_` attribute, and the "cross_validation" entry of a saved model."""

from numbers import Integral
from typing import Any

import numpy as np

from knn_fast._estimators.params import validate_params
from knn_fast._model_selection.grid import GRID_PARAM_NAMES, Candidate
from knn_fast._typing import Float64Array, Int32Array
lazy from knn_fast._persistence.archive import Document, check_file_invariant
lazy from knn_fast._persistence.state_format import validate_array

SCORE_TOLERANCE = 1e-12  # relative; a smaller difference is the rounding of sums, which depends on the row order

type CVResults = dict[str, Any]
"""Columns with one entry for each candidate, named as in `GridSearchCV.cv_results_`."""


def tabulate_fold_scores(candidates: list[Candidate], fold_scores: Float64Array) -> CVResults:
    """Return the results for `fold_scores` of shape (folds, candidates)."""
    split_columns = {f"split{fold_index}_test_score": scores for fold_index, scores in enumerate(fold_scores)}
    summary_columns = _make_summary_columns(fold_scores.mean(axis=0), fold_scores.std(axis=0))
    return _make_param_columns(candidates) | split_columns | summary_columns


def tabulate_pooled_scores(candidates: list[Candidate], scores: Float64Array, stds: Float64Array) -> CVResults:
    """Return the results of `cv=None`, which scores all rows together and so has no column for a fold."""
    return _make_param_columns(candidates) | _make_summary_columns(scores, stds)


def _make_param_columns(candidates: list[Candidate]) -> CVResults:
    columns: CVResults = {"params": candidates}
    for name in candidates[0]:
        columns[f"param_{name}"] = np.fromiter((candidate[name] for candidate in candidates), object, len(candidates))
    return columns


def _make_summary_columns(means: Float64Array, stds: Float64Array) -> CVResults:
    if np.isnan(means).all():
        raise ValueError(
            "Every candidate's score is NaN: a fold has too few test rows, or too few classes, for this scoring. "
            "Use fewer folds, or cv=None, which scores all rows together."
        )
    return {"mean_test_score": means, "std_test_score": stds, "rank_test_score": rank_scores(means)}


def rank_scores(scores: Float64Array) -> Int32Array:
    """Return 1 plus the number of scores that exceed each by more than `SCORE_TOLERANCE`. NaN ranks last."""
    upper_bounds = scores * (1 + SCORE_TOLERANCE * np.sign(scores))
    return np.sort(-scores).searchsorted(-upper_bounds).astype(np.int32) + 1


def make_cv_attributes(results: CVResults, best_index: int, split_count: int) -> dict[str, object]:
    """Return the fitted attributes that a cross-validated estimator adds to those of its base estimator."""
    return {
        "cv_results_": results,
        "best_index_": best_index,
        "best_params_": dict(results["params"][best_index]),
        "best_score_": float(results["mean_test_score"][best_index]),
        "n_splits_": split_count,
    }


def serialize_cv_params(params: Document) -> Document:
    """Replace a splitter or a random generator, which no prediction needs, by its repr, which `fit` rejects."""
    if callable(params["scoring"]):
        raise ValueError(
            "Cannot save a model whose scoring holds a callable: a model file holds no code, so that it is safe to "
            "load. Save its best_estimator_, or pickle the model."
        )
    data_types = (Integral, str, list, tuple, np.ndarray, type(None))
    code_names = [name for name in ("cv", "random_state") if not isinstance(params[name], data_types)]
    return params | {name: repr(params[name]) for name in code_names}


def serialize_cv_results(results: CVResults, best_index: int, split_count: int) -> Document:
    return {
        "candidates": results["params"],
        "scores": {name: column for name, column in results.items() if name.endswith("_score")},
        "best": best_index,
        "splits": split_count,
    }


def deserialize_cv_results(entry: Document) -> dict[str, object]:
    """Validate the output of `serialize_cv_results`, and return the fitted attributes that it represents."""
    candidates, score_columns = entry["candidates"], entry["scores"]
    best_index, split_count = entry["best"], entry["splits"]
    for candidate in candidates:
        has_all_names = {*candidate, "feature_weights"} == set(GRID_PARAM_NAMES)
        has_same_names = candidate.keys() == candidates[0].keys()
        check_file_invariant(has_all_names and has_same_names, "its candidates have the wrong parameters")
        validate_params(candidate)
    for column in score_columns.values():
        score_count = len(validate_array(column, "scores", "if", 1))
        check_file_invariant(score_count == len(candidates), "it needs a score for each candidate")
    is_valid_index = type(best_index) is int and 0 <= best_index < len(candidates)
    check_file_invariant(is_valid_index, "the index of its best candidate is out of range")
    check_file_invariant(type(split_count) is int and split_count > 0, "it has no valid number of splits")
    return make_cv_attributes(_make_param_columns(candidates) | score_columns, best_index, split_count)
