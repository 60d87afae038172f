"""Sparse search must be bit-identical to the oracle on the same values in dense form.

For a long run: PYTHONPATH=tests python tests/search/test_sparse.py FIRST_SEED COUNT
"""

import pickle
import sys
import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
from support.datasets import DISTRIBUTIONS
from support.oracle import Neighbors, assert_result_equal, compute_distance_matrix, select_neighbors

from knn_fast._kernels import kernels
from knn_fast._metrics import resolve_metric
from knn_fast._preprocessing import ColumnScaling
from knn_fast._search import Index, SearchParams, SearchStats
from knn_fast._search.backends import sparse
from knn_fast._search.backends.base import QueryChunk, QueryWindow

COMMON_METRICS = ["cosine", "euclidean", "manhattan"]
RANDOM_METRICS = [*COMMON_METRICS * 3, "sqeuclidean", "jaccard", "hamming", "gower"]


def make_word_counts(rng, row_count, column_count, mean_word_count):
    """Return documents whose word frequencies follow Zipf's law."""
    frequencies = rng.permutation(1 / np.arange(1, column_count + 1) ** rng.uniform(0.5, 1.3))
    expected_counts = frequencies / frequencies.sum() * mean_word_count * rng.exponential(size=(row_count, 1))
    return rng.poisson(expected_counts).astype(np.float64)


def make_random_rows(rng, row_count, column_count):
    def choose_shape():
        """Return the shape of an array with one value for each column, or one for each element."""
        return rng.choice([1, row_count]), column_count

    if rng.random() < 0.3:  # near ties, where correctness depends on the error margins of the bounds
        rows = DISTRIBUTIONS[rng.choice(list(DISTRIBUTIONS))](rng, row_count, column_count)
        rows = rows * (rng.random(choose_shape()) < rng.random())
        return rows + rng.choice([0, 3]) * (rows != 0)
    rows = make_word_counts(rng, row_count, column_count, rng.choice([0.3, 2, 10, 100]))
    if rng.random() < 0.6:
        rows *= rng.uniform(0.5, 5, choose_shape())
    if rng.random() < 0.3:
        rows *= rng.choice([-1, 1], choose_shape())
    if rng.random() < 0.4:
        rows /= np.linalg.norm(rows, rng.choice([1, 2]), axis=1, keepdims=True).clip(1e-9)
    if rng.random() < 0.2:
        exponent_shapes = [(row_count, 1), (1, column_count), (row_count, column_count)]
        rows *= 10.0 ** rng.uniform(-30, 3, exponent_shapes[rng.integers(3)])
    return rows


def convert_to_random_dtype(rng, rows):
    dtype = rng.choice(["float64"] * 4 + ["float32"] * 3 + ["int64", "int8", "bool"])
    if dtype == "float64":
        return rows.clip(-1e45, 1e45) * rng.choice([1, 1, 1, 1, 1e-310, 1e-170, 1e-30, 1e30, 1e100])
    if dtype == "float32":
        return rows.clip(-1e30, 1e30).astype(dtype)
    return np.ceil(rows).clip(-99, 99).astype(dtype)


def convert_to_csr(rng, rows, column_stride):
    """Some zeros may be stored explicitly. A `column_stride` of 8n + 1 preserves the order of summation."""
    row_count, column_count = rows.shape
    is_stored = (rows != 0) | (rng.random(rows.shape) < rng.choice([0, 0, 0.02]))
    row_ids, columns = np.nonzero(is_stored)
    row_offsets = np.searchsorted(row_ids, np.arange(row_count + 1))
    csr_class = sp.csr_array if rng.random() < 0.5 else sp.csr_matrix
    arrays = rows[row_ids, columns], columns * column_stride, row_offsets
    matrix = csr_class(arrays, shape=(row_count, column_count * column_stride))
    if rng.random() < 0.3:
        matrix.indices = matrix.indices.astype(np.int64)
        matrix.indptr = matrix.indptr.astype(np.int64)
    return matrix


