"""The base classes of the neighbors estimators: fitting, saving, and search by k or by radius."""

import warnings
from collections.abc import Hashable, Mapping
from typing import Any, ClassVar, Literal, Self, overload

import numpy as np
from numpy.typing import ArrayLike

from knn_fast._estimators.docstrings import fill_docstring
from knn_fast._estimators.inspection import InspectionMixin
from knn_fast._estimators.outputs import split_by_query, to_sparse_graph, validate_graph_mode, validate_sort_results
from knn_fast._estimators.params import add_max_distance, get_knn_params, validate_params
from knn_fast._estimators.persistable import Persistable
from knn_fast._estimators.protocol import BaseEstimator
from knn_fast._estimators.types import (
    Algorithm,
    CategoricalFeatures,
    ConstraintFeatures,
    FeatureWeights,
    FloatOutput,
    GraphMode,
    IgnoreFeatures,
    IntOutput,
    MetricLike,
    MissingRule,
    NeighborCount,
    ObjectOutput,
    Scale,
    TableLike,
    WeightsLike,
)
from knn_fast._estimators.updatable import UpdatableMixin
from knn_fast._kernels import reduction
from knn_fast._learning.adjustment import ADJUSTED_WEIGHTS
from knn_fast._model.constraints import add_row_mask
from knn_fast._model.predictor import Predictor
from knn_fast._model.predictor_cache import Settings
from knn_fast._model.state import FitParams, FittedState, fit_state, get_input_weights, resolve_n_neighbors
from knn_fast._prediction import Targets, Vote, Weights, enable_tie_sums
from knn_fast._preprocessing.constraint_columns import list_constraint_features
from knn_fast._search import SearchIndex, SearchParams, make_knn_params, make_radius_params
from knn_fast._typing import CsrMatrix, Float64Array
from knn_fast._utils.sklearn_compat import unwrap_metric
from knn_fast._utils.validation import is_one_of, validate_param
lazy from knn_fast._model.explanation import Explanation, explain_predictions
lazy from knn_fast._persistence.archive import Document
lazy from knn_fast._persistence.state_format import deserialize_state
lazy from knn_fast._prediction.infinite_distances import defer_ties_to_vote


