"""Timing, by one rule for every implementation."""

import math
import time
from collections.abc import Callable, Container, Mapping
from timeit import timeit

from .case import PreparedBenchmark

TURN_COUNT = 3
TURN_SECONDS = 0.15  # a turn repeats a short benchmark for this long
SLOW_RATIO = 1.5
LONG_SECONDS = 1.5
MIN_EXTRAPOLATION_SECONDS = 0.03


def wait_for_idle_threads() -> None:
    """OpenMP and BLAS threads spin after their work, and would take a core from the next implementation."""
    for _ in range(100):
        cpu_seconds = time.process_time()
        time.sleep(0.02)
        if time.process_time() - cpu_seconds < 0.002:
            return


def time_call(function):
    """Return the seconds and the result of one call."""
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def time_turn(function: Callable[[], object]) -> float:
    """Return the shortest time of as many calls as fit in one turn."""
    timings = [timeit(function, number=1)]
    while sum(timings) < TURN_SECONDS:
        timings.append(timeit(function, number=1))
    wait_for_idle_threads()
    return min(timings)


def time_interleaved(
    timers: Mapping[str, Callable[[], float]], turn_count: int = TURN_COUNT, exempt_names: Container[str] = ()
) -> dict[str, float]:
    """Return the best time of each timer. They take turns, so that a change in the machine's load affects all.

    Apart from `exempt_names`, a timer whose turn is long gets no more once it is clearly not the fastest.
    """
    best = dict.fromkeys(timers, math.inf)
    for _ in range(turn_count):
        fastest = min((seconds for name, seconds in best.items() if name not in exempt_names), default=math.inf)
        for name, timer in timers.items():
            if name in exempt_names or best[name] <= max(LONG_SECONDS, SLOW_RATIO * fastest):
                best[name] = min(best[name], timer())
    return best


def estimate_seconds(benchmark: PreparedBenchmark, query_count: int, timeout: float) -> float:
    """Extrapolate the time of `benchmark` from its fit and from growing batches, the first of `query_count` queries.

    Return early once the time is known to exceed `timeout`.
    """
    start = time.perf_counter()
    model = benchmark.fit()
    fit_seconds = time.perf_counter() - start

    def time_batch(count):
        return timeit(lambda: benchmark.query(model, benchmark.queries[:count]), number=1)

    total_count = benchmark.queries.shape[0]
    seconds = time_batch(query_count)
    while query_count < total_count and fit_seconds + seconds < timeout:
        previous_count, previous_seconds = query_count, seconds
        query_count = min(4 * query_count, total_count)
        seconds = time_batch(query_count)
        # Until the time grows with the batch, it is a fixed cost and says nothing about the rate.
        if seconds > max(MIN_EXTRAPOLATION_SECONDS, 2.5 * previous_seconds):
            seconds_per_query = (seconds - previous_seconds) / (query_count - previous_count)
            return fit_seconds + seconds + (total_count - query_count) * seconds_per_query
    return fit_seconds + seconds
