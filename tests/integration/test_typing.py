"""A user's script sees no `Any` under mypy."""

import os
import subprocess
import sys
from pathlib import Path

import knn_fast

SCRIPT = """
import knn_fast

X = [[0.0], [1.0]]
classifier = knn_fast.KNeighborsClassifier(1).fit(X, ["a", "b"])
regressor = knn_fast.KNeighborsRegressorCV().fit(X, [0.5, 1.5])
reveal_type(classifier.predict(X))
reveal_type(classifier.predict_proba(X))
reveal_type(classifier.kneighbors(X))
reveal_type(classifier.kneighbors(X, return_distance=False))
reveal_type(regressor.predict(X))
reveal_type(regressor.predict(X, return_std=True))
reveal_type(knn_fast.load("model.knn"))
reveal_type(knn_fast.load("model.knn", knn_fast.KNeighborsClassifier).predict(X))
knn_fast.KNeighborsClassifier(algorithm="octree")  # type: ignore[arg-type]
"""


def test_public_return_types_contain_no_any(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "script.py"]
    environment = os.environ | {"MYPYPATH": str(Path(knn_fast.__file__).parents[1])}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    revealed = [line for line in result.stdout.splitlines() if "Revealed type" in line]
    assert len(revealed) == SCRIPT.count("reveal_type")
    for line in revealed:
        assert "Any" not in line.replace("tuple[Any, ...]", "")  # NumPy's own notation for an unknown shape
