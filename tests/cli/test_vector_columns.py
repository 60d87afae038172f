"""Vector columns in CSV and Parquet files. The oracle is the library, given the same vectors."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import knn_fast

VECTORS = np.random.default_rng(0).normal(size=(30, 12)).round(4)
TABLE = pd.DataFrame({"v": [None, *VECTORS[1:]], "size": np.arange(30) % 4, "y": np.where(VECTORS[:, 0] > 0, "a", "b")})
FORMATTERS = {
    "json": lambda vector: json.dumps(vector.tolist()),
    "numpy": str,
    "tuple": lambda vector: str(tuple(vector.tolist())),
    "postgresql": lambda vector: "{" + ",".join(map(str, vector)) + "}",
    "spaces": lambda vector: " ".join(map(str, vector)),
    "semicolons": lambda vector: ";".join(map(str, vector)),
}


def format_table(format_vector):
    return TABLE.assign(v=TABLE.v.map(format_vector, na_action="ignore")).to_csv(index=False)


def assert_model_reads_vectors():
    expected = knn_fast.KNeighborsClassifier(1, scale="minmax").fit(TABLE[["v", "size"]], TABLE.y)
    assert_array_equal(knn_fast.load("m").kneighbors(TABLE, 5), expected.kneighbors(TABLE, 5))
    return expected.predict(TABLE).tolist()


@pytest.mark.parametrize("format_vector", FORMATTERS.values(), ids=FORMATTERS)
def test_vectors_written_as_text(fit_text, predict_text, format_vector):
    content = format_table(format_vector)
    assert "vectors of length 12; 1 missing" in fit_text(content)
    assert predict_text(content) == assert_model_reads_vectors()


def test_parquet_lists(run_cli):
    TABLE.to_parquet("table.parquet")
    run_cli("fit", "table.parquet", "--target", "y", "-k", 1, "-o", "m")
    run_cli("predict", "m", "table.parquet", "-o", "out.csv")
    assert pd.read_csv("out.csv").prediction.tolist() == assert_model_reads_vectors()


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("[0.5, 1.5]", "is a vector of length 2, but the column's length is 3"),
        ("[0.5, ..., 1.5]", "is an abbreviated vector"),
        ("[0.5, x, 1.5]", "non-number 'x'"),
        ("[0.5, inf, 1.5]", "not finite"),
    ],
)
def test_invalid_vector_is_refused(fit_text, predict_text, cell, message):
    valid = 'v,y\n"[0.5, 1, 2]",a\n,a\n"[1.5, 1, 2]",b\n'
    invalid = f'{valid}"{cell}",b\n'
    outputs = [fit_text(invalid, status=1)]
    fit_text(valid)
    outputs.append(predict_text(invalid, status=1))
    for output in outputs:
        assert message in output
        assert "row 4" in output
    assert "categories" in fit_text(invalid, "--categorical", "v")


def test_cross_validation_keeps_the_columns_in_use(run_cli):
    TABLE.assign(v=range(30)).to_csv("table.csv", index=False)
    run_cli("fit", "table.csv", "--target", "y", "-k", "cv", "--use", "v", "-o", "m")
    assert knn_fast.load("m").ignored_features_ == []
