"""`X`, `y` and `sample_weight` stay aligned when their common source has no fixed row order."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from knn_fast.dask import KNeighborsClassifier, KNeighborsRegressor

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"a": RNG.permutation(400).astype(float), "key": RNG.integers(0, 20, 400)})
TABLE["y"], TABLE["weight"] = TABLE["a"] + 1000, TABLE["a"] % 2
KEYS = pd.DataFrame({"key": range(20), "extra": range(20)})

REORDERINGS = {
    "merge": lambda frame: frame.merge(dd.from_pandas(KEYS, npartitions=5), on="key"),
    "shuffle": lambda frame: frame.shuffle("key", shuffle_method="disk"),
    "sort_values": lambda frame: frame.sort_values("key"),
    "unseeded_permutation": lambda frame: frame.map_partitions(lambda partition: partition.sample(frac=1)),
}
SELECTIONS = {
    "frames": lambda frame: (frame[["a"]], frame["y"], frame["weight"]),
    "arrays": lambda frame: (frame[["a"]].values, frame["y"].values, frame["weight"].to_dask_array()),
    "mixed": lambda frame: (frame[["a"]], frame["y"].values, frame["weight"]),
}


@pytest.fixture(autouse=True)
def threaded_scheduler():
    with dask.config.set(scheduler="threads", num_workers=4):
        yield


def assert_inputs_aligned(X, y, sample_weight):
    """Each row's target is a function of its feature, and only rows with an odd feature have nonzero weight."""
    odd_rows = TABLE[TABLE["weight"] > 0]
    model = KNeighborsRegressor(1).fit(X, y, sample_weight)
    features = odd_rows[["a"]] if hasattr(X, "columns") else odd_rows[["a"]].to_numpy()
    assert model.predict(features).compute().tolist() == odd_rows["y"].tolist()
    assert model.score(X, y, sample_weight) == 1
    assert KNeighborsClassifier(1).fit(features, odd_rows["y"]).score(X, y, sample_weight) == 1


@pytest.mark.parametrize(
    ("reordering", "selection"),
    [(reordering, "frames") for reordering in REORDERINGS] + [("merge", "arrays"), ("shuffle", "mixed")],
)
def test_columns_of_reordered_frame_stay_aligned(reordering, selection):
    frame = REORDERINGS[reordering](dd.from_pandas(TABLE, npartitions=8))
    assert_inputs_aligned(*SELECTIONS[selection](frame))


def test_whole_frame_stays_aligned_with_its_column():
    frame = dd.from_pandas(TABLE, npartitions=8).shuffle("key")
    model = KNeighborsRegressor(1).fit(frame, frame["y"])
    assert model.predict(TABLE).compute().tolist() == TABLE["y"].tolist()
    assert model.score(frame, frame["y"]) == 1


def test_slices_of_nondeterministic_array_stay_aligned():
    array = da.from_array(TABLE[["a", "y", "weight"]].to_numpy(), (50, 3))
    array = array.map_blocks(lambda block: np.random.default_rng().permutation(block), meta=array._meta)
    assert_inputs_aligned(array[:, :1], array[:, 1], array[:, 2])
