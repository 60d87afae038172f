"""Parameters, fitting, failed fits, pickling, and use without scikit-learn."""

import doctest
import pickle
import subprocess
import sys
from inspect import getdoc, signature

import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import knn_fast
from knn_fast import KNeighborsClassifier, KNeighborsRegressor, NearestNeighbors, RadiusNeighborsClassifier
from knn_fast._estimators.access import get_fitted_state, set_fitted_state

X = np.random.default_rng(0).random((40, 3))
Y = np.arange(40) % 3


@pytest.mark.parametrize(
    "param",
    [
        {"n_neighbors": 0},
        {"n_neighbors": 2.5},
        {"n_neighbors": True},
        {"n_neighbors": "log"},
        {"weights": "far"},
        {"weights": [1, 2]},
        {"tie_break": "random"},
        {"include_ties": "no"},
        {"class_weight": "even"},
        {"leaf_size": 0},
        {"n_jobs": 0},
        {"algorithm": "octree"},
        {"metric": "nearness"},
        {"scale": "big"},
    ],
    ids=str,
)
def test_fit_names_invalid_param(param):
    with pytest.raises(ValueError, match=f"(?i){next(iter(param))}"):
        KNeighborsClassifier(**param).fit(X, Y)


@pytest.mark.parametrize(
    ("arguments", "params"),
    [
        ((np.full((40, 2), np.nan), Y + 10), {}),
        ((X[:, :2], Y[:5] + 10), {}),
        ((X[:0], Y[:0]), {}),
        ((X[:, :2], Y + 0.5), {}),
        ((X[:, :2], Y + 10, -np.ones(40)), {}),
        ((X[:, :2], Y + 10), {"outlier_label": [1, 2]}),
    ],
)
def test_failed_fit_leaves_model_unchanged(arguments, params):
    frame = pd.DataFrame(X, columns=list("abc"))
    model = RadiusNeighborsClassifier(0.3).fit(frame, Y).set_params(**params)
    state, predicted = dict(vars(model)), model.predict(frame)
    with pytest.raises(ValueError):
        model.fit(*arguments)
    assert vars(model).keys() == state.keys()
    assert all(getattr(model, name) is value for name, value in state.items())
    assert_array_equal(model.predict(frame), predicted)


def test_refit_on_array_removes_feature_names():
    model = NearestNeighbors().fit(pd.DataFrame(X, columns=list("abc")))
    assert model.feature_names_in_.tolist() == ["a", "b", "c"]
    assert not hasattr(model.fit(X), "feature_names_in_")


@pytest.mark.parametrize("estimator_class", [KNeighborsClassifier, KNeighborsRegressor])
def test_model_owns_its_data(estimator_class):
    inputs = X.copy(), Y * 1.0, Y + 1.0
    model = estimator_class().fit(*inputs)
    predicted = model.predict(X)
    for array in inputs:
        array[:] = array[::-1] * 2
    assert_array_equal(model.predict(X), predicted)


def test_vote_params_apply_without_refit():
    model = KNeighborsRegressor().fit(X, Y).set_params(n_neighbors=9, weights="gaussian")
    assert_array_equal(model.predict(X), KNeighborsRegressor(9, weights="gaussian").fit(X, Y).predict(X))


@pytest.mark.parametrize("param", ["n_neighbors", "weights", "tie_break"])
def test_predict_names_invalid_param_set_after_fit(param):
    with pytest.raises((ValueError, TypeError), match=param):
        KNeighborsClassifier().fit(X, Y).set_params(**{param: "other"}).predict(X)


def test_model_can_be_rebuilt_from_fitted_state():
    model = KNeighborsClassifier(class_weight={1: 3}).fit(X, Y)
    rebuilt = set_fitted_state(KNeighborsClassifier(), get_fitted_state(model))
    assert vars(rebuilt).keys() == vars(model).keys()
    assert_array_equal(rebuilt.predict_proba(X), model.predict_proba(X))


