"""Appends to arrays that other threads may be reading, in amortized constant time for each row."""

from threading import Lock

import numpy as np

from knn_fast._typing import Array

GROWTH_FACTOR = 1.5


class ArrayAppender:
    """Each result is a prefix of one buffer. Appending to the latest result writes beyond every earlier one."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._buffer: Array = np.empty(0)
        self._latest: Array | None = None

    def append(self, array: Array, new_rows: Array) -> Array:
        """Return the concatenation, with the dtype of `array`, which is left unchanged."""
        row_count = len(array) + len(new_rows)
        with self._lock:
            if array is not self._latest or row_count > len(self._buffer):
                self._latest = None  # in case the copy is interrupted
                self._buffer = np.empty((int(GROWTH_FACTOR * row_count), *array.shape[1:]), array.dtype)
                self._buffer[: len(array)] = array
            self._buffer[len(array) : row_count] = new_rows
            self._latest = self._buffer[:row_count]
            return self._latest
