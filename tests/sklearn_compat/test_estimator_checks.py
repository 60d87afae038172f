"""scikit-learn's conformance checks, on every estimator."""

import pytest
from sklearn.utils import estimator_checks

import knn_fast

PREDICTORS = [
    knn_fast.KNeighborsClassifier(),
    knn_fast.KNeighborsClassifier(weights="distance", scale="minmax", include_ties=True, tie_break="nearest"),
    knn_fast.KNeighborsRegressor(),
    knn_fast.RadiusNeighborsClassifier(),
    knn_fast.RadiusNeighborsClassifier(outlier_label="most_frequent"),
    knn_fast.RadiusNeighborsRegressor(),
]
TRANSFORMERS = [knn_fast.KNeighborsTransformer(), knn_fast.RadiusNeighborsTransformer(), knn_fast.KNNImputer()]
OUTLIER_DETECTORS = [knn_fast.LocalOutlierFactor(5), knn_fast.LocalOutlierFactor(5, novelty=True)]
ESTIMATORS = [*PREDICTORS, *TRANSFORMERS, *OUTLIER_DETECTORS, knn_fast.NearestNeighbors()]
WEIGHT_EQUIVALENCE_CHECKS = [
    "check_sample_weight_equivalence_on_dense_data",
    "check_sample_weight_equivalence_on_sparse_data",
]


def get_expected_failures(estimator):
    if isinstance(estimator, knn_fast.KNeighborsClassifier | knn_fast.KNeighborsRegressor):
        return dict.fromkeys(WEIGHT_EQUIVALENCE_CHECKS, "Row weights multiply votes, and so are not repeated rows.")
    if isinstance(estimator, knn_fast.RadiusNeighborsClassifier) and estimator.outlier_label is None:
        return dict.fromkeys(
            WEIGHT_EQUIVALENCE_CHECKS, "The check's queries have no neighbor. It passes with an outlier label."
        )
    return {}


@estimator_checks.parametrize_with_checks(ESTIMATORS, expected_failed_checks=get_expected_failures, xfail_strict=True)
@pytest.mark.filterwarnings("ignore:One or more samples have no neighbors")  # some checks query outside the radius
def test_check_estimator(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator", TRANSFORMERS, ids=repr)
@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_get_feature_names_out_error,
        estimator_checks.check_transformer_get_feature_names_out,
        estimator_checks.check_transformer_get_feature_names_out_pandas,
        estimator_checks.check_set_output_transform,
        estimator_checks.check_set_output_transform_pandas,
        estimator_checks.check_global_output_transform_pandas,
        estimator_checks.check_set_output_transform_polars,
    ],
)
def test_output_checks(estimator, check):
    check(type(estimator).__name__, estimator)
