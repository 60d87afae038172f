"""Time each special kernel on its best workloads, with and without it: python -m bench.ablation

A special kernel stays only while it gains at least 10% on one of them.
"""

from functools import partial

import numpy as np

from knn_fast._metrics import resolve_metric
from knn_fast._search import Index

from .formatting import format_ratio, format_seconds, format_table
from .graph import make_power_law, make_subspace_clusters
from .synthetic import draw_case, make_gaussian, make_uniform
from .timing import time_interleaved, time_turn

TURN_COUNT = 7
# By the plan's field that enables the kernel: generator, rows, columns, queries, dtype, k and metric.
CASES = {
    "uses_packets": [
        (make_uniform, 10_000, 3, 300_000, np.float32, 5, "euclidean"),
        (make_uniform, 200_000, 3, 200_000, np.float32, 10, "euclidean"),
    ],
    "is_norm_sorted": [
        (make_gaussian, 5000, 12, 20_000, np.float32, 1, "euclidean"),
        (make_gaussian, 50_000, 16, 3000, np.float32, 10, "euclidean"),
    ],
    "uses_shared_refinement": [
        (make_gaussian, 2000, 2000, 1000, np.float64, 200, "cosine"),
        (make_uniform, 8000, 1000, 1000, np.float64, 400, "euclidean"),
        (make_uniform, 2400, 720, 2000, np.float32, 500, "euclidean"),
    ],
    "uses_small_k_refinement": [
        (make_uniform, 10_000, 2, 500_000, np.float32, 1, "euclidean"),
        (make_uniform, 200, 1, 1_000_000, np.float32, 2, "euclidean"),
    ],
    "uses_nearest_row_scan": [
        (make_gaussian, 100, 3, 500_000, np.float32, 1, "euclidean"),
        (make_gaussian, 200, 24, 100_000, np.float32, 1, "euclidean"),
    ],
    "uses_cell_bounds": [(make_subspace_clusters, 150_000, 50, 10_000, np.float32, 10, "euclidean")],
    "uses_cascade": [(make_power_law, 40_000, 384, 3000, np.float32, 10, "euclidean")],
    "uses_int16_codes": [(make_gaussian, 3000, 800, 1000, np.float64, 200, "euclidean")],
}


def build_and_search(case, plan):
    index = Index(case.X, resolve_metric(case.metric), expected_k=case.k, plan=plan)
    return index.search_rectangular(case.queries, case.k)


def measure_gain(switch: str, case) -> dict[str, str]:
    plan = Index(case.X, resolve_metric(case.metric), expected_k=case.k).plan
    row = {"kernel": switch, "workload": f"{case.X.shape} {case.X.dtype}, {len(case.queries):,} queries, k={case.k}"}
    if not getattr(plan, switch, False):
        return row | {"with": "not planned on this CPU", "without": "", "gain": ""}
    runs = {
        "with": partial(build_and_search, case, plan),
        "without": partial(build_and_search, case, plan._replace(**{switch: False})),
    }
    np.testing.assert_array_equal(runs["with"](), runs["without"]())
    seconds = time_interleaved({name: partial(time_turn, run) for name, run in runs.items()}, TURN_COUNT)
    row |= {name: format_seconds(seconds[name]) for name in runs}
    return row | {"gain": format_ratio(seconds["without"] / seconds["with"], 2)}


if __name__ == "__main__":
    rows = [
        measure_gain(switch, draw_case(*shape, k=k, metric=metric))
        for switch, cases in CASES.items()
        for *shape, k, metric in cases
    ]
    print(format_table(rows))
