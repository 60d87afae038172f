"""Scores every k and weight function under one distance."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import numpy as np

from knn_fast._model.state import FittedState, resolve_n_neighbors
from knn_fast._model_selection.adjusted_evaluation import AdjustedEvaluation
from knn_fast._model_selection.cached_predictor import (
    CachedClassifier,
    CachedFold,
    CachedRegressor,
    select_table_rows,
)
from knn_fast._model_selection.distance_fitter import DistanceFitter
from knn_fast._model_selection.fold_evaluation import Evaluation, FoldEvaluation, PooledEvaluation
from knn_fast._model_selection.folds import Fold
from knn_fast._model_selection.grid import Candidate, Grid
from knn_fast._model_selection.scorers import Scorer
from knn_fast._model_selection.validation_plan import FitInputs, ValidationPlan, select_weights
from knn_fast._prediction import ClassTargets
from knn_fast._search import RowFilter, RowKeys
from knn_fast._typing import Float64Array, Int64Array, Matrix, ProgressCallback

type StateEvaluation = FoldEvaluation[Any] | AdjustedEvaluation[Any]
"""The predictions of one fitted state."""


class CrossValidation:
    """`scorer` is None if the `scoring` in `estimator_params` is a callable."""

    def __init__(
        self, estimator_params: dict[str, Any], scorer: Scorer[Any] | None, inputs: FitInputs, plan: ValidationPlan
    ) -> None:
        self._params = estimator_params
        self._scorer = scorer
        self._inputs = inputs
        self._plan = plan
        # Unweighted accuracy would favor k=1, where class weights have no effect, so the default score includes them.
        self._score_weights = plan.row_weights if estimator_params["scoring"] is None else inputs.sample_weight

    def compute_scores(self, fitter: DistanceFitter, grid: Grid, progress: ProgressCallback | None) -> Float64Array:
        """Return a column for each k and weight function: a score for each fold or, if pooled, a score and its std."""
        folds = self._plan.folds
        if folds is None:
            return self._score_leave_one_out(fitter, grid, progress)
        if self._plan.is_holdout:
            return self._score_pooled(fitter, self.evaluate_fold(fitter, folds[0], grid, progress), None, None)
        return np.array([self._score_fold(fitter, fold, grid, progress) for fold in folds])

    def evaluate_fold(
        self, fitter: DistanceFitter, fold: Fold, grid: Grid, progress: ProgressCallback | None
    ) -> StateEvaluation:
        state, queries = fitter.fit_fold(fold, grid.is_adjusted)
        return self._make_evaluation(state, queries, fold.test_ids, grid, progress)

    def _score_leave_one_out(
        self, fitter: DistanceFitter, grid: Grid, progress: ProgressCallback | None
    ) -> Float64Array:
        """Leave out one row at a time or, by a filter on the keys of the plan, one group."""
        plan, row_ids = self._plan, np.arange(self._inputs.targets.row_count)
        reads_targets = fitter.distance.is_learned or grid.is_adjusted
        if not reads_targets and plan.held_out_keys is None:
            state = fitter.fit_all_rows(is_adjusted=False)
            return self._score_pooled(fitter, self._make_evaluation(state, None, row_ids, grid, progress), None, None)

        largest_k = max(resolve_n_neighbors(k, plan.eligible_count) for k in grid.n_neighbors)
        if largest_k > plan.max_k:  # a filtered search would return fewer neighbors instead
            held_out = "a row and its copies are" if plan.group_ids is None else "a group is"
            raise ValueError(
                f"n_neighbors = {largest_k} exceeds the {plan.max_k} rows that remain when {held_out} held out."
            )
        keys = (row_ids if plan.held_out_keys is None else plan.held_out_keys).astype(np.int32)[:, None]
        row_keys = RowKeys(("different",), keys)
        test_ids = [row_ids]
        if reads_targets:
            test_ids = [np.flatnonzero(plan.part_indices == index) for index in range(plan.scored_part_count)]

        def evaluate_parts(grid: Grid, progress: ProgressCallback | None) -> Iterator[StateEvaluation]:
            for part_index, query_ids in enumerate(test_ids):
                state = fitter.fit_for_part(part_index, grid.is_adjusted)
                row_filter = RowFilter(None, row_keys, keys[query_ids])
                yield self._make_evaluation(state, fitter.rows[query_ids], query_ids, grid, progress, row_filter)

        X_test = None if plan.group_ids is None else self._inputs.X
        return self._score_pooled(fitter, self._pool(test_ids, evaluate_parts, grid, progress), X_test, plan.group_ids)

    def _pool(
        self,
        test_ids: list[Int64Array],
        evaluate_folds: Callable[[Grid, ProgressCallback | None], Iterator[StateEvaluation]],
        grid: Grid,
        progress: ProgressCallback | None,
    ) -> PooledEvaluation[Any]:
        return PooledEvaluation(
            y_true=self._inputs.targets,
            score_weights=self._score_weights,
            grid=grid,
            progress=progress,
            test_ids=test_ids,
            evaluate_folds=evaluate_folds,
        )

    def _score_pooled(
        self, fitter: DistanceFitter, evaluation: Evaluation[Any], X_test: object, group_ids: Int64Array | None
    ) -> Float64Array:
        """Return a row of scores, and a row of their standard deviations between rows or groups."""
        batches = evaluation.split_by_k(self._get_prediction_width())
        if (scorer := self._scorer) is not None:
            tables = [[scorer.compute_scores(batch), scorer.compute_std(batch, group_ids)] for batch in batches]
            return np.concatenate(tables, axis=1)
        if isinstance(evaluation, FoldEvaluation | AdjustedEvaluation):
            state = evaluation.state
        else:
            state = fitter.fit_all_rows(evaluation.grid.is_adjusted)
        scores = np.concatenate([self._call_scorer(fitter, batch, state, X_test, self._inputs.y) for batch in batches])
        return np.array([scores, np.full(len(scores), np.nan)])

    def _score_fold(
        self, fitter: DistanceFitter, fold: Fold, grid: Grid, progress: ProgressCallback | None
    ) -> Float64Array:
        evaluation = self.evaluate_fold(fitter, fold, grid, progress)
        batches = evaluation.split_by_k(self._get_prediction_width())
        if self._scorer is not None:
            return np.concatenate([self._scorer.compute_scores(batch) for batch in batches])
        state = evaluation.state
        if state.index.metric.name == "precomputed" and isinstance(evaluation, FoldEvaluation):
            X_test = evaluation.queries  # its columns are selected too
        else:
            X_test = select_table_rows(self._inputs.X, fold.test_ids)
        y_test = select_table_rows(self._inputs.y, fold.test_ids)
        return np.concatenate([self._call_scorer(fitter, batch, state, X_test, y_test) for batch in batches])

    def _get_prediction_width(self) -> int:
        """Return how many values the scorer may read for one row and candidate. A callable may call predict_proba."""
        targets = self._inputs.targets
        if isinstance(targets, ClassTargets) and (self._scorer is None or self._scorer.reads_all_classes):
            return sum(map(len, targets.classes))
        return targets.output_count

    def _make_evaluation(
        self,
        state: FittedState,
        queries: Matrix | None,
        test_ids: Int64Array,
        grid: Grid,
        progress: ProgressCallback | None,
        row_filter: RowFilter | None = None,
    ) -> StateEvaluation:
        evaluation = FoldEvaluation(
            state=state,
            queries=queries,
            row_filter=row_filter,
            y_true=self._inputs.targets.select_rows(test_ids),
            score_weights=select_weights(self._score_weights, test_ids),
            grid=grid,
            votes=[self._make_estimator({"weights": weights})._make_vote(state) for weights in grid.weights],
            include_ties=self._params["include_ties"],
            n_jobs=self._params["n_jobs"],
            progress=progress,
        )
        return AdjustedEvaluation.from_fold(evaluation) if grid.is_adjusted else evaluation

    def _make_estimator(self, candidate: Candidate) -> CachedClassifier | CachedRegressor:
        estimator_class = CachedClassifier if isinstance(self._inputs.targets, ClassTargets) else CachedRegressor
        params = {name: self._params[name] for name in estimator_class._get_param_defaults() if name in self._params}
        params.update(candidate, verbose=False)
        return estimator_class(**params)

    def _call_scorer(
        self, fitter: DistanceFitter, evaluation: Evaluation[Any], state: FittedState, X_test: object, y_test: object
    ) -> Float64Array:
        """Return each candidate's score by the callable in `scoring`."""
        scorer: Callable[..., float] = self._params["scoring"]
        weight_argument = {} if evaluation.score_weights is None else {"sample_weight": evaluation.score_weights}
        scores = []
        for candidate_index, (k, weights) in enumerate(product(evaluation.grid.n_neighbors, evaluation.grid.weights)):
            estimator = self._make_estimator(fitter.distance._asdict() | {"n_neighbors": k, "weights": weights})
            estimator._set_state(state)
            estimator.cached_fold = CachedFold(X_test, evaluation, candidate_index)
            scores.append(float(scorer(estimator, X_test, y_test, **weight_argument)))
        return np.array(scores)
