"""Seeded generators of ordinary and pathological rows.

Each takes (rng, row_count, column_count). The number and order of their random draws define the differential cases,
so a change to either changes the case of every seed that uses the generator.
"""

import numpy as np

QUERY_ROW_COUNT = 8  # tests use up to this many trailing rows as queries


def choose_option(rng, options):
    """Like rng.choice, but the option keeps its Python type."""
    return options[rng.integers(len(options))]


def make_uniform_rows(rng, row_count, column_count):
    return rng.random((row_count, column_count))


def make_gaussian_rows(rng, row_count, column_count):
    return rng.normal(size=(row_count, column_count))


def make_grid_rows(rng, row_count, column_count):
    level_count = rng.integers(2, 9)
    return rng.integers(level_count, size=(row_count, column_count)) * rng.choice([1, 0.1, 1 / 3])


def make_noisy_grid_rows(rng, row_count, column_count, noise):
    return rng.integers(100, size=(row_count, column_count)) + noise * rng.random((row_count, column_count))


def make_duplicate_rows(rng, row_count, column_count):
    distinct_rows = make_gaussian_rows(rng, 40, column_count)
    distinct_count = rng.integers(1, len(distinct_rows) + 1)
    return distinct_rows[rng.integers(distinct_count, size=row_count)]


def make_heavy_tailed_rows(rng, row_count, column_count):
    degrees_of_freedom = rng.choice([0.7, 1, 3])
    return rng.standard_t(degrees_of_freedom, size=(row_count, column_count))


def make_unequal_column_rows(rng, row_count, column_count):
    return make_gaussian_rows(rng, row_count, column_count) * 10.0 ** rng.uniform(-4, 4, column_count)


def make_unequal_norm_rows(rng, row_count, column_count):
    return make_gaussian_rows(rng, row_count, column_count) * 10.0 ** rng.uniform(-25, 5, (row_count, 1))


def make_mostly_zero_rows(rng, row_count, column_count):
    rows = make_uniform_rows(rng, row_count, column_count)
    return rows * (rng.random(rows.shape) < 0.15)


def make_sorted_rows(rng, row_count, column_count):
    return np.sort(make_uniform_rows(rng, row_count, column_count), axis=0)


def make_collinear_rows(rng, row_count, column_count):
    return rng.normal(size=(row_count, 1)) * rng.normal(size=column_count)


def make_shell_rows(rng, row_count, column_count):
    """Rows almost equidistant from the queries, so that rounding alone decides their order."""
    rows = make_gaussian_rows(rng, row_count, column_count)
    rows /= np.linalg.norm(rows, ord=rng.choice([1, 2]), axis=1, keepdims=True)
    rows[rng.random(row_count) < 0.02] *= 1e-9
    rows[-QUERY_ROW_COUNT:] *= 1e-9
    thickness = 10.0 ** rng.uniform(-16, -3)
    return rows * (1 + thickness * rng.normal(size=(row_count, 1)))


def make_clustered_rows(rng, row_count, column_count):
    centers = make_gaussian_rows(rng, rng.integers(2, 40), column_count)
    assignments = rng.integers(len(centers), size=row_count)
    cluster_scale = 10.0 ** rng.uniform(-12, -0.5)
    return centers[assignments] + cluster_scale * make_gaussian_rows(rng, row_count, column_count)


def make_tight_cluster_rows(rng, row_count, column_count, min_exponent, max_exponent):
    """Three clusters, with a standard deviation from 10**min_exponent to 10**max_exponent."""
    centers = make_gaussian_rows(rng, 3, column_count)
    assignments = rng.integers(len(centers), size=row_count)
    cluster_scale = 10.0 ** rng.uniform(min_exponent, max_exponent)
    return centers[assignments] + cluster_scale * make_gaussian_rows(rng, row_count, column_count)


