"""Conversion of dense rows to a layout and dtype that the kernels read."""

from typing import Any

import numpy as np

from knn_fast._typing import Array
from knn_fast._utils.threads import map_ranges

type DType = np.dtype[Any]

KERNEL_INTEGER_DTYPES: tuple[DType, ...] = tuple(map(np.dtype, (np.uint8, np.int8, np.uint16, np.int16)))
KERNEL_DTYPES = frozenset([*KERNEL_INTEGER_DTYPES, *map(np.dtype, (np.float16, np.float32, np.float64))])
MAX_EXACT_FLOAT32_INTEGER = 2**24
COPY_BLOCK_VALUES = 1 << 15  # a transposing copy is fast only within the cache
MIN_COPY_BLOCK_ROWS = 16


def to_kernel_array(rows: Array, n_jobs: int | None = 1) -> Array:
    """Return the same values in C order and in one of `KERNEL_DTYPES`, copying only if necessary."""
    if rows.dtype.kind == "b":
        rows = rows.view(np.uint8)
    if rows.dtype in KERNEL_DTYPES and rows.flags.c_contiguous and rows.flags.aligned:
        return rows
    return copy_rows(rows, _choose_kernel_dtype(rows), n_jobs)


def copy_rows(rows: Array, dtype: DType, n_jobs: int | None = 1) -> Array:
    """Return a C-ordered copy. It is made in blocks, between which Ctrl-C is handled."""
    copy = np.empty(rows.shape, dtype)
    block_size = max(COPY_BLOCK_VALUES // rows.shape[1], MIN_COPY_BLOCK_ROWS)

    def copy_range(row_range: slice) -> None:
        for start in range(row_range.start, row_range.stop, block_size):
            stop = min(start + block_size, row_range.stop)
            copy[start:stop] = rows[start:stop]

    map_ranges(copy_range, len(rows), rows.shape[1] * rows.itemsize, n_jobs)
    return copy


def _choose_kernel_dtype(rows: Array) -> DType:
    """Return the narrowest kernel dtype that holds the values."""
    if rows.dtype in KERNEL_DTYPES:
        return rows.dtype
    if rows.dtype.kind == "f":
        return np.dtype(f"f{min(rows.itemsize, np.dtype(np.float64).itemsize)}")
    minimum = int(rows.min(initial=0))
    maximum = int(rows.max(initial=0))
    for dtype in KERNEL_INTEGER_DTYPES:
        if np.iinfo(dtype).min <= minimum and maximum <= np.iinfo(dtype).max:
            return dtype
    return np.dtype(np.float32 if max(-minimum, maximum) <= MAX_EXACT_FLOAT32_INTEGER else np.float64)
