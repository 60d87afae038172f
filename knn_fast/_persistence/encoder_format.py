"""A `TableEncoder` as the document entries "columns" (JSON) and "per_column" (arrays).

The keys are part of format 1. They are written out here, and never derived from attribute names.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, get_args

import numpy as np

from knn_fast._persistence.archive import Document, NamedArrays, check_file_invariant
from knn_fast._preprocessing import ColumnSchema, InputLayout, TableEncoder
from knn_fast._preprocessing.distributions import MISSING_RULES, ColumnDistributions
from knn_fast._preprocessing.layout import ExclusionReason
from knn_fast._preprocessing.params import SCALE_NAMES
from knn_fast._typing import Array, Int64Array

_SCHEMA_KEYS = {"width", "names", "metric", "scale", "fields"}
_INPUT_KEYS = {"width", "excluded", "vectors"}
_COLUMN_KEYS = {"column", "kind", "categories", "ordered", "large"}
_FREQUENCY_SUM_TOLERANCE = 1e-12
_COLUMN_KINDS = ("number", "text", "date", "time", "duration")
_ARRAY_KEYS = {"weights", "factor", "origin", "missing", "mean", "std", "mismatch"}


@dataclass(frozen=True, slots=True)
class SerializedEncoder:
    """The entries "columns" and "per_column"."""

    schema: Document
    arrays: NamedArrays


def serialize_encoder(encoder: TableEncoder) -> SerializedEncoder:
    layout = encoder.layout
    schema: Document = {
        "width": encoder.column_count,
        "names": None if layout.input_names is None else list(layout.input_names),
        "metric": encoder.metric_name,
        "scale": encoder.scale,
        "missing": encoder.missing,
        "fields": [_serialize_column(column, schema) for column, schema in encoder.encoded_columns.items()],
    }
    if layout.has_integer_labels:
        schema["integer_labels"] = True
    if not layout.is_identity:
        schema["input"] = {
            "width": layout.input_count,
            "excluded": list(map(list, layout.excluded.items())),
            "vectors": list(map(list, layout.vector_lengths.items())),
        }
    arrays = {
        "weights": encoder.feature_weights,
        "factor": encoder.scaling.factor,
        "origin": encoder.scaling.origin,
        "missing": encoder.scaling.missing_distance,
    }
    if (distributions := encoder.scaling.distributions) is not None:
        frequencies = distributions.category_frequencies
        arrays.update(
            mean=distributions.mean,
            std=distributions.std,
            frequencies=frequencies if frequencies.size else None,
            mismatch=distributions.fitted_mismatch_probabilities,
        )
    return SerializedEncoder(schema, {key: array for key, array in arrays.items() if array is not None})


def deserialize_encoder(schema: Any, arrays: Mapping[str, Array], column_count: int) -> TableEncoder:
    """Validate untrusted entries, for rows of `column_count` columns, and rebuild the encoder."""
    _validate_schema(schema, column_count)
    _validate_distributions(schema, arrays)
    for key, array in arrays.items():
        if key == "frequencies":
            continue
        _check_entry(key in _ARRAY_KEYS and array.dtype == np.float64 and array.shape == (column_count,), key)
        _check_entry(np.isfinite(array).all(), key)
        _check_entry(key in ("origin", "mean") or (array >= 0).all(), key)
    _check_entry(("missing" in arrays) == (schema["scale"] is not None), "scale")
    return restore_encoder(schema, arrays)


def restore_encoder(schema: Document, arrays: Mapping[str, Array]) -> TableEncoder:
    """Rebuild the encoder from trusted entries."""
    unscaled = TableEncoder(
        layout=_restore_layout(schema),
        metric_name=schema["metric"],
        feature_weights=arrays.get("weights"),
        encoded_columns={entry["column"]: _restore_column(entry) for entry in schema["fields"]},
        scale=schema["scale"],
        missing=schema.get("missing", "max_distance"),  # format 1 has no other rule
    )
    scaling = unscaled.make_identity_scaling()._replace(
        factor=arrays.get("factor"), origin=arrays.get("origin"), missing_distance=arrays.get("missing")
    )
    if "mean" in arrays:
        offsets = _compute_category_offsets(schema)
        distributions = ColumnDistributions(
            arrays["mean"], arrays["std"], offsets, arrays.get("frequencies", np.empty(0)), arrays.get("mismatch")
        )
        scaling = scaling._replace(distributions=distributions)
    return replace(unscaled, scaling=scaling)


def _compute_category_offsets(schema: Document) -> Int64Array:
    """The array "frequencies" has an entry for each unordered category, by column and then by code."""
    category_counts = np.zeros(schema["width"] + 1, np.int64)
    for entry in schema["fields"]:
        if entry["categories"] is not None and not entry["ordered"]:
            category_counts[entry["column"] + 1] = len(entry["categories"])
    return category_counts.cumsum()


def _validate_distributions(schema: Document, arrays: Mapping[str, Array]) -> None:
    _check_entry(schema.get("missing", "max_distance") in MISSING_RULES, "missing")
    keys = arrays.keys() & {"mean", "std", "frequencies", "mismatch"}
    if not keys:
        return
    _check_entry(keys >= {"mean", "std"} and schema.get("missing") == "expected", "missing")
    frequencies, offsets = arrays.get("frequencies", np.empty(0)), _compute_category_offsets(schema)
    _check_entry(frequencies.dtype == np.float64 and frequencies.shape == (offsets[-1],), "frequencies")
    _check_entry(((frequencies >= 0) & (frequencies <= 1)).all(), "frequencies")
    totals = [math.fsum(frequencies[start:stop]) for start, stop in pairwise(offsets) if start < stop]
    _check_entry(all(total <= 1 + _FREQUENCY_SUM_TOLERANCE for total in totals), "frequencies")
    _check_entry(np.all(arrays.get("mismatch", 0) <= 1), "mismatch")


def _restore_layout(schema: Document) -> InputLayout:
    names = None if schema["names"] is None else tuple(schema["names"])
    has_integer_labels = schema.get("integer_labels") is True
    if "input" not in schema:
        return InputLayout(schema["width"], names, has_integer_labels=has_integer_labels)
    entry = schema["input"]
    return InputLayout(entry["width"], names, dict(entry["excluded"]), dict(entry["vectors"]), has_integer_labels)


def _serialize_column(column: int, schema: ColumnSchema) -> Document:
    return {
        "column": column,
        "kind": schema.value_type,
        "categories": None if schema.categories is None else list(schema.categories),
        "ordered": schema.is_ordered,
        "large": list(schema.large_integers),
    }


def _restore_column(entry: Document) -> ColumnSchema:
    return ColumnSchema(
        value_type=entry["kind"],
        categories=None if entry["categories"] is None else tuple(entry["categories"]),
        is_ordered=entry["ordered"],
        large_integers=tuple(entry["large"]),
    )


def _validate_schema(schema: Any, column_count: int) -> None:
    _check_entry(
        isinstance(schema, dict) and schema.keys() - {"input", "missing", "integer_labels"} == _SCHEMA_KEYS, "keys"
    )
    _check_entry(type(schema["width"]) is int and schema["width"] == column_count > 0, "width")
    names = schema["names"]
    _check_entry(names is None or _is_distinct_list(names, {str}), "names")
    if "input" in schema:
        _validate_input(schema["input"])
    layout = _restore_layout(schema)
    _check_entry(layout.column_count == column_count, "input")
    _check_entry(names is None or len(names) == layout.input_count, "names")
    _check_entry(isinstance(schema["metric"], str), "metric")
    _check_entry(schema["scale"] in (None, *SCALE_NAMES), "scale")
    _check_entry(isinstance(schema["fields"], list), "fields")
    for entry in schema["fields"]:
        _validate_column(entry, column_count)
    _check_entry(_is_distinct_list([entry["column"] for entry in schema["fields"]], {int}), "fields")


def _validate_input(entry: Any) -> None:
    _check_entry(isinstance(entry, dict) and entry.keys() == _INPUT_KEYS and type(entry["width"]) is int, "input")
    columns = [column for column, _ in [*entry["excluded"], *entry["vectors"]]]
    _check_entry(_is_distinct_list(columns, {int}) and all(0 <= column < entry["width"] for column in columns), "input")
    _check_entry(all(reason in get_args(ExclusionReason.__value__) for _, reason in entry["excluded"]), "excluded")
    _check_entry(all(type(length) is int and length > 0 for _, length in entry["vectors"]), "vectors")


def _validate_column(entry: Any, column_count: int) -> None:
    _check_entry(isinstance(entry, dict) and entry.keys() == _COLUMN_KEYS, "fields")
    _check_entry(type(entry["column"]) is int and 0 <= entry["column"] < column_count, "column")
    _check_entry(entry["kind"] in _COLUMN_KINDS, "kind")
    _check_entry(type(entry["ordered"]) is bool, "ordered")
    is_text = entry["kind"] == "text"
    if entry["categories"] is None:
        _check_entry(not is_text and not entry["ordered"], "categories")
    else:
        category_types: set[type] = {int, float, bool, str} if is_text else {int, float, bool}
        _check_entry(_is_distinct_list(entry["categories"], category_types), "categories")
    _check_entry(_is_distinct_list(entry["large"], {int, float}), "large")


def _is_distinct_list(values: object, allowed_types: set[type]) -> bool:
    """Return whether `values` is a list of distinct, finite values of exactly the allowed types."""
    if not isinstance(values, list) or not set(map(type, values)) <= allowed_types:
        return False
    is_finite = all(math.isfinite(value) for value in values if type(value) is float)
    return is_finite and len(set(values)) == len(values)


def _check_entry(condition: object, key: str) -> None:
    check_file_invariant(condition, f"its column schema is damaged (invalid {key})")