class BaseNeighbors(BaseEstimator, Persistable, InspectionMixin, UpdatableMixin):
    """An estimator that holds a `FittedState`.

    `fit` reads the parameters that determine the index. Each query reads the others, such as `n_neighbors`.
    """

    _grid_param_names: ClassVar[tuple[str, ...]] = ()
    """The parameters that may hold a list of candidates, which `_validate_params` therefore skips."""

    algorithm: Algorithm
    leaf_size: int
    metric: MetricLike
    p: float | None
    metric_params: Mapping[str, object] | None
    scale: Scale
    missing: MissingRule
    categorical_features: CategoricalFeatures
    ignore_features: IgnoreFeatures
    feature_weights: FeatureWeights
    require_equal: ConstraintFeatures = None
    require_different: ConstraintFeatures = None
    require_earlier: ConstraintFeatures = None
    n_jobs: int | None
    verbose: bool

    n_features_in_: int
    feature_names_in_: ObjectOutput
    n_samples_fit_: int
    algorithm_: Literal["brute", "kd_tree", "ball_tree"]
    effective_metric_: MetricLike
    effective_metric_params_: dict[str, object]

    @property
    def feature_weights_(self) -> FloatOutput:
        """The weight of each column, given or learned. It is 0 for a column that is not part of the distance."""
        return get_input_weights(self._get_state().encoder)

    @property
    def ignored_features_(self) -> list[str | int]:
        """The names of the ignored columns, or their positions if the training table had no names."""
        return self._get_state().encoder.layout.list_ignored_labels()

    def __sklearn_is_fitted__(self) -> bool:
        return self._fitted is not None

    @classmethod
    def _validate_params(cls, params: Mapping[str, object]) -> None:
        if cls._grid_param_names:
            params = {name: value for name, value in params.items() if name not in cls._grid_param_names}
        validate_params(params)

    def _get_fit_params(self) -> FitParams:
        return FitParams(
            metric=self.metric,
            p=self.p,
            metric_params=self.metric_params,
            algorithm=self.algorithm,
            n_jobs=self.n_jobs,
            n_neighbors=getattr(self, "n_neighbors", None),
            scale=self.scale,
            missing=self.missing,
            categorical_features=self.categorical_features,
            ignore_features=self.ignore_features,
            feature_weights=self.feature_weights,
            constraint_features=list_constraint_features(vars(self)),
            adjusts_targets=is_one_of(getattr(self, "weights", None), (ADJUSTED_WEIGHTS,)),
        )

    def _fit(self, X: TableLike, targets: Targets | None = None, row_weights: Float64Array | None = None) -> Self:
        self._validate_params(vars(self))
        if self.p is not None and isinstance(self.metric_params, dict) and "p" in self.metric_params:
            message = "Parameter p is found in metric_params, so the constructor's p is ignored."
            warnings.warn(message, SyntaxWarning, stacklevel=3)
        return self._set_state(fit_state(X, self._get_fit_params(), targets, row_weights))

    def _set_state(self, state: FittedState) -> Self:
        """Install `state` and its public attributes. If this raises, the estimator is unchanged."""
        attributes = self._get_fitted_attributes(state)
        vars(self).pop("feature_names_in_", None)
        vars(self).update(attributes, _fitted=state)
        return self

    def _get_fitted_attributes(self, state: FittedState[SearchIndex]) -> dict[str, object]:
        layout, index, metric = state.encoder.layout, state.index, state.index.metric
        attributes: dict[str, object] = {
            "n_features_in_": layout.input_count,
            "n_samples_fit_": index.row_count,
            "algorithm_": index.algorithm,
            "effective_metric_": metric.name if metric.function is None else metric.function,
            "effective_metric_params_": dict(metric.params),
        }
        if layout.input_names is not None:
            attributes["feature_names_in_"] = np.array(layout.input_names, object)
        return attributes

    def _make_search_params(self, state: FittedState[SearchIndex]) -> SearchParams:
        """Return the search that `predict` or `transform` runs."""
        raise NotImplementedError

    def _get_search_settings(self) -> Settings:
        """Return every attribute that a predictor's search depends on."""
        raise NotImplementedError

    def _is_cacheable(self, search_settings: Settings) -> bool:
        """Return whether the settings are still current, and none of them can change in place, as an array can."""
        is_current = reduction.are_items_identical(search_settings, self._get_search_settings())
        return is_current and all(isinstance(value, Hashable) for value in search_settings)

    def _make_vote(self, state: FittedState[SearchIndex]) -> Vote | None:
        return None

    def _make_predictor[IndexT: SearchIndex](
        self, state: FittedState[IndexT], row_mask: ArrayLike | None = None
    ) -> Predictor[IndexT]:
        search_params, vote = self._make_search_params(state), self._make_vote(state)
        if vote is not None and search_params.include_ties:
            if vote.counts_infinite_distances:
                search_params = defer_ties_to_vote(search_params, vote)
            else:
                enable_tie_sums(vote, state.index.metric)
        if row_mask is not None:
            search_params = add_row_mask(search_params, row_mask, state.index.row_count)
        return Predictor(state, search_params, vote, self.n_jobs, self.verbose, type(self).__name__)

    def _make_searcher(
        self, search_params: SearchParams, row_mask: ArrayLike | None = None, state: FittedState | None = None
    ) -> Predictor:
        """Return a predictor without a vote, for a search whose parameters the caller chose."""
        state = state or self._get_state()
        if row_mask is not None:
            search_params = add_row_mask(search_params, row_mask, state.index.row_count)
        return Predictor(state, search_params, None, self.n_jobs, self.verbose, type(self).__name__)

    def _get_saved_params(self) -> dict[str, Any]:
        params = self.get_params(deep=False)
        params["metric"], params["metric_params"] = unwrap_metric(params["metric"], params["metric_params"])
        self._validate_params(params)  # set_params validates no values
        return params

    @classmethod
    def _read_n_neighbors(cls, document: Document) -> object:
        """Return the `n_neighbors` for which the index of a saved model is planned."""
        return document["options"].get("n_neighbors")

    @classmethod
    def _from_document(cls, document: Document) -> Self:
        params = document["options"]
        cls._validate_params(params)
        state = deserialize_state(document, cls._estimator_kind, params["n_jobs"], cls._read_n_neighbors(document))
        # set_params may have changed the parameters after the fit. They are set last, so that they affect no
        # fitted attribute.
        estimator = cls()._set_state(state)
        cls.__init__(estimator, **params)
        return estimator


