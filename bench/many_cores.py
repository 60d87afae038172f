"""Estimate the speedup on 16 and 64 cores, using two: python -m bench.many_cores [PATTERN] [--details]

A child process runs fit + query with `n_jobs` set to the core count, but runs the tasks of each parallel region one
after another, and times them. Meanwhile this process samples it with the standard library's profiler, to find how much
of the tasks holds the GIL. The estimate is the sum of

    the time outside parallel regions,
    the time in tasks that holds the GIL, as if no other task could run then,
    the time to wake each region's threads, and
    the rest of each region, with every task given to the thread that is free first.

It assumes that cores are equal and do not compete for memory bandwidth.
"""

import argparse
import heapq
import os
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from multiprocessing import get_context
from profiling.sampling.constants import PROFILING_MODE_GIL, THREAD_STATUS_HAS_GIL
from profiling.sampling.sample import SampleProfiler
from timeit import timeit
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

from knn_fast._utils.threads import get_thread_count, run_tasks

from .case import BenchmarkCase
from .formatting import format_ratio, format_seconds, format_table
from .knn_fast_runner import IMPLEMENTATIONS
from .workloads import WORKLOADS

CORE_COUNTS = (16, 64)
DEFAULT_PATTERN = (
    "headline/(uniform-3-float32|uniform-2-k1|uniform-3-k100|uniform-8|cities-classify|radius|gaussian-128"
    "|gaussian-768|fashion-classify|tfidf)$"
)
TURN_COUNT = 2
DETAIL_LINE_COUNT = 8


class Region(NamedTuple):
    name: str
    thread_count: int
    task_seconds: list[float]


class Recording(NamedTuple):
    total_seconds: float
    regions: list[Region]

    @property
    def task_seconds(self) -> float:
        return sum(sum(region.task_seconds) for region in self.regions)

    @property
    def serial_seconds(self) -> float:
        return self.total_seconds - self.task_seconds


class Samples(NamedTuple):
    task_count: int
    gil_lines: Counter[str]
    """The samples in tasks that held the GIL, by source line."""
    serial_lines: Counter[str]

    @property
    def gil_fraction(self) -> float:
        return self.gil_lines.total() / max(self.task_count, 1)


# The child process


@cache
def load_case(name: str) -> BenchmarkCase:
    return WORKLOADS[name].make_case()


def make_run(name: str, n_jobs: int) -> Callable[[], object]:
    case = load_case(name)
    benchmark = IMPLEMENTATIONS[WORKLOADS[name].task](case._replace(params=case.params | {"n_jobs": n_jobs}))

    def fit_and_query() -> object:
        model = benchmark.fit()
        return model, benchmark.query(model, benchmark.queries)  # returned, so that freeing them is not timed

    return fit_and_query


