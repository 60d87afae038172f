"""Distance statistics of a sample of the embedded rows, and the clustering of such a sample."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from knn_fast._kernels import kernels
from knn_fast._typing import Float32Array

SAMPLE_QUERY_COUNT = 32
CENTER_GROUP_COUNT = 5
MAX_CLUSTERED_DISTANCE_RATIO = 0.45
UNSEPARATED_DISTANCE_RATIO = 3.3  # of squared distances; fitted to the rows that cell scans visited
NEAR_TIE_MARGIN_DIVISOR = 20  # a norm bucket's bound is loose by about the query's squared norm over this
MAX_UNROTATED_PEAK_RATIO = 18  # largest over mean squared coordinate; Gaussian rows stay well below it
RANK_SAMPLE_SIZE = 128
CHI_SQUARED_MEDIAN = 0.45  # with one degree of freedom
MAX_ASSIGNMENT_AXES = 96  # clusters that are separated in all coordinates are mostly separated in this many
AXIS_SAMPLE_SIZE = 128


class SampleStatistics:
    """Statistics of the distances from a few sample rows, the sample queries, to the rest of the sample.

    `points` is centered in place. `k` is the rank, in the sample, of the neighbor that a search must reach. The tiny
    constants in denominators only prevent division by zero.
    """

    def __init__(self, points: Float32Array, k: int = 1) -> None:
        self.center = _compute_median_of_means(points)
        points -= self.center
        self.points = points
        self.squared_norms = compute_squared_norms(points)
        self.query_indices = np.arange(SAMPLE_QUERY_COUNT) * len(points) // SAMPLE_QUERY_COUNT
        self._k = k
        self._squared_distances = compute_squared_distances(points, self.squared_norms, points[self.query_indices])
        self._sorted_distances = np.sort(self._squared_distances.T.copy())[:, 1:]  # without the query itself
        self.nearest_squared_distances = self._sorted_distances[:, 0]

    @cached_property
    def neighbor_distance_ratio(self) -> float:
        """The median squared nearest-neighbor distance over the median squared norm."""
        return compute_median(self.nearest_squared_distances) / (compute_median(self.squared_norms) + 1e-36)

    @property
    def is_clustered(self) -> bool:
        """Whether rows are much nearer to their neighbors than to the center."""
        return self.neighbor_distance_ratio < MAX_CLUSTERED_DISTANCE_RATIO

    @cached_property
    def unpruned_fraction(self) -> float:
        """The fraction of rows so near a typical query that their inverted lists cannot be pruned."""
        first, fifth, kth = self._sorted_distances[:, [0, 4, self._k - 1]].T.astype(np.float64)
        # A list's radius is about the distance to the fifth neighbor, and larger if that far exceeds the first.
        squared_diameters = 4 * fifth**2 / np.maximum(first, 1e-200)
        thresholds = np.maximum(squared_diameters, 2 * kth)
        return float(np.sqrt(self._compute_fractions_within(thresholds)).mean() ** 2)

    @cached_property
    def unseparated_fraction(self) -> float:
        """The fraction of rows so near a typical query that no hyperplane bound prunes their Voronoi cells."""
        kth_distances = self._sorted_distances[:, self._k - 1]
        return float(self._compute_fractions_within(UNSEPARATED_DISTANCE_RATIO * kth_distances).mean())

    @property
    def near_tie_fraction(self) -> float:
        """The fraction of rows beyond a query's k-th neighbor by less than a norm bucket's bound can resolve."""
        margins = self.squared_norms[self.query_indices] / NEAR_TIE_MARGIN_DIVISOR
        fractions = self._compute_fractions_within(self._sorted_distances[:, self._k - 1] + margins)
        return max(float(fractions.mean()) - self._k / len(self.points), 0)

    @cached_property
    def needs_rotation(self) -> bool:
        """Whether a typical row's largest coordinate is well above that of a Gaussian row."""
        max_squares = np.square(self.points[self.query_indices]).max(axis=1)
        peak_fractions = max_squares / (self.squared_norms[self.query_indices] + 1e-36)
        return compute_median(peak_fractions) * len(self.center) > MAX_UNROTATED_PEAK_RATIO

    @cached_property
    def effective_rank(self) -> float:
        """The approximate number of directions that hold most of the variance.

        In d dimensions, d times the squared cosine of two random vectors is approximately chi-squared.
        """
        row_squares = self.squared_norms[:RANK_SAMPLE_SIZE, None]
        query_squares = self.squared_norms[self.query_indices]
        doubled_products = row_squares + query_squares - self._squared_distances[:RANK_SAMPLE_SIZE]
        cosines = doubled_products / (np.sqrt(row_squares) + 1e-18) / (np.sqrt(query_squares) + 1e-18) / 2
        return CHI_SQUARED_MEDIAN / (compute_median((cosines * cosines).ravel()) + 1e-9)

    def _compute_fractions_within(self, thresholds: NDArray[np.floating]) -> NDArray[np.floating]:
        counts = (self._sorted_distances <= thresholds[:, None]).sum(axis=1)
        fractions: NDArray[np.floating] = counts / len(self.points)
        return fractions


def compute_squared_norms(points: Float32Array) -> Float32Array:
    squared_norms: Float32Array = np.einsum("ij,ij->i", points, points)
    return squared_norms


def compute_median(values: NDArray[np.floating]) -> float:
    """Return the upper median, which is faster than `np.median`."""
    middle = len(values) // 2
    return float(np.partition(values, middle)[middle])


def compute_squared_distances(points: Float32Array, squared_norms: Float32Array, queries: Float32Array) -> Float32Array:
    """Use the expansion |x|**2 - 2 x.q + |q|**2, which is accurate enough for planning."""
    squared_distances = kernels.multiply_matrices(points, -2 * queries.T)
    squared_distances += squared_norms[:, None]
    squared_distances += compute_squared_norms(queries)
    return squared_distances


def fit_centroid_partitioner(
    points: Float32Array, min_count: int, max_count: int, max_axis_count: int = MAX_ASSIGNMENT_AXES
) -> kernels.Partitioner:
    """Find `min_count` to `max_count` centroids by k-means++ seeding and one Lloyd update, on the widest axes."""
    sample = points[:: max(len(points) // AXIS_SAMPLE_SIZE, 1)]
    deviations = np.abs(sample - sample.mean(axis=0)).sum(axis=0)
    axes = np.sort(deviations.argsort()[-max_axis_count:]).astype(np.int64)
    reduced_points = points.take(axes, axis=1)

    assignments = kernels.assign_kmeans_seeds(reduced_points, kernels.generate_uniforms(max_count), min_count)
    cluster_sizes = np.bincount(assignments)
    cluster_sizes = cluster_sizes[cluster_sizes > 0]
    cluster_starts = cluster_sizes.cumsum() - cluster_sizes
    cluster_sums = np.add.reduceat(reduced_points[assignments.argsort(kind="stable")], cluster_starts)
    centroids = (cluster_sums / cluster_sizes[:, None]).astype(np.float32)
    return kernels.CentroidPartitioner(centroids, axes, points.shape[1])


def _compute_median_of_means(points: Float32Array) -> Float32Array:
    """Return a center that a few outliers do not move."""
    grouped_count = len(points) // CENTER_GROUP_COUNT * CENTER_GROUP_COUNT
    group_means = points[:grouped_count].reshape(-1, CENTER_GROUP_COUNT, points.shape[1]).mean(axis=0)
    center: Float32Array = np.sort(group_means, axis=0)[CENTER_GROUP_COUNT // 2]
    return center
