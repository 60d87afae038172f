"""Seeded data. Each generator takes (rng, row_count, column_count) and returns an array."""

import numpy as np

from .case import BenchmarkCase


def make_uniform(rng, row_count, column_count):
    return rng.random((row_count, column_count))


def make_gaussian(rng, row_count, column_count):
    return rng.standard_normal((row_count, column_count))


def make_clustered(rng, row_count, column_count):
    """Fifty gaussian clusters of unequal size and spread."""
    cluster = rng.choice(50, row_count, p=rng.dirichlet(np.full(50, 2.0)))
    values = make_gaussian(rng, row_count, column_count)
    values *= rng.uniform(0.05, 0.3, (50, 1))[cluster]
    values += make_gaussian(rng, 50, column_count)[cluster]
    return values


def make_heavy_tailed(rng, row_count, column_count):
    """Student's t with two degrees of freedom: the variance is infinite."""
    return rng.standard_t(2, (row_count, column_count))


def get_low_rank(column_count):
    return max(1, round(column_count**0.5))


def make_low_rank(rng, row_count, column_count):
    """A subspace of about sqrt(column_count) dimensions, and 1% of noise."""
    rank = get_low_rank(column_count)
    values = make_gaussian(rng, row_count, rank) @ make_gaussian(rng, rank, column_count)
    values += 0.01 * rank**0.5 * make_gaussian(rng, row_count, column_count)
    return values


def make_plane(rng, row_count, column_count):
    return make_uniform(rng, row_count, 2) @ make_gaussian(rng, 2, column_count)


def make_outliers(rng, row_count, column_count):
    """Twenty rows lie a million times further out than the rest."""
    values = make_gaussian(rng, row_count, column_count)
    values[rng.choice(row_count, 20, replace=False)] *= 1e6
    return values


def make_unequal_scales(rng, row_count, column_count):
    return make_gaussian(rng, row_count, column_count) * rng.permutation(np.geomspace(1e-2, 1e2, column_count))


def make_offset(rng, row_count, column_count):
    """Every column is far from zero, as Unix times are."""
    return make_gaussian(rng, row_count, column_count) + 1.7e9


def make_grid(rng, row_count, column_count):
    """Small integers, with about as many cells as rows where the columns allow it."""
    return rng.integers(0, max(3, round(row_count ** (1 / column_count))), (row_count, column_count)).astype(np.float64)


def make_duplicates(rng, row_count, column_count):
    """Eight distinct rows."""
    return make_gaussian(rng, 8, column_count)[rng.integers(0, 8, row_count)]


def make_bits(rng, row_count, column_count):
    return rng.integers(0, 2, (row_count, column_count), dtype=bool)


def make_six_categories(rng, row_count, column_count):
    return rng.integers(0, 6, (row_count, column_count), dtype=np.uint8)


def make_gaussian_with_missing(rng, row_count, column_count):
    return np.where(
        make_uniform(rng, row_count, column_count) < 0.05, np.nan, make_gaussian(rng, row_count, column_count)
    )


def draw_case(generator, row_count, column_count, query_count, dtype=None, *, seed=0, **fields) -> BenchmarkCase:
    """Draw the rows and the queries from one distribution."""
    values = generator(np.random.default_rng(seed), row_count + query_count, column_count)
    values = values.astype(dtype or values.dtype, copy=False)
    return BenchmarkCase(values[:row_count], values[row_count:], **fields)


def compute_max_difference(a, b):
    """A callable metric. It is defined here because a worker process must be able to unpickle it."""
    return np.abs(a - b).max()
