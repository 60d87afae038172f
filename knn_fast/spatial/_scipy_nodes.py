"""SciPy's own trees, for programs that walk the nodes. No search uses them.

knn_fast's index has wide nodes that differ among instruction sets, so it has no binary tree to expose.
"""

from knn_fast._optional import import_optional

_scipy_spatial = import_optional("scipy.spatial", "sparse")

ScipyKDTree = _scipy_spatial.KDTree
ScipyCKDTree = _scipy_spatial.cKDTree