def time_run(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    result = run()
    seconds = time.perf_counter() - start
    del result
    return seconds


def time_task(task: Callable[[int], None], task_index: int) -> float:
    start = time.perf_counter()
    task(task_index)
    return time.perf_counter() - start


@contextmanager
def record_regions() -> Iterator[list[Region]]:
    """Replace `run_tasks` in every loaded module of the library. A nested region counts as part of its task."""
    regions: list[Region] = []
    is_in_task = False

    def run_tasks_in_order(task, task_count, n_jobs, cancel=None) -> None:
        nonlocal is_in_task
        thread_count = min(get_thread_count(n_jobs), task_count)
        if is_in_task or thread_count <= 1:
            run_tasks(task, task_count, 1)
            return
        is_in_task = True
        task_seconds = [time_task(task, task_index) for task_index in range(task_count)]
        is_in_task = False
        regions.append(Region(getattr(task, "__name__", "task"), thread_count, task_seconds))

    with ExitStack() as stack:
        for module_name, module in list(sys.modules.items()):
            if module_name.startswith("knn_fast.") and getattr(module, "run_tasks", None) is run_tasks:
                stack.enter_context(patch.object(module, "run_tasks", run_tasks_in_order))
        yield regions


def time_one_thread(name: str) -> float:
    run = make_run(name, 1)
    return min(time_run(run) for _ in range(TURN_COUNT))


def record_run(name: str, core_count: int) -> Recording:
    with record_regions() as regions:
        return Recording(time_run(make_run(name, core_count)), regions)


# This process


def sample_run(pool: ProcessPoolExecutor, name: str, core_count: int) -> Samples:
    pid = pool.submit(os.getpid).result()
    profiler = SampleProfiler(pid, 0, all_threads=True, mode=PROFILING_MODE_GIL, skip_non_matching_threads=False)
    task_count, gil_lines, serial_lines = 0, Counter(), Counter()
    future = pool.submit(record_run, name, core_count)
    while not future.done():
        try:
            (interpreter,) = profiler.dump_stack()
        except RuntimeError, UnicodeDecodeError, MemoryError, OSError:  # the stack changed, so Python code was running
            task_count += 1
            gil_lines["unreadable"] += 1
            continue
        for thread in interpreter.threads:
            frames = thread.frame_info
            function_names = [frame.funcname for frame in frames]
            if "make_run.<locals>.fit_and_query" not in function_names:
                continue
            line = f"{frames[0].funcname}:{frames[0].location and frames[0].location.lineno}"
            if "time_task" not in function_names:
                serial_lines[line] += 1
                continue
            task_count += 1
            gil_lines[line] += bool(thread.status & THREAD_STATUS_HAS_GIL)
    future.result()
    return Samples(task_count, gil_lines, serial_lines)


@cache
def time_thread_wakeup() -> float:
    """Return the seconds that one more thread adds to a region, from tasks that only sleep."""
    thread_count, sleep_seconds = max(CORE_COUNTS), 0.005

    def time_region(task_count: int) -> float:
        run = partial(run_tasks, lambda _: time.sleep(sleep_seconds), task_count, task_count)
        return float(np.median([timeit(run, number=1) for _ in range(9)]))

    return (time_region(thread_count) - time_region(1)) / (thread_count - 1)


def compute_makespan(region: Region, gil_fraction: float, wakeup_seconds: float) -> float:
    """Return when the last task ends, if the threads start one after another."""
    free_times = [thread_index * wakeup_seconds for thread_index in range(region.thread_count)]
    makespan = 0.0
    for seconds in region.task_seconds:
        end_time = free_times[0] + seconds * (1 - gil_fraction)
        heapq.heapreplace(free_times, end_time)
        makespan = max(makespan, end_time)
    return makespan


def estimate_seconds(recording: Recording, gil_fraction: float) -> float:
    parallel_seconds = sum(compute_makespan(region, gil_fraction, time_thread_wakeup()) for region in recording.regions)
    return recording.serial_seconds + gil_fraction * recording.task_seconds + parallel_seconds


def print_details(name: str, recording: Recording, samples: Samples) -> None:
    print(f"\n{name}, {max(CORE_COUNTS)} threads")
    for region in recording.regions:
        total, longest = format_seconds(sum(region.task_seconds)), format_seconds(max(region.task_seconds))
        print(f"  {region.name}: {len(region.task_seconds)} tasks, {total} in all, the longest {longest}")
    sample_count = samples.task_count + samples.serial_lines.total()
    for title, lines in ("serial", samples.serial_lines), ("GIL", samples.gil_lines):
        top_lines = lines.most_common(DETAIL_LINE_COUNT)
        print(f"  {title}:", ", ".join(f"{line} {count / sample_count:.2%}" for line, count in top_lines))


def measure_workload(name: str, shows_details: bool) -> dict[str, str]:
    speedups = {}
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:  # a process may sample its own child
        one_thread_seconds = pool.submit(time_one_thread, name).result()  # also loads the lazy modules
        for core_count in CORE_COUNTS:
            samples = sample_run(pool, name, core_count)
            recording = pool.submit(record_run, name, core_count).result()  # sampling slows a run
            seconds = estimate_seconds(recording, samples.gil_fraction)
            speedups[f"{core_count} cores"] = format_ratio(one_thread_seconds / seconds)
    if shows_details:
        print_details(name, recording, samples)
    longest_seconds = max((max(region.task_seconds) for region in recording.regions), default=0)
    return {
        "workload": WORKLOADS[name].title,
        "one thread": format_seconds(one_thread_seconds),
        "serial": f"{recording.serial_seconds / recording.total_seconds:.1%}",
        "GIL": f"{samples.gil_fraction * recording.task_seconds / recording.total_seconds:.1%}",
        "longest task": f"{longest_seconds / recording.total_seconds:.1%}",
    } | speedups


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default=DEFAULT_PATTERN, help="a regular expression over workload names")
    parser.add_argument("--details", action="store_true", help="list the regions, and the serial source lines")
    arguments = parser.parse_args()
    names = [name for name in WORKLOADS if re.search(arguments.pattern, name)]
    print(format_table([measure_workload(name, arguments.details) for name in names]))
    print(f"Waking a thread takes {format_seconds(time_thread_wakeup())}.")
