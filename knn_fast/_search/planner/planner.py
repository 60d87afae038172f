"""Lists the candidate plans for a dense data set, and chooses the one with the lowest estimated cost.

Listing a tree or a projection requires measurements on a sample. `choose_plan` skips those that cannot be best.
"""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

from knn_fast._kernels import kernels
from knn_fast._search.dense_dataset import DenseDataset
from knn_fast._search.params import NON_TREE_ALGORITHMS, BuildParams
from knn_fast._search.planner import cell_plans, thresholds
from knn_fast._search.planner.cost_model import DEFAULT_COEFFICIENTS, Cost, CostCoefficients, CostModel
from knn_fast._search.planner.dense_build import project_rows
from knn_fast._search.planner.plan import Plan, ScanPlan, TreePlan
from knn_fast._search.planner.projection import Projection
from knn_fast._search.planner.projection_choice import (
    choose_cascade_projection,
    choose_scan_projection,
    estimate_shared_cost,
    fit_projections,
)
from knn_fast._search.planner.sample_statistics import SAMPLE_QUERY_COUNT, SampleStatistics, fit_centroid_partitioner
from knn_fast._search.planner.sample_tree import SAMPLE_TREE_QUERY_COUNT, TreeSampleRun, measure_sample_tree
from knn_fast._typing import Float32Array

type CostFunction = Callable[[CostModel], Cost]


class CandidatePlan(NamedTuple):
    name: str
    plan: Plan
    estimate_index_cost: CostFunction
    """Excludes the costs that all plans in the same space share."""
    projection: Projection | None


