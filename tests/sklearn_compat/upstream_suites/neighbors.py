"""scikit-learn's tests of its neighbors estimators, trees and graphs."""

from upstream_suites import DID_NOT_RAISE, Suite

CLASS_AND_FUNCTION_NAMES = [
    "BallTree",
    "KDTree",
    "KNeighborsClassifier",
    "KNeighborsRegressor",
    "KNeighborsTransformer",
    "NearestNeighbors",
    "RadiusNeighborsClassifier",
    "RadiusNeighborsRegressor",
    "RadiusNeighborsTransformer",
    "kneighbors_graph",
    "radius_neighbors_graph",
]

ROW_ORDER = AssertionError, "It expects unsorted radius results in row order. knn_fast sorts by distance."

EXPECTED_FAILURES = {
    "test_auto_algorithm": (AttributeError, "It reads the private _fit_method."),
    "test_neighbors_minkowski_semimetric_algo_warn": (
        DID_NOT_RAISE,
        "It expects a warning and the private _fit_method for p < 1. Our search is exact there, with no warning.",
    ),
    "test_neighbors_minkowski_semimetric_algo_error": (
        DID_NOT_RAISE,
        "It expects a tree to reject p < 1. knn_fast's trees accept it.",
    ),
    "test_k_and_radius_neighbors_train_is_not_query": ROW_ORDER,
    "test_k_and_radius_neighbors_duplicates": ROW_ORDER,
    r"test_neighbors_metrics\[.*-(braycurtis|canberra|haversine|mahalanobis|minkowski|seuclidean)\]": (
        DID_NOT_RAISE,
        "It expects kd_tree to reject metrics that knn_fast accepts.",
    ),
    "test_predict_sparse_ball_kd_tree": (
        DID_NOT_RAISE,
        "It expects a tree to reject sparse queries. knn_fast accepts them.",
    ),
    "test_precomputed_sparse_invalid": (
        DID_NOT_RAISE,
        "It expects a graph to need k + 1 entries a row. A row is excluded by its id, so k others are enough.",
    ),
    "test_neighbors_validate_parameters": (
        ValueError,
        "It expects haversine on three columns to fail in predict. knn_fast raises in fit.",
    ),
}

# These fit nothing: they test scikit-learn's own helpers, or an estimator that was never fitted.
TESTS_WITHOUT_FIT = {
    "test_is_sorted_by_data",
    "test_not_fitted_error_gets_raised",
    "test_sort_graph_by_row_values",
    "test_sort_graph_by_row_values_bad_sparse_format",
    "test_sort_graph_by_row_values_copy",
    "test_sort_graph_by_row_values_warning",
    "test_valid_metrics_has_no_duplicate",
}

SUITE = Suite(
    package="sklearn",
    files=[f"neighbors/tests/test_{name}.py" for name in ["neighbors", "neighbors_pipeline", "graph"]],
    replaced_names={f"sklearn.neighbors:{name}": f"knn_fast:{name}" for name in CLASS_AND_FUNCTION_NAMES},
    entry_point="knn_fast._model.state:fit_encoder",
    expected_failures=EXPECTED_FAILURES,
    tests_without_fit=TESTS_WITHOUT_FIT,
    reference_modules=("sklearn.cluster", "sklearn.manifold"),
    # The tests tell a k-nearest estimator from a radius estimator by this base class.
    replaced_test_globals=(("KNeighborsMixin", "knn_fast._estimators.base:KNeighborsMixin"),),
    min_pass_fraction=0.89,  # several of its tests require errors for input that knn_fast supports
)
