"""Variants of a file give the library's results on the clean table, or an error that names the cause."""

import gzip
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

import knn_fast


def insert_below_header(text, line):
    return text.replace("\n", f"\n{line}\n", 1)


def map_lines(transform):
    return lambda text: "".join(transform(line) + "\n" for line in text.splitlines())


def to_decimal_commas(text):
    return text.replace(",", ";").replace(".", ",")


def add_row_names(text, template):
    header, *lines = text.splitlines(keepends=True)
    return header + "".join(template.format(number) + line for number, line in enumerate(lines, 1))


VARIANTS = {
    "clean": (str,),
    "semicolons": (lambda text: text.replace(",", ";"),),
    "tabs": (lambda text: text.replace(",", "\t"),),
    "byte-order mark": (lambda text: "\ufeff" + text,),
    "windows": (lambda text: text.replace("\n", "\r\n"),),
    "mixed line ends": (lambda text: text.replace("\n", "\r\n", 100),),
    "title": (lambda text: "Penguins, all of them\n\n" + text,),
    "title that names the target": (lambda text: "species,,,,,,,\n,,,,,,,\n" + text,),
    "title with commas over semicolons": (lambda text: "Penguins, 2007, 2009\n" + text.replace(",", ";"),),
    "blank rows": (lambda text: insert_below_header(text, "\n   ") + "\n ,,,,,,,\n\n",),
    "n/a": (lambda text: text.replace("NA", "n/a"),),
    "empty cells": (lambda text: text.replace("NA", ""),),
    "custom null token": (lambda text: text.replace("NA", "-999.0", 2).replace("NA", "-999"), "--missing=-999"),
    "spaces": (lambda text: text.replace(",", " , "),),
    "quotes": (map_lines(lambda line: ",".join(f'"{cell}"' for cell in line.split(","))),),
    "reordered": (map_lines(lambda line: ",".join(line.split(",")[::-1])),),
    "unnamed columns": (map_lines(lambda line: f",{line},"),),
    "extra column of long text": (lambda text: re.sub(r"(\d)\n", '\\1,"a,\nb"\n', text).replace("year", "year,"),),
    "names as words": (lambda text: text.replace("bill_length_mm", "Bill Length MM").replace("species", "SPECIES"),),
    "categories in capitals": (lambda text: text.replace("Biscoe", "BISCOE", 9).replace("female", "Female", 9),),
    "decimal commas": (to_decimal_commas, "--decimal", ","),
    "thousands": (lambda text: re.sub(r";([3-6])(\d\d\d);", r";\1.\2;", to_decimal_commas(text)), "--decimal", ","),
    "english thousands": (lambda text: re.sub(r",([3-6])(\d\d\d),", r',"\1,\2",', text), "--decimal", "."),
    "units": (lambda text: insert_below_header(text, ",,mm,mm,mm,g,,"), "--skip-rows", "1"),
    "tab by name": (lambda text: text.replace(",", "\t"), "--delimiter", "tab"),
    "null token with a comma": (
        lambda text: re.sub(r"NA", "-9,9", to_decimal_commas(text)),
        "--decimal",
        ",",
        "--missing=-9,9",
    ),
    "other delimiter": (lambda text: text.replace(",", "~"), "--delimiter", "~"),
    "long delimiter": (lambda text: text.replace(",", "::"), "--delimiter", "::"),
    "non-ascii delimiter": (lambda text: text.replace(",", "§"), "--delimiter", "§"),
    "aligned": (map_lines(lambda line: "".join(f"{cell:>20}" for cell in line.split(","))),),
    "row names": (lambda text: add_row_names(text, '"{}",'),),
    "unquoted row names": (lambda text: add_row_names(text, "{},"),),
    "row names and spaces": (lambda text: add_row_names(text, '"r{}",').replace(",", " "),),
    "delimiter after header": (lambda text: text.replace("year", "year,"),),
    "delimiter after rows": (lambda text: re.sub(r"(\d)\n", "\\1,\n", text),),
    "padded quotes": (map_lines(lambda line: " , ".join(f'"{cell}"' for cell in line.split(","))),),
    "carriage returns": (lambda text: text.replace("\n", "\r"),),
    "repeated header": (lambda text: text.replace("\nGentoo", f"\n\ufeff{text.split()[0]}\nGentoo", 1),),
    "unit suffix": (lambda text: re.sub(r"(\.\d),", r"\1 mm,", text),),
    "currency prefix": (lambda text: re.sub(r",(\d{4}),", r",$\1,", text),),
    "cp1252": (lambda text: f"2007\u20132009\n{text}".encode("cp1252"), "--encoding", "cp1252"),
    "latin-1": (lambda text: f"Île\n{text}".encode("latin-1"), "--encoding", "latin-1"),
    "utf-16": (lambda text: text.encode("utf-16"), "--encoding", "utf-16"),
}


