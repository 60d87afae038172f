"""Fits the additive models of `weights="adjusted"`, so that none is scored on rows whose targets it has read."""

from functools import cached_property

import numpy as np

from knn_fast._learning.additive_model import AdditiveModel, count_target_columns, fit_additive_model
from knn_fast._learning.adjustment import validate_adjustable
from knn_fast._metrics import is_signed_metric
from knn_fast._model.state import FittedState, TrainingData, add_adjustment
from knn_fast._model_selection.distances import MAX_TABLE_COLUMNS
from knn_fast._model_selection.folds import Fold
from knn_fast._model_selection.validation_plan import FitInputs, ValidationPlan
from knn_fast._prediction import Targets
from knn_fast._typing import Int64Array
from knn_fast._utils.threads import run_tasks

# Tuning does not try "adjusted" beyond these. Each training row stores a residual for each class or output.
MAX_TUNED_TARGET_COLUMNS = 64
MAX_TUNED_RESIDUALS = 2**24


def should_try_adjustment(data: TrainingData, targets: Targets) -> bool:
    """Return whether `weights="tune"` includes "adjusted"."""
    if not isinstance(data.rows, np.ndarray) or data.metric.name == "precomputed" or is_signed_metric(data.metric.name):
        return False
    column_count = count_target_columns(targets)
    is_small = column_count <= MAX_TUNED_TARGET_COLUMNS and targets.row_count * column_count <= MAX_TUNED_RESIDUALS
    return is_small and data.encoder.column_count <= MAX_TABLE_COLUMNS


class AdjustmentFitter:
    """Each method adds an adjustment to the result of the like-named method of a `DistanceFitter` for `data`.

    An additive model does not depend on the distance, so all distances share one instance.
    """

    def __init__(self, data: TrainingData, inputs: FitInputs, plan: ValidationPlan, n_jobs: int | None) -> None:
        self._data = data
        self._inputs = inputs
        self._plan = plan
        self._n_jobs = n_jobs
        self._fold_models: dict[Fold, AdditiveModel] = {}

    def adjust_all_rows(self, state: FittedState) -> FittedState:
        model = self._part_models[-1] if self._plan.is_pooled else self._fit_model(None)
        return add_adjustment(state, model, self._data.rows)

    def adjust_for_part(self, state: FittedState, part_index: int) -> FittedState:
        return add_adjustment(state, self._part_models[part_index], self._data.rows)

    def adjust_fold(self, state: FittedState, fold: Fold) -> FittedState:
        data, plan = self._data, self._plan
        rows = data.rows[fold.train_ids]
        if plan.is_pooled:
            return add_adjustment(state, self._part_models[plan.part_indices[fold.test_ids[0]]], rows)
        if fold not in self._fold_models:
            validate_adjustable(data.metric, data.rows)
            assert state.targets is not None
            self._fold_models[fold] = fit_additive_model(data.encoder, rows, state.targets, state.row_weights)
        return add_adjustment(state, self._fold_models[fold], rows)

    @cached_property
    def _part_models(self) -> list[AdditiveModel]:
        """The model fitted without each scored part, and last that of all rows. They are fitted in parallel."""
        selections = self._plan.list_learning_rows()
        models: dict[int, AdditiveModel] = {}

        def fit_selection(task_index: int) -> None:
            models[task_index] = self._fit_model(selections[task_index])

        run_tasks(fit_selection, len(selections), self._n_jobs)
        return [models[index] for index in range(len(selections))]

    def _fit_model(self, row_ids: Int64Array | None) -> AdditiveModel:
        data, plan = self._data, self._plan
        validate_adjustable(data.metric, data.rows)
        return fit_additive_model(
            data.encoder, data.rows, self._inputs.targets, plan.row_weights, row_ids, plan.row_order
        )
