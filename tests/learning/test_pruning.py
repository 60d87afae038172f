"""Learned weights prune noise columns, and keep columns that matter only through an interaction."""

import numpy as np

from knn_fast import KNeighborsRegressor


def test_noise_columns_are_pruned_and_an_interaction_is_kept():
    survivor_count = 0
    for seed in range(4):
        generator = np.random.default_rng(seed)
        X = generator.normal(size=(1500, 24))
        y = X[:, 0] + X[:, 1] + 2 * np.sign(X[:, 2] * X[:, 3]) + generator.normal(size=1500)
        is_kept = KNeighborsRegressor(feature_weights="learn", metric="manhattan").fit(X, y).feature_weights_ > 0.005
        assert is_kept[:4].all()
        survivor_count += is_kept[4:].sum()
    assert survivor_count <= 1
