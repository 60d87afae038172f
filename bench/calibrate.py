"""Refit the planner's time coefficients on this CPU: python -m bench.calibrate

Every candidate plan of each random data set is built and searched on one thread. The coefficients of the active
instruction set are fitted to the logarithms of those times. Half of the data sets are held out to compare the old table
with the new. Copy the new one to knn_fast/_search/planner/cost_model.py only if it is better.
"""

import argparse
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from knn_fast._metrics import resolve_metric
from knn_fast._preprocessing import ColumnScaling
from knn_fast._search import Index, create_planner
from knn_fast._search.planner.cost_model import DEFAULT_COEFFICIENTS, TIME_COEFFICIENT_NAMES, Cost

from .formatting import format_ratio, format_table
from .random_shapes import GENERATORS
from .synthetic import draw_case, make_gaussian
from .timing import time_call

MAX_CELLS = 8_000_000
MAX_QUERY_CELLS = 300_000
MIN_QUERY_COUNT, MAX_QUERY_COUNT = 256, 8192
TARGET_QUERY_SECONDS = 0.02
DISTRIBUTIONS = [*GENERATORS.values(), make_gaussian]
# Errors of the logarithm beyond this count linearly, so that a plan whose work was misjudged does not dominate the fit.
OUTLIER_SCALE = 0.2
DEFAULT_VALUES = np.array([getattr(DEFAULT_COEFFICIENTS, name) for name in TIME_COEFFICIENT_NAMES])


class Observation(NamedTuple):
    """One plan on one data set. Its estimated times are the dot products of the terms with the coefficients."""

    build_terms: np.ndarray
    query_terms: np.ndarray
    measured: Cost

    def estimate_cost(self, values: np.ndarray) -> Cost:
        return Cost(self.build_terms @ values, self.query_terms @ values)


def draw_random_case(rng):
    def draw_log_uniform(minimum, maximum):
        return round(minimum * (maximum / minimum) ** rng.random())

    column_count = draw_log_uniform(5, 1024)
    row_count = draw_log_uniform(1000, min(300_000, MAX_CELLS // column_count))
    generator = DISTRIBUTIONS[rng.integers(len(DISTRIBUTIONS))]
    dtype = rng.choice([np.float32, np.float64])
    metric = "manhattan" if rng.random() < 0.2 else "euclidean"
    k = draw_log_uniform(1, 300)
    query_count = min(MAX_QUERY_COUNT, MIN_QUERY_COUNT + MAX_QUERY_CELLS // column_count)
    return draw_case(generator, row_count, column_count, query_count, dtype, seed=rng, k=k, metric=metric)


def measure_plan(case, candidate) -> Cost:
    """Run the plan twice. The second batch is larger if queries are cheap, because packets need many of them."""

    def plan(planner):
        return planner.add_partitioner(candidate.plan)  # fitting the partitioner is part of the build

    def run_once(queries) -> Cost:
        build_seconds, index = time_call(lambda: Index(case.X, metric, expected_k=case.k, n_jobs=1, plan=plan))
        query_seconds, _ = time_call(lambda: index.search_rectangular(queries, case.k, n_jobs=1))
        return Cost(1e9 * build_seconds, 1e9 * query_seconds / len(queries))

    metric = resolve_metric(case.metric)
    first = run_once(case.queries[:MIN_QUERY_COUNT])
    query_count = max(round(1e9 * TARGET_QUERY_SECONDS / first.query_ns), MIN_QUERY_COUNT)
    second = run_once(case.queries[:query_count])
    return Cost(min(first.build_ns, second.build_ns), min(first.query_ns, second.query_ns))


def observe_plans(case) -> list[Observation]:
    planner = create_planner(case.X, resolve_metric(case.metric), ColumnScaling(), expected_k=case.k, n_jobs=1)
    zero_table = DEFAULT_COEFFICIENTS._replace(**dict.fromkeys(TIME_COEFFICIENT_NAMES, 0))
    unit_tables = [zero_table._replace(**{name: 1}) for name in TIME_COEFFICIENT_NAMES]
    observations = []
    for candidate in planner.list_candidates():
        terms = [planner.estimate_cost(candidate, table) for table in unit_tables]
        build_terms = np.array([term.build_ns for term in terms])
        query_terms = np.array([term.query_ns for term in terms])
        observations.append(Observation(build_terms, query_terms, measure_plan(case, candidate)))
    return observations


def fit_coefficients(data_sets: list[list[Observation]]) -> np.ndarray:
    observations = [observation for data_set in data_sets for observation in data_set]
    terms = np.array([(each.build_terms, each.query_terms) for each in observations]) * DEFAULT_VALUES
    times = np.array([(each.measured.build_ns, each.measured.query_ns) for each in observations])
    # Other modules compare estimates with fixed times, so the speed of this machine is divided out.
    times /= np.median(times[:, 1] / terms[:, 1].sum(axis=1))

    def compute_residuals(log_factors):
        errors = np.log(terms @ np.exp(log_factors) / times)
        # The second part keeps a coefficient that the data do not determine near its current value.
        return np.concatenate([errors.ravel(), log_factors])

    fit = least_squares(compute_residuals, np.zeros(len(DEFAULT_VALUES)), loss="soft_l1", f_scale=OUTLIER_SCALE)
    return np.exp(fit.x) * DEFAULT_VALUES


def compute_regret(data_set: list[Observation], values: np.ndarray) -> float:
    """Return the measured cost of the plan that `values` choose, over that of the best plan."""
    chosen = min(data_set, key=lambda observation: observation.estimate_cost(values).amortized_cost)
    return chosen.measured.amortized_cost / min(observation.measured.amortized_cost for observation in data_set)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.calibrate", description=__doc__)
    parser.add_argument("--data-sets", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng = np.random.default_rng(arguments.seed)
    data_sets = [observe_plans(draw_random_case(rng)) for _ in range(arguments.data_sets)]
    fitted_values = fit_coefficients(data_sets[::2])
    for name, value, current_value in zip(TIME_COEFFICIENT_NAMES, fitted_values, DEFAULT_VALUES, strict=True):
        print(f"    {name}={value:.2g},  # now {current_value:.2g}")
    rows = []
    for table, values in {"current": DEFAULT_VALUES, "refitted": fitted_values}.items():
        regrets = [compute_regret(data_set, values) for data_set in data_sets[1::2]]
        mean, worst = format_ratio(geometric_mean(regrets), 3), format_ratio(max(regrets), 2)
        rows.append({"table": table, "chosen over best plan, held out": mean, "worst": worst})
    print(f"\n{format_table(rows)}")


if __name__ == "__main__":
    main()
