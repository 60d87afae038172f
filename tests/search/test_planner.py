"""The planner's choices on fixed data sets, and the interface through which its cost model is refitted."""

import numpy as np
import pytest
from support import oracle

from knn_fast import NearestNeighbors
from knn_fast._estimators.access import get_fitted_state
from knn_fast._metrics import resolve_metric
from knn_fast._search import Index, create_planner, make_knn_params
from knn_fast._search.planner.cost_model import DEFAULT_COEFFICIENTS, TIME_COEFFICIENT_NAMES, Cost
from knn_fast._search.planner.plan import ScanPlan, TreePlan

EUCLIDEAN = resolve_metric("euclidean")


def make_gaussian_rows(row_count, column_count):
    return np.random.default_rng(column_count).normal(size=(row_count, column_count))


def make_low_rank_rows(row_count, column_count, rank, noise=0.0):
    signal = make_gaussian_rows(row_count, rank) @ make_gaussian_rows(rank, column_count)
    return signal + noise * make_gaussian_rows(row_count, column_count)


def make_clustered_rows(row_count, column_count):
    centers = make_gaussian_rows(40, column_count) * 20
    return centers[np.arange(row_count) % 40] + make_gaussian_rows(row_count, column_count)


def get_plan(rows, **params):
    model = NearestNeighbors(**params).fit(rows)
    plan = get_fitted_state(model).index.plan
    assert plan.algorithm == model.algorithm_
    return plan


def test_auto_uses_a_tree_for_few_columns():
    plan = get_plan(make_gaussian_rows(30_000, 3))
    assert isinstance(plan, TreePlan)
    assert plan.algorithm == "kd_tree"


def test_auto_depends_on_intrinsic_dimension_not_column_count():
    full_rank_plan = get_plan(make_gaussian_rows(30_000, 28))
    assert isinstance(full_rank_plan, ScanPlan)
    assert full_rank_plan.algorithm == "brute"
    low_rank_plan = get_plan(make_low_rank_rows(30_000, 28, rank=2))
    assert isinstance(low_rank_plan, TreePlan)
    assert low_rank_plan.algorithm == "kd_tree"


def test_auto_uses_inverted_lists_for_high_dimensional_clusters():
    plan = get_plan(make_clustered_rows(30_000, 300))
    assert plan.algorithm == "ball_tree"
    assert plan.uses_inverted_lists
    assert plan.partitioner.partition_count >= 40


def test_auto_uses_box_bounds_for_categorical_columns():
    rows = np.random.default_rng(0).integers(12, size=(8000, 12)).astype(np.float64)
    plan = get_plan(rows, categorical_features=list(range(1, 12)))
    assert isinstance(plan, ScanPlan)
    assert plan.algorithm == "kd_tree"


def test_brute_never_uses_a_tree():
    assert isinstance(get_plan(make_gaussian_rows(5000, 2), algorithm="brute"), ScanPlan)


def test_large_k_keeps_a_projection_with_small_residual():
    assert get_plan(make_low_rank_rows(2700, 900, rank=30, noise=0.05), n_neighbors=50).space.has_projection


@pytest.fixture(scope="module")
def low_rank_rows():
    return make_low_rank_rows(5020, 48, rank=4, noise=0.01)


@pytest.mark.parametrize("metric_name", ["euclidean", "manhattan"])
def test_every_candidate_plan_matches_the_oracle(metric_name, low_rank_rows):
    X, Q = np.split(low_rank_rows, [5000])
    metric = resolve_metric(metric_name)
    expected = oracle.select_neighbors(oracle.compute_distance_matrix(X, Q, metric_name), 5)
    candidates = create_planner(X, metric).list_candidates()
    kinds = {(candidate.name, candidate.plan.space.has_projection) for candidate in candidates}
    assert kinds >= {(name, flag) for name in ("full_scan", "inverted_lists", "tree") for flag in (False, True)}
    assert (("norm_sorted_scan", False) in kinds) == (metric_name == "euclidean")
    for candidate in candidates:
        index = Index(X, metric, plan=candidate.plan)
        assert index.plan is candidate.plan
        oracle.assert_result_equal(index.search(Q, make_knn_params(5)), expected, candidate.name)
        assert index.search(Q[:0], make_knn_params(5)).row_ids.shape == (0, 5)


def test_estimates_are_linear_in_the_time_coefficients(low_rank_rows):
    planner = create_planner(low_rank_rows, EUCLIDEAN)
    zero_coefficients = DEFAULT_COEFFICIENTS._replace(**dict.fromkeys(TIME_COEFFICIENT_NAMES, 0))
    values = np.random.default_rng(0).uniform(0.1, 10, len(TIME_COEFFICIENT_NAMES))
    random_times = dict(zip(TIME_COEFFICIENT_NAMES, values, strict=True))
    for candidate in planner.list_candidates():
        expected = Cost()
        for name, value in random_times.items():
            unit_cost = planner.estimate_cost(candidate, zero_coefficients._replace(**{name: 1}))
            expected += Cost(value * unit_cost.build_ns, value * unit_cost.query_ns)
        actual = planner.estimate_cost(candidate, DEFAULT_COEFFICIENTS._replace(**random_times))
        assert actual.build_ns == pytest.approx(expected.build_ns)
        assert actual.query_ns == pytest.approx(expected.query_ns)


def test_other_coefficients_change_the_chosen_plan():
    rows = make_low_rank_rows(30_000, 8, rank=2)
    assert isinstance(create_planner(rows, EUCLIDEAN).choose_plan(), TreePlan)
    slow_tree_coefficients = DEFAULT_COEFFICIENTS._replace(tree_query_ns=1e6)
    assert isinstance(create_planner(rows, EUCLIDEAN, coefficients=slow_tree_coefficients).choose_plan(), ScanPlan)


def test_index_accepts_a_function_of_the_planner_as_its_plan():
    index = Index(make_gaussian_rows(100, 2), EUCLIDEAN, plan=lambda planner: ScanPlan(planner.unprojected_space))
    assert isinstance(index.plan, ScanPlan)
    assert index.algorithm == "brute"
