"""How `fit` types each column, and how `predict` reuses the saved input format."""

import pickle
import re

import numpy as np
import pandas as pd
import pytest

import knn_fast
from knn_fast._estimators.access import get_input_format, set_input_format
from knn_fast._preprocessing.table import read_table
from knn_fast._preprocessing.uninformative_columns import find_uninformative_columns

ROW_COUNT = 100
SORTED_TABLE = pd.DataFrame({"x": np.random.default_rng(0).random(ROW_COUNT), "y": np.repeat(["a", "b"], 50)})
SENTENCES = [f"the parcel number {index} came late" for index in [0, *range(ROW_COUNT - 1)]]


def make_csv(cells):
    """Return a file whose column x holds `cells`, with the classes c0, c1, ..."""
    return "x;y\n" + "".join(f"{cell};c{index}\n" for index, cell in enumerate(cells))


def get_feature_names():
    return knn_fast.load("m").feature_names_in_.tolist()


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("Id", np.arange(ROW_COUNT) * 97, "identifier"),
        ("PassengerId", np.arange(ROW_COUNT) ** 2, "identifier"),
        ("n", np.random.default_rng(0).permutation(ROW_COUNT) + 892, "identifier"),
        ("n", np.arange(ROW_COUNT) * 3 // 2, "identifier"),
        ("Unnamed: 0.1", np.arange(ROW_COUNT) % 7, "identifier"),
        ("code", [f"K{index}" for index in range(ROW_COUNT)], "identifier"),
        ("note", SENTENCES, "free text"),
        ("price", np.arange(ROW_COUNT) * 97, None),
        ("humid", np.arange(ROW_COUNT) * 97, None),
        ("time", np.arange(ROW_COUNT) + 0.5, None),
        ("store_id", np.arange(ROW_COUNT) % 7, None),
        ("answer", SENTENCES[:5] * 20, None),
    ],
)
def test_uninformative_column_is_recognized(name, values, expected):
    table = read_table(SORTED_TABLE[["x"]].assign(**{name: values}))
    assert find_uninformative_columns(table) == ({1: expected} if expected else {})
    assert find_uninformative_columns(table, {1}) == {}


@pytest.mark.parametrize("name", ["Id", "Unnamed: 0.1", "...1", "n"])
def test_identifier_is_ignored_unless_used(fit_text, predict_text, name):
    content = SORTED_TABLE.assign(**{name: range(1, ROW_COUNT + 1)}).to_csv(index=False)
    assert re.search(rf"{re.escape(name)} +ignored: .*--use", fit_text(content))
    assert predict_text(SORTED_TABLE[["x"]].to_csv(index=False)) == SORTED_TABLE.y.tolist()
    fit_text(content, "--use", name)
    assert get_feature_names() == ["x", name]


def test_named_parquet_index_is_ignored(run_cli):
    SORTED_TABLE.set_axis(pd.Index(np.arange(ROW_COUNT) ** 2, name="sample")).to_parquet("in.parquet")
    assert "ignored: a row index" in run_cli("fit", "in.parquet", "--target", "y", "-o", "m")
    assert get_feature_names() == ["x"]


def test_counter_is_kept_as_only_feature(fit_text):
    fit_text(SORTED_TABLE.assign(x=range(ROW_COUNT)).to_csv(index=False))
    assert get_feature_names() == ["x"]


def test_free_text_is_ignored(fit_text):
    table = SORTED_TABLE.assign(note=SENTENCES)
    assert "ignored: free text" in fit_text(table.to_csv(index=False))
    assert get_feature_names() == ["x"]
    output = fit_text(table.drop(columns="x").to_csv(index=False), status=1)
    assert "no feature column beside the target. 'note' is ignored: free text (--use" in output


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["23.4 kmpl", "9 kmpl", "NA"], "numbers in 'kmpl', 9 to 23.4; 1 missing"),
        (["1248 CC", "998 cc"], "numbers in 'CC', 998 to 1248"),
        (["$900", "-$5.5", "$ 1 200", "7"], "numbers in '$', -5.5 to 1200"),
        (["10.5%", "3 %", "0"], "numbers in '%', 0 to 10.5"),
        (["12kg", "7kg"], "numbers in 'kg', 7 to 12"),
        (["2 years", "1 year", "10 years"], "numbers in 'years', 1 to 10"),
        (["1st", "2nd", "3rd"], "3 categories"),
        (["3A", "4A", "3B"], "3 categories"),
        (["A1", "A2"], "2 categories"),
        (["1 Poor", "2 Fair", "3 Good"], "3 categories"),
        (["4WD", "2WD", "FWD"], "3 categories"),
        (["2020-01", "2021-11"], "dates, 2020-01-01 to 2021-11-01"),
        (["Jan-20", "Nov-21"], "dates, 2020-01-01 to 2021-11-01"),
        (["January 2020", "11/2021"], "dates, 2020-01-01 to 2021-11-01"),
        (["2010-11", "2011-12", "2012-13"], "3 categories"),
        (["25/12/68", "25/12/69"], "dates, 1968-12-25 to 1969-12-25"),
        (["25/12/55", "25/12/78", "25/12/01"], "dates, 1955-12-25 to 2001-12-25"),
        (["25/12/1931", "25/12/35"], "dates, 1931-12-25 to 1935-12-25"),
        (["9:30", "12:05 AM", "1:00 pm"], "times of day, 00:05:00 to 13:00:00"),
    ],
)
def test_column_type_and_range(fit_text, predict_text, cells, expected):
    assert expected in fit_text(make_csv(cells))
    assert predict_text(make_csv(cells[:2])) == ["c0", "c1"]


