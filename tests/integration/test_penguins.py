"""Mixed distances on a real table with text and missing values. bench/mixed_tables.py checks two large ones."""

from pathlib import Path

import pandas as pd
import pytest
from support.table_oracle import assert_libraries_agree_with_oracle


@pytest.mark.parametrize("k", [5, 172])
@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "gower"])
def test_mixed_distances_match_oracle(metric, k):
    penguins = pd.read_csv(Path(__file__).parents[2] / "examples" / "penguins.csv")
    assert_libraries_agree_with_oracle(penguins[1::2], penguins, metric, k)
