"""Counts the work of a few queries in a tree over a sample, from which the cost model extrapolates."""

from typing import NamedTuple

import numpy as np

from knn_fast._kernels import kernels
from knn_fast._search.planner.dense_build import build_dense_index
from knn_fast._search.planner.plan import TreePlan
from knn_fast._typing import Array, Float64Array

SAMPLE_TREE_QUERY_COUNT = 32
MIN_SAMPLE_TREE_K = 5  # also the number of neighbors from which the intrinsic dimension is estimated
MAX_LOG_DISTANCE_RATIO = 3  # limits the effect of near duplicates on that estimate
MAX_INTRINSIC_DIMENSION_RATIO = 1.5  # to the number of coordinates
MAX_RADIUS_SPREAD = 0.6  # that of heavy tails; duplicates would exceed any limit


class TreeSampleRun(NamedTuple):
    sample_size: int
    k: int
    scanned_count: float
    """The mean number of rows scanned for a query."""
    intrinsic_dimension: float
    radius_spread: float
    """The standard deviation of the logarithm of the neighbor distance. It is near 0 if the density is even."""


def measure_sample_tree(plan: TreePlan, sample: Array, k: int) -> TreeSampleRun | None:
    """Return None if a query has an invalid value. The full build reports that row."""
    k = max(k, MIN_SAMPLE_TREE_K)
    built = build_dense_index(plan, sample, np.arange(len(sample), dtype=np.int32), None, 1)
    request = kernels.KernelRequest(k, query_row_ids=built.stored_row_ids)
    query_order = kernels.sample_stratified(built.stored_row_ids, SAMPLE_TREE_QUERY_COUNT)
    distances = np.empty((SAMPLE_TREE_QUERY_COUNT, k))
    writer = kernels.RectangularWriter(distances, np.empty(distances.shape, np.int64))
    try:
        built.compiled.search(request, built.stored_rows, writer, 0, SAMPLE_TREE_QUERY_COUNT, query_order)
    except kernels.InvalidQueryError:
        return None
    log_radii = _compute_log_radii(distances[:, :MIN_SAMPLE_TREE_K], plan.space)
    return TreeSampleRun(
        sample_size=len(sample),
        k=k,
        scanned_count=request.scanned_count / SAMPLE_TREE_QUERY_COUNT,
        intrinsic_dimension=_estimate_intrinsic_dimension(log_radii, plan.space.dims),
        radius_spread=min(float(log_radii[:, -1].std()), MAX_RADIUS_SPREAD),
    )


def _compute_log_radii(distances: Float64Array, space: kernels.FilterSpace) -> Float64Array:
    embedding = space.embedding_spec
    is_squared_length = embedding.is_l2 and embedding.transform != "quadratic"
    return np.log(distances.clip(1e-300, 1e300)) / (2 if is_squared_length else 1)


def _estimate_intrinsic_dimension(log_radii: Float64Array, dims: int) -> float:
    """The maximum likelihood estimate of Levina and Bickel: about r**dimension rows lie within a radius r."""
    log_ratios = np.minimum(log_radii[:, -1:] - log_radii[:, :-1], MAX_LOG_DISTANCE_RATIO)
    return min(1 / (float(log_ratios.mean()) + 1e-3), MAX_INTRINSIC_DIMENSION_RATIO * dims)
