"""Every algorithm, thread count, input layout and instruction set gives results bit-identical to the oracle's."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from differential import ALGORITHMS, check_seed
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support import oracle
from support.datasets import DISTRIBUTIONS
from support.search_helpers import assert_kneighbors_equal, force_parallel_execution

import knn_fast
from knn_fast import KNeighborsRegressor, NearestNeighbors
from knn_fast._estimators.access import get_fitted_state
from knn_fast._kernels import ACTIVE_VARIANT, AVAILABLE_VARIANTS

METRICS = ["euclidean", "manhattan", "cosine", "hamming"]
DTYPES = ["float64", "float32", "int64", "int16", "uint8", "bool"]
KERNEL_TEST_FILES = ["test_exactness.py", "test_tree.py", "test_scan.py", "test_refinement.py", "test_executor.py"]
VALUES = st.one_of(st.integers(-2, 2).map(float), st.floats(-1e100, 1e100), st.floats(1e9, 1e9 + 1e-5))


def make_pathological_rows(row_count, column_count, dtype):
    """Return rows with ties and duplicates and, if `dtype` is wide enough, outliers and a large offset."""
    rng = np.random.default_rng(column_count)
    rows = rng.integers(0, 2 if dtype == "bool" else 12, (row_count, column_count)).astype(dtype)
    if rows.dtype.kind == "f":
        rows[::3] += rng.random(rows[::3].shape)
    if rows.itemsize >= 4:
        rows[:, 0] += 1_700_000_000 if rows.itemsize == 8 else 1000
        rows[5::499, -1] = 10**12
    rows[::7] = rows[rng.integers(0, row_count, len(rows[::7]))]
    return rows


@pytest.mark.parametrize("column_count", [3, 40])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("metric", METRICS)
def test_all_algorithms_and_thread_counts_match_oracle(metric, dtype, column_count, monkeypatch):
    force_parallel_execution(monkeypatch)
    X, Q = np.split(make_pathological_rows(4500 + 280, column_count, dtype), [4500])
    expected = oracle.kneighbors(X, Q[:24], 7, metric)
    results = [
        NearestNeighbors(n_neighbors=7, metric=metric, algorithm=algorithm, n_jobs=n_jobs).fit(X).kneighbors(Q)
        for algorithm in ALGORITHMS
        for n_jobs in (1, 3)
    ]
    assert_kneighbors_equal([array[:24] for array in results[0]], expected)
    for result in results[1:]:
        assert_kneighbors_equal(result, results[0])


@pytest.mark.parametrize("first_seed", range(0, 400, 50))
def test_differential_cases_match_oracle(first_seed):
    for seed in range(first_seed, first_seed + 50):
        check_seed(seed)


@pytest.mark.parametrize("variant", [name for name in AVAILABLE_VARIANTS if name != ACTIVE_VARIANT])
def test_other_instruction_sets_pass_kernel_tests(variant):
    environment = os.environ | {"KNN_FAST_SIMD": variant, "PYTHONPATH": str(Path(knn_fast.__file__).parents[1])}
    config = subprocess.check_output(
        [sys.executable, "-P", "-c", "import knn_fast; knn_fast.show_config()"], env=environment, text=True
    )
    assert f"instruction set: {variant} " in config
    file_names = ["test_scan.py"] if variant == "avxvnni" else KERNEL_TEST_FILES  # its other kernels are avx2's
    paths = [Path(__file__).with_name(name) for name in file_names]
    command = [sys.executable, "-P", "-m", "pytest", "-qx", *paths, "-k", "not other_instruction_sets"]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-3000:]


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(
    rows=arrays(np.float64, st.tuples(st.integers(2, 90), st.integers(1, 10)), elements=VALUES),
    metric=st.sampled_from(METRICS),
    algorithm=st.sampled_from(ALGORITHMS),
    neighbor_fraction=st.floats(0, 1),
)
def test_self_query_on_arbitrary_rows_matches_oracle(rows, metric, algorithm, neighbor_fraction):
    k = max(round(neighbor_fraction * (len(rows) - 1)), 1)
    model = NearestNeighbors(n_neighbors=k, metric=metric, algorithm=algorithm).fit(rows)
    assert_kneighbors_equal(model.kneighbors(), oracle.kneighbors(rows, None, k, metric))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(
    ("distribution", "has_expected_feature"),
    [
        pytest.param("low rank", lambda plan: plan.space.has_projection, id="projection"),
        pytest.param("clusters", lambda plan: plan.partitioner is not None, id="partitioner"),
        pytest.param("heavy tails", lambda plan: plan.needs_rotation, id="rotation"),
    ],
)
def test_high_dimensional_plans_match_oracle(distribution, has_expected_feature, algorithm):
    rows = DISTRIBUTIONS[distribution](np.random.default_rng(3), 20_010, 128).astype(np.float32)
    X, Q = np.split(rows, [20_000])
    model = NearestNeighbors(n_neighbors=4, algorithm=algorithm).fit(X)
    assert has_expected_feature(get_fitted_state(model).index.plan)
    assert_kneighbors_equal(model.kneighbors(Q), oracle.kneighbors(X, Q, 4))


@pytest.mark.parametrize(
    "convert_layout",
    [
        np.asfortranarray,
        lambda rows: np.repeat(rows, 2, axis=1)[:, ::2],
        lambda rows: rows[::-1].copy()[::-1],
        lambda rows: rows.astype(">f8"),
        lambda rows: rows.view(rows.dtype.newbyteorder().newbyteorder()),  # native byte order, stated explicitly
        lambda rows: np.frombuffer(b"\0" + rows.tobytes(), offset=1).reshape(rows.shape),  # read-only and unaligned
        lambda rows: rows.astype(np.longdouble),
        np.ndarray.tolist,
    ],
)
def test_any_memory_layout_matches_oracle(convert_layout):
    X, Q = np.split(np.random.default_rng(2).random((330, 5)), [300])
    result = NearestNeighbors().fit(convert_layout(X)).kneighbors(convert_layout(Q))
    assert_kneighbors_equal(result, oracle.kneighbors(X, Q, 5))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_column_count_and_k_may_exceed_16_bits(algorithm):
    rng = np.random.default_rng(4)
    wide_rows = rng.integers(0, 256, (24, 140_000), np.uint8)
    distances = np.sqrt(((wide_rows[:, None] - wide_rows[:2].astype(np.int64)) ** 2).sum(axis=2)).T
    result = NearestNeighbors(n_neighbors=3, algorithm=algorithm).fit(wide_rows).kneighbors(wide_rows[:2])
    assert_kneighbors_equal(result, (np.sort(distances)[:, :3], np.argsort(distances, kind="stable")[:, :3]))

    X = rng.integers(0, 300, (70_000, 2))
    result = NearestNeighbors(n_neighbors=len(X), algorithm=algorithm).fit(X).kneighbors(X[:2])
    assert_kneighbors_equal(result, oracle.kneighbors(X, X[:2], len(X)))


@pytest.mark.parametrize("k", [np.uint8(200), np.int8(100), np.int16(100)])
def test_narrow_integer_k_does_not_overflow(k):
    X, Q = np.split(np.random.default_rng(0).normal(size=(5400, 30)), [5000])
    model = KNeighborsRegressor(k).fit(X, X[:, 0])
    distances, row_ids = oracle.kneighbors(X, Q, int(k))
    assert_kneighbors_equal(model.kneighbors(Q), (distances, row_ids))
    assert_kneighbors_equal(model.kneighbors(Q, k), (distances, row_ids))
    assert np.allclose(model.predict(Q), X[row_ids, 0].mean(axis=1))
