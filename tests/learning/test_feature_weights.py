"""`feature_weights="learn"`, and the loss that it minimizes."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.special import softmax

import knn_fast
from knn_fast import KNeighborsClassifier, KNeighborsRegressor, NearestNeighbors, RadiusNeighborsClassifier
from knn_fast._kernels import reduction

ROW_COUNT = 400


def make_data(seed=0):
    """Only the first two columns matter, and the others have far larger values."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(ROW_COUNT, 10)) * [1, 0.01, *[50] * 8]
    return X, np.sin(2 * X[:, 0]) + 100 * X[:, 1]


def compute_loss(rows, targets, row_weights, neighbor_ids, weights, is_classification, power):
    """Column 0 is categorical, and a missing value is at a difference of 0.7."""
    total = 0
    for query_id, ids in enumerate(neighbor_ids):
        differences = np.abs(rows[ids] - rows[query_id])
        differences[:, 0] = differences[:, 0] > 0
        shares = softmax(np.log(row_weights[ids]) - np.nan_to_num(differences, nan=0.7) ** power @ weights)
        if is_classification:
            losses = -np.log(shares @ (targets[ids] == targets[query_id]) + 0.05)
        else:
            losses = (shares @ targets[ids] - targets[query_id]) ** 2
        total += row_weights[query_id] * losses.sum()
    return total


@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.parametrize("is_classification", [False, True])
def test_loss_and_gradient_match_finite_differences(is_classification, power):
    rng = np.random.default_rng(0)
    rows = np.where(rng.random((30, 16)) < 0.1, np.nan, rng.random((30, 16)))
    rows[:, 0] = rng.integers(0, 4, 30)
    targets, row_weights, weights = rng.integers(0, 3, (30, 2)), rng.random(30) + 0.5, rng.random(16)
    neighbor_ids = rng.integers(0, 30, (30, 7))
    arrays = (rows, [1, *[np.inf] * 15], [0.7] * 16, targets, row_weights)
    loss = reduction.SoftmaxLoss(*(np.array(array, np.float32) for array in arrays), is_classification, power == 2, 7)
    gradient = np.zeros(16, np.float32)
    total = loss.add_gradient(np.arange(30), neighbor_ids, weights.astype(np.float32), gradient)

    def compute_expected(weights):
        return compute_loss(rows, targets, row_weights, neighbor_ids, weights, is_classification, power)

    expected = [
        (compute_expected(weights + step) - compute_expected(weights - step)) / 2e-6 for step in np.eye(16) * 1e-6
    ]
    assert total == pytest.approx(compute_expected(weights), rel=1e-5)
    np.testing.assert_allclose(gradient, expected, atol=1e-4)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "gower"])
@pytest.mark.parametrize("is_classification", [False, True])
def test_irrelevant_columns_get_small_weights(is_classification, metric):
    (X, y), (X_test, y_test) = make_data(), make_data(1)
    model_class = KNeighborsClassifier if is_classification else KNeighborsRegressor
    if is_classification:
        y, y_test = y > 0, y_test > 0
    model = model_class(metric=metric, feature_weights="learn").fit(X, y)
    assert model.feature_weights_.max() == 1
    assert model.feature_weights_[:2].min() > 3 * model.feature_weights_[2:].max()
    unweighted = model_class(metric=metric, scale="standard").fit(X, y)
    assert 1 - model.score(X_test, y_test) < (1 - unweighted.score(X_test, y_test)) / 2


def test_learned_model_equals_model_with_given_weights(tmp_path):
    X, y = make_data()
    model = KNeighborsRegressor(feature_weights="learn").fit(X, y)
    model.save(tmp_path / "model")
    for other in (
        KNeighborsRegressor(feature_weights=model.feature_weights_, scale="standard").fit(X, y),
        KNeighborsRegressor(feature_weights="learn", n_jobs=1, algorithm="brute").fit(X, y),
        knn_fast.load(tmp_path / "model"),
        pickle.loads(pickle.dumps(model)),
    ):
        np.testing.assert_array_equal(other.feature_weights_, model.feature_weights_)
        np.testing.assert_array_equal(other.kneighbors(X + 0.001), model.kneighbors(X + 0.001))


