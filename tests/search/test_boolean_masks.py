"""The kernels that count and list the True entries of a mask."""

import numpy as np
import pytest

from knn_fast._kernels import kernels


@pytest.mark.parametrize("true_fraction", [0, 0.02, 0.5, 1])
@pytest.mark.parametrize("byte_value", [1, 128, 255])
def test_count_and_list_equal_numpy(true_fraction, byte_value):
    rng = np.random.default_rng(0)
    for size in [*range(130), 4095, 4096, 4097, 20_011]:
        values = np.where(rng.random(size + 1) < true_fraction, byte_value, 0).astype(np.uint8)[1:]  # unaligned
        expected_indices = np.flatnonzero(values).astype(np.int32)
        assert kernels.count_true(values.view(bool)) == len(expected_indices)
        np.testing.assert_array_equal(kernels.list_true(values.view(bool)), expected_indices, strict=True)