def check_seed(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    metric = str(rng.choice(RANDOM_METRICS))
    column_count = rng.choice([1, 3, 9, 30, 100, 300])
    max_row_count = 4000 if column_count < 300 else 1200
    row_count = int(np.exp(rng.uniform(1, np.log(max_row_count)))) if rng.random() < 0.6 else 1500
    is_self_query = row_count < 200 and rng.random() < 0.4
    query_count = rng.integers(1, 10)
    rows = make_random_rows(rng, row_count + query_count, column_count)
    rows[row_count:] *= rng.choice([1, 1, 1, 1, -1, 1e3])
    rows[-1] = rows[rng.integers(row_count)]
    rows = convert_to_random_dtype(rng, rows)
    dense_rows, dense_queries = rows[:row_count], rows[row_count:]
    factor = rng.choice([0, 0.3, 1, 7.1], column_count) if metric != "jaccard" and rng.random() < 0.2 else None
    eligible = rng.random(row_count) < 0.7 if row_count > 30 and rng.random() < 0.2 else None
    distances = compute_distance_matrix(
        dense_rows, dense_rows if is_self_query else dense_queries, metric, factor=factor
    )

    can_add_columns = factor is None and metric not in ("hamming", "gower")
    column_stride = int(rng.choice([1, 1, 8193, 2**40 + 1])) if can_add_columns else 1
    X = convert_to_csr(rng, dense_rows, column_stride)
    Q = None if is_self_query else convert_to_csr(rng, dense_queries, column_stride)
    if column_stride == 1 and not is_self_query and rng.random() < 0.2:
        Q = dense_queries
    monkeypatch.setattr(sparse, "MAX_SEGMENT_ROWS", int(rng.choice([50, 700, 8192])))
    index = Index(X, resolve_metric(metric), ColumnScaling(factor), eligible=eligible, n_jobs=1)
    k = int(min(rng.choice([1, 1, 2, 5, 10, 10, 40, 600]), index.eligible_count - is_self_query))
    radius = np.sort(distances, axis=1)[:, k - 1]  # a row lies exactly on the boundary
    for params in SearchParams(k), SearchParams(k, include_ties=True), SearchParams(radius=radius):
        expected = select_neighbors(distances, params.k, params.radius, params.include_ties, eligible, is_self_query)
        description = (
            f"seed {seed}: {row_count} x {column_count} {rows.dtype}, {metric}, "
            f"k={params.k}, include_ties={params.include_ties}"
        )
        assert_result_equal(index.search(Q, params, n_jobs=int(rng.choice([1, 3]))), expected, description)


@pytest.mark.parametrize("first_seed", range(0, 300, 50))
def test_random_searches_match_oracle(first_seed, monkeypatch):
    for seed in range(first_seed, first_seed + 50):
        check_seed(seed, monkeypatch)


def build_sparse_index(X, metric="cosine", scaling=None, metric_params=None, **index_params):
    return Index(sp.csr_array(X), resolve_metric(metric, 2, metric_params), scaling or ColumnScaling(), **index_params)


def make_short_documents(row_count, column_count=20_000, term_count=3):
    """Return unit vectors of a few terms each, so that most pairs are disjoint. Column 0 is unused."""
    rng = np.random.default_rng(0)
    column_groups = rng.integers(column_count // term_count - 1, size=(row_count, term_count))
    columns = np.sort(column_groups * term_count + np.arange(1, term_count + 1))
    values = rng.uniform(1, 2, (row_count, term_count))
    values /= np.linalg.norm(values, axis=1, keepdims=True)
    row_offsets = np.arange(row_count + 1) * term_count
    return sp.csr_array((values.ravel(), columns.ravel(), row_offsets), shape=(row_count, column_count))


def count_refined_per_query(index, Q, k, include_ties=False):
    stats = SearchStats()
    index.search(Q, SearchParams(k, include_ties=include_ties), n_jobs=1, stats=stats)
    assert stats.refined_count > 0
    return stats.refined_count / Q.shape[0]


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "manhattan", "hamming"])
@pytest.mark.parametrize("value", [1, -3, 0.1, 3**19])
def test_disjoint_rows_are_pruned_by_row_id_if_their_sums_are_exact(metric, value):
    rng = np.random.default_rng(0)
    rows = np.zeros((4004, 600))
    for row in rows[:4000]:
        row[rng.choice(300, 9, replace=False)] = value * np.arange(1, 10)
    for query in rows[4000:]:
        query[300 + rng.choice(300, 9, replace=False)] = value * np.arange(1, 10)
    X, Q = rows[:4000], rows[4000:]
    index = build_sparse_index(X, metric)
    distances = compute_distance_matrix(X, Q, metric)
    for k in 5, 300:
        assert_result_equal(index.search(sp.csr_array(Q), SearchParams(k)), select_neighbors(distances, k))
    if value in (1, -3):
        assert count_refined_per_query(index, sp.csr_array(Q), 5) < len(X) / 3


