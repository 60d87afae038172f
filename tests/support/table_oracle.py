"""Reference distances for mixed-type pandas tables, computed from their values without knn_fast's encoder."""

from itertools import product

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

from knn_fast import NearestNeighbors


def compute_value_differences(train_column, query_column):
    """Return differences of shape (queries, rows): min-max scaled for numbers, and 0 or 1 for text."""
    if pd.api.types.is_numeric_dtype(train_column):
        value_range = train_column.max() - train_column.min() or 1
        return np.abs(query_column.to_numpy(float)[:, None] - train_column.to_numpy(float)) / value_range
    query_values = query_column.to_numpy(object, na_value=None)
    return (query_values[:, None] != train_column.to_numpy(object, na_value=None)).astype(float)


def compute_expected_differences(train_column, query_column):
    """Return each query's root mean square difference from the training values. NaN stands for any of them."""
    values = train_column.dropna()
    mean_squares = np.square(compute_value_differences(values, query_column)).mean(axis=1)
    if query_column.isna().any():
        frequencies = values.value_counts(normalize=True)
        distinct_values = frequencies.index.to_series()
        pair_squares = np.square(compute_value_differences(distinct_values, distinct_values))
        mean_squares[query_column.isna().to_numpy()] = frequencies.to_numpy() @ pair_squares @ frequencies.to_numpy()
    return np.sqrt(mean_squares)[:, None]


def compute_table_differences(train, queries, missing="expected"):
    """Return differences of shape (queries, rows, columns)."""
    differences = np.empty((len(queries), *train.shape))
    for column_index, name in enumerate(train):
        train_column, query_column = train[name], queries[name]
        is_missing = query_column.isna().to_numpy()[:, None] | train_column.isna().to_numpy()
        replacement = compute_expected_differences(train_column, query_column) if missing == "expected" else 1
        difference = compute_value_differences(train_column, query_column)
        differences[:, :, column_index] = np.where(is_missing, replacement, difference)
    return differences


def compute_table_distances(train, queries, metric, missing="expected"):
    differences = compute_table_differences(train, queries, missing)
    if metric == "euclidean":
        return np.sqrt((differences**2).sum(axis=2))
    return {"manhattan": differences.sum, "gower": differences.mean}[metric](axis=2)


def assert_libraries_agree_with_oracle(train, queries, metric, k, missing="expected"):
    """Assert that the neighbors match the oracle, and are bit-identical for every table library and algorithm."""
    expected = compute_table_distances(train, queries, metric, missing)
    params = {"n_neighbors": k, "metric": metric, "missing": missing}
    distances, row_ids = NearestNeighbors(**params).fit(train).kneighbors(queries)
    np.testing.assert_allclose(distances, np.take_along_axis(expected, row_ids, axis=1), rtol=1e-13)
    np.testing.assert_allclose(distances, np.sort(expected, axis=1)[:, :k], rtol=1e-13)
    assert np.diff(np.sort(row_ids, axis=1)).all()  # no row is returned twice
    train, queries = train.reset_index(drop=True), queries.reset_index(drop=True)
    for convert, algorithm in product([pd.DataFrame, pl.from_pandas, pa.table], ["brute", "kd_tree", "ball_tree"]):
        model = NearestNeighbors(algorithm=algorithm, **params).fit(convert(train))
        actual_distances, actual_row_ids = model.kneighbors(convert(queries))
        np.testing.assert_array_equal(actual_distances, distances)
        np.testing.assert_array_equal(actual_row_ids, row_ids)
