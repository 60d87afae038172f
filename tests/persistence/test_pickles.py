"""Pickles: the current format, and the migration of those that version 0.1.0 wrote.

The files in legacy_pickles/ were written by commit 654cb3a, with the results that it gave. Never regenerate them.
"""

import copy
import copyreg
import enum
import io
import math
import pickle
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import joblib
import numpy as np
import pytest
import sklearn
from scipy import sparse
from sklearn.metrics import get_scorer
from sklearn.model_selection import KFold
from support.saved_models import MODEL_NAMES, make_fitted_model, run_query_methods, to_nested_lists

import knn_fast
from knn_fast._estimators.access import get_fitted_state
from knn_fast._search import Index

LEGACY_DIRECTORY = Path(__file__).with_name("legacy_pickles")
LEGACY_MODEL_NAMES = [
    "ball_tree",
    "callable_metric",
    "classifier",
    "cv_classifier",
    "cv_regressor",
    "kd_tree",
    "large_integers",
    "radius_classifier",
    "radius_regressor",
    "radius_transformer",
    "regressor_protocol_0",
    "transformer",
]

X = np.random.default_rng(0).normal(size=(20, 3))
Y = np.arange(20) % 2


class Color(enum.Enum):
    RED = 0
    GREEN = 1


class SubclassWithAttributes(knn_fast.KNeighborsClassifier):
    def __init__(self, tag):
        super().__init__(3)
        self.tags = [tag]


class SubclassWithSlots(knn_fast.KNeighborsClassifier):
    __slots__ = ("tags",)

    def __init__(self, tag):
        super().__init__(3)
        self.tags = [tag]


class SubclassWithOwnState(SubclassWithAttributes):
    def __getstate__(self):
        return dict(super().__getstate__())

    def __setstate__(self, state):
        vars(self).update(state)


class SubclassWithBoundMetric(SubclassWithAttributes):
    def __init__(self, tag):
        super().__init__(tag)
        self.metric = self.compute_distance

    def compute_distance(self, first, second):
        return math.dist(first, second)


def compute_sparse_matrix_distance(first, second, power):
    difference = first - second
    return (difference * difference.T).sum() ** power  # a matrix product, which a csr_array would not compute


class RecordingUnpickler(pickle.Unpickler):
    def __init__(self, data):
        super().__init__(io.BytesIO(data))
        self.global_names = set()

    def find_class(self, module, name):
        self.global_names.add(f"{module}.{name}")
        return super().find_class(module, name)


def round_trip(value):
    """Pickle and unpickle `value`, and assert that the pickle refers to no private name of knn_fast."""
    unpickler = RecordingUnpickler(pickle.dumps(value))
    restored = unpickler.load()
    own_names = {name for name in unpickler.global_names if name.startswith("knn_fast")}
    assert own_names <= {f"knn_fast.{name}" for name in knn_fast.__all__}
    return restored


def load_with_pickle(path):
    return pickle.loads(path.read_bytes())


def load_legacy_pickle(name, load=load_with_pickle):
    with knn_fast.allow_legacy_pickles():
        return load(LEGACY_DIRECTORY / f"{name}.pkl")


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_round_trip_preserves_results_and_attributes(name, tmp_path):
    model, queries = make_fitted_model(name)
    expected = run_query_methods(model, queries)
    joblib.dump(model, tmp_path / "model.joblib")
    for restored in (round_trip(model), copy.deepcopy(model), joblib.load(tmp_path / "model.joblib", mmap_mode="r")):
        assert type(restored) is type(model)
        assert vars(restored).keys() == vars(model).keys()
        assert run_query_methods(restored, queries) == expected


@pytest.mark.parametrize("name", knn_fast.__all__)
def test_public_object_is_pickled_by_its_public_name(name):
    assert round_trip(getattr(knn_fast, name)) is getattr(knn_fast, name)


@pytest.mark.parametrize(
    ("params", "rows", "labels"),
    [
        ({"metric": math.dist, "weights": np.exp}, X, Y),
        ({"metric": compute_sparse_matrix_distance, "metric_params": {"power": 0.5}}, sparse.csr_matrix(X), Y),
        ({}, X, [Color(code) for code in Y]),
    ],
    ids=["callables", "sparse matrix", "enum labels"],
)
def test_round_trip_preserves_values_that_save_rejects(params, rows, labels):
    model = knn_fast.KNeighborsClassifier(3, **params).fit(rows, labels)
    restored = round_trip(model)
    assert restored.predict(rows).tolist() == model.predict(rows).tolist()
    assert to_nested_lists(restored.kneighbors()) == to_nested_lists(model.kneighbors())


@pytest.mark.parametrize(
    "subclass", [SubclassWithAttributes, SubclassWithSlots, SubclassWithOwnState, SubclassWithBoundMetric]
)
def test_copies_of_subclass_preserve_its_attributes(subclass):
    model = subclass("a").fit(X, Y)
    for restored in (copy.deepcopy(model), copy.copy(model)):  # deepcopy uses __getstate__, as pickle does
        assert type(restored) is subclass
        assert restored.tags == ["a"]
        assert restored.predict_proba(X).tolist() == model.predict_proba(X).tolist()


def test_shallow_copy_shares_the_index():
    model = knn_fast.KNeighborsClassifier().fit(X, Y)
    assert get_fitted_state(copy.copy(model)) is get_fitted_state(model)


def test_round_trip_preserves_unfitted_estimator():
    restored = round_trip(knn_fast.KNeighborsRegressorCV([1, 2], p=1))
    assert repr(restored) == "KNeighborsRegressorCV(n_neighbors=[1, 2], p=1)"
    with pytest.raises(ValueError, match="not fitted"):
        restored.predict(X)


