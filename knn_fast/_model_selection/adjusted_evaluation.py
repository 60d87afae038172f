"""The predictions of `weights="adjusted"` for every k, from the mean residuals that one search gives."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from knn_fast._model.adjusted_vote import AdjustedVote, convert_means
from knn_fast._model.state import FittedState
from knn_fast._model_selection.fold_evaluation import Evaluation, FoldEvaluation, PredictionKind
from knn_fast._prediction import RegressionTargets, Targets
from knn_fast._typing import Array, Float64Array


@dataclass(kw_only=True)
class AdjustedEvaluation[TargetsT: Targets](Evaluation[TargetsT]):
    fold: FoldEvaluation[TargetsT]
    """The same fold, as if its only vote were not adjusted. Its own predictions are never computed."""

    @classmethod
    def from_fold(cls, fold: FoldEvaluation[TargetsT]) -> Self:
        return cls(
            y_true=fold.y_true, score_weights=fold.score_weights, grid=fold.grid, progress=fold.progress, fold=fold
        )

    @property
    def state(self) -> FittedState:
        return self.fold.state

    def _compute_predictions(self, kind: PredictionKind) -> Array:
        fold = self.fold
        vote = AdjustedVote(fold.state, fold.votes[0])
        effects = vote.compute_query_effects(fold.queries)
        # Only the shape of `y_true` is read.
        changes: dict[str, Any] = {"y_true": RegressionTargets(effects, False), "votes": [vote.residual_vote]}
        residual_evaluation = replace(fold, grid=self.grid, progress=self.progress, **changes)
        batches = residual_evaluation.split_by_k(effects.shape[1])
        return np.concatenate([self._convert(batch.predict_means() + effects[:, None], kind) for batch in batches], 1)

    def _convert(self, means: Float64Array, kind: PredictionKind) -> Array:
        row_count, k_count, column_count = means.shape
        values = convert_means(means.reshape(-1, column_count), self.y_true, "codes" if kind == "codes" else "proba")
        values = values.reshape(row_count, k_count, *values.shape[1:])
        if kind == "true_class_proba":
            return values[np.arange(row_count), :, self.y_true.get_array()[:, 0]]
        return values
