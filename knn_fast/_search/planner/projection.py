"""Projections to fewer coordinates that keep most of the distance between neighbors.

Under L2 the coordinates are principal components. Under L1 they are sums of groups of columns. Neither map increases a
distance, so the lower bounds hold however poor the projection is.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from knn_fast._kernels import kernels
from knn_fast._search.planner.sample_statistics import (
    SampleStatistics,
    compute_median,
    compute_squared_distances,
    compute_squared_norms,
)
from knn_fast._typing import Float32Array
from knn_fast._utils.threads import map_ranges

FLOAT32_ERROR = 2.0**-24  # relative error of one float32 operation
EXTRA_ROUNDING_STEPS = 4  # operations on a coordinate besides its summation
MIN_DIMS_REDUCTION = 3  # a projection keeps at most one in this many coordinates

PCA_DIMS_GROUPS = ((8, 16, 24, 32), (48, 64, 96, 128, 160))  # a group is tried only if the previous one prunes enough
PCA_ROWS_PER_COMPONENT = 4
PCA_EXTRA_ROWS = 127  # odd, so that the sample differs from the one on which the components are evaluated
# A large data set gets a larger sample, which finds the weak components better.
ROWS_PER_PCA_ROW = 64
MAX_PCA_ROWS_PER_COMPONENT = 32
SUBSPACE_ITERATIONS = 2
OUTLIER_SQUARED_NORM_RATIO = 4  # rows beyond this multiple of the median squared norm are down-weighted
SUFFICIENT_CANDIDATE_RATIO = 1.05  # below it, no more components are tried
ACCEPTABLE_CANDIDATE_RATIO = 1.2  # below it, the next group is not tried

COLUMNS_PER_SUM = 6
SUM_COUNT_MULTIPLE = 8
MAX_SUM_COUNT = 256
GROUPING_SAMPLE_SIZE = 256
L1_CANDIDATE_RATIO_EXPONENT = 0.75

MULTIPLY_ADDS_PER_COPIED_BYTE = 32


class Projection(NamedTuple):
    dims: int
    basis: Float32Array
    """One direction in each column."""
    origin: Float32Array
    candidate_ratio: float
    """The number of sample rows that pass the filter for each true neighbor."""
    relative_error: float
    """What the projection's rounding adds to `Embedding.embedding_relative_error`."""


