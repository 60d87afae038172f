"""Fit and predict with an installed copy, and compare the result with NumPy."""

import sysconfig

import numpy as np

import knn_fast

assert knn_fast.__file__.startswith(sysconfig.get_path("platlib")), f"not an installed copy: {knn_fast.__file__}"
knn_fast.show_config()
rng = np.random.default_rng(0)
for columns in (3, 100):
    X, queries = rng.normal(size=(2, 20_000, columns))
    y = np.where(X[:, 0] > 0, "east", "west")
    model = knn_fast.KNeighborsClassifier().fit(X, y)
    predicted = model.predict(queries)
    nearest = [np.argsort(((X - query) ** 2).sum(axis=1))[:5] for query in queries[:50]]
    np.testing.assert_array_equal(model.kneighbors(queries[:50], return_distance=False), nearest)
    np.testing.assert_array_equal(predicted[:50], np.sort(y[nearest])[:, 2])
    print(f"{len(predicted)} predictions on {columns} columns by {model.algorithm_}")
