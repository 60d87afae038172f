"""The search: expand and screen the distances, score each survivor, extend the list of k, and fit the best."""

from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from knn_fast._learning.adjustment import ADJUSTED_WEIGHTS
from knn_fast._model.state import FitParams, FittedState, StateOwner, TrainingData, encode_training_data
from knn_fast._model_selection.adjustment_fitter import AdjustmentFitter, should_try_adjustment
from knn_fast._model_selection.cross_validation import CrossValidation
from knn_fast._model_selection.cv_results import (
    make_cv_attributes,
    rank_scores,
    tabulate_fold_scores,
    tabulate_pooled_scores,
)
from knn_fast._model_selection.distance_fitter import DistanceFitter
from knn_fast._model_selection.distances import (
    Distance,
    expand_request,
    get_encoding_distance,
    has_feature_weight_candidates,
    list_requests,
)
from knn_fast._model_selection.grid import (
    GRID_PARAM_NAMES,
    Candidate,
    Grid,
    extend_k_values,
    is_adjusted,
    is_tuned,
    make_grid,
)
from knn_fast._model_selection.scorers import resolve_scorer
from knn_fast._model_selection.screening import Variant, screen_variants
from knn_fast._model_selection.validation_plan import FitInputs, ValidationPlan
from knn_fast._typing import Float64Array, ProgressCallback
from knn_fast._utils.progress import show_progress

MIN_LEARNING_ROWS = 50  # with fewer, cross-validation cannot tell whether learned weights help
MAX_LEARNING_FOLDS = 30  # each fold of a splitter learns its own weights


@dataclass(frozen=True, slots=True)
class GridSearchResult:
    best_state: FittedState
    """The state of the best candidate, fitted on all rows."""
    attributes: dict[str, object]
    """`cv_results_` and the other fitted attributes of the search."""


class _CandidateSource(NamedTuple):
    """The candidates that one search scores."""

    fitter: DistanceFitter
    ranks: tuple[int, int, int, int]
    """The index in the caller's `feature_weights` and `metric`, among the expansions of "tune", and in `scale`."""
    weights: dict[int, Any]
    """The weight functions, by their index in the caller's list."""


class _ScoredCandidate(NamedTuple):
    sort_key: tuple[int, ...]
    """Orders the caller's lists as GridSearchCV does."""
    source: _CandidateSource
    params: Candidate
    scores: Float64Array
    """A column of `CrossValidation.compute_scores`."""


