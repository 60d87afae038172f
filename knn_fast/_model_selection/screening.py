"""Drops the high-loss expansions of "tune" on a sample, so that few distances are scored on all test rows.

The criterion is the squared error of the predicted probabilities or values, whatever `scoring` is: on a small sample it
is less noisy than accuracy or F1, and the losses of single rows allow a paired comparison.
"""

from math import sqrt
from typing import Any, NamedTuple

import numpy as np

from knn_fast._learning.adjustment import ADJUSTED_WEIGHTS
from knn_fast._model_selection.cross_validation import CrossValidation
from knn_fast._model_selection.cv_results import rank_scores
from knn_fast._model_selection.distance_fitter import DistanceFitter
from knn_fast._model_selection.fold_evaluation import Evaluation
from knn_fast._model_selection.folds import Fold
from knn_fast._model_selection.grid import Grid
from knn_fast._model_selection.scorers import compute_brier_losses, compute_squared_errors
from knn_fast._prediction import ClassTargets
from knn_fast._typing import Float64Array

SCREENING_GRID = Grid(n_neighbors=[2, 5, 12, 32], weights=["distance"])
ADJUSTED_SCREENING_GRID = Grid(n_neighbors=[4, 12, 32, 80], weights=[ADJUSTED_WEIGHTS])  # its kernel is narrower
MAX_DEFICIT_STANDARD_ERRORS = 0.5  # the runner-up is kept if its loss is this close to the lowest


class Variant(NamedTuple):
    """A distance, under either weights="adjusted" or the other weight functions."""

    fitter_index: int
    is_adjusted: bool


def screen_variants(
    fitters: list[DistanceFitter],
    tries_adjustment: bool,
    validation: CrossValidation,
    fold: Fold,
    row_weights: Float64Array | None,
) -> list[Variant]:
    """Return the best variant on `fold`, and the runner-up if it is close, in the order of `fitters`."""
    weights = np.ones(len(fold.test_ids)) if row_weights is None else row_weights[fold.test_ids]
    weights = weights / weights.mean()

    def compute_losses(variant: Variant) -> Float64Array:
        grid = ADJUSTED_SCREENING_GRID if variant.is_adjusted else SCREENING_GRID
        evaluation = validation.evaluate_fold(fitters[variant.fitter_index], fold, grid, None)
        losses = _compute_row_losses(evaluation) * weights[:, None]
        return np.asarray(losses[:, rank_scores(-losses.mean(axis=0)).argmin()])

    variants = [Variant(index, False) for index in range(len(fitters))]
    row_losses = {variant: compute_losses(variant) for variant in variants}
    if tries_adjustment:  # only for the best distances
        variants = [variant._replace(is_adjusted=True) for variant in _select_best(row_losses)]
        row_losses |= {variant: compute_losses(variant) for variant in variants}
    return _select_best(row_losses)


def _select_best(row_losses: dict[Variant, Float64Array]) -> list[Variant]:
    mean_losses = np.array([losses.mean() for losses in row_losses.values()])
    ranks = dict(zip(row_losses, rank_scores(-mean_losses).tolist(), strict=True))
    best, *others = sorted(ranks, key=ranks.__getitem__)
    if not others or ranks[others[0]] == ranks[best]:  # equal losses mean equal predictions
        return [best]
    deficits = row_losses[others[0]] - row_losses[best]
    is_close = deficits.mean() < MAX_DEFICIT_STANDARD_ERRORS * deficits.std() / sqrt(len(deficits))
    return sorted([best, others[0]]) if is_close else [best]


def _compute_row_losses(evaluation: Evaluation[Any]) -> Float64Array:
    """Return an array of shape (rows, candidates)."""
    targets = evaluation.y_true
    if isinstance(targets, ClassTargets):
        batches = evaluation.split_by_k(sum(map(len, targets.classes)))
        return np.concatenate([compute_brier_losses(batch) for batch in batches], axis=1)
    variances = targets.values.var(axis=0)
    return np.asarray((compute_squared_errors(evaluation) / np.where(variances > 0, variances, 1)).sum(axis=2))
