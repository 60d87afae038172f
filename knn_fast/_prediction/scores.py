"""Accuracy and R², for the `score` methods and for cross-validation."""

import numpy as np

from knn_fast._prediction.row_weights import validate_sample_weight
from knn_fast._prediction.targets import encode_class_targets, encode_regression_targets
from knn_fast._typing import Array, Float64Array


def compute_accuracy(y: object, y_pred: Array, sample_weight: object = None) -> float:
    """Return the weighted fraction of rows for which every output is predicted correctly."""
    targets = encode_class_targets(y)
    y_pred = _reshape_predictions(y_pred, targets.codes.shape)
    is_correct = np.ones(targets.row_count, bool)
    for classes, true_codes, predicted in zip(targets.classes, targets.codes.T, y_pred.T, strict=True):
        if isinstance(classes[0], str) != isinstance(predicted[0], str):
            raise ValueError(f"y has labels like {classes[:1].tolist()}, but the model has {predicted[:1].tolist()}.")
        is_correct &= classes[true_codes] == predicted
    return float(np.average(is_correct, weights=validate_sample_weight(sample_weight, targets.row_count)))


def compute_r2(y: object, y_pred: Array, sample_weight: object = None) -> float:
    """Return the coefficient of determination, averaged over the outputs."""
    y_true = encode_regression_targets(y).values
    weights = validate_sample_weight(sample_weight, len(y_true))
    if weights is None:
        weights = np.ones(len(y_true))
    squared_errors = np.square(y_true - _reshape_predictions(y_pred, y_true.shape))
    return float(compute_r2_from_errors(squared_errors, y_true, weights))


def compute_r2_from_errors(squared_errors: Float64Array, y_true: Float64Array, weights: Float64Array) -> Float64Array:
    """Return the mean R² of the outputs, or NaN for a single row. A constant output scores 1 if exact, else 0.

    `squared_errors` has the shape (rows, outputs), or (rows, candidates, outputs) for one score per candidate.
    """
    shifted = y_true - y_true[weights.argmax()]  # makes the variance of a constant output exactly 0
    variance = compute_weighted_mean((shifted - compute_weighted_mean(shifted, weights)) ** 2, weights)
    mean_squared_error = compute_weighted_mean(squared_errors, weights)
    unexplained_fraction = np.divide(mean_squared_error, variance, np.sign(mean_squared_error), where=variance > 0)
    r2 = 1 - unexplained_fraction.mean(axis=-1)
    return np.asarray(r2 if len(y_true) > 1 else np.full_like(r2, np.nan))


def compute_weighted_mean(values: Array, weights: Float64Array) -> Float64Array:
    """Return the weighted mean along axis 0."""
    # BLAS would sum different columns in different orders, but equal candidates must get bit-identical scores.
    return np.asarray(np.einsum("i,i...->...", weights, values) / weights.sum())


def _reshape_predictions(y_pred: Array, target_shape: tuple[int, ...]) -> Array:
    """Return `y_pred` as a 2-D array, and validate that it has `target_shape`."""
    if y_pred.ndim != 2:
        y_pred = y_pred[:, None]
    if target_shape[0] == 0:
        raise ValueError("Cannot score zero rows: y is empty.")
    if y_pred.shape != target_shape:
        raise ValueError(f"Cannot score predictions of shape {y_pred.shape} against y of shape {target_shape}.")
    return y_pred