def write_file(path, content):
    Path(path).write_bytes(content if isinstance(content, bytes) else content.encode())


def assert_same_results(run_cli, model, model_file, penguins, path, *flags):
    distances, row_ids = model.kneighbors(penguins)
    run_cli("fit", path, "--target", "species", "-k", 5, "-o", "fitted.knn", *flags)
    # In another order the columns are summed in that order, which may move the last bit.
    fitted = knn_fast.load("fitted.knn")
    queries = penguins.assign(**{"Bill Length MM": penguins.bill_length_mm})
    np.testing.assert_allclose(fitted.kneighbors(queries)[0], distances, rtol=1e-15)
    assert "unseen" not in run_cli("predict", model_file, path, "-o", "out.parquet", "--neighbors", *flags)
    result = pd.read_parquet("out.parquet")
    assert_array_equal(result.prediction, model.predict(penguins))
    assert_array_equal(result.filter(like="distance"), distances)
    assert_array_equal(result.filter(like="neighbor"), row_ids)


@pytest.mark.parametrize("variant", VARIANTS)
def test_csv_variant_matches_clean_file(run_cli, model, model_file, penguins, penguins_csv, variant):
    transform, *flags = VARIANTS[variant]
    write_file("in.csv", transform(penguins_csv.read_text()))
    assert_same_results(run_cli, model, model_file, penguins, "in.csv", *flags)


@pytest.mark.parametrize("name", ["in.parquet", "IN.CSV.GZ", "in.csv.zst", "it's [1]*/year=1/in.csv"])
def test_format_and_path_match_clean_file(run_cli, model, model_file, penguins, penguins_csv, name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    text = penguins_csv.read_bytes()
    if name.endswith("parquet"):
        penguins.to_parquet(name)
    else:
        contents = {"GZ": gzip.compress(text), "zst": pa.compress(text, "zstd", asbytes=True), "csv": text}
        write_file(name, contents[name.rpartition(".")[2]])
    assert_same_results(run_cli, model, model_file, penguins, name)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (to_decimal_commas, r"row 1, column 'bill_length_mm': '39,1' has a comma. Pass --decimal ,"),
        (VARIANTS["units"][0], r"row 1, column 'bill_length_mm': 'mm' .*--skip-rows 1"),
        (VARIANTS["latin-1"][0], "not UTF-8.*--encoding"),
        (VARIANTS["utf-16"][0], "not UTF-8.*--encoding"),
        (lambda text: text.replace("3775,female,2009", "37OO,female,2009"), r"row \d+, column 'body_mass_g': '37OO'"),
        (lambda text: text.replace("39.1", "inf"), "row 1, column 'bill_length_mm': 'inf' is not a finite number"),
        (lambda text: text.replace("39.1", "39.1 mm", 1), "'39.1 mm' is not a finite number"),
        (lambda text: text + "Adelie,Dream,39", "line 346\\): it has 3 cells"),
        (lambda text: text + "Adelie,Dream,39,1,18,181,3750,male,2007\n", "line 346\\): it has 9 cells"),
        (lambda text: text.replace("\n", "\r\n", 9) + "Adelie,Dream,39,1,18,181,3750,male,2007\n", "it has 9 cells"),
        (lambda text: text.replace(".", ","), r"row 1 \(line 2\): it has 10 cells, but the header has 8"),
        (lambda text: text.replace(",2009\n", ',"2009\n', 1), "quote is never closed"),
        (lambda text: text.replace("year", "sex"), "2 columns named 'sex'|no column 'year'"),
        (lambda text: "", "is empty"),
        (
            lambda text: re.sub(r",([3-6])(\d\d\d),", r",\1.\2,", text.replace("3800", "950")),
            "row 1, column 'body_mass_g': '3.750' has a point that may group thousands. Pass --decimal",
        ),
    ],
)
def test_invalid_file_names_the_cause(run_cli, model_file, penguins_csv, transform, message):
    write_file("in.csv", transform(penguins_csv.read_text()))
    assert re.search(message, run_cli("fit", "in.csv", "--target", "species", "-o", "out", status=1))
    assert re.search(message, run_cli("predict", model_file, "in.csv", "-o", "out", status=1))
    assert [path.name for path in Path().iterdir()] == ["in.csv"]


