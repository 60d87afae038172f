"""A fitted state as workers store it."""

from threading import Lock
from typing import Self

import cloudpickle
from dask.sizeof import sizeof

from knn_fast._model.state import FittedState

SIZE_SAMPLE_ROW_COUNT = 1024
# An index takes about twice the bytes of its rows, plus a fixed amount for each row.
INDEX_SIZE_FACTOR = 2
INDEX_OVERHEAD_BYTES_PER_ROW = 16


class LazyState:
    """A state that is transferred as bytes, and unpickled by the first task that uses it.

    Unpickling rebuilds the index. Deferring it keeps that work off the scheduler, which unpickles every graph, and off
    the worker's event loop.
    """

    def __init__(self, content: FittedState | bytes, size_bytes: int | None = None) -> None:
        self._content = content
        self._lock = Lock()
        self._size_bytes = _estimate_size_bytes(self.get_state()) if size_bytes is None else size_bytes

    def get_state(self) -> FittedState:
        with self._lock:
            if isinstance(self._content, bytes):
                state: FittedState = cloudpickle.loads(self._content)
                self._content = state
            return self._content

    def __reduce__(self) -> tuple[type[Self], tuple[bytes, int]]:
        content = self._content
        pickled = content if isinstance(content, bytes) else cloudpickle.dumps(content)
        return type(self), (pickled, self._size_bytes)

    def __sizeof__(self) -> int:
        """Dask schedules a task on the worker that holds most bytes of its inputs."""
        return self._size_bytes


def _estimate_size_bytes(state: FittedState) -> int:
    row_count = state.index.live_count
    stride = -(-row_count // SIZE_SAMPLE_ROW_COUNT)
    sample = state.index.get_rows(state.index.get_live_row_ids()[::stride])
    bytes_per_row = INDEX_SIZE_FACTOR * sizeof(sample) // sample.shape[0] + INDEX_OVERHEAD_BYTES_PER_ROW
    return int(row_count * bytes_per_row + sizeof((state.targets, state.row_weights)))
