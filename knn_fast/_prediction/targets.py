"""Encodes `y` as class codes or float64 values, with the shape (training rows, outputs)."""

from itertools import accumulate
from numbers import Real
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from knn_fast._kernels import reduction
from knn_fast._preprocessing import convert_to_array
from knn_fast._typing import Array, Float64Array, Int32Array, Int64Array
from knn_fast._utils.limits import validate_row_count
from knn_fast._utils.threads import run_tasks, split_range
lazy from knn_fast._preprocessing.dataframe import factorize_text_series

LABEL_OVERHEAD_BYTES = 16  # the cost of encoding a label, as the bytes that a copy of equal duration would move


class ClassTargets(NamedTuple):
    """A classifier's targets."""

    classes: tuple[Array, ...]
    """The sorted labels of each output."""
    codes: Int32Array
    """For each row and output, an index in that output's `classes`."""
    is_single_output: bool
    """Predictions are 1-D."""

    @property
    def row_count(self) -> int:
        return len(self.codes)

    @property
    def output_count(self) -> int:
        return len(self.classes)

    def get_array(self) -> Array:
        """Return the per-row data."""
        return self.codes

    def with_array(self, array: Array) -> ClassTargets:
        """Return targets with the same classes, and with `array` as their per-row data."""
        return self._replace(codes=array)

    def select_rows(self, row_ids: Array) -> ClassTargets:
        """Return the targets of some rows, with the same classes."""
        return self.with_array(self.codes[row_ids])


class RegressionTargets(NamedTuple):
    """A regressor's targets."""

    values: Float64Array
    is_single_output: bool
    """`y` was 1-D, so predictions are 1-D."""

    @property
    def row_count(self) -> int:
        return len(self.values)

    @property
    def output_count(self) -> int:
        return int(self.values.shape[1])

    def get_array(self) -> Array:
        """Return the per-row data."""
        return self.values

    def with_array(self, array: Array) -> RegressionTargets:
        """Return targets with `array` as their per-row data."""
        return self._replace(values=array)

    def select_rows(self, row_ids: Array) -> RegressionTargets:
        """Return the targets of some rows."""
        return self.with_array(self.values[row_ids])


type Targets = ClassTargets | RegressionTargets


def encode_class_targets(y: object, n_jobs: int | None = 1) -> ClassTargets:
    """Encode each output's labels as indices in its sorted classes. A single column is treated as 1-D."""
    y, dictionary = _factorize_text(y)
    labels = _convert_targets(y)
    if labels.ndim == 1:
        labels = labels[:, None]
    codes = np.empty(labels.shape, np.int32)
    output_count = labels.shape[1]
    classes = tuple(_encode_output(labels[:, i], dictionary, codes[:, i], n_jobs) for i in range(output_count))
    return ClassTargets(classes, codes, output_count == 1)


def encode_regression_targets(y: object) -> RegressionTargets:
    """Copy `y` as float64, and validate that it is finite."""
    array = _convert_targets(y)
    if array.dtype.kind in "mM":
        raise ValueError(f"A regressor needs numbers, but y has dtype {array.dtype}. Convert it to a count of units.")
    try:
        values = np.array(array, np.float64, order="C")
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"A regressor needs a number in every row of y: {error}. For labels, use a classifier."
        ) from error
    if not np.isfinite(values).all():
        row_index = np.argwhere(~np.isfinite(values))[0, 0]
        invalid_value = "NaN" if np.isnan(values[row_index]).any() else "infinity"
        raise ValueError(f"Input y contains {invalid_value} in row {row_index}. Drop such rows, or fill them in.")
    if values.ndim == 1:
        return RegressionTargets(values[:, None], is_single_output=True)
    return RegressionTargets(values, is_single_output=False)


def _factorize_text(y: object) -> tuple[object, Array | None]:
    """Return a list or series of strings as codes and a dictionary, and any other `y` unchanged, with None.

    This avoids an array with one string per row.
    """
    if type(y) is list and set(map(type, y)) == {str}:
        codes, first_indices = reduction.factorize_objects(y)
        return codes, np.array([y[index] for index in first_indices])
    has_numpy_dtype = isinstance(getattr(y, "dtype", None), np.dtype)
    if not has_numpy_dtype and hasattr(y, "__arrow_c_stream__") and (factorization := factorize_text_series(y)):
        series_codes, strings = factorization
        return series_codes, np.array([*strings, None], object)  # a missing label's code, -1, selects None
    return y, None


