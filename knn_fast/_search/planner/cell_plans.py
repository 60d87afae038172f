"""Plans and cost estimates for the scan of Voronoi cells, with or without a cascade (src/scan/cell_scan.pyx)."""

import math
from typing import NamedTuple

from knn_fast._search.planner.cost_model import Cost, CostModel
from knn_fast._search.planner.projection import Projection
from knn_fast._search.planner.sample_statistics import SampleStatistics

TARGET_CELL_ROWS = 256
MIN_CELL_COUNT = 32
MAX_CELL_COUNT = 256
MIN_SAMPLE_ROWS_PER_CELL = 16
ROWS_PER_SAMPLE_ROW = 32
MAX_SAMPLE_SIZE = 8192
MIN_SCANNED_CELL_COUNT = 6
# Below this ratio of a neighbor's squared distance to a row's squared norm, codes around one center are too coarse.
MIN_NEIGHBOR_DISTANCE_RATIO = 0.1
MAX_FRACTION_OF_BALL_UNPRUNED = 0.8  # if balls prune about as well as hyperplanes, lists with own centers are better


class CellSizes(NamedTuple):
    cell_count: int
    sample_size: int
    """The number of rows to which the centroids are fitted."""


def choose_cell_sizes(row_count: int) -> CellSizes:
    cell_count = min(row_count // TARGET_CELL_ROWS, MAX_CELL_COUNT)
    sample_size = min(row_count // ROWS_PER_SAMPLE_ROW, MAX_SAMPLE_SIZE)
    return CellSizes(cell_count, max(sample_size, MIN_SAMPLE_ROWS_PER_CELL * cell_count))


def are_cells_applicable(model: CostModel, statistics: SampleStatistics) -> bool:
    return (
        model.embedding.is_l2
        and choose_cell_sizes(model.row_count).cell_count >= MIN_CELL_COUNT
        and statistics.neighbor_distance_ratio >= MIN_NEIGHBOR_DISTANCE_RATIO
    )


def may_cells_outprune_balls(statistics: SampleStatistics) -> bool:
    return statistics.unseparated_fraction < MAX_FRACTION_OF_BALL_UNPRUNED * statistics.unpruned_fraction


def estimate_cell_scan(model: CostModel, dims: int, statistics: SampleStatistics) -> Cost:
    c = model.coefficients
    cell_count, sample_size = choose_cell_sizes(model.row_count)
    assignment_ns = cell_count * (c.cell_bound_ns + dims * c.cell_product_ns * c.scan_slowdown)
    # Seeding takes about twice as long for a sample row as the assignment does.
    build_ns = c.list_build_ns + (model.row_count + 2 * sample_size) * assignment_ns
    build_ns += model.row_count * (c.list_build_row_ns + c.list_build_value_ns * dims)

    fraction = min(statistics.unseparated_fraction + MIN_SCANNED_CELL_COUNT / cell_count, 1)
    scanned_model = model._replace(row_count=math.ceil(fraction * model.row_count))
    cluster_fraction = min(statistics.unpruned_fraction / fraction, 1)
    scan = scanned_model.estimate_full_scan(dims, cluster_fraction, statistics.neighbor_distance_ratio)
    # A query is assigned once to sort its batch, and once for its bounds.
    query_ns = c.cell_query_ns + 2 * assignment_ns + fraction * cell_count * c.cell_visit_ns
    return scan + Cost(build_ns, query_ns)


def estimate_cascade(model: CostModel, projection: Projection, statistics: SampleStatistics) -> Cost:
    """Excludes the projection itself."""
    c = model.coefficients
    full_dims = model.embedding.dims
    # The ratio was measured at the distance of the nearest sample row, which is a neighbor of this rank among all rows.
    sample_rank = model.row_count / len(statistics.points)
    rank_factor = math.pow(model.k / sample_rank, c.cascade_rank_exponent)
    survivor_count = c.cascade_survivor_factor * projection.candidate_ratio * sample_rank * rank_factor
    survivor_ns = c.cascade_row_ns + c.cascade_value_ns * full_dims * c.scan_slowdown
    quantize_ns = c.cascade_quantize_ns * full_dims
    full_codes = Cost(model.row_count * quantize_ns, quantize_ns + min(survivor_count, model.row_count) * survivor_ns)
    return estimate_cell_scan(model, projection.dims, statistics) + full_codes
