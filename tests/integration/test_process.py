"""Behavior as a process: memory, fork and signals."""

import gc
import mmap
import multiprocessing
import os
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

import knn_fast
from knn_fast import KNeighborsClassifier, NearestNeighbors, RadiusNeighborsRegressor

requires_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and POSIX signals")


@pytest.mark.parametrize(
    ("metric", "dtype", "column_count"),
    [("cosine", "float32", 96), ("euclidean", "uint8", 400), ("euclidean", "float32", 3)],
)
def test_model_memory_is_within_limit(algorithm, metric, dtype, column_count, rng):
    X = (rng.random((30_000, column_count)) * 255).astype(dtype)
    tracemalloc.start()
    model = NearestNeighbors(metric=metric, algorithm=algorithm).fit(X)
    model_bytes, peak_bytes = tracemalloc.get_traced_memory()
    model.kneighbors(X[:2000])
    tracemalloc.stop()
    assert X.nbytes < model_bytes <= 2.5 * X.nbytes + 16 * len(X)
    assert peak_bytes <= 2.5 * X.nbytes + 64 * len(X)


def put_row_id_sum(model, queries, results):
    results.put(model.kneighbors(queries)[1].sum())


@requires_posix
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_search_works_in_forked_child(algorithm, rng):
    X = rng.random((20_000, 4))
    model, context = NearestNeighbors(algorithm=algorithm, n_jobs=2).fit(X), multiprocessing.get_context("fork")
    expected, results = model.kneighbors(X[:3000])[1].sum(), context.Queue()
    child = context.Process(target=put_row_id_sum, args=(model, X[:3000], results), daemon=True)
    child.start()
    assert results.get(timeout=120) == expected
    child.join()


@requires_posix
@pytest.mark.parametrize("n_jobs", [1, 2])
def test_ctrl_c_interrupts_search(algorithm, n_jobs, rng):
    """The whole batch would take many minutes. bench/ measures the latency."""
    X = rng.random((60_000, 64))
    model = NearestNeighbors(metric="minkowski", p=40.5, algorithm=algorithm, n_jobs=n_jobs).fit(X)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            model.kneighbors(X[:20_000])
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert model.kneighbors(X[7:8])[1][0, 0] == 7


OUT_OF_MEMORY = """
import resource, numpy as np, knn_fast
X = np.random.default_rng(0).random((200_000, 3))
model = knn_fast.NearestNeighbors(n_jobs=2).fit(X)
before, wide = model.kneighbors(X[:5000]), np.broadcast_to(np.float64(1), (10**6, 10**4))
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**28, -1))
for job in (lambda: model.kneighbors(X, 10_000), lambda: model.radius_neighbors(X, 9.0), lambda: model.fit(wide)):
    try:
        job()
    except MemoryError:
        print(np.array_equal(model.kneighbors(X[:5000]), before))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_out_of_memory_leaves_the_model_usable():
    root = knn_fast.__path__[0] + "/.."
    assert subprocess.check_output([sys.executable, "-c", OUT_OF_MEMORY], cwd=root, text=True).split() == ["True"] * 3


def run_fit_search_cycles(count):
    """Fits and searches of every kind, some of which fail half way."""
    rng = np.random.default_rng(0)
    narrow, wide, labels = rng.random((600, 3)), rng.random((600, 40)), np.arange(600) % 3
    cases = [
        (narrow, "kd_tree"),
        (narrow, "ball_tree"),
        (wide, "brute"),
        (scipy.sparse.csr_array(wide.round()), "auto"),
    ]
    for cycle in range(count):
        X, algorithm = cases[cycle % 4]
        model = KNeighborsClassifier(algorithm=algorithm, n_jobs=2).fit(X, labels)
        model.predict(X[:300])
        RadiusNeighborsRegressor(radius=0.2, algorithm=algorithm).fit(X, labels).radius_neighbors(X[:20])
        invalid_rows = X.copy()
        (invalid_rows.ravel() if isinstance(X, np.ndarray) else invalid_rows.data)[-1] = np.inf
        with pytest.raises(ValueError, match="infinity"):
            model.predict(invalid_rows)
        with pytest.raises(ValueError, match="infinity"):
            model.fit(invalid_rows, labels)


def get_resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


@pytest.mark.skipif(sys.platform != "linux" or "ASAN_OPTIONS" in os.environ, reason="reads the resident memory")
def test_fits_searches_and_errors_leak_nothing():
    increases = []
    for _ in range(4):  # the allocator may grow once, but a leak grows every time
        before = get_resident_bytes()
        run_fit_search_cycles(60)
        increases.append(get_resident_bytes() - before)
    assert min(increases) < 100_000
