"""`isinstance` against scikit-learn's neighbor classes, which libraries such as imbalanced-learn test."""

import subprocess
import sys

import pytest
from sklearn import neighbors

import knn_fast

CLASS_NAMES = sorted(name for name in set(knn_fast.__all__) & set(neighbors.__all__) if name[0].isupper())
ESTIMATOR_NAMES = [name for name in CLASS_NAMES if not name.endswith("Tree")]


@pytest.mark.parametrize("name", ESTIMATOR_NAMES)
def test_estimator_is_instance_of_its_counterpart_only(name):
    estimator = getattr(knn_fast, name)()
    assert [other for other in CLASS_NAMES if isinstance(estimator, getattr(neighbors, other))] == [name]
    assert estimator.__class__ is type(estimator)


def test_subclass_created_before_scikit_learn_is_imported():
    script = """
import sys, knn_fast
model = type("Subclass", (knn_fast.KNeighborsClassifier,), {})(1).fit([[0], [1]], [0, 1])
assert not isinstance(model, dict) and "sklearn" not in sys.modules
from sklearn.neighbors import KNeighborsClassifier
assert isinstance(model, KNeighborsClassifier)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
