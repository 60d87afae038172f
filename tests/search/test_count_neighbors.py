"""`Index.count_neighbors` and `stream_unsorted` agree with the sorted radius search, at the boundary too."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from knn_fast._metrics import resolve_metric
from knn_fast._search import Index, SearchParams, executor

ROW_COUNT = 1500
QUERY_COUNT = 100

TRANSFORMS = {
    "uniform": lambda rows: rows,
    "offset": lambda rows: rows + 1e9,
    "tiny": lambda rows: rows * 1e-300,
    "huge": lambda rows: rows * 1e140,
    "float32": lambda rows: rows.astype(np.float32),
    "lattice": lambda rows: np.round(rows * 200) * 0.1,
    "duplicates": lambda rows: np.round(rows * 4),
    "distant_clusters": lambda rows: rows + 1e6 * (np.arange(len(rows))[:, None] % 3),
    "outlier": lambda rows: np.vstack([rows[1:], np.full(rows.shape[1], 1e100)]),
    "low_rank": lambda rows: rows @ np.random.default_rng(1).normal(size=(rows.shape[1], 40)),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize(
    ("metric", "algorithm"),
    [
        ("euclidean", "kd_tree"),
        ("euclidean", "ball_tree"),
        ("euclidean", "brute"),
        ("manhattan", "kd_tree"),
        ("chebyshev", "kd_tree"),
    ],
)
def test_count_is_exact_on_both_sides_of_a_distance(transform, metric, algorithm):
    rng = np.random.default_rng(0)
    points = TRANSFORMS[transform](rng.random((QUERY_COUNT + ROW_COUNT, 3)))
    queries, rows = points[:QUERY_COUNT], points[QUERY_COUNT:]
    index = Index(rows, resolve_metric(metric), algorithm=algorithm)
    distances = index.search_rectangular(queries, ROW_COUNT).distances
    boundaries = distances[np.arange(QUERY_COUNT), rng.integers(0, 500, QUERY_COUNT)]
    for radii in [boundaries, np.nextafter(boundaries, 0), np.zeros(QUERY_COUNT), np.full(QUERY_COUNT, np.inf)]:
        assert_array_equal(index.count_neighbors(queries, radii), (distances <= radii[:, None]).sum(axis=1))


@pytest.mark.parametrize("algorithm", ["kd_tree", "brute"])
def test_unsorted_stream_has_the_same_neighbors(algorithm):
    index = Index(np.random.default_rng(2).random((500, 3)), resolve_metric("euclidean"), algorithm=algorithm)

    def list_entries(selection, result):
        query_indices = np.repeat(np.arange(500)[selection], np.diff(result.query_offsets))
        return list(zip(query_indices, result.distances, result.row_ids, strict=True))

    actual = []
    index.stream_unsorted(None, 0.2, lambda *chunk: actual.extend(list_entries(*chunk)), 1)
    assert sorted(actual) == list_entries(slice(None), index.search(None, SearchParams(radius=0.2))) != []


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_tree_refines_few_of_the_rows_that_it_counts(metric, monkeypatch):
    requests = []
    create_request = executor.BatchExecutor._create_request

    def record_request(*arguments):
        requests.append(create_request(*arguments))
        return requests[-1]

    monkeypatch.setattr(executor.BatchExecutor, "_create_request", record_request)
    rows = np.random.default_rng(3).random((ROW_COUNT, 2))
    counts = Index(rows, resolve_metric(metric), algorithm="kd_tree").count_neighbors(rows, 0.4)
    assert 0 < 100 * sum(request.refined_count for request in requests) < counts.sum()
