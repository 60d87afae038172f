"""Random row filters, and the obvious evaluation of a filter."""

import operator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import numpy as np
from support.datasets import choose_option

from knn_fast._search import (
    MISSING_KEY,
    RaggedResult,
    RowFilter,
    RowKeys,
    RowMask,
    compute_offsets,
    direct_executor,
    subsets,
)
from knn_fast._search.backends.base import Backend
from knn_fast._search.backends.dense import DenseBackend
from knn_fast._search.backends.sparse import SparseBackend

OPERATORS = {"equal": operator.eq, "different": operator.ne, "earlier": operator.lt}
RELATION_SETS = [
    *[()] * 4,
    *[(relation,) for relation in OPERATORS] * 2,
    ("equal", "equal"),
    ("equal", "different"),
    ("equal", "earlier"),
    ("different", "earlier", "earlier"),
    ("equal", "different", "earlier"),
]


def draw_mask(rng, distances):
    """Return a random mask, or one that rejects the nearest rows of a query, whose upper bounds would prune most."""
    allowed_fraction = choose_option(rng, [0, 0.02, 0.2, 0.5, 0.5, 0.9, 0.9, 1])
    if rng.random() < 0.3:
        return np.argsort(np.argsort(-distances[0], kind="stable")) < allowed_fraction * distances.shape[1]
    return rng.random(distances.shape[1]) < allowed_fraction


def draw_keys(rng, row_count, query_count):
    """Return the keys of the rows followed by those of the queries, some of which no row has."""
    key_count = choose_option(rng, [1, 2, 2, 5, 30, row_count])
    keys = rng.integers(key_count, size=row_count + query_count)
    if rng.random() < 0.3:  # one key dominates
        keys[rng.random(len(keys)) < 0.85] = rng.integers(key_count)
    keys[row_count:][rng.random(query_count) < 0.1] = key_count
    keys[rng.random(len(keys)) < choose_option(rng, [0, 0, 0, 0.1, 0.1, 0.9])] = MISSING_KEY
    return keys


def draw_row_filter(rng, distances, is_self_query):
    query_count, row_count = distances.shape
    relations = choose_option(rng, RELATION_SETS)
    mask = RowMask(draw_mask(rng, distances)) if not relations or rng.random() < 0.3 else None
    if not relations:
        return RowFilter(mask)
    keys = np.stack([draw_keys(rng, row_count, query_count) for _ in relations], axis=1).astype(np.int32)
    return RowFilter(mask, RowKeys(relations, keys[:row_count]), None if is_self_query else keys[row_count:])


def evaluate_row_filter(row_filter, shape):
    """Return whether each row qualifies for each query, as an array of `shape` (query count, row count)."""
    qualifies = np.ones(shape, bool)
    if row_filter.mask is not None:
        qualifies &= row_filter.mask.is_allowed
    if row_filter.row_keys is not None:
        all_row_keys = row_filter.row_keys.keys
        all_query_keys = all_row_keys if row_filter.query_keys is None else row_filter.query_keys
        for column, relation in enumerate(row_filter.row_keys.relations):
            row_keys, query_keys = all_row_keys[:, column], all_query_keys[:, [column]]
            qualifies &= OPERATORS[relation](row_keys, query_keys)
            qualifies &= (row_keys != MISSING_KEY) & (query_keys != MISSING_KEY)
    return qualifies


def remove_padding(result):
    distances, row_ids, query_offsets = result.to_ragged()
    is_neighbor = row_ids != -1
    assert (distances[~is_neighbor] == np.inf).all()
    return RaggedResult(distances[is_neighbor], row_ids[is_neighbor], compute_offsets(is_neighbor)[query_offsets])


@contextmanager
def use_random_strategy(rng):
    """Every strategy must give the same result, so random limits take small data through the paths for large data."""
    limits = [
        (Backend, "supports_subsets", rng.random() < 0.6),
        (Backend, "min_subset_rows", choose_option(rng, [8, 100, 1024])),
        (subsets, "MIN_FOREST_BLOCK_ROWS", choose_option(rng, [1, 64])),
        (subsets, "MAX_FOREST_BLOCK_ROWS", choose_option(rng, [128, 8192])),
    ]
    if rng.random() < 0.5:
        limits += [(backend, "estimate_subset_build_cost", lambda *_: 0) for backend in (DenseBackend, SparseBackend)]
    prefers_direct_scan = rng.random() < 0.4
    limits.append((direct_executor, "is_scan_faster", lambda *_: prefers_direct_scan))
    with ExitStack() as stack:
        for owner, name, value in limits:
            stack.enter_context(patch.object(owner, name, value))
        yield
