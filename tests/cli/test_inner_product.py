"""--metric inner_product and --temperature. The oracle is the library, given the same vectors."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import knn_fast

VECTORS = np.random.default_rng(0).normal(size=(60, 12)).astype(np.float16)
TABLE = pd.DataFrame({"v": list(VECTORS), "y": np.where(VECTORS[:, 0] > 0, "a", "b")})


@pytest.mark.parametrize("k_flags", [(), ("-k", 4)])
def test_softmax_over_float16_vectors(run_cli, k_flags):
    TABLE.to_parquet("table.parquet")
    flags = "--metric", "inner_product", "--weights", "softmax", "--temperature", 2.5
    run_cli("fit", "table.parquet", "--target", "y", *k_flags, *flags, "-o", "m")
    run_cli("predict", "m", "table.parquet", "-o", "out.csv")
    model = knn_fast.load("m")
    expected = knn_fast.KNeighborsClassifier(
        model.n_neighbors, metric="inner_product", weights="softmax", temperature=2.5
    ).fit(VECTORS, TABLE.y)
    assert model._get_state().index.get_rows().dtype == np.float16
    assert_array_equal(model.predict_proba(TABLE), expected.predict_proba(VECTORS))
    assert pd.read_csv("out.csv").prediction.tolist() == expected.predict(VECTORS).tolist()


def test_impute_uses_temperature(run_cli):
    pd.DataFrame({"a": [0.0, 1.5, 3.5], "b": [None, 10.5, 20.5]}).to_csv("table.csv", index=False)
    run_cli("impute", "table.csv", "-k", 2, "--weights", "softmax", "--temperature", 1e-6, "-o", "out.csv")
    assert pd.read_csv("out.csv").b[0] == 10.5
