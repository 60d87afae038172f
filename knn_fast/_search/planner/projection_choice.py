"""Chooses, by estimated cost, which projections to fit, and the best of them for a plain scan and for a cascade."""

from collections.abc import Callable

from knn_fast._search.planner import thresholds
from knn_fast._search.planner.cell_plans import estimate_cascade
from knn_fast._search.planner.cost_model import Cost, CostModel
from knn_fast._search.planner.projection import Projection, fit_group_sum_projections, fit_pca_projections
from knn_fast._search.planner.sample_statistics import SampleStatistics
from knn_fast._typing import Float32Array


def estimate_shared_cost(model: CostModel, projection: Projection | None) -> Cost:
    """Return the cost that all plans with this projection have in common."""
    if projection is None:
        return model.estimate_common()
    return model.estimate_common() + model.estimate_projection(projection.dims, projection.candidate_ratio)


def fit_projections(
    model: CostModel,
    statistics: SampleStatistics,
    sample_points: Callable[[int], Float32Array],
    best_cost: float,
    n_jobs: int | None,
) -> list[Projection]:
    """Return projections of increasing `dims`, without those on which no index could cost less than `best_cost`."""
    embedding = model.embedding
    is_large = model.row_count >= thresholds.MIN_LARGE_PROJECTED_ROWS
    min_dims_per_rank = thresholds.MIN_LARGE_DIMS_PER_RANK if is_large else thresholds.MIN_DIMS_PER_EFFECTIVE_RANK
    is_high_rank = statistics.effective_rank > embedding.dims / min_dims_per_rank
    if embedding.whitening is not None or is_high_rank:
        return []

    def is_within_cost_budget(dims: int) -> bool:
        search_ns = min(model.estimate_full_scan(dims).query_ns, thresholds.BEST_CASE_TREE_QUERY_NS)
        shared_cost = model.estimate_common() + model.estimate_projection(dims, candidate_ratio=1)
        return (shared_cost + model.estimate_projection_fit() + Cost(0, search_ns)).amortized_cost < best_cost

    if not embedding.is_l2:
        return list(fit_group_sum_projections(statistics, is_within_cost_budget, n_jobs))
    return list(fit_pca_projections(statistics, sample_points, is_within_cost_budget, model.row_count, n_jobs))


def choose_scan_projection(model: CostModel, projections: list[Projection], best_cost: float) -> Projection | None:
    """Return the projection with the cheapest scan, unless no index on it could cost less than `best_cost`."""

    def score_projection(projection: Projection) -> float:
        return (estimate_shared_cost(model, projection) + model.estimate_full_scan(projection.dims)).amortized_cost

    best = min(projections, key=score_projection, default=None)
    if best is None or estimate_shared_cost(model, best).amortized_cost > best_cost:
        return None
    return best


def choose_cascade_projection(
    model: CostModel, projections: list[Projection], statistics: SampleStatistics
) -> Projection:
    def score_projection(projection: Projection) -> float:
        shared_cost = estimate_shared_cost(model, projection._replace(candidate_ratio=1))
        return (shared_cost + estimate_cascade(model, projection, statistics)).amortized_cost

    return min(projections, key=score_projection)
