"""Contractive embeddings: coordinates whose L1 or L2 distance gives a lower bound on a metric.

This module chooses each embedding's constants, and src/embedding/transforms.pyx applies them. The reduced distance of
two embedded rows is their squared L2 distance, or their L1 distance.
"""

import math
from typing import Literal, NamedTuple, assert_never

import numpy as np

from knn_fast._metrics.params import MetricParams
from knn_fast._typing import Float64Array

type EmbeddingKind = Literal["identity", "linear", "whitened", "unit_norm", "unit_sphere", "binary", "augmented"]
type DistanceTransform = Literal["proportional", "quadratic", "odds", "affine"]

MAX_COORDINATE = 1e15  # clamping never increases a difference, and keeps float32 squares finite
FLOAT64_ERROR = 2.0**-50  # relative error of a few float64 operations
UNIT_SPHERE_ERROR = 1e-13  # absolute error of a point computed from sines and cosines
UNDERFLOW_ERROR = 1e-322  # absolute error of one squared difference that underflows
MISSING_CONTRIBUTION_MARGIN = 1e-6  # relative; covers the rounding of coordinates to float32
MIN_SAFE_SUM = 1e-280  # as in src/distance/metrics.pyx
MAX_SCALE_EXPONENT = 600
MAX_SQUARED_SCALE_EXPONENT = 500  # for a scale whose square must be finite
MIN_HALF_RANGE = 1e-100  # a categorical column with a smaller range is treated as constant
MAX_HALF_CARDINALITY = 1e9
LOW_CARDINALITY = 128
LOW_CARDINALITY_BUCKET_COUNT = 16
MIN_UNIFORM_SQUARED_NORM_RATIO = 0.99  # of the median to the maximum; above it the rows count as normalized
NEGATIVE_EIGENVALUE_TOLERANCE = 1e-8  # relative to the largest eigenvalue


class NoEmbeddingError(Exception):
    """The distance has no contractive embedding."""


class OneHot(NamedTuple):
    """The one-hot encoding of a categorical column. The kernels read these fields by name."""

    column: int
    bucket_count: int
    first_extra_coordinate: int
    """The coordinate of bucket 1. Bucket 0 uses the column's own coordinate."""
    missing_bucket: int
    """The bucket of a training row's NaN, unless there are `frequencies`."""
    minimum: float
    maximum: float
    value: float
    """The coordinate's value in the bucket that is set."""
    frequencies: Float64Array | None
    """By category code. If given, a training row's NaN is embedded as the mean of the categories' coordinates."""


class Imputation(NamedTuple):
    """How missing="expected" embeds NaN. The kernels read these fields by name. Each has one entry for each column."""

    values: Float64Array
    """The mean that replaces NaN. It is NaN if the column is one-hot, or if no training row lacks a value there."""
    variances: Float64Array
    """The variance of the column's coordinate, where NaN is replaced. The kernels add those of one-hot columns."""


class ColumnRanges(NamedTuple):
    """Statistics of the training rows, with one entry for each column."""

    minimum: Float64Array
    maximum: Float64Array
    nan_count: Float64Array


