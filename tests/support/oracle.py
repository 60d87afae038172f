"""The brute-force reference: every distance by its definition, then a stable sort."""

import math
from typing import NamedTuple

import numpy as np

PARTIAL_SUM_COUNT = 8
MAX_MULTIPLIED_POWER = 8  # integer powers up to this are defined by repeated multiplication, not by pow()
MIN_SAFE_SUM = 1e-280  # a smaller sum of powers may have lost summands to underflow


class Neighbors(NamedTuple):
    """The result for one query."""

    distances: np.ndarray
    row_ids: np.ndarray


def sum_in_order(summands):
    """Sum the last axis in the documented order: column j into partial sum j % 8, then the partial sums pairwise."""
    partial_sums = np.zeros((*summands.shape[:-1], PARTIAL_SUM_COUNT))
    for column in range(summands.shape[-1]):
        partial_sums[..., column % PARTIAL_SUM_COUNT] += summands[..., column]
    while partial_sums.shape[-1] > 1:
        partial_sums = partial_sums[..., ::2] + partial_sums[..., 1::2]
    return partial_sums[..., 0]


def compute_expected_differences(query, factor, categorical, distributions):
    """Return each column's difference under missing="expected", if the row's value or the query's is NaN."""
    differences = np.empty(len(query))
    for column, value in enumerate(query):
        spread = distributions.std[column] * factor[column]
        frequencies = dict(enumerate(distributions.get_frequencies(column)))
        if categorical[column] and np.isnan(value):
            match_probability = math.fsum(frequency * frequency for frequency in frequencies.values())
            differences[column] = math.sqrt(max(1 - match_probability, 0)) * factor[column]
        elif categorical[column]:
            differences[column] = math.sqrt(1 - frequencies.get(value, 0)) * factor[column]
        elif np.isnan(value):
            differences[column] = spread * math.sqrt(2)
        else:
            offset = (value - distributions.mean[column]) * factor[column]
            differences[column] = compute_norms(np.array([offset, spread]))
    return differences


def compute_differences(X, query, factor=None, categorical=None, missing=None, distributions=None):
    """Return the scaled absolute differences. `categorical` is a column mask.

    If either value is NaN, the difference follows from `distributions`, or else is `missing` or a category's factor.
    """
    factor = np.ones(len(query)) if factor is None else factor
    categorical = np.zeros(len(query), bool) if categorical is None else categorical
    differences = np.where(categorical, query != X, np.abs(X - query)) * factor
    if distributions is not None:
        missing = compute_expected_differences(query, factor, categorical, distributions)
    else:
        missing = np.where(categorical, factor, np.nan if missing is None else missing)
    return np.where(np.isnan(X) | np.isnan(query), missing, differences)


def rescale_rows(rows):
    """Divide each row by a power of two, so that its squares neither overflow nor underflow.

    The division is exact. Return the scaled rows and the exponents.
    """
    _, exponents = np.frexp(np.abs(rows).max(axis=-1))
    return np.ldexp(rows, -exponents[..., None]), exponents


def compute_norms(rows):
    scaled, exponents = rescale_rows(rows)
    return np.ldexp(np.sqrt(sum_in_order(scaled * scaled)), exponents)


def compute_cosine(X, query):
    X, _ = rescale_rows(X)
    query, _ = rescale_rows(query)
    norm_products = np.sqrt(sum_in_order(X * X) * sum_in_order(query * query))
    similarities = sum_in_order(X * query) / np.where(norm_products > 0, norm_products, 1)
    return np.clip(1 - similarities, 0, 2)


def center_rows(rows):
    rows = rows - rows[..., :1]
    return rows - sum_in_order(rows)[..., None] / rows.shape[-1]


def sum_powers(values, p):
    if p in range(1, MAX_MULTIPLIED_POWER + 1):
        return sum_in_order(math.prod([values] * int(p)))
    return sum_in_order(np.vectorize(math.pow)(values, p))


def compute_minkowski(differences, p):
    with np.errstate(over="ignore"):
        totals = sum_in_order(differences**p)
    is_safe = (totals >= MIN_SAFE_SUM) & np.isfinite(totals)
    scales = np.where(is_safe, 1, differences.max(axis=-1))
    scaled = differences / np.where(scales > 0, scales, 1)[:, None]
    return scales * np.vectorize(math.pow)(sum_powers(scaled, p), 1 / p)


def compute_haversine(row, query):
    latitude_sine = math.sin((row[0] - query[0]) / 2)
    longitude_sine = math.sin((row[1] - query[1]) / 2)
    longitude_term = math.cos(row[0]) * math.cos(query[0]) * (longitude_sine * longitude_sine)
    haversine = latitude_sine * latitude_sine + longitude_term
    return 2 * math.asin(math.sqrt(min(max(haversine, 0), 1)))


