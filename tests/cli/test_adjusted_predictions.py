"""--weights adjusted. The oracle is the saved model."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import knn_fast

X = pd.DataFrame(np.random.default_rng(0).normal(size=(80, 2)), columns=["a", "b"])


@pytest.mark.parametrize("is_classification", [False, True])
def test_predict_matches_library(run_cli, is_classification):
    y = X["a"] + X["b"]
    X.assign(y=np.where(y > 0, "p", "q") if is_classification else y).to_parquet("train.parquet")
    queries = X + 0.1
    queries.to_parquet("queries.parquet")
    run_cli("fit", "train.parquet", "--target", "y", "-k", 6, "--weights", "adjusted", "-o", "m")
    run_cli("predict", "m", "queries.parquet", "--neighbors", *["--proba"] * is_classification, "-o", "out.parquet")
    model, output = knn_fast.load("m"), pd.read_parquet("out.parquet")
    assert model.explain(queries).adjustments.any()
    assert_array_equal(output["prediction"], model.predict(queries))
    assert_array_equal(output.filter(like="neighbor_"), model.kneighbors(queries)[1])
    if is_classification:
        assert_array_equal(output[["proba_p", "proba_q"]], model.predict_proba(queries))