def draw_rows(rng, row_count, column_probabilities, term_count):
    """Return dense rows of at most `term_count` positive values."""
    rows = np.zeros((row_count, len(column_probabilities)))
    probabilities = column_probabilities / column_probabilities.sum()
    columns = rng.choice(len(probabilities), (row_count, term_count), p=probabilities)
    np.put_along_axis(rows, columns, rng.uniform(0.5, 1.5, columns.shape), axis=1)
    return rows


def assert_searches_match_oracle(index, Q, distances, k):
    radius = np.sort(distances, axis=1)[:, k - 1]
    for params in SearchParams(k), SearchParams(k, include_ties=True), SearchParams(radius=radius):
        expected = select_neighbors(distances, params.k, params.radius, params.include_ties)
        assert_result_equal(index.search(sp.csr_array(Q), params), expected)


@pytest.mark.parametrize(
    ("metric", "norm_order"), [("euclidean", 2), ("sqeuclidean", 2), ("manhattan", 1), ("gower", 1)]
)
@pytest.mark.parametrize(("term_count", "is_weighted"), [(4, False), (30, True)])
def test_disjoint_unit_rows_are_pruned_by_exact_sums(metric, norm_order, term_count, is_weighted, monkeypatch):
    rng = np.random.default_rng(0)
    is_query_column = rng.random(100) < 0.3  # the columns of rows and queries interleave
    rows = np.vstack([draw_rows(rng, 4600, ~is_query_column, term_count), draw_rows(rng, 6, is_query_column, 9)])
    rows[[70, 4500]] += 1e-9 * rows[-1]  # these share terms with a query, and still nearly tie
    rows *= rng.choice([-1, 1], rows.shape)
    factor = rng.uniform(0.5, 2, 100) if is_weighted else None
    rows /= np.linalg.norm(rows * factor if is_weighted else rows, norm_order, axis=1, keepdims=True)
    X, Q = rows[:4600], rows[4600:]
    monkeypatch.setattr(sparse, "MAX_SEGMENT_ROWS", 2300)  # two segments of two sorted blocks
    index = build_sparse_index(X, metric, ColumnScaling(factor))
    distances = compute_distance_matrix(X, Q, metric, factor=factor)
    for k in 5, 200:
        assert_searches_match_oracle(index, Q, distances, k)
    assert count_refined_per_query(index, sp.csr_array(Q), 5) < len(X) / 10


