"""Reads the features of the training data, as the parameters that refer to its columns select them."""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from knn_fast._preprocessing.column_data import ColumnData
from knn_fast._preprocessing.layout import ExclusionReason, InputLayout, list_other_indices
from knn_fast._preprocessing.params import (
    resolve_categorical_features,
    resolve_column_indices,
    resolve_feature_weights,
    resolve_ignore_features,
)
from knn_fast._preprocessing.table import InputTable, TableSource, open_table, read_table
from knn_fast._typing import Float64Array
from knn_fast._utils.limits import validate_row_count
from knn_fast._utils.validation import is_one_of
lazy from knn_fast._preprocessing.uninformative_columns import find_ignorable_columns
lazy from knn_fast._preprocessing.vectors import (
    DASK_TEXT_ADVICE,
    convert_tuples_to_categories,
    has_vector_text,
    stack_vectors,
)


class TrainingTable(NamedTuple):
    layout: InputLayout
    features: InputTable
    """One column for each of `layout.features`."""
    categorical_indices: frozenset[int]
    """The matrix columns that `categorical_features` selects."""
    feature_weights: Float64Array | None
    """One weight for each matrix column."""

    def split_vectors(self) -> InputTable:
        """Return the features with a column for each coordinate of a vector, as in the matrix."""
        features, layout = self.features, self.layout
        if not layout.vector_lengths:
            return features
        if features.column_count == 1:
            return read_table(features.get_column(0).values)._replace(column_names=layout.column_labels)
        columns = []
        for column in features.columns:
            if column.value_type == "vector":
                columns += [ColumnData("number", coordinates) for coordinates in column.values.T]
            else:
                columns.append(column)
        return InputTable(features.row_count, len(columns), layout.column_labels, columns=columns)


def read_training_table(
    X: object,
    metric_name: str,
    categorical_features: object,
    feature_weights: object,
    ignore_features: object,
    constraint_features: Mapping[str, object] | None,
    known_vector_lengths: Mapping[int, int] | None = None,
) -> TrainingTable:
    """Resolve the parameters against the columns of `X`, and read those that are features.

    `constraint_features` maps the name of a parameter to the columns that it selects. Those are not features.
    `known_vector_lengths` declares vector columns by input index, since one whose cells are all missing shows no type.
    """
    source = open_table(X)
    validate_row_count(source.row_count, "X")
    categorical_inputs = resolve_categorical_features(categorical_features, source)
    input_weights = resolve_feature_weights(feature_weights, source, metric_name)
    excluded: dict[int, ExclusionReason] = dict.fromkeys(
        resolve_ignore_features(ignore_features, source, metric_name), "ignore_features"
    )
    for param_name, keys in (constraint_features or {}).items():
        excluded |= dict.fromkeys(resolve_column_indices(keys, source, param_name), "constraint")
    _validate_has_features(source, excluded)
    input_indices = list_other_indices(source.column_count, excluded)
    features = source.read(input_indices)
    if known_vector_lengths:
        features = _declare_vectors(features, input_indices, known_vector_lengths)
    vector_lengths = {}
    if features.matrix is None:
        columns = [
            _resolve_vectors(column, index in categorical_inputs, source.describe_column(index))
            for index, column in zip(input_indices, features.columns, strict=True)
        ]
        features = features._replace(columns=columns)
        for index, column in zip(input_indices, columns, strict=True):
            if column.value_type == "vector":
                vector_lengths[index] = column.values.shape[1]

    if is_one_of(ignore_features, ("auto",)) and not features.is_sparse:
        exempt_inputs = categorical_inputs | _get_weighted_inputs(feature_weights, source)
        exempt_positions = {position for position, index in enumerate(input_indices) if index in exempt_inputs}
        if kinds := find_ignorable_columns(features, exempt_positions):
            excluded |= {input_indices[position]: kind for position, kind in kinds.items()}
            _validate_has_features(source, excluded)
            features = features.select_columns(list_other_indices(features.column_count, kinds))

    layout = InputLayout(
        source.column_count,
        source.column_names,
        dict(sorted(excluded.items())),
        vector_lengths,
        has_integer_labels=source.has_integer_labels,
    )
    if layout.is_identity:
        return TrainingTable(layout, features, categorical_inputs, input_weights)
    weights = None if input_weights is None else input_weights[layout.source_indices]
    if weights is not None and not weights.any():
        raise ValueError("feature_weights are zero for every column that is not ignored. One must be positive.")
    return TrainingTable(layout, features, _find_matrix_columns(layout, categorical_inputs), weights)


def _declare_vectors(features: InputTable, input_indices: Sequence[int], lengths: Mapping[int, int]) -> InputTable:
    columns = list(map(features.get_column, range(features.column_count)))
    for position, index in enumerate(input_indices):
        if index in lengths and columns[position].value_type != "vector" and not columns[position].value_counts.any():
            columns[position] = ColumnData("vector", np.full((features.row_count, lengths[index]), np.nan, np.float32))
    return features._replace(matrix=None, columns=columns)


def _resolve_vectors(column: ColumnData, is_declared_categorical: bool, location: str) -> ColumnData:
    """Return a vector column as a matrix, and any other column unchanged. Raise for vectors written as text."""
    if column.value_type == "vector":
        if not is_declared_categorical:
            return ColumnData("vector", stack_vectors(column, location))
        if categories := convert_tuples_to_categories(column):
            return categories
        raise ValueError(f"categorical_features lists {location}, which holds vectors. Only tuples can be categories.")
    is_undeclared_text = column.value_type == "text" and not (is_declared_categorical or column.has_categorical_dtype)
    if is_undeclared_text and has_vector_text(column.distinct_values):
        raise ValueError(
            f"The text in {location} is vectors of numbers. Parse them into lists, as with json.loads, or list the "
            f"column in categorical_features if its values are categories. {DASK_TEXT_ADVICE}"
        )
    return column


def _get_weighted_inputs(feature_weights: object, source: TableSource) -> frozenset[int]:
    """Return the columns that a mapping in `feature_weights` names."""
    if not hasattr(feature_weights, "keys"):
        return frozenset()
    return resolve_column_indices(list(feature_weights.keys()), source, "feature_weights")


def _find_matrix_columns(layout: InputLayout, input_indices: Container[int]) -> frozenset[int]:
    if not input_indices:
        return frozenset()
    return frozenset(feature.start for feature in layout.features if feature.input_index in input_indices)


def _validate_has_features(source: TableSource, excluded: Mapping[int, ExclusionReason]) -> None:
    if len(excluded) < source.column_count:
        return
    detected = [index for index, reason in excluded.items() if reason in ("identifier", "free text")]
    if not detected:
        raise ValueError("No feature is left: every column of X is in ignore_features or is a constraint column.")
    raise ValueError(
        "No feature is left: ignore_features='auto' found only identifiers and free text, such as "
        f"{source.describe_column(detected[0])}. Pass ignore_features=None to use their values as categories."
    )
