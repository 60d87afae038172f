"""The row filter of a search, from a model's constraint columns and the `row_mask` of a query method."""

from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np

from knn_fast._preprocessing import InputLayout
from knn_fast._preprocessing.constraint_columns import (
    ConstraintColumns,
    concatenate_constraint_columns,
    read_constraint_columns,
    resolve_constraints,
    sort_constraint_column,
)
from knn_fast._search import RowFilter, RowKeys, RowMask, SearchParams
from knn_fast._typing import Array, BoolArray, Int64Array


class FittedConstraints:
    """The constraint columns of the training rows. It is immutable."""

    def __init__(self, columns: ConstraintColumns) -> None:
        self.columns = columns
        self.constraints = tuple(column.constraint for column in columns)
        relations = tuple(constraint.relation for constraint in self.constraints)
        self._row_keys = RowKeys(relations, np.stack([column.codes for column in columns], axis=1))

    def __reduce__(self) -> tuple[type[Self], tuple[ConstraintColumns]]:
        return type(self), (self.columns,)

    @classmethod
    def concatenate(cls, parts: Sequence[ConstraintColumns]) -> Self:
        """Return the constraints of the rows of all `parts`, in order."""
        return cls(tuple(map(concatenate_constraint_columns, zip(*parts, strict=True))))

    def take(self, row_ids: Array) -> Self:
        """Return the constraints of the given rows."""
        return type(self)(tuple(column.take(row_ids) for column in self.columns))

    def get_group_ids(self) -> Int64Array | None:
        """Return the codes of the first `require_different` column, which are negative for a missing value."""
        for column in self.columns:
            if column.constraint.relation == "different":
                return column.codes.astype(np.int64)
        return None

    def restrict_search(self, params: SearchParams, query_columns: ConstraintColumns | None) -> SearchParams:
        """Return `params` with the constraints of the queries that have `query_columns`. None is a self-query."""
        query_keys = None
        if query_columns is not None:
            pairs = zip(self.columns, query_columns, strict=True)
            query_keys = np.stack([column.encode(query_column) for column, query_column in pairs], axis=1)
        mask = None if params.row_filter is None else params.row_filter.mask
        return params._replace(row_filter=RowFilter(mask, self._row_keys, query_keys))


def fit_constraints(
    X: object, layout: InputLayout, constraint_features: Mapping[str, object]
) -> FittedConstraints | None:
    """Read the constraint columns of the training rows. Return None if there are none."""
    columns = read_constraint_columns(X, layout, resolve_constraints(X, constraint_features))
    return FittedConstraints(tuple(map(sort_constraint_column, columns))) if columns else None


def add_row_mask(params: SearchParams, row_mask: object, row_count: int) -> SearchParams:
    """Return `params`, restricted to the rows that the argument `row_mask` of a query method selects."""
    return params._replace(row_filter=RowFilter(RowMask(validate_row_mask(row_mask, row_count))))


def validate_row_mask(row_mask: object, row_count: int) -> BoolArray:
    """Return the argument `row_mask` as an array."""
    is_allowed = np.asarray(row_mask)
    if is_allowed.dtype != bool:
        raise TypeError(
            f"row_mask must hold a boolean for each training row, but has dtype {is_allowed.dtype}. Fill any missing "
            "values, and convert a list of row ids with numpy.isin(range(n_samples_fit_), row_ids)."
        )
    if is_allowed.shape != (row_count,):
        raise ValueError(f"row_mask has shape {is_allowed.shape}, but the model has {row_count} training rows.")
    return is_allowed
