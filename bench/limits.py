"""Check the limits on memory, import time and Ctrl-C latency: python -m bench.limits [memory] [import] [interrupt]"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from .case import THREAD_COUNT
from .formatting import format_seconds, format_table
from .interrupt import CASES
from .real_data import MissingDatasetError
from .workloads import SUITES, WORKLOADS

MAX_MODEL_RATIO = 2.5  # to the bytes of the input
MAX_MODEL_BYTES_PER_ROW = 16  # in addition
MAX_QUERY_BYTES = 32_000_000 * THREAD_COUNT  # beyond the output
MAX_IMPORT_SECONDS = 0.030
MAX_INTERRUPT_SECONDS = 0.2
DENSE_WORKLOADS = [
    "uniform-3-float64",
    "uniform-3-float32",
    "uniform-2-k1",
    "uniform-3-k100",
    "flights",
    "gaussian-32",
    "gaussian-768",
    "fashion-uint8",
    "fashion-float32",
    "fashion-classify",
    "embeddings",
    "manhattan-fashion",
    "hamming-bits",
    "hamming-categories",
    "ball-gaussian",
    "ball-fashion",
]


def run_python(*arguments: str, **environment: str) -> str:
    checkout = Path(__file__).parents[1]
    return subprocess.check_output([sys.executable, *arguments], cwd=checkout, env=os.environ | environment, text=True)


def check_memory():
    names = [f"headline/{name}" for name in DENSE_WORKLOADS] + [f"scaling/{name}" for name in SUITES["scaling"]]
    for name in names:
        try:
            WORKLOADS[name].make_case()
        except MissingDatasetError as error:
            print(f"Skipped {name}: {error}")
            continue
        # With this setting glibc returns freed blocks at once, so that resident memory is memory in use.
        usage = json.loads(run_python("-m", "bench.memory", name, MALLOC_MMAP_THRESHOLD_="65536"))
        usage["model limit"] = MAX_MODEL_RATIO * usage["input"] + MAX_MODEL_BYTES_PER_ROW * usage.pop("row_count")
        is_within_limit = usage["model"] <= usage["model limit"] and usage["query beyond output"] <= MAX_QUERY_BYTES
        sizes = {header: f"{byte_count / 1e6:.1f} MB" for header, byte_count in usage.items()}
        yield {"workload": WORKLOADS[name].title} | sizes, is_within_limit


def check_import_time():
    code = "import numpy, time; start = time.perf_counter(); import knn_fast; print(time.perf_counter() - start)"
    with tempfile.TemporaryDirectory() as directory:  # an installed package has its bytecode; the first run writes it
        environment = {"PYTHONPYCACHEPREFIX": directory, "PYTHONDONTWRITEBYTECODE": ""}
        seconds = min(float(run_python("-c", code, **environment)) for _ in range(8))
    yield {"`import knn_fast` after `import numpy`": format_seconds(seconds)}, seconds <= MAX_IMPORT_SECONDS


def check_interrupt_latency():
    for name in CASES:
        latencies = json.loads(run_python("-m", "bench.interrupt", name))
        row = {"Ctrl-C latency": name} | {phase: format_seconds(seconds) for phase, seconds in latencies.items()}
        yield row, max(latencies.values()) <= MAX_INTERRUPT_SECONDS


CHECKS = {"memory": check_memory, "import": check_import_time, "interrupt": check_interrupt_latency}


def main() -> int:
    exit_status = 0
    for name in sys.argv[1:] or CHECKS:
        rows = []
        for row, is_within_limit in CHECKS[name]():
            rows.append(row | {"limit": "" if is_within_limit else "exceeded"})
            exit_status |= not is_within_limit
        print(format_table(rows), end="\n\n")
    return exit_status


if __name__ == "__main__":
    sys.exit(main())
