"""Time one workload: validate knn_fast's result, then interleave all implementations."""

import math
import pickle
import re
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import knn_fast

from .baselines import BASELINES
from .case import BenchmarkCase
from .checks import check_result, compute_expected_distances
from .knn_fast_runner import IMPLEMENTATIONS
from .timing import time_interleaved
from .worker import Worker
from .workloads import ALGORITHMS, TREES, Workload

KNN_FAST = "knn_fast"
REFERENCE = "reference"  # another installation of knn_fast
MAX_ESTIMATE_RATIO = 2.5  # an implementation whose estimate is this many times the best of its group is not timed


class Measurement(NamedTuple):
    workload: Workload
    seconds: dict[str, float]  # by baseline, forced algorithm, KNN_FAST or REFERENCE
    algorithm: str
    fit_fraction: float
    accuracy: float | None


class Runner:
    """Owns a worker process for each implementation."""

    def __init__(self, interpreters: dict[str, str], reference: str | None, baseline_pattern: str, turn_count: int):
        """`interpreters` maps a regular expression over baseline names to the Python that runs them."""
        self.interpreters = interpreters
        self.reference = reference
        self.baseline_pattern = baseline_pattern
        self.turn_count = turn_count
        self.workers: dict[str, Worker] = {}
        self.missing_baselines: set[str] = set()

    def get_worker(self, name: str) -> Worker:
        if name not in self.workers:
            self.workers[name] = Worker(self.choose_interpreter(name))
            if name == REFERENCE and self.workers[name].call("get_package_path") == knn_fast.__file__:
                raise ValueError(f"--reference imports {knn_fast.__file__}, which is the version under test")
        return self.workers[name]

    def choose_interpreter(self, name: str) -> str:
        if name == REFERENCE:
            return self.reference
        for pattern, interpreter in self.interpreters.items():
            if name in BASELINES and re.search(pattern, name):
                return interpreter
        return sys.executable

    def prepare_workers(self, names: list[str], workload: Workload, case_path: Path) -> list[str]:
        """Return the names whose library is installed."""
        for name in names:
            params = {"algorithm": name} if name in ALGORITHMS else {}
            try:
                self.get_worker(name).call("prepare", name if name in BASELINES else workload.task, case_path, params)
            except ModuleNotFoundError:
                if name not in BASELINES:
                    raise
                self.missing_baselines.add(name)
        return [name for name in names if name not in self.missing_baselines]

    def select_contenders(self, names: list[str]) -> list[str]:
        """Return the implementations that may be the fastest of `names`, by a trial on a few queries."""
        estimates = {}
        for name in names:
            query_count = 2 if name in TREES else 32  # a scan needs a batch to reach its throughput
            timeout = MAX_ESTIMATE_RATIO * min(estimates.values(), default=math.inf)
            estimates[name] = self.workers[name].call("estimate_seconds", query_count, timeout)
        return [name for name in names if estimates[name] <= MAX_ESTIMATE_RATIO * min(estimates.values())]

    def measure(self, workload: Workload, includes_slow_baselines: bool) -> Measurement:
        case = workload.make_case()
        measurement = run_validated(workload, case)
        baselines = workload.baselines + (workload.slow_baselines if includes_slow_baselines else ())
        baselines = [name for name in baselines if re.search(self.baseline_pattern, name)]
        with tempfile.TemporaryDirectory() as directory:
            case_path = Path(directory, "case.pickle")
            case_path.write_bytes(pickle.dumps(case))
            names = self.prepare_workers([KNN_FAST, REFERENCE] if self.reference else [KNN_FAST], workload, case_path)
            for group in (baselines, workload.forced_algorithms):
                installed = self.prepare_workers(group, workload, case_path)
                names += self.select_contenders(installed) if workload.estimates_first else installed
        for algorithm in set(names) & set(ALGORITHMS):
            run_validated(workload, case._replace(params=case.params | {"algorithm": algorithm}))
        timers = {name: partial(self.workers[name].call, "time_turn") for name in names}
        seconds = time_interleaved(timers, self.turn_count, {KNN_FAST, REFERENCE, *ALGORITHMS})
        for worker in self.workers.values():
            worker.call("release")
        return measurement._replace(seconds=seconds)

    def describe_environment(self) -> list[str]:
        descriptions = [worker.call("describe_environment") for worker in self.workers.values()]
        return sorted(set().union(*descriptions), key=str.lower)

    def close(self) -> None:
        for worker in self.workers.values():
            worker.close()


def run_validated(workload: Workload, case: BenchmarkCase) -> Measurement:
    """Run knn_fast once in this process, and raise unless its result is right."""
    benchmark = IMPLEMENTATIONS[workload.task](case)
    start = time.perf_counter()
    model = benchmark.fit()
    fit_seconds = time.perf_counter() - start
    result = benchmark.query(model, benchmark.queries)
    fit_fraction = fit_seconds / (time.perf_counter() - start)
    check_result(case, compute_expected_distances(case), model, result)
    accuracy = None if case.query_labels is None else float(np.mean(result == case.query_labels))
    return Measurement(workload, {}, getattr(model, "algorithm_", ""), fit_fraction, accuracy)
