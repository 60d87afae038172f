"""Results do not depend on flush-to-zero mode, and the caller's mode is restored."""

import ctypes
import platform
import sys
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from knn_fast import KNeighborsRegressor, NearestNeighbors
from knn_fast._kernels import is_flushing_subnormals
from knn_fast._utils import threads
from knn_fast._utils.thread_pool import ThreadPool

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or platform.machine() != "x86_64", reason="sets MXCSR through the C library's fenv_t"
)

MXCSR_INDEX = 7
FLUSH_TO_ZERO_AND_DENORMALS_ARE_ZERO = 0x8040


@contextmanager
def flush_subnormals():
    libm, environment = ctypes.CDLL(None), (ctypes.c_uint32 * 8)()
    libm.fegetenv(environment)
    saved_environment = bytes(environment)
    environment[MXCSR_INDEX] |= FLUSH_TO_ZERO_AND_DENORMALS_ARE_ZERO
    libm.fesetenv(environment)
    try:
        yield
        assert is_flushing_subnormals()
    finally:
        libm.fesetenv(saved_environment)


def convert_to_mixed_frame(X):
    return pd.DataFrame(X).assign(float64=0.0)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array, convert_to_mixed_frame])
@pytest.mark.parametrize("scale", [None, "minmax"])
@pytest.mark.parametrize("n_jobs", [1, 2])
def test_results_ignore_flush_to_zero_mode(convert, scale, n_jobs, monkeypatch):
    pool = ThreadPool()  # its workers inherit the mode
    monkeypatch.setattr(threads, "_get_pool", lambda: pool)
    X = convert((np.random.default_rng(0).random((3000, 4)) * 1e-39).astype(np.float32))
    batches = [X[:1], X, None]
    reference = NearestNeighbors(scale=scale, n_jobs=1).fit(X)
    with flush_subnormals():
        model = NearestNeighbors(scale=scale, n_jobs=n_jobs).fit(X)
        results = [model.kneighbors(queries) for queries in batches]
    assert not is_flushing_subnormals()
    for queries, actual in zip(batches, results, strict=True):
        np.testing.assert_array_equal(actual, reference.kneighbors(queries))


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("include_ties", [False, True])
@pytest.mark.parametrize("query_count", [1, 10])
def test_vote_of_a_small_batch_ignores_flush_to_zero_mode(convert, include_ties, query_count):
    rng = np.random.default_rng(0)
    X = convert(rng.random((100, 2)))
    model = KNeighborsRegressor(include_ties=include_ties).fit(X, rng.random(100) * 1e-310)
    with flush_subnormals():
        actual = model.predict(X[:query_count])
    assert actual.all()
    np.testing.assert_array_equal(actual, model.predict(X[:query_count]))
