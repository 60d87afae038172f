"""The commands `impute` and `outliers`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

from knn_fast import KNNImputer, LocalOutlierFactor


@pytest.mark.parametrize("input_name", ["in.csv", "in.parquet"])
@pytest.mark.parametrize("output_name", ["out.csv", "out.parquet"])
def test_impute_matches_estimator(run_cli, penguins, input_name, output_name):
    table = penguins.convert_dtypes()
    table.to_csv("in.csv", index=False)
    table.to_parquet("in.parquet")
    report = run_cli("impute", input_name, "-o", output_name, "-k", 3, "--weights", "distance")
    assert f"Filled {table.isna().sum().sum()} values" in report
    output = pd.read_csv("out.csv") if output_name == "out.csv" else pd.read_parquet("out.parquet")
    expected = KNNImputer(n_neighbors=3, weights="distance").fit_transform(table)
    pd.testing.assert_frame_equal(output.convert_dtypes(), expected)


def test_impute_copies_present_cells_and_keeps_empty_rows(run_cli):
    Path("in.csv").write_text(
        "note,x,zip,price,day,kind\n=1+1,1.50,007,NA,?,\n,2.0,008,$4,31/01/2020,Cat\n,,,,,\nz,9,,$9,01/03/2020,cat\n"
    )
    report = run_cli("impute", "in.csv", "-o", "out.csv", "-k", 1, "--ignore", "note", "--indicator")
    assert "Filled 4 values" in report
    header, *rows = Path("out.csv").read_text().splitlines()
    assert header.split(",")[6:] == [f"missingindicator_{name}" for name in ["zip", "price", "day", "kind"]]
    assert rows == [
        "'=1+1,1.50,007,4,2020-01-31,Cat,false,true,true,true",
        ",2.0,008,4,2020-01-31,Cat,false,false,false,false",
        ",,,,,,,,,",
        "z,9,8,9,2020-03-01,cat,true,false,false,false",
    ]


def test_impute_keeps_parquet_types(run_cli):
    times = pd.to_datetime([None, "2020-01-01 10:30", "2020-05-01 11:00"]).tz_localize("Asia/Tokyo")
    columns = {"x": [0.5, 1, 9], "seen": times, "flag": pd.array([None, True, False]), "code": [None, "A", "B"]}
    pd.DataFrame(columns).to_parquet("in.parquet")
    run_cli("impute", "in.parquet", "-o", "out.parquet", "-k", 1)
    assert pq.read_table("out.parquet") == pq.read_table("in.parquet").take([1, 1, 2]).set_column(
        0, "x", [columns["x"]]
    )


def test_impute_writes_one_decimal_separator(run_cli):
    Path("in.csv").write_text("x;y\n0,5;\n1,5;2,5\n7,5;3\n")
    run_cli("impute", "in.csv", "-o", "out.csv", "-k", 2, "--decimal", ",", "--scale", "none")
    assert Path("out.csv").read_text() == "x,y\n0.5,2.75\n1.5,2.5\n7.5,3.0\n"


def test_outliers_match_estimator_and_align_with_input(run_cli, penguins):
    header, *rows = penguins.to_csv(index=False).splitlines()
    Path("in.csv").write_text("\n".join([header, "," * header.count(","), *rows]))
    report = run_cli("outliers", "in.csv", "-o", "out.csv", "--contamination", 0.05, "--keep", "island")
    model = LocalOutlierFactor(contamination=0.05)
    is_outlier = model.fit_predict(penguins) == -1
    output = pd.read_csv("out.csv")
    assert output.columns.tolist() == ["island", "outlier_factor", "is_outlier"]
    assert output.island[1:].tolist() == penguins.island.tolist()
    assert_allclose(output.outlier_factor, [np.nan, *-model.negative_outlier_factor_])
    assert output.is_outlier[1:].tolist() == is_outlier.tolist()
    assert f"Found {is_outlier.sum()} outliers" in report


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("impute -o in.csv", "it is also an input"),
        ("impute -o out.knn", "named like a model"),
        ("impute -o out.csv --ignore x,is_outlier,missingindicator_x", "has no feature column"),
        ("impute -o out.csv --indicator", "two columns named 'missingindicator_x'"),
        ("outliers -o out.csv", "only 2 rows can be neighbors"),
        ("outliers -o out.csv -k 1 --keep is_outlier", "two columns of that name"),
        ("outliers -o out.csv -k 1 --contamination 0.9", "contamination must be"),
        ("outliers -o out.csv -k 1 --scale none", "row 2, column 'x': the value is missing"),
    ],
)
def test_invalid_arguments_write_nothing(run_cli, arguments, message):
    Path("in.csv").write_text("x,is_outlier,missingindicator_x\n1.5,0,0\n,1,0\n3,0,1\n")
    command, *flags = arguments.split()
    assert message in run_cli(command, "in.csv", *flags, status=1)
    assert [path.name for path in Path().iterdir()] == ["in.csv"]
