"""Workloads for the quantized scan: large batches of wide rows, and small tables of integers."""

import numpy as np
from numpy import float32, float64

from . import synthetic
from .workloads import SCANS, K, Workload, defer_case


def make_correlated_integers(rng, row_count, column_count):
    """Like the pixels of multispectral images: a few shared factors, plus noise, rounded."""
    factors = synthetic.make_gaussian(rng, row_count, 4) @ synthetic.make_gaussian(rng, 4, column_count)
    return np.rint(100 + 8 * factors + 4 * synthetic.make_gaussian(rng, row_count, column_count))


def make_ratings(rng, row_count, column_count):
    return rng.integers(1, 6, (row_count, column_count))


def make_workloads(group: str, target: float, shapes) -> dict[str, Workload]:
    workloads = {}
    for generator, row_count, column_count, query_count, dtype, k in shapes:
        distribution = generator.__name__.removeprefix("make_")
        workloads[f"{group}-{distribution}-{column_count}"] = Workload(
            f"{distribution} {row_count:,} x {column_count} {dtype.__name__}, {query_count:,} queries, k={k}",
            defer_case(generator, row_count, column_count, query_count, dtype, k=k),
            SCANS,
            target=target,
            group=group,
        )
    return workloads


WIDE_SHAPES = [
    (synthetic.make_gaussian, 60 * K, 96, 4 * K, float32, 10),
    (synthetic.make_gaussian, 20 * K, 512, 3 * K, float32, 10),
    (synthetic.make_uniform, 30 * K, 200, 3 * K, float64, 20),
    (synthetic.make_heavy_tailed, 80 * K, 50, 4 * K, float32, 5),
    (synthetic.make_clustered, 40 * K, 160, 4 * K, float32, 15),
    (synthetic.make_low_rank, 25 * K, 320, 4 * K, float32, 10),
]
INTEGER_SHAPES = [
    (make_correlated_integers, 4400, 36, 2 * K, np.int64, 5),
    (make_ratings, 3 * K, 30, 1 * K, np.int64, 5),
    (make_ratings, 6 * K, 40, 6 * K, float64, 10),
]
WIDE_ROW_WORKLOADS = make_workloads("wide", 4, WIDE_SHAPES) | make_workloads("integers", 3, INTEGER_SHAPES)
