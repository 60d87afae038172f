"""A table with constraint columns, and the neighbors that pandas' own comparisons allow in it."""

import operator

import numpy as np
import pandas as pd
from support import oracle

FEATURES = ["x", "y"]
CONSTRAINTS = {"require_equal": "region", "require_different": "patient", "require_earlier": "day"}
OPERATORS = {"require_equal": operator.eq, "require_different": operator.ne, "require_earlier": operator.lt}


def make_visits(row_count, seed):
    """The features tie often, and each constraint column has missing values."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.integers(5, size=(row_count, 2)).astype(float), columns=FEATURES)
    table["region"] = rng.choice(["north", "south", f"only in {seed}"], row_count, p=[0.6, 0.3, 0.1])
    table["patient"] = rng.integers(6 + seed, size=row_count)
    table["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(-seed, 30, row_count), "D")
    for column in CONSTRAINTS.values():
        table[column] = table[column].mask(rng.random(row_count) < 0.05)
    return table


def find_expected_neighbors(train, queries, constraints, k, radius=None, row_mask=None, include_ties=False):
    """`queries` is None for a self-query."""
    query_table = train if queries is None else queries
    distances = oracle.compute_distance_matrix(train[FEATURES], query_table[FEATURES])
    qualifies = np.ones(distances.shape, bool) & (True if row_mask is None else row_mask)
    for name, column in constraints.items():
        is_present = train[column].notna().to_numpy()
        allowed_by_value = {
            value: OPERATORS[name](train[column], value).to_numpy() & is_present
            for value in query_table[column].dropna().unique()
        }
        for query_index, value in enumerate(query_table[column]):
            qualifies[query_index] &= allowed_by_value.get(value, False)
    return oracle.select_neighbors(distances, k, radius, include_ties, qualifies, queries is None)


def pad_neighbors(expected, k):
    """Return (distances, row ids) as `kneighbors` does."""
    distances, row_ids = np.full((len(expected), k), np.inf), np.full((len(expected), k), -1, np.int64)
    for query_index, neighbors in enumerate(expected):
        distances[query_index, : len(neighbors.row_ids)] = neighbors.distances
        row_ids[query_index, : len(neighbors.row_ids)] = neighbors.row_ids
    return distances, row_ids
