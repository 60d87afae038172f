"""Headers, quotes, empty records, corrupt files and Parquet schemas."""

import csv
import gzip
import io
from compression import zstd
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import knn_fast
from knn_fast.cli.io import csv_reader
from knn_fast.cli.io.options import InputOptions

CLEAN = "x,z,y\n1,10,a\n2,10,a\n8,20,b\n"
HEADERLESS = "4.9,3.1,a\n3.0,3.6,a\n6.3,2.9,b\n"


def read_predictions():
    return pd.read_csv("out.csv").prediction.tolist()


@pytest.mark.parametrize(
    ("content", "target"),
    [
        (HEADERLESS, "3"),
        (HEADERLESS, "a"),
        (HEADERLESS, "b"),
        ("1,2,3\n4,5,6\n7,8,9\n", "3"),
        ("red,big,yes\nred,small,no\nblue,big,yes\nblue,small,no\n", "yes"),
        ("red,big,yes\nred,small,no\nblue,big,yes\nblue,small,no\n", "no"),
    ],
)
def test_data_row_is_never_a_header(fit_text, content, target):
    assert "--no-header" in fit_text(content, target=target, status=1)


@pytest.mark.parametrize(
    ("content", "target", "flags"),
    [
        ("0,1,2\n5,1,0\n7,3,1\n", "2", []),
        ("2019,2020,2021\n5,1,0\n7,3,1\n", "2021", []),
        ("400.5,401.5,class\n5,1,a\n7,3,b\n", "class", []),
        ("color,y\nred,y\nblue,n\n", "y", []),
        ("10,20,30\n5,1,0\n7,3,1\n", "30", ["--header-line", 1]),
    ],
)
def test_header_may_resemble_data(fit_text, content, target, flags):
    assert "from 2 rows" in fit_text(content, *flags, target=target)


@pytest.mark.parametrize("delimiter", [",", ";", "\t", "  "])
def test_no_header_numbers_columns_from_one(fit_text, predict_text, delimiter):
    content = "a,1,5\na,2,5\nb,9,6\n".replace(",", delimiter)
    assert "from 3 rows" in fit_text(content, "--no-header", target=1)
    assert knn_fast.load("m").feature_names_in_.tolist() == ["2", "3"]
    assert predict_text(content) == ["a", "a", "b"]
    assert predict_text("9,6\n1,5\n") == ["b", "a"]
    assert predict_text("p,q\n9,6\n", "--header-line", 1) == ["b"]
    assert "It has 1" in predict_text("9\n", status=1)


def test_headerless_queries_follow_training_columns(fit_text, predict_text):
    fit_text(CLEAN)
    assert predict_text("8,20\n1,10\n", "--no-header") == ["b", "a"]
    assert "--no-header" in predict_text("8,20\n1,10\n", status=1)


@pytest.mark.parametrize(
    "content",
    ["x    z   y\n1   10   a\n2 10\ta\n 8   20   b \n", '"x" "z" "y"\n"1" 1 10 "a"\n"2" 2 10 "a"\n"5" 8 20 "b"\n'],
)
def test_whitespace_delimiter_is_detected(fit_text, predict_text, content):
    fit_text(content)
    assert predict_text(CLEAN) == predict_text(content) == ["a", "a", "b"]


@pytest.mark.parametrize("content", ["x,y\n1,5,a\n7,5,b\n", "id,x,y\n1,2,5,a\n2,3,5,b\n"])
def test_decimal_comma_is_not_taken_for_row_names(fit_text, content):
    assert "but the header has" in fit_text(content, status=1)


@pytest.mark.parametrize("last_cell", ['12"', "12"])
def test_stray_quote_does_not_merge_rows(fit_text, last_cell):
    notes = ["p", '"open', "q", "r", last_cell, "s"]
    content = "x\tnote\ty\n" + "".join(f"{index}\t{note}\ta\n" for index, note in enumerate(notes))
    output = fit_text(content, status=1)
    assert "row 2 (line 3)" in output
    assert "--quoting none" in output
    assert "from 6 rows" in fit_text(content, "--quoting", "none")


