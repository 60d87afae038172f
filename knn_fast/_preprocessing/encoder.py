"""`TableEncoder`: fitted on the training rows, and then applied to queries."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from knn_fast._preprocessing.column_data import CategoryValue
from knn_fast._preprocessing.distributions import (
    count_category_codes,
    needs_distributions,
    needs_moments,
    validate_missing_rule,
)
from knn_fast._preprocessing.layout import InputLayout
from knn_fast._preprocessing.params import resolve_scale, validate_scale
from knn_fast._preprocessing.scaling import (
    ColumnScaling,
    VectorGroups,
    add_distributions,
    describe_column,
    fit_scaling,
    needs_statistics,
)
from knn_fast._preprocessing.schema import NUMERIC_SCHEMA, ColumnSchema
from knn_fast._preprocessing.table import NUMERIC_DTYPES, InputTable, get_numeric_matrix, open_records, open_table
from knn_fast._preprocessing.training_table import TrainingTable, read_training_table
from knn_fast._typing import Float64Array, Int64Array, Matrix
from knn_fast._utils.float_environment import preserve_subnormals
from knn_fast._utils.validation import is_one_of
lazy from knn_fast._preprocessing.profile import TableProfile, compute_table_profile
lazy from knn_fast._preprocessing.records import RecordEncoder
lazy from knn_fast._preprocessing.statistics import ColumnStatistics, compute_matrix_statistics
lazy from knn_fast._preprocessing.vectors import stack_query_vectors, validate_no_missing_vectors

_DEFAULT_ESTIMATOR_NAME = "knn_fast"


@dataclass(frozen=True, eq=False)
class TableEncoder:
    """Converts input to a numeric matrix. Scaling is not applied to the matrix: the search reads it from `scaling`.

    `layout` describes the columns of the input. Every other member refers to the columns of the matrix.
    """

    layout: InputLayout
    metric_name: str
    feature_weights: Float64Array | None = None
    encoded_columns: Mapping[int, ColumnSchema] = field(default_factory=dict)
    """The schemas of the columns that need encoding, by index. A sparse matrix may have millions of other columns."""
    scale: str | None = None
    """The resolved scaling method, never "auto"."""
    scaling: ColumnScaling = field(default_factory=ColumnScaling)
    missing: str = "expected"
    """The rule for the difference of a missing value."""

    @classmethod
    @preserve_subnormals
    def from_profile(cls, profile: TableProfile) -> TableEncoder:
        """Return the encoder fitted to all the rows that `profile` covers."""
        schemas = profile.build_schemas()
        encoded_columns = {index: schema for index, schema in schemas.items() if schema != NUMERIC_SCHEMA}
        encoder = cls(
            profile.layout, profile.metric_name, profile.feature_weights, encoded_columns, missing=profile.missing
        )
        scale = encoder._resolve_scale(profile.scale)
        statistics = profile.statistics if needs_statistics(scale, profile.metric_name) else None
        category_counts = {
            index: profile.column_profiles[index].get_category_counts(categories)
            for index, categories in encoder._get_counted_categories().items()
        }
        return encoder._apply_scale(scale, statistics, category_counts)

    @property
    def column_count(self) -> int:
        return self.layout.column_count

    @property
    def schemas(self) -> tuple[ColumnSchema, ...]:
        """The schema of every column."""
        return tuple(self.encoded_columns.get(index, NUMERIC_SCHEMA) for index in range(self.column_count))

    def encode(self, X: object, estimator_name: str = _DEFAULT_ESTIMATOR_NAME) -> Matrix:
        """Return `X` as a matrix, which may share its memory. `estimator_name` is used in error messages."""
        if (
            type(X) is np.ndarray
            and not self.encoded_columns
            and X.ndim == 2
            and X.shape[1] == self.layout.column_count
            and X.dtype in NUMERIC_DTYPES
        ):
            return X
        if self.layout.input_names is not None and (row := self._record_encoder.encode(X)) is not None:
            return row
        if self.layout.vector_lengths and not self.encoded_columns:
            matrix = self._read_coordinates(X)
            if matrix is not None:
                return matrix
        return self._encode_table(self._read_queries(X, estimator_name))

    def count_unseen(self, X: object) -> Int64Array:
        """Return, for each feature, the number of rows of `X` whose category is not in the training data."""
        table = self._read_queries(X, _DEFAULT_ESTIMATOR_NAME)
        unseen_counts = np.zeros(table.column_count, np.int64)
        for position, feature in enumerate(self.layout.features):
            schema = self.encoded_columns.get(feature.start, NUMERIC_SCHEMA)
            if schema.categories is not None:
                location = self.scaling.describe_column(feature.start)
                unseen_counts[position] = schema.count_unseen(table.get_column(position), location)
        return unseen_counts

    @preserve_subnormals
    def refit_scaling(self, rows: Matrix, scale: object) -> TableEncoder:
        """Return an encoder with the same schemas, and with the scaling that a fit on the encoded `rows` would give."""
        resolved_scale = self._resolve_scale(validate_scale(scale, self.metric_name))
        statistics = None
        if needs_statistics(resolved_scale, self.metric_name):
            with_moments = needs_moments(resolved_scale, self.missing, self.metric_name, rows)
            statistics = compute_matrix_statistics(rows, with_moments)
        category_counts = {
            index: count_category_codes(np.asarray(rows)[:, index], len(categories))
            for index, categories in self._get_counted_categories().items()
        }
        return self._apply_scale(resolved_scale, statistics, category_counts)

    def make_identity_scaling(self) -> ColumnScaling:
        """Return the scaling for `scale=None`: only feature weights, the categorical mask and the column names."""
        categorical_indices = [index for index, schema in self.encoded_columns.items() if schema.is_categorical]
        categorical_mask = None
        if categorical_indices:
            categorical_mask = np.zeros(self.column_count, bool)
            categorical_mask[categorical_indices] = True
        labels = self.layout.column_labels
        return ColumnScaling(self.feature_weights, categorical_mask=categorical_mask, column_names=labels)

    @cached_property
    def _record_encoder(self) -> RecordEncoder:
        return RecordEncoder(self.layout, self.encoded_columns)

    def _resolve_scale(self, scale: str | None) -> str | None:
        has_categories = any(schema.categories is not None for schema in self.encoded_columns.values())
        if self.metric_name == "nan_euclidean":  # it leaves ranks unscaled, like any other number
            has_categories = any(schema.is_categorical for schema in self.encoded_columns.values())
        return resolve_scale(scale, self.metric_name, has_categories)

    def _get_counted_categories(self) -> dict[int, tuple[CategoryValue, ...]]:
        """Return the categories of each column whose frequencies the missing-value rule needs."""
        if not needs_distributions(self.missing, self.metric_name):
            return {}
        return {
            index: schema.categories or () for index, schema in self.encoded_columns.items() if schema.is_categorical
        }

    def _apply_scale(
        self, scale: str | None, statistics: ColumnStatistics | None, category_counts: Mapping[int, Int64Array]
    ) -> TableEncoder:
        scaling = self.make_identity_scaling()
        if scale is not None:
            feature_weights = np.ones(self.column_count) if self.feature_weights is None else self.feature_weights
            vectors = VectorGroups(self.layout.list_vector_columns(), self.metric_name)
            scaling = fit_scaling(scaling, scale, feature_weights, statistics, vectors)
        if needs_distributions(self.missing, self.metric_name):
            scaling = add_distributions(scaling, statistics, category_counts)
        return replace(self, scale=scale, scaling=scaling)

    def _read_coordinates(self, X: object) -> Matrix | None:
        """Return `X` if it is a matrix with a column for each coordinate of the vectors, and so is already encoded."""
        source = open_records(X) or open_table(X)
        if source.column_names is not None or source.column_count != self.column_count:
            return None
        return source.read(range(source.column_count)).matrix

    def _read_queries(self, X: object, estimator_name: str) -> InputTable:
        return self.layout.read_columns(X, self.layout.feature_indices, estimator_name)

    @preserve_subnormals
    def _encode_table(self, table: InputTable) -> Matrix:
        """Encode a table that has one column for each feature."""
        layout = self.layout
        if table.matrix is not None and not self.encoded_columns and not layout.vector_lengths:
            return table.matrix
        encoded_arrays = []
        for position, feature in enumerate(layout.features):
            column = table.get_column(position)
            location = describe_column(feature.input_index, layout.input_names)
            if feature.vector_length is not None:
                encoded_arrays.append(stack_query_vectors(column, feature.vector_length, location))
                if self.metric_name == "nan_euclidean" and len(layout.features) > 1:
                    validate_no_missing_vectors(encoded_arrays[-1], location)
                continue
            schema = self.encoded_columns.get(feature.start, NUMERIC_SCHEMA)
            encoded_arrays.append(schema.encode(column, location)[:, None])
            if schema.is_ordered and self.scale is None and schema.count_unseen(column, location):
                raise ValueError(
                    f"A value in {location} is not among its ordered categories, so with scale=None it has no "
                    "distance. Set scale='minmax' to treat it as a missing value."
                )
        dtype = np.result_type(*{values.dtype for values in encoded_arrays})
        if dtype not in NUMERIC_DTYPES:
            dtype = np.dtype(np.float64)
        if len(encoded_arrays) == 1:
            return encoded_arrays[0].astype(dtype, copy=False)
        matrix = np.empty((table.row_count, layout.column_count), dtype, order="C" if layout.vector_lengths else "F")
        return np.concatenate(encoded_arrays, axis=1, out=matrix, casting="same_kind")


@preserve_subnormals
def fit_encoder(
    X: object,
    *,
    metric_name: str,
    scale: object = "auto",
    missing: object = "expected",
    categorical_features: object = "from_dtype",
    feature_weights: object = None,
    ignore_features: object = None,
    constraint_features: Mapping[str, object] | None = None,
) -> tuple[TableEncoder, Matrix]:
    """Fit an encoder to the training rows, and encode them. The matrix may share the memory of `X`."""
    scale = validate_scale(scale, metric_name)
    missing = validate_missing_rule(missing)
    table = read_training_table(
        X, metric_name, categorical_features, feature_weights, ignore_features, constraint_features
    )
    matrix = get_numeric_matrix(table.split_vectors(), metric_name, table.categorical_indices)
    if matrix is not None:
        # No profile is computed, so the values are read only if they are scaled.
        encoder = TableEncoder(table.layout, metric_name, table.feature_weights, missing=missing)
        return encoder.refit_scaling(matrix, scale), matrix
    encoder = TableEncoder.from_profile(_compute_profile(table, metric_name, scale, missing))
    return encoder, encoder._encode_table(table.features)


@preserve_subnormals
def profile_table(
    X: object,
    *,
    metric_name: str,
    scale: object = "auto",
    missing: object = "expected",
    categorical_features: object = "from_dtype",
    feature_weights: object = None,
    ignore_features: object = None,
    constraint_features: Mapping[str, object] | None = None,
    known_vector_lengths: Mapping[int, int] | None = None,
) -> TableProfile:
    """Return the profile of one shard of the training rows, which may be empty. Takes `fit_encoder`'s parameters."""
    scale = validate_scale(scale, metric_name)
    missing = validate_missing_rule(missing)
    if is_one_of(ignore_features, ("auto",)):
        raise ValueError(
            "ignore_features='auto' is not supported for partitioned data, because it needs whole columns. "
            "List the columns, for example the ignored_features_ of a model that was fitted on a sample."
        )
    table = read_training_table(
        X,
        metric_name,
        categorical_features,
        feature_weights,
        ignore_features,
        constraint_features,
        known_vector_lengths,
    )
    return _compute_profile(table, metric_name, scale, missing)


def _compute_profile(table: TrainingTable, metric_name: str, scale: str | None, missing: str) -> TableProfile:
    return compute_table_profile(
        table.split_vectors(),
        table.layout,
        metric_name,
        scale,
        missing,
        table.categorical_indices,
        table.feature_weights,
    )
