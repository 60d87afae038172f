"""Column contributions for many (query, neighbor) pairs, computed in blocks of bounded size."""

from typing import Literal

import numpy as np

from knn_fast._metrics.contributions import compute_contributions
from knn_fast._metrics.params import build_metric_params
from knn_fast._metrics.registry import COMPILED_METRICS, ContributionKind
from knn_fast._optional import import_optional
from knn_fast._preprocessing import InputLayout
from knn_fast._search import Index
from knn_fast._typing import Array, CsrMatrix, Int64Array, Matrix
from knn_fast._utils.threads import run_tasks

_DENSE_BLOCK_VALUES = 1 << 16
_SPARSE_BLOCK_PAIRS = 32
# NumPy has a fixed cost for each array row that it reduces, so narrower blocks are stored in column-major order.
_MIN_ROW_MAJOR_COLUMNS = 64
# Under these metrics the summands depend on columns in which both rows are zero.
_KINDS_USING_ALL_COLUMNS = ("correlation", "mahalanobis", "haversine")


def compute_column_contributions(
    index: Index, queries: Matrix, query_ids: Int64Array, row_ids: Int64Array, n_jobs: int | None
) -> Matrix | None:
    """Return one array row for each pair of `queries[query_ids[i]]` and training row `row_ids[i]`.

    The result is sparse if either side is. It is None if the metric defines no contributions.
    """
    definition = COMPILED_METRICS.get(index.metric.name)
    if definition is None or definition.contribution is None:
        return None
    kind = definition.contribution
    neighbors = index.get_rows(row_ids)
    if not (isinstance(neighbors, np.ndarray) and isinstance(queries, np.ndarray)):
        return _compute_sparse_contributions(kind, index, neighbors, queries[query_ids])

    params = build_metric_params(index.metric, index.scaling, index.column_count)
    contributions = np.empty(neighbors.shape)
    block_size = max(_DENSE_BLOCK_VALUES // index.column_count, 1)
    block_starts = range(0, len(row_ids), block_size)
    order: Literal["F", "K"] = "F" if index.column_count < _MIN_ROW_MAJOR_COLUMNS else "K"

    def compute_block(block_index: int) -> None:
        start = block_starts[block_index]
        block = slice(start, start + block_size)
        block_neighbors = np.asarray(neighbors[block], order=order)
        block_queries = np.asarray(queries[query_ids[block]], order=order)
        contributions[block] = compute_contributions(kind, params, block_neighbors, block_queries)

    run_tasks(compute_block, len(block_starts), n_jobs)
    return contributions


def sum_by_input_column(contributions: Matrix, layout: InputLayout) -> Matrix:
    """Convert the contributions of matrix columns to those of input columns. An excluded column contributes 0."""
    if layout.is_identity:
        return contributions
    shape = (contributions.shape[0], layout.input_count)
    if not isinstance(contributions, np.ndarray):  # sparse input has no vector columns, so nothing is summed
        arrays = (contributions.data, layout.source_indices[contributions.indices], contributions.indptr)
        return type(contributions)(arrays, shape=shape)
    totals = np.zeros(shape)
    starts = [feature.start for feature in layout.features]
    totals[:, layout.feature_indices] = np.add.reduceat(contributions, starts, axis=1)
    return totals


def _compute_sparse_contributions(
    kind: ContributionKind, index: Index, neighbors: Matrix, queries: Matrix
) -> CsrMatrix:
    """Densify each block of pairs, restricted to the columns in which it has nonzero values."""
    sparse = import_optional("scipy.sparse", "sparse")
    csr_neighbors, csr_queries = sparse.csr_array(neighbors), sparse.csr_array(queries)
    pair_count, column_count = csr_queries.shape
    # Without weights all columns are alike, so no array needs an entry for each of possibly millions of columns.
    metric, scaling = index.metric, index.scaling
    is_weighted = scaling.factor is not None or scaling.categorical_mask is not None or bool(metric.params)
    are_columns_alike = not is_weighted and metric.name not in _KINDS_USING_ALL_COLUMNS
    params = build_metric_params(metric, scaling, 1 if are_columns_alike else column_count)
    uses_all_columns = (
        params.kind in _KINDS_USING_ALL_COLUMNS or params.origin.any() or params.distributions is not None
    )
    required_columns = np.arange(column_count if uses_all_columns else 1)  # a block needs at least one column
    blocks = [sparse.csr_array((0, column_count))]
    for start in range(0, pair_count, _SPARSE_BLOCK_PAIRS):
        block = slice(start, start + _SPARSE_BLOCK_PAIRS)
        block_neighbors, block_queries = csr_neighbors[block], csr_queries[block]
        columns = np.unique(np.concatenate([required_columns, block_neighbors.indices, block_queries.indices]))
        block_params = params._replace(
            factor=params.factor.take(columns, mode="clip"),
            origin=params.origin.take(columns, mode="clip"),
            categorical=params.categorical.take(columns, mode="clip"),
            missing_distance=params.missing_distance.take(columns, mode="clip"),
        )
        dense_neighbors, dense_queries = (
            _densify_columns(block_neighbors, columns),
            _densify_columns(block_queries, columns),
        )
        compact = sparse.csr_array(compute_contributions(kind, block_params, dense_neighbors, dense_queries))
        expanded_arrays = (compact.data, columns[compact.indices], compact.indptr)
        blocks.append(sparse.csr_array(expanded_arrays, shape=block_neighbors.shape))
    return sparse.vstack(blocks, format="csr")


def _densify_columns(rows: CsrMatrix, columns: Array) -> Array:
    """Return `rows[:, columns]`, for sorted `columns` that cover all values. SciPy would allocate per column."""
    arrays = (rows.data, columns.searchsorted(rows.indices), rows.indptr)
    return np.asarray(type(rows)(arrays, shape=(rows.shape[0], len(columns))).toarray())
