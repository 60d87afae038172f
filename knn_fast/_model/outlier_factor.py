"""The local outlier factor of Breunig, Kriegel, Ng and Sander (2000), as reductions of search results.

The k-distance of a row is the distance to its k-th nearest other row. The reachability distance from a query to a row
is their distance, or the row's k-distance if that is larger. A query's density is the reciprocal of its mean
reachability distance to its k neighbors, and its outlier factor is their mean density divided by its own.

A query has exactly k neighbors, as in scikit-learn. If rows tie for the k-th, their canonical order selects among them.
"""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import NamedTuple

import numpy as np

from knn_fast._kernels import reduction
from knn_fast._metrics import is_signed_metric
from knn_fast._model.canonical_order import has_canonical_order, make_canonical_searcher
from knn_fast._model.predictor import Predictor
from knn_fast._model.state import FittedState
from knn_fast._search import RectangularResult, ReduceFunc, SearchParams, SearchResult
from knn_fast._search.results import compute_offsets
from knn_fast._typing import Array, Float64Array, Int64Array, Matrix
from knn_fast._utils.threads import run_tasks

# Fitting takes three passes over the neighbor graph. A larger graph (1 GiB) is not stored, but searched in each pass.
MAX_STORED_NEIGHBORS = 1 << 26

_BLOCK_NEIGHBORS = 1 << 16
_SEARCH_GROWTH_FACTOR = 4
_MIN_K_DISTANCE = 1e-10  # scikit-learn's; used only if no two training rows are at a positive distance


class LocalDensities(NamedTuple):
    """What scoring needs of the training rows. Both arrays are positive and finite, with one entry for each row."""

    k: int
    k_distances: Float64Array
    densities: Float64Array

    def select_rows(self, row_ids: Int64Array) -> LocalDensities:
        return LocalDensities(self.k, self.k_distances[row_ids], self.densities[row_ids])

    def compute_factors(self, result: SearchResult) -> Float64Array:
        """Return the outlier factor of each query, given its k neighbors."""
        return _compute_mean_reachability(self.k, self.k_distances, result, self.densities)


def fit_densities(searcher: Predictor, k: int) -> tuple[LocalDensities, Float64Array]:
    """Return the densities and the outlier factors of the training rows. `searcher` finds exactly `k` neighbors."""
    if is_signed_metric(metric_name := searcher.state.index.metric.name):
        raise ValueError(
            f"A density needs distances of 0 or more, but those of metric={metric_name!r} can be negative. "
            "Use metric='cosine'."
        )
    detects_ties = has_canonical_order(searcher.state) and k + 1 < searcher.state.index.row_count
    reduce_graph = _make_graph_reducer(_add_neighbor(searcher) if detects_ties else searcher, k)
    k_distances = reduce_graph(partial(_get_k_distances, k))
    if np.isinf(k_distances).any():
        raise ValueError(
            f"Training row {np.isinf(k_distances).argmax()} has fewer than n_neighbors={k} rows at a finite distance, "
            "so it has no density. Remove the row, or impute its missing values."
        )
    if not np.isnan(k_distances).any():
        return _compute_densities(searcher, k, reduce_graph, k_distances)
    del reduce_graph  # frees its graph
    searcher, row_ids = make_canonical_searcher(searcher)
    reduce_graph = _make_graph_reducer(searcher, k)
    densities, factors = _compute_densities(searcher, k, reduce_graph, reduce_graph(partial(_get_k_distances, k)))
    positions = row_ids.argsort()
    return densities.select_rows(positions), factors[positions]


def compute_query_factors(searcher: Predictor, densities: LocalDensities, X: object) -> Float64Array:
    """Return the outlier factors of new rows. `searcher` finds exactly `densities.k` neighbors."""
    state, n_jobs = searcher.state, searcher.n_jobs
    if not has_canonical_order(state):
        return searcher.search_and_reduce(X, densities.compute_factors)
    reduce_func = partial(_reduce_unless_tied, densities.k, densities.compute_factors)
    factors = _add_neighbor(searcher).search_and_reduce(X, reduce_func)
    tied = np.flatnonzero(np.isnan(factors))
    if len(tied):
        queries: Matrix = state.encode_queries(X, searcher.estimator_name)
        searcher, row_ids = make_canonical_searcher(searcher)

        def compute_factors(result: SearchResult) -> Float64Array:
            return densities.compute_factors(result._replace(row_ids=row_ids.take(result.row_ids)))

        factors[tied] = searcher.state.search_and_reduce(queries[tied], searcher.search_params, compute_factors, n_jobs)
    return factors


def _add_neighbor(searcher: Predictor) -> Predictor:
    """Return a searcher for one more neighbor, whose distance shows whether the k-th is tied."""
    assert searcher.search_params.k is not None
    extended = copy(searcher)
    extended.search_params = searcher.search_params._replace(k=searcher.search_params.k + 1)
    return extended


