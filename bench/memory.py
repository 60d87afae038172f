"""Resident memory of one workload's fit and query, in a fresh process: python -m bench.memory WORKLOAD"""

import json
import sys
import threading

import psutil

from .knn_fast_runner import IMPLEMENTATIONS
from .workloads import WORKLOADS


def get_resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def run_with_peak_memory(function):
    """Return the result of `function` and the peak resident bytes during the call, sampled each millisecond."""
    is_done, samples = threading.Event(), []

    def sample_memory():
        while not is_done.wait(0.001):
            samples.append(get_resident_bytes())

    sampler = threading.Thread(target=sample_memory)
    sampler.start()
    try:
        return function(), max([*samples, get_resident_bytes()])
    finally:
        is_done.set()
        sampler.join()


def measure_memory(name: str) -> dict[str, int]:
    workload = WORKLOADS[name]
    case, prepare = workload.make_case(), IMPLEMENTATIONS[workload.task]
    prepare(case.truncate(2000, 2000))()  # loads the code

    benchmark = prepare(case)
    initial_bytes = get_resident_bytes()
    model, fit_peak_bytes = run_with_peak_memory(benchmark.fit)
    fitted_bytes = get_resident_bytes()
    result, query_peak_bytes = run_with_peak_memory(lambda: benchmark.query(model, benchmark.queries))
    output_bytes = sum(array.nbytes for array in result) if isinstance(result, tuple) else result.nbytes
    return {
        "row_count": len(case.X),
        "input": case.X.nbytes,
        "model": fitted_bytes - initial_bytes,
        "peak of fit": fit_peak_bytes - initial_bytes,
        "query beyond output": max(0, query_peak_bytes - fitted_bytes - output_bytes),
    }


if __name__ == "__main__":
    print(json.dumps(measure_memory(sys.argv[1])))
