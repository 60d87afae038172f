"""Regression by the weighted mean of the neighbors' target values."""

from collections.abc import Mapping
from functools import partial
from typing import Literal, Self, overload

from numpy.typing import ArrayLike

from knn_fast._estimators.base import BaseSupervisedNeighbors, KNeighborsMixin, RadiusNeighborsMixin
from knn_fast._estimators.docstrings import fill_docstring
from knn_fast._estimators.protocol import RegressorMixin
from knn_fast._estimators.types import (
    Algorithm,
    CategoricalFeatures,
    ConstraintFeatures,
    FeatureWeights,
    FloatOutput,
    IgnoreFeatures,
    MetricLike,
    MissingRule,
    NeighborCount,
    Scale,
    TableLike,
    TargetsLike,
    WeightsLike,
)
from knn_fast._learning.adjustment import ADJUSTED_WEIGHTS
from knn_fast._model.adjusted_vote import predict_adjusted
from knn_fast._model.state import FittedState
from knn_fast._prediction import MeanVote, RegressionTargets, compute_row_weights, encode_regression_targets
from knn_fast._search import SearchIndex
from knn_fast._utils.exports import set_public_module


class BaseNeighborsRegressor(BaseSupervisedNeighbors, RegressorMixin):
    """The methods that all regressors share."""

    @fill_docstring
    def fit(self, X: TableLike, y: TargetsLike, sample_weight: ArrayLike | None = None) -> Self:
        """Index the training rows.

        Parameters
        ----------
        {X}
        {y_values}
        {sample_weight}

        Returns
        -------
        self
            The fitted estimator.
        """
        targets = encode_regression_targets(y)
        return self._fit(X, targets, compute_row_weights(targets, sample_weight))

    @overload
    def predict(
        self, X: TableLike | None, return_std: Literal[False] = ..., *, row_mask: ArrayLike | None = ...
    ) -> FloatOutput: ...
    @overload
    def predict(
        self, X: TableLike | None, return_std: Literal[True], *, row_mask: ArrayLike | None = ...
    ) -> tuple[FloatOutput, FloatOutput]: ...
    @overload
    def predict(
        self, X: TableLike | None, return_std: bool, *, row_mask: ArrayLike | None = ...
    ) -> FloatOutput | tuple[FloatOutput, FloatOutput]: ...
    @fill_docstring
    def predict(
        self, X: TableLike | None, return_std: bool = False, *, row_mask: ArrayLike | None = None
    ) -> FloatOutput | tuple[FloatOutput, FloatOutput]:
        """Predict the weighted mean of the target values of each query's neighbors.

        Parameters
        ----------
        {queries}
        {return_std}
        {row_mask}

        Returns
        -------
        mean : float64 ndarray of shape (n_queries,) or (n_queries, n_outputs)
            The predictions.
        std : float64 ndarray of the same shape
            The standard deviations. Returned only if `return_std` is True.
        """
        predictor = self._make_predictor(self._get_state(), row_mask) if return_std else self._get_predictor(row_mask)
        vote = predictor.vote
        assert type(vote) is MeanVote
        if vote.weights == ADJUSTED_WEIGHTS:
            return vote.finalize_mean(predict_adjusted(predictor, X, "moments" if return_std else "means"))
        if not return_std:
            return predictor.predict(X)
        vote.needs_squares = True
        return vote.finalize_mean(predictor.search_and_reduce(X, partial(vote.compute_mean, return_std=True)))

    def _make_vote(self, state: FittedState[SearchIndex]) -> MeanVote:
        targets = state.targets
        assert type(targets) is RegressionTargets
        counts_infinite = state.index.metric.counts_infinite_distances
        return MeanVote(targets, state.row_weights, self._get_weights(), None, self.temperature, counts_infinite)


@set_public_module
@fill_docstring
class KNeighborsRegressor(KNeighborsMixin, BaseNeighborsRegressor):
    """Predict the mean target value of the k nearest training rows.

    The prediction for a query that has no neighbor is NaN, with a warning.

    Parameters
    ----------
    {n_neighbors}
    {weights}
    {include_ties}
    {max_distance}
    {constraints}
    {search}

    Attributes
    ----------
    {n_neighbors_}
    {fitted}

    Examples
    --------
    >>> KNeighborsRegressor(2).fit([[0], [1], [9]], [10, 20, 90]).predict([[0.4]], return_std=True)
    (array([15.]), array([5.]))
    """

    _format_name = "KNeighborsRegressor"

    def __init__(
        self,
        n_neighbors: NeighborCount = 5,
        *,
        weights: WeightsLike = "uniform",
        temperature: float = 1.0,
        include_ties: bool = True,
        max_distance: float | None = None,
        require_equal: ConstraintFeatures = None,
        require_different: ConstraintFeatures = None,
        require_earlier: ConstraintFeatures = None,
        algorithm: Algorithm = "auto",
        leaf_size: int = 30,
        metric: MetricLike = "minkowski",
        p: float | None = 2,
        metric_params: Mapping[str, object] | None = None,
        scale: Scale = "auto",
        missing: MissingRule = "expected",
        categorical_features: CategoricalFeatures = "from_dtype",
        ignore_features: IgnoreFeatures = None,
        feature_weights: FeatureWeights = None,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self._set_init_params(locals())


@set_public_module
@fill_docstring
class RadiusNeighborsRegressor(RadiusNeighborsMixin, BaseNeighborsRegressor):
    """Predict the mean target value of all training rows within a radius.

    The prediction for a query that has no neighbor is NaN, with a warning.

    Parameters
    ----------
    {radius}
    {weights}
    {constraints}
    {search}

    Attributes
    ----------
    {fitted}

    Examples
    --------
    >>> RadiusNeighborsRegressor(2).fit([[0], [1], [9]], [10, 20, 90]).predict([[0.4]])
    array([15.])
    """

    _format_name = "RadiusNeighborsRegressor"

    def __init__(
        self,
        radius: float = 1.0,
        *,
        weights: WeightsLike = "uniform",
        temperature: float = 1.0,
        require_equal: ConstraintFeatures = None,
        require_different: ConstraintFeatures = None,
        require_earlier: ConstraintFeatures = None,
        algorithm: Algorithm = "auto",
        leaf_size: int = 30,
        metric: MetricLike = "minkowski",
        p: float | None = 2,
        metric_params: Mapping[str, object] | None = None,
        scale: Scale = "auto",
        missing: MissingRule = "expected",
        categorical_features: CategoricalFeatures = "from_dtype",
        ignore_features: IgnoreFeatures = None,
        feature_weights: FeatureWeights = None,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self._set_init_params(locals())

    def _make_vote(self, state: FittedState[SearchIndex]) -> MeanVote:
        vote = super()._make_vote(state)
        vote.radius = self.radius
        return vote
