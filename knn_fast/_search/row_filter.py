"""Which training rows qualify as neighbors of each query: a mask for all queries, and constraints on integer keys."""

from functools import cached_property
from typing import NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np

from knn_fast._kernels import kernels
from knn_fast._preprocessing import Relation
from knn_fast._typing import Array, BoolArray, Int32Array

MISSING_KEY = -1
"""The key of a missing value, in a row or in a query. It satisfies no relation."""

MAX_SUBSET_FRACTION = 0.8  # an index of a larger subset would save too little to justify a second copy of its rows


class RowMask:
    """A boolean for each row id. The array is not copied, and must not change while this object is in use.

    What a search derives from the array is cached here, so a reused mask costs nothing in proportion to the rows.
    """

    def __init__(self, is_allowed: BoolArray) -> None:
        self.is_allowed = np.ascontiguousarray(is_allowed)
        self.cache: WeakKeyDictionary[object, object] = WeakKeyDictionary()  # by backend

    def __reduce__(self) -> tuple[type[Self], tuple[BoolArray]]:
        return type(self), (self.is_allowed,)

    @cached_property
    def allowed_count(self) -> int:
        return kernels.count_true(self.is_allowed)

    @property
    def is_selective(self) -> bool:
        return self.allowed_count <= MAX_SUBSET_FRACTION * len(self.is_allowed)


class RowKeys:
    """The keys of the training rows, with one column for each of `relations`. Like `RowMask`, it holds a cache."""

    def __init__(self, relations: tuple[Relation, ...], keys: Int32Array) -> None:
        self.relations = relations
        self.keys = np.ascontiguousarray(keys)
        self.cache: WeakKeyDictionary[object, object] = WeakKeyDictionary()  # by backend

    def __reduce__(self) -> tuple[type[Self], tuple[tuple[Relation, ...], Int32Array]]:
        return type(self), (self.relations, self.keys)


class RowFilter(NamedTuple):
    """A row qualifies for a query if the mask allows it, and each of its keys is in its relation to the query's."""

    mask: RowMask | None = None
    row_keys: RowKeys | None = None
    query_keys: Int32Array | None = None
    """Of shape (query count, relation count). None in a self-query, where each query has its row's keys."""

    @property
    def is_permissive(self) -> bool:
        """Whether the filter is only a mask, which allows so many rows that an index of them would save no time."""
        return self.row_keys is None and (self.mask is None or not self.mask.is_selective)

    def apply_to_request(self, request: kernels.KernelRequest, batch_range: slice = slice(None)) -> None:
        """Make `request`, whose queries are `batch_range` of the batch, apply this filter."""
        mask, row_keys, query_keys = self
        if mask is None and row_keys is None:
            return
        request.set_conditions(
            None if mask is None else mask.is_allowed,
            () if row_keys is None else row_keys.relations,
            None if row_keys is None else row_keys.keys,
            None if query_keys is None else query_keys[batch_range],
        )


def validate_row_filter(row_filter: RowFilter, row_count: int, query_count: int | None) -> None:
    """Check every array, because the kernels check no bounds. A `query_count` of None means a self-query."""
    mask, row_keys, query_keys = row_filter
    if mask is not None:
        _validate_array("mask", mask.is_allowed, np.bool_, (row_count,))
    if row_keys is not None:
        relation_count = len(row_keys.relations)
        _validate_array("row_keys", row_keys.keys, np.int32, (row_count, relation_count))
        if query_count is not None:
            _validate_array("query_keys", query_keys, np.int32, (query_count, relation_count))
    if query_keys is not None and (row_keys is None or query_count is None):
        raise ValueError("row_filter.query_keys must be None without row_keys, and in a self-query")


def _validate_array(name: str, array: Array | None, dtype: type[np.generic], shape: tuple[int, ...]) -> None:
    if array is None or array.dtype != dtype or array.shape != shape or not array.flags.c_contiguous:
        raise ValueError(f"row_filter.{name} must be a C-contiguous {dtype.__name__} array of shape {shape}")