class BaseSupervisedNeighbors(BaseNeighbors):
    """An estimator that predicts by a vote of each query's neighbors."""

    weights: WeightsLike
    temperature: float

    def _get_weights(self) -> Weights:
        """Return the `weights` in use."""
        return self.weights

    def _get_vote_settings(self) -> Settings:
        """Return every attribute that `_make_vote` reads, other than those of the search."""
        return self._get_weights(), self.temperature

    def _get_predictor(self, row_mask: ArrayLike | None) -> Predictor:
        """Return a predictor that may be shared, and so must not be modified."""
        state = self._fitted or self._get_state()  # saves a fitted model the call
        if row_mask is not None:
            return self._make_predictor(state, row_mask)
        search_settings, vote_settings = self._get_search_settings(), self._get_vote_settings()
        settings = search_settings + vote_settings
        entry: tuple[Settings, Predictor] = state.predictor_cache.vote_entry
        cached_settings, predictor = entry
        if reduction.are_items_identical(settings, cached_settings):
            return predictor
        predictor = self._make_predictor(state).prepare_for_reuse()
        is_vote_current = reduction.are_items_identical(vote_settings, self._get_vote_settings())
        if is_vote_current and self._is_cacheable(search_settings):  # another thread may have set a parameter
            state.predictor_cache.vote_entry = settings, predictor
        return predictor

    def _get_displayed_settings(self) -> dict[str, object]:
        return super()._get_displayed_settings() | {"weights": self._get_weights()}

    @fill_docstring
    def explain(self, X: TableLike | None, *, row_mask: ArrayLike | None = None) -> Explanation:
        """Report the neighbors that determine each prediction.

        Parameters
        ----------
        {queries}
        {row_mask}

        Returns
        -------
        Explanation
            Print it, or call its ``to_frame()``. It has `predictions`, with one entry for each query, and `queries`,
            `rows`, `labels`, `distances`, `vote_shares` and `column_shares`, with one for each neighbor that voted.
        """
        return explain_predictions(self._make_predictor(self._get_state(), row_mask).bind_constraints(X), X)


