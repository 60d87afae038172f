"""Inside meta-estimators, knn_fast's estimators give the results of scikit-learn's."""

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import neighbors
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import make_classification
from sklearn.ensemble import BaggingClassifier, StackingClassifier, VotingRegressor
from sklearn.exceptions import UnsetMetadataPassedError
from sklearn.model_selection import GridSearchCV, KFold, cross_validate
from sklearn.multioutput import MultiOutputRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_html_repr
from sklearn.utils.metadata_routing import get_routing_for_object

import knn_fast

X, Y = make_classification(150, 6, n_informative=4, n_redundant=0, n_classes=3, random_state=0)
QUERIES = np.random.default_rng(0).normal(size=(30, 6))
SAMPLE_WEIGHT = np.random.default_rng(1).random(150)

META_ESTIMATORS = {
    "pipeline": lambda lib: make_pipeline(StandardScaler(), lib.KNeighborsClassifier()).set_output(transform="pandas"),
    "search": lambda lib: GridSearchCV(lib.KNeighborsClassifier(), {"n_neighbors": [1, 5, 9], "p": [1, 2]}, cv=3),
    "bagging": lambda lib: BaggingClassifier(
        lib.KNeighborsClassifier(), max_samples=0.5, max_features=0.5, bootstrap=False, random_state=0
    ),
    "stacking": lambda lib: StackingClassifier([(str(k), lib.KNeighborsClassifier(k)) for k in (1, 7)]),
    "calibration": lambda lib: CalibratedClassifierCV(lib.KNeighborsClassifier(), cv=3),
    "voting": lambda lib: VotingRegressor([("k", lib.KNeighborsRegressor()), ("r", lib.RadiusNeighborsRegressor(5))]),
    "graph": lambda lib: make_pipeline(lib.KNeighborsTransformer(), lib.KNeighborsRegressor(metric="precomputed")),
}


@pytest.mark.parametrize("build", META_ESTIMATORS.values(), ids=META_ESTIMATORS)
@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")  # scikit-learn casts NaN to integer targets
def test_meta_estimator_matches_scikit_learn(build):
    model, reference = (clone(build(library)).fit(X, Y) for library in (knn_fast, neighbors))
    method = "predict_proba" if hasattr(reference, "predict_proba") else "predict"
    assert_allclose(getattr(model, method)(QUERIES), getattr(reference, method)(QUERIES), rtol=1e-9)
    assert "Neighbors" in estimator_html_repr(model)


def test_worker_processes():
    model, y = knn_fast.KNeighborsRegressor(), np.c_[Y, SAMPLE_WEIGHT]
    assert_array_equal(MultiOutputRegressor(model, n_jobs=2).fit(X, y).predict(X), model.fit(X, y).predict(X))


def test_metadata_is_routed_as_requested():
    model = knn_fast.KNeighborsRegressor()
    with pytest.raises(RuntimeError, match="enable_metadata_routing"):
        model.set_fit_request(sample_weight=True)
    with sklearn.config_context(enable_metadata_routing=True):
        with sklearn.config_context(enable_metadata_auto_requests=False), pytest.raises(UnsetMetadataPassedError):
            cross_validate(model, X, Y, params={"sample_weight": SAMPLE_WEIGHT})
        with pytest.raises(TypeError, match="groups"):
            model.set_fit_request(groups=True)
        model.set_fit_request(sample_weight="fit_weight").set_score_request(sample_weight="score_weight")
        scores = cross_validate(
            model, X, Y, cv=KFold(3), params={"fit_weight": SAMPLE_WEIGHT, "score_weight": 1 - SAMPLE_WEIGHT}
        )["test_score"]
        pipeline = make_pipeline(clone(model).set_predict_request(return_std=True)).fit(X, Y)
        assert_array_equal(pipeline.predict(X, return_std=True), model.fit(X, Y).predict(X, return_std=True))
    folds = KFold(3).split(X)
    assert_array_equal(
        scores,
        [
            model.fit(X[train], Y[train], SAMPLE_WEIGHT[train]).score(X[test], Y[test], 1 - SAMPLE_WEIGHT[test])
            for train, test in folds
        ],
    )


@pytest.mark.parametrize("score_request", [{}, {"sample_weight": False}, {"sample_weight": None}])
@pytest.mark.parametrize("is_automatic", [True, False])
def test_sample_weight_is_requested_as_in_scikit_learn(score_request, is_automatic):
    with sklearn.config_context(enable_metadata_routing=True, enable_metadata_auto_requests=is_automatic):
        actual, expected = (
            get_routing_for_object(clone(library.KNeighborsRegressor().set_score_request(**score_request)))
            for library in (knn_fast, neighbors)
        )
    assert actual.score.requests == expected.score.requests
    assert actual.fit.requests == {"sample_weight": True if is_automatic else None}


def test_sample_weight_is_routed_by_default():
    model, (train, test) = knn_fast.KNeighborsRegressor(), next(KFold(3).split(X))
    with sklearn.config_context(enable_metadata_routing=True):
        (score,) = cross_validate(model, X, Y, cv=[(train, test)], params={"sample_weight": SAMPLE_WEIGHT})[
            "test_score"
        ]
    assert score == model.fit(X[train], Y[train], SAMPLE_WEIGHT[train]).score(X[test], Y[test], SAMPLE_WEIGHT[test])
