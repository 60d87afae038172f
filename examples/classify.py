"""Classify a million points by their ten nearest neighbors among another million, and check some against NumPy."""

import time

import numpy as np

from knn_fast import KNeighborsClassifier, show_config

rng = np.random.default_rng(0)
X, queries = rng.uniform(-1, 1, (2, 1_000_000, 3))


def label_points(points):
    return np.where(np.linalg.norm(points, axis=1) < 0.9, "ball", "corner")


y = label_points(X)
start = time.perf_counter()
model = KNeighborsClassifier(n_neighbors=10).fit(X, y)
predictions = model.predict(queries)
seconds = time.perf_counter() - start

show_config()
print(f"fit + predict: {len(X):,} rows, {len(queries):,} queries, {model.algorithm_}, {seconds:.2f} s")
print(f"accuracy: {np.mean(predictions == label_points(queries)):.4f}")

row_ids = model.kneighbors(queries[:3], return_distance=False)
expected_row_ids = [np.argsort(np.linalg.norm(X - query, axis=1), kind="stable")[:10] for query in queries[:3]]
print("same neighbors as NumPy:", np.array_equal(row_ids, expected_row_ids))
