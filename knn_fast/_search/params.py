"""The parameters of an index build and of a search, with their validation."""

from collections.abc import Callable
from numbers import Integral
from typing import NamedTuple

import numpy as np

from knn_fast._kernels import kernels
from knn_fast._metrics import Metric, is_signed_metric
from knn_fast._preprocessing import ColumnScaling
from knn_fast._search.protocol import SearchIndex
from knn_fast._search.row_filter import RowFilter, validate_row_filter
from knn_fast._typing import Float64Array, Int32Array, Int64Array
from knn_fast._utils.validation import validate_param

NON_TREE_ALGORITHMS = ("auto", "brute")


class BuildParams(NamedTuple):
    metric: Metric
    scaling: ColumnScaling
    algorithm: str
    eligible_row_ids: Int32Array
    """The rows that may be returned as neighbors, in ascending order."""
    expected_k: int
    n_jobs: int | None


class SearchParams(NamedTuple):
    """Selects the `k` nearest rows, all rows within `radius`, or the `k` nearest within `radius`."""

    k: int | None = None
    radius: float | Float64Array | None = None
    """One radius for all queries, or one for each."""
    include_ties: bool = False
    """Also return every row at the same distance as the k-th."""
    row_filter: RowFilter | None = None
    pads_result: bool = False
    """Return k entries for a query with fewer neighbors too. The extra ones have row id -1 and an infinite distance."""
    large_group_size: int = 0
    """If not 0, the result may list only the first k rows of a group of duplicates in which this many rows qualify."""
    flush_callback: Callable[[Float64Array, Int64Array], None] | None = None
    """In a radius search for one query, it may receive blocks of distances and row ids, which the result then lacks."""

    @property
    def is_restricted(self) -> bool:
        """Whether a radius or a filter can leave a query with fewer than k neighbors, or with none."""
        return self.radius is not None or self.row_filter is not None

    @property
    def fixed_neighbor_count(self) -> int | None:
        """The number of entries of every query, or None if it can vary."""
        if self.include_ties or (self.is_restricted and not self.pads_result):
            return None
        return self.k

    def select_queries(self, query_indices: Int64Array) -> SearchParams:
        """Return the parameters of some of the queries."""
        radius, row_filter = self.radius, self.row_filter
        if isinstance(radius, np.ndarray):
            radius = radius[query_indices]
        if row_filter is not None and row_filter.query_keys is not None:
            row_filter = row_filter._replace(query_keys=row_filter.query_keys[query_indices])
        return self._replace(radius=radius, row_filter=row_filter)

    def limit_listed_rows(self, request: kernels.KernelRequest) -> None:
        """Apply `large_group_size` and `flush_callback` to `request`."""
        request.truncate_large_groups(self.large_group_size)
        if self.flush_callback is not None:
            request.set_flush_callback(self.flush_callback)


def make_knn_params(k: object, include_ties: bool = False) -> SearchParams:
    if type(k) is not int:
        if not isinstance(k, Integral) or isinstance(k, bool):
            raise TypeError(f"n_neighbors must be an integer, not {k!r}")
        k = int(k)  # arithmetic on a narrow NumPy integer would overflow
    if k < 1:
        raise ValueError(f"Expected n_neighbors > 0. Got {k}")
    return SearchParams(k, None, include_ties)


def make_radius_params(radius: object) -> SearchParams:
    if radius is None:
        raise ValueError("radius must be a number >= 0, not None")
    return SearchParams(radius=convert_radius(radius, "radius", is_signed=True))


def convert_radius(radius: object, name: str, is_signed: bool = False) -> float | Float64Array:
    """Return one radius or an array of them, as the kernels take it. `name` is the parameter that held it.

    `is_signed` accepts negative values. `validate_search_params` later checks them against the index's metric.
    """
    if type(radius) is float and radius >= 0:
        return radius
    radii = np.asarray(radius, np.float64)
    if np.isnan(radii).any():
        raise ValueError(f"{name} must be a number, not nan")
    if not is_signed and (radii < 0).any():
        raise ValueError(f"{name} must be 0 or more, not {radii.min()}")
    return float(radii.item()) if radii.size == 1 else np.ascontiguousarray(radii)


def validate_search_params(params: SearchParams, index: SearchIndex, query_count: int | None) -> SearchParams:
    """Return `params` in the types that the kernels take. A `query_count` of None means a self-query."""
    k = params.k
    if (type(k) is not int or k < 1) and (k is not None or params.radius is None):
        k = make_knn_params(k).k
        params = params._replace(k=k)
    if params.row_filter is not None:
        validate_row_filter(params.row_filter, index.row_count, query_count)
        if params.radius is None:
            return params
    if k is None or params.radius is not None:
        return _validate_radius(params, index.metric, index.live_count if query_count is None else query_count)
    required_count = k + 1 if query_count is None else k
    if required_count > index.eligible_count:
        raise ValueError(_describe_too_few_rows(k, index, query_count))
    return params


def validate_algorithm(algorithm: object, is_sparse: bool = False) -> None:
    validate_param("algorithm", algorithm)
    if is_sparse and algorithm not in NON_TREE_ALGORITHMS:
        raise ValueError(f"algorithm {algorithm!r} needs dense input: use 'auto' or 'brute' for a sparse matrix")


def _validate_radius(params: SearchParams, metric: Metric, query_count: int) -> SearchParams:
    name = "radius" if params.k is None else "max_distance"
    radius = convert_radius(params.radius, name, is_signed_metric(metric.name))
    if isinstance(radius, np.ndarray) and radius.shape != (query_count,):
        raise ValueError(
            f"{name} must be a number, or one for each of {query_count} queries, not of shape {radius.shape}"
        )
    return params._replace(radius=radius)


def _describe_too_few_rows(k: int, index: SearchIndex, query_count: int | None) -> str:
    """The text before the colon is scikit-learn's, which callers match."""
    relation = "<="
    cause = "too few training rows"
    if index.eligible_count < index.live_count:
        cause += " with a weight above zero"
    if query_count is None:
        relation = "<"
        query_count = index.live_count
        cause += ", as each row is excluded from its own neighbors"
    return (
        f"Expected n_neighbors {relation} n_samples_fit, but n_neighbors = {k}, "
        f"n_samples_fit = {index.eligible_count}, n_samples = {query_count}: {cause}"
    )