@pytest.mark.parametrize("metric", [*COMMON_METRICS, "jaccard"])
@pytest.mark.parametrize("signs", [[1], [-1, 1]])
def test_short_rows_with_few_postings_match_oracle(metric, signs, monkeypatch):
    rng = np.random.default_rng(0)
    rows = draw_rows(rng, 2020, 1 / np.arange(20, 170), 3)
    rows *= rng.choice(signs, rows.shape) * rng.uniform(0.5, 1, (len(rows), 1))
    rows[[1300, 1900]] *= 0.1  # under L1 and L2, these can be neighbors without a common term
    X, Q = rows[:2000], rows[2000:]
    monkeypatch.setattr(sparse, "MAX_SEGMENT_ROWS", 250)
    assert_searches_match_oracle(build_sparse_index(X, metric), Q, compute_distance_matrix(X, Q, metric), 5)


@pytest.mark.parametrize(
    ("metric", "metric_params"),
    [
        ("cosine", None),
        ("euclidean", None),
        ("manhattan", None),
        ("jaccard", None),
        ("euclidean", {"w": np.linspace(0, 3, 200)}),
        ("hamming", {"w": np.linspace(0, 3, 200)}),
        ("seuclidean", {"V": np.linspace(0.1, 3, 200)}),
    ],
)
def test_multiple_segments_match_dense_index(metric, metric_params):
    rng = np.random.default_rng(1)
    rows = make_word_counts(rng, 22_300, 200, 20) * rng.uniform(1, 3, 200)
    X, Q = rows[:22_000], rows[22_000:]
    sparse_index = build_sparse_index(X, metric, metric_params=metric_params)
    dense_index = Index(X, resolve_metric(metric, 2, metric_params))
    # The small batches are parallelized over rows.
    cases = (SearchParams(10), 300), (SearchParams(200), 30), (SearchParams(3, include_ties=True), 40)
    for params, query_count in cases:
        result = sparse_index.search(sp.csr_array(Q[:query_count]), params, n_jobs=2)
        expected = dense_index.search(Q[:query_count], params)
        np.testing.assert_equal(result._asdict(), expected._asdict())


@pytest.mark.parametrize("metric", COMMON_METRICS)
def test_text_collection_refines_few_candidates(metric):
    rng = np.random.default_rng(2)
    rows = sp.csr_array(make_word_counts(rng, 5050, 1000, 60) * rng.uniform(1, 3, (5050, 1000)))
    assert count_refined_per_query(build_sparse_index(rows[:5000], metric), rows[5000:], 10) < 100


@pytest.mark.parametrize(("metric", "dtype"), [("cosine", np.float64), ("euclidean", np.float32)])
def test_disjoint_rows_are_pruned(metric, dtype):
    X = make_short_documents(30_000).astype(dtype)
    unseen_term_query = sp.csr_array(([1.0], [0], [0, 1]), shape=(1, X.shape[1]))
    empty_query = sp.csr_array((1, X.shape[1]))
    index = build_sparse_index(X, metric)
    for Q in unseen_term_query, empty_query, X[:1]:
        assert count_refined_per_query(index, Q, 100) < 2000
    if metric == "cosine":
        assert_result_equal(index.search(empty_query, SearchParams(4)), [Neighbors(np.ones(4), np.arange(4))])
        assert count_refined_per_query(index, X[:20], 3, include_ties=True) < 100


@pytest.mark.parametrize("metric", COMMON_METRICS)
def test_duplicate_and_empty_rows_are_refined_once(metric):
    distinct_rows = sp.vstack([make_short_documents(4), sp.csr_array((1, 20_000))], "csr")
    X = distinct_rows[np.arange(30_000) % 5]
    index = build_sparse_index(X, metric)
    assert count_refined_per_query(index, X[:5], 3) <= 5
    assert_result_equal(index.search(X[1:2], SearchParams(3)), [Neighbors(np.zeros(3), [1, 6, 11])])


def test_fingerprint_collisions_are_not_duplicates(monkeypatch):
    monkeypatch.setattr(kernels, "fingerprint_sparse_rows", lambda rows, fingerprints: fingerprints.fill(7))
    X = make_short_documents(500)
    np.testing.assert_array_equal(build_sparse_index(X).search(X, SearchParams(1)).row_ids[:, 0], np.arange(500))


