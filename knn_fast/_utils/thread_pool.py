"""A pool of daemon threads that help a caller with work that it could also finish alone.

`ThreadPoolExecutor` does not fit: it rejects work once the main thread has exited, starts a thread whenever it finds
none idle, and raises if the system refuses one.
"""

import threading
from collections.abc import Callable
from queue import SimpleQueue

from knn_fast._utils.float_environment import preserve_subnormals

MAX_THREADS = 1024


class WorkItem:
    """A call that one worker may run, unless the caller closes the item first."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function: Callable[[], None] | None = function
        self._lock = threading.RLock()  # reentrant, so that `close` can be retried after Ctrl-C

    def run(self) -> None:
        with self._lock:
            if self._function is not None:
                self._function()

    def close(self) -> None:
        """Wait for the call if it is running, and otherwise cancel it."""
        with self._lock:
            self._function = None


class ThreadPool:
    """It has at most as many threads as were ever reserved at one time."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queue: SimpleQueue[WorkItem] = SimpleQueue()
        self._thread_count = 0
        self._reserved_count = 0

    def submit(self, items: list[WorkItem]) -> None:
        """Reserve a thread for each item until `release`. If the system refuses threads, some items never run."""
        with self._lock:
            self._reserved_count += len(items)
            while self._thread_count < min(self._reserved_count, MAX_THREADS):
                thread = threading.Thread(target=self._run_worker, name=f"knn_fast_{self._thread_count}", daemon=True)
                try:
                    thread.start()
                except RuntimeError:  # a process or memory limit, or interpreter shutdown
                    break
                self._thread_count += 1
        for item in items[: self._thread_count]:
            self._queue.put(item)

    def release(self, thread_count: int) -> None:
        with self._lock:
            self._reserved_count = max(self._reserved_count - thread_count, 0)  # Ctrl-C may have preceded `submit`

    @preserve_subnormals  # a new thread inherits its creator's mode
    def _run_worker(self) -> None:
        while True:
            self._queue.get().run()
