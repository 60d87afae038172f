"""Partitioned test data, and the comparison of a Dask estimator with the in-memory one."""

from itertools import pairwise

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
from sklearn.base import is_regressor
from support.saved_models import to_nested_lists


def partition_rows(data, *row_counts):
    """Return a Dask collection whose partitions have these row counts, plus one partition with the remaining rows."""
    row_counts = (*row_counts, len(data) - sum(row_counts))
    if isinstance(data, np.ndarray):
        return da.from_array(data, (row_counts, *data.shape[1:]))
    return make_dask_frame([data.iloc[start:stop] for start, stop in pairwise(np.cumsum([0, *row_counts]))])


def make_dask_frame(partitions):
    return dd.from_map(lambda partition: partition, partitions, meta=partitions[0].iloc[:0], enforce_metadata=False)


def assert_lazy_equal(actual, expected):
    """Assert bit-identical values, and that the lazy arrays declare the dtypes and shapes that they compute."""
    if isinstance(expected, np.ndarray):
        actual, expected = [actual], [expected]
    assert type(actual) is type(expected)
    for lazy_array, computed, expected_array in zip(actual, dask.compute(*actual), expected, strict=True):
        assert lazy_array.dtype == computed.dtype == expected_array.dtype
        for declared_size, expected_size in zip(lazy_array.shape, expected_array.shape, strict=True):
            assert np.isnan(declared_size) or declared_size == expected_size
        assert to_nested_lists(computed) == to_nested_lists(expected_array)


def assert_query_methods_equal(model, local_model, lazy_queries, queries):
    for name in ["kneighbors", "radius_neighbors", "predict", "predict_proba"]:
        if hasattr(model, name):
            options = {"return_std": True} if name == "predict" and is_regressor(model) else {}
            expected = getattr(local_model, name)(queries, **options)
            assert_lazy_equal(getattr(model, name)(lazy_queries, **options), expected)