def _reduce_unless_tied(k: int, reduce_func: ReduceFunc, result: SearchResult) -> Array:
    """Reduce the first `k` neighbors. A query whose next neighbor, if `result` has one, ties with the k-th gets NaN."""
    if not isinstance(result, RectangularResult) or result.distances.shape[1] == k:
        return reduce_func(result)
    distances = result.distances
    values = reduce_func(RectangularResult(distances[:, :k], result.row_ids[:, :k]))
    return np.where((distances[:, k] == distances[:, k - 1]) & (distances[:, k] < np.inf), np.nan, values)


def _get_k_distances(k: int, result: SearchResult) -> Array:
    return result.distances.reshape(-1, k)[:, -1]


def _compute_densities(
    searcher: Predictor, k: int, reduce_graph: Callable[[ReduceFunc], Array], k_distances: Float64Array
) -> tuple[LocalDensities, Float64Array]:
    if not k_distances.all():
        _replace_zero_k_distances(searcher, k, k_distances)
    densities = 1 / reduce_graph(partial(_compute_mean_reachability, k, k_distances))
    local_densities = LocalDensities(k, k_distances, densities)
    return local_densities, reduce_graph(local_densities.compute_factors)


def _compute_mean_reachability(
    k: int, k_distances: Float64Array, result: SearchResult, densities: Float64Array | None = None
) -> Float64Array:
    """With `densities`, multiply each query's mean by the mean density of its neighbors."""
    distances, row_ids = result.distances.reshape(-1, k), result.row_ids.reshape(-1, k)
    return reduction.compute_mean_reachability(distances, row_ids, k_distances, densities)


def _make_graph_reducer(searcher: Predictor, k: int) -> Callable[[ReduceFunc], Array]:
    """Return a function that reduces the neighbors of each training row to one number, as `_reduce_unless_tied`."""
    row_count = searcher.state.index.row_count
    if row_count * k > MAX_STORED_NEIGHBORS:
        return lambda reduce_func: searcher.search_and_reduce(None, partial(_reduce_unless_tied, k, reduce_func))
    graph = searcher.search(None)
    block_size = max(_BLOCK_NEIGHBORS // k, 1)
    blocks = [slice(start, start + block_size) for start in range(0, row_count, block_size)]

    def reduce_graph(reduce_func: ReduceFunc) -> Array:
        output = np.empty(row_count)

        def reduce_block(block_index: int) -> None:
            block = blocks[block_index]
            result = RectangularResult(graph.distances[block], graph.row_ids[block])
            output[block] = _reduce_unless_tied(k, reduce_func, result)

        run_tasks(reduce_block, len(blocks), searcher.n_jobs)
        return output

    return reduce_graph


def _replace_zero_k_distances(searcher: Predictor, k: int, k_distances: Float64Array) -> None:
    """Give each row with k or more duplicates, whose density would be infinite, a positive k-distance in place."""
    state, n_jobs = searcher.state, searcher.n_jobs
    row_ids = np.flatnonzero(k_distances == 0)
    # Ties are ordered by row id, so the nearest row of each duplicate is the first of its group.
    first_row_ids = state.index.search_rectangular(state.index.get_rows(row_ids), 1, n_jobs).row_ids[:, 0]
    group_row_ids, group_indices = np.unique(first_row_ids, return_inverse=True)
    k_distances[row_ids] = _find_median_positive_distances(state, group_row_ids, k, n_jobs)[group_indices]
    is_positive = k_distances > 0
    if not is_positive.all():
        k_distances[~is_positive] = np.median(k_distances[is_positive]) if is_positive.any() else _MIN_K_DISTANCE


def _find_median_positive_distances(
    state: FittedState, row_ids: Int64Array, k: int, n_jobs: int | None
) -> Float64Array:
    """Return, for each row, the median distance of the k nearest rows that are not duplicates of it, or 0 if none."""
    medians = np.full(len(row_ids), np.nan)
    search_k = k
    # The searches grow geometrically, so their total size is proportional to the number of duplicates.
    while len(pending := np.flatnonzero(np.isnan(medians))):
        search_k *= _SEARCH_GROWTH_FACTOR
        # With a radius, search_k may exceed the number of rows, or of a precomputed graph's entries.
        params = SearchParams(search_k, radius=float(np.finfo(np.float64).max))
        reduce_func = partial(_compute_median_positive_distance, k, search_k)
        queries = state.index.get_rows(row_ids[pending])
        medians[pending] = state.search_and_reduce(queries, params, reduce_func, n_jobs)
    return medians


def _compute_median_positive_distance(k: int, search_k: int, result: SearchResult) -> Float64Array:
    """Return the lower median of each query's first k positive distances, or NaN if a larger search may find more."""
    distances, _, query_offsets = result.to_ragged()
    positive_counts = np.diff(compute_offsets(distances > 0)[query_offsets])
    median_indices = query_offsets[1:] - positive_counts + (np.minimum(positive_counts, k) - 1) // 2
    medians = np.zeros(result.query_count)
    medians[positive_counts > 0] = distances[median_indices[positive_counts > 0]]
    medians[(positive_counts < k) & (np.diff(query_offsets) == search_k)] = np.nan
    return medians
