"""A second index of a model's rows, in an order that depends only on their values.

A search breaks ties by row id, so the k rows that this index returns do not depend on the order of the training rows.
"""

from copy import copy
from dataclasses import replace
from weakref import WeakKeyDictionary

from knn_fast._learning.row_order import hash_rows
from knn_fast._model.predictor import Predictor
from knn_fast._model.state import FittedState
from knn_fast._search import Index
from knn_fast._typing import Int64Array

_CACHED_INDEXES: WeakKeyDictionary[Index, tuple[Index, Int64Array]] = WeakKeyDictionary()


def has_canonical_order(state: FittedState) -> bool:
    """A row of precomputed distances changes with the order of the others."""
    return state.index.metric.name != "precomputed"


def make_canonical_searcher(searcher: Predictor) -> tuple[Predictor, Int64Array]:
    """Return a searcher of the reordered rows, and their original ids. `searcher` must have no targets or filter."""
    index = searcher.state.index
    if index not in _CACHED_INDEXES:
        rows = index.get_rows()
        row_ids = hash_rows(rows).argsort(kind="stable")
        reordered = Index(
            rows[row_ids],
            index.metric,
            index.scaling,
            algorithm=index.requested_algorithm,
            expected_k=index.expected_k,
            n_jobs=searcher.n_jobs,
        )
        _CACHED_INDEXES[index] = reordered, row_ids
    reordered, row_ids = _CACHED_INDEXES[index]
    canonical_searcher = copy(searcher)
    canonical_searcher.state = replace(searcher.state, index=reordered)
    return canonical_searcher, row_ids
