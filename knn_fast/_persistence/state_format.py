"""A `FittedState` as document entries.

Checksums detect only accidental corruption, and the kernels check no bounds, so every entry of a file is validated.
"""

from typing import Any

import numpy as np

from knn_fast._metrics import Metric, resolve_metric
from knn_fast._model.state import FittedState, add_adjustment, build_state, get_expected_k
from knn_fast._optional import import_optional
from knn_fast._persistence.additive_model_format import deserialize_additive_model, serialize_additive_model
from knn_fast._persistence.archive import Document, check_file_invariant
from knn_fast._persistence.constraint_format import deserialize_constraints, serialize_constraints
from knn_fast._persistence.encoder_format import deserialize_encoder, serialize_encoder
from knn_fast._prediction import (
    ClassTargets,
    RegressionTargets,
    Targets,
    encode_class_targets,
    encode_regression_targets,
    validate_sample_weight,
)
from knn_fast._preprocessing import InputLayout, TableEncoder
from knn_fast._typing import Array, Matrix
from knn_fast._utils.limits import MAX_ROWS
from knn_fast._utils.sklearn_compat import EstimatorKind
lazy from knn_fast._model.updates import restore_row_ids

_NUMERIC_DTYPE_KINDS = "biuf"
_LABEL_DTYPE_KINDS = "biufmMSUTO"


def serialize_state(state: FittedState) -> Document:
    """Return the entries that describe `state`. The index is not among them: it is rebuilt from the rows."""
    index, contents = state.index, state.export_contents()
    targets, encoder_entries = contents.targets, serialize_encoder(contents.encoder)
    metric_name = index.metric.name if index.metric.function is None else index.metric.function
    entries: Document = {
        "metric": {"name": metric_name, "params": index.metric.params},
        "algorithm": index.requested_algorithm,
        "columns": encoder_entries.schema,
        "per_column": encoder_entries.arrays,
        "rows": _serialize_rows(contents.rows),
        "row_weights": contents.row_weights,
    }
    if index.metric.uses_numpy_power:
        entries["metric"]["numpy_power"] = True
    if index.metric.counts_infinite_distances:
        entries["metric"]["counts_infinite_distances"] = True
    if index.metric.adds_ties_in_order:
        entries["metric"]["adds_ties_in_order"] = True
    if isinstance(targets, ClassTargets):
        entries["labels"] = {"classes": list(targets.classes), "codes": targets.codes}
    elif isinstance(targets, RegressionTargets):
        entries["values"] = targets.values[:, 0] if targets.is_single_output else targets.values
    if contents.constraints is not None:
        entries["constraints"] = serialize_constraints(contents.constraints)
    if contents.additive_model is not None:
        entries["additive_model"] = serialize_additive_model(contents.additive_model)
    if contents.is_live is not None:
        entries["live_rows"] = contents.is_live
    if state.input_format is not None:
        entries["input_format"] = state.input_format
    return entries


def deserialize_state(
    document: Document, estimator_kind: EstimatorKind | None, n_jobs: int | None, n_neighbors: object
) -> FittedState:
    """Validate untrusted entries, and index their rows with a plan for `n_neighbors`."""
    metric = restore_metric(document["metric"])
    _validate_rows(document["rows"])
    rows = restore_rows(document["rows"])
    row_count, column_count = rows.shape
    if not isinstance(rows, np.ndarray):
        # A sparse index allocates memory for each column only if the metric has per-column parameters. Those are
        # stored in the file, so a small file cannot cause a huge allocation.
        column_params = [value for name, value in metric.params.items() if name != "p"]
        has_matching_params = all(len(value) == column_count for value in column_params)
        check_file_invariant(has_matching_params, "its metric parameters do not match its number of columns")
    encoder = deserialize_encoder(document["columns"], document["per_column"], column_count)
    check_file_invariant(encoder.metric_name == metric.name, "its columns were fitted for another metric")
    if encoder.encoded_columns:
        _validate_category_codes(rows, encoder)
    else:
        # This gives a supported dtype, and canonical CSR. The saved rows lack the columns that `encoder` excludes.
        rows = TableEncoder(InputLayout(column_count), metric.name).encode(rows)
    targets = _deserialize_targets(document, estimator_kind)
    row_weights = document["row_weights"]
    if row_weights is not None:
        row_weights = validate_sample_weight(validate_array(row_weights, "row weights", "f", 1), row_count)
    input_format = document.get("input_format")
    check_file_invariant(isinstance(input_format, dict | None), "its input_format is not an object")
    algorithm, expected_k = document["algorithm"], get_expected_k(n_neighbors, row_count)
    constraints = deserialize_constraints(document.get("constraints"), encoder.layout, row_count)
    state = build_state(
        encoder, rows, metric, targets, row_weights, algorithm, n_jobs, expected_k, input_format, constraints
    )
    if targets is not None and "additive_model" in document:
        state = add_adjustment(state, deserialize_additive_model(document["additive_model"], encoder, targets), rows)
    if "live_rows" not in document:
        return state
    is_live = validate_array(document["live_rows"], "live rows", "b", 1)
    has_matching_count = np.count_nonzero(is_live) == row_count and len(is_live) <= MAX_ROWS
    check_file_invariant(has_matching_count, "its live rows do not match its number of rows")
    return restore_row_ids(state, is_live)


