"""Values and layouts as spreadsheets, SQL clients and other locales write them."""

import io
import tarfile
from pathlib import Path

import pandas as pd
import pytest

from knn_fast import KNeighborsClassifier


def format_table(cells, name="v"):
    return f"{name}\ty\n" + "".join(f"{cell}\t{'ab'[index % 2]}\n" for index, cell in enumerate(cells))


@pytest.mark.parametrize(
    ("template", "unit"),
    [
        ("{} años", "años"),
        ("{} кг", "кг"),
        ("{}円", "円"),
        ("kr {}", "kr"),
        ("SEK {}", "SEK"),
        ("₫{}", "₫"),
        ('{}"', '"'),
        ("{} years old", "years old"),
        ("{} L/100km", "L/100km"),
        ("${}/mo", "$/mo"),
    ],
)
def test_unit_is_recognized(fit_text, template, unit):
    assert f"numbers in {unit!r}, 5 to 120" in fit_text(format_table(map(template.format, [5, 120, 40])))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["$1,200.00", "($300.50)", "$ (4.00)", "$5.00", "$6.00"], "numbers in '$', -300.5 to 1200"),
        (["1,20,000", "1,03,50,000", "45,000"], "numbers, 45000 to 10350000"),
        (["2 bedroom flat", "3 bedroom flat", "3 bedroom house"], "3 categories"),
        (["2019Q4", "2020-Q1", "Q3 2020"], "dates, 2019-10-01 to 2020-07-01"),
        (["2019年1月", "2020年12月25日"], "dates, 2019-01-01 to 2020-12-25"),
        (["2019. 01. 11.", "2020. 12. 25."], "dates, 2019-01-11 to 2020-12-25"),
        (["25. 12. 2019", "1. 2. 2020"], "dates, 2019-12-25 to 2020-02-01"),
        (["Mrz-19", "Okt-20"], "dates, 2019-03-01 to 2020-10-01"),
        (["févr.-19", "août-20"], "dates, 2019-02-01 to 2020-08-01"),
        (["11 ene 2019", "3 dic 2020"], "dates, 2019-01-11 to 2020-12-03"),
        (["0 days 04:00:00", "3 days 00:00:00"], "durations"),
    ],
)
def test_column_is_read(fit_text, cells, expected):
    assert expected in fit_text(format_table(cells), "--decimal", ".")


@pytest.mark.parametrize("cells", [["Jan 20", "Mar 21"], ["20-Jan", "21-Mar"]])
def test_month_with_two_digits_is_ambiguous(fit_text, cells):
    assert "could be a month and a year, or a day" in fit_text(format_table(cells), status=1)
    assert "2 categories" in fit_text(format_table(cells), "--categorical", "v")


def test_two_digit_year_first_needs_date_order(fit_text, predict_text):
    content = format_table(f"{23 + day % 2}-03-{day:02}" for day in range(1, 29, 3))
    assert "--date-order ymd" in fit_text(content, status=1)
    assert "dates, 2023-03-04 to 2024-03-25" in fit_text(content, "--date-order", "ymd")
    assert predict_text("v\n24-03-28\n23-03-28\n") == ["a", "b"]
    assert "--date-order dmy" in predict_text("v\n01/02/2024\n", status=1)


@pytest.mark.parametrize("name", ["order_no", "Invoice Number", "InvoiceNo", "Case #", "CUSTOMERID", "Kundennummer"])
def test_serial_number_is_ignored(fit_text, name):
    rows = "".join(f"{1000 + 7 * index},{1000 + 7 * index},{index // 10}\n" for index in range(20))
    report = " ".join(fit_text(f"{name},amount paid,y\n{rows}").split())
    assert f"{name} ignored: identifier" in report
    assert "amount paid numbers" in report


@pytest.mark.parametrize(
    "content",
    [
        "| x | c | y |\n|:---|---|---:|\n| 1.5 | u | a |\n| 2.5 | v | b |\n",
        " x | c | y\n---+---+---\n1.5 | u | a\n2.5 | v | b\n",
        "x\t\tc\ty\n1.5\t\tu\ta\n2.5\tv\t\tb\n",
        "x,c,y\n1.5,u,a\nX,C,Y\n2.5,v,b\n",
    ],
)
def test_layout_gives_clean_table(fit_text, content):
    report = " ".join(fit_text(content).split())
    assert "from 2 rows" in report
    assert "x numbers, 1.5 to 2.5 c 2 categories: 'u', 'v' y target: 2 categories: 'a', 'b'" in report


def test_aligned_columns_with_decimal_commas(fit_text):
    assert "numbers, 2.5 to 3.5" in fit_text("x    z    y\n1,5  2,5  a\n2,5  3,5  b\n", "--decimal", ",")


def test_header_in_another_column_order_is_rejected(fit_text):
    assert "header in another column order: 'y', 'c'" in fit_text("c,y\nu,a\nu,a\ny,c\nb,v\n", status=1)


def test_integer_row_equal_to_default_header_is_data(fit_text):
    assert "from 3 rows" in fit_text("0,1\n1,0\n0,1\n1,1\n", target="1")
    assert "from 2 rows" in fit_text("0,1\n1.5,0\n0,1\n2.5,1\n", target="1")


@pytest.mark.parametrize("command", ["impute", "outliers"])
def test_data_row_is_not_a_header_without_target(run_cli, command):
    Path("in.csv").write_text("4.9,3.1,a\n3.0,3.6,a\n6.3,2.9,b\n5.0,1.0,b\n")
    arguments = command, "in.csv", "-k", 1, "-o", "out.csv"
    assert "line 1, '4.9,3.1,a', looks like data" in run_cli(*arguments, status=1)
    assert "Read 4 rows" in run_cli(*arguments, "--no-header")


def test_r_column_name_matches(fit_text, predict_text):
    fit_text("bill length,y\n1,a\n5,b\n")
    assert predict_text("bill.length\n5\n") == ["b"]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"<html><table>", "HTML or XML"),
        (b'<?xml version="1.0"?>', "HTML or XML"),
        (b"\x93NUMPY\x01\x00", "a NumPy array"),
        (b"SQLite format 3\x00", "an SQLite database"),
        (b"version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"),
    ],
)
def test_other_format_is_named(fit_text, content, expected):
    assert f"it is {expected}" in fit_text(content, status=1)


def test_tar_archive_is_named(fit_text):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("train.csv"))
    assert "it is a tar archive" in fit_text(buffer.getvalue(), status=1)


@pytest.mark.parametrize("label", ["Gesamt", "All", ""])
def test_total_row_is_rejected_under_any_label(fit_text, label):
    rows = "c,x,y\nu,1,10.5\nv,2,20.5\nw,4,5\nu,3,4\n"
    assert "row 5: it holds the totals" in fit_text(f"{rows}{label},10,40\n", status=1)
    assert "from 5 rows" in fit_text(f"{rows}{label},10,7\n")


def test_model_fitted_in_python_resolves_century_by_training_range(predict_text):
    X = pd.DataFrame({"born": pd.to_datetime(["1955-03-25", "2001-03-25"])})
    KNeighborsClassifier(1).fit(X, ["a", "b"]).save("m")
    assert predict_text("born\n25/03/55\n25/03/01\n") == ["a", "b"]
