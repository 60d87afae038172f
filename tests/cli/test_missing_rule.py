"""The flag --missing-rule."""

import pytest

import knn_fast


@pytest.mark.parametrize(("flags", "expected_label"), [([], "partial"), (["--missing-rule", "max_distance"], "low")])
def test_rule_decides_whether_incomplete_row_is_nearest(fit_text, flags, expected_label):
    fit_text("a,b,y\n0.5,0.5,low\n10.5,10.5,high\n5.5,,partial\n", *flags)
    assert knn_fast.load("m").predict([[5.5, 5.0]]).tolist() == [expected_label]
