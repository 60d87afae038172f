"""The distribution of each training column, from which missing="expected" derives the difference of a missing value."""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from knn_fast._typing import Array, Float64Array, Int64Array, Matrix
lazy from knn_fast._preprocessing.statistics import ColumnStatistics

MISSING_RULES = ("expected", "max_distance")
# Hamming distance counts a missing value as a mismatch, and the others have their own rule.
_METRICS_WITHOUT_MISSING_RULE = ("hamming", "nan_euclidean", "precomputed", "callable")


class ColumnDistributions(NamedTuple):
    """In the units of the encoded values, before any scaling or weight. The kernels read these fields by name."""

    mean: Float64Array
    std: Float64Array
    """One entry for each column. Both are 0 in a categorical or unscaled column."""
    category_offsets: Int64Array
    """Column j has `category_frequencies[category_offsets[j] : category_offsets[j + 1]]`, indexed by category code."""
    category_frequencies: Float64Array
    """Fractions of the rows that have a value in the column."""
    fitted_mismatch_probabilities: Float64Array | None = None
    """Set once an update has changed the categories, as the frequencies may then sum to less than 1."""

    def get_frequencies(self, column_index: int) -> Float64Array:
        return self.category_frequencies[self.category_offsets[column_index] : self.category_offsets[column_index + 1]]

    def compute_mismatch_probabilities(self) -> Float64Array:
        """Return, for each column, the probability that two training rows have different categories."""
        if self.fitted_mismatch_probabilities is not None:
            return self.fitted_mismatch_probabilities
        squares = np.square(self.category_frequencies).tolist()
        totals = [math.fsum(squares[start:stop]) for start, stop in pairwise(self.category_offsets.tolist())]
        return np.maximum(1 - np.array(totals), 0)


def validate_missing_rule(missing: object) -> str:
    """Return `missing` if it names a rule."""
    if not isinstance(missing, str) or missing not in MISSING_RULES:
        raise ValueError(f"missing must be 'expected' or 'max_distance'; got {missing!r}.")
    return missing


def needs_distributions(missing: str, metric_name: str) -> bool:
    """Return whether the distance of a missing value depends on the distribution of its column."""
    return missing == "expected" and metric_name not in _METRICS_WITHOUT_MISSING_RULE


def needs_moments(scale: str | None, missing: str, metric_name: str, matrix: Matrix | None) -> bool:
    """Return whether fitting needs the mean and variance of each column. A sparse `matrix` never has missing values."""
    if scale is None or metric_name == "hamming":
        return False
    is_sparse = matrix is not None and not isinstance(matrix, np.ndarray)
    return scale == "standard" or (needs_distributions(missing, metric_name) and not is_sparse)


def count_category_codes(codes: Array, category_count: int) -> Int64Array:
    """Return the number of rows that have each code. NaN and unseen categories are not counted."""
    return np.bincount(codes[codes >= 0].astype(np.intp), minlength=category_count).astype(np.int64)


def fit_distributions(
    column_count: int, statistics: ColumnStatistics | None, category_counts: Mapping[int, Int64Array]
) -> ColumnDistributions:
    """`statistics` is None if the numbers are unscaled. `category_counts` has an entry for each categorical column."""
    mean, std = np.zeros(column_count), np.zeros(column_count)
    if statistics is not None:
        assert statistics.moments is not None
        for column_index, moments in enumerate(statistics.moments):
            if column_index not in category_counts:
                mean[column_index], std[column_index] = moments.compute_mean_and_std()
    lengths = np.zeros(column_count + 1, np.int64)
    frequencies = [np.empty(0)]
    for column_index, counts in sorted(category_counts.items()):
        lengths[column_index + 1] = len(counts)
        frequencies.append(counts / max(int(counts.sum()), 1))
    return ColumnDistributions(mean, std, lengths.cumsum(), np.concatenate(frequencies))
