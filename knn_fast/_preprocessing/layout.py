"""`InputLayout`: which columns of `X` are features, and where each one is in the encoded matrix."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from knn_fast._preprocessing.scaling import ColumnLabels
from knn_fast._preprocessing.table import InputTable, TableSource, open_records, open_table
from knn_fast._typing import Int64Array

type ExclusionReason = Literal["ignore_features", "identifier", "free text", "constraint"]
"""Why an input column is not a feature. Queries need a "constraint" column, and none of the others."""

_MAX_LABELED_COLUMNS = 1 << 16  # labels for all the columns of a sparse matrix could take more memory than its rows


class Feature(NamedTuple):
    """An input column that is part of the distance."""

    input_index: int
    start: int
    """The index of its first matrix column."""
    vector_length: int | None
    """None for a column of scalars."""

    @property
    def matrix_columns(self) -> slice:
        return slice(self.start, self.start + (self.vector_length or 1))


@dataclass(frozen=True)
class InputLayout:
    """Maps input columns to matrix columns, in order: an excluded column to none, and a vector column to several.

    A sparse matrix may have millions of columns, so the fields list only the exceptions, and the rest is lazy.
    """

    input_count: int
    input_names: tuple[str, ...] | None = None
    excluded: Mapping[int, ExclusionReason] = field(default_factory=dict)
    vector_lengths: Mapping[int, int] = field(default_factory=dict)
    has_integer_labels: bool = False
    """The training table was a data frame with integer column labels, which include the default 0, 1, 2..."""

    @property
    def is_identity(self) -> bool:
        """Whether input columns and matrix columns are the same."""
        return not self.excluded and not self.vector_lengths

    @cached_property
    def column_count(self) -> int:
        """The number of matrix columns."""
        return self.input_count - len(self.excluded) + sum(self.vector_lengths.values()) - len(self.vector_lengths)

    @cached_property
    def feature_indices(self) -> Sequence[int]:
        """The input index of each feature."""
        return list_other_indices(self.input_count, self.excluded)

    @cached_property
    def features(self) -> tuple[Feature, ...]:
        features, start = [], 0
        for input_index in self.feature_indices:
            features.append(Feature(input_index, start, self.vector_lengths.get(input_index)))
            start = features[-1].matrix_columns.stop
        return tuple(features)

    @cached_property
    def feature_names(self) -> tuple[str, ...] | None:
        names = self.input_names
        return None if names is None else tuple(names[index] for index in self.feature_indices)

    @cached_property
    def source_indices(self) -> Int64Array:
        """The input index of each matrix column. Indexing with it converts a per-input array to a per-column one."""
        widths = np.ones(self.input_count, np.int64)
        widths[list(self.excluded)] = 0
        widths[list(self.vector_lengths)] = list(self.vector_lengths.values())
        return np.arange(self.input_count, dtype=np.int64).repeat(widths)

    @cached_property
    def column_labels(self) -> ColumnLabels | None:
        """What error messages call each matrix column: its name or input index, or ``name[i]`` in a vector."""
        if self.is_identity:
            return self.input_names
        if self.input_names is None and self.input_count > _MAX_LABELED_COLUMNS:
            return None
        labels: list[str | int] = []
        for feature in self.features:
            label = self.get_input_label(feature.input_index)
            if feature.vector_length is None:
                labels.append(label)
            else:
                labels += [f"{label}[{coordinate}]" for coordinate in range(feature.vector_length)]
        return tuple(labels)

    @cached_property
    def ignored_indices(self) -> list[int]:
        """The input columns that neither the distance nor a constraint uses."""
        return sorted(index for index, reason in self.excluded.items() if reason != "constraint")

    def list_vector_columns(self) -> list[slice]:
        """Return the matrix columns of each vector column."""
        if not self.vector_lengths:
            return []
        return [feature.matrix_columns for feature in self.features if feature.vector_length is not None]

    def list_ignored_labels(self) -> list[str | int]:
        return list(map(self.get_input_label, self.ignored_indices))

    def get_input_label(self, input_index: int) -> str | int:
        """Return the name of an input column, or its index if the training table had no names."""
        return input_index if self.input_names is None else self.input_names[input_index]

    def read_columns(self, X: object, input_indices: Sequence[int], estimator_name: str) -> InputTable:
        """Read the columns of the queries `X` that correspond to `input_indices`, none of which is ignored.

        They are matched by name if both tables have names or integer labels. Otherwise `X` has every input column,
        or every one that is not ignored.
        """
        source = open_records(X)
        if source is None:
            source = open_table(X)
        elif self.input_names is None:
            raise ValueError(
                "The keys of a dict are matched to column names, but the model was fitted on a table without names. "
                "Pass a 2D array, or fit on a data frame."
            )
        input_names = self.input_names
        if self.has_integer_labels and source.has_integer_labels:
            input_names, source = self._name_default_labels(source)
        if input_names is not None and source.column_names is not None:
            return source.read(source.find_columns(tuple(input_names[index] for index in input_indices)))
        return source.read(self._find_positions(source, input_indices, estimator_name))

    def _name_default_labels(self, source: TableSource) -> tuple[tuple[str, ...] | None, TableSource]:
        """Treat the default labels of one frame as names, if the other frame's integer labels refer to them."""
        if self.input_names is None and source.column_names is not None:
            default_names = tuple(map(str, range(self.input_count)))
            if not set(default_names).isdisjoint(source.column_names):
                return default_names, source
        elif self.input_names is not None and source.column_names is None:
            default_names = tuple(map(str, range(source.column_count)))
            if set(default_names).issuperset(self.input_names):
                return self.input_names, source._replace(column_names=default_names)
        return self.input_names, source

    def _find_positions(self, source: TableSource, input_indices: Sequence[int], estimator_name: str) -> Sequence[int]:
        if source.column_count == self.input_count:
            return input_indices
        required_count = self.input_count - len(self.ignored_indices)
        if source.column_count == required_count:
            positions: list[int] = (input_indices - np.searchsorted(self.ignored_indices, input_indices)).tolist()
            return positions
        alternative = f", or {required_count} without the ignored ones" if self.ignored_indices else ""
        # scikit-learn's estimator checks match this wording.
        raise ValueError(
            f"X has {source.column_count} features, but {estimator_name} is expecting {self.input_count} features "
            f"as input{alternative}."
        )


def list_other_indices(count: int, omitted: Mapping[int, object]) -> Sequence[int]:
    """Return the indices below `count` that are not keys of `omitted`."""
    return [index for index in range(count) if index not in omitted] if omitted else range(count)
