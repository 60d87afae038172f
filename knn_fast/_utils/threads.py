"""Parallel loops over tasks that release the GIL. OpenMP is not used, because it deadlocks in a forked child."""

import os
from collections.abc import Callable
from functools import cache

from knn_fast._utils.cpu_quota import get_cpu_quota
from knn_fast._utils.float_environment import preserve_subnormals
from knn_fast._utils.thread_pool import MAX_THREADS, ThreadPool, WorkItem
from knn_fast._utils.validation import validate_param

MIN_RANGE_BYTES = 1 << 19  # for a pass that costs about as much as a copy, a thread does not speed up a smaller range
RANGES_PER_THREAD = 4  # balances the load
MAX_RANGE_UNITS = 64  # of MIN_RANGE_BYTES, so that Ctrl-C is handled promptly between two ranges


def get_thread_count(n_jobs: int | None) -> int:
    """Resolve `n_jobs`: None is every usable CPU, capped by OMP_NUM_THREADS; -1 is every CPU; -2 is all but one."""
    if n_jobs is not None:
        if type(n_jobs) is not int or n_jobs == 0:  # the general check takes several microseconds
            validate_param("n_jobs", n_jobs)
        if n_jobs > 0:
            return min(int(n_jobs), MAX_THREADS)
    cpu_count = os.process_cpu_count() or 1
    cpu_count = min(cpu_count, get_cpu_quota() or cpu_count)
    if n_jobs is not None:
        return max(cpu_count + 1 + int(n_jobs), 1)
    limit = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if limit.isdecimal() and int(limit) > 0:
        return min(cpu_count, int(limit))
    return cpu_count


@cache
def _get_pool() -> ThreadPool:
    return ThreadPool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_pool.cache_clear)


@preserve_subnormals
def run_tasks(
    task: Callable[[int], None], task_count: int, n_jobs: int | None, cancel: Callable[[], None] | None = None
) -> None:
    """Run task(0) to task(task_count - 1), on the calling thread and on worker threads.

    The first exception, Ctrl-C included, calls `cancel`, stops new tasks, and is raised once the running ones end.
    """
    task_indices = iter(range(task_count))
    errors: list[BaseException] = []

    def record_error(error: BaseException) -> None:
        errors.append(error)
        if cancel is not None:
            cancel()

    def run_pending_tasks() -> None:
        try:
            for task_index in task_indices:
                if errors:
                    return
                task(task_index)
        except BaseException as error:
            record_error(error)

    thread_count = min(get_thread_count(n_jobs), task_count) if task_count > 1 else 1
    if thread_count > 1:
        _run_concurrently(run_pending_tasks, thread_count, record_error)
    else:
        run_pending_tasks()
    if errors:
        raise errors[0]


def _run_concurrently(
    function: Callable[[], None], thread_count: int, record_error: Callable[[BaseException], None]
) -> None:
    """Call `function` on this thread and on up to `thread_count - 1` workers, and wait for every call that started."""
    pool = _get_pool()
    items = [WorkItem(function) for _ in range(thread_count - 1)]
    try:
        pool.submit(items)
        function()
    except BaseException as error:
        record_error(error)
    while items:
        try:
            items[-1].close()
            items.pop()
        except BaseException as error:
            record_error(error)
    pool.release(thread_count - 1)


def split_range(item_count: int, item_bytes: int, n_jobs: int | None, max_ranges: int = MAX_THREADS) -> list[slice]:
    """Split a pass over `item_count` items into a few ranges for each thread, or into fewer if the pass is short."""
    unit_count = min(item_count * item_bytes // MIN_RANGE_BYTES, item_count)
    if unit_count <= 1:
        return [slice(0, item_count)]
    range_count = min(unit_count, RANGES_PER_THREAD * get_thread_count(n_jobs))
    range_count = max(range_count, unit_count // MAX_RANGE_UNITS)
    range_count = max(min(range_count, max_ranges), 1)
    return [slice(item_count * i // range_count, item_count * (i + 1) // range_count) for i in range(range_count)]


def map_ranges(task: Callable[[slice], object], item_count: int, item_bytes: int, n_jobs: int | None) -> None:
    """Call `task` on each range of `split_range`, in parallel."""
    ranges = split_range(item_count, item_bytes, n_jobs)

    def run_range(range_index: int) -> None:
        task(ranges[range_index])

    run_tasks(run_range, len(ranges), n_jobs)
