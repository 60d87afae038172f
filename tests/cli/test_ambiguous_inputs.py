"""Inputs that resemble another type or layout: each gives the right values, or an error that names the flag."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

import knn_fast
from knn_fast.cli.io.options import InputOptions
from knn_fast.cli.io.parquet_reader import ParquetReader

MONTH_RANGE = "dates, 2019-10-01 to 2020-01-01"
SIZES = ["small", "medium", "large", "huge"]


def format_table(cells):
    return "x,y\n" + "".join(f"{cell},{'ab'[index % 2]}\n" for index, cell in enumerate(cells))


@pytest.mark.parametrize(
    "cells", [["10.2019", "01.2020"], ["10.2019", "1.2020"], ["2019.10", "2020.01"], [" 10.2019", "01.2020", "NA"]]
)
def test_dotted_months_are_dates(fit_text, predict_text, cells):
    assert MONTH_RANGE in fit_text(format_table(cells))
    assert predict_text("x\n12.2019\n09.2019\n") == ["b", "a"]


@pytest.mark.parametrize(
    ("cells", "flags"),
    [(["10.2019", "10.2034"], []), (["10.2019", "3.5", "7.25"], []), (["10.2019", "1.2020"], ["--decimal", "."])],
)
def test_numbers_that_resemble_months_stay_numbers(fit_text, cells, flags):
    assert "numbers, " in fit_text(format_table(cells), *flags)


@pytest.mark.parametrize("cells", [["10.2019", "10.2020"], ["2019.10", "2019.11", "2019.12"]])
def test_consecutive_months_or_numbers_need_a_flag(fit_text, cells):
    assert "could be a month or a number" in fit_text(format_table(cells), status=1)
    assert "numbers, " in fit_text(format_table(cells), "--decimal", ".")
    assert "dates, 2019-10-01 to " in fit_text(format_table(cells), "--date-order", "dmy")


@pytest.mark.parametrize(
    ("cells", "flags"),
    [
        (["10/19", "01/20"], ["--century-start", 2000]),
        (["10/19", "1/20"], ["--century-start", 2000]),
        (["19/10", "20/01", "20/01"], ["--date-order", "ymd"]),
    ],
)
def test_months_with_short_years_need_a_flag(fit_text, predict_text, cells, flags):
    output = fit_text(format_table(cells), status=1)
    assert flags[0] in output
    assert "--categorical" in output
    assert MONTH_RANGE in fit_text(format_table(cells), *flags)
    assert predict_text(f"x\n{cells[0]}\n") == ["a"]


@pytest.mark.parametrize("cells", [["7/10", "8/10", "10/10"], ["10-19", "20-29"], ["1/2", "3/4"]])
def test_ratings_and_ranges_are_not_months(fit_text, cells):
    assert f"x  {len(cells)} categories" in fit_text(format_table(cells))


@pytest.mark.parametrize(
    "pattern", ["%c", "%a %b %d %H:%M:%S UTC %Y", "%a %b %d %H:%M:%S +0000 %Y", "%c +0000", "%d/%b/%Y:%H:%M:%S +0000"]
)
def test_ctime_strings_are_dates(fit_text, pattern):
    times = pd.date_range("2019-01-07 13:14:18", periods=25)
    assert "dates, 2019-01-07 13:14:18 to 2019-01-31 13:14:18" in fit_text(format_table(times.strftime(pattern)))


@pytest.mark.parametrize("frequency", ["Y", "Y-JUN", "Q", "Q-MAR", "M", "2M", "W", "W-WED", "D", "h", "min", "s"])
def test_parquet_period_is_its_start(tmp_path, frequency):
    periods = pd.Series(pd.PeriodIndex(["1965-03-17 05:06:07", None, "2019-11-02"], freq=frequency))
    periods.to_frame("x").to_parquet(tmp_path / "train.parquet")
    [batch] = ParquetReader(InputOptions(tmp_path / "train.parquet")).read_batches([0])
    np.testing.assert_array_equal(batch.columns[0].to_numpy(zero_copy_only=False), periods.dt.start_time)


def test_parquet_periods_are_dates_without_pandas_types(tmp_path):
    frame = pd.DataFrame({"x": pd.period_range("2019-01", periods=24, freq="M"), "z": 1, "y": ["a", "b"] * 12})
    frame.to_parquet(tmp_path / "train.parquet")
    command = [sys.executable, "-m", "knn_fast", "fit", "train.parquet", "--target", "y", "-k", "1", "-o", "m"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "dates, 2019-01-01 to 2020-12-01" in result.stdout + result.stderr


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_ordered_parquet_categories_keep_their_order(run_cli, predict_text, library):
    cells, labels = ["huge", "small", "huge", "small"], ["b", "a", "b", "a"]
    if library == "pandas":
        frame = pd.DataFrame({"x": pd.Categorical(cells, SIZES, ordered=True), "y": labels})
        frame.to_parquet("train.parquet", row_group_size=3)
    else:
        pl.DataFrame({"x": pl.Series(cells, dtype=pl.Enum(SIZES)), "y": labels}).write_parquet("train.parquet")
    command = ["fit", "train.parquet", "--target", "y", "-k", 1, "-o", "m"]
    assert "ordered categories: 'small', 'medium', 'large', 'huge'" in run_cli(*command)
    assert predict_text("x\nmedium\nLarge\n") == ["a", "b"]
    assert "x  2 categories" in run_cli(*command, "--categorical", "x")


def test_ordered_parquet_categories_are_imputed_and_compared(run_cli, predict_text):
    sizes = pd.Categorical(["small", "large", None, "huge"], SIZES, ordered=True)
    pd.DataFrame({"x": sizes, "z": [1.5, 5.5, 5.6, 9.5], "y": list("abbc")}).to_parquet("train.parquet")
    run_cli("impute", "train.parquet", "-k", 1, "-o", "filled.csv")
    assert pd.read_csv("filled.csv").x.tolist() == ["small", "large", "large", "huge"]
    run_cli("fit", "train.parquet", "--target", "y", "-k", 1, "-o", "m", "--require-earlier", "x")
    assert predict_text("x,z\nmedium,9.5\nhuge,9.5\n") == ["a", "b"]


def test_conflicting_category_orders_are_rejected(run_cli):
    Path("parts").mkdir()
    for index, categories in enumerate([SIZES, SIZES[::-1]]):
        frame = pd.DataFrame({"x": pd.Categorical(SIZES, categories, ordered=True), "y": list("aabb")})
        frame.to_parquet(f"parts/{index}.parquet")
    command = ["fit", "parts", "--target", "y", "-k", 1, "-o", "m"]
    assert "--categorical" in run_cli(*command, status=1)
    assert "4 categories" in run_cli(*command, "--categorical", "x")


@pytest.mark.parametrize(
    "content",
    [
        "city       x  y\nNew York   1  a\nSan Jose   2  b\n",
        "    city  x  y\nNew York  1  a\nSan Jose  2  b\n",
        "city       x  y\nNew York   1  a\nSan Jose   2  b\nRome       3  c\n",
    ],
)
def test_aligned_cell_may_have_two_words(fit_text, predict_text, content):
    assert "'New York'" in fit_text(content)
    assert predict_text(content)[:2] == predict_text("city,x\nNew York,1\nSan Jose,2\n") == ["a", "b"]


def test_aligned_cell_may_end_in_a_number(fit_text):
    assert "'Apollo 11', 'Gemini 4'" in fit_text("name       x  y\nApollo 11  1  a\nGemini 4   2  b\n")


def test_two_words_or_row_name_needs_a_flag(fit_text):
    content = "city x y\nNew York 1 a\nSan Jose 2 b\n"
    assert "--delimiter whitespace" in fit_text(content, status=1)
    assert "'Jose', 'York'" in fit_text(content, "--delimiter", "whitespace")


@pytest.mark.parametrize("index", [[0, 1], [4, 9], ["first", "second"]])
def test_aligned_row_names_are_not_part_of_a_cell(fit_text, index):
    frame = pd.DataFrame({"city": ["Rome", "Oslo"], "x": [1, 2], "y": ["a", "b"]}, index)
    assert "'Oslo', 'Rome'" in fit_text(frame.to_string())
    assert knn_fast.load("m").feature_names_in_.tolist() == ["city", "x"]


@pytest.mark.parametrize(
    ("content", "target"),
    [
        ("red,big,yes\nblue,small,no\ngreen,tiny,maybe\n", "no"),
        ("red,,yes\nblue,small,no\ngreen,tiny,maybe\n", "no"),
        ("red,big,yes\nblue,small,no\ngreen,tiny,yes\n", "yes"),
        ("red,big,maybe\nred,small,no\ngreen,tiny,yes\n", "maybe"),
        ("red,big,yes\nblue,small,no\ngreen,tiny,maybe\n", "3"),
    ],
)
def test_small_text_file_without_header_loses_no_row(fit_text, content, target):
    assert "--no-header" in fit_text(content, target=target, status=1)
    assert "from 3 rows" in fit_text(content, "--no-header", target=3)


def test_text_file_without_header_or_target_loses_no_row(run_cli):
    rows = [f"first{index // 2},last{index // 3},{SIZES[index % 4]}\n" for index in range(60)]
    Path("in.csv").write_text("".join(["Ann,Lee,small\n", *rows]))
    assert "--no-header" in run_cli("outliers", "in.csv", "-o", "out.csv", status=1)
    run_cli("outliers", "in.csv", "-o", "out.csv", "--no-header")
    assert len(pd.read_csv("out.csv")) == len(rows) + 1


def test_title_above_text_file_is_skipped(fit_text):
    assert "from 2 rows" in fit_text("Survey,,\ncolor,size,y\nred,big,yes\nblue,small,no\n")