def make_clustered_shell_rows(rng, row_count, column_count):
    """Many near ties on a sphere around the queries, and just inside it clusters that fill whole leaves."""
    rows = make_gaussian_rows(rng, row_count, column_count)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    clustered_ids = np.arange(row_count // 3)
    centers = rows * rng.uniform(0.9, 1, (row_count, 1))
    cluster_size = choose_option(rng, [32, 64, 90])
    rows[clustered_ids] = centers[clustered_ids // cluster_size]
    rows[clustered_ids] += 1e-4 * make_gaussian_rows(rng, len(clustered_ids), column_count)
    rows[-QUERY_ROW_COUNT:] *= 1e-9
    return rows


def make_low_rank_rows(rng, row_count, column_count):
    rank = rng.integers(1, 12)
    noise = choose_option(rng, [0, 1e-6, 0.05])
    rows = make_gaussian_rows(rng, row_count, rank) @ make_gaussian_rows(rng, rank, column_count)
    return rows + noise * make_gaussian_rows(rng, row_count, column_count)


def make_max_quantization_error_rows(rng, row_count, column_count):
    """The worst case of the scan's bound: a few rows whose quantization errors all have the same sign.

    Their values are almost half a quantization step from a code. The other rows form a tight cluster at the origin.
    """
    max_code = choose_option(rng, [127, 90, 63])
    outer_count = min(row_count // 12 + QUERY_ROW_COUNT, row_count)
    rows = 1e-9 * make_gaussian_rows(rng, row_count, column_count)
    quantization_errors = rng.choice([-0.49, 0, 0.49], (outer_count, 1))
    codes = np.repeat(max_code - 1 + quantization_errors, column_count, axis=1)
    codes[:, 0] = max_code
    rows[-outer_count:] = codes * rng.uniform(1, 1.01, (outer_count, 1))
    rows[-QUERY_ROW_COUNT:] *= choose_option(rng, [0.5, 1, 2])
    if rng.random() < 0.5:  # give the codes of the cluster a larger norm than those of the outer rows
        rows[-outer_count:, column_count // 6 + 3 :] = 0
        rows[:-outer_count] = 1e-9 * np.sign(rows[:-outer_count])
    return rows


def make_max_int16_error_rows(rng, row_count, column_count):
    """The worst case of 16-bit codes: rows of norm 32,000 whose values are almost half a step from a code."""
    outer_count = min(row_count // 12 + QUERY_ROW_COUNT, row_count)
    rows = 1e-9 * make_gaussian_rows(rng, row_count, column_count)
    if rng.random() < 0.5:  # the medians stay at 0, but the outer rows are no longer outliers
        rows[np.arange(row_count), rng.integers(column_count, size=row_count)] = rng.choice([-8000, 8000], row_count)
    codes = 30_000 // np.sqrt(column_count - 1) + rng.integers(2, size=(outer_count, column_count - 1))
    rows[-outer_count:, 1:] = codes + rng.choice([-0.49, 0.49], (outer_count, 1))
    rows[-outer_count:, 0] = np.sqrt(32_000**2 - np.square(rows[-outer_count:, 1:]).sum(axis=1))
    return rows


def make_far_query_norm_rows(rng, row_count, column_count):
    """The queries are far away in column 0, where the rows barely differ, so that their norms decide the order."""
    rows = make_gaussian_rows(rng, row_count, column_count) * rng.random((row_count, 1))
    rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1)
    distance = 10.0 ** rng.uniform(3, 7)
    rows[:, 0] = np.square(rows[:, 1:]).sum(axis=1) / distance * rng.uniform(0.4, 1, row_count)
    rows[-QUERY_ROW_COUNT:, 0] = distance
    return rows


def make_underflow_rows(rng, row_count, column_count):
    """A third of the rows are so close together that their squared differences underflow in float32."""
    rows = make_gaussian_rows(rng, row_count, column_count)
    rows[-row_count // 3 :] *= 10.0 ** rng.uniform(-22.5, -20)
    return rows


def make_outlier_rows(rng, row_count, column_count):
    outlier_count = 4
    rows = make_gaussian_rows(rng, row_count, column_count)
    row_ids = rng.integers(row_count, size=outlier_count)
    columns = rng.integers(column_count, size=outlier_count)
    rows[row_ids, columns] *= 10.0 ** rng.uniform(2, 40, outlier_count)
    return rows


def make_max_residual_rows(rng, row_count, column_count):
    """The worst case of a projection's residual bound: eight principal components, and a ninth with two values."""
    principal = make_gaussian_rows(rng, row_count, 8)
    residual = rng.choice([-1, 1], row_count) * choose_option(rng, [0.5, 0.12])
    basis = np.linalg.qr(make_gaussian_rows(rng, column_count, 9)).Q
    return np.c_[principal, residual] @ basis.T


def make_far_query_rows(rng, row_count, column_count):
    """The queries are far away in column 0. The rows nearest to them differ there by less than float32 resolves."""
    rows = rng.random((row_count, column_count)) * 10.0 ** rng.uniform(-9, 0)
    rows[:, 0] = rng.random(row_count).clip(0.1, 0.9) + 10.0 ** rng.uniform(-10, -6) * rng.normal(size=row_count)
    rows[-QUERY_ROW_COUNT:, 0] = rng.choice([-1, 1], QUERY_ROW_COUNT) * 10.0 ** rng.uniform(2, 12, QUERY_ROW_COUNT)
    return rows


def make_off_subspace_query_rows(rng, row_count, column_count):
    """The queries are far from the rows' eight principal components, along the ninth, in which rows have two values."""
    principal = make_gaussian_rows(rng, row_count, 8)
    residual = rng.choice([-1, 1], row_count) * choose_option(rng, [0, 0.01, 0.1])
    residual[-QUERY_ROW_COUNT:] = 10.0 ** rng.uniform(0, 3, QUERY_ROW_COUNT)
    basis = np.linalg.qr(make_gaussian_rows(rng, column_count, 9)).Q
    return np.c_[principal, residual] @ basis.T


DISTRIBUTIONS = {
    "uniform": make_uniform_rows,
    "gaussian": make_gaussian_rows,
    "grid": make_grid_rows,
    "duplicates": make_duplicate_rows,
    "heavy tails": make_heavy_tailed_rows,
    "unequal columns": make_unequal_column_rows,
    "unequal rows": make_unequal_norm_rows,
    "mostly zeros": make_mostly_zero_rows,
    "sorted": make_sorted_rows,
    "shell": make_shell_rows,
    "clusters in a shell": make_clustered_shell_rows,
    "clusters": make_clustered_rows,
    "low rank": make_low_rank_rows,
    "line": make_collinear_rows,
    "max quantization error": make_max_quantization_error_rows,
    "underflow": make_underflow_rows,
    "outliers": make_outlier_rows,
}


def make_near_duplicates(rng, rows):
    """Return clusters of about the float32 or float64 resolution in size, each distributed like `rows`."""
    center_count = min(choose_option(rng, [3, 3, 10, 50]), len(rows))
    assignments = rng.integers(center_count, size=len(rows))
    exponent = choose_option(rng, [-8, -8, -15]) + rng.uniform(-1, 4)
    return rows[assignments] + 10.0**exponent * rows


def convert_rows(rng, rows, dtype):
    """Convert `rows` to `dtype`, with a random offset or scale that suits its range."""
    if dtype == "float64":
        offsets = rng.choice([0, 0, 0, 0, 1e3, 1.7e9]) * (rng.random(rows.shape[1]) < 0.5)
        scale = rng.choice([1, 1, 1, 1, 1e-170, 1e-161, 1e-30, 1e30, 1e100])
        return (rows + offsets).clip(-1e45, 1e45) * scale
    if dtype in ("float32", "float16"):
        max_magnitude = np.finfo(dtype).max / 4
        return (rows + rng.choice([0, 0, 1000])).clip(-max_magnitude, max_magnitude).astype(dtype)
    if dtype == "bool":
        return rows > np.median(rows)
    minimum = max(np.iinfo(dtype).min, -(2**40))
    maximum = min(np.iinfo(dtype).max, 2**40)
    return np.round(rows * rng.choice([1, 3, 40, 1e4])).clip(minimum, maximum).astype(dtype)
