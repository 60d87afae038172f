"""Large ties among sparse rows: equal to a vote on the full lists, without refining rows that share no query term."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal
from support.tie_helpers import assert_matches_full_lists, select_voters

from knn_fast import KNeighborsClassifier, KNeighborsRegressor, NearestNeighbors
from knn_fast._search import RowFilter, RowKeys, SearchParams, sparse_ties
from knn_fast._search.backends import sparse

ROW_COUNT = 500
COLUMN_COUNT = 600


def make_texts(rng, row_count, values, column_count=COLUMN_COUNT):
    """Return CSR rows of three rare terms."""
    columns = np.sort((rng.integers(column_count - 100, size=(row_count, 1)) + np.arange(3)) * 7 % column_count)
    data = np.ones(columns.shape) if values == "binary" else rng.random(columns.shape) + 0.5
    if values != "binary":
        data /= np.linalg.norm(data, 1 if values == "l1" else 2, axis=1, keepdims=True)
    if values == "signed":
        data *= rng.choice([-1, 1], data.shape)
    return sp.csr_array((data.ravel(), columns.ravel(), np.arange(row_count + 1) * 3), (row_count, column_count))


def make_mixed_texts(rng, values):
    """Return dense rows with a frequent term, a large and a small group of duplicates, and two empty rows."""
    X = make_texts(rng, ROW_COUNT, values).toarray()
    X[:50, 0] = 0.5
    X[100:200:2], X[300:310] = X[100], X[300]
    X[[7, 400]] = 0
    return X


def compute_dense_distances(X, Q, metric):
    """The dense search shares no code with the sparse one, and the oracle is too slow for this many columns."""
    distances, row_ids = NearestNeighbors(metric=metric, algorithm="brute", scale=None).fit(X).kneighbors(Q, len(X))
    return np.take_along_axis(distances, row_ids.argsort(axis=1), axis=1)


@pytest.fixture
def tie_requests(monkeypatch):
    """Use several segments and blocks, and record the requests that list tied rows."""
    requests = []
    create_request = sparse_ties.TieLister._create_request

    def record_request(self, radius):
        requests.append(create_request(self, radius))
        return requests[-1]

    monkeypatch.setattr(sparse_ties.TieLister, "_create_request", record_request)
    monkeypatch.setattr(sparse_ties, "MAX_BLOCK_ROWS", 1000)
    monkeypatch.setattr(sparse, "MAX_SEGMENT_ROWS", 190)
    return requests


@pytest.mark.parametrize("scenario", ["queries", "self", "self_mask", "updated"])
@pytest.mark.parametrize(
    ("metric", "values", "model"),
    [
        ("cosine", "signed", KNeighborsRegressor(8, weights="distance")),
        ("jaccard", "binary", KNeighborsClassifier(8)),
        ("euclidean", "binary", KNeighborsRegressor(12)),
        ("euclidean", "signed", KNeighborsClassifier(70)),
        ("manhattan", "l1", KNeighborsRegressor(70)),
    ],
)
def test_prediction_matches_vote_on_full_lists(metric, values, model, scenario, tie_requests):
    rng = np.random.default_rng(0)
    X = make_mixed_texts(rng, values)
    Q = np.vstack([make_texts(rng, 40, values).toarray(), X[:10]])
    y = rng.normal(size=(ROW_COUNT, 2)) if isinstance(model, KNeighborsRegressor) else rng.integers(3, size=(len(X), 2))
    row_weights = rng.random(ROW_COUNT) * (rng.random(ROW_COUNT) < 0.95)
    distances = compute_dense_distances(X, Q if scenario == "queries" else X, metric)
    is_allowed = np.tile(row_weights > 0, (len(distances), 1))
    if scenario != "queries":
        np.fill_diagonal(is_allowed, False)
    options = {"row_mask": rng.random(ROW_COUNT) < 0.85} if scenario == "self_mask" else {}
    is_allowed &= options.get("row_mask", True)

    model = type(model)(**model.get_params()).set_params(metric=metric)
    count = 450 if scenario == "updated" else ROW_COUNT
    model.fit(sp.csr_array(X[:count]), y[:count], row_weights[:count])
    if scenario == "updated":
        model.add_rows(sp.csr_array(X[count:]), y[count:], row_weights[count:])
        model.remove_rows(np.arange(0, ROW_COUNT, 20))
        is_live = np.arange(ROW_COUNT) % 20 != 0
        distances, is_allowed = distances[is_live], (is_allowed & is_live)[is_live]
    voters = select_voters(distances, model.n_neighbors, is_allowed)
    assert_matches_full_lists(model, sp.csr_array(Q) if scenario == "queries" else None, voters, **options)
    assert tie_requests


@pytest.mark.parametrize("metric", ["cosine", "jaccard", "euclidean", "sqeuclidean", "manhattan", "hamming"])
@pytest.mark.parametrize(
    ("values", "scale", "has_keys"), [("signed", 1, False), ("binary", 1, True), ("l1", 1e-170, False)]
)
def test_listed_rows_are_those_at_the_distance(metric, values, scale, has_keys, tie_requests):
    rng = np.random.default_rng(1)
    X = scale * make_mixed_texts(rng, values)
    Q = np.vstack([X[:8], scale * make_texts(rng, 12, values).toarray(), X[100:101]])
    distances = compute_dense_distances(X, Q, metric)
    tie_distances = np.sort(distances)[np.arange(len(Q)), rng.choice([0, 3, 60, 250, 499], len(Q))]
    expected = distances == tie_distances[:, None]
    params = SearchParams()
    if has_keys:
        row_keys, query_keys = (rng.integers(5, size=(len(rows), 1), dtype=np.int32) for rows in (X, Q))
        params = SearchParams(row_filter=RowFilter(None, RowKeys(("different",), row_keys), query_keys))
        expected &= query_keys != row_keys.T

    index = KNeighborsRegressor(metric=metric).fit(sp.csr_array(X), np.zeros(ROW_COUNT))._get_state().index
    [lister] = sparse_ties.create_tie_listers(index, params)
    is_tied = np.zeros_like(expected)
    for block in lister.iterate_blocks(sp.csr_array(Q), tie_distances, range(len(Q))):
        for i, row_ids in enumerate(np.split(block.row_ids, block.offsets[1:-1])):
            if block.is_complement[i]:
                is_tied[block.query_indices[i], lister.list_segment_rows(block.segment_indices[i])] = True
            is_tied[block.query_indices[i], row_ids] ^= True
    assert_array_equal(is_tied, expected)


@pytest.mark.parametrize(
    ("metric", "values"), [("cosine", "signed"), ("jaccard", "binary"), ("euclidean", "binary"), ("euclidean", "l2")]
)
def test_rows_without_a_query_term_are_not_refined(metric, values, tie_requests, monkeypatch):
    monkeypatch.setattr(sparse, "MAX_SEGMENT_ROWS", 5000)
    monkeypatch.setattr(sparse_ties, "MAX_BLOCK_ROWS", 1 << 20)  # each block refines its first near ties
    rng = np.random.default_rng(0)
    X, Q = make_texts(rng, 10_000, values, 1 << 20), make_texts(rng, 20, values, 1 << 20)
    KNeighborsClassifier(200, metric=metric).fit(X, rng.integers(3, size=10_000)).predict(Q)
    assert tie_requests
    max_refined_count = 70 if values == "l2" else 2
    assert sum(request.refined_count for request in tie_requests) <= max_refined_count * Q.shape[0]


def test_refit_with_other_targets_does_not_reuse_segment_totals():
    X = make_texts(np.random.default_rng(0), ROW_COUNT, "l2")
    query = sp.csr_array((1, COLUMN_COUNT))
    model = KNeighborsRegressor(metric="cosine").fit(X, np.ones(ROW_COUNT))
    assert_array_equal(model.predict(query), [1])
    assert_array_equal(KNeighborsRegressor(metric="cosine").fit(model, np.full(ROW_COUNT, 2.0)).predict(query), [2])
