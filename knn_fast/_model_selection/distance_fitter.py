"""Fits one distance: on all rows, on a fold's training rows, or with weights that were learned without a part."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from knn_fast._learning.feature_weights import learn_feature_weights, validate_learnable
from knn_fast._model.state import FitParams, FittedState, TrainingData
from knn_fast._model_selection.adjustment_fitter import AdjustmentFitter
from knn_fast._model_selection.distances import Distance
from knn_fast._model_selection.folds import Fold
from knn_fast._model_selection.validation_plan import FitInputs, ValidationPlan
from knn_fast._preprocessing import InputLayout
from knn_fast._typing import Float64Array, Int64Array, Matrix
from knn_fast._utils.threads import get_thread_count, run_tasks


class DistanceFitter:
    """It keeps the weights that it learns, and no index.

    `data` and `adjustments` are shared between distances that differ only in metric, scale, and whether weights are
    learned.
    """

    def __init__(
        self,
        distance: Distance,
        data: TrainingData,
        params: FitParams,
        inputs: FitInputs,
        plan: ValidationPlan,
        adjustments: AdjustmentFitter,
    ) -> None:
        self.distance = distance
        self._adjustments = adjustments
        self._params = params._replace(**distance._asdict())
        self._shared_data = data
        self._inputs = inputs
        self._plan = plan
        self._fold_weights: dict[Fold, Float64Array] = {}
        if distance.is_learned:
            validate_learnable(self._params.resolve_metric(), data.rows, inputs.targets)

    @property
    def rows(self) -> Matrix:
        """All encoded rows."""
        return self._shared_data.rows

    def fit_all_rows(self, is_adjusted: bool) -> FittedState:
        """Return the state that the base estimator's `fit` builds."""
        data = self._data
        if self.distance.is_learned:
            weights = self._part_weights[-1] if self._plan.is_pooled else self._learn_weights(None, self._params.n_jobs)
            data = data.apply_feature_weights(weights)
        state = self._build_state(data)
        return self._adjustments.adjust_all_rows(state) if is_adjusted else state

    def fit_for_part(self, part_index: int, is_adjusted: bool) -> FittedState:
        """Index all rows, with any weights and additive model learned from the rows outside the part."""
        data = self._data
        if self.distance.is_learned:
            data = data.apply_feature_weights(self._part_weights[part_index])
        state = self._build_state(data)
        return self._adjustments.adjust_for_part(state, part_index) if is_adjusted else state

    def fit_fold(self, fold: Fold, is_adjusted: bool) -> tuple[FittedState, Matrix]:
        """Return the state of a fit on the fold's training rows, and the fold's encoded test rows.

        A category code that occurs only in test rows differs from that of every training row, as an unseen category
        does, so the rows are not encoded again.
        """
        data, plan, n_jobs = self._shared_data, self._plan, self._params.n_jobs
        encoder, train_rows, test_rows = data.encoder, data.rows[fold.train_ids], data.rows[fold.test_ids]
        if data.metric.name == "precomputed":
            train_rows, test_rows = train_rows[:, fold.train_ids], test_rows[:, fold.train_ids]
            encoder = replace(encoder, layout=InputLayout(len(fold.train_ids)))
        targets = self._inputs.targets.select_rows(fold.train_ids)
        row_weights = self._inputs.compute_row_weights(fold.train_ids)
        if self.distance.is_learned and plan.is_pooled:
            encoder = replace(encoder, feature_weights=self._part_weights[plan.part_indices[fold.test_ids[0]]])
        data = data._replace(encoder=encoder, rows=train_rows).refit_distance(self._params)
        if self.distance.is_learned and not plan.is_pooled:
            if fold not in self._fold_weights:
                group_ids = None if plan.group_ids is None else plan.group_ids[fold.train_ids]
                self._fold_weights[fold] = learn_feature_weights(
                    data.encoder, train_rows, data.metric, targets, row_weights, n_jobs, group_ids=group_ids
                )
            data = data.apply_feature_weights(self._fold_weights[fold])
        state = data.build_state(targets, row_weights, n_jobs)
        return self._adjustments.adjust_fold(state, fold) if is_adjusted else state, test_rows

    @cached_property
    def _data(self) -> TrainingData:
        """All rows under this distance's metric and scale, without learned weights."""
        data, metric = self._shared_data, self._params.resolve_metric()
        is_fitted = metric.name == data.metric.name and self._params.get_scale(metric) == data.encoder.scale
        return data if is_fitted else data.refit_distance(self._params)

    @cached_property
    def _part_weights(self) -> list[Float64Array]:
        """The weights learned without each scored part, and last those from all rows. They are learned in parallel."""
        selections, n_jobs = self._plan.list_learning_rows(), self._params.n_jobs
        weights = [np.ones(self._data.encoder.column_count)] * len(selections)
        threads_per_task = max(get_thread_count(n_jobs) // len(selections), 1)

        def learn_selection(task_index: int) -> None:
            weights[task_index] = self._learn_weights(selections[task_index], threads_per_task)

        run_tasks(learn_selection, len(selections), n_jobs)
        return weights

    def _learn_weights(self, row_ids: Int64Array | None, n_jobs: int | None) -> Float64Array:
        data, plan = self._data, self._plan
        return learn_feature_weights(
            data.encoder,
            data.rows,
            data.metric,
            self._inputs.targets,
            plan.row_weights,
            n_jobs,
            row_ids=row_ids,
            group_ids=plan.group_ids,
            row_order=plan.row_order,
        )

    def _build_state(self, data: TrainingData) -> FittedState:
        return data.build_state(self._inputs.targets, self._plan.row_weights, self._params.n_jobs)
