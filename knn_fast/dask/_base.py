"""The base class of the Dask estimators: fitting, conversion to and from memory, and submission of queries."""

from collections.abc import Callable
from dataclasses import replace
from math import inf
from typing import Any, Concatenate, Literal, Never, Self, overload

import dask
import dask.array as da

from knn_fast._estimators.access import (
    get_fit_params,
    get_fitted_attributes,
    get_fitted_state,
    make_predictor,
    set_fitted_state,
)
from knn_fast._estimators.base import KNeighborsMixin
from knn_fast._estimators.docstrings import make_docstring_filler
from knn_fast._estimators.params import add_max_distance, validate_params
from knn_fast._estimators.protocol import BaseEstimator
from knn_fast._estimators.types import FloatOutput, NeighborCount, ObjectOutput, TableLike, TargetsLike
from knn_fast._learning.adjustment import ADJUSTED_WEIGHTS
from knn_fast._model.adjusted_vote import VoteOutput, get_adjustment
from knn_fast._model.column_report import ColumnReport
from knn_fast._model.state import get_input_weights, resolve_n_neighbors
from knn_fast._persistence.migration import get_missing_params
from knn_fast._persistence.pickle_format import from_pickle_document, to_pickle_document
from knn_fast._prediction import ClassVote
from knn_fast._search import SearchParams, SearchResult, make_knn_params, validate_search_params
from knn_fast._typing import Array, FilePath
from knn_fast._utils.sklearn_compat import make_not_fitted_error
from knn_fast._utils.validation import is_one_of, validate_param
from knn_fast.dask._fit import Supervision, fit_sharded_model
from knn_fast.dask._graph import Arrays, to_dask_arrays
from knn_fast.dask._inputs import split_into_partitions
from knn_fast.dask._query import NO_ROW_IDS, PartitionQuery, Reduction
from knn_fast.dask._replicated import ReplicatedModel
from knn_fast.dask._sharded import ShardedModel

type ArrayPair = tuple[da.Array, da.Array]

_UPDATE_ERROR = "A Dask estimator does not support {}. Update its to_local(), and pass that to from_local."

fill_docstring = make_docstring_filler(
    {
        "dask_params": """\
`n_jobs` is the number of threads inside each task. `verbose` has no effect: use Dask's progress bars.""",
        "X": """\
X : Dask array, Dask data frame or table in memory
    The training rows. A Dask collection is sharded over the workers. Any other table is replicated to each worker.""",
        "y": """\
y : Dask collection or array-like, of shape (n_samples,) or (n_samples, n_outputs)
    The targets. They are matched to the rows by position, and may be partitioned in any way.""",
        "score_params": """\
{queries}
y : Dask collection or array-like, of shape (n_queries,) or (n_queries, n_outputs)
    The true targets. They are matched to the queries by position, and are collected in this process.
sample_weight : Dask collection or array-like, of shape (n_queries,), optional
    The weight of each query in the score.""",
        "queries": """\
X : Dask array, Dask data frame, table in memory or None
    The queries. If None, each training row is a query and is excluded from its own neighbors.""",
    }
)

type Constructor[**P] = Callable[Concatenate[Any, P], None]


def use_constructor[**P](constructor: Constructor[P]) -> Callable[[Callable[..., None]], Constructor[P]]:
    """Replace the decorated `__init__`. Type checkers follow this, but not the assignment ``__init__ = ...``."""
    return lambda _: constructor


