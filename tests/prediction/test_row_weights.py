"""Row weights from `sample_weight` and `class_weight`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from knn_fast._prediction import compute_row_weights, encode_class_targets


def test_class_and_sample_weights_are_multiplied():
    targets = encode_class_targets(["a", "a", "b", "c"])
    assert_array_equal(compute_row_weights(targets, [1, 2, 3, 4], {"a": 10, "c": 0}), [10, 20, 3, 0])


def test_balanced_class_weight_gives_each_class_the_same_total():
    targets = encode_class_targets([0, 0, 0, 1, 2])
    assert_allclose(compute_row_weights(targets, None, "balanced"), [5 / 9, 5 / 9, 5 / 9, 5 / 3, 5 / 3])
    assert_allclose(compute_row_weights(targets, [1, 1, 2, 8, 0], "balanced"), [1.5, 1.5, 3, 6, 0])


def test_class_weights_of_several_outputs_are_multiplied():
    targets = encode_class_targets([[0, 0], [0, 1], [1, 1]])
    assert_array_equal(compute_row_weights(targets, None, [{0: 2}, {1: 3}]), [2, 6, 3])


@pytest.mark.parametrize(
    ("sample_weight", "class_weight", "message"),
    [
        ([1, -1], None, "row 1 gets -1"),
        ([np.nan, 1], None, "row 0 gets nan"),
        (np.ma.array([1.0, 2.0], mask=[0, 1]), None, "row 1 gets nan"),
        ([1, 1e308], None, "row 1 .* Scale the weights down"),
        ([0, 0], None, "every row weight zero"),
        ([1, 1, 1], None, "2 rows"),
        (["a", "b"], None, "sample_weight must hold numbers"),
        (None, {"a": "x"}, "class_weight must hold numbers"),
        (None, {"c": 2}, "not among the classes"),
        (None, {"a": -1}, "not negative"),
        (None, "even", "class_weight must be"),
        (None, [{}, {}], "1 outputs"),
    ],
)
def test_invalid_row_weights_raise(sample_weight, class_weight, message):
    with pytest.raises(ValueError, match=message):
        compute_row_weights(encode_class_targets(["a", "b"]), sample_weight, class_weight)