def restore_metric(entry: Document) -> Metric:
    metric = resolve_metric(entry["name"], metric_params=entry["params"])
    return metric._replace(
        uses_numpy_power=entry.get("numpy_power") is True,
        counts_infinite_distances=entry.get("counts_infinite_distances") is True,
        adds_ties_in_order=entry.get("adds_ties_in_order") is True,
    )


def restore_rows(entry: Array | Document, csr_class_name: str = "csr_array") -> Matrix:
    """Rebuild the rows from a trusted or validated entry."""
    if not isinstance(entry, dict):
        return entry
    csr_class = getattr(import_optional("scipy.sparse", "sparse"), csr_class_name)
    shape = (len(entry["indptr"]) - 1, entry["width"])
    return csr_class((entry["data"], entry["indices"], entry["indptr"]), shape=shape)


def restore_class_targets(entry: Document) -> ClassTargets:
    """Rebuild the targets from a trusted or validated entry."""
    classes, codes = tuple(entry["classes"]), np.ascontiguousarray(entry["codes"], np.int32)
    return ClassTargets(classes=classes, codes=codes, is_single_output=len(classes) == 1)


def validate_array(value: object, name: str, dtype_kinds: str, *ndims: int) -> Array:
    """Return `value`, which must be an array with one of `dtype_kinds` and one of `ndims`."""
    is_valid = isinstance(value, np.ndarray) and value.dtype.kind in dtype_kinds and value.ndim in ndims
    check_file_invariant(is_valid, f"its {name} have the wrong type or shape")
    return np.asarray(value)


def _serialize_rows(rows: Matrix) -> Array | Document:
    if isinstance(rows, np.ndarray):
        return rows
    return {"width": int(rows.shape[1]), "data": rows.data, "indices": rows.indices, "indptr": rows.indptr}


def _validate_rows(entry: Any) -> None:
    if not isinstance(entry, dict):
        validate_array(entry, "rows", _NUMERIC_DTYPE_KINDS, 2)
        return
    column_count = entry["width"]
    values = validate_array(entry["data"], "sparse values", _NUMERIC_DTYPE_KINDS, 1)
    columns = validate_array(entry["indices"], "sparse column indices", "i", 1)
    row_offsets = validate_array(entry["indptr"], "sparse row offsets", "i", 1)
    check_file_invariant(type(column_count) is int and column_count > 0, "its sparse rows have no valid width")
    covers_values = row_offsets[0] == 0 and row_offsets[-1] == len(columns) == len(values)
    is_sorted = (row_offsets[:-1] <= row_offsets[1:]).all()
    check_file_invariant(covers_values and is_sorted, "its sparse row offsets are out of range")
    check_file_invariant(_is_in_range(columns, column_count), "its sparse column indices are out of range")


def _validate_category_codes(rows: Matrix, encoder: TableEncoder) -> None:
    check_file_invariant(isinstance(rows, np.ndarray), "its sparse rows have non-numeric columns")
    for column, schema in encoder.encoded_columns.items():
        if schema.categories is not None:
            values = rows[:, column]
            codes = values[~np.isnan(values)]
            is_valid = _is_in_range(codes, len(schema.categories)) and (codes.astype(np.int64) == codes).all()
            description = encoder.scaling.describe_column(column)
            check_file_invariant(is_valid, f"{description} has codes that stand for no category")


def _deserialize_targets(document: Document, estimator_kind: EstimatorKind | None) -> Targets | None:
    if estimator_kind == "classifier":
        _validate_class_targets(document["labels"])
        return restore_class_targets(document["labels"])
    if estimator_kind == "regressor":
        return encode_regression_targets(validate_array(document["values"], "values", "f", 1, 2))
    return None


def _validate_class_targets(entry: Any) -> None:
    classes_by_output, codes = entry["classes"], validate_array(entry["codes"], "labels", "i", 2)
    has_matching_outputs = len(classes_by_output) == codes.shape[1] > 0
    check_file_invariant(has_matching_outputs, "its labels and classes differ in their number of outputs")
    for classes, output_codes in zip(classes_by_output, codes.T, strict=True):
        (distinct_classes,) = encode_class_targets(validate_array(classes, "classes", _LABEL_DTYPE_KINDS, 1)).classes
        check_file_invariant(len(distinct_classes) == len(classes), "its classes repeat")
        check_file_invariant(classes.dtype == classes_by_output[0].dtype, "its classes differ in dtype")
        check_file_invariant(_is_in_range(output_codes, len(classes)), "it has labels that stand for no class")


def _is_in_range(values: Array, stop: int) -> bool:
    """Return whether all values lie in [0, stop)."""
    return not values.size or (values.min() >= 0 and values.max().item() < stop)