@pytest.mark.parametrize(
    ("cells", "unit"),
    [
        (["23.4 kmpl", "19 kmpl", "26.6 km/kg"], "km/kg"),
        (["$5", "$7", "€6"], "€"),
        (["5kg", "7kg", "6lb"], "lb"),
        (["5 mW", "7 mW", "6 MW"], "MW"),
        (["500K", "700K", "2M"], "M"),
        (["5%", "7%", "0.06"], "%"),
    ],
)
def test_mixed_units_need_a_flag(fit_text, predict_text, cells, unit):
    output = fit_text(make_csv(cells), status=1)
    assert "row 3, column 'x'" in output
    assert f"--strip-unit {unit!r}" in output
    fit_text(make_csv(cells), "--strip-unit", unit)
    assert predict_text(make_csv(cells)) == ["c0", "c1", "c2"]


def test_queries_must_have_the_training_unit(fit_text, predict_text):
    fit_text(make_csv(["5 kg", "70 kg"]))
    assert predict_text("x\n60\n6kg\n") == ["c1", "c0"]
    assert "is not in the column's unit, 'kg'" in predict_text("x\n60 lb\n", status=1)
    fit_text(make_csv([0.1, 0.9]))
    assert "--strip-unit '%'" in predict_text("x\n10%\n", status=1)


@pytest.mark.parametrize("labels", [["1 star", "2 stars"], ["2020-01", "2020-02"]])
def test_class_labels_keep_their_text(fit_text, labels):
    fit_text(f"x,y\n1,{labels[0]}\n2,{labels[1]}\n")
    assert knn_fast.load("m").classes_.tolist() == labels


def test_two_digit_year_is_nearest_training_range(fit_text, predict_text):
    fit_text(make_csv(["1955-01-01", "2001-01-01"]))
    assert predict_text("x\n25/03/55\n25/03/50\n25/03/08\n") == ["c0", "c0", "c1"]
    assert "'25/03/28' has a two-digit year whose century is unclear" in predict_text("x\n25/03/28\n", status=1)
    assert predict_text("x\n25/03/28\n", "--century-start", 1920) == ["c0"]


def test_years_spread_over_a_century_need_a_flag(fit_text, predict_text):
    content = make_csv([f"25/12/{year:02}" for year in range(0, 100, 10)])
    assert "--century-start" in fit_text(content, status=1)
    assert "1930-12-25 to 2020-12-25" in fit_text(content, "--century-start", 1925)
    assert predict_text("x\n25/12/24\n25/12/25\n") == ["c2", "c3"]


@pytest.mark.parametrize(
    ("targets", "task"),
    [
        ([30000, 45000, 60000, 90000, 200000], "regression"),
        ([30000, 45000, 45000, 90000, 200000], "regression"),
        ([10, 20, 30, 10, 20, 30], "classification"),
        ([0, 1, 2, 0], "classification"),
        ([0, 1], "classification"),
    ],
)
def test_mostly_distinct_target_is_regression(fit_text, targets, task):
    assert f"Task: {task}" in fit_text("x,y\n" + "".join(f"0.5,{target}\n" for target in targets))


def test_saved_decimal_applies_unless_overridden(fit_text, predict_text):
    fit_text(make_csv(["1,5", "1.200"]), "--decimal", ",")
    assert predict_text("x\n1.200\n") == ["c1"]
    assert predict_text("x\n1.200\n1,4\n") == ["c1", "c0"]
    assert predict_text("x\n1.200\n", "--decimal", ".") == ["c0"]
    assert predict_text("x\n1.200\n", "--no-saved-format") == ["c0"]
    assert predict_text("x\n1.200\n1199.5\n") == ["c0", "c1"]
    assert "Check --decimal" in predict_text("x\n1,5\n1199.5\n", status=1)


def test_saved_null_tokens_apply(run_cli, fit_text, predict_text):
    fit_text("x,z,y\n1,0,a\n2,1,a\n8,0,b\n9,0,b\n-999,0,b\n", "--missing=-999")
    predict_text("x,z\n-999,0\n-999.0,0\nND,0\nNA,0\n", "--missing", "ND", "--neighbors")
    assert len(pd.read_csv("out.csv").drop_duplicates()) == 1


def test_saved_date_order_applies_unless_disproved(fit_text, predict_text):
    fit_text("d,e,y\n01/02/2024,25/12/2024,february\n02/01/2024,25/12/2024,january\n", "--date-order", "dmy")
    assert predict_text("d,e\n01/02/2024,01/01/2024\n") == ["february"]
    assert predict_text("d,e\n01/02/2024,01/01/2024\n", "--date-order", "mdy") == ["january"]
    assert predict_text("d,e\n01/02/2024,01/01/2024\n01/13/2024,01/01/2024\n") == ["january", "january"]
    assert predict_text("d,e\n01/02/2024,12/25/2024\n") == ["january"]


def test_input_format_survives_load_and_save_but_not_fit(fit_text, predict_text):
    fit_text(make_csv(["1,5", "1.200"]), "--decimal", ",")
    model = pickle.loads(pickle.dumps(knn_fast.load("m")))
    model.save("m")
    assert predict_text("x\n1.200\n") == ["c1"]
    model.fit(pd.DataFrame({"x": [1.5, 1200]}), ["c0", "c1"]).save("m")
    assert get_input_format(knn_fast.load("m")) is None
    assert predict_text("x\n1.200\n") == ["c0"]


def test_invalid_input_format_names_the_flag(fit_text, predict_text):
    fit_text(make_csv([1, 9]))
    model = knn_fast.load("m")
    set_input_format(model, {**get_input_format(model), "decimal": 5})
    model.save("m")
    assert "--no-saved-format" in predict_text("x\n8\n", status=1)
    assert predict_text("x\n8\n", "--no-saved-format") == ["c1"]
