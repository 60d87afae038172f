"""scikit-learn's tests of `KNNImputer`."""

from upstream_suites import Suite

SUITE = Suite(
    package="sklearn",
    files=["impute/tests/test_knn.py"],
    replaced_names={"sklearn.impute:KNNImputer": "knn_fast:KNNImputer"},
    entry_point="knn_fast._estimators.imputer:read_imputer_input",
    expected_failures={},
    tests_without_fit={"test_knn_tags"},
)
