"""Neighbor search without targets."""

from collections.abc import Mapping
from typing import Self

from knn_fast._estimators.base import BaseNeighbors, KNeighborsMixin, RadiusNeighborsMixin
from knn_fast._estimators.docstrings import fill_docstring
from knn_fast._estimators.types import (
    Algorithm,
    CategoricalFeatures,
    ConstraintFeatures,
    FeatureWeights,
    IgnoreFeatures,
    MetricLike,
    MissingRule,
    NeighborCount,
    Scale,
    TableLike,
)
from knn_fast._utils.exports import set_public_module


class BaseUnsupervisedNeighbors(BaseNeighbors):
    """An estimator whose `fit` takes no targets."""

    @fill_docstring
    def fit(self, X: TableLike, y: object = None) -> Self:
        """Index the training rows.

        Parameters
        ----------
        {X}
        {y_ignored}

        Returns
        -------
        self
            The fitted estimator.
        """
        return self._fit(X)


@set_public_module
@fill_docstring
class NearestNeighbors(KNeighborsMixin, RadiusNeighborsMixin, BaseUnsupervisedNeighbors):
    """Find the k nearest training rows, or all training rows within a radius.

    Parameters
    ----------
    {n_neighbors}
    {radius}
    {max_distance}
    {constraints}
    {search}

    Attributes
    ----------
    {n_neighbors_}
    {fitted}

    Examples
    --------
    >>> NearestNeighbors(n_neighbors=2).fit([[0], [1], [9]]).kneighbors([[7]])
    (array([[2., 6.]]), array([[2, 1]]))
    """

    _format_name = "NearestNeighbors"

    def __init__(
        self,
        *,
        n_neighbors: NeighborCount = 5,
        radius: float = 1.0,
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
