"""`KDTree` and `BallTree`: indexes without the estimator interface."""

from typing import Any, ClassVar, Literal, Self, overload

import numpy as np
from numpy.typing import ArrayLike

from knn_fast._estimators.docstrings import make_docstring_filler
from knn_fast._estimators.outputs import split_by_query, validate_sort_results
from knn_fast._estimators.params import validate_params
from knn_fast._estimators.persistable import Persistable
from knn_fast._estimators.types import Algorithm, FloatOutput, IntOutput, MetricLike, ObjectOutput, TableLike
from knn_fast._metrics import METRIC_NAMES
from knn_fast._model.state import FitParams, FittedState, fit_state
from knn_fast._search import QuerySelection, SearchResult, make_knn_params, make_radius_params
from knn_fast._typing import Int64Array
from knn_fast._utils.exports import set_public_module
lazy from knn_fast._persistence.archive import Document
lazy from knn_fast._persistence.state_format import deserialize_state

fill_docstring = make_docstring_filler(
    {
        "tree": """\
Parameters
----------
X : table of shape (n_samples, n_features)
    The rows to index. The tree keeps its own copy.
leaf_size : int, default=40
    Accepted for compatibility with scikit-learn, and has no effect.
metric : str or callable, default="minkowski"
    The distance metric. The default is Euclidean.
sample_weight : ignored
    Accepted for compatibility with scikit-learn, where only density estimation uses it.
{n_jobs}
**metric_params
    Parameters of the metric, such as ``p``.

Attributes
----------
data : float64 ndarray of shape (n_samples, n_features)
    A copy of the rows.
valid_metrics : list of str
    The names that `metric` accepts."""
    }
)


