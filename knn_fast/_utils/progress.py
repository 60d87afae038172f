"""The progress bar of ``verbose=True``."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock

from knn_fast._optional import import_optional
from knn_fast._typing import ProgressCallback


@contextmanager
def show_progress(is_enabled: bool, row_count: int | None) -> Iterator[ProgressCallback | None]:
    """Yield a thread-safe callback that advances a progress bar, or None unless `is_enabled`."""
    if not is_enabled:
        yield None
        return
    lock = Lock()
    with import_optional("tqdm", "cli").tqdm(total=row_count, unit="row") as bar:

        def advance_bar(completed_count: int) -> None:
            with lock:
                bar.update(completed_count)

        yield advance_bar