def test_quoting_double_accepts_cell_that_resembles_rows(fit_text):
    content = 'y,note\na,"one\ntwo, three"\nb,four\n'
    assert "--quoting double" in fit_text(content, status=1)
    assert "from 2 rows" in fit_text(content, "--quoting", "double")


def test_backslash_escapes_need_a_flag(fit_text):
    content = 'x,y\n1,"say \\"hi\\", C:\\\\"\n\\N,b\n'
    assert "--quoting backslash" in fit_text(content, status=1)
    assert "1 missing" in fit_text(content, "--quoting", "backslash")
    assert knn_fast.load("m").classes_.tolist() == ["b", 'say "hi", C:\\']


def test_repeated_header_is_not_a_class(fit_text):
    assert "from 3 rows" in fit_text("color,y\nred,a\nblue,b\ncolor,y\nred,a\n")
    assert knn_fast.load("m").classes_.tolist() == ["a", "b"]


@pytest.mark.parametrize("block_length", [1, 1 << 20])
def test_empty_record_gives_empty_prediction(fit_text, predict_text, monkeypatch, block_length):
    monkeypatch.setattr(csv_reader, "_MAX_BLOCK_LENGTH", block_length)
    assert "from 3 rows\n" in fit_text(CLEAN.replace("\n2", "\n,,\n2"), "--scale", "none")
    assert predict_text("x,z\n,\n1,10\n\n , \n,\n8,20\n,\n,\n", "--proba") == ["", "a", "", "", "b"]
    assert "row 3, column 'z'" in predict_text("x,z\n1,10\n,\n8,2O\n", status=1)
    fit_text("x,y\n1,a\n9,b\n")
    assert predict_text('x\n1\n""\n\n9\n\n') == ["a", "", "", "b"]


@pytest.mark.parametrize("block_length", [1, 40, 1 << 20])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_blocks_give_the_cells_that_were_written(tmp_path, monkeypatch, block_length, quoting):
    monkeypatch.setattr(csv_reader, "_MAX_BLOCK_LENGTH", block_length)
    cells = ["a", "é", "b,c", 'd"e', '"', "f\ng", "\n\nh", "", "1.5"]
    rows = [["k", *row] for row in np.random.default_rng(0).choice(cells, (200, 3)).tolist()]
    text = io.StringIO()
    csv.writer(text, quoting=quoting).writerows([list("pqrs"), *rows])
    (tmp_path / "in.csv").write_bytes(text.getvalue().encode())
    reader = csv_reader.CsvReader(InputOptions(tmp_path / "in.csv"), ["p"])
    actual = []
    for batch in reader.read_batches(range(4)):
        actual += map(list, zip(*(column.to_pylist() for column in batch.columns), strict=True))
    assert actual == rows


def test_corrupt_archives_are_rejected(run_cli, fit_text):
    fit_text("x,y\n1,a\n9,b\n")
    content = ("x\n" + "".join(f"{value:.6f}\n" for value in np.random.default_rng(0).random(50_000))).encode()
    archives = {
        "short.csv.zst": zstd.compress(content)[:-1000],
        "short.csv.gz": gzip.compress(content)[:-1000],
        "changed.csv.gz": gzip.compress(content, compresslevel=0).replace(b"\n0.", b"\n9.", 1),
    }
    for name, archive in archives.items():
        Path(name).write_bytes(archive)
        assert f"{name} is truncated or corrupt" in run_cli("predict", "m", name, "-o", "out.csv", status=1)
    assert not Path("out.csv").exists()


def test_long_line_is_read(fit_text, predict_text):
    fit_text("x,y\n1,a\n9,b\n")
    assert predict_text("id,x\n" + "b,9\n" * 500 + "a" * 9_000_000 + ",1\nb,9\n") == ["b"] * 500 + ["a", "b"]


