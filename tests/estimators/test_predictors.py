"""Classifiers and regressors, through their public methods."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics, neighbors

from knn_fast import KNeighborsClassifier, KNeighborsRegressor, RadiusNeighborsClassifier, RadiusNeighborsRegressor
from knn_fast._estimators.access import get_predictor

PREDICTORS = [KNeighborsClassifier, KNeighborsRegressor, RadiusNeighborsClassifier, RadiusNeighborsRegressor]
WEIGHTS = ["uniform", "distance", "inverse_square", "triangular", "epanechnikov", "gaussian", lambda d: np.exp(-d)]


def make_distinct_rows(row_count, seed=0):
    rng = np.random.default_rng(seed)
    return rng.random((row_count, 3)), rng.integers(0, 4, row_count)


def make_tied_rows(row_count, seed=0):
    rng = np.random.default_rng(seed)
    return rng.integers(0, 3, (row_count, 3)), rng.integers(0, 4, row_count)


@pytest.mark.parametrize("estimator_class", PREDICTORS)
@pytest.mark.parametrize("weights", ["uniform", "distance"])
@pytest.mark.parametrize("outputs", [(), (3,)])
@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")  # scikit-learn casts NaN to integer targets
def test_predictions_match_scikit_learn_without_ties(estimator_class, weights, outputs):
    (X, _), (queries, _) = make_distinct_rows(300), make_distinct_rows(1200, seed=1)
    y = np.random.default_rng(2).integers(0, 4, (300, *outputs))
    k_or_radius = 4 if estimator_class.__name__.startswith("K") else 0.35
    model, reference = (
        cls(k_or_radius, weights=weights).fit(X, y)
        for cls in (estimator_class, getattr(neighbors, estimator_class.__name__))
    )
    assert_allclose(model.predict(queries), reference.predict(queries), rtol=1e-12)
    assert_allclose(model.predict(None), reference.predict(None), rtol=1e-12)
    if hasattr(reference, "predict_proba"):
        assert_allclose(model.predict_proba(queries), reference.predict_proba(queries), rtol=1e-12)


@pytest.mark.parametrize("estimator_class", PREDICTORS)
@pytest.mark.parametrize("weights", WEIGHTS)
def test_predictions_are_bit_identical_across_batches_threads_and_algorithms(estimator_class, weights):
    X, y = make_tied_rows(200)
    queries = np.random.default_rng(1).integers(0, 5, (5000, 3)) / 2
    sample_weight = np.random.default_rng(2).random(200)
    results = []
    for algorithm, n_jobs in [("brute", 1), ("kd_tree", 3), ("ball_tree", 2)]:
        model = estimator_class(weights=weights, algorithm=algorithm, n_jobs=n_jobs).fit(X, y, sample_weight)
        predict = getattr(model, "predict_proba", model.predict)
        results.append(predict(queries))
        assert_array_equal(results[-1], results[0])
        assert_array_equal(predict(queries[4321:4322]), results[0][4321:4322])


@pytest.mark.parametrize("estimator_class", PREDICTORS)
@pytest.mark.parametrize("weights", ["uniform", "inverse_square"])
def test_self_query_equals_refit_with_duplicates(estimator_class, weights):
    X, y = make_tied_rows(120)
    refitted = [
        estimator_class(weights=weights).fit(np.delete(X, row, 0), np.delete(y, row)).predict(X[[row]])[0]
        for row in range(120)
    ]
    assert_array_equal(estimator_class(weights=weights).fit(X, y).predict(None), refitted)


@pytest.mark.parametrize("estimator_class", PREDICTORS)
def test_inverse_square_predicts_target_of_exact_match(estimator_class):
    X, y = make_distinct_rows(50)
    assert_array_equal(estimator_class(weights="inverse_square").fit(X, y).predict(X), y)


@pytest.mark.parametrize("estimator_class", PREDICTORS)
def test_all_zero_weights_raise_from_any_thread(estimator_class):
    X, y = make_distinct_rows(2000)
    with pytest.raises(ValueError, match="zero weights"):
        estimator_class(weights=np.zeros_like, n_jobs=2).fit(X, y).predict(X)


@pytest.mark.parametrize("estimator_class", PREDICTORS)
def test_zero_weight_equals_removing_row(estimator_class):
    X, y = make_tied_rows(200)
    sample_weight = np.random.default_rng(1).integers(0, 3, 200)
    is_eligible = sample_weight > 0
    weighted, trimmed = (
        estimator_class().fit(X, y, sample_weight),
        estimator_class().fit(X[is_eligible], y[is_eligible], sample_weight[is_eligible]),
    )
    assert_array_equal(weighted.predict(X), trimmed.predict(X))
    assert_array_equal(weighted.predict(None)[is_eligible], trimmed.predict(None))


def test_class_weights_multiply_votes():
    X, y = [[0], [1], [2], [3]], ["common", "common", "rare", "common"]
    assert_allclose(KNeighborsClassifier(3, class_weight={"rare": 6}).fit(X, y).predict_proba([[0]]), [[0.25, 0.75]])
    assert_allclose(KNeighborsClassifier(4, class_weight="balanced").fit(X, y).predict_proba([[0]]), [[0.5, 0.5]])
    assert KNeighborsClassifier(1, class_weight={"common": 0}).fit(X, y).predict([[0]]) == "rare"


@pytest.mark.parametrize(("tie_break", "expected_label"), [("label", "a"), ("nearest", "b")])
def test_tied_votes(tie_break, expected_label):
    model = KNeighborsClassifier(5, tie_break=tie_break).fit([[0], [1], [2], [3], [4]], list("cbaab"))
    assert model.predict([[0]]) == expected_label


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("tie_break", ["label", "nearest"])
def test_including_ties_makes_row_order_irrelevant(weights, tie_break):
    X, y = make_tied_rows(60)
    order = np.random.default_rng(1).permutation(60)
    queries = np.random.default_rng(2).integers(0, 5, (300, 3)) / 2
    model = KNeighborsClassifier(3, weights=weights, tie_break=tie_break, include_ties=True)
    assert_array_equal(model.fit(X, y).predict(queries), model.fit(X[order], y[order]).predict(queries))


def test_include_ties_affects_vote_but_not_kneighbors():
    model = KNeighborsRegressor(2, include_ties=True).fit([[0], [1], [-1], [2]], [0, 3, 6, 100])
    assert model.predict([[0]]) == 3
    assert model.kneighbors([[0]], return_distance=False).tolist() == [[0, 1]]


@pytest.mark.parametrize(("row_count", "k"), [(1, 1), (12, 3), (13, 4), (100, 10)])
def test_sqrt_is_rounded(row_count, k):
    X, y = make_distinct_rows(row_count)
    model = KNeighborsRegressor("sqrt").fit(X, y)
    assert model.n_neighbors_ == k
    assert_array_equal(model.predict(X), KNeighborsRegressor(k).fit(X, y).predict(X))


@pytest.mark.parametrize("outputs", [(), (1,), (2,)])
def test_return_std_equals_std_of_neighbor_targets(outputs):
    X, _ = make_distinct_rows(1500)
    y = np.random.default_rng(1).normal(size=(1500, *outputs))
    model = KNeighborsRegressor().fit(X, y)
    mean, std = model.predict(X, return_std=True)
    assert_array_equal(mean, model.predict(X), strict=True)
    assert std.shape == y.shape
    assert_allclose(std, y[model.kneighbors(X, return_distance=False)].std(axis=1))


def test_outputs_may_differ_in_type():
    y = pd.DataFrame({"size": [1, 2, 3], "name": ["x", "y", "x"]})
    model = KNeighborsClassifier(1).fit([[0], [1], [2]], y)
    assert model.predict([[1], [2]]).tolist() == [[2, "y"], [3, "x"]]
    assert model.score([[0], [0], [2]], y) == 2 / 3


def test_empty_radius_gives_nan_for_integer_targets():
    model = RadiusNeighborsRegressor(1).fit([[0], [1]], [1, 2])
    with pytest.warns(UserWarning, match="no neighbors") as caught:
        predicted = model.predict([[0]] + [[50]] * 5000)
    assert len(caught) == 1
    assert_array_equal(predicted, [1.5] + [np.nan] * 5000)


def test_empty_radius_raises_or_gives_outlier_label():
    X, y, queries = [[0], [1], [2]], ["a", "b", "b"], [[-1], [50]]
    with pytest.raises(ValueError, match=r"No neighbors found for test samples \[1\]"):
        RadiusNeighborsClassifier().fit(X, y).predict(queries)
    model = RadiusNeighborsClassifier(outlier_label="most_frequent").fit(X, y)
    assert model.predict(queries).tolist() == ["a", "b"]
    assert model.predict_proba(queries).tolist() == [[1, 0], [0, 1]]
    with pytest.warns(UserWarning, match="not in training classes"):
        assert model.set_params(outlier_label="unknown").fit(X, y).predict(queries).tolist() == ["a", "unknown"]


@pytest.mark.parametrize("constant", [False, True])
def test_scores_match_scikit_learn(constant):
    X, y = make_tied_rows(100)
    y = np.c_[y, np.ones(100) if constant else y[::-1]]
    sample_weight = np.random.default_rng(1).integers(0, 4, 100)
    regressor, classifier = KNeighborsRegressor().fit(X, y), KNeighborsClassifier().fit(X, y[:, 0])
    assert regressor.score(X, y, sample_weight) == pytest.approx(
        metrics.r2_score(y, regressor.predict(X), sample_weight=sample_weight)
    )
    expected = metrics.accuracy_score(y[:, 0], classifier.predict(X), sample_weight=sample_weight)
    assert classifier.score(X, y[:, 0], sample_weight) == pytest.approx(expected)


def test_score_raises_for_incompatible_labels():
    X, y = make_tied_rows(20)
    model = KNeighborsClassifier().fit(X, y)
    with pytest.raises(ValueError, match="labels like"):
        model.score(X, y.astype(str))
    with pytest.raises(ValueError, match="Cannot score"):
        model.score(X, y[:1])


def test_one_search_gives_labels_and_probabilities():
    X, y = make_tied_rows(100)
    model = KNeighborsClassifier(weights="distance", include_ties=True).fit(X, y)
    predictor = get_predictor(model)
    result, vote = predictor.search(X + 0.5), predictor.vote
    assert_array_equal(vote.predict(result), model.predict(X + 0.5))
    assert_array_equal(vote.finalize_proba(vote.compute_proba(result)), model.predict_proba(X + 0.5))


def test_r2_is_zero_for_mispredicted_constant_target():
    X, y = make_distinct_rows(20)
    assert KNeighborsRegressor().fit(X, y).score(X[:3], [0.1] * 3) == 0


@pytest.mark.parametrize(("param", "value"), [("weights", ["uniform"]), ("include_ties", "no")])
def test_predict_names_invalid_vote_param(param, value):
    X, y = make_distinct_rows(20)
    with pytest.raises(ValueError, match=f"{param} must be"):
        KNeighborsClassifier().fit(X, y).set_params(**{param: value}).predict(X)
