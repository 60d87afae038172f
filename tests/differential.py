"""Differential testing: seeded random searches that stress the error bounds, compared bit for bit with the oracle.

The test suite runs a few seeds. For a long run: python tests/differential.py FIRST_SEED COUNT
The number and order of the random draws define each seed's case.
"""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
from support import datasets, oracle, row_filters
from support.datasets import DISTRIBUTIONS, QUERY_ROW_COUNT, choose_option
from support.search_helpers import make_cell_plan

from knn_fast._kernels import kernels
from knn_fast._metrics import resolve_metric
from knn_fast._preprocessing import ColumnScaling
from knn_fast._preprocessing.distributions import count_category_codes, fit_distributions
from knn_fast._preprocessing.statistics import compute_matrix_statistics
from knn_fast._search import Index, SearchParams, direct, executor
from knn_fast._search.backends.dense import DenseBackend
from knn_fast._search.kernel_arrays import to_kernel_array
from knn_fast._search.planner.plan import ScanPlan, TreePlan
from knn_fast._search.planner.sample_statistics import fit_centroid_partitioner

# A repeated entry is drawn more often.
ALGORITHMS = ["auto", "brute", "kd_tree", "ball_tree"]
COMMON_METRICS = ["euclidean", "euclidean", "euclidean", "manhattan", "manhattan", "cosine", "hamming"]
RARE_METRICS = ["sqeuclidean", "chebyshev", "minkowski", "gower", "correlation", "haversine", "jaccard", "mahalanobis"]
METRICS = [*COMMON_METRICS, *COMMON_METRICS, *RARE_METRICS, "nan_euclidean", "nan_euclidean", *["inner_product"] * 2]
TABLE_METRICS = {"euclidean", "sqeuclidean", "manhattan", "chebyshev", "minkowski", "gower"}
COLUMN_COUNTS = [1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 33, 64, 70, 130]
DTYPES = ["float64"] * 6 + ["float32"] * 3 + ["uint8", "int8", "int16", "uint16", "int64", "bool", "float16"]
K_VALUES = [1, 1, 2, 5, 10, 10, 17, 40, 100, 150, 600]

MAX_TREE_DIMS = 130
MAX_PACKET_K = 150
MAX_NEAREST_ROW_COUNT = 600
TREE_PACKET_QUERY_COUNT = 256


class Dataset(NamedTuple):
    rows: np.ndarray  # the training rows, followed by the queries
    training_count: int
    metric: str
    metric_params: dict
    scaling: ColumnScaling
    description: str


class Case(NamedTuple):
    X: np.ndarray
    Q: np.ndarray | None  # None for a self-query
    metric: str
    metric_params: dict
    scaling: ColumnScaling
    eligible: np.ndarray | None
    distances: np.ndarray  # from the oracle
    description: str


class ExpectedResult(NamedTuple):
    params: SearchParams
    neighbors: list[oracle.Neighbors]


class Target(NamedTuple):
    """Rows that need all of one error margin, which general random rows seldom do."""

    metric: str
    column_counts: list[int]
    make_rows: Callable  # takes (rng, row_count, column_count)
    row_count_divisor: int = 1
    nan_fraction: float = 0


def add_distributions(scaling, training_rows):
    """Return `scaling` under the rule missing="expected"."""
    category_counts = {
        column: count_category_codes(training_rows[:, column], 1)
        for column in np.flatnonzero(scaling.categorical_mask).tolist()
    }
    statistics = compute_matrix_statistics(training_rows, with_moments=True)
    return scaling._replace(distributions=fit_distributions(training_rows.shape[1], statistics, category_counts))


def convert_to_table(rng, rows, training_count):
    """Make some columns categorical and some values missing. Return the rows and their min-max ColumnScaling."""
    rows = rows.astype(np.float64)
    row_count, column_count = rows.shape
    is_categorical = rng.random(column_count) < rng.choice([0, 0.4, 1])
    for column in np.flatnonzero(is_categorical):
        cardinality = rng.choice([1, 2, 3, 7, 100])
        rows[:, column] = np.floor(cardinality * rng.random(row_count) ** rng.choice([1, 8]))  # uniform or skewed
        is_unseen = rng.random(row_count - training_count) < 0.1
        rows[training_count:, column][is_unseen] = -1
    spans = np.ptp(rows[:training_count], axis=0)
    is_constant = (spans < 1e-9 * np.abs(rows).max(axis=0)) | (spans == 0)
    weights = rng.choice([0, 0.3, 1, 1, 5], column_count) if rng.random() < 0.4 else np.ones(column_count)
    factor = weights / np.where(is_categorical | is_constant, 1, spans)
    is_missing = rng.random(rows.shape) < rng.choice([0.02, 0.1, 0.4])
    is_missing &= rng.random(column_count) < rng.choice([0, 0.5, 0.5, 1])
    is_missing[: rng.choice([0, 0, training_count])] = False
    rows[is_missing] = np.nan
    scaling = ColumnScaling(factor=factor, categorical_mask=is_categorical, missing_distance=weights)
    if rng.random() < 0.7:  # the index of a Dask shard has only a part of the rows that the distributions describe
        scaling = add_distributions(scaling, rows[: rng.choice([training_count, row_count])])
    return rows, scaling