@pytest.mark.parametrize(
    ("content", "format_name"),
    [
        ("% iris\n@RELATION iris\n@attribute x numeric\n@attribute y {a,b}\n@data\n1,a\n", "ARFF"),
        ("+1 1:0.5 3:1\n-1 2:1e-3\n", "LIBSVM"),
        (b"PK\x03\x04\x14\x00\xff", "xlsx"),
        ('[{"x": 1, "y": 2}]', "JSON"),
        (gzip.compress(CLEAN.encode()), "gzip"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isalpha() else "",
)
def test_other_formats_are_named(fit_text, content, format_name):
    assert format_name in fit_text(content, status=1)


def test_encoding_flag_takes_any_codec(fit_text):
    content = "x,y\n1,a\u2013b\n"
    assert "train.csv: the text is not UTF-8" in fit_text(content.encode("cp1252"), status=1)
    assert "--encoding" in fit_text("x,y\n1,a\n".encode("utf-16-le"), status=1)
    for encoding in ("cp1252", "mac-roman", "utf-32"):
        fit_text(content.encode(encoding), "--encoding", encoding)
        assert knn_fast.load("m").classes_.tolist() == ["a\u2013b"]
    with pytest.raises(SystemExit):
        fit_text(content, "--encoding", "base64")


def test_path_is_not_a_pattern(run_cli, fit_text):
    fit_text("x,y\n1,a\n9,b\n")
    Path("q").mkdir()
    Path("q/[1].csv").write_text("x\n9\n")
    Path("q\\[1].csv").write_text("x\n1\n")
    run_cli("predict", "m", "q\\[1].csv", "-o", "out.csv")
    assert read_predictions() == ["a"]


def test_column_names_are_case_sensitive(run_cli):
    table = pa.table({"t": [1.0, 9.0], "T": [9.0, 1.0]})
    pq.write_table(table, "in.parquet")
    knn_fast.KNeighborsClassifier(1).fit(table.select(["T"]), ["a", "A"]).save("m")
    run_cli("predict", "m", "in.parquet", "-o", "out.csv", "--proba")
    assert Path("out.csv").read_text() == "prediction,proba_A,proba_a\na,0.0,1.0\nA,1.0,0.0\n"


def test_duration_unit_comes_from_schema(run_cli, predict_text):
    table = pd.DataFrame({"wait": pd.to_timedelta([1, 2, 8, 9], "D"), "y": list("aabb")})
    table.astype({"wait": "timedelta64[s]"}).to_parquet("train.parquet")
    table.astype({"wait": "timedelta64[ns]"}).to_parquet("in.parquet")
    run_cli("fit", "train.parquet", "--target", "y", "-k", 1, "-o", "m")
    run_cli("predict", "m", "in.parquet", "-o", "out.csv")
    assert read_predictions() == list("aabb")
    assert predict_text("wait\n8 days 01:00:00\n30 hours\n200:00:00\n") == list("bab")
    assert "is not a duration" in predict_text("wait\n86400\n", status=1)


def test_parquet_directory_is_read_in_natural_order(run_cli):
    for index in range(12):
        directory = Path("data.parquet", f"site={'north' if index < 11 else 'south'}")
        directory.mkdir(parents=True, exist_ok=True)
        x = index * 10 if index else 0.5
        pq.write_table(pa.table({"x": [x], "y": [f"c{index}"]}), directory / f"part.{index}.parquet")
    Path("data.parquet/_SUCCESS").touch()
    output = run_cli("fit", "data.parquet", "--target", "y", "-k", 1, "-o", "m")
    assert "2 categories: 'north', 'south'" in output
    run_cli("predict", "m", "data.parquet", "-o", "out.csv", "--keep", "x")
    assert read_predictions() == [f"c{index}" for index in range(12)]
    assert "inside the input" in run_cli("predict", "m", "data.parquet", "-o", "data.parquet/out.csv", status=1)
    pq.write_table(pa.table({"y": ["c"]}), "data.parquet/extra.parquet")
    assert "other columns" in run_cli("predict", "m", "data.parquet", "-o", "out.csv", status=1)
