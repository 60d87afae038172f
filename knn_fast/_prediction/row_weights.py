"""Combines `sample_weight` and `class_weight` into one weight per training row."""

from collections.abc import Mapping

import numpy as np

from knn_fast._prediction.targets import RegressionTargets, Targets
from knn_fast._preprocessing import convert_to_array
from knn_fast._typing import Array, Float64Array, Int32Array
from knn_fast._utils.validation import is_one_of

_MAX_ROW_WEIGHT = 1e150  # keeps a query's total weight finite


def validate_sample_weight(
    sample_weight: object, row_count: int, *, allow_all_zero: bool = False
) -> Float64Array | None:
    """Return a float64 copy with one finite, non-negative weight per row. Set `allow_all_zero` for a shard of rows."""
    if sample_weight is None:
        return None
    weights = _convert_to_float64(sample_weight, "sample_weight")
    if weights.ndim == 0:
        weights = np.full(row_count, weights)
    if weights.shape != (row_count,):
        raise ValueError(f"sample_weight has shape {weights.shape}, but there are {row_count} rows.")
    _validate_row_weights(weights, "sample_weight", allow_all_zero)
    return weights


def compute_row_weights(
    targets: Targets, sample_weight: object, class_weight: object = None, *, allow_all_zero: bool = False
) -> Float64Array | None:
    """Return the product of each row's sample weight and class weights, or None if both parameters are None."""
    sample_weights = validate_sample_weight(sample_weight, targets.row_count, allow_all_zero=allow_all_zero)
    if class_weight is None or isinstance(targets, RegressionTargets):
        return sample_weights
    output_count = targets.output_count
    per_output = class_weight if isinstance(class_weight, list | tuple) else [class_weight] * output_count
    if len(per_output) != output_count:
        raise ValueError(f"class_weight has {len(per_output)} entries, but y has {output_count} outputs.")
    row_weights = np.ones(targets.row_count) if sample_weights is None else sample_weights.copy()
    for output_class_weight, classes, codes in zip(per_output, targets.classes, targets.codes.T, strict=True):
        row_weights *= compute_class_weights(output_class_weight, classes, codes, sample_weights)[codes]
    _validate_row_weights(row_weights, "class_weight", allow_all_zero)
    return row_weights


def compute_class_weights(
    class_weight: object, classes: Array, codes: Int32Array, sample_weight: Float64Array | None
) -> Float64Array:
    """Return a weight for each of one output's `classes`. `class_weight` is "balanced" or a mapping."""
    if is_one_of(class_weight, ("balanced",)):
        class_totals = np.bincount(codes, sample_weight, len(classes))
        weights = np.zeros(len(classes))
        np.divide(class_totals.sum(), np.count_nonzero(class_totals) * class_totals, weights, where=class_totals > 0)
        return weights
    if not isinstance(class_weight, Mapping):
        raise ValueError(f'class_weight must be None, "balanced", a dict or a list of dicts, not {class_weight!r}.')
    # A cross-validation fold may lack a class, so an unknown key is an error only if some class has no weight.
    class_set = set(classes)
    unknown_labels = [label for label in class_weight if label not in class_set]
    if unknown_labels and not class_set <= class_weight.keys():
        raise ValueError(f"class_weight names {unknown_labels}, which are not among the classes {classes}.")
    return _convert_to_float64([class_weight.get(label, 1) for label in classes], "class_weight")


def _convert_to_float64(weights: object, param_name: str) -> Float64Array:
    try:
        return np.array(convert_to_array(weights, param_name), np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{param_name} must hold numbers: {error}.") from None


def _validate_row_weights(weights: Float64Array, param_name: str, allow_all_zero: bool) -> None:
    is_valid = (weights >= 0) & (weights < np.inf)
    if not is_valid.all():
        row_index = is_valid.argmin()
        raise ValueError(
            f"{param_name} must be finite and not negative, but row {row_index} gets {weights[row_index]}."
        )
    if weights.max(initial=0) > _MAX_ROW_WEIGHT:
        row_index = weights.argmax()
        raise ValueError(
            f"{param_name} gives row {row_index} weight {weights[row_index]}, which exceeds {_MAX_ROW_WEIGHT}. "
            "Scale the weights down."
        )
    if not allow_all_zero and len(weights) and not weights.any():
        raise ValueError(f"{param_name} gives every row weight zero. At least one weight must be non-zero.")
