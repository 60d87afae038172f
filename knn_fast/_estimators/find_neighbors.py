"""`find_neighbors`: one search without a fitted model."""

from collections.abc import Mapping
from functools import lru_cache
from typing import TypeGuard

import numpy as np
from numpy.typing import ArrayLike

from knn_fast._estimators.docstrings import fill_docstring
from knn_fast._estimators.types import FloatOutput, IntOutput, MetricLike, NeighborCount, TableLike
from knn_fast._estimators.unsupervised import NearestNeighbors
from knn_fast._metrics import resolve_metric
from knn_fast._model.constraints import validate_row_mask
from knn_fast._model.state import encode_training_data, get_expected_k, resolve_n_neighbors
from knn_fast._preprocessing import ColumnScaling
from knn_fast._search.direct import get_direct_kind
from knn_fast._search.kernel_arrays import KERNEL_DTYPES
from knn_fast._search.unindexed import search_tiny_batch, search_unindexed
from knn_fast._typing import Array
from knn_fast._utils.exports import set_public_module

_SCALAR_TYPES = int, float


@set_public_module
@fill_docstring
def find_neighbors(
    X: TableLike,
    queries: TableLike | None = None,
    n_neighbors: NeighborCount = 5,
    *,
    metric: MetricLike = "minkowski",
    p: float | None = 2,
    metric_params: Mapping[str, object] | None = None,
    max_distance: ArrayLike | None = None,
    row_mask: ArrayLike | None = None,
    n_jobs: int | None = None,
) -> tuple[FloatOutput, IntOutput]:
    """Find the k nearest rows of `X` to each query, ordered by (distance, row id).

    The result is bit-identical to that of ``NearestNeighbors(...).fit(X).kneighbors(queries)``. An index is built only
    if the batch amortizes it. Otherwise a numeric array is read in place, in one pass. A query with fewer than k
    qualifying rows is padded with row id -1 and an infinite distance.

    Parameters
    ----------
    X : array-like, data frame or sparse matrix of shape (n_samples, n_features)
        The rows to search.
    queries : array-like, data frame or sparse matrix of shape (n_queries, n_features), optional
        None queries each row of `X`, and excludes it from its own neighbors.
    {n_neighbors}
    {metric}
    max_distance : float or array-like of shape (n_queries,), optional
        No neighbor is farther than this.
    row_mask : array-like of bool of shape (n_samples,), optional
        Only the rows where it is True may be neighbors.
    {n_jobs}

    Returns
    -------
    distances : float64 ndarray of shape (n_queries, k)
        The distances.
    row_ids : int64 ndarray of shape (n_queries, k)
        The neighbors' indices in `X`.

    Examples
    --------
    >>> find_neighbors([[0], [1], [9]], [[7]], 2)
    (array([[2., 6.]]), array([[2, 1]]))
    """
    # Numeric arrays need no encoder, which would take longer than a small search.
    kind = None
    if metric_params is None and type(metric) is str and type(p) in _SCALAR_TYPES:
        kind = _resolve_direct_kind(metric, p)
    if kind is not None and type(X) is np.ndarray and type(n_neighbors) is int:
        result = None
        if type(queries) is np.ndarray and max_distance is None and row_mask is None and n_jobs is None:
            result = search_tiny_batch(X, kind, queries, n_neighbors)
        if result is None and _is_numeric_matrix(X) and (queries is None or _is_numeric_matrix(queries)):
            is_allowed = None if row_mask is None else validate_row_mask(row_mask, len(X))
            result = search_unindexed(X, kind, queries, n_neighbors, max_distance, is_allowed, n_jobs)
        if result is not None:
            return result

    model = NearestNeighbors(n_neighbors=n_neighbors, metric=metric, p=p, metric_params=metric_params, n_jobs=n_jobs)
    model._validate_params(vars(model))
    data = encode_training_data(X, model._get_fit_params(), None)
    rows, kind = data.rows, get_direct_kind(data.metric, data.encoder.scaling)
    if kind is not None and isinstance(rows, np.ndarray):
        encoded_queries = None if queries is None else data.encoder.encode(queries, "find_neighbors")
        if encoded_queries is None or isinstance(encoded_queries, np.ndarray):
            k = resolve_n_neighbors(n_neighbors, len(rows))
            is_allowed = None if row_mask is None else validate_row_mask(row_mask, len(rows))
            result = search_unindexed(rows, kind, encoded_queries, k, max_distance, is_allowed, n_jobs)
            if result is not None:
                return result
    model._set_state(data.build_state(None, None, n_jobs, get_expected_k(n_neighbors, rows.shape[0])))
    return model.kneighbors(queries, max_distance=max_distance, row_mask=row_mask)


def _is_numeric_matrix(X: object) -> TypeGuard[Array]:
    return type(X) is np.ndarray and X.ndim == 2 and X.dtype in KERNEL_DTYPES


@lru_cache
def _resolve_direct_kind(metric: str, p: float) -> str | None:
    return get_direct_kind(resolve_metric(metric, p), ColumnScaling())
