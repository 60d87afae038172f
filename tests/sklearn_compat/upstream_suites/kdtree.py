"""SciPy's tests of its KD-trees."""

from upstream_suites import DID_NOT_RAISE, Suite

EXPECTED_FAILURES = {
    "test_kdtree_weights": (AttributeError, "It calls the private _build_weights."),
    "test_kdtree_attributes": (AssertionError, "It expects data to alias the caller's array. knn_fast copies it."),
    "test_query_pairs_eps": (AssertionError, "It expects eps to add pairs beyond r. Our result is exact."),
    "test_ckdtree_parallel": (
        DID_NOT_RAISE,
        "It expects an error if the CPU count is unknown. knn_fast does not raise.",
    ),
}

# These create no tree: they test SciPy's rectangles, distance functions and node class.
TESTS_WITHOUT_FIT = {
    "Test_rectangle.test_max_inside",
    "Test_rectangle.test_max_one_side",
    "Test_rectangle.test_max_two_sides",
    "Test_rectangle.test_min_inside",
    "Test_rectangle.test_min_one_side",
    "Test_rectangle.test_min_two_sides",
    "Test_rectangle.test_split",
    "test_distance_l1",
    "test_distance_l2",
    "test_distance_linf",
    "test_distance_matrix",
    "test_distance_matrix_looping",
    "test_distance_vectorization",
    "test_kdtree_comparisons",
}

SUITE = Suite(
    package="scipy",
    files=["spatial/tests/test_kdtree.py"],
    replaced_names={f"scipy.spatial:{name}": f"knn_fast.spatial:{name}" for name in ["KDTree", "cKDTree"]},
    entry_point="knn_fast.spatial._arguments:convert_coordinates",
    expected_failures=EXPECTED_FAILURES,
    tests_without_fit=TESTS_WITHOUT_FIT,
    reference_modules=("knn_fast.spatial._scipy_nodes",),
)
