"""The memory of sparse explanations, and the display of control characters."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from knn_fast import KNeighborsClassifier


@pytest.mark.parametrize("metric", ["cosine", "euclidean", "hamming"])
def test_sparse_explanation_allocates_nothing_per_column(metric):
    column_count = 2**22
    dense_rows = np.random.default_rng(0).integers(3, size=(20, 8)).astype(float)
    compact, labels = sparse.csr_array(dense_rows), np.arange(20) % 2
    X = sparse.csr_array((compact.data, compact.indices * 1000, compact.indptr), shape=(20, column_count))
    model = KNeighborsClassifier(metric=metric).fit(X, labels)
    expected = KNeighborsClassifier(metric=metric).fit(dense_rows, labels).explain(dense_rows[:4]).column_shares
    str(model.explain(X[:1]))  # completes the lazy imports
    tracemalloc.start()
    explanation = model.explain(X[:4])
    text = str(explanation)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < column_count // 4
    np.testing.assert_allclose(explanation.column_shares[:, :8000:1000].toarray(), expected, atol=1e-15)
    assert f"x{expected[1].argmax() * 1000} {expected[1].max():.0%}" in text


def test_control_characters_are_escaped_only_in_the_text():
    X, labels = pd.DataFrame({"x\r\x1b[0m": [0, 1]}), ["\x1b[2Ja", "b\nc"]
    explanation = KNeighborsClassifier(2).fit(X, labels).explain(X[:1])
    lines = str(explanation).split("\n")
    assert len(lines) == 4
    assert all(line.isprintable() for line in lines)
    assert r"'b\nc'" in lines[3]
    assert r"'x\r\x1b[0m' 100%" in lines[3]
    assert explanation.labels.tolist() == labels