class Embedding(NamedTuple):
    """The kernels read these fields by name. Each 1-D array has one entry for each input column."""

    kind: EmbeddingKind
    dims: int
    is_l2: bool
    transform: DistanceTransform
    distance_scale: float
    """With this scale s, a metric distance d from the query q implies a reduced distance of at most s * d
    ("proportional"), (s * d)**2 ("quadratic"), s * |q|**2 * d / (1 - d) ("odds") or 2 + s * d / |q| ("affine")."""
    preserves_order: bool
    """Reduced distances rank rows as the metric does."""
    center: Float64Array
    weight: Float64Array
    clamp: Float64Array
    """A linear coordinate is (value - center) * weight, clamped to [-clamp, clamp]. It is 0 for a NaN that `imputation`
    does not replace."""
    missing_penalty: Float64Array
    """What a query's NaN adds to every reduced distance, beyond its coordinates. It may be negative."""
    max_missing_contribution: Float64Array
    """The most that the coordinate of a query's NaN adds to a reduced distance, unless the index masks it."""
    one_hot: tuple[OneHot, ...] = ()
    imputation: Imputation | None = None
    """Under L2, it adds a last coordinate: the square root of the summed variances of a row's NaNs."""
    difference_scale: float = 1.0
    """The factor from a column's scaled difference to the units of linear coordinates."""
    whitening: Float64Array | None = None
    max_squared_norm: float = 0.0
    """Of the training rows, for the augmented embedding."""
    has_distant_queries: bool = False
    """A row that is embedded as a query lies far from the embedded rows, so their distances do not predict a search."""
    bit_distance: float = 0.0
    """If positive, every coordinate has two values, and each one that differs adds this to the reduced distance."""
    embedding_relative_error: float = FLOAT64_ERROR
    embedding_absolute_error: float = 0.0
    """Rounding displaces each embedded vector by at most half of the relative error times its norm. So it changes a
    distance d from the query q by at most relative_error * (|q| + d / 2) + absolute_error."""
    distance_rounding_error: float = 0.0
    """The absolute rounding error of the exact distance, as a reduced distance."""


def needs_column_ranges(params: MetricParams) -> bool:
    """Return whether `build_embedding` requires `ranges`."""
    allows_nan = not np.isnan(params.missing_distance).all()
    return params.has_categorical_or_nan or params.bound == "whitened" or allows_nan


def build_embedding(
    params: MetricParams,
    sample: Float64Array,
    ranges: ColumnRanges | None,
    max_bucket_count: int,
    max_squared_norm: float | None = None,
) -> Embedding:
    """Choose the embedding from a `sample` of a few dozen training rows.

    A categorical column gets at most `max_bucket_count` buckets. The "augmented" bound requires `max_squared_norm`.
    """
    column_count = len(params.factor)
    zeros = np.zeros(column_count)
    identity = Embedding(
        kind="identity",
        dims=column_count,
        is_l2=True,
        transform="quadratic",
        distance_scale=1.0,
        preserves_order=True,
        center=zeros,
        weight=zeros,
        clamp=zeros,
        missing_penalty=zeros,
        max_missing_contribution=zeros,
    )
    match params.bound:
        case None:  # all weights are 0, so every lower bound is 0
            return identity._replace(kind="linear", preserves_order=False)
        case "angular":
            # The squared distance between unit vectors is twice the cosine distance. A zero vector stays at the
            # origin, so its reduced distance to any row is 1 or 0.
            return identity._replace(
                kind="unit_norm",
                transform="proportional",
                distance_scale=2.0,
                distance_rounding_error=(column_count + 8) * FLOAT64_ERROR,
            )
        case "augmented":
            assert max_squared_norm is not None
            return _build_augmented_embedding(identity, sample, max(max_squared_norm, MIN_SAFE_SUM))
        case "chord":
            # A chord is shorter than its arc, and increases with it.
            return identity._replace(
                kind="unit_sphere",
                dims=3,
                distance_scale=1 / params.sphere.radius,
                embedding_absolute_error=UNIT_SPHERE_ERROR,
            )
        case "binary":
            # If u bits differ, the union has at most |q| + u bits, so d >= u / (|q| + u).
            return identity._replace(
                kind="binary", is_l2=False, transform="odds", preserves_order=False, bit_distance=1.0
            )
        case "whitened":
            assert ranges is not None
            return _build_whitened_embedding(identity, params, ranges)
        case "norm":
            embedding = _build_linear_embedding(identity, params, sample)
            if ranges is None:
                return embedding
            embedding = _add_missing_value_bounds(embedding, params, ranges)
            embedding = _add_categorical_columns(embedding, params, sample, ranges, max_bucket_count)
            return _add_imputation(embedding, params, ranges)
        case _:
            assert_never(params.bound)