def fit_pca_projections(
    statistics: SampleStatistics,
    sample_points: Callable[[int], Float32Array],
    is_within_cost_budget: Callable[[int], bool],
    row_count: int,
    n_jobs: int | None,
) -> Iterator[Projection]:
    """Yield L2 projections with increasing `dims`, until more components would not prune much better."""
    input_dims = statistics.points.shape[1]
    for group in PCA_DIMS_GROUPS:
        group_dims = [dims for dims in group if dims <= input_dims / MIN_DIMS_REDUCTION and is_within_cost_budget(dims)]
        if not group_dims:
            return
        max_dims = group_dims[-1]
        affordable_size = min(row_count // ROWS_PER_PCA_ROW, MAX_PCA_ROWS_PER_COMPONENT * max_dims)
        points = sample_points(max(PCA_ROWS_PER_COMPONENT * max_dims, affordable_size) + PCA_EXTRA_ROWS)
        origin = _center_and_weight_points(points, statistics.center)
        basis = _compute_principal_components(points, max_dims, n_jobs)
        projected = _multiply_matrices(statistics.points, basis, n_jobs)
        for dims in group_dims:
            if dims < max_dims and not dims > statistics.effective_rank / 2:
                continue
            # For both q and x, each of the `dims` float32 sums has this error, relative to the row's norm.
            sum_error = (input_dims + EXTRA_ROUNDING_STEPS) * FLOAT32_ERROR
            relative_error = 2 * math.sqrt(dims) * sum_error
            leading_coordinates = np.ascontiguousarray(projected[:, :dims])
            candidate_ratio = _measure_candidate_ratio(statistics, leading_coordinates, relative_error)
            yield Projection(dims, basis[:, :dims], origin, candidate_ratio, relative_error)
            if candidate_ratio < SUFFICIENT_CANDIDATE_RATIO:
                return
        if candidate_ratio < ACCEPTABLE_CANDIDATE_RATIO:
            return
        squared_residual = compute_median(statistics.squared_norms - compute_squared_norms(projected))
        if squared_residual > compute_median(statistics.nearest_squared_distances):
            return


def fit_group_sum_projections(
    statistics: SampleStatistics, is_within_cost_budget: Callable[[int], bool], n_jobs: int | None
) -> Iterator[Projection]:
    """Yield at most one L1 projection, in which each coordinate is the sum of a cluster of correlated columns."""
    input_dims = statistics.points.shape[1]
    dims = input_dims // (COLUMNS_PER_SUM * SUM_COUNT_MULTIPLE) * SUM_COUNT_MULTIPLE
    dims = min(max(dims, SUM_COUNT_MULTIPLE), MAX_SUM_COUNT)
    if dims > input_dims / MIN_DIMS_REDUCTION or not is_within_cost_budget(dims):
        return
    sample = statistics.points[:: max(len(statistics.points) // GROUPING_SAMPLE_SIZE, 1)]
    groups = kernels.assign_kmeans_seeds(np.ascontiguousarray(sample.T), kernels.generate_uniforms(dims), dims)
    basis = (groups[:, None] == np.arange(dims)).astype(np.float32)
    group_sizes = basis.sum(axis=0).clip(1)
    # The error of a sum is relative to the L1 norm of its summands, which is within sqrt(input_dims) of the L2 norm.
    sum_error = (float(group_sizes.max()) + EXTRA_ROUNDING_STEPS) * FLOAT32_ERROR
    relative_error = 2 * math.sqrt(input_dims) * sum_error
    # The candidate ratio under L1 is estimated from that of the same groups under L2.
    projected = _multiply_matrices(statistics.points, basis / np.sqrt(group_sizes), n_jobs)
    l2_candidate_ratio = _measure_candidate_ratio(statistics, projected, relative_error)
    yield Projection(dims, basis, statistics.center, l2_candidate_ratio**L1_CANDIDATE_RATIO_EXPONENT, relative_error)


def _measure_candidate_ratio(statistics: SampleStatistics, projected: Float32Array, relative_error: float) -> float:
    queries = statistics.points[statistics.query_indices] + statistics.center
    error_margins = relative_error * np.sqrt(compute_squared_norms(queries))
    thresholds = (np.sqrt(statistics.nearest_squared_distances.clip(0)) + error_margins) ** 2
    projected_queries = projected[statistics.query_indices]
    lower_bounds = compute_squared_distances(projected, compute_squared_norms(projected), projected_queries)
    candidate_count = float((lower_bounds <= thresholds).sum(axis=0).mean()) - 1  # without the query itself
    return max(candidate_count, 1)


def _center_and_weight_points(points: Float32Array, initial_center: Float32Array) -> Float32Array:
    """Center `points` in place and down-weight its outliers. Return the weighted mean.

    Unlike a median, a mean lies in every affine subspace that contains the rows.
    """
    points -= initial_center
    squared_norms = compute_squared_norms(points)
    outlier_threshold = OUTLIER_SQUARED_NORM_RATIO * compute_median(squared_norms) + 1e-30
    weights = 1 / np.sqrt(np.maximum(squared_norms, outlier_threshold))
    mean_offset: Float32Array = np.einsum("i,ij->j", weights / weights.sum(), points)
    points -= mean_offset
    points *= weights[:, None]
    return initial_center + mean_offset


def _compute_principal_components(points: Float32Array, component_count: int, n_jobs: int | None) -> Float32Array:
    """Use subspace iteration, which also orders the components by decreasing variance."""
    transposed_points = np.ascontiguousarray(points.T)
    components: NDArray[np.floating] = points[np.arange(component_count) * len(points) // component_count]
    for _ in range(SUBSPACE_ITERATIONS):
        scores = _multiply_matrices(points, components.T, n_jobs)
        components = kernels.orthonormalize_rows(_multiply_matrices(transposed_points, scores, n_jobs).T)
    return components.T.astype(np.float32)


def _multiply_matrices(left: Float32Array, right: NDArray[np.floating], n_jobs: int | None) -> Float32Array:
    product = np.empty((len(left), right.shape[1]), np.float32)
    right = np.ascontiguousarray(right, np.float32)

    def multiply_range(row_range: slice) -> None:
        product[row_range] = kernels.multiply_matrices(left[row_range], right)

    map_ranges(multiply_range, len(left), right.size // MULTIPLY_ADDS_PER_COPIED_BYTE, n_jobs)
    return product
