"""The estimators that a callable scorer receives: a fold's model, with its predictions for the test rows cached."""

from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike
lazy import narwhals as nw

from knn_fast._estimators.base import BaseNeighbors
from knn_fast._estimators.classification import KNeighborsClassifier
from knn_fast._estimators.regression import KNeighborsRegressor
from knn_fast._estimators.types import FloatOutput, LabelOutput, TableLike
from knn_fast._model.predictor import Predictor
from knn_fast._model.predictor_cache import Settings
from knn_fast._model.state import FittedState
from knn_fast._model_selection.fold_evaluation import Evaluation, PooledEvaluation
from knn_fast._search import SearchIndex, SearchParams
from knn_fast._typing import Int64Array


@dataclass(frozen=True, slots=True)
class CachedFold:
    X_test: TableLike | None
    """A query that is this very object is served from `evaluation`. Any other query is searched."""
    evaluation: Evaluation[Any]
    candidate_index: int


class _CachedEstimator(BaseNeighbors):
    cached_fold: CachedFold

    def _make_predictor[IndexT: SearchIndex](
        self, state: FittedState[IndexT], row_mask: ArrayLike | None = None
    ) -> Predictor[IndexT]:
        self._check_search_allowed()
        return super()._make_predictor(state, row_mask)

    def _make_searcher(
        self, search_params: SearchParams, row_mask: ArrayLike | None = None, state: FittedState | None = None
    ) -> Predictor:
        self._check_search_allowed()
        return super()._make_searcher(search_params, row_mask, state)

    def _get_search_settings(self) -> Settings:
        self._check_search_allowed()  # a cached predictor passes through neither method above
        return super()._get_search_settings()

    def _check_search_allowed(self) -> None:
        """With pooled groups the state holds all rows, so a search would find each test row and its group."""
        fold = self.cached_fold
        if isinstance(fold.evaluation, PooledEvaluation) and fold.X_test is not None:
            raise ValueError(
                "With groups and cv=None, predictions are pooled over the groups, so scoring may only call predict or "
                "predict_proba on the X that it receives. For other queries, pass "
                "cv=sklearn.model_selection.LeaveOneGroupOut(), which scores each group separately."
            )


class CachedClassifier(_CachedEstimator, KNeighborsClassifier):
    def predict(self, X: TableLike | None, *, row_mask: ArrayLike | None = None) -> LabelOutput:
        fold = self.cached_fold
        if X is not fold.X_test or row_mask is not None:
            return super().predict(X, row_mask=row_mask)
        codes = fold.evaluation.predict_codes()[:, fold.candidate_index]
        return self._make_vote(self._get_state()).decode_labels(codes)

    def predict_proba(self, X: TableLike | None, *, row_mask: ArrayLike | None = None) -> FloatOutput:
        fold = self.cached_fold
        if X is not fold.X_test or row_mask is not None:
            return super().predict_proba(X, row_mask=row_mask)
        proba = fold.evaluation.predict_proba()[:, fold.candidate_index].copy()
        return cast(FloatOutput, self._make_vote(self._get_state()).finalize_proba(proba))


class CachedRegressor(_CachedEstimator, KNeighborsRegressor):
    def predict(self, X: TableLike | None, return_std: bool = False, *, row_mask: ArrayLike | None = None) -> Any:
        fold = self.cached_fold
        if X is not fold.X_test or row_mask is not None or return_std:
            return super().predict(X, return_std, row_mask=row_mask)
        means = fold.evaluation.predict_means()[:, fold.candidate_index].copy()
        return self._make_vote(self._get_state()).finalize_mean(means)


def select_table_rows(table: Any, row_ids: Int64Array) -> object:
    """Return rows of the caller's `X` or `y`, in the same container type."""
    if isinstance(table, list | tuple):
        return list(map(table.__getitem__, row_ids.tolist()))
    if hasattr(table, "tocsr"):
        return table.tocsr()[row_ids]
    if isinstance(table, np.ndarray):
        return table[row_ids]
    frame = nw.from_native(table, allow_series=True, pass_through=True)
    return np.asarray(table)[row_ids] if frame is table else frame[row_ids].to_native()