class BaseTree(Persistable):
    """An index with the interface of scikit-learn's trees. The constructor builds it."""

    _algorithm: ClassVar[Algorithm]
    _fitted: FittedState

    valid_metrics: ClassVar[list[str]] = sorted(METRIC_NAMES - {"precomputed"})

    def __init__(
        self,
        X: TableLike,
        leaf_size: int = 40,
        metric: MetricLike = "minkowski",
        sample_weight: object = None,
        *,
        n_jobs: int | None = None,
        **metric_params: object,
    ) -> None:
        validate_params({"leaf_size": leaf_size, "n_jobs": n_jobs})
        self.n_jobs = n_jobs
        params = FitParams(metric=metric, metric_params=metric_params, algorithm=self._algorithm, n_jobs=n_jobs)
        self._fitted = fit_state(X, params)

    @property
    def data(self) -> FloatOutput:
        """A float64 copy of the rows."""
        return np.array(self._fitted.index.get_rows(), np.float64)

    @overload
    def query(
        self,
        X: TableLike | None,
        k: int = ...,
        return_distance: Literal[True] = ...,
        dualtree: bool = ...,
        breadth_first: bool = ...,
        sort_results: bool = ...,
    ) -> tuple[FloatOutput, IntOutput]: ...
    @overload
    def query(
        self,
        X: TableLike | None,
        k: int = ...,
        *,
        return_distance: Literal[False],
        dualtree: bool = ...,
        breadth_first: bool = ...,
        sort_results: bool = ...,
    ) -> IntOutput: ...
    @overload
    def query(
        self,
        X: TableLike | None,
        k: int = ...,
        return_distance: bool = ...,
        dualtree: bool = ...,
        breadth_first: bool = ...,
        sort_results: bool = ...,
    ) -> tuple[FloatOutput, IntOutput] | IntOutput: ...
    @fill_docstring
    def query(
        self,
        X: TableLike | None,
        k: int = 1,
        return_distance: bool = True,
        dualtree: bool = False,
        breadth_first: bool = False,
        sort_results: bool = True,
    ) -> tuple[FloatOutput, IntOutput] | IntOutput:
        """Find the k nearest rows of each query, ordered by (distance, row id).

        Parameters
        ----------
        {queries}
        k : int, default=1
            The number of neighbors.
        {return_distance}
        dualtree, breadth_first, sort_results : bool
            Accepted for compatibility with scikit-learn, and have no effect.

        Returns
        -------
        distances : float64 ndarray of shape (n_queries, k)
            The distances. Returned only if `return_distance` is True.
        row_ids : int64 ndarray of shape (n_queries, k)
            The neighbors' indices in `data`.
        """
        state = self._fitted
        result = state.index.search(state.encode_queries(X, type(self).__name__), make_knn_params(k), self.n_jobs)
        return (result.distances, result.row_ids) if return_distance else result.row_ids

    @overload
    def query_radius(
        self,
        X: TableLike | None,
        r: ArrayLike,
        return_distance: Literal[False] = ...,
        count_only: Literal[False] = ...,
        sort_results: bool = ...,
    ) -> ObjectOutput: ...
    @overload
    def query_radius(
        self,
        X: TableLike | None,
        r: ArrayLike,
        return_distance: Literal[True],
        count_only: Literal[False] = ...,
        sort_results: bool = ...,
    ) -> tuple[ObjectOutput, ObjectOutput]: ...
    @overload
    def query_radius(self, X: TableLike | None, r: ArrayLike, *, count_only: Literal[True]) -> IntOutput: ...
    @overload
    def query_radius(
        self,
        X: TableLike | None,
        r: ArrayLike,
        return_distance: bool = ...,
        count_only: bool = ...,
        sort_results: bool = ...,
    ) -> ObjectOutput | tuple[ObjectOutput, ObjectOutput] | IntOutput: ...
    @fill_docstring
    def query_radius(
        self,
        X: TableLike | None,
        r: ArrayLike,
        return_distance: bool = False,
        count_only: bool = False,
        sort_results: bool = False,
    ) -> ObjectOutput | tuple[ObjectOutput, ObjectOutput] | IntOutput:
        """Find the rows within a radius of each query, ordered by (distance, row id).

        Parameters
        ----------
        {queries}
        r : float or array-like of shape (n_queries,)
            The maximum distance, inclusive.
        return_distance : bool, default=False
            Also return the distances, after the row ids.
        count_only : bool, default=False
            Return only the number of neighbors of each query.
        sort_results : bool, default=False
            Results are always sorted. As in scikit-learn, True requires `return_distance`.

        Returns
        -------
        row_ids : object ndarray of shape (n_queries,)
            An int64 array for each query. If `count_only` is True, one int64 array of counts instead.
        distances : object ndarray of shape (n_queries,)
            A float64 array for each query. Returned only if `return_distance` is True.
        """
        if count_only and return_distance:
            raise ValueError("count_only and return_distance cannot both be True.")
        validate_sort_results(sort_results, return_distance)
        state = self._fitted
        queries, params = state.encode_queries(X, type(self).__name__), make_radius_params(r)
        if count_only:
            return state.search_and_reduce(queries, params, _count_neighbors, self.n_jobs)
        result = state.index.search_ragged(queries, params, self.n_jobs)
        row_ids = split_by_query(result.row_ids, result.query_offsets)
        return (row_ids, split_by_query(result.distances, result.query_offsets)) if return_distance else row_ids

    @fill_docstring
    def two_point_correlation(self, X: TableLike | None, r: ArrayLike, dualtree: bool = False) -> IntOutput:
        """Count the (query, row) pairs within each of several radii.

        Parameters
        ----------
        {queries}
        r : float or array-like of shape (n_radii,)
            The radii, inclusive.
        dualtree : bool, default=False
            Accepted for compatibility with scikit-learn, and has no effect.

        Returns
        -------
        int64 ndarray of shape (n_radii,)
            The number of pairs within each radius.
        """
        radii = np.asarray(r, np.float64).ravel()
        chunk_counts = [np.zeros(len(radii), np.int64)]  # a list, because threads may append to it concurrently

        def count_pairs(selection: QuerySelection, result: SearchResult) -> None:
            chunk_counts.append(np.sort(result.distances).searchsorted(radii, "right"))

        state = self._fitted
        queries = state.encode_queries(X, type(self).__name__)
        state.index.stream(queries, make_radius_params(radii.max(initial=0)), count_pairs, self.n_jobs)
        return np.asarray(np.sum(chunk_counts, axis=0))

    def _get_saved_params(self) -> dict[str, Any]:
        params = {"n_jobs": self.n_jobs}
        validate_params(params)
        return params

    @classmethod
    def _from_document(cls, document: Document) -> Self:
        params = document["options"]
        validate_params(params)
        tree = cls.__new__(cls)
        tree.n_jobs = params["n_jobs"]
        tree._fitted = deserialize_state(document, estimator_kind=None, n_jobs=tree.n_jobs, n_neighbors=None)
        return tree


def _count_neighbors(result: SearchResult) -> Int64Array:
    return np.diff(result.to_ragged().query_offsets)


@set_public_module
@fill_docstring
class KDTree(BaseTree):
    """A tree whose nodes are bounded by axis-aligned boxes. It suits data with few columns.

    {tree}

    Examples
    --------
    >>> KDTree([[0, 0], [3, 4], [9, 9]]).query([[0, 0]], k=2)
    (array([[0., 5.]]), array([[0, 1]]))
    """

    _format_name = "KDTree"
    _algorithm = "kd_tree"


@set_public_module
@fill_docstring
class BallTree(BaseTree):
    """A tree whose nodes are bounded by balls. It suits clustered data with many columns.

    {tree}

    Examples
    --------
    >>> BallTree([[0, 0], [3, 4], [9, 9]]).query_radius([[0, 0]], r=5, count_only=True)
    array([2])
    """

    _format_name = "BallTree"
    _algorithm = "ball_tree"
