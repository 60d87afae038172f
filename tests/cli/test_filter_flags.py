"""--max-distance and the --require flags."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.filter_cases import CONSTRAINTS, find_expected_neighbors, make_visits, pad_neighbors

import knn_fast

FLAGS = ["--require-equal", "region", "--require-different", "patient", "--require-earlier", "day"]


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_flags_match_the_oracle(run_cli, task):
    train, queries = make_visits(200, seed=0), make_visits(40, seed=1)
    train.assign(label=np.arange(200) % 3).to_csv("train.csv", index=False)
    queries.assign(region=queries.region.str.upper()).iloc[:, ::-1].to_csv("in.csv", index=False)
    flags = ["--target", "label", "--task", task, "--scale", "none", "--max-distance", 1.5, *FLAGS]
    assert "require equal: 3 categories" in run_cli("fit", "train.csv", "-k", 3, "-o", "m", *flags)
    report = run_cli("predict", "m", "in.csv", "-o", "out.csv", "--neighbors")

    distances, row_ids = pad_neighbors(find_expected_neighbors(train, queries, CONSTRAINTS, 3, 1.5), 3)
    output, has_neighbors = pd.read_csv("out.csv", skip_blank_lines=False), row_ids[:, 0] >= 0
    np.testing.assert_array_equal(output.filter(like="neighbor_").fillna(-1), row_ids)
    np.testing.assert_allclose(output.filter(like="distance_").fillna(np.inf), distances)
    np.testing.assert_array_equal(output.prediction.notna(), has_neighbors)
    np.testing.assert_allclose(output.prediction.dropna(), knn_fast.load("m").predict(queries[has_neighbors]))
    assert f"{np.count_nonzero(~has_neighbors)} rows with no qualifying neighbor" in report


@pytest.mark.parametrize("prefix", ["P-", "90071992547409930"])
def test_an_identifier_is_kept_and_compared_exactly(fit_text, predict_text, prefix):
    rows = "".join(f"{prefix}{index:02},{index**2},class {index}\n" for index in range(60))
    fit_text(f"id,x,y\n{rows}", "--require-different", "id")
    assert predict_text(f"id,x\n{prefix}05,25\n{prefix}06,25\n,25\n", "--proba") == ["class 4", "class 5", ""]


def test_a_model_without_column_names_is_matched_by_position(predict_text):
    knn_fast.KNeighborsClassifier(1, require_equal=0).fit([[1, 0], [2, 5]], ["a", "b"]).save("m")
    assert predict_text("2,0\n1,5\n", "--no-header") == ["b", "a"]


def test_invalid_combinations(fit_text):
    content = "g,x,y\n1,0,a\n2,1,b\n"
    assert "cannot be in --require-equal" in fit_text(content, "--require-equal", "y", status=1)
    assert "Cross-validation does not support" in fit_text(content, "--require-equal", "g", "-k", "cv", status=1)
    assert not Path("m").exists()
