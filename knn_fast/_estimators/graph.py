"""Sparse neighbor graphs, as transformers and as functions."""

from collections.abc import Collection, Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from knn_fast._estimators.base import BaseNeighbors, KNeighborsMixin, RadiusNeighborsMixin
from knn_fast._estimators.docstrings import make_docstring_filler
from knn_fast._estimators.outputs import to_sparse_graph, validate_graph_mode
from knn_fast._estimators.params import add_max_distance
from knn_fast._estimators.transformer import TransformerMixin, validate_input_features
from knn_fast._estimators.types import (
    Algorithm,
    CategoricalFeatures,
    ConstraintFeatures,
    FeatureWeights,
    GraphMode,
    IgnoreFeatures,
    MetricLike,
    MissingRule,
    NeighborCount,
    ObjectOutput,
    Scale,
    TableLike,
)
from knn_fast._estimators.unsupervised import BaseUnsupervisedNeighbors, NearestNeighbors
from knn_fast._model.state import FittedState, resolve_n_neighbors
from knn_fast._search import SearchIndex, SearchParams, make_knn_params, make_radius_params
from knn_fast._typing import CsrMatrix
from knn_fast._utils.exports import set_public_module

type IncludeSelf = bool | Literal["auto"]

fill_docstring = make_docstring_filler(
    {
        "graph_rows": """\
X : table of shape (n_samples, n_features), or a fitted estimator
    The rows, which are the nodes of the graph.""",
        "graph_params": """\
{graph_mode}
{metric}
include_self : bool or "auto", default=False
    Whether a row may be its own neighbor. "auto" is True in "connectivity" mode, else False.
{n_jobs}""",
    }
)


class BaseGraphTransformer(BaseUnsupervisedNeighbors, TransformerMixin):
    """The methods that both transformers share."""

    mode: GraphMode

    @fill_docstring
    def transform(self, X: TableLike | None, *, row_mask: ArrayLike | None = None) -> CsrMatrix:
        """Compute the sparse graph from each query to its neighbors. Requires SciPy.

        Parameters
        ----------
        {queries}
        {row_mask}

        Returns
        -------
        CSR matrix of shape (n_queries, n_samples_fit_)
            The entries of each row are stored in order of distance. A distance of 0 is an explicit zero.
        """
        container = self._get_output_container()
        if container != "default":
            raise ValueError(
                f"The transformer outputs a scipy sparse matrix. Try to set the transformer output to a dense array "
                f"or disable {container.capitalize()} output with set_output(transform='default')."
            )
        validate_graph_mode(self.mode)
        state = self._get_state()
        return to_sparse_graph(self._make_predictor(state, row_mask).search(X), state.index.row_count, self.mode)

    @fill_docstring
    def fit_transform(self, X: TableLike, y: object = None) -> CsrMatrix:
        """Index the training rows and compute their graph, in which each row is its own neighbor.

        Parameters
        ----------
        {X}
        {y_ignored}

        Returns
        -------
        CSR matrix of shape (n_samples, n_samples)
            The result of ``fit(X).transform(X)``.
        """
        return self.fit(X).transform(X)

    def get_feature_names_out(self, input_features: Collection[str] | None = None) -> ObjectOutput:
        """Get the names of the graph's columns.

        Parameters
        ----------
        input_features : array-like of str, optional
            Only validated against the columns seen by `fit`.

        Returns
        -------
        object ndarray of shape (n_samples_fit_,)
            The class name in lower case, followed by the row id.
        """
        validate_input_features(input_features, self._get_state().encoder.layout)
        prefix = type(self).__name__.lower()
        return np.array([f"{prefix}{row_id}" for row_id in range(self.n_samples_fit_)], object)


