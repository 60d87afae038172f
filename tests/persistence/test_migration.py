"""Parameters that a format 1 file or a legacy pickle lacks."""

import json
import math
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest

import knn_fast
from knn_fast._persistence.migration import LEGACY_PARAM_VALUES

DIRECTORY = Path(__file__).parent


def load_format_1_file():
    return knn_fast.load(DIRECTORY / "version_1" / "classifier.knn")


def load_legacy_pickle(name):
    with knn_fast.allow_legacy_pickles():
        return pickle.loads((DIRECTORY / "legacy_pickles" / f"{name}.pkl").read_bytes())


@pytest.fixture
def added_params(monkeypatch):
    """Add two parameters to KNeighborsClassifier, of which one has a legacy value."""
    initialize = knn_fast.KNeighborsClassifier.__init__
    defaults = knn_fast.KNeighborsClassifier._get_param_defaults() | {"added": "default", "changed": "default"}

    def initialize_with_added_params(self, added="default", changed="default", **params):
        initialize(self, **params)
        self.added, self.changed = added, changed

    monkeypatch.setattr(knn_fast.KNeighborsClassifier, "__init__", initialize_with_added_params)
    monkeypatch.setattr(knn_fast.KNeighborsClassifier, "_get_param_defaults", classmethod(lambda cls: defaults))
    monkeypatch.setitem(LEGACY_PARAM_VALUES, "changed", "legacy")
    monkeypatch.setitem(LEGACY_PARAM_VALUES, "n_neighbors", 99)


@pytest.mark.usefixtures("added_params")
@pytest.mark.parametrize(
    "load_model",
    [load_format_1_file, lambda: load_legacy_pickle("unfitted"), lambda: load_legacy_pickle("classifier")["model"]],
    ids=["file", "unfitted pickle", "fitted pickle"],
)
def test_missing_param_gets_its_legacy_value_or_default(load_model):
    model = load_model()
    assert (model.added, model.changed) == ("default", "legacy")
    assert model.n_neighbors != 99


def test_migrated_model_is_saved_in_format_2(tmp_path):
    model = load_format_1_file()
    model.save(tmp_path / "model.knn")
    with zipfile.ZipFile(tmp_path / "model.knn") as archive:
        assert json.loads(archive.read("knn_fast.json"))["version"] == 2
    assert knn_fast.load(tmp_path / "model.knn").get_params() == model.get_params()


def test_format_1_metrics_keep_their_arithmetic_and_coordinate_order(tmp_path):
    """The files were written by version 0.1.0. Never regenerate them."""
    weighted = knn_fast.load(DIRECTORY / "version_1" / "weighted_minkowski.knn")
    weighted.save(tmp_path / "model.knn")
    roots = (np.arange(1, 25) / 7) ** (1 / 3)
    expected = [math.pow(root * root * root, 1 / 3) for root in roots]
    for model in [weighted, knn_fast.load(tmp_path / "model.knn"), pickle.loads(pickle.dumps(weighted))]:
        assert model._fitted.index.metric.uses_numpy_power
        assert model.kneighbors(np.zeros((1, 24)), 24)[0][0].tolist() == expected

    covariance = np.array([[3, 1, 0.7], [1, 5, 0.3], [0.7, 0.3, 2]])
    inverted = knn_fast.NearestNeighbors(metric="mahalanobis", metric_params={"VI": np.linalg.inv(covariance)})
    actual = knn_fast.load(DIRECTORY / "version_1" / "mahalanobis.knn").kneighbors(None, 2)[0]
    assert actual.tolist() == inverted.fit(np.eye(3)).kneighbors(None, 2)[0].tolist()

    longitude_first = knn_fast.load(DIRECTORY / "version_1" / "haversine.knn")  # Paris and Berlin, as (lon, lat)
    assert longitude_first.kneighbors(None, 1)[0][0, 0] * 6371 == pytest.approx(1293, abs=1)