def test_pickle_and_read_only_joblib_maps(tmp_path):
    model = KNeighborsClassifier(weights="distance").fit(X, Y.astype(str), sample_weight=np.arange(40) % 4)
    joblib.dump(model, tmp_path / "model")
    for copy in (pickle.loads(pickle.dumps(model)), joblib.load(tmp_path / "model", mmap_mode="r")):
        assert_array_equal(copy.predict_proba(None), model.predict_proba(None))
        assert_array_equal(copy.predict(X), model.predict(X))


def test_repr_shows_non_default_params():
    assert repr(NearestNeighbors()) == "NearestNeighbors()"
    assert repr(KNeighborsRegressor(3, p=1)) == "KNeighborsRegressor(n_neighbors=3, p=1)"
    assert len(repr(KNeighborsRegressor(feature_weights=np.ones(500)))) < 100


def test_set_params_changes_nothing_if_a_name_is_unknown():
    model = NearestNeighbors()
    with pytest.raises(ValueError, match="Invalid parameter 'k'"):
        model.set_params(n_neighbors=2, k=2)
    assert model.n_neighbors == 5


def test_verbose_counts_every_query(capsys):
    queries = np.tile(X, (20, 1))
    model = KNeighborsClassifier(9).fit(X, Y)
    expected = model.predict(queries)
    assert capsys.readouterr().err == ""
    assert_array_equal(model.set_params(verbose=True).predict(queries), expected)
    assert "800/800" in capsys.readouterr().err
    model.kneighbors()
    assert "40/40" in capsys.readouterr().err


SCRIPT_WITHOUT_OPTIONAL_PACKAGES = """
import sys
sys.modules.update(dict.fromkeys(["sklearn", "scipy", "pandas", "joblib", "tqdm"]))
import pickle
import knn_fast

X, y = [[0, 0], [0, 1], [5, 5], [5, 6]], ["low", "low", "high", "high"]
model = knn_fast.KNeighborsClassifier(1)
try:
    model.predict(X)
except ValueError as error:
    print(error)
model = pickle.loads(pickle.dumps(model.fit(X, y)))
print(model, model.predict([[4, 4]]), model.predict_proba([[4, 4]]), model.score(None, y))
print(knn_fast.KNeighborsRegressor(2).fit(X, [1, 3, 5, 7]).predict([[0, 0]]))
print(knn_fast.NearestNeighbors().fit(X).radius_neighbors([[0, 0]], return_distance=False)[0])
print(knn_fast.KDTree(X).query([[4, 4]])[1], knn_fast.BallTree(X, metric="cosine").query([[0, 4]])[1])
try:
    model.kneighbors_graph()
except ImportError as error:
    print(error)
"""


def test_fit_and_predict_need_neither_scikit_learn_nor_scipy():
    result = subprocess.run([sys.executable, "-c", SCRIPT_WITHOUT_OPTIONAL_PACKAGES], capture_output=True, text=True)
    assert result.stdout.splitlines() == [
        "This KNeighborsClassifier instance is not fitted yet. Call fit first.",
        "KNeighborsClassifier(n_neighbors=1) ['high'] [[1. 0.]] 1.0",
        "[2.]",
        "[0 1]",
        "[[2]] [[1]]",
        'This feature requires scipy.sparse. Install it with: pip install "knn_fast[sparse]"',
    ], result.stderr


DOCUMENTED_WITH_PARAMS = sorted(set(knn_fast.__all__) - {"Explanation"})


@pytest.mark.parametrize("name", DOCUMENTED_WITH_PARAMS)
def test_docstring_names_every_parameter(name):
    public_object = getattr(knn_fast, name)
    entries = {line.split(" :")[0].lstrip("*") for line in getdoc(public_object).splitlines()}
    assert set(signature(public_object).parameters) <= entries


@pytest.mark.parametrize("name", [name for name in knn_fast.__all__ if hasattr(getattr(knn_fast, name), "save")])
def test_docstring_examples_run(name):
    runner = doctest.DocTestRunner()
    for example in doctest.DocTestFinder().find(getattr(knn_fast, name), globs=dict(vars(knn_fast))):
        runner.run(example)
    assert runner.tries and not runner.failures