class GridSearch:
    """One `fit` of a cross-validated estimator. It validates its inputs on construction, and modifies no estimator."""

    def __init__(
        self, estimator_params: dict[str, Any], fit_params: FitParams, default_scoring: str, inputs: FitInputs
    ) -> None:
        self._params = estimator_params
        self._fit_params = _adopt_fitted_distance(fit_params, inputs.X)._replace(n_neighbors=None)
        self._inputs = inputs
        scoring = estimator_params["scoring"]
        scorer = resolve_scorer(default_scoring if scoring is None else scoring, inputs.targets)
        self._requests = list_requests(self._fit_params)
        self._request_data = [self._encode_rows(request.distance) for request in self._requests]

        self._extends_k = estimator_params["n_neighbors"] is None
        self._tunes_distance = any(map(is_tuned, self._requests[0].distance))
        is_tuning = self._extends_k or self._tunes_distance or is_tuned(estimator_params["weights"])
        # A callable scorer is given all of y, so it cannot score a sample.
        allows_holdout = scorer is not None and is_tuning
        self._plan = ValidationPlan(inputs, self._request_data[0].rows, estimator_params, allows_holdout)
        self._validation = CrossValidation(estimator_params, scorer, inputs, self._plan)
        self._grid = make_grid(estimator_params, self._plan.eligible_count, self._plan.max_k)

    def run(self) -> GridSearchResult:
        total_count = None if self._tunes_distance else len(self._requests) * self._plan.test_row_count
        try:
            with show_progress(self._params["verbose"], total_count) as progress:
                candidates = self._score_candidates(progress)
        except ValueError:
            # If a value of X is the cause, this raises an error that names the caller's row index, not a fold's.
            for data in self._request_data:
                self._validate_rows(data)
            raise
        params = [candidate.params for candidate in candidates]
        scores = np.column_stack([candidate.scores for candidate in candidates])
        if self._plan.is_pooled:
            results = tabulate_pooled_scores(params, scores[0], scores[1])
        else:
            results = tabulate_fold_scores(params, scores)
        best_index = int(results["rank_test_score"].argmin())
        best = candidates[best_index]
        state = best.source.fitter.fit_all_rows(is_adjusted(best.params["weights"]))
        return GridSearchResult(state, make_cv_attributes(results, best_index, self._plan.split_count))

    def _encode_rows(self, request: Distance) -> TrainingData:
        distance = get_encoding_distance(request, self._fit_params)
        params = self._fit_params._replace(**distance._asdict())
        data = encode_training_data(self._inputs.X, params, self._inputs.targets)
        if 0 in data.rows.shape:
            self._validate_rows(data)
        return data

    def _validate_rows(self, data: TrainingData) -> None:
        """Raise the error of the base estimator, if it rejects the rows. Only building an index checks them."""
        data.build_state(self._inputs.targets, None, self._params["n_jobs"])

    def _select_sources(self) -> list[_CandidateSource]:
        """Return the best one or two variants of each combination of the caller's values."""
        plan, inputs, sources = self._plan, self._inputs, []
        has_many_folds = not plan.is_pooled and len(plan.folds or ()) > MAX_LEARNING_FOLDS
        allows_learning = plan.eligible_count >= MIN_LEARNING_ROWS and not has_many_folds
        tunes_weights = is_tuned(self._params["weights"])
        for request, data in zip(self._requests, self._request_data, strict=True):
            adjustments = AdjustmentFitter(data, inputs, plan, self._params["n_jobs"])
            fitters = [
                DistanceFitter(distance, data, self._fit_params, inputs, plan, adjustments)
                for distance in expand_request(request.distance, data, allows_learning)
            ]
            tries_adjustment = tunes_weights and allows_learning and should_try_adjustment(data, inputs.targets)
            weights = self._grid.weights + [ADJUSTED_WEIGHTS] * tries_adjustment
            weights_index, metric_index, scale_index = request.list_indices
            for index, is_adjusted_variant in self._select_variants(fitters, tries_adjustment):
                ranked_weights = {
                    rank: value for rank, value in enumerate(weights) if is_adjusted(value) == is_adjusted_variant
                }
                if ranked_weights:
                    ranks = (weights_index, metric_index, index, scale_index)
                    sources.append(_CandidateSource(fitters[index], ranks, ranked_weights))
        return sources

    def _select_variants(self, fitters: list[DistanceFitter], tries_adjustment: bool) -> list[Variant]:
        """Screening removes only what "tune" added, so the caller's weights are scored under each kept distance."""
        plan, indices = self._plan, list(range(len(fitters)))
        if (len(fitters) > 1 or tries_adjustment) and plan.screening_fold is not None:
            fold = plan.screening_fold
            variants = screen_variants(fitters, tries_adjustment, self._validation, fold, plan.row_weights)
            if tries_adjustment:
                return variants
            indices = [variant.fitter_index for variant in variants]
        return [Variant(index, value) for index in indices for value in (False, True)]

    def _score_candidates(self, progress: ProgressCallback | None) -> list[_ScoredCandidate]:
        """Return the candidates in the order of `cv_results_`."""
        candidates: list[_ScoredCandidate] = []
        for source in self._select_sources():
            is_counted = bool(candidates) and candidates[-1].source.fitter is source.fitter  # once for each distance
            candidates += self._score_source(source, self._grid.n_neighbors, None if is_counted else progress)
        while True:
            candidates.sort(key=lambda candidate: candidate.sort_key)
            best = candidates[rank_scores(np.array(list(map(self._get_mean_score, candidates)))).argmin()]
            if not self._extends_k:
                return candidates
            last_k = max(candidate.params["n_neighbors"] for candidate in candidates if candidate.source is best.source)
            output_count = self._inputs.targets.output_count
            k_values = extend_k_values(last_k, best.params["n_neighbors"], self._plan.max_k, output_count)
            if not k_values:
                return candidates
            candidates += self._score_source(best.source, k_values, None)

    def _get_mean_score(self, candidate: _ScoredCandidate) -> float:
        return float(candidate.scores[0] if self._plan.is_pooled else candidate.scores.mean())

    def _score_source(
        self, source: _CandidateSource, k_values: list[Any], progress: ProgressCallback | None
    ) -> list[_ScoredCandidate]:
        grid = Grid(k_values, list(source.weights.values()))
        table = self._validation.compute_scores(source.fitter, grid, progress)
        names = list(GRID_PARAM_NAMES)
        if not has_feature_weight_candidates(self._fit_params.feature_weights):
            names.remove("feature_weights")
        *leading_ranks, scale_rank = source.ranks
        combinations = product(enumerate(grid.n_neighbors), source.weights.items())
        candidates = []
        for ((k_index, k), (weights_index, weights)), scores in zip(combinations, table.T, strict=True):
            values = source.fitter.distance._asdict() | {"n_neighbors": k, "weights": weights}
            sort_key = (*leading_ranks, k if self._extends_k else k_index, scale_rank, weights_index)
            candidates.append(_ScoredCandidate(sort_key, source, {name: values[name] for name in names}, scores))
        return candidates


def _adopt_fitted_distance(params: FitParams, X: object) -> FitParams:
    """If `X` is a fitted estimator or tree, its distance is the only candidate."""
    state = X._fitted if isinstance(X, StateOwner) else None
    if state is None:
        return params
    if state.constraints is not None:
        raise ValueError("Cross-validation does not support an estimator with constraint columns. Pass groups instead.")
    metric = state.index.metric
    return params._replace(
        metric=metric.function or metric.name,
        metric_params=metric.params,
        scale=state.encoder.scale,
        feature_weights=None,
    )
