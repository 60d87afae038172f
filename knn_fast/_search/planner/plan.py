"""The two kinds of dense index. A plan is valid only for the rows, metric and scaling that its `space` was made for."""

from typing import NamedTuple

from knn_fast._kernels import kernels


class TreePlan(NamedTuple):
    """A tree over float32 coordinates."""

    space: kernels.FilterSpace
    algorithm: str = "kd_tree"
    """The bounding volume of a node: a box for "kd_tree", and a ball for "ball_tree"."""
    partitioner: kernels.Partitioner | None = None
    """The top splits. The subtrees below them are built in parallel."""
    query_cost_ns: float = 0.0
    """The estimated filtering time of one query, which sets the number of threads."""
    uses_packets: bool = True
    """Nearby queries may traverse the tree together."""
    uses_small_k_refinement: bool = True
    """For small k, the candidates of several queries are refined together."""
    uses_nearest_row_scan: bool = True
    """For k = 1 and few rows, a large batch bounds every row instead of searching the index."""


class ScanPlan(NamedTuple):
    """A scan over scalar-quantized or bit-sliced coordinates, optionally in inverted lists."""

    space: kernels.FilterSpace
    algorithm: str = "brute"
    """The bounding volume by which a list is pruned: none for "brute", a box for "kd_tree", a ball for "ball_tree"."""
    partitioner: kernels.Partitioner | None = None
    """Assigns rows to lists. Without it, a list is a block of consecutive rows."""
    query_cost_ns: float = 0.0
    """The estimated filtering time of one query, which sets the number of threads."""
    needs_rotation: bool = False
    """Single coordinates often dominate a row's norm, so rows are rotated before quantization."""
    uses_inverted_lists: bool = False
    """Each list holds nearby rows, and is quantized around its own center."""
    is_norm_sorted: bool = False
    """The rows are sorted into norm buckets around one shared center."""
    uses_int16_codes: bool = False
    """So many rows are neighbors that a slower scan with tighter bounds saves time in refinement."""
    uses_cell_bounds: bool = False
    """The lists are the Voronoi cells of a centroid partitioner. They share one center, and hyperplanes prune them."""
    uses_cascade: bool = False
    """With `uses_cell_bounds` and a projection, codes of all coordinates filter the rows that pass the projection."""
    masks_all_queries: bool = False
    """The rows have so many NaNs that every query takes the masked scan, and not only a query with NaN."""
    uses_shared_refinement: bool = True
    """Candidates that several queries have in common are refined in cache-sized blocks."""
    uses_small_k_refinement: bool = True
    """For small k, the candidates of several queries are refined together."""
    uses_nearest_row_scan: bool = True
    """For k = 1 and few rows, a large batch bounds every row instead of searching the index."""


type Plan = TreePlan | ScanPlan