def test_wide_file_reports_first_invalid_cell(run_cli):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.choice([np.nan, 0, 0.1, 1234.5], (30, 100))).add_prefix("p")
    model = knn_fast.KNeighborsRegressor(scale="minmax").fit(table, rng.random(30))
    model.save("m")
    cells = table.map(lambda number: f"{number:,}").replace("nan", "n/a")
    cells.to_csv("in.csv", index=False)
    run_cli("predict", "m", "in.csv", "-o", "out.parquet", "--decimal", ".")
    assert_array_equal(pd.read_parquet("out.parquet").prediction, model.predict(table))
    cells.iloc[20, 3] = cells.iloc[9, 70] = "1O"
    cells.to_csv("in.csv", index=False)
    assert "row 10, column 'p70': '1O'" in run_cli(
        "predict", "m", "in.csv", "-o", "out.csv", "--decimal", ".", status=1
    )


@pytest.mark.parametrize("dates", [pa.array([0, 1 - 2**31], pa.date32()), pa.array([0, 2**63 - 1], pa.timestamp("us"))])
def test_infinite_date_is_rejected(run_cli, dates):
    pq.write_table(pa.table({"d": dates, "y": [1, 1]}), "in.parquet")
    assert "row 2, column 'd': 'infinity' is not" in run_cli("fit", "in.parquet", "--target", "y", "-o", "m", status=1)


DATE_TABLE = pd.DataFrame(
    {"when": pd.to_datetime(["2024-02-01 13:05", "2024-12-25 00:00", "2023-03-04 09:30"]), "y": list("abc")}
)


@pytest.mark.parametrize(
    "date_format",
    [
        "%Y-%m-%d %H:%M:%S",
        "%Y-%m-%dT%H:%M:%SZ",
        "%Y-%m-%d %I:%M %p",
        "%Y/%m/%d %H:%M",
        "%d.%m.%Y %H:%M",
        "%m/%d/%y %I:%M %p",
        "%d-%b-%Y %H:%M",
        "%A, %B %d, %Y %H:%M",
        "zoned",
    ],
)
def test_date_format_matches_timestamps(run_cli, date_format):
    if date_format == "zoned":
        text = (DATE_TABLE.when + pd.Timedelta(hours=2)).dt.strftime("%Y-%m-%dT%H:%M:%S+02:00")
    else:
        text = DATE_TABLE.when.dt.strftime(date_format)
    DATE_TABLE.assign(when=text).to_csv("in.csv", index=False)
    assert "dates, 2023-03-04 09:30:00 to 2024-12-25" in run_cli("fit", "in.csv", "--target", "y", "-k", 1, "-o", "m")
    assert not knn_fast.load("m").kneighbors(DATE_TABLE)[0].any()
    run_cli("predict", "m", "in.csv", "-o", "out.csv", "--neighbors")
    assert not pd.read_csv("out.csv").distance_1.any()


def test_day_and_month_are_never_guessed(run_cli):
    write_file("train.csv", "when,y\n2024-02-01,february\n2024-01-02,january\n")
    run_cli("fit", "train.csv", "--target", "y", "-k", 1, "-o", "m")
    write_file("in.csv", "when\n01/02/2024\n")
    output = run_cli("predict", "m", "in.csv", "-o", "out.csv", status=1)
    assert "'01/02/2024' could have the day or the month first. Pass --date-order" in output
    for order, month in [("dmy", "february"), ("mdy", "january")]:
        run_cli("predict", "m", "in.csv", "-o", "out.csv", "--date-order", order)
        assert pd.read_csv("out.csv").prediction.tolist() == [month]
    write_file("in.csv", "when\n25/12/2024\n12/25/2024\n")
    assert "row 2" in run_cli("predict", "m", "in.csv", "-o", "out.csv", status=1)


def test_typed_parquet_and_its_csv_give_same_distances(run_cli):
    table = pd.DataFrame(
        {
            "flag": [True, False, True],
            "clock": DATE_TABLE.when.dt.time,
            "day": DATE_TABLE.when.dt.date,
            "zoned": DATE_TABLE.when.dt.tz_localize("Asia/Tokyo"),
            "y": [0.5, 1.5, 2.5],
        }
    )
    table.to_parquet("in.parquet")
    table.to_csv("in.csv", index=False)
    run_cli("fit", "in.parquet", "--target", "y", "-k", 3, "-o", "m")
    expected = (
        knn_fast.KNeighborsRegressor(3, scale="minmax").fit(table.drop(columns="y"), table.y).kneighbors(table)[0]
    )
    for name in ("in.parquet", "in.csv"):
        run_cli("predict", "m", name, "-o", "out.parquet", "--neighbors")
        assert_array_equal(pd.read_parquet("out.parquet").filter(like="distance"), expected)