def compute_jaccard(X, query):
    mismatch_counts = ((X != 0) != (query != 0)).sum(axis=1)
    union_counts = ((X != 0) | (query != 0)).sum(axis=1)
    return mismatch_counts / np.maximum(union_counts, 1)


def compute_mahalanobis(X, query, inverse_covariance):
    differences, exponents = rescale_rows(X - query)
    transformed = sum_in_order(differences[:, None, :] * inverse_covariance)
    quadratic_forms = sum_in_order(transformed * differences)
    return np.ldexp(np.sqrt(quadratic_forms.clip(0)), exponents)


def compute_nan_euclidean(X, query, **scaling):
    is_present = ~(np.isnan(X) | np.isnan(query))
    present_counts = is_present.sum(axis=1)
    differences = np.where(is_present, compute_differences(X, query, **scaling), 0)
    distances = compute_norms(differences) * np.sqrt(X.shape[1] / np.maximum(present_counts, 1))
    return np.where(present_counts > 0, distances, np.inf)


def compute_query_distances(X, query, metric, p=None, VI=None, origin=None, **scaling):
    """Return the distance from `query` to each row of X. `scaling` holds the options of compute_differences."""
    column_count = X.shape[1]
    if metric in ("cosine", "correlation"):
        if (factor := scaling.get("factor")) is not None:
            origin = 0 if origin is None else origin
            X, query = (X - origin) * factor, (query - origin) * factor
        if metric == "correlation":
            X, query = center_rows(X), center_rows(query)
        return compute_cosine(X, query)
    if metric == "inner_product":
        return 0 - sum_in_order(X * query)
    if metric == "haversine":
        return np.array([compute_haversine(row, query) for row in X])
    if metric == "jaccard":
        return compute_jaccard(X, query)
    if metric == "mahalanobis":
        return compute_mahalanobis(X, query, VI)
    if metric == "nan_euclidean":
        return compute_nan_euclidean(X, query, **scaling)
    if metric == "hamming":
        scaling["categorical"] = np.ones(column_count, bool)
    differences = compute_differences(X, query, **scaling)
    match metric:
        case "euclidean":
            return compute_norms(differences)
        case "sqeuclidean":
            return sum_in_order(differences * differences)
        case "manhattan":
            return sum_in_order(differences)
        case "gower" | "hamming":
            return sum_in_order(differences) / column_count
        case "chebyshev":
            return differences.max(axis=1)
        case "minkowski":
            return compute_minkowski(differences, p)
    raise ValueError(f"The oracle does not define metric={metric!r}")


def compute_distance_matrix(X, Q, metric="euclidean", **options):
    """Return the distances as an array of shape (len(Q), len(X))."""
    X = np.asarray(X, np.float64)
    return np.array([compute_query_distances(X, query, metric, **options) for query in np.asarray(Q, np.float64)])


def select_neighbors(distances, k=None, radius=None, include_ties=False, eligible=None, is_self_query=False):
    """Return the Neighbors of each query, given the distance matrix.

    `eligible` is a mask of the training rows, or has one such mask for each query.
    """
    results = []
    for query_index, query_distances in enumerate(distances):
        row_ids = np.argsort(query_distances, kind="stable")
        if is_self_query:
            row_ids = row_ids[row_ids != query_index]
        if eligible is not None:
            row_ids = row_ids[np.broadcast_to(eligible, distances.shape)[query_index, row_ids]]
        if radius is not None:
            row_ids = row_ids[query_distances[row_ids] <= np.broadcast_to(radius, len(distances))[query_index]]
        sorted_distances = query_distances[row_ids]
        if include_ties and k is not None and k <= len(row_ids) and sorted_distances[k - 1] < np.inf:
            row_ids = row_ids[sorted_distances <= sorted_distances[k - 1]]
        else:
            row_ids = row_ids[:k]
        results.append(Neighbors(query_distances[row_ids], row_ids))
    return results


def kneighbors(X, Q, k, metric="euclidean", **options):
    """Return (distances, row ids), each of shape (queries, k), as the estimators do. Q=None is a self-query."""
    distances = compute_distance_matrix(X, X if Q is None else Q, metric, **options)
    results = select_neighbors(distances, k, is_self_query=Q is None)
    return np.array([result.distances for result in results]), np.array([result.row_ids for result in results])


def assert_result_equal(result, expected, description=""):
    """Assert that a SearchResult is bit-identical to `expected`, the output of select_neighbors."""
    result = result.to_ragged()
    expected_counts = [len(neighbors.row_ids) for neighbors in expected]
    expected_row_ids = np.concatenate([neighbors.row_ids for neighbors in expected])
    expected_distances = np.concatenate([neighbors.distances for neighbors in expected])
    assert np.array_equal(np.diff(result.query_offsets), expected_counts), f"neighbor counts differ: {description}"
    assert np.array_equal(result.row_ids, expected_row_ids), f"row ids differ: {description}"
    assert np.array_equal(result.distances, expected_distances), f"distances differ: {description}"
