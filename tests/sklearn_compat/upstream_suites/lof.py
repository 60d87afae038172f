"""scikit-learn's tests of `LocalOutlierFactor`."""

from upstream_suites import DID_NOT_RAISE, Suite

SUITE = Suite(
    package="sklearn",
    files=["neighbors/tests/test_lof.py"],
    replaced_names={"sklearn.neighbors:LocalOutlierFactor": "knn_fast:LocalOutlierFactor"},
    entry_point="knn_fast._model.state:fit_encoder",
    expected_failures={
        "test_lof_duplicate_samples": (
            DID_NOT_RAISE,
            "It expects a warning that duplicates give incorrect scores. knn_fast's are finite, with no warning.",
        ),
    },
    tests_without_fit=set(),
)