class DaskNeighbors[LocalT: KNeighborsMixin](BaseEstimator):
    """An estimator whose training rows are replicated or sharded, and whose queries return lazy Dask arrays."""

    _local_class: type[LocalT]
    _source: ReplicatedModel | ShardedModel | None = None

    n_neighbors: NeighborCount
    max_distance: float | None
    n_jobs: int | None

    n_features_in_: int
    feature_names_in_: ObjectOutput
    n_samples_fit_: int

    @classmethod
    def from_local(cls, model: KNeighborsMixin) -> Self:
        """Use a model that was fitted in memory, or loaded from a file, on Dask collections.

        Parameters
        ----------
        model : estimator
            A fitted `knn_fast` estimator with this class's name, or its cross-validated form.

        Returns
        -------
        estimator
            A fitted estimator that shares the model's index.
        """
        model = getattr(model, "best_estimator_", model)
        local_class = cls._local_class
        if not isinstance(model, local_class):
            raise TypeError(f"Expected a knn_fast.{local_class.__name__}, not a {type(model).__name__}.")
        return cls(**model.get_params(deep=False))._set_source(ReplicatedModel(get_fitted_state(model)))

    def to_local(self) -> LocalT:
        """Return the equivalent in-memory estimator. Shards are collected, so they must fit in memory.

        Returns
        -------
        estimator
            A fitted `knn_fast` estimator with this class's name.
        """
        return set_fitted_state(self._make_local_estimator(), self._get_source().collect_state())

    @fill_docstring
    def save(self, path: FilePath) -> None:
        """Write `to_local()` to one file, for `knn_fast.load`.

        Parameters
        ----------
        {path}
        """
        self.to_local().save(path)

    def add_rows(self, X: TableLike, y: TargetsLike | None = None, sample_weight: object = None) -> Never:
        """Raise NotImplementedError. Update `to_local()`, and pass it to `from_local`."""
        raise NotImplementedError(_UPDATE_ERROR.format("add_rows"))

    def remove_rows(self, row_ids: object) -> Never:
        """Raise NotImplementedError. Update `to_local()`, and pass it to `from_local`."""
        raise NotImplementedError(_UPDATE_ERROR.format("remove_rows"))

    @property
    def feature_weights_(self) -> FloatOutput:
        """The weight of each column. It is 0 for a column that is not part of the distance."""
        return get_input_weights(self._get_source().state.encoder)

    def describe_columns(self) -> ColumnReport:
        """Report how the model uses each column of its training table.

        Returns
        -------
        ColumnReport
            As for the in-memory estimator.
        """
        if not isinstance(self._get_source(), ReplicatedModel):
            raise ValueError(
                "describe_columns is not supported for a sharded model. If its rows fit in memory, call it on "
                "to_local()."
            )
        return self.to_local().describe_columns()

    @property
    def ignored_features_(self) -> list[str | int]:
        """The names of the ignored columns, or their positions if the training table had no names."""
        return self._get_source().state.encoder.layout.list_ignored_labels()

    @property
    def n_neighbors_(self) -> int:
        """The effective number of neighbors: `n_neighbors`, with "sqrt" resolved from the rows of all shards."""
        return resolve_n_neighbors(self.n_neighbors, self._get_source().state.index.eligible_count)

    @overload
    def kneighbors(
        self,
        X: TableLike | None = ...,
        n_neighbors: NeighborCount | None = ...,
        return_distance: Literal[True] = ...,
        *,
        max_distance: float | None = ...,
    ) -> ArrayPair: ...
    @overload
    def kneighbors(
        self,
        X: TableLike | None = ...,
        n_neighbors: NeighborCount | None = ...,
        *,
        return_distance: Literal[False],
        max_distance: float | None = ...,
    ) -> da.Array: ...
    @overload
    def kneighbors(
        self,
        X: TableLike | None = ...,
        n_neighbors: NeighborCount | None = ...,
        return_distance: bool = ...,
        *,
        max_distance: float | None = ...,
    ) -> ArrayPair | da.Array: ...
    @fill_docstring
    def kneighbors(
        self,
        X: TableLike | None = None,
        n_neighbors: NeighborCount | None = None,
        return_distance: bool = True,
        *,
        max_distance: float | None = None,
    ) -> ArrayPair | da.Array:
        """Find the k nearest training rows of each query, ordered by (distance, row id).

        Parameters
        ----------
        {queries}
        {kneighbors_params}
        max_distance : float, optional
            The maximum distance of a neighbor, inclusive. The default is the estimator's `max_distance`.

        Returns
        -------
        distances : float64 Dask array of shape (n_queries, k)
            The distances. Returned only if `return_distance` is True.
        row_ids : int64 Dask array of shape (n_queries, k)
            The neighbors' positions in the concatenated partitions of the training data.
        """
        eligible_count = self._get_source().state.index.eligible_count
        if n_neighbors is None:
            n_neighbors = self.n_neighbors
        validate_param("n_neighbors", n_neighbors)
        if max_distance is None:
            max_distance = self.max_distance
        validate_param("max_distance", max_distance, is_signed=True)
        params = make_knn_params(resolve_n_neighbors(n_neighbors, eligible_count))._replace(pads_result=True)
        return self._submit_search(X, add_max_distance(params, max_distance), return_distance)

    def __sklearn_is_fitted__(self) -> bool:
        return self._source is not None

    def __getstate__(self) -> dict[str, object]:
        """Replace a replicated model with its versioned document. Shards are tasks, and last only as their cluster."""
        attributes = dict(vars(self))
        if isinstance(self._source, ReplicatedModel):
            attributes["_source"] = to_pickle_document(self._source.state)
        return attributes

    def __setstate__(self, attributes: dict[str, object]) -> None:
        vars(self).update(get_missing_params(type(self), attributes), **attributes)
        document = attributes.get("_source")
        if isinstance(document, dict):
            state = from_pickle_document(document)
            self._source = None if state is None else ReplicatedModel(state)

    def _fit(self, X: TableLike, supervision: Supervision | None = None) -> Self:
        estimator: Any = self._make_local_estimator()
        if dask.is_dask_collection(X):
            validate_params(vars(self))
            if is_one_of(vars(self).get("outlier_label"), ("most_frequent",)):
                raise ValueError('outlier_label="most_frequent" is not supported for sharded data. Pass the label.')
            return self._set_source(fit_sharded_model(X, get_fit_params(estimator), supervision))
        if supervision is None:
            estimator.fit(X)
        else:
            estimator.fit(X, *dask.compute(supervision.y, supervision.sample_weight, traverse=False))
        return self._set_source(ReplicatedModel(get_fitted_state(estimator)))

    def _set_source(self, source: ReplicatedModel | ShardedModel) -> Self:
        attributes = get_fitted_attributes(self._make_local_estimator(), source.state)
        vars(self).pop("feature_names_in_", None)
        vars(self).update(attributes, _source=source)
        return self

    def _get_source(self) -> ReplicatedModel | ShardedModel:
        if self._source is None:
            raise make_not_fitted_error(self)
        return self._source

    def _make_local_estimator(self) -> LocalT:
        """Return an unfitted in-memory estimator with the same parameters."""
        return self._local_class(**self.get_params(deep=False))

    def _submit_query(self, X: TableLike | None, query: PartitionQuery) -> Any:
        """Return the lazy output. Invalid search parameters raise now, not when it is computed."""
        source = self._get_source()
        if source.has_constraints and query.search_params.radius is None:
            # Each task adds the filter. This radius states already that a query may have fewer than k neighbors.
            query = replace(query, search_params=add_max_distance(query.search_params, inf))
        validate_search_params(query.search_params, source.state.index, None if X is None else 0)
        tables = None if X is None else split_into_partitions(X)
        return to_dask_arrays(source.submit_query(tables, query), query.make_meta())

    def _submit_search(self, X: TableLike | None, params: SearchParams, return_distance: bool) -> ArrayPair | da.Array:
        distances, row_ids = self._submit_query(X, PartitionQuery(params, self.n_jobs))
        return (distances, row_ids) if return_distance else row_ids

    def _submit_vote(
        self,
        X: TableLike | None,
        reduce_func: Callable[[Any, SearchResult], Array],
        finalize_func: Callable[[Any, Array], Arrays],
        output: VoteOutput,
    ) -> Any:
        predictor = make_predictor(self._make_local_estimator(), self._get_source().state)
        vote: Any = predictor.vote
        if isinstance(vote, ClassVote):
            vote.outlier_labels = vars(self).get("outlier_label_")
        if vote.weights == ADJUSTED_WEIGHTS:
            get_adjustment(predictor.state)  # only to validate: shards would vote without it
        vote_meta = replace(
            vote, targets=vote.targets.select_rows(NO_ROW_IDS), row_weights=None, needs_squares=output == "moments"
        )
        reduction = Reduction(vote_meta, reduce_func, finalize_func, output)
        return self._submit_query(X, PartitionQuery(predictor.search_params, predictor.n_jobs, reduction))