def choose_training_count(rng, column_count):
    is_small = rng.random() < 0.25
    count = int(np.exp(rng.uniform(0.7, 5)) if is_small else rng.uniform(150, 2400))
    is_large = rng.random() < 0.01
    return int(rng.uniform(4000, 14000)) if is_large else min(count, 40_000 // column_count)


def make_random_dataset(rng):
    metric = str(rng.choice(METRICS))
    distribution = rng.choice(list(DISTRIBUTIONS))
    column_count = 2 if metric == "haversine" else rng.choice(COLUMN_COUNTS)
    if metric in ("mahalanobis", "minkowski"):  # the oracle is slow for these
        column_count = min(column_count, 9)
    training_count = choose_training_count(rng, column_count)
    max_query_count = 3 if metric in ("haversine", "minkowski") else QUERY_ROW_COUNT
    query_count = rng.integers(1, max_query_count + 1)
    dtype = rng.choice(DTYPES)

    rows = DISTRIBUTIONS[distribution](rng, training_count + query_count, column_count)
    if rng.random() < 0.3:
        rows = datasets.make_near_duplicates(rng, rows)
    rows[training_count:] *= rng.choice([1, 1, 1, 1, 3, 1e3, 1e7])
    rows[-1] = rows[rng.integers(training_count)]  # one query equals a training row
    rows = datasets.convert_rows(rng, rows, dtype)

    scaling, metric_params = ColumnScaling(), {}
    if metric == "haversine":
        rows = np.arctan(rows.astype(np.float64)) * [1, 2]
    elif metric == "nan_euclidean" and rng.random() < 0.7:
        rows = np.where(rng.random(rows.shape) < rng.choice([0, 0.01, 0.3]), np.nan, rows)
    elif metric == "mahalanobis":
        rank = rng.choice([column_count, max(column_count - 1, 1)])
        root = rng.normal(size=(column_count, rank)) * 10.0 ** rng.uniform(-3, 3, (column_count, 1))
        metric_params = {"VI": root @ root.T}
    elif metric == "nan_euclidean" or (metric in TABLE_METRICS and rng.random() < 0.4):
        rows, scaling = convert_to_table(rng, rows, training_count)
    elif metric == "cosine" and rng.random() < 0.2:
        scaling = ColumnScaling(factor=rng.random(column_count), origin=rows[0].astype(np.float64))
    if metric == "minkowski":
        metric_params = {"p": rng.choice([0.5, 1.5, 3, 4, 12.5])}
    return Dataset(rows, training_count, metric, metric_params, scaling, f"{distribution} {dtype}")


make_float32_tie_rows = partial(datasets.make_tight_cluster_rows, min_exponent=-8, max_exponent=-5)
make_float64_tie_rows = partial(datasets.make_tight_cluster_rows, min_exponent=-15, max_exponent=-12)


def make_large_clustered_shell_rows(rng, _row_count, column_count):
    """Enough near ties to overflow the candidate buffer."""
    return datasets.make_clustered_shell_rows(rng, 2200, column_count)


def make_large_far_query_rows(rng, _row_count, column_count):
    """Enough rows to exceed the refinement budget."""
    return datasets.make_far_query_rows(rng, 2200, column_count)


def make_rank_two_tie_rows(rng, row_count, column_count):
    return make_float32_tie_rows(rng, row_count, 2) @ rng.normal(size=(2, column_count))


def make_correlated_tie_rows(rng, row_count, column_count):
    return make_float32_tie_rows(rng, row_count, 1) * rng.random(column_count)


def make_distant_tie_rows(rng, row_count, column_count):
    """Two groups so far apart that the rounding of a centroid's score is as large as the gaps within a group."""
    sides = rng.choice([-1, 1], (row_count, 1))
    return sides * 10.0 ** rng.uniform(2, 4) + rng.random((row_count, column_count))


def make_coarse_line_rows(rng, row_count, column_count):
    """Column 0 sets the quantization step, so that each row's error is along the line on which its neighbors lie."""
    rows = np.zeros((row_count, column_count))
    rows[:, 0] = rng.choice([-127, 127], row_count)
    rows[:, 1] = rng.uniform(-60, 60, row_count)
    return rows


def make_geographic_tie_rows(rng, row_count, column_count):
    return np.arctan(datasets.make_tight_cluster_rows(rng, row_count, column_count, -15, -11))


def make_subnormal_square_rows(rng, row_count, column_count):
    return 1e-161 * rng.normal(size=(row_count, column_count))


def make_lattice_rows(rng, row_count, column_count):
    """Rows with many ties, whose coordinates float32 cannot represent."""
    return rng.integers(4, size=(row_count, column_count)) * rng.uniform(1, 2)


def make_null_space_rows(rng, row_count, column_count):
    """Rows along the all-ones vector, which the VI of make_targeted_dataset maps to zero."""
    return rng.normal(size=(row_count, 1)) + 1e-9 * rng.normal(size=(row_count, column_count))


def make_equal_product_rows(rng, row_count, column_count):
    """Rows of very different norms, whose products with the queries differ by little more than their rounding."""
    direction = rng.normal(size=column_count)
    direction /= np.linalg.norm(direction)
    rows = rng.normal(size=(row_count, column_count)) * 10.0 ** rng.uniform(-2, 2, (row_count, 1))
    products = rng.choice([-1, 0, 1]) + 10.0 ** rng.uniform(-16, -5) * rng.normal(size=row_count)
    rows += np.outer(products - rows @ direction, direction)
    rows[-QUERY_ROW_COUNT:] = np.outer(rng.normal(size=QUERY_ROW_COUNT), direction)
    return rows


def make_parallel_rows(rng, row_count, column_count):
    """Rows and queries that nearly coincide, so that reduced distances are smaller than the rounding of a product."""
    noise = 10.0 ** rng.uniform(-16, -13) * rng.normal(size=(row_count, column_count))
    return rng.normal(size=column_count) * (1 + noise)


def make_underflowing_product_rows(rng, row_count, column_count):
    """The rows, and each query, have a scale on either side of the one at which the bound is abandoned."""
    exponents = [-310, -170, -161, -141, -139, 0, 140]
    scales = np.full((row_count, 1), 10.0 ** rng.choice(exponents))
    scales[-QUERY_ROW_COUNT:] = 10.0 ** rng.choice(exponents, (QUERY_ROW_COUNT, 1))
    return scales * rng.normal(size=(row_count, column_count))


def make_rounded_down_code_rows(rng, row_count, column_count):
    """With 33 columns, every 16-bit code of the direct scan is rounded down by almost half a step."""
    row_count += 2500  # with fewer, L2 uses no codes
    signs = rng.choice([-1, 1], (row_count, 1))
    return signs * rng.uniform(1, 1.01, (row_count, 1)) + 1e-7 * rng.normal(size=(row_count, column_count))


CANDIDATE_OVERFLOW = "candidate buffer overflow"
TARGETS = {
    "dot product quantization": Target("euclidean", [8, 16, 33], datasets.make_max_quantization_error_rows),
    "16-bit quantization": Target("euclidean", [5, 16, 33], datasets.make_max_int16_error_rows, 4),
    "SAD quantization": Target("manhattan", [1], partial(datasets.make_noisy_grid_rows, noise=1e-3), 8),
    "inverted list bounds": Target("manhattan", [1, 1, 2], make_float32_tie_rows, 8),
    "local frames": Target("manhattan", [1, 2], partial(datasets.make_noisy_grid_rows, noise=1e-6), 2),
    "local frames, L2": Target("euclidean", [1, 2, 3], make_float32_tie_rows, 4),
    "float32 underflow": Target("euclidean", [2, 3], datasets.make_underflow_rows),
    CANDIDATE_OVERFLOW: Target("euclidean", [3, 8], make_large_clustered_shell_rows),
    "PCA projection": Target("euclidean", [24, 33], make_rank_two_tie_rows, 2),
    "hyperplane rounding": Target("euclidean", [1, 1, 2], make_distant_tie_rows, 4),
    "full code quantization": Target("euclidean", [24, 33], make_coarse_line_rows, 2),
    "group sum projection": Target("manhattan", [24, 33], make_correlated_tie_rows, 2),
    "residual norms": Target("euclidean", [24], datasets.make_max_residual_rows),
    "residual offset": Target("euclidean", [24], datasets.make_off_subspace_query_rows),
    "far queries, L1": Target("manhattan", [1, 2, 3], make_large_far_query_rows),
    "far queries, L2": Target("euclidean", [1, 2, 3], make_large_far_query_rows),
    "far queries, row norms": Target("euclidean", [2, 5, 24], datasets.make_far_query_norm_rows, 2),
    "far queries, NaN": Target("euclidean", [2, 3], make_large_far_query_rows, nan_fraction=0.02),
    "Chebyshev ties": Target("chebyshev", [5, 13], make_lattice_rows, 2, nan_fraction=0.02),
    "float64 rounding": Target("manhattan", [2, 3], make_float64_tie_rows),
    "unit sphere rounding": Target("haversine", [2], make_geographic_tie_rows, 4),
    "float64 underflow": Target("sqeuclidean", [2, 5], make_subnormal_square_rows),
    "singular inverse covariance": Target("mahalanobis", [3, 5], make_null_space_rows),
    "masked scan rounding, L1": Target("manhattan", [2, 3], make_float32_tie_rows, 2, nan_fraction=0.2),
    "masked scan rounding, L2": Target("euclidean", [2, 3], make_float32_tie_rows, 2, nan_fraction=0.2),
    "masked scan ties": Target("nan_euclidean", [5, 9, 33], make_lattice_rows, 2, nan_fraction=0.2),
    "variance coordinate": Target("euclidean", [2, 3, 5], make_lattice_rows, 8, nan_fraction=0.5),
    "equal products": Target("inner_product", [2, 3, 8, 33], make_equal_product_rows, 2),
    "product rounding": Target("inner_product", [2, 7, 64], make_parallel_rows, 2),
    "16-bit codes, cosine": Target("cosine", [33], make_rounded_down_code_rows),
    "16-bit codes, L2": Target("euclidean", [33], make_rounded_down_code_rows),
    "product underflow": Target("inner_product", [1, 4, 16], make_underflowing_product_rows, 2),
}


def make_targeted_dataset(rng):
    name = choose_option(rng, list(TARGETS))
    target = TARGETS[name]
    column_count = choose_option(rng, target.column_counts)
    rows = target.make_rows(rng, rng.integers(100, 2000) // target.row_count_divisor, column_count)
    metric_params = {"VI": np.eye(column_count) - 1 / column_count} if target.metric == "mahalanobis" else {}
    training_count, scaling = len(rows) - QUERY_ROW_COUNT, ColumnScaling()
    if target.nan_fraction:
        rows[rng.random(rows.shape) < target.nan_fraction] = np.nan
        ones = np.ones(column_count)
        scaling = ColumnScaling(factor=ones, categorical_mask=np.zeros(column_count, bool), missing_distance=ones)
        scaling = add_distributions(scaling, rows[:training_count])
    return Dataset(rows, training_count, target.metric, metric_params, scaling, name)


def make_case(seed):
    rng = np.random.default_rng(seed)
    dataset = make_targeted_dataset(rng) if seed % 4 == 3 else make_random_dataset(rng)
    training_count, scaling = dataset.training_count, dataset.scaling
    is_self_query = training_count < 100 and rng.random() < 0.4
    X = dataset.rows[:training_count]
    Q = None if is_self_query else dataset.rows[training_count:]
    eligible = None
    if training_count > 30 and rng.random() < 0.15:
        eligible = rng.random(training_count) < 0.7
    distances = oracle.compute_distance_matrix(
        X,
        X if is_self_query else Q,
        dataset.metric,
        **dataset.metric_params,
        factor=scaling.factor,
        origin=scaling.origin,
        categorical=scaling.categorical_mask,
        missing=scaling.missing_distance,
        distributions=scaling.distributions,
    )
    description = f"seed {seed}: {dataset.description} {X.shape}, {dataset.metric}"
    return Case(X, Q, dataset.metric, dataset.metric_params, scaling, eligible, distances, description)


def make_expected_results(case, rng):
    """Return the oracle's results for a k-nearest search, and for a search with ties or within a radius."""
    is_self_query = case.Q is None
    eligible_count = len(case.X) if case.eligible is None else case.eligible.sum()
    k = int(min(choose_option(rng, K_VALUES), eligible_count - is_self_query))
    if CANDIDATE_OVERFLOW in case.description:
        k = 100  # larger than any cluster
    if rng.random() < 0.4:
        ragged_params = SearchParams(k, include_ties=True)
    else:
        ragged_params = SearchParams(radius=np.sort(case.distances, axis=1)[:, k - 1])  # a row is on the boundary
    expected_results = []
    for params in (SearchParams(k), ragged_params):
        neighbors = oracle.select_neighbors(
            case.distances, params.k, params.radius, params.include_ties, case.eligible, is_self_query
        )
        expected_results.append(ExpectedResult(params, neighbors))
    return expected_results


def make_filtered_result(case, rng):
    """Return the oracle's result for a search of any kind under a random row filter."""
    is_self_query = case.Q is None
    row_filter = row_filters.draw_row_filter(rng, case.distances, is_self_query)
    k = choose_option(rng, [None, *K_VALUES])
    radius = None
    if k is None or rng.random() < 0.2:
        radius = np.sort(case.distances, axis=1)[:, min(choose_option(rng, K_VALUES), len(case.X)) - 1]
    include_ties = k is not None and rng.random() < 0.3
    params = SearchParams(k, radius, include_ties, row_filter, pads_result=rng.random() < 0.5)
    qualifies = row_filters.evaluate_row_filter(row_filter, case.distances.shape)
    if case.eligible is not None:
        qualifies &= case.eligible
    return ExpectedResult(
        params, oracle.select_neighbors(case.distances, k, radius, include_ties, qualifies, is_self_query)
    )


def choose_random_space(rng, planner):
    space = planner.unprojected_space
    embedding = space.embedding_spec
    is_numeric = not (embedding.bit_distance or embedding.one_hot)
    if space.dims >= 24 and planner.indexed_count >= 40 and is_numeric and rng.random() < 0.5:
        return planner.fit_projected_space(sample_size=128) or space
    return space


def choose_random_plan(rng, uses_tree, planner):
    """Every plan must give the same result, so a random one takes small data through the code paths for large data."""
    space = choose_random_space(rng, planner)
    uses_tree = uses_tree and space.dims <= MAX_TREE_DIMS
    partition_count = min(choose_option(rng, [1, 1, 2, 5, 20]), planner.indexed_count // 32)
    algorithm = choose_option(rng, ["kd_tree", "kd_tree", "ball_tree"] if uses_tree else ALGORITHMS[1:])
    partitioner = None
    if partition_count > 1 and (uses_tree or algorithm == "kd_tree"):
        partitioner = planner.create_kd_partitioner(space, partition_count)
    elif partition_count > 1:
        points = planner.sample_points(space, 16 * partition_count)
        partitioner = fit_centroid_partitioner(points, partition_count, 2 * partition_count)
    needs_rotation = rng.random() < 0.4
    if uses_tree:
        return TreePlan(space, algorithm, partitioner, query_cost_ns=1000)
    plan = ScanPlan(space, algorithm, partitioner, query_cost_ns=1000, needs_rotation=needs_rotation)
    plan = plan._replace(uses_int16_codes=rng.random() < 0.3)
    embedding = space.embedding_spec
    if embedding.is_l2 and not embedding.bit_distance and planner.indexed_count >= 32 and rng.random() < 0.3:
        return make_cell_plan(planner, space, rng.integers(1, min(planner.indexed_count, 40)), rng.random() < 0.7)
    if embedding.kind == "linear" and rng.random() < 0.15:
        return plan._replace(masks_all_queries=True)
    supports_norm_buckets = embedding.is_l2 and not (space.has_projection or embedding.bit_distance)
    if supports_norm_buckets and rng.random() < 0.5:
        return plan._replace(algorithm="brute", partitioner=None, is_norm_sorted=True)
    return plan


def choose_packet_query_count(plan, params, row_count, rng):
    """Return a number of queries that `plan` searches in packets, or 0 if it uses no packets for `params`."""
    if (params.k or 0) > MAX_PACKET_K:
        return 0
    if params.k == 1 and params.fixed_neighbor_count and row_count < MAX_NEAREST_ROW_COUNT and rng.random() < 0.7:
        return 300 + 2 * row_count  # enough for the nearest-row scan
    if isinstance(plan, ScanPlan) and plan.is_norm_sorted and params.k is not None:
        return rng.integers(17, 130)
    if isinstance(plan, TreePlan) and plan.algorithm == "kd_tree":
        return TREE_PACKET_QUERY_COUNT
    return 0


def select_query_params(params, selection):
    row_filter = params.row_filter
    if params.radius is not None:
        params = params._replace(radius=params.radius[selection])
    if row_filter is not None and row_filter.query_keys is not None:
        params = params._replace(row_filter=row_filter._replace(query_keys=row_filter.query_keys[selection]))
    return params


def check_search(index, case, expected, rng):
    Q, params, neighbors = case.Q, expected.params, expected.neighbors
    merging = nullcontext()
    if Q is not None and (query_count := choose_packet_query_count(index.plan, params, len(case.X), rng)):
        selection = rng.integers(len(Q), size=query_count)
        Q, neighbors = Q[selection], [neighbors[i] for i in selection]
        params = select_query_params(params, selection)
        if rng.random() < 0.8:  # the executor would search only one copy of each query
            merging = patch.object(DenseBackend, "find_identical_queries", return_value=None)
    with merging, patch.object(executor, "MIN_PARALLEL_COST_NS", 1), row_filters.use_random_strategy(rng):
        result = index.search(Q, params, n_jobs=choose_option(rng, [1, 1, 1, 3]))
    if params.pads_result:
        result = row_filters.remove_padding(result)
    description = f"{case.description}, {index.algorithm}, k={params.k}, include_ties={params.include_ties}"
    if params.row_filter is not None:
        description += ", filtered"
    oracle.assert_result_equal(result, neighbors, description)


def check_code_paths(case, expected_results, rng):
    """Search with the planner's own plan, a random tree and a random scan. Return the number of searches."""
    metric = resolve_metric(case.metric, 2, case.metric_params)
    plans = [None, partial(choose_random_plan, rng, True), partial(choose_random_plan, rng, False)]
    for plan in plans:
        algorithm = choose_option(rng, ALGORITHMS)
        index = Index(case.X, metric, case.scaling, algorithm=algorithm, eligible=case.eligible, n_jobs=1, plan=plan)
        for expected in expected_results:
            check_search(index, case, expected, rng)
    return len(plans) * len(expected_results)


def check_direct_scan(case, expected_results, rng):
    """Return the number of searches. The batch size selects the scan's layout and comparison."""
    kind = direct.get_direct_kind(resolve_metric(case.metric, 2, case.metric_params), case.scaling)
    if kind is None:
        return 0
    X = to_kernel_array(case.X)
    queries = X if case.Q is None else to_kernel_array(case.Q)
    row_ids = None if case.eligible is None else np.flatnonzero(case.eligible).astype(np.int32)
    k = expected_results[0].params.k
    for expected in expected_results:
        selection = rng.integers(len(queries), size=choose_option(rng, [1, 3, 5, 12, 40]), dtype=np.int32)
        params = select_query_params(expected.params, selection)
        if params.k is None:  # the scan needs a k, and the radius is that of the k-th neighbor
            params = params._replace(k=k, include_ties=True)
        query_row_ids = selection if case.Q is None else None
        n_jobs = choose_option(rng, [1, 1, 1, 3])
        result = direct.search_directly(
            X, kind, queries[selection], params, n_jobs, 1e9, row_ids, row_ids, query_row_ids
        )
        neighbors = [expected.neighbors[i] for i in selection]
        oracle.assert_result_equal(result, neighbors, f"{case.description}, direct scan, k={k}")
    return len(expected_results)


def check_seed(seed):
    """Check one seed's case on several code paths. Return the number of searches."""
    case = make_case(seed)
    expected_results = make_expected_results(case, np.random.default_rng([seed, 1]))
    direct_count = check_direct_scan(case, expected_results, np.random.default_rng([seed, 4]))
    expected_results.append(make_filtered_result(case, np.random.default_rng([seed, 3])))
    return direct_count + check_code_paths(case, expected_results, np.random.default_rng([seed, 2]))


def main():
    first_seed, seed_count = map(int, sys.argv[1:])
    search_count = failure_count = 0
    for seed in range(first_seed, first_seed + seed_count):
        try:
            search_count += check_seed(seed)
        except Exception as error:
            failure_count += 1
            print(seed, type(error).__name__, " ".join(str(error).split())[:260], flush=True)
    print(f"{seed_count} data sets, {search_count} searches, {failure_count} failures ({kernels.__name__})")
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