class KNeighborsMixin(BaseNeighbors):
    """Search for the k nearest training rows."""

    n_neighbors: NeighborCount
    max_distance: float | None = None
    include_ties: bool = False

    @property
    def n_neighbors_(self) -> int:
        """The effective number of neighbors: `n_neighbors`, with "sqrt" resolved."""
        eligible_count = self._get_state().index.eligible_count
        return resolve_n_neighbors(self._get_n_neighbors(), eligible_count)

    def _get_n_neighbors(self) -> NeighborCount:
        """Return the `n_neighbors` in use. The estimator is fitted when this is called."""
        return self.n_neighbors

    def _get_displayed_settings(self) -> dict[str, object]:
        return super()._get_displayed_settings() | {"n_neighbors": self.n_neighbors_}

    def _make_search_params(self, state: FittedState[SearchIndex]) -> SearchParams:
        k = self._get_n_neighbors()
        if type(k) is not int:
            validate_param("n_neighbors", k)
            k = resolve_n_neighbors(k, state.index.eligible_count)
        params = get_knn_params(k, self.include_ties)
        return params if self.max_distance is None else add_max_distance(params, self.max_distance)

    def _get_search_settings(self) -> Settings:
        return type(self), self._get_n_neighbors(), self.include_ties, self.max_distance, self.n_jobs, self.verbose

    def _get_nearest_searcher(self, n_neighbors: NeighborCount | None) -> Predictor:
        """Return the predictor of `kneighbors` with no `max_distance` or `row_mask` argument. It may be shared."""
        state = self._get_state()
        search_settings = self._get_search_settings()
        settings = (*search_settings, n_neighbors)
        entry: tuple[Settings, Predictor] = state.predictor_cache.search_entry
        cached_settings, searcher = entry
        if reduction.are_items_identical(settings, cached_settings):
            return searcher
        searcher = self._make_nearest_searcher(state, n_neighbors, None, None, pads_result=True).prepare_for_reuse()
        if self._is_cacheable(search_settings):
            state.predictor_cache.search_entry = settings, searcher
        return searcher

    def _make_nearest_searcher(
        self,
        state: FittedState,
        n_neighbors: NeighborCount | None,
        max_distance: ArrayLike | None,
        row_mask: ArrayLike | None,
        pads_result: bool,
    ) -> Predictor:
        eligible_count = state.index.eligible_count
        k = resolve_n_neighbors(self._get_n_neighbors() if n_neighbors is None else n_neighbors, eligible_count)
        params = make_knn_params(k)._replace(pads_result=pads_result)
        params = add_max_distance(params, self.max_distance if max_distance is None else max_distance)
        return self._make_searcher(params, row_mask, state)

    @overload
    def kneighbors(
        self,
        X: TableLike | None = ...,
        n_neighbors: NeighborCount | None = ...,
        return_distance: Literal[True] = ...,
        *,
        max_distance: ArrayLike | None = ...,
        row_mask: ArrayLike | None = ...,
    ) -> tuple[FloatOutput, IntOutput]: ...
    @overload
    def kneighbors(
        self,
        X: TableLike | None = ...,
        n_neighbors: NeighborCount | None = ...,
        *,
        return_distance: Literal[False],
        max_distance: ArrayLike | None = ...,
        row_mask: ArrayLike | None = ...,
    ) -> IntOutput: ...
    @overload
    def kneighbors(
        self,
        X: TableLike | None,
        n_neighbors: NeighborCount | None,
        return_distance: Literal[False],
        *,
        max_distance: ArrayLike | None = ...,
        row_mask: ArrayLike | None = ...,
    ) -> IntOutput: ...
    @overload
    def kneighbors(
        self,
        X: TableLike | None = ...,
        n_neighbors: NeighborCount | None = ...,
        return_distance: bool = ...,
        *,
        max_distance: ArrayLike | None = ...,
        row_mask: ArrayLike | None = ...,
    ) -> tuple[FloatOutput, IntOutput] | IntOutput: ...
    @fill_docstring
    def kneighbors(
        self,
        X: TableLike | None = None,
        n_neighbors: NeighborCount | None = None,
        return_distance: bool = True,
        *,
        max_distance: ArrayLike | None = None,
        row_mask: ArrayLike | None = None,
    ) -> tuple[FloatOutput, IntOutput] | IntOutput:
        """Find the k nearest training rows of each query, ordered by (distance, row id).

        A query with fewer than k qualifying rows is padded with row id -1 and an infinite distance.

        Parameters
        ----------
        {queries}
        {kneighbors_params}
        {query_max_distance}
        {row_mask}

        Returns
        -------
        distances : float64 ndarray of shape (n_queries, k)
            The distances. Returned only if `return_distance` is True.
        row_ids : int64 ndarray of shape (n_queries, k)
            The neighbors' indices in the training data.
        """
        if max_distance is None and row_mask is None:
            searcher = self._get_nearest_searcher(n_neighbors)
        else:
            searcher = self._make_nearest_searcher(
                self._get_state(), n_neighbors, max_distance, row_mask, pads_result=True
            )
        result = searcher.search(X)
        return (result.distances, result.row_ids) if return_distance else result.row_ids

    @fill_docstring
    def kneighbors_graph(
        self,
        X: TableLike | None = None,
        n_neighbors: NeighborCount | None = None,
        mode: GraphMode = "connectivity",
        *,
        max_distance: ArrayLike | None = None,
        row_mask: ArrayLike | None = None,
    ) -> CsrMatrix:
        """Compute the sparse graph from each query to its k nearest training rows. Requires SciPy.

        Parameters
        ----------
        {queries}
        {query_n_neighbors}
        {graph_mode}
        {query_max_distance}
        {row_mask}

        Returns
        -------
        CSR matrix of shape (n_queries, n_samples_fit_)
            The entries of each row are stored in order of distance.
        """
        validate_graph_mode(mode)
        searcher = self._make_nearest_searcher(
            self._get_state(), n_neighbors, max_distance, row_mask, pads_result=False
        )
        return to_sparse_graph(searcher.search(X), searcher.state.index.row_count, mode)


