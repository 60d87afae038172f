"""The rows that feature weights are learned from, converted to float32 and to a comparable spread in every column."""

from math import log
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from knn_fast._learning.additive_model import MIN_LR_STATISTIC, AdditiveFit, count_target_columns
from knn_fast._prediction import ClassTargets, Targets
from knn_fast._preprocessing import TableEncoder
from knn_fast._preprocessing.scaling import find_constant_columns
from knn_fast._typing import Array, BoolArray, Float64Array, Int64Array

type Float32Array = NDArray[np.float32]

# A numeric difference of this many standard deviations initially counts as much as a difference in category.
DEVIATIONS_PER_UNIT = 3
MIN_UNIT_PER_RANGE = 0.05  # so that a column that is rarely nonzero does not dominate
MIN_RELATIVE_ROW_WEIGHT = 1e-12  # keeps the shares of a vote within the range of float32
MAX_TESTED_TARGET_COLUMNS = 64  # the test for a marginal effect takes time and memory for each class or output
# About one noise column in twenty exceeds MIN_LR_STATISTIC by chance, so the threshold rises with the odds of noise.
LR_STATISTIC_PER_LOG_ODDS = 4


class LearningSample(NamedTuple):
    """Constant columns are omitted. The rows are in random order, so a tie between neighbors favors no class."""

    rows: Float32Array
    targets: Float32Array
    """Class codes, or values with a variance of 1."""
    row_weights: Float32Array
    """Their mean is 1."""
    group_ids: Int64Array

    # One entry for each column of `rows`:
    column_indices: Int64Array
    """Its index in the encoded matrix."""
    feature_indices: Int64Array
    """The index of its weight, which the coordinates of a vector share."""
    units: Float64Array
    """The difference under the encoder's scaling that a difference of 1 in `rows` stands for."""
    categorical_mask: BoolArray
    missing_differences: Float64Array
    lacks_marginal_effect: BoolArray
    """On its own, the column was tested and showed no relation to the targets."""

    noise_log_odds: float
    """The logarithm of the ratio of tested columns without an effect to those with one, or 0 if that is larger."""

    @property
    def max_neighbor_count(self) -> int:
        """The number of rows outside the largest group."""
        return len(self.rows) - int(np.bincount(self.group_ids).max())


def make_learning_sample(
    encoder: TableEncoder,
    rows: Array,
    targets: Targets,
    row_weights: Float64Array | None,
    group_ids: Int64Array | None,
    row_ids: Int64Array,
    power: int,
) -> LearningSample:
    """Return the sample of the rows `row_ids`. `encoder` has no feature weights, and `power` is the metric's."""
    scaling = encoder.scaling
    values = rows[row_ids].astype(np.float64)
    minimum, maximum = np.fmin.reduce(values), np.fmax.reduce(values)
    if (is_infinite := np.isinf(minimum) | np.isinf(maximum)).any():
        raise ValueError(f"Input contains infinity in {scaling.describe_column(int(is_infinite.argmax()))}.")
    column_indices = np.flatnonzero(~find_constant_columns(minimum, maximum))
    values, minimum = values[:, column_indices], minimum[column_indices]
    is_categorical = np.zeros(len(column_indices), bool)
    if scaling.categorical_mask is not None:
        is_categorical = scaling.categorical_mask[column_indices]
    factors = np.ones(len(column_indices)) if scaling.factor is None else scaling.factor[column_indices]
    feature_indices = np.unique_inverse(encoder.layout.source_indices[column_indices]).inverse_indices

    ranges = maximum[column_indices] - minimum
    values -= minimum
    deviations = ranges * _compute_deviations(values / ranges)
    spreads = factors * np.maximum(DEVIATIONS_PER_UNIT * deviations, MIN_UNIT_PER_RANGE * ranges)
    units = np.where(is_categorical, factors, _share_units(spreads, feature_indices, power))
    missing_distances = np.sqrt(2) * factors * deviations
    # Under missing="expected" this difference between two random rows replaces that of every missing number.
    if scaling.missing_distance is not None and scaling.distributions is None:
        missing_distances = scaling.missing_distance[column_indices]
    values *= factors / units
    targets = targets.select_rows(row_ids)
    weights = _normalize_row_weights(np.ones(len(row_ids)) if row_weights is None else row_weights[row_ids])
    is_scalar = (np.bincount(feature_indices) == 1)[feature_indices]
    lacks_effect, noise_log_odds = _find_columns_without_effect(values, is_categorical, targets, weights, is_scalar)
    return LearningSample(
        rows=values.astype(np.float32, order="C"),
        targets=_convert_targets(targets),
        row_weights=weights,
        group_ids=np.unique_inverse(row_ids if group_ids is None else group_ids[row_ids]).inverse_indices,
        column_indices=column_indices,
        feature_indices=feature_indices,
        units=units,
        categorical_mask=is_categorical,
        missing_differences=np.where(is_categorical, 1, missing_distances / units),
        lacks_marginal_effect=lacks_effect,
        noise_log_odds=noise_log_odds,
    )


def _find_columns_without_effect(
    values: Float64Array, is_categorical: BoolArray, targets: Targets, row_weights: Array, is_tested: BoolArray
) -> tuple[BoolArray, float]:
    """Return the fields `lacks_marginal_effect` and `noise_log_odds`."""
    if count_target_columns(targets) > MAX_TESTED_TARGET_COLUMNS:
        return np.zeros(len(is_tested), bool), 0.0
    lr_statistics = AdditiveFit(
        values, is_categorical, targets, row_weights, is_tested
    ).compute_marginal_lr_statistics()
    effect_count = int((lr_statistics > MIN_LR_STATISTIC).sum())
    log_odds = log(max((int(is_tested.sum()) - effect_count) / max(effect_count, 1), 1))
    return is_tested & (lr_statistics <= MIN_LR_STATISTIC + LR_STATISTIC_PER_LOG_ODDS * log_odds), log_odds


def _compute_deviations(values: Float64Array) -> Float64Array:
    """Return each column's standard deviation. Only columns with missing values use the slower `nanstd`."""
    deviations = np.asarray(values.std(axis=0))
    has_missing = np.isnan(deviations)
    deviations[has_missing] = np.nanstd(values[:, has_missing], axis=0)
    return deviations


def _share_units(spreads: Float64Array, feature_indices: Int64Array, power: int) -> Float64Array:
    """Give a vector's coordinates one unit, under which a vector of length n counts as much as sqrt(n) scalars."""
    lengths = np.bincount(feature_indices)
    mean_spreads = np.bincount(feature_indices, spreads) / lengths
    return np.asarray((mean_spreads * lengths ** (0.5 / power))[feature_indices])


def _convert_targets(targets: Targets) -> Float32Array:
    if isinstance(targets, ClassTargets):
        return targets.codes.astype(np.float32, order="C")
    magnitudes = np.abs(targets.values).max(axis=0)
    values = targets.values / np.where(magnitudes > 0, magnitudes, 1)  # so that their squares cannot overflow
    deviations = values.std(axis=0)
    return np.ascontiguousarray((values - values.mean(axis=0)) / np.where(deviations > 0, deviations, 1), np.float32)


def _normalize_row_weights(row_weights: Float64Array) -> Float32Array:
    return np.asarray((row_weights / row_weights.mean()).clip(MIN_RELATIVE_ROW_WEIGHT), np.float32)
