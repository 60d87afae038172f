"""A model's constraint columns as a document entry."""

from typing import Any

import numpy as np

from knn_fast._model.constraints import FittedConstraints
from knn_fast._persistence.archive import Document, check_file_invariant
from knn_fast._preprocessing import InputLayout
from knn_fast._preprocessing.column_data import MISSING_CODE, VALUE_TYPE_NAMES
from knn_fast._preprocessing.constraint_columns import RELATION_BY_PARAM, Constraint, ConstraintColumn

_VALUE_DTYPES = (np.dtype(np.int64), np.dtype(np.float64), np.dtype(object))


def serialize_constraints(constraints: FittedConstraints) -> list[Document]:
    return [
        {
            "relation": column.constraint.relation,
            "input_index": column.constraint.input_index,
            "value_type": column.value_type,
            "values": column.values,
            "codes": column.codes,
            "is_ordered": column.is_ordered,
        }
        for column in constraints.columns
    ]


def restore_constraints(entries: list[Document] | None, layout: InputLayout) -> FittedConstraints | None:
    """Rebuild the constraints from trusted or validated entries."""
    if not entries:
        return None
    columns = []
    for entry in entries:
        constraint = Constraint(entry["relation"], entry["input_index"], layout.get_input_label(entry["input_index"]))
        codes = entry["codes"].astype(np.int32)
        columns.append(ConstraintColumn(constraint, entry["value_type"], entry["values"], codes, entry["is_ordered"]))
    return FittedConstraints(tuple(columns))


def deserialize_constraints(entries: Any, layout: InputLayout, row_count: int) -> FittedConstraints | None:
    """Validate untrusted entries, and rebuild the constraints."""
    check_file_invariant(isinstance(entries, list | None), "its constraints are not a list")
    for entry in entries or ():
        _validate_entry(entry, row_count)
    expected_indices = {index for index, reason in layout.excluded.items() if reason == "constraint"}
    input_indices = {entry["input_index"] for entry in entries or ()}
    check_file_invariant(input_indices == expected_indices, "its constraints do not match its constraint columns")
    return restore_constraints(entries, layout)


def _validate_entry(entry: Any, row_count: int) -> None:
    values, codes = entry["values"], entry["codes"]
    has_valid_fields = (
        entry["relation"] in RELATION_BY_PARAM.values()
        and entry["value_type"] in VALUE_TYPE_NAMES
        and type(entry["input_index"]) is int
        and type(entry["is_ordered"]) is bool
    )
    check_file_invariant(has_valid_fields, "a constraint has an unknown relation, column or type")
    has_valid_values = isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype in _VALUE_DTYPES
    check_file_invariant(has_valid_values, "a constraint's values have the wrong type or shape")
    has_valid_codes = isinstance(codes, np.ndarray) and codes.shape == (row_count,) and codes.dtype.kind == "i"
    check_file_invariant(has_valid_codes, "a constraint's codes have the wrong type or shape")
    is_in_range = codes.min() >= MISSING_CODE and codes.max() < len(values)
    check_file_invariant(is_in_range, "a constraint has codes that stand for no value")
    if entry["relation"] == "earlier" and not entry["is_ordered"]:
        is_ascending = entry["value_type"] != "text" and (values[:-1] < values[1:]).all()
        check_file_invariant(is_ascending, "the values of a require_earlier column are not in ascending order")
    else:
        check_file_invariant(len(set(values.tolist())) == len(values), "a constraint's values repeat")
