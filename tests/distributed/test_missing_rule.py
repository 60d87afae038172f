"""The column distributions of partitions must merge to those of the whole table."""

import numpy as np
import pandas as pd
import pytest
from support.dask_cases import assert_lazy_equal, partition_rows

import knn_fast
import knn_fast.dask


@pytest.mark.parametrize("missing", ["expected", "max_distance"])
def test_partitions_give_in_memory_distances(missing):
    rng = np.random.default_rng(0)
    # Sorted, so that each partition has its own range and lacks some categories.
    table = pd.DataFrame({"number": np.sort(rng.normal(size=90)), "text": list("a" * 60 + "b" * 10 + "cd" * 10)})
    table = table.mask(rng.random(table.shape) < 0.25)
    expected = knn_fast.NearestNeighbors(missing=missing).fit(table).kneighbors(table)
    model = knn_fast.dask.NearestNeighbors(missing=missing).fit(partition_rows(table, 40, 0, 25))
    assert_lazy_equal(model.kneighbors(partition_rows(table, 50)), expected)