class RadiusNeighborsMixin(BaseNeighbors):
    """Search for all training rows within a radius."""

    radius: float

    def _get_displayed_settings(self) -> dict[str, object]:
        return super()._get_displayed_settings() | {"radius": self.radius}

    def _make_search_params(self, state: FittedState[SearchIndex]) -> SearchParams:
        return make_radius_params(self.radius)

    def _get_search_settings(self) -> Settings:
        return type(self), self.radius, self.n_jobs, self.verbose

    def _make_radius_searcher(self, radius: ArrayLike | None, row_mask: ArrayLike | None) -> Predictor:
        return self._make_searcher(make_radius_params(self.radius if radius is None else radius), row_mask)

    @overload
    def radius_neighbors(
        self,
        X: TableLike | None = ...,
        radius: ArrayLike | None = ...,
        return_distance: Literal[True] = ...,
        sort_results: bool = ...,
        *,
        row_mask: ArrayLike | None = ...,
    ) -> tuple[ObjectOutput, ObjectOutput]: ...
    @overload
    def radius_neighbors(
        self,
        X: TableLike | None = ...,
        radius: ArrayLike | None = ...,
        *,
        return_distance: Literal[False],
        sort_results: bool = ...,
        row_mask: ArrayLike | None = ...,
    ) -> ObjectOutput: ...
    @overload
    def radius_neighbors(
        self,
        X: TableLike | None = ...,
        radius: ArrayLike | None = ...,
        return_distance: bool = ...,
        sort_results: bool = ...,
        *,
        row_mask: ArrayLike | None = ...,
    ) -> tuple[ObjectOutput, ObjectOutput] | ObjectOutput: ...
    @fill_docstring
    def radius_neighbors(
        self,
        X: TableLike | None = None,
        radius: ArrayLike | None = None,
        return_distance: bool = True,
        sort_results: bool = False,
        *,
        row_mask: ArrayLike | None = None,
    ) -> tuple[ObjectOutput, ObjectOutput] | ObjectOutput:
        """Find the training rows within a radius of each query, ordered by (distance, row id).

        Parameters
        ----------
        {queries}
        {query_radius}
        {return_distance}
        sort_results : bool, default=False
            Results are always sorted. As in scikit-learn, True requires `return_distance`.
        {row_mask}

        Returns
        -------
        distances : object ndarray of shape (n_queries,)
            A float64 array for each query. Returned only if `return_distance` is True.
        row_ids : object ndarray of shape (n_queries,)
            An int64 array for each query, of its neighbors' indices in the training data.
        """
        validate_sort_results(sort_results, return_distance)
        result = self._make_radius_searcher(radius, row_mask).search(X).to_ragged()
        row_ids = split_by_query(result.row_ids, result.query_offsets)
        return (split_by_query(result.distances, result.query_offsets), row_ids) if return_distance else row_ids

    @fill_docstring
    def radius_neighbors_graph(
        self,
        X: TableLike | None = None,
        radius: ArrayLike | None = None,
        mode: GraphMode = "connectivity",
        sort_results: bool = False,
        *,
        row_mask: ArrayLike | None = None,
    ) -> CsrMatrix:
        """Compute the sparse graph from each query to the training rows within a radius. Requires SciPy.

        Parameters
        ----------
        {queries}
        {query_radius}
        {graph_mode}
        sort_results : bool, default=False
            Accepted for compatibility with scikit-learn. Results are always sorted.
        {row_mask}

        Returns
        -------
        CSR matrix of shape (n_queries, n_samples_fit_)
            The entries of each row are stored in order of distance.
        """
        validate_graph_mode(mode)
        searcher = self._make_radius_searcher(radius, row_mask)
        return to_sparse_graph(searcher.search(X), searcher.state.index.row_count, mode)
