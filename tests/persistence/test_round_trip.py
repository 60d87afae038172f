"""`save` followed by `load` restores the model."""

import datetime
import enum
import os
import subprocess
import sys
import uuid
from decimal import Decimal
from fractions import Fraction
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.metrics import DistanceMetric
from sklearn.model_selection import KFold
from support.saved_models import MODEL_NAMES, make_fitted_model, make_mixed_table, run_query_methods

import knn_fast
from knn_fast import KNeighborsClassifier, NearestNeighbors, RadiusNeighborsClassifier

X = [[0], [1], [5]]
PARIS = ZoneInfo("Europe/Paris")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.knn"


def save_and_load(model, path):
    model.save(path)
    return knn_fast.load(path)


def get_public_attributes(model):
    return {name: repr(value) for name, value in vars(model).items() if not name.startswith("_")}


def make_object_array(*values):
    return np.fromiter(values, object)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_loaded_model_equals_saved_model(name, path):
    model, queries = make_fitted_model(name)
    loaded = save_and_load(model, path)
    assert type(loaded) is type(model)
    assert get_public_attributes(loaded) == get_public_attributes(model)
    assert run_query_methods(loaded, queries) == run_query_methods(model, queries)
    if name != "imputer":  # it has no self-query
        assert run_query_methods(loaded, None) == run_query_methods(model, None)
    first = path.read_bytes()
    loaded.save(str(path))
    assert path.read_bytes() == first


def test_every_public_estimator_is_covered():
    public = {name for name in knn_fast.__all__ if hasattr(getattr(knn_fast, name), "fit") or name.endswith("Tree")}
    assert {type(make_fitted_model(name)[0]).__name__ for name in MODEL_NAMES} == public


def test_splitter_is_saved_as_repr_and_refit_raises(path):
    X, y = make_mixed_table(40, 1), np.arange(40) % 3
    model = knn_fast.KNeighborsClassifierCV(range(3, 6), cv=KFold(2)).fit(X, y)
    loaded = save_and_load(model, path)
    pd.testing.assert_frame_equal(pd.DataFrame(loaded.cv_results_), pd.DataFrame(model.cv_results_))
    assert run_query_methods(loaded.best_estimator_, make_mixed_table(9, 2)) == run_query_methods(
        model, make_mixed_table(9, 2)
    )
    with pytest.raises(ValueError, match=r"cv must be .* not 'KFold\(n_splits=2"):
        loaded.fit(X, y)


LABELS = [
    np.array([True, False, True]),
    np.array([2**64 - 1, 2**64 - 2, 0], np.uint64),
    np.array([1, -2, 3], np.float16),
    np.array(["né", "", "=1"]),
    np.array([b"\xff", b"a\0b", b"c"]),
    np.array([1, 2, 3], "M8[ns]"),
    np.array([1, 2, 3], "m8[D]"),
    pd.Series(["a", "b", "\0"], dtype="string"),
    pd.Series([3, 1, 2], dtype="category"),
    pd.cut([1.0, 5.0, 9.0], 3),
    pd.Series(pd.period_range("2020Q1", periods=3, freq="Q")),
    pd.Series(pd.date_range("2020-10-25 01:30:00.000000001", periods=3, freq="h", tz=PARIS)),
    make_object_array(*pd.to_timedelta([1, 2, 3], "s")),
    make_object_array("1", "\ud800", "$"),
    make_object_array(10**30, 2.0, True),
    make_object_array(b"\xff\0", b"", b"c"),
    make_object_array(np.int8(1), np.float32(2), np.uint64(3)),
    make_object_array(np.str_(""), np.str_("a"), "b"),
    make_object_array(("a", 1), ("a", 2), ("b", (None, 0.5))),
    make_object_array(Decimal("1.10"), Decimal("2"), Decimal("1E+3")),
    make_object_array(Fraction(2), Fraction(4, 4), Fraction(-7)),
    make_object_array(*(uuid.UUID(int=number) for number in range(3))),
    make_object_array(*(datetime.date(year, 1, 2) for year in (1, 2000, 9999))),
    make_object_array(*(datetime.time(hour, 1, 2, 3) for hour in range(3))),
    make_object_array(*(datetime.timedelta(days, 1, 2) for days in (-1, 0, 10**8))),
    make_object_array(*(datetime.datetime(2020, 1, day, 0, 0, 0, 1) for day in (1, 2, 3))),
    make_object_array(
        *(datetime.datetime(2020, 7, 1, tzinfo=zone) for zone in (PARIS, datetime.UTC, datetime.timezone.max))
    ),
    np.array(["a", "b\0", "é"], "T"),
]


@pytest.mark.parametrize("labels", LABELS, ids=range(len(LABELS)))
def test_labels_keep_their_value_and_type(labels, path):
    model = KNeighborsClassifier(1).fit(X, labels)
    before, after = model.predict(X), save_and_load(model, path).predict(X)
    assert after.dtype == before.dtype
    assert list(after) == list(before)
    assert list(map(repr, after)) == list(map(repr, before))


