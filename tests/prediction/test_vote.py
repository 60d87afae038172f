"""Votes on synthetic search results, compared with a per-query Python oracle."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from knn_fast._prediction import ClassVote, MeanVote, encode_class_targets, encode_regression_targets
from knn_fast._search import RaggedResult, RectangularResult

ROW_COUNT = 60
KERNEL_NAMES = ["distance", "inverse_square", "triangular", "epanechnikov", "gaussian"]
WEIGHTS = ["uniform", *KERNEL_NAMES, lambda distances: 1 / (1 + distances)]


def make_random_result(rng, is_ragged, query_count=80, k=7):
    """Return a result, and its (distances, row_ids) for each query. Exact matches and tied votes are common."""
    counts = rng.integers(1, 2 * k, query_count) if is_ragged else np.full(query_count, k)
    distances = [np.sort(rng.choice([0.0, 1.0, 2.0, 4.0], count, p=[0.04, 0.32, 0.32, 0.32])) for count in counts]
    row_ids = [rng.choice(ROW_COUNT, count, replace=False) for count in counts]
    if is_ragged:
        result = RaggedResult(np.concatenate(distances), np.concatenate(row_ids), np.r_[0, counts.cumsum()])
    else:
        result = RectangularResult(np.array(distances), np.array(row_ids))
    return result, list(zip(distances, row_ids, strict=True))


def make_single_query_result(distances):
    return RectangularResult(np.array([distances], float), np.array([range(len(distances))]))


def predict_proba(vote, result):
    return vote.finalize_proba(vote.compute_proba(result))


def compute_expected_weights(weights, distances):
    if callable(weights):
        return weights(distances)
    if weights in ("distance", "inverse_square"):
        if distances[0] == 0:
            return (distances == 0).astype(float)
        return 1 / distances ** (1 if weights == "distance" else 2)
    bandwidth = distances[-1] * (1 + 1 / len(distances))
    scaled = distances / bandwidth if bandwidth else distances
    return {
        "uniform": np.ones(len(distances)),
        "triangular": 1 - scaled,
        "epanechnikov": 1 - scaled * scaled,
        "gaussian": np.exp(-scaled * scaled / 2),
    }[weights]


@pytest.mark.parametrize("is_ragged", [False, True])
@pytest.mark.parametrize("has_row_weights", [False, True])
@pytest.mark.parametrize("weights", WEIGHTS)
class TestAgainstOracle:
    @pytest.mark.parametrize("tie_break", ["label", "nearest"])
    def test_class_vote_matches_oracle(self, weights, has_row_weights, is_ragged, tie_break):
        rng = np.random.default_rng(0)
        y = np.c_[np.arange(ROW_COUNT) % 4, rng.permutation(ROW_COUNT) % 40]
        row_weights = rng.integers(1, 3, ROW_COUNT).astype(float) if has_row_weights else np.ones(ROW_COUNT)
        result, neighbor_lists = make_random_result(rng, is_ragged)
        targets = encode_class_targets(y)
        vote = ClassVote(targets, row_weights if has_row_weights else None, weights, tie_break=tie_break)
        y_pred, proba = vote.predict(result), predict_proba(vote, result)
        for query_index, (distances, row_ids) in enumerate(neighbor_lists):
            neighbor_weights = compute_expected_weights(weights, distances) * row_weights[row_ids]
            for output_index, labels in enumerate(y[row_ids].T):
                scores = np.bincount(labels, neighbor_weights, y[:, output_index].max() + 1)
                assert_allclose(proba[output_index][query_index], scores / scores.sum(), rtol=1e-13)
                tied_indices = np.flatnonzero(scores[labels] == scores.max())
                if tie_break == "nearest" and is_ragged:
                    tied_indices = tied_indices[distances[tied_indices] == distances[tied_indices[0]]]
                elif tie_break == "nearest":
                    tied_indices = tied_indices[:1]
                assert y_pred[query_index, output_index] == labels[tied_indices].min()

    def test_mean_vote_matches_oracle(self, weights, has_row_weights, is_ragged):
        rng = np.random.default_rng(1)
        y = rng.normal(1e6, 1, (ROW_COUNT, 2))
        row_weights = rng.random(ROW_COUNT) if has_row_weights else np.ones(ROW_COUNT)
        result, neighbor_lists = make_random_result(rng, is_ragged)
        vote = MeanVote(encode_regression_targets(y), row_weights if has_row_weights else None, weights)
        mean, std = vote.predict(result, return_std=True)
        for query_index, (distances, row_ids) in enumerate(neighbor_lists):
            neighbor_weights = compute_expected_weights(weights, distances) * row_weights[row_ids]
            expected_mean = np.average(y[row_ids], axis=0, weights=neighbor_weights)
            expected_variance = np.average((y[row_ids] - expected_mean) ** 2, axis=0, weights=neighbor_weights)
            assert_allclose(mean[query_index], expected_mean, rtol=1e-14)
            assert_allclose(std[query_index], np.sqrt(expected_variance), atol=1e-8)


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("selection", [np.s_[:, :3], np.s_[5:9, :1], np.s_[::3, ::2]])
def test_strided_result_gives_the_same_predictions_as_its_copy(weights, selection):
    rng = np.random.default_rng(2)
    result, _ = make_random_result(rng, is_ragged=False)
    strided = RectangularResult(result.distances[selection], result.row_ids[selection])
    contiguous = RectangularResult(strided.distances.copy(), strided.row_ids.copy())
    class_vote = ClassVote(encode_class_targets(np.arange(ROW_COUNT) % 3), rng.random(ROW_COUNT), weights)
    mean_vote = MeanVote(encode_regression_targets(rng.random(ROW_COUNT)), None, weights)
    for predict in (class_vote.predict, partial(predict_proba, class_vote), mean_vote.predict):
        assert_array_equal(predict(strided), predict(contiguous))


def test_vote_needs_only_the_targets_of_the_neighbors():
    rng = np.random.default_rng(3)
    targets = encode_class_targets(rng.choice(list("abc"), ROW_COUNT))
    result, _ = make_random_result(rng, is_ragged=False)
    local_result = RectangularResult(result.distances, np.arange(result.row_ids.size).reshape(result.row_ids.shape))
    local_vote = ClassVote(targets.select_rows(result.row_ids.ravel()), None, "distance")
    expected = predict_proba(ClassVote(targets, None, "distance"), result)
    assert_array_equal(predict_proba(local_vote, local_result), expected)


@pytest.mark.parametrize("magnitude", [5e-324, 1e-310, 1e-170, 1.0, 1e170, 1e307])
@pytest.mark.parametrize(("weights", "expected"), [("distance", [2 / 3, 1 / 3]), ("inverse_square", [0.8, 0.2])])
def test_inverse_weights_are_correct_at_any_magnitude(magnitude, weights, expected):
    vote = ClassVote(encode_class_targets([0, 1]), None, weights)
    assert_allclose(predict_proba(vote, make_single_query_result([magnitude, 2 * magnitude])), [expected])


@pytest.mark.parametrize("weights", ["distance", "inverse_square", lambda distances: 1 / distances**2])
def test_exact_matches_get_all_the_weight(weights):
    vote = MeanVote(encode_regression_targets([1, 3, 100]), None, weights)
    assert vote.predict(make_single_query_result([0, 0, 1e-100])) == 2


@pytest.mark.parametrize("weights", [*KERNEL_NAMES, "uniform", np.ones_like, np.reciprocal])
def test_row_at_infinite_distance_does_not_vote(weights):
    vote = MeanVote(encode_regression_targets([1, 3, 101]), None, weights)
    assert vote.predict(make_single_query_result([1, 2, np.inf])) == vote.predict(make_single_query_result([1, 2]))
    with pytest.warns(UserWarning, match="no neighbors"):
        assert np.isnan(vote.predict(make_single_query_result([np.inf] * 3)))


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (np.zeros_like, "zero weights"),
        (lambda distances: -distances, "negative"),
        (lambda distances: distances * np.nan, "NaN"),
        (lambda distances: distances[:, 0], "shape"),
        ("nearest", "weights must be"),
    ],
)
def test_invalid_weights_raise(weights, message):
    class_vote = ClassVote(encode_class_targets([0, 1]), None, weights)
    mean_vote = MeanVote(encode_regression_targets([0, 1]), None, weights)
    for vote in (class_vote, mean_vote):
        with pytest.raises(ValueError, match=message):
            vote.predict(make_single_query_result([1, 2]))


def test_invalid_tie_break_raises():
    with pytest.raises(ValueError, match="tie_break must be"):
        ClassVote(encode_class_targets([0, 1]), tie_break="random").predict(make_single_query_result([1, 2]))


def test_weight_function_cannot_modify_the_result():
    result = make_single_query_result([1, 2])
    vote = MeanVote(encode_regression_targets([0, 1]), None, lambda distances: np.reciprocal(distances, out=distances))
    vote.predict(result)
    assert_array_equal(result.distances, [[1, 2]])


def test_radius_is_the_kernel_bandwidth():
    result = RaggedResult(np.array([1.0, 3.0, 4.0, 4.0]), np.array([0, 1, 0, 1]), np.array([0, 2, 4]))
    vote = MeanVote(encode_regression_targets([0, 1]), None, "triangular", radius=4.0)
    # All neighbors of the second query are on the radius boundary, so they get equal weights.
    assert_array_equal(vote.predict(result), [0.25, 0.5])
