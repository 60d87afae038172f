"""The planner's sample sizes, and the limits that decide which plans it lists. Times are in cost_model.py."""

from typing import NamedTuple


class SampleSize(NamedTuple):
    rows_per_sample_row: int
    min_size: int
    max_size: int

    def get_size(self, row_count: int) -> int:
        return min(max(row_count // self.rows_per_sample_row, self.min_size), self.max_size)


# Sample statistics.
STATISTICS_SAMPLE = SampleSize(rows_per_sample_row=8, min_size=384, max_size=1024)
NEAR_TIE_SAMPLE = SampleSize(rows_per_sample_row=32, min_size=256, max_size=1024)
MIN_STATISTICS_DIMS = 12
MIN_STATISTICS_ROWS = 4096
MIN_WIDE_DIMS = 24
MIN_WIDE_STATISTICS_ROWS = 1024
MIN_ROTATION_TEST_DIMS = 256
MIN_ROTATION_TEST_VALUES = 1 << 18
MAX_CLUSTERED_UNPRUNED_FRACTION = 0.5
MAX_LOW_DIMS = 32  # up to here, a few large lists do not prune rows that a tree cannot

# 16-bit codes.
MAX_INT16_ROWS_PER_NEIGHBOR = 40
MIN_INT16_DIMS = 32

# Inverted lists.
TARGET_LIST_ROWS = 512
MIN_MEAN_LIST_ROWS = 24  # if lists that small give each cluster its own
MIN_LIST_COUNT = 8  # for lists that are chosen without an estimate of their pruning
MAX_CENTROID_COUNT = 256
MAX_LIST_UNPRUNED_FRACTION = 0.65
UNPRUNED_BOX_COUNT = 8  # lists that box bounds fail to prune, beyond those that ball bounds do
SAMPLE_ROWS_PER_LIST = 16
MIN_SAMPLE_ROWS_PER_CENTROID = 4
# Lists that prune little are still used for a large, clustered data set, if their build adds little.
MIN_LARGE_LIST_COUNT = 32
MIN_LARGE_LIST_DIMS = 200
MAX_LIST_BUILD_SLOWDOWN = 1.2
# Well-separated clusters need fewer centroids, and a smaller sample.
MAX_SEPARATED_UNPRUNED_FRACTION = 0.2
MIN_SEPARATED_CENTROID_COUNT = 16
MAX_SEPARATED_SAMPLE_SIZE = 2048

# Trees.
MAX_ALWAYS_TREE_DIMS = 4
MAX_TREE_DIMS = 128
MAX_FAST_TREE_DIMS = 5  # with the next, where a tree is faster for k = 1 than the nearest-row scan
MIN_FAST_TREE_ROWS = 1400
MIN_ROWS_PER_ORTHANT = 3
TARGET_SUBTREE_ROWS = 6144  # a subtree is built within the L2 cache
MIN_SUBTREE_ROWS = 2048
MAX_SMALL_SUBTREE_COUNT = 16  # subtrees below the target size, which only serve to build in parallel
# The memory budget of a tree, for each row. A tree of low dimension is still small if it exceeds the budget, and is
# then used if it is several times faster than a scan.
TREE_BYTES_PER_COORDINATE = 4.4
MAX_TREE_MEMORY_RATIO = 1.5  # to the size of the input
TREE_EXTRA_BYTES = 8
MIN_SPEEDUP_OVER_MEMORY_BUDGET = 3
# Sample trees.
MIN_ROWS_PER_SAMPLE_QUERY = 4
INITIAL_TREE_SAMPLE_SIZE = 1024
MIN_ROWS_PER_TREE_SAMPLE_ROW = 32  # for every sample after the first
MIN_TREE_SAMPLE_GROWTH = 3
MAX_TREE_SAMPLE_GROWTH = 8
TREE_ESTIMATE_MARGIN = 3  # an estimate within this factor of the budget is repeated on a larger sample

# Missing values. Without a variance coordinate, each NaN of a row loosens its quantized bound.
MAX_UNMASKED_NANS_PER_ROW = 2
MAX_UNMASKED_QUERY_FRACTION = 0.01  # with NaN, for a tree over a projection

# Projections.
MIN_DIMS_PER_EFFECTIVE_RANK = 6
# For this many rows, trying a projection adds little to the build, so a less promising one is tried too.
MIN_LARGE_PROJECTED_ROWS = 50_000
MIN_LARGE_DIMS_PER_RANK = 4
BEST_CASE_TREE_QUERY_NS = 2000  # a tree may be this fast for any number of rows