class Planner:
    def __init__(
        self, dataset: DenseDataset, params: BuildParams, coefficients: CostCoefficients = DEFAULT_COEFFICIENTS
    ) -> None:
        self._dataset = dataset
        self._algorithm = params.algorithm
        self._n_jobs = params.n_jobs
        self.indexed_count = len(dataset.indexed_row_ids)
        self.unprojected_space = kernels.FilterSpace(dataset.metric_params, dataset.embedding)
        k = max(min(params.expected_k, self.indexed_count // 2), 1)
        self.cost_model = CostModel(coefficients, self.indexed_count, dataset.rows[0].nbytes, k, dataset.embedding)

    def choose_plan(self) -> Plan:
        space = self.unprojected_space
        if self._allows_tree and space.dims <= thresholds.MAX_ALWAYS_TREE_DIMS:
            return self.add_partitioner(self._make_tree_candidate(space, None, None).plan)
        candidates = self._list_candidates(is_exhaustive=False)
        best = candidates[0] if len(candidates) == 1 else min(candidates, key=self._score_candidate)
        return self.add_partitioner(best.plan)

    def list_candidates(self) -> list[CandidatePlan]:
        """Return every applicable plan, ready to build, including those that `choose_plan` would skip."""
        candidates = self._list_candidates(is_exhaustive=True)
        return [candidate._replace(plan=self.add_partitioner(candidate.plan)) for candidate in candidates]

    def estimate_cost(self, candidate: CandidatePlan, coefficients: CostCoefficients | None = None) -> Cost:
        """Return the time of the whole build and of one whole query, under the planner's or other coefficients."""
        model = self.cost_model if coefficients is None else self.cost_model._replace(coefficients=coefficients)
        return estimate_shared_cost(model, candidate.projection) + candidate.estimate_index_cost(model)

    def add_partitioner(self, plan: Plan) -> Plan:
        """Fit the partitioner of `plan`, if it has enough rows to need one."""
        row_count = self.indexed_count
        if isinstance(plan, ScanPlan) and plan.uses_cell_bounds:
            cell_count, sample_size = cell_plans.choose_cell_sizes(row_count)
            points = self.sample_points(plan.space, sample_size)
            return plan._replace(partitioner=fit_centroid_partitioner(points, cell_count, cell_count, plan.space.dims))
        if isinstance(plan, TreePlan):
            small_subtree_count = min(row_count // thresholds.MIN_SUBTREE_ROWS, thresholds.MAX_SMALL_SUBTREE_COUNT)
            partition_count = max(row_count // thresholds.TARGET_SUBTREE_ROWS, small_subtree_count)
        else:
            partition_count = row_count // thresholds.TARGET_LIST_ROWS if plan.uses_inverted_lists else 1
        if partition_count < 2:
            return plan
        if isinstance(plan, TreePlan) or plan.algorithm == "kd_tree":
            return plan._replace(partitioner=self.create_kd_partitioner(plan.space, partition_count))
        return plan._replace(partitioner=self._create_centroid_partitioner(plan.space))

    def create_kd_partitioner(self, space: kernels.FilterSpace, partition_count: int) -> kernels.Partitioner:
        return kernels.KDPartitioner(self.sample_points(space, partition_count * kernels.SAMPLE_ROWS_PER_PARTITION))

    def sample_points(self, space: kernels.FilterSpace, size: int) -> Float32Array:
        """Return the coordinates in `space` of a deterministic sample of the indexed rows."""
        row_ids = kernels.sample_stratified(self._dataset.indexed_row_ids, size)
        return project_rows(space, self._dataset.rows, self._n_jobs, row_ids).points

    def fit_projected_space(self, sample_size: int = 128) -> kernels.FilterSpace | None:
        """Return the space of the best projection, whether or not the rows have low rank. This is for forced plans."""
        statistics = SampleStatistics(self.sample_points(self.unprojected_space, sample_size))
        statistics.effective_rank = 0
        projection = choose_scan_projection(self.cost_model, self._fit_projections(statistics, math.inf), math.inf)
        return None if projection is None else self._create_projected_space(projection)

    def _list_candidates(self, is_exhaustive: bool) -> list[CandidatePlan]:
        candidates = self._list_candidates_in_space(self.unprojected_space, None, is_exhaustive)
        if self._statistics is not None and not self._masks_all_queries:
            best_cost = math.inf if is_exhaustive else min(map(self._score_candidate, candidates))
            projections = self._fit_projections(self._statistics, best_cost)
            projection = choose_scan_projection(self.cost_model, projections, best_cost)
            if projection is not None:
                space = self._create_projected_space(projection)
                candidates += self._list_candidates_in_space(space, projection, is_exhaustive)
            candidates += self._list_cascade_candidates(projections)
        return candidates

    def _score_candidate(self, candidate: CandidatePlan) -> float:
        return self.estimate_cost(candidate).amortized_cost

    def _list_candidates_in_space(
        self, space: kernels.FilterSpace, projection: Projection | None, is_exhaustive: bool
    ) -> list[CandidatePlan]:
        scans = self._list_scan_candidates(space, projection, is_exhaustive)
        considers_tree = space.dims <= thresholds.MAX_TREE_DIMS if is_exhaustive else self._tree_may_prune(space)
        if not (self._allows_tree and considers_tree):
            return scans
        if projection is not None and self._masked_query_fraction > thresholds.MAX_UNMASKED_QUERY_FRACTION:
            return scans  # a tree cannot mask a column after a projection

        model = self.cost_model
        fixed_cost = estimate_shared_cost(model, projection) + model.estimate_tree_build(space.dims)
        query_budget_ns = fixed_cost.get_query_budget(min(map(self._score_candidate, scans)))
        if not self._tree_fits_memory_budget(space):
            query_budget_ns /= thresholds.MIN_SPEEDUP_OVER_MEMORY_BUDGET
        if query_budget_ns <= 0 and not is_exhaustive:
            return scans
        if self.indexed_count <= thresholds.MIN_ROWS_PER_SAMPLE_QUERY * SAMPLE_TREE_QUERY_COUNT:
            # Too few rows to measure. A tree is used if its build alone does not exceed the budget.
            tree = self._make_tree_candidate(space, projection, None)
            return [*scans, tree] if is_exhaustive else [tree]

        run = self._measure_tree(space, query_budget_ns)
        if run is None:
            return scans
        tree = self._make_tree_candidate(space, projection, run)
        return [*scans, tree] if is_exhaustive or tree.plan.query_cost_ns < query_budget_ns else scans

    # Sample statistics

    @cached_property
    def _statistics(self) -> SampleStatistics | None:
        """None if they would not affect the plan enough to offset their cost, or would not describe the queries."""
        embedding = self._dataset.embedding
        if embedding.has_distant_queries:
            return None
        if embedding.dims < thresholds.MIN_STATISTICS_DIMS or embedding.bit_distance or embedding.one_hot:
            return None
        is_wide = embedding.dims >= thresholds.MIN_WIDE_DIMS
        if self.indexed_count < (thresholds.MIN_WIDE_STATISTICS_ROWS if is_wide else thresholds.MIN_STATISTICS_ROWS):
            return None
        return self._compute_statistics(thresholds.STATISTICS_SAMPLE.get_size(self.indexed_count))

    def _compute_statistics(self, sample_size: int) -> SampleStatistics:
        points = self.sample_points(self.unprojected_space, sample_size)
        sample_k = self.cost_model.k * len(points) // self.indexed_count + 1
        return SampleStatistics(points, sample_k)

    @property
    def _unpruned_fraction(self) -> float:
        return 1 if self._statistics is None else self._statistics.unpruned_fraction

    # Missing values

    @property
    def _has_no_embedded_bound(self) -> bool:
        """Under nan_euclidean a row's NaN is at 0 from every query, so its column adds nothing to the embedding."""
        return self._dataset.metric_params.kind == "nan_euclidean" and len(self._dataset.nan_fractions) > 0

    @property
    def _allows_tree(self) -> bool:
        embedding = self._dataset.embedding
        if embedding.has_distant_queries and self._algorithm == "auto":  # a sample tree would prune too well
            return embedding.dims <= thresholds.MAX_ALWAYS_TREE_DIMS
        return self._algorithm != "brute" and not self._has_no_embedded_bound

    @cached_property
    def _masks_all_queries(self) -> bool:
        embedding = self._dataset.embedding
        if self._has_no_embedded_bound:
            return True
        if embedding.bit_distance or (embedding.imputation is not None and embedding.is_l2):
            return False
        return bool(self._dataset.nan_fractions.sum() > thresholds.MAX_UNMASKED_NANS_PER_ROW)

    @cached_property
    def _masked_query_fraction(self) -> float:
        """The fraction of queries that take the masked scan, if they lack values as the rows do, independently."""
        nan_fractions, embedding = self._dataset.nan_fractions, self._dataset.embedding
        if self._masks_all_queries:
            return 1
        if len(nan_fractions) == 0 or embedding.bit_distance:
            return 0
        return 1 - float((1 - nan_fractions[embedding.max_missing_contribution > 0]).prod())

    def _add_masked_scan_cost(self, estimate: CostFunction, unpruned_fraction: float, model: CostModel) -> Cost:
        quantized, masked = estimate(model), model.estimate_masked_scan(unpruned_fraction)
        fraction = self._masked_query_fraction
        return Cost(quantized.build_ns, (1 - fraction) * quantized.query_ns + fraction * masked.query_ns)

    # Scans

    @property
    def _list_count(self) -> int:
        return min(self.indexed_count // thresholds.TARGET_LIST_ROWS, thresholds.MAX_CENTROID_COUNT)

    def _list_scan_candidates(
        self, space: kernels.FilterSpace, projection: Projection | None, is_exhaustive: bool
    ) -> list[CandidatePlan]:
        dims = space.dims
        embedding = self._dataset.embedding
        statistics = self._statistics
        unpruned_fraction = self._unpruned_fraction
        needs_rotation = self._needs_rotation(space)
        candidates = []

        def add_candidate(
            name: str,
            auto_algorithm: str,
            estimate: CostFunction,
            *,
            uses_lists: bool = False,
            is_norm_sorted: bool = False,
            scanned_fraction: float = 1,
        ) -> None:
            if self._masked_query_fraction:
                estimate = partial(self._add_masked_scan_cost, estimate, scanned_fraction)
            algorithm = auto_algorithm if self._algorithm == "auto" else self._algorithm
            plan = ScanPlan(
                space,
                algorithm,
                query_cost_ns=estimate(self.cost_model).query_ns,
                needs_rotation=needs_rotation,
                uses_inverted_lists=uses_lists or algorithm != "brute",
                is_norm_sorted=is_norm_sorted,
                uses_int16_codes=not is_norm_sorted and self._should_use_int16_codes(space),
                masks_all_queries=self._masks_all_queries,
            )
            candidates.append(CandidatePlan(name, plan, estimate, projection))

        distance_ratio = 1 if statistics is None else statistics.neighbor_distance_ratio

        def estimate_full_scan(model: CostModel) -> Cost:
            return model.estimate_full_scan(dims, unpruned_fraction, distance_ratio)

        if self._has_no_embedded_bound:
            add_candidate("masked_scan", "brute", estimate_full_scan)
            return candidates
        uses_lists = self._should_scan_in_lists(dims, projection, estimate_full_scan)
        add_candidate("full_scan", "ball_tree" if uses_lists else "brute", estimate_full_scan, uses_lists=uses_lists)

        if self._may_use_norm_buckets(space, is_exhaustive):
            sample_size = thresholds.NEAR_TIE_SAMPLE.get_size(self.indexed_count)
            near_tie_fraction = (statistics or self._compute_statistics(sample_size)).near_tie_fraction
            estimate = partial(CostModel.estimate_norm_sorted_scan, dims=dims, near_tie_fraction=near_tie_fraction)
            add_candidate("norm_sorted_scan", "brute", estimate, is_norm_sorted=True)

        if embedding.one_hot and not embedding.bit_distance and self._list_count >= thresholds.MIN_LIST_COUNT:
            estimate = partial(CostModel.estimate_categorical_scan, dims=dims)
            fraction = self.cost_model.coefficients.categorical_scan_fraction
            add_candidate("categorical_scan", "kd_tree", estimate, uses_lists=True, scanned_fraction=fraction)

        may_prune_lists = is_exhaustive or unpruned_fraction < thresholds.MAX_LIST_UNPRUNED_FRACTION
        if statistics is not None and self._algorithm != "brute" and may_prune_lists:
            list_count = self._list_count
            fraction = unpruned_fraction
            if self._algorithm == "kd_tree":  # a few boxes cannot separate many clusters
                fraction = min(fraction + thresholds.UNPRUNED_BOX_COUNT / max(list_count, 1), 1)
            estimate = partial(
                CostModel.estimate_inverted_lists, dims=dims, list_count=list_count, unpruned_fraction=fraction
            )
            add_candidate("inverted_lists", "ball_tree", estimate, uses_lists=True, scanned_fraction=fraction)

        if statistics is not None and self._allows_cells and cell_plans.may_cells_outprune_balls(statistics):
            estimate = partial(cell_plans.estimate_cell_scan, dims=dims, statistics=statistics)
            candidates.append(self._make_cell_candidate("cell_scan", space, projection, estimate))
        return candidates

    @cached_property
    def _allows_cells(self) -> bool:
        if self._statistics is None or self._algorithm not in ("auto", "ball_tree") or self._masked_query_fraction:
            return False
        return cell_plans.are_cells_applicable(self.cost_model, self._statistics)

    def _list_cascade_candidates(self, projections: list[Projection]) -> list[CandidatePlan]:
        """Return the cascade on the best of `projections`, if any applies."""
        statistics = self._statistics
        if statistics is None or not (projections and self._allows_cells):
            return []
        best = choose_cascade_projection(self.cost_model, projections, statistics)
        estimate = partial(cell_plans.estimate_cascade, projection=best, statistics=statistics)
        space = self._create_projected_space(best)
        # Full codes prune the false positives of the projection, so none of them is refined.
        filtered = best._replace(candidate_ratio=1)
        return [self._make_cell_candidate("cascade", space, filtered, estimate, uses_cascade=True)]

    def _make_cell_candidate(
        self,
        name: str,
        space: kernels.FilterSpace,
        projection: Projection | None,
        estimate: CostFunction,
        *,
        uses_cascade: bool = False,
    ) -> CandidatePlan:
        plan = ScanPlan(
            space,
            "ball_tree",
            query_cost_ns=estimate(self.cost_model).query_ns,
            needs_rotation=self._needs_rotation(space),
            uses_inverted_lists=True,
            uses_cell_bounds=True,
            uses_cascade=uses_cascade,
        )
        return CandidatePlan(name, plan, estimate, projection)

    def _may_use_norm_buckets(self, space: kernels.FilterSpace, is_exhaustive: bool) -> bool:
        """Norm buckets require dot products of codes, and upper bounds that are nearly tight."""
        embedding = self._dataset.embedding
        is_supported = embedding.is_l2 and embedding.preserves_order and not space.has_projection
        if not is_supported or self._algorithm not in NON_TREE_ALGORITHMS:
            return False
        if is_exhaustive and self.indexed_count >= thresholds.NEAR_TIE_SAMPLE.min_size:
            return True
        return kernels.should_use_norm_buckets(self.indexed_count, space.dims, self.cost_model.k)

    def _should_use_int16_codes(self, space: kernels.FilterSpace) -> bool:
        """Finer codes help only if quantization is what loosens the bounds. They take two bytes for each coordinate."""
        embedding = self._dataset.embedding
        if space.has_projection or not (embedding.is_l2 and embedding.preserves_order):
            return False
        if self._dataset.input_row_bytes < 2 * space.dims or space.dims < thresholds.MIN_INT16_DIMS:
            return False
        return self.indexed_count <= thresholds.MAX_INT16_ROWS_PER_NEIGHBOR * self.cost_model.k

    def _should_scan_in_lists(self, dims: int, projection: Projection | None, estimate_scan: CostFunction) -> bool:
        """Even if no list is pruned, lists give clustered rows finer codes and a query a tight initial threshold."""
        statistics = self._statistics
        if statistics is None or self._list_count < thresholds.MIN_LIST_COUNT:
            return False
        if dims <= thresholds.MAX_LOW_DIMS and self._algorithm != "brute":
            return False
        if statistics.unpruned_fraction < thresholds.MAX_CLUSTERED_UNPRUNED_FRACTION:
            return True
        is_large = self._list_count >= thresholds.MIN_LARGE_LIST_COUNT or dims >= thresholds.MIN_LARGE_LIST_DIMS
        if not (is_large and statistics.is_clustered):
            return False
        model = self.cost_model
        scan_cost = estimate_shared_cost(model, projection) + estimate_scan(model)
        cost_with_lists = scan_cost + Cost(model.estimate_inverted_lists(dims, self._list_count, 1).build_ns)
        return cost_with_lists.amortized_cost < thresholds.MAX_LIST_BUILD_SLOWDOWN * scan_cost.amortized_cost

    def _needs_rotation(self, space: kernels.FilterSpace) -> bool:
        embedding = self._dataset.embedding
        if space.has_projection or embedding.one_hot or embedding.has_distant_queries:
            return True
        if self._statistics is not None:
            return self._statistics.needs_rotation
        # A minimal sample saves time even for a few long rows.
        if space.dims < thresholds.MIN_ROTATION_TEST_DIMS or not embedding.is_l2 or embedding.bit_distance:
            return False
        if self.indexed_count <= SAMPLE_QUERY_COUNT + thresholds.MIN_ROTATION_TEST_VALUES // space.dims:
            return False
        return self._compute_statistics(SAMPLE_QUERY_COUNT).needs_rotation

    def _create_centroid_partitioner(self, space: kernels.FilterSpace) -> kernels.Partitioner:
        statistics = self._statistics
        list_count = self._list_count
        min_mean_list_rows = max(thresholds.MIN_MEAN_LIST_ROWS, self.cost_model.k // 2)
        max_count = max(list_count, min(self.indexed_count // min_mean_list_rows, thresholds.MAX_CENTROID_COUNT))
        min_count = list_count
        min_sample_size = thresholds.SAMPLE_ROWS_PER_LIST * list_count
        sample_size = max(min_sample_size, thresholds.MIN_SAMPLE_ROWS_PER_CENTROID * max_count)
        if self._unpruned_fraction < thresholds.MAX_SEPARATED_UNPRUNED_FRACTION:
            # More centroids within well-separated clusters would prune no more rows.
            min_count = min(list_count, thresholds.MIN_SEPARATED_CENTROID_COUNT)
            sample_size = min(sample_size, thresholds.MAX_SEPARATED_SAMPLE_SIZE)
        if statistics is not None and not space.has_projection and len(statistics.points) >= min_sample_size:
            points = statistics.points + statistics.center
        else:
            points = self.sample_points(space, sample_size)
        return fit_centroid_partitioner(points, min_count, max_count)

    # Trees

    def _tree_may_prune(self, space: kernels.FilterSpace) -> bool:
        statistics = self._statistics
        if space.dims > thresholds.MAX_LOW_DIMS:
            return (
                space.dims <= thresholds.MAX_TREE_DIMS
                and self._unpruned_fraction < thresholds.MAX_CLUSTERED_UNPRUNED_FRACTION
                and self._tree_fits_memory_budget(space)
            )
        if statistics is None or statistics.is_clustered:
            return True
        # To prune rows that fill d dimensions, a tree needs several rows in each of the 2**d orthants.
        orthant_count = math.pow(2, min(statistics.effective_rank, space.dims))
        return thresholds.MIN_ROWS_PER_ORTHANT * orthant_count < self.indexed_count

    def _tree_fits_memory_budget(self, space: kernels.FilterSpace) -> bool:
        budget_bytes = thresholds.MAX_TREE_MEMORY_RATIO * self._dataset.input_row_bytes + thresholds.TREE_EXTRA_BYTES
        return thresholds.TREE_BYTES_PER_COORDINATE * space.dims <= budget_bytes

    def _measure_tree(self, space: kernels.FilterSpace, query_budget_ns: float) -> TreeSampleRun | None:
        """Measure trees on growing samples, until the estimate is clearly above or below `query_budget_ns`."""
        plan = TreePlan(space, self._tree_algorithm)
        max_sample_size = self.indexed_count // thresholds.MIN_ROWS_PER_TREE_SAMPLE_ROW
        sample_size = min(self.indexed_count, thresholds.INITIAL_TREE_SAMPLE_SIZE)
        while True:
            row_ids = kernels.sample_stratified(self._dataset.indexed_row_ids, sample_size)
            sample_k = self.cost_model.k * sample_size // self.indexed_count
            run = measure_sample_tree(plan, self._dataset.rows.take(row_ids, axis=0), sample_k)
            if run is None:
                return None
            query_ns = self.cost_model.estimate_tree(space.dims, run, self._unpruned_fraction).query_ns
            margin = thresholds.TREE_ESTIMATE_MARGIN
            is_inconclusive = query_budget_ns / margin < query_ns < query_budget_ns * margin
            if not is_inconclusive or thresholds.MIN_TREE_SAMPLE_GROWTH * sample_size > max_sample_size:
                return run
            sample_size = min(thresholds.MAX_TREE_SAMPLE_GROWTH * sample_size, max_sample_size)

    def _make_tree_candidate(
        self, space: kernels.FilterSpace, projection: Projection | None, run: TreeSampleRun | None
    ) -> CandidatePlan:
        estimate = partial(CostModel.estimate_tree, dims=space.dims, run=run, unpruned_fraction=self._unpruned_fraction)
        plan = TreePlan(space, self._tree_algorithm, query_cost_ns=estimate(self.cost_model).query_ns)
        if space.dims <= thresholds.MAX_FAST_TREE_DIMS and self.indexed_count >= thresholds.MIN_FAST_TREE_ROWS:
            plan = plan._replace(uses_nearest_row_scan=False)
        return CandidatePlan("tree", plan, estimate, projection)

    @property
    def _tree_algorithm(self) -> str:
        return "ball_tree" if self._algorithm == "ball_tree" else "kd_tree"

    # Projections

    def _fit_projections(self, statistics: SampleStatistics, best_cost: float) -> list[Projection]:
        sample_points = partial(self.sample_points, self.unprojected_space)
        return fit_projections(self.cost_model, statistics, sample_points, best_cost, self._n_jobs)

    def _create_projected_space(self, projection: Projection) -> kernels.FilterSpace:
        embedding = self._dataset.embedding
        embedding = embedding._replace(
            # Only under L2 do the residual norms give an upper bound.
            preserves_order=embedding.preserves_order and embedding.is_l2,
            embedding_relative_error=embedding.embedding_relative_error + projection.relative_error,
        )
        return kernels.FilterSpace(self._dataset.metric_params, embedding, projection.basis, projection.origin)
