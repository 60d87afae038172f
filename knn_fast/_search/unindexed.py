"""Plans a single batch of queries on rows that have no index: it takes the direct scan if that is the faster."""

from collections import Counter

import numpy as np

from knn_fast._kernels import is_flushing_subnormals, kernels
from knn_fast._metrics import is_signed_metric
from knn_fast._metrics.params import MAX_DIFFERENCE
from knn_fast._search.direct import estimate_index_cost, estimate_scan_cost, get_direct_metric, search_directly
from knn_fast._search.kernel_arrays import KERNEL_DTYPES, to_kernel_array
from knn_fast._search.params import SearchParams, convert_radius
from knn_fast._typing import Array, BoolArray, Float64Array, Int64Array
from knn_fast._utils.float_environment import preserve_subnormals
from knn_fast._utils.limits import MAX_ROWS
from knn_fast._utils.validation import validate_param

# The scan refines every duplicate of a neighbor, whereas an index holds one row of each group.
TIE_NS = 6
TIE_COLUMN_NS = 0.2
DUPLICATE_SAMPLE_SIZE = 64
MIN_SAMPLED_COST_NS = 1_000_000  # the sample would slow a shorter scan measurably

# Work is counted in columns of a pair. The next three constants convert the other costs of a scan to that unit.
LOAD_QUERIES = 8
NEIGHBOR_ROWS = 32
PAIR_COLUMNS = 7
MAX_TINY_WORK = 5_000_000  # about 0.1 ms, which repays neither a thread nor an index


def search_tiny_batch(rows: Array, kind: str, queries: Array, k: int) -> tuple[Float64Array, Int64Array] | None:
    """`search_unindexed` without filters, for a search that planning would slow. Return None for any other.

    As in `SmallBatchSearch.search`, that includes arrays that must be converted, and flush-to-zero mode.
    """
    if rows.ndim != 2 or queries.ndim != 2:
        return None
    row_count, column_count = rows.shape
    query_count, query_column_count = queries.shape
    work = (query_count + LOAD_QUERIES) * (row_count + NEIGHBOR_ROWS * k) * (column_count + PAIR_COLUMNS)
    if not (
        work <= MAX_TINY_WORK
        and 0 < k <= row_count
        and 0 < column_count == query_column_count <= kernels.MAX_DIRECT_COLUMNS
        and query_count > 0
        and rows.dtype in KERNEL_DTYPES
        and queries.dtype in KERNEL_DTYPES
        and rows.flags.carray
        and queries.flags.carray
        and not is_flushing_subnormals()
    ):
        return None
    arrays = np.empty((query_count, k)), np.empty((query_count, k), np.int64)
    scan = kernels.DirectScan(rows, get_direct_metric(kind, column_count))
    try:
        scan.search(kernels.KernelRequest(k), queries, kernels.RectangularWriter(*arrays), 0, query_count)
    except kernels.InvalidQueryError, kernels.InvalidRowError:
        return None
    return arrays


@preserve_subnormals
def search_unindexed(
    rows: Array,
    kind: str,
    queries: Array | None,
    k: int,
    max_distance: object,
    is_allowed: BoolArray | None,
    n_jobs: int | None,
) -> tuple[Float64Array, Int64Array] | None:
    """Return the padded distances and row ids, or None if an `Index` must run the search.

    That is so if it would be faster, and for most invalid input, of which it reports the cause. `kind` is a result of
    `get_direct_kind`. If `queries` is None, each row is a query.
    """
    row_count, column_count = rows.shape
    query_count, query_column_count = rows.shape if queries is None else queries.shape
    if not (
        0 < k <= row_count - (queries is None)
        and row_count <= MAX_ROWS
        and 0 < column_count == query_column_count <= kernels.MAX_DIRECT_COLUMNS
        and query_count > 0
    ):
        return None
    row_ids = None if is_allowed is None else kernels.list_true(np.ascontiguousarray(is_allowed))
    selected_count = row_count if row_ids is None else len(row_ids)
    scan_cost_ns = estimate_scan_cost(rows, selected_count, query_count)
    if scan_cost_ns > MIN_SAMPLED_COST_NS:
        tied_count = selected_count * _estimate_duplicate_fraction(rows)
        scan_cost_ns += query_count * tied_count * (TIE_NS + TIE_COLUMN_NS * column_count)
    if scan_cost_ns > estimate_index_cost(row_count, column_count):
        return None

    if n_jobs is not None:
        validate_param("n_jobs", n_jobs)
    radius = None
    if max_distance is not None:
        radius = convert_radius(max_distance, "max_distance", is_signed_metric(kind))
        if isinstance(radius, np.ndarray) and radius.shape != (query_count,):
            return None
    rows = to_kernel_array(rows, n_jobs)
    if row_ids is not None and not kernels.is_within_magnitude(rows, MAX_DIFFERENCE):  # the scan skips masked rows
        return None
    query_row_ids = np.arange(row_count, dtype=np.int32) if queries is None else None
    queries = rows if queries is None else to_kernel_array(queries)
    params = SearchParams(k, radius, False, None, True)
    result = search_directly(rows, kind, queries, params, n_jobs, scan_cost_ns, row_ids, row_ids, query_row_ids)
    return None if result is None else (result.distances, result.row_ids)


def _estimate_duplicate_fraction(rows: Array) -> float:
    """Return the probability that two random rows are identical, from a sample."""
    sample = rows[:: len(rows) // DUPLICATE_SAMPLE_SIZE + 1]
    group_sizes = Counter(row.tobytes() for row in sample).values()
    return sum(size * (size - 1) for size in group_sizes) / len(sample) ** 2