def test_memory_is_independent_of_column_count():
    X = make_short_documents(2000, column_count=2**50)
    build_sparse_index(np.eye(2))  # lazy imports must not count toward the peak
    tracemalloc.start()
    result = build_sparse_index(X, "euclidean").search(X[:50], SearchParams(2))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 1 << 20
    np.testing.assert_array_equal(result.row_ids[:, 0], np.arange(50))


def test_index_copies_its_rows_and_pickles():
    X = make_short_documents(300)
    original = X.copy()
    index = build_sparse_index(X, eligible=np.arange(300) % 3 > 0)
    expected = index.search(original, SearchParams(4))
    X.data[:] = 1
    X.indices[:] = 0
    index.get_rows().data[:] = 2
    restored_index = pickle.loads(pickle.dumps(index))
    np.testing.assert_equal(restored_index.search(original, SearchParams(4))._asdict(), expected._asdict())
    assert (index.get_rows(np.array([5, 0])) != original[[5, 0]]).nnz == 0


@pytest.mark.parametrize(("value", "pattern"), [(np.nan, "NaN"), (-np.inf, "infinity"), (1e200, r"1e\+200")])
def test_invalid_value_error_names_column_and_row(value, pattern):
    scaling = ColumnScaling(column_names=tuple("abcd"))
    invalid_rows = np.eye(4)
    invalid_rows[3, 1] = value
    with pytest.raises(ValueError, match=rf"{pattern} in column 'b' of the training data \(row 3\)"):
        build_sparse_index(invalid_rows, scaling=scaling)
    index = build_sparse_index(np.eye(4), scaling=scaling)
    for Q in invalid_rows, sp.csr_array(invalid_rows):
        with pytest.raises(ValueError, match=rf"{pattern} in column 'b' of the queries \(row 3\)"):
            index.search(Q, SearchParams(1))


def test_magnitude_limit_applies_after_scaling():
    X = np.array([[1e200, 0], [0, 1]])
    index = build_sparse_index(X, "manhattan", ColumnScaling(np.array([1e-100, 1])))
    assert index.search(X[1:], SearchParams(1)).row_ids[0, 0] == 1
    with pytest.raises(ValueError, match="in column 1 "):
        build_sparse_index(X, "manhattan", ColumnScaling(np.array([1e-100, 1e151])))


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"metric": "chebyshev"}, "Metric 'chebyshev' not valid for sparse input"),
        ({"metric": "haversine"}, "Metric 'haversine' not valid for sparse input"),
        ({"algorithm": "kd_tree"}, "needs dense input"),
        ({"scaling": ColumnScaling(np.ones(2), np.array([0, 1.0]))}, "shifts the zeros of column 1"),
        ({"scaling": ColumnScaling(categorical_mask=np.array([False, True]))}, "column 1 is categorical"),
    ],
)
def test_dense_only_parameters_raise(params, message):
    with pytest.raises(ValueError, match=message):
        build_sparse_index(np.eye(2), **params)


def test_cancelled_request_interrupts_long_search():
    query_count = 30_000
    X = make_short_documents(query_count)
    backend = build_sparse_index(X)._backend
    request = kernels.KernelRequest(5)
    request.cancel()
    with pytest.raises(InterruptedError):
        backend.search_chunk(QueryWindow(request, X), QueryChunk(0, query_count), kernels.RaggedWriter(query_count))


if __name__ == "__main__":
    first_seed, seed_count = map(int, sys.argv[1:])
    failure_count = 0
    for seed in range(first_seed, first_seed + seed_count):
        try:
            check_seed(seed, pytest.MonkeyPatch())
        except Exception as error:
            failure_count += 1
            print(seed, type(error).__name__, " ".join(str(error).split())[:260], flush=True)
    print(f"{seed_count} data sets, {failure_count} failures")
    sys.exit(failure_count > 0)