@pytest.mark.parametrize(
    "params",
    [
        {"class_weight": {1: 2.0, np.int64(2): 3}},
        {"class_weight": [{1: 2}]},
        {"categorical_features": range(1)},
        {"categorical_features": {"$"}},
        {"categorical_features": pd.Index(["$"])},
        {"categorical_features": {"$": 0}.keys()},
        {"feature_weights": {"$": 3}},
        {"feature_weights": pd.Series({"$": 3, "a/b": 0.1})},
        {"p": np.inf},
        {"metric": DistanceMetric.get_metric("minkowski", p=3)},
    ],
)
@pytest.mark.filterwarnings("ignore:Parameter p is found")
def test_loaded_params_fit_same_model(params, path):
    frame, y = pd.DataFrame({"$": [0, 1, 5], "a/b": [7, 2, 3]}), [1, 2, 1]
    model = KNeighborsClassifier(2, **params).fit(frame, y)
    assert run_query_methods(clone(save_and_load(model, path)).fit(frame, y), frame) == run_query_methods(model, frame)


def test_params_set_after_fit_survive_round_trip(path):
    model = RadiusNeighborsClassifier(outlier_label=1, metric="manhattan").fit([[0, 0], [3, 4]], [1, 2])
    model.set_params(radius=6, metric="euclidean", scale="minmax", outlier_label=2, algorithm="ball_tree")
    loaded = save_and_load(model, path)
    assert get_public_attributes(loaded) == get_public_attributes(model)
    assert run_query_methods(loaded, [[0, 0], [50, 50]]) == run_query_methods(model, [[0, 0], [50, 50]])


def test_rows_keep_their_narrow_dtype(path):
    NearestNeighbors().fit(np.random.default_rng(0).integers(0, 256, (1000, 100), np.uint8)).save(path)
    assert path.stat().st_size < 102_000


class Color(enum.Enum):
    RED, GREEN, BLUE = range(3)


class UserSubclass(NearestNeighbors):
    pass


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda: KNeighborsClassifier(weights=np.exp).fit(X, [0, 1, 2]), "weights holds a callable"),
        (lambda: NearestNeighbors(metric=lambda a, b: 0).fit(X), "metric holds a callable"),
        (lambda: NearestNeighbors(metric=lambda a, b: 0).fit(X).set_params(metric="l1"), "metric holds a callable"),
        (lambda: knn_fast.BallTree(X, metric=lambda a, b: 0), "metric holds a callable"),
        (lambda: KNeighborsClassifier().fit(X, list(Color)), "a Color, .* in its labels"),
        (lambda: knn_fast.KNeighborsRegressorCV(scoring=lambda *_: 0).fit(X, [0, 1, 2]), "its best_estimator_"),
        (lambda: UserSubclass().fit(X), "Cannot save a UserSubclass"),
        (lambda: NearestNeighbors().fit(X).set_params(n_neighbors=-1), "n_neighbors must be"),
        (NearestNeighbors, "not fitted"),
    ],
)
def test_save_raises_for_unserializable_model(model, reason, path):
    with pytest.raises(ValueError, match=reason):
        model().save(path)
    assert not list(path.parent.iterdir())


def test_failed_save_keeps_existing_file(path, monkeypatch):
    path.write_bytes(b"old")

    def interrupt(member, *_, **__):
        member.write(b"half")
        raise KeyboardInterrupt

    monkeypatch.setattr(np.lib.format, "write_array", interrupt)
    with pytest.raises(KeyboardInterrupt):
        NearestNeighbors().fit(X).save(path)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == b"old"


@pytest.mark.skipif(os.name != "posix", reason="needs links and modes")
def test_saving_over_a_file_keeps_its_link_and_mode(path):
    path.touch(0o600)
    link = path.with_name("latest")
    link.symlink_to(path)
    NearestNeighbors().fit(X).save(link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600
    assert knn_fast.load(path).n_samples_fit_ == 3


def test_read_only_file_is_not_replaced(path, monkeypatch):
    path.write_text("original")
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write to any file
    with pytest.raises(PermissionError, match=path.name):
        NearestNeighbors().fit(X).save(path)
    assert path.read_text() == "original"


def test_invalid_paths_are_named(path):
    model = NearestNeighbors().fit(X)
    with pytest.raises(FileNotFoundError, match="inside"):
        model.save(path / "inside")
    with pytest.raises(ValueError, match="directory"):
        model.save(path.parent)
    with pytest.raises(FileNotFoundError):
        knn_fast.load(path)


def test_model_loads_under_another_instruction_set(path):
    model, _ = make_fitted_model("regressor")
    model.save(path)
    script = "import sys, knn_fast; print(knn_fast.load(sys.argv[1]).predict(None).tolist())"
    printed = subprocess.check_output(
        [sys.executable, "-c", script, path], env=os.environ | {"KNN_FAST_SIMD": "portable"}, text=True
    )
    assert printed.strip() == str(model.predict(None).tolist())
