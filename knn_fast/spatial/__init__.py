"""SciPy's KD-tree interface on knn_fast's search: ``from knn_fast.spatial import KDTree``."""

from knn_fast.spatial._kdtree import KDTree, cKDTree

__all__ = ["KDTree", "cKDTree"]
