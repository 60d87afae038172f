"""Benchmarks of knn_fast against other libraries. README.md describes them."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))  # for the oracles in tests/support