def _convert_targets(y: object) -> Array:
    if y is None:
        # scikit-learn's estimator checks match this wording.
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    if hasattr(y, "toarray"):
        y = y.toarray()  # a sparse indicator matrix; the codes and the predictions are dense in any case
    if isinstance(y, str):
        raise ValueError(f"y must hold a target for each row, not the name {y!r}. Pass that column separately from X.")
    array = convert_to_array(y, "y")
    if array.ndim not in (1, 2) or array.shape[1:] == (0,):
        raise ValueError(f"y must have shape (n_samples,) or (n_samples, n_outputs), not {array.shape}.")
    validate_row_count(len(array), "y")
    if array.dtype.kind == "c":
        raise ValueError("Complex data not supported in y.")
    return array


def _encode_output(labels: Array, dictionary: Array | None, output_codes: Int32Array, n_jobs: int | None) -> Array:
    """Fill `output_codes` and return the sorted classes. With a `dictionary`, `labels` are indices in it."""
    ranges = [slice(0, len(labels))]
    if not labels.dtype.hasobject:  # comparing objects holds the GIL
        ranges = split_range(len(labels), labels.itemsize + LABEL_OVERHEAD_BYTES, n_jobs)
    factorizations: dict[int, tuple[Int32Array, Int64Array]] = {}

    def factorize_range(range_index: int) -> None:
        factorizations[range_index] = _factorize_labels(labels[ranges[range_index]])

    run_tasks(factorize_range, len(ranges), n_jobs)
    range_indices = [factorizations[i][1] + label_range.start for i, label_range in enumerate(ranges)]
    first_indices = np.concatenate(range_indices)
    distinct_labels = labels[first_indices]  # distinct within each range
    if dictionary is not None:
        distinct_labels = dictionary[distinct_labels]
    _validate_labels(distinct_labels, first_indices)
    classes, ranks = _sort_labels(distinct_labels)
    rank_offsets = [0, *accumulate(map(len, range_indices))]

    def encode_range(range_index: int) -> None:
        range_ranks = ranks[rank_offsets[range_index] : rank_offsets[range_index + 1]].astype(np.int32)
        first_seen_codes = factorizations[range_index][0]
        # mode="raise" would buffer the output.
        np.take(range_ranks, first_seen_codes, out=output_codes[ranges[range_index]], mode="clip")

    run_tasks(encode_range, len(ranges), n_jobs)
    return classes


def _factorize_labels(labels: Array) -> tuple[Int32Array, Int64Array]:
    """Return codes that number the labels by first occurrence, and the index of each code's first occurrence."""
    if not labels.dtype.hasobject:
        label_bytes = np.ascontiguousarray(labels).view(np.uint8).reshape(len(labels), labels.itemsize)
        return reduction.factorize_bytes(label_bytes)
    try:
        return reduction.factorize_objects(labels.tolist())
    except TypeError as error:
        raise TypeError(f"Each label must be one value ({error}). Give y a column for each output.") from None


def _validate_labels(distinct_labels: Array, first_indices: Int64Array) -> None:
    """Raise for a missing, infinite or fractional label. `first_indices` has the first row of each label."""
    if distinct_labels.dtype.kind in "biuSU":
        return
    for label, row_index in zip(distinct_labels, first_indices, strict=True):
        equals_itself = label == label  # False for NaN and NaT; not a bool for pandas.NA
        if label is None or not isinstance(equals_itself, bool | np.bool_) or not equals_itself:
            raise ValueError(
                f"Input y contains NaN or a missing label in row {row_index}. Drop such rows, or label them."
            )
        if isinstance(label, float | np.floating) and np.isinf(label):
            raise ValueError(f"Input y contains infinity in row {row_index}.")
        if distinct_labels.dtype.kind != "m" and isinstance(label, Real) and label % 1:
            raise ValueError(
                f"Unknown label type: continuous. Row {row_index} of y is {label}. "
                "Use a regressor, or convert the labels to integers or strings."
            )


def _sort_labels(distinct_labels: Array) -> tuple[Array, NDArray[np.intp]]:
    """Return the sorted classes, and the index of each of `distinct_labels` in them."""
    try:
        return np.unique(distinct_labels, return_inverse=True)
    except TypeError as error:
        type_names = sorted({type(label).__name__ for label in distinct_labels})
        if len(type_names) > 1:
            raise ValueError(f"y mixes labels of types {', '.join(type_names)}. Convert them to one type.") from error
    order = np.argsort([repr(label) for label in distinct_labels])  # one type without an ordering, such as an Enum
    return distinct_labels[order], np.argsort(order)
