import numpy as np
import pytest


@pytest.fixture(params=["auto", "brute", "kd_tree", "ball_tree"])
def algorithm(request):
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)