@set_public_module
@fill_docstring
class KNeighborsTransformer(KNeighborsMixin, BaseGraphTransformer):
    """Transform rows into the graph of their k nearest training rows, for estimators that accept "precomputed".

    In "distance" mode each query gets k + 1 neighbors, because a training row is its own nearest neighbor.

    Parameters
    ----------
    {mode}
    {n_neighbors}
    {max_distance}
    {constraints}
    {search}

    Attributes
    ----------
    {n_neighbors_}
    {fitted}

    Examples
    --------
    >>> KNeighborsTransformer(n_neighbors=1).fit_transform([[0], [1], [9]]).toarray().tolist()
    [[0.0, 1.0, 0.0], [1.0, 0.0, 0.0], [0.0, 8.0, 0.0]]
    """

    _format_name = "KNeighborsTransformer"

    def __init__(
        self,
        *,
        mode: GraphMode = "distance",
        n_neighbors: NeighborCount = 5,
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

    def _make_search_params(self, state: FittedState[SearchIndex]) -> SearchParams:
        params = super()._make_search_params(state)
        assert params.k is not None
        return params._replace(k=params.k + 1) if self.mode == "distance" else params


@set_public_module
@fill_docstring
class RadiusNeighborsTransformer(RadiusNeighborsMixin, BaseGraphTransformer):
    """Transform rows into the graph of the training rows within a radius, for estimators that accept "precomputed".

    Parameters
    ----------
    {mode}
    {radius}
    {constraints}
    {search}

    Attributes
    ----------
    {fitted}

    Examples
    --------
    >>> RadiusNeighborsTransformer(radius=2).fit_transform([[0], [1], [9]]).toarray().tolist()
    [[0.0, 1.0, 0.0], [1.0, 0.0, 0.0], [0.0, 0.0, 0.0]]
    """

    _format_name = "RadiusNeighborsTransformer"

    def __init__(
        self,
        *,
        mode: GraphMode = "distance",
        radius: float = 1.0,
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
def kneighbors_graph(
    X: TableLike,
    n_neighbors: NeighborCount,
    *,
    mode: GraphMode = "connectivity",
    metric: MetricLike = "minkowski",
    p: float | None = 2,
    metric_params: Mapping[str, object] | None = None,
    include_self: IncludeSelf = False,
    n_jobs: int | None = None,
) -> CsrMatrix:
    """Compute the sparse graph from each row of `X` to its k nearest rows. Requires SciPy.

    Parameters
    ----------
    {graph_rows}
    n_neighbors : int or "sqrt"
        The number of neighbors of each row, k.
    {graph_params}

    Returns
    -------
    CSR matrix of shape (n_samples, n_samples)
        The entries of each row are stored in order of distance.
    """
    _validate_graph_params(mode, include_self)
    estimator = _get_fitted_estimator(X, n_jobs, metric=metric, p=p, metric_params=metric_params)
    k = resolve_n_neighbors(n_neighbors, estimator._get_state().index.eligible_count)
    params = add_max_distance(make_knn_params(k), getattr(estimator, "max_distance", None))
    return _compute_training_graph(estimator, params, mode, include_self)


@set_public_module
@fill_docstring
def radius_neighbors_graph(
    X: TableLike,
    radius: float,
    *,
    mode: GraphMode = "connectivity",
    metric: MetricLike = "minkowski",
    p: float | None = 2,
    metric_params: Mapping[str, object] | None = None,
    include_self: IncludeSelf = False,
    n_jobs: int | None = None,
) -> CsrMatrix:
    """Compute the sparse graph from each row of `X` to the rows within a radius. Requires SciPy.

    Parameters
    ----------
    {graph_rows}
    radius : float
        The maximum distance of a neighbor, inclusive.
    {graph_params}

    Returns
    -------
    CSR matrix of shape (n_samples, n_samples)
        The entries of each row are stored in order of distance.
    """
    _validate_graph_params(mode, include_self)
    estimator = _get_fitted_estimator(X, n_jobs, metric=metric, p=p, metric_params=metric_params)
    return _compute_training_graph(estimator, make_radius_params(radius), mode, include_self)


def _validate_graph_params(mode: object, include_self: object) -> None:
    validate_graph_mode(mode)
    if include_self not in (True, False, "auto"):
        raise ValueError(f'include_self must be True, False or "auto", not {include_self!r}.')


def _get_fitted_estimator(X: TableLike, n_jobs: int | None, **metric_arguments: Any) -> BaseNeighbors:
    """Fit an estimator to `X`. If `X` is already an estimator, it must have the given metric arguments."""
    if not isinstance(X, BaseNeighbors):
        return NearestNeighbors(n_jobs=n_jobs, **metric_arguments).fit(X)
    for name, value in metric_arguments.items():
        estimator_value = getattr(X, name)
        if value is not estimator_value and value != estimator_value:
            raise ValueError(f"Got {name}={value!r}, but the estimator has {name}={estimator_value!r}.")
    return X


def _compute_training_graph(
    estimator: BaseNeighbors, search_params: SearchParams, mode: GraphMode, include_self: IncludeSelf
) -> CsrMatrix:
    if include_self == "auto":
        include_self = mode == "connectivity"
    predictor = estimator._make_searcher(search_params)
    index, constraints = predictor.state.index, predictor.state.constraints
    queries = index.get_rows() if include_self else None
    if constraints is not None:
        predictor.search_params = constraints.restrict_search(
            search_params, constraints.columns if include_self else None
        )
    return to_sparse_graph(predictor.search_encoded(queries), index.row_count, mode)
