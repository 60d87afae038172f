"""Estimates of build and query time on one core, from a table of coefficients for each instruction set."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from knn_fast._kernels import ACTIVE_VARIANT
from knn_fast._metrics.embedding import Embedding
from knn_fast._search.arithmetic import ceil_div, round_up
from knn_fast._search.planner.sample_statistics import MAX_ASSIGNMENT_AXES
from knn_fast._search.planner.sample_tree import TreeSampleRun

SMALL_BATCH_SIZE = 1000  # queries
CODES_PER_WORD = 8
BITS_PER_WORD = 64
CODES_PER_DOT_PRODUCT = 4
PROJECTION_PANEL_COLUMNS = 32


class CostCoefficients(NamedTuple):
    """Every estimate is linear in the fields that end in `_ns`. The other fields model how much work there is.

    The defaults minimize the time lost to wrong choices over AVX-512 timings of a few thousand random data sets with 5
    to 1,024 columns. Those of projections and of the masked scan are set by hand.
    """

    # Every plan: copying the rows, embedding a query and refining its candidates.
    build_ns: float = 640_000
    build_dim_ns: float = 4100
    build_row_ns: float = 18
    build_byte_ns: float = 1 / 5
    query_dim_ns: float = 2
    refine_row_ns: float = 4
    refine_byte_ns: float = 1 / 85
    refined_per_neighbor: float = 1.15

    # The quantized scan.
    scan_slowdown: float = 1  # of the inner loops of all scans and projections, for vectors narrower than AVX-512
    scan_query_ns: float = 200
    scan_row_ns: float = 3 / 60
    scan_l2_word_ns: float = 1 / 60
    scan_l1_word_ns: float = 1.3 / 60
    scan_candidate_ns: float = 2.6
    scan_false_positive_factor: float = 15
    scan_false_positive_exponent: float = 0.27
    scan_tight_distance_ratio: float = 0.04
    categorical_scan_fraction: float = 1 / 3

    # The masked scan, which abandons most rows after a part of their columns.
    masked_row_ns: float = 0.03
    masked_value_ns: float = 1 / 100

    # Norm buckets.
    bucket_build_row_ns: float = 10
    bucket_build_value_ns: float = 1 / 4
    bucket_query_ns: float = 110
    bucket_candidate_ns: float = 12 / 220
    bucket_candidate_dim_ns: float = 1 / 220
    bucket_row_ns: float = 1.4 / 120
    bucket_product_ns: float = 1 / 120
    bucket_near_tie_ns: float = 16 / 1.7
    bucket_near_tie_dim_ns: float = 1 / 1.7

    # Inverted lists.
    list_build_ns: float = 350_000
    list_build_axis_ns: float = 5200
    list_build_row_ns: float = 22
    list_build_value_ns: float = 0.4
    list_assignment_ns: float = 1 / 300
    list_query_ns: float = 240
    list_candidate_ns: float = 5
    list_quantize_ns: float = 16
    list_quantize_dim_ns: float = 0.4
    list_scanned_per_unpruned: float = 1.5
    list_scanned_per_neighbor: float = 2
    list_scan_time_ratio: float = 0.8
    list_candidate_exponent: float = 0.39
    list_extra_count: float = 24

    # Voronoi cells, and the full codes of a cascade.
    cell_query_ns: float = 1800
    cell_bound_ns: float = 0.3
    cell_product_ns: float = 1 / 110
    cell_visit_ns: float = 20
    cascade_quantize_ns: float = 0.5
    cascade_row_ns: float = 3
    cascade_value_ns: float = 1 / 130
    cascade_survivor_factor: float = 2.5
    cascade_rank_exponent: float = 0.5

    # Trees.
    tree_build_row_ns: float = 4
    tree_build_value_ns: float = 2.2
    tree_query_ns: float = 100
    tree_row_ns: float = 9 / 32
    tree_value_ns: float = 1 / 32
    unmeasured_tree_query_ns: float = 200
    tree_linear_growth_dimension: float = 13.6
    tree_saturation_growth: float = 0.31
    tree_saturation_exponent: float = 8
    tree_scanned_k_exponent: float = 0.22
    tree_scanned_per_unpruned: float = 2.7
    tree_scanned_per_neighbor: float = 6
    tree_time_row_exponent: float = 0.9
    tree_time_k_exponent: float = 0.23
    tree_time_spread_growth: float = 0  # where the density varies, the queries of a packet share fewer leaves
    tree_l1_time_ratio: float = 1

    # Projections.
    projection_fit_ns: float = 600_000
    projection_fit_dim_ns: float = 2500
    projection_product_ns: float = 1 / 90
    projection_dim_ns: float = 0.1
    projection_refine_row_ns: float = 10
    projection_refine_byte_ns: float = 1 / 60
    projection_query_time_ratio: float = 2
    projection_false_positive_factor: float = 3.3
    projection_false_positive_exponent: float = 1.2
    projection_extra_k: float = 4
    projection_noise_ratio: float = 1.05


# From bench/calibrate.py on Zen 3. The times are scaled to the processor of the defaults, so only their ratios differ.
AVX2_COEFFICIENTS = CostCoefficients(
    scan_slowdown=2,
    build_ns=150_000,
    build_dim_ns=450,
    build_row_ns=15,
    build_byte_ns=0.17,
    refine_byte_ns=0.018,
    scan_query_ns=110,
    scan_l2_word_ns=0.02,
    scan_l1_word_ns=0.014,
    scan_candidate_ns=3.1,
    bucket_build_value_ns=0.32,
    bucket_query_ns=80,
    bucket_candidate_ns=0.23,
    bucket_candidate_dim_ns=0.0004,
    bucket_near_tie_ns=14,
    bucket_near_tie_dim_ns=0.068,
    list_build_ns=210_000,
    list_build_axis_ns=2700,
    list_build_row_ns=49,
    list_build_value_ns=0.76,
    list_assignment_ns=0.011,
    list_query_ns=160,
    list_candidate_ns=9.7,
    list_quantize_ns=13,
    tree_build_row_ns=4.9,
    tree_build_value_ns=2,
    tree_query_ns=66,
    # These six fit the ratio of a tree's time to the best scan's, on data sets for which the two estimates are close.
    tree_row_ns=0.016,
    tree_value_ns=0.057,
    tree_time_row_exponent=0.85,
    tree_time_k_exponent=0.17,
    tree_time_spread_growth=0.42,
    tree_l1_time_ratio=1.6,
    projection_product_ns=0.0062,
    projection_dim_ns=0.063,
    projection_refine_byte_ns=0.011,
)
VNNI_PRODUCT_TIME_RATIO = 0.6  # to AVX2; from instruction counts, not measured
COEFFICIENTS_BY_VARIANT = {
    "avx512": CostCoefficients(),
    "avxvnni": AVX2_COEFFICIENTS._replace(
        scan_l2_word_ns=VNNI_PRODUCT_TIME_RATIO * AVX2_COEFFICIENTS.scan_l2_word_ns,
        bucket_product_ns=VNNI_PRODUCT_TIME_RATIO * AVX2_COEFFICIENTS.bucket_product_ns,
    ),
    "avx2": AVX2_COEFFICIENTS,
    "neon": CostCoefficients(scan_slowdown=2),
    "portable": CostCoefficients(scan_slowdown=4),
}
DEFAULT_COEFFICIENTS = COEFFICIENTS_BY_VARIANT[ACTIVE_VARIANT]
TIME_COEFFICIENT_NAMES = tuple(name for name in CostCoefficients._fields if name.endswith("_ns"))


@dataclass(slots=True)  # not frozen, which would double the time to create one
class Cost:
    build_ns: float = 0
    query_ns: float = 0

    def __add__(self, other: Cost) -> Cost:
        return Cost(self.build_ns + other.build_ns, self.query_ns + other.query_ns)

    @property
    def amortized_cost(self) -> float:
        """The geometric mean of a query's cost in a small batch, build included, and in an unbounded batch.

        The batch size is unknown. Of two plans, the one with the lower value has the smaller worst-case slowdown.
        """
        return math.sqrt(self.query_ns * (self.query_ns + self.build_ns / SMALL_BATCH_SIZE))

    def get_query_budget(self, amortized_cost: float) -> float:
        """Return how much `query_ns` can increase before the given amortized cost is reached."""
        half_build_ns = self.build_ns / SMALL_BATCH_SIZE / 2
        return math.hypot(half_build_ns, amortized_cost) - half_build_ns - self.query_ns


class CostModel(NamedTuple):
    """The estimates for one data set. A plan's cost is `estimate_common()` plus the estimates of its components.

    `dims` counts the coordinates after any projection. The fractions and ratios are those of `SampleStatistics`.
    """

    coefficients: CostCoefficients
    row_count: int
    row_bytes: int
    k: int
    embedding: Embedding

    def estimate_common(self) -> Cost:
        c = self.coefficients
        row_ns = c.build_row_ns + c.build_byte_ns * self.row_bytes
        build_ns = c.build_ns + c.build_dim_ns * self.embedding.dims + row_ns * self.row_count
        query_ns = c.query_dim_ns * self.embedding.dims + self._estimate_refinement(c.refined_per_neighbor * self.k)
        return Cost(build_ns, query_ns)

    def estimate_full_scan(self, dims: int, unpruned_fraction: float = 1, neighbor_distance_ratio: float = 1) -> Cost:
        c = self.coefficients
        # Within a tight cluster the quantization step is large relative to the distances, so more rows are refined.
        cluster_size = unpruned_fraction * self.row_count
        tightness = math.sqrt(c.scan_tight_distance_ratio / max(neighbor_distance_ratio, c.scan_tight_distance_ratio))
        false_positive_rate = c.scan_false_positive_factor * (1 - unpruned_fraction) * tightness
        false_positive_count = false_positive_rate * math.pow(cluster_size, c.scan_false_positive_exponent)
        scan_ns = self.row_count * self._estimate_row_scan(dims)
        candidates_ns = c.scan_candidate_ns * math.sqrt(self.k * self.row_count)
        return Cost(0, c.scan_query_ns + scan_ns + candidates_ns + self._estimate_refinement(false_positive_count))

    def estimate_masked_scan(self, unpruned_fraction: float) -> Cost:
        c = self.coefficients
        row_ns = (c.masked_row_ns + c.masked_value_ns * len(self.embedding.weight)) * c.scan_slowdown
        return Cost(0, c.scan_query_ns + unpruned_fraction * self.row_count * row_ns)

    def estimate_categorical_scan(self, dims: int) -> Cost:
        """Axis-aligned splits separate categories, so most inverted lists are pruned."""
        return Cost(0, self.coefficients.categorical_scan_fraction * self.estimate_full_scan(dims).query_ns)

    def estimate_norm_sorted_scan(self, dims: int, near_tie_fraction: float) -> Cost:
        c = self.coefficients
        build_ns = self.row_count * (c.bucket_build_row_ns + c.bucket_build_value_ns * dims)
        candidate_count = self.k * math.sqrt(self.row_count)
        candidates_ns = candidate_count * (c.bucket_candidate_ns + c.bucket_candidate_dim_ns * dims)
        product_count = ceil_div(dims, CODES_PER_DOT_PRODUCT)
        row_ns = (c.bucket_row_ns + c.bucket_product_ns * product_count) * c.scan_slowdown
        near_tie_ns = near_tie_fraction * (c.bucket_near_tie_ns + c.bucket_near_tie_dim_ns * dims)
        return Cost(build_ns, c.bucket_query_ns + candidates_ns + self.row_count * (row_ns + near_tie_ns))

    def estimate_inverted_lists(self, dims: int, list_count: int, unpruned_fraction: float) -> Cost:
        c = self.coefficients
        axis_count = min(dims, MAX_ASSIGNMENT_AXES)
        row_ns = c.list_build_row_ns + c.list_build_value_ns * dims + c.list_assignment_ns * list_count * axis_count
        build_ns = c.list_build_ns + c.list_build_axis_ns * axis_count + row_ns * self.row_count

        unpruned_count = c.list_scanned_per_unpruned * unpruned_fraction * self.row_count
        scanned_count = min(unpruned_count + c.list_scanned_per_neighbor * self.k, self.row_count)
        scan_ns = c.list_scan_time_ratio * scanned_count * self._estimate_row_scan(dims)
        candidates_ns = c.list_candidate_ns * math.sqrt(self.k) * math.pow(scanned_count, c.list_candidate_exponent)
        # The query is quantized once for each list that it scans. Small clusters get extra lists of their own.
        scanned_list_count = (list_count + c.list_extra_count) * scanned_count / self.row_count
        quantize_ns = scanned_list_count * (c.list_quantize_ns + c.list_quantize_dim_ns * dims)
        return Cost(build_ns, c.list_query_ns + scan_ns + candidates_ns + quantize_ns)

    def estimate_tree_build(self, dims: int) -> Cost:
        c = self.coefficients
        return Cost(self.row_count * (c.tree_build_row_ns + c.tree_build_value_ns * dims))

    def estimate_tree(self, dims: int, run: TreeSampleRun | None, unpruned_fraction: float) -> Cost:
        """`run` is None for a tree that is too small, or has too few dimensions, to be worth measuring."""
        c = self.coefficients
        build_ns = self.estimate_tree_build(dims).build_ns
        if run is None:
            return Cost(build_ns, c.unmeasured_tree_query_ns)
        # The scanned rows grow as a power of the tree's size: slowly in few dimensions, and linearly if the sample
        # tree pruned nothing.
        scanned_fraction = min(run.scanned_count / run.sample_size, 1)
        saturation = c.tree_saturation_growth * math.pow(scanned_fraction, c.tree_saturation_exponent)
        exponent = min(math.sqrt(run.intrinsic_dimension / c.tree_linear_growth_dimension) + saturation, 1)
        size_factor = math.pow(self.row_count / run.sample_size, exponent)
        k_factor = math.pow(self.k / run.k, c.tree_scanned_k_exponent * (1 - exponent))
        unpruned_count = c.tree_scanned_per_unpruned * unpruned_fraction * self.row_count
        cluster_limit = unpruned_count + c.tree_scanned_per_neighbor * self.k + run.scanned_count
        scanned_count = min(run.scanned_count * size_factor * k_factor, self.row_count, cluster_limit)
        work = math.pow(scanned_count, c.tree_time_row_exponent) * math.pow(self.k, c.tree_time_k_exponent)
        work *= math.exp(c.tree_time_spread_growth * run.radius_spread)
        if not self.embedding.is_l2:
            work *= c.tree_l1_time_ratio
        return Cost(build_ns, c.tree_query_ns + work * (c.tree_row_ns + c.tree_value_ns * dims))

    def estimate_projection_fit(self) -> Cost:
        c = self.coefficients
        return Cost(c.projection_fit_ns + c.projection_fit_dim_ns * self.embedding.dims)

    def estimate_projection(self, dims: int, candidate_ratio: float) -> Cost:
        c = self.coefficients
        input_dim_ns = c.projection_product_ns * round_up(dims, PROJECTION_PANEL_COLUMNS) + c.projection_dim_ns
        row_ns = self.embedding.dims * input_dim_ns * c.scan_slowdown
        # One extra candidate for one sample query raises the ratio by 3%, which is treated as sampling noise.
        excess_ratio = math.pow(candidate_ratio, c.projection_false_positive_exponent) - c.projection_noise_ratio
        false_positive_rate = c.projection_false_positive_factor * max(excess_ratio, 0)
        false_positive_count = false_positive_rate * (self.k + c.projection_extra_k)
        refine_ns = false_positive_count * (c.projection_refine_row_ns + c.projection_refine_byte_ns * self.row_bytes)
        return Cost(self.row_count * row_ns, c.projection_query_time_ratio * row_ns + refine_ns)

    def _estimate_refinement(self, candidate_count: float) -> float:
        c = self.coefficients
        return candidate_count * (c.refine_row_ns + c.refine_byte_ns * self.row_bytes)

    def _estimate_row_scan(self, dims: int) -> float:
        """For binary rows, this assumes that half of the bits are set."""
        c = self.coefficients
        word_count = ceil_div(dims, BITS_PER_WORD if self.embedding.bit_distance else CODES_PER_WORD)
        word_ns = c.scan_l2_word_ns if self.embedding.is_l2 else c.scan_l1_word_ns
        return (c.scan_row_ns + word_count * word_ns) * c.scan_slowdown
