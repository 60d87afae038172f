"""Workloads at the edges of the dense search: few centers, large k, and queries far from the rows."""

from functools import partial

import numpy as np
from numpy import float32, float64

from .case import BenchmarkCase
from .synthetic import draw_case, make_clustered, make_gaussian, make_low_rank
from .workloads import K, Workload, defer_case

SENTINEL = 99_999


def make_far_query_case(generator, row_count: int, column_count: int, far_columns: slice) -> BenchmarkCase:
    case = draw_case(generator, row_count, column_count, K, float32)
    case.queries[:, far_columns] += SENTINEL
    return case


def make_gaussian_workload(group: str, row_count, column_count, query_count, dtype, k) -> Workload:
    return Workload(
        f"{row_count:,} x {column_count} {np.dtype(dtype)}, {query_count:,} queries, k={k}",
        defer_case(make_gaussian, row_count, column_count, query_count, dtype, k=k),
        ("faiss",),
        target=2 if k == 1 else 1.5,
        group=group,
    )


FEW_CENTERS = {
    f"centers-{row_count}x{column_count}": make_gaussian_workload(
        "few centers", row_count, column_count, query_count, float32, 1
    )
    for row_count, column_count, query_count in [
        (100, 2, 1000 * K),
        (1000, 3, 500 * K),
        (256, 12, 500 * K),
        (64, 48, 200 * K),
        (500, 128, 100 * K),
        (64, 768, 30 * K),
        (1000, 768, 10 * K),
    ]
}
LARGE_K = {
    "large-k-900": make_gaussian_workload("large k", 2500, 900, 2 * K, float64, 300),
    "large-k-384": make_gaussian_workload("large k", 8000, 384, 2 * K, float32, 400),
}
FAR_QUERIES = {
    f"far-{name}": Workload(
        f"{row_count:,} x {column_count} float32, {name}: 1,000 queries at {SENTINEL:,}",
        partial(make_far_query_case, generator, row_count, column_count, far_columns),
        ("faiss",),
        target=1,
        group="far queries",
    )
    for name, generator, row_count, column_count, far_columns in [
        ("one-column", make_gaussian, 50 * K, 96, slice(1)),
        ("low-rank", make_low_rank, 50 * K, 96, slice(1)),
        ("all-columns", make_clustered, 50 * K, 48, slice(None)),
    ]
}
EXTREME_SHAPE_WORKLOADS = FEW_CENTERS | LARGE_K | FAR_QUERIES