def test_unscaled_weights_compensate_for_units():
    X, y = make_data()
    standardized, unscaled = (KNeighborsRegressor(feature_weights="learn", scale=s).fit(X, y) for s in ("auto", None))
    ratios = unscaled.feature_weights_ * X.std(axis=0) / standardized.feature_weights_
    np.testing.assert_allclose(ratios, ratios[0], rtol=1e-2)


def test_mixed_table_with_missing_values_and_vectors():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "ignored": rng.random(ROW_COUNT),
            "size": rng.random(ROW_COUNT),
            "color": rng.choice(list("abcd"), ROW_COUNT),
            "town": rng.choice(list("abcd"), ROW_COUNT),
            "constant": 7,
            "noise": list(rng.random((ROW_COUNT, 12))),
        }
    )
    y = (frame["size"] > 0.5) ^ (frame["color"] < "c")
    frame.loc[::15, "size"] = frame.loc[::17, "color"] = None
    model = KNeighborsClassifier(feature_weights="learn", ignore_features=["ignored"], p=1).fit(frame, y)
    weights = dict(zip(frame, model.feature_weights_, strict=True))
    assert weights["ignored"] == weights["constant"] == 0
    assert min(weights["size"], weights["color"]) > 3 * max(weights["town"], weights["noise"]) > 0


def test_each_output_contributes_whatever_its_unit():
    X, _ = make_data()
    weights = KNeighborsRegressor(feature_weights="learn").fit(X, X[:, [1, 4]]).feature_weights_
    assert weights[[1, 4]].min() > 5 * np.delete(weights, [1, 4]).max()


@pytest.mark.parametrize("minor_weight", [0, 1e-4])
def test_sample_weight_selects_rows_to_learn_from(minor_weight):
    X, _ = make_data()
    is_major = np.arange(ROW_COUNT) < 150
    y = np.where(is_major, X[:, 2], X[:, 3]) > 0
    model = RadiusNeighborsClassifier(feature_weights="learn").fit(X, y, np.where(is_major, 1, minor_weight))
    assert model.feature_weights_[2] == 1 > 3 * model.feature_weights_[3]


def test_copies_do_not_hide_relevant_columns():
    X, y = make_data()
    weights = KNeighborsRegressor(feature_weights="learn").fit(np.tile(X, (3, 1)), np.tile(y, 3)).feature_weights_
    assert weights[:2].min() > 3 * weights[2:].max()


@pytest.mark.parametrize(
    ("X", "y"), [([[0, 1], [1, 0]], [0, 1]), ([[1, 2]] * 9, range(9)), (np.arange(18).reshape(9, 2), [5] * 9)]
)
def test_uninformative_data_gives_equal_weights(X, y):
    np.testing.assert_allclose(KNeighborsRegressor(1, feature_weights="learn").fit(X, y).feature_weights_, [1, 1])


def test_given_weights_are_reported_for_each_input_column():
    X = np.eye(3)
    assert NearestNeighbors().fit(X).feature_weights_.tolist() == [1, 1, 1]
    assert NearestNeighbors(feature_weights={2: 5}, ignore_features=[0]).fit(X).feature_weights_.tolist() == [0, 1, 5]


@pytest.mark.parametrize(
    ("model", "convert", "message"),
    [
        (NearestNeighbors(), np.asarray, "needs y"),
        (KNeighborsRegressor(metric="cosine"), np.asarray, "needs one of the metrics"),
        (KNeighborsRegressor(metric_params={"w": [1] * 10}), np.asarray, "cannot be combined"),
        (KNeighborsRegressor(), sparse.csr_array, "needs dense input"),
        (KNeighborsRegressor(), lambda X: X[1:], "inconsistent numbers"),
        (KNeighborsRegressor(scale=None), lambda X: np.where(X > 140, np.inf, X), "infinity"),
    ],
)
def test_unsupported_input_raises(model, convert, message):
    X, y = make_data()
    with pytest.raises(ValueError, match=message):
        model.set_params(feature_weights="learn").fit(convert(X), y)


def test_noise_columns_are_pruned_and_an_interaction_is_kept():
    X = np.random.default_rng(0).normal(size=(1000, 23))
    weights = KNeighborsRegressor(feature_weights="learn").fit(X, X[:, 0] * X[:, 1] + X[:, 2]).feature_weights_
    assert weights[:3].min() > 0.3
    assert 0 < np.median(weights[3:]) < 0.02
