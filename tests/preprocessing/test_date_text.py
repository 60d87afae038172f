"""A text column of dates is an error unless it is declared categorical."""

import pandas as pd
import pytest

import knn_fast
from knn_fast import KNeighborsRegressor, KNeighborsRegressorCV

DATES = pd.date_range("2024-01-13 08:30", periods=24, freq="32D")
TARGET = [float(index) for index in range(len(DATES))]
FORMATS = ["%F", "%FT%T+01:00", "%d/%m/%Y", "%m/%d/%y %I:%M %p", "%d.%m.%Y", "%d-%b-%Y", "%B %d, %Y", "%c", "%Y-%m"]


@pytest.mark.parametrize("date_format", FORMATS)
@pytest.mark.parametrize("model_class", [KNeighborsRegressor, KNeighborsRegressorCV])
def test_date_text_is_rejected(model_class, date_format):
    X = pd.DataFrame({"day": [*DATES.strftime(date_format)[:-2], None, "unknown"], "x": 0.5})
    with pytest.raises(ValueError, match=r"column 'day' is mostly dates.*to_datetime.*categorical_features"):
        model_class().fit(X, TARGET)


def test_both_remedies_work(tmp_path):
    X = pd.DataFrame({"day": DATES.strftime("%F")})
    parsed_model = KNeighborsRegressor(1).fit(X.assign(day=pd.to_datetime(X.day)), TARGET)
    assert parsed_model.predict(pd.DataFrame({"day": ["2024-02-15"]})).tolist() == [1]
    KNeighborsRegressor(1, categorical_features=["day"]).fit(X, TARGET).save(tmp_path / "model.knn")
    assert knn_fast.load(tmp_path / "model.knn").predict(X).tolist() == TARGET


@pytest.mark.parametrize(
    "cells",
    [["May", "June", "July"], ["10-19", "20-29", "30-39"], ["v1.2.3", "v1.2.4", "v2"], ["a", "b", "2024-01-01"]],
)
def test_other_text_is_categorical(cells):
    X = pd.DataFrame({"x": cells})
    assert KNeighborsRegressor(1).fit(X, TARGET[:3]).predict(X).tolist() == TARGET[:3]