def test_round_trip_preserves_invalid_params_set_after_fit():
    model = knn_fast.NearestNeighbors().fit(X)
    expected = to_nested_lists(model.kneighbors(X, 2))
    invalid_params = {"n_neighbors": -1, "metric": "unknown", "algorithm": None, "n_jobs": 0}
    restored = round_trip(model.set_params(**invalid_params))
    assert restored.get_params() == model.get_params()
    assert to_nested_lists(restored.set_params(n_jobs=1).kneighbors(X, 2)) == expected


def test_round_trip_preserves_output_config_and_metadata_requests():
    transformer = knn_fast.KNeighborsTransformer().fit(X).set_output(transform="pandas")
    with pytest.raises(ValueError, match="Pandas output"):
        round_trip(transformer).transform(X)
    with sklearn.config_context(enable_metadata_routing=True):
        classifier = knn_fast.KNeighborsClassifier().set_fit_request(sample_weight="w").fit(X, Y)
        assert round_trip(classifier).get_metadata_routing().fit.requests == {"sample_weight": "w"}


def test_round_trip_preserves_splitter_and_scorer():
    model = knn_fast.KNeighborsClassifierCV([1, 3], cv=KFold(2), scoring=get_scorer("accuracy")).fit(X, Y)
    restored = round_trip(model)
    assert restored.best_params_ == model.best_params_
    assert restored.fit(X, Y).cv_results_["mean_test_score"].tolist() == model.cv_results_["mean_test_score"].tolist()


def test_round_trip_preserves_explanation():
    explanation = knn_fast.KNeighborsClassifier().fit(X, Y).explain(X[:2])
    assert repr(round_trip(explanation)) == repr(explanation)


def test_pickle_of_newer_format_is_rejected():
    state = knn_fast.NearestNeighbors().fit(X).__getstate__()
    state["knn_fast_document"]["version"] = 99
    with pytest.raises(pickle.UnpicklingError, match="newer knn_fast, in format 99"):
        knn_fast.NearestNeighbors().__setstate__(state)


@pytest.mark.parametrize("load", [load_with_pickle, joblib.load])
@pytest.mark.parametrize("name", LEGACY_MODEL_NAMES)
def test_legacy_model_gives_bit_identical_results(name, load):
    case = load_legacy_pickle(name, load)
    assert type(case["model"]) is getattr(knn_fast, case["class_name"])
    for model in (case["model"], round_trip(case["model"])):
        assert run_query_methods(model, case["queries"]) == case["expected"]


def test_legacy_model_can_be_saved(tmp_path):
    case = load_legacy_pickle("cv_classifier")
    case["model"].save(tmp_path / "model.knn")
    assert run_query_methods(knn_fast.load(tmp_path / "model.knn"), case["queries"]) == case["expected"]


def test_legacy_explanation_keeps_its_fields():
    case = load_legacy_pickle("explanation")
    assert type(case["explanation"]) is knn_fast.Explanation
    assert {name: to_nested_lists(value) for name, value in vars(case["explanation"]).items()} == case["expected"]


def test_legacy_unfitted_estimator_keeps_its_params():
    expected = "KNeighborsClassifier(include_ties=False, missing='max_distance', n_neighbors=7, p=1)"
    assert repr(load_legacy_pickle("unfitted")) == expected


def test_legacy_dask_estimator_gives_bit_identical_results():
    case = load_legacy_pickle("dask_classifier")
    assert case["model"].predict_proba(case["queries"]).compute().tolist() == case["expected"]


@pytest.mark.parametrize("name", [*LEGACY_MODEL_NAMES, "dask_classifier", "explanation"])
def test_legacy_pickle_fails_outside_the_block(name):
    load_legacy_pickle(name)
    with pytest.raises(ModuleNotFoundError, match="knn_fast"):
        load_with_pickle(LEGACY_DIRECTORY / f"{name}.pkl")


def test_block_restores_global_state_after_an_exception():
    def get_global_state():
        modules = {name: module for name, module in sys.modules.items() if name.startswith("knn_fast")}
        return modules, Index.__init__, copyreg._reconstructor

    load_legacy_pickle("classifier")  # completes the lazy imports
    expected = get_global_state()
    with pytest.raises(ZeroDivisionError), knn_fast.allow_legacy_pickles():
        load_with_pickle(LEGACY_DIRECTORY / "classifier.pkl")
        raise ZeroDivisionError
    assert get_global_state() == expected


def test_block_stays_active_when_an_earlier_block_ends_on_another_thread():
    earlier_block = ExitStack()
    earlier_block.enter_context(knn_fast.allow_legacy_pickles())
    with knn_fast.allow_legacy_pickles():
        thread = threading.Thread(target=earlier_block.close)
        thread.start()
        thread.join()
        assert type(load_with_pickle(LEGACY_DIRECTORY / "kd_tree.pkl")["model"]) is knn_fast.KDTree


@pytest.mark.parametrize("protocol", [0, pickle.HIGHEST_PROTOCOL])
def test_current_pickles_work_inside_the_block(protocol):
    model = knn_fast.KNeighborsClassifier().fit(X, Y)
    with knn_fast.allow_legacy_pickles():
        data = pickle.dumps(model, protocol)
        restored_inside = pickle.loads(data)
    for restored in (restored_inside, pickle.loads(data)):
        assert restored.predict_proba(X).tolist() == model.predict_proba(X).tolist()