def _build_augmented_embedding(identity: Embedding, sample: Float64Array, max_squared_norm: float) -> Embedding:
    """Reduce maximum inner product search to a search among unit vectors (Neyshabur and Srebro, 2015).

    With M the largest norm, a row x becomes (x / M, sqrt(1 - |x / M|**2)), and a query q becomes (q / |q|, 0). Their
    squared distance is 2 - 2 * q.x / (|q| * M).
    """
    squared_norms = np.sort(np.einsum("ij,ij->i", sample, sample))
    return identity._replace(
        kind="augmented",
        dims=identity.dims + 1,
        transform="affine",
        distance_scale=2 / math.sqrt(max_squared_norm),
        max_squared_norm=max_squared_norm,
        has_distant_queries=bool(squared_norms[len(sample) // 2] < MIN_UNIFORM_SQUARED_NORM_RATIO * max_squared_norm),
        distance_rounding_error=2 * (identity.dims + 8) * FLOAT64_ERROR,
    )


def _build_linear_embedding(identity: Embedding, params: MetricParams, sample: Float64Array) -> Embedding:
    column_count = identity.dims
    sorted_sample = np.sort(sample, axis=0)  # NaN comes last
    if params.has_categorical_or_nan or np.isnan(sorted_sample[-1]).any():
        non_missing_counts = len(sample) - np.isnan(sample).sum(axis=0)
        center = sorted_sample[np.maximum(non_missing_counts - 1, 0) // 2, np.arange(column_count)]
        center[np.isnan(center) | params.categorical] = 0
        differences = np.where(params.categorical, 1.0, np.abs(sample - center))
    else:
        center = sorted_sample[(len(sample) - 1) // 2].copy()
        differences = np.abs(sample - center)
    row_magnitudes = sorted(np.fmax.reduce(differences * params.factor, axis=1, initial=0).tolist())
    typical_magnitude = row_magnitudes[len(row_magnitudes) // 2] or row_magnitudes[-1]
    is_squared = params.kind == "sqeuclidean"
    scale = _choose_scale(typical_magnitude, MAX_SQUARED_SCALE_EXPONENT if is_squared else MAX_SCALE_EXPONENT)
    linear = identity._replace(
        kind="linear",
        center=center,
        weight=params.factor * scale,
        clamp=np.full(column_count, MAX_COORDINATE),
        difference_scale=scale,
    )
    if is_squared:  # the only formula whose summands may underflow
        return linear._replace(
            transform="proportional",
            distance_scale=scale**2,
            distance_rounding_error=column_count * UNDERFLOW_ERROR * scale**2,
        )

    # By Hoelder's inequality, Lr <= Lp * column_count**(1/r - 1/p) for p >= r. For p < 1, L1 <= Lp.
    norm_order = 2 if params.power >= 2 else 1
    norm_ratio = column_count ** max(1 / norm_order - 1 / params.power, 0)
    return linear._replace(
        is_l2=norm_order == 2,
        transform="quadratic" if norm_order == 2 else "proportional",
        distance_scale=scale * params.divisor * norm_ratio,
        preserves_order=params.power == norm_order,
        embedding_relative_error=FLOAT64_ERROR * math.sqrt(column_count),
    )


def _choose_scale(magnitude: float, max_exponent: int) -> float:
    """Return the power of two that maps `magnitude` to about 1, the middle of float32's exponent range."""
    _, exponent = math.frexp(magnitude)
    return math.ldexp(1.0, min(-exponent, max_exponent))


def _add_missing_value_bounds(linear: Embedding, params: MetricParams, ranges: ColumnRanges) -> Embedding:
    """Unless NaN is imputed it is embedded at 0, so a column with NaN is clamped to its missing-value distance."""
    has_nan = ranges.nan_count > 0
    missing_distance = np.minimum(np.nan_to_num(params.missing_distance) * linear.difference_scale, MAX_COORDINATE)
    if params.distributions is None:
        clamp = np.where(has_nan, missing_distance, MAX_COORDINATE)
        nan_position, max_span = linear.center, clamp
    else:
        clamp = linear.clamp
        nan_position, max_span = np.where(has_nan, params.distributions.mean, linear.center), 2 * clamp
    max_offset = np.maximum(np.maximum(ranges.maximum - nan_position, nan_position - ranges.minimum), 0)
    norm_order = 2 if linear.is_l2 else 1
    with np.errstate(over="ignore"):
        max_coordinate = np.minimum(max_offset * linear.weight, max_span)
        max_contribution = max_coordinate**norm_order * (1 + MISSING_CONTRIBUTION_MARGIN)
    return linear._replace(
        clamp=clamp, missing_penalty=missing_distance**norm_order, max_missing_contribution=max_contribution
    )


def _add_categorical_columns(
    linear: Embedding, params: MetricParams, sample: Float64Array, ranges: ColumnRanges, max_bucket_count: int
) -> Embedding:
    """Embed a two-valued column as one clamped coordinate, and any other as one-hot, hashed if it has many values.

    A hash collision only lowers the bound. So does a third value in a column that the sample shows as two-valued.
    """
    categorical, distributions = params.categorical, params.distributions
    if not categorical.any():
        return linear
    norm_order = 2 if linear.is_l2 else 1
    mismatch_distance = np.minimum(linear.weight, MAX_COORDINATE)
    has_values = ranges.minimum <= ranges.maximum
    minimum = np.where(has_values, ranges.minimum, 0)
    maximum = np.where(has_values, ranges.maximum, 0)
    if distributions is not None:  # they may cover more rows than this index, and so more categories
        minimum = np.minimum(minimum, 0)
        maximum = np.maximum(maximum, np.diff(distributions.category_offsets) - 1)
    half_range = maximum / 2 - minimum / 2
    has_nan = ranges.nan_count > 0
    is_omitted = has_nan & (params.kind == "nan_euclidean")  # NaN is at 0 from every category

    is_sample_integral = (np.isnan(sample) | (sample == np.round(sample))).all(axis=0)
    is_integral = is_sample_integral & (maximum % 1 == 0) & (minimum % 1 == 0)
    cardinality = np.where(is_integral, 2 * np.minimum(half_range, MAX_HALF_CARDINALITY) + 1, np.inf)
    # At low cardinality some values are frequent and the nearest rows share them, so collisions cost little.
    low_cardinality_limit = min(max_bucket_count, LOW_CARDINALITY_BUCKET_COUNT)
    bucket_limits = np.where(cardinality > LOW_CARDINALITY, max_bucket_count, low_cardinality_limit)
    bucket_counts = np.minimum(cardinality, bucket_limits).astype(int)

    is_minimum = sample == minimum
    is_maximum = sample == maximum
    is_sample_two_valued = (is_minimum | is_maximum).all(axis=0) & is_minimum.any(axis=0) & is_maximum.any(axis=0)
    is_two_valued = (cardinality <= 2) | is_sample_two_valued
    is_one_hot = categorical & ~is_two_valued & ~is_omitted
    is_binary = bool(categorical.all() and (mismatch_distance == mismatch_distance[0]).all())
    if has_nan.any() and (distributions is not None or is_omitted.any()):  # NaN is nearer than a mismatch
        is_binary = False
    if is_binary and is_one_hot.any():  # every bit must add the same distance
        is_one_hot = categorical

    dims = linear.dims
    one_hot_columns = []
    for column in np.flatnonzero(is_one_hot).tolist():
        bucket_count = int(bucket_counts[column])
        frequencies = distributions.get_frequencies(column) if distributions and has_nan[column] else None
        one_hot_columns.append(
            OneHot(
                column=column,
                bucket_count=bucket_count,
                first_extra_coordinate=dims,
                missing_bucket=bucket_count,
                minimum=minimum[column],
                maximum=maximum[column],
                value=mismatch_distance[column] / 2 ** (1 / norm_order),  # a mismatch changes two coordinates
                frequencies=frequencies,
            )
        )
        dims += bucket_count - 1
        if has_nan[column] and frequencies is None:
            dims += 1

    bit_distance = 0.0
    if is_binary:
        bits_per_mismatch = 2 if one_hot_columns else 1
        bit_distance = float(mismatch_distance[0] ** norm_order / bits_per_mismatch)
    two_valued_weight = mismatch_distance / 2 / np.maximum(half_range, MIN_HALF_RANGE)
    categorical_weight = np.where(is_one_hot | is_omitted | (half_range < MIN_HALF_RANGE), 0, two_valued_weight)
    reduced_mismatch = mismatch_distance**norm_order
    # A query's NaN sets no bucket, so its coordinates account for half of a mismatch.
    missing_penalty = linear.missing_penalty - np.where(is_one_hot, reduced_mismatch / 2, 0)
    max_contribution = np.where(is_one_hot, 0, reduced_mismatch)
    return linear._replace(
        dims=dims,
        preserves_order=False,
        center=np.where(categorical, minimum + half_range, linear.center),
        weight=np.where(categorical, categorical_weight, linear.weight),
        clamp=np.where(categorical, mismatch_distance / 2, linear.clamp),
        missing_penalty=missing_penalty,
        max_missing_contribution=np.where(categorical, max_contribution, linear.max_missing_contribution),
        one_hot=tuple(one_hot_columns),
        bit_distance=bit_distance,
    )


def _add_imputation(linear: Embedding, params: MetricParams, ranges: ColumnRanges) -> Embedding:
    """A mean squared difference is the squared difference from the mean, plus the variance."""
    distributions = params.distributions
    is_imputed = ranges.nan_count > 0
    if distributions is None or not is_imputed.any():
        return linear
    is_imputed[[one_hot.column for one_hot in linear.one_hot]] = False
    mean, std = distributions.mean.copy(), distributions.std.copy()
    for column in np.flatnonzero(is_imputed & params.categorical).tolist():  # its coordinate is linear in the code
        frequencies = distributions.get_frequencies(column)
        codes = np.arange(len(frequencies))
        mean[column] = (frequencies * codes).sum()
        std[column] = np.sqrt((frequencies * np.square(codes - mean[column])).sum())
    with np.errstate(over="ignore"):
        coordinate_std = np.where(is_imputed, std * linear.weight, 0)
    return linear._replace(
        dims=linear.dims + linear.is_l2,
        preserves_order=linear.preserves_order and linear.is_l2 and bool(coordinate_std.max() <= MAX_COORDINATE),
        imputation=Imputation(np.where(is_imputed, mean, np.nan), np.square(coordinate_std.clip(max=MAX_COORDINATE))),
    )


def _build_whitened_embedding(identity: Embedding, params: MetricParams, ranges: ColumnRanges) -> Embedding:
    """With the factorization VI = W'W, the Mahalanobis distance is the L2 norm of W(q - x)."""
    assert params.inverse_covariance is not None
    column_scales = np.sqrt(np.abs(np.diag(params.inverse_covariance)))
    column_scales[column_scales == 0] = 1
    equilibrated = params.inverse_covariance / column_scales / column_scales[:, None]
    eigenvalues, eigenvectors = np.linalg.eigh((equilibrated + equilibrated.T) / 2)
    if eigenvalues[0] < -NEGATIVE_EIGENVALUE_TOLERANCE * abs(eigenvalues[-1]):
        raise NoEmbeddingError("the inverse covariance matrix is not positive semi-definite")

    half_ranges = (ranges.maximum - ranges.minimum) / 2 * params.factor * column_scales
    scale = _choose_scale(float(half_ranges.max()), MAX_SCALE_EXPONENT)
    # The errors of the exact distance and of the decomposition are both relative to |q - x|**2 before whitening.
    rounding_error = FLOAT64_ERROR * (identity.dims + 8) * np.abs(equilibrated).sum()
    relative_error = math.sqrt(rounding_error + max(-eigenvalues[0], 0))
    return identity._replace(
        kind="whitened",
        distance_scale=scale,
        preserves_order=False,
        center=(ranges.minimum + ranges.maximum) / 2,
        weight=params.factor * column_scales * scale,
        clamp=np.full(identity.dims, MAX_COORDINATE),
        whitening=(eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))).T,
        embedding_relative_error=relative_error,
        embedding_absolute_error=relative_error * math.sqrt(identity.dims),
    )
