"""The score of a model that ignores the features, as a reference for a cross-validated score."""

from dataclasses import dataclass

import numpy as np

from knn_fast._model_selection.fold_evaluation import Evaluation, PredictionKind
from knn_fast._model_selection.grid import Grid
from knn_fast._model_selection.scorers import resolve_scorer
from knn_fast._prediction import ClassTargets, Targets
from knn_fast._typing import Array, Float64Array


@dataclass(kw_only=True)
class _ConstantEvaluation(Evaluation[Targets]):
    """One candidate, which predicts the mean, or the majority class with the class frequencies as probabilities."""

    def _compute_predictions(self, kind: PredictionKind) -> Array:
        targets = self.y_true
        if isinstance(targets, ClassTargets):
            totals = np.bincount(targets.codes[:, 0], self.score_weights)
            proba = totals / totals.sum()
            if kind == "true_class_proba":
                return np.asarray(proba[targets.codes])
            prediction = np.asarray(proba if kind == "proba" else proba.argmax())
        else:
            prediction = np.average(targets.values, axis=0, weights=self.score_weights)
        return np.broadcast_to(prediction, (targets.row_count, 1, *prediction.shape))


def compute_baseline_score(scoring: str, targets: Targets, score_weights: Float64Array | None) -> float:
    """Return the score of the same prediction for every row. Class targets must have one output."""
    scorer = resolve_scorer(scoring, targets)
    assert scorer is not None
    grid = Grid(n_neighbors=[targets.row_count], weights=["uniform"])
    evaluation = _ConstantEvaluation(y_true=targets, score_weights=score_weights, grid=grid, progress=None)
    return float(scorer.compute_scores(evaluation)[0])
