"""The classes with SciPy's interface. They convert arguments and results; `PointSet` searches."""

import math
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from knn_fast._search.params import convert_radius
from knn_fast._typing import Float64Array, Int64Array
from knn_fast._utils.validation import is_one_of
from knn_fast.spatial import _arguments, _counts, _pairs
from knn_fast.spatial._point_set import PointSet
lazy from knn_fast.spatial._scipy_nodes import ScipyCKDTree, ScipyKDTree

type Weights = ArrayLike | tuple[ArrayLike | None, ArrayLike | None] | None

type ScipyObject = Any
"""A node or a sparse matrix of SciPy, which is optional and ships no type information."""

type DistanceResult = Float64Array | Any
"""An array, or a float for one query and k=1. As in NumPy's stubs, the union needs no narrowing by callers."""

type IndexResult = Int64Array | Any
"""An array, or an integer for one query."""

type NeighborListResult = NDArray[np.object_] | Any
"""An array of lists, or a list for one query."""

type CountResult = Int64Array | Float64Array | Any
"""An array, or a number for one radius."""


class NodeParams(NamedTuple):
    """The constructor's arguments that only the attribute `tree` depends on."""

    leafsize: int
    compact_nodes: bool
    balanced_tree: bool


class cKDTree:
    """An exact index of points, with the interface of ``scipy.spatial.cKDTree``. Threads may share it.

    Parameters
    ----------
    data : array-like of shape (n, m)
        Finite coordinates. They are copied, as float64.
    leafsize, compact_nodes, balanced_tree
        They affect only the attributes `tree`, `size` and `indices`.
    copy_data : bool
        Ignored: the data is always copied.
    boxsize : float or array-like of shape (m,), optional
        The period of each axis, or 0 for an axis that is not periodic. The data must be in [0, period).

    Notes
    -----
    In every method, `p` is the power of the Minkowski distance, and `eps` is ignored because results are exact.
    `workers` is the number of threads: None is every usable CPU, capped by ``OMP_NUM_THREADS``, and -1 is every CPU.
    The first search with each `p` builds an index.
    """

    __module__ = "knn_fast.spatial"
    _single_index_type: ClassVar[type] = int

    def __init__(
        self,
        data: ArrayLike,
        leafsize: int = 16,
        compact_nodes: bool = True,
        copy_data: bool = False,
        balanced_tree: bool = True,
        boxsize: ArrayLike | None = None,
    ) -> None:
        points = _arguments.convert_coordinates(data, "data", copy=True)
        if points.ndim != 2 or points.shape[1] == 0:
            raise ValueError(f"data must be of shape (n, m), with m >= 1, not {points.shape}")
        if not leafsize >= 1:
            raise ValueError(f"leafsize must be at least 1, not {leafsize!r}")
        self._node_params = NodeParams(int(leafsize), bool(compact_nodes), bool(balanced_tree))
        self._has_boxsize = boxsize is not None
        self._point_set = PointSet(points, _arguments.make_box(boxsize, points))

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the constructor's arguments, and the attributes that a subclass or a caller added."""
        arguments = {"data": self.data, "boxsize": self.boxsize, **self._node_params._asdict()}
        derived_names = {"_node_params", "_has_boxsize", "_bounds", "_point_set", "_scipy_tree"}
        return arguments, {name: value for name, value in vars(self).items() if name not in derived_names}

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
        arguments, attributes = state
        cKDTree.__init__(self, **arguments)
        vars(self).update(attributes)

    @property
    def data(self) -> Float64Array:
        """The points."""
        return _view_read_only(self._point_set.points)

    @property
    def n(self) -> int:
        """The number of points."""
        return len(self._point_set.points)

    @property
    def m(self) -> int:
        """The number of coordinates of a point."""
        return int(self._point_set.points.shape[1])

    @property
    def mins(self) -> Float64Array:
        """The smallest coordinate on each axis."""
        return _view_read_only(self._bounds[0])

    @property
    def maxes(self) -> Float64Array:
        """The largest coordinate on each axis."""
        return _view_read_only(self._bounds[1])

    @property
    def boxsize(self) -> Float64Array | None:
        """The period of each axis."""
        return _view_read_only(self._point_set.box.periods) if self._has_boxsize else None

    @property
    def leafsize(self) -> int:
        """The constructor's argument."""
        return self._node_params.leafsize

    @property
    def tree(self) -> ScipyObject:
        """The root of the tree that SciPy builds for the same arguments. It requires SciPy, and no search uses it."""
        return ScipyCKDTree.tree.__get__(self._scipy_tree)

    @property
    def size(self) -> int:
        """The number of nodes of `tree`."""
        return int(self._scipy_tree.size)

    @property
    def indices(self) -> Int64Array:
        """The indices of the points, in the order of the leaves of `tree`."""
        return np.asarray(self._scipy_tree.indices)

    @cached_property
    def _bounds(self) -> tuple[Float64Array, Float64Array]:
        return _arguments.compute_bounds(self._point_set.points)

    @cached_property
    def _scipy_tree(self) -> ScipyObject:
        return ScipyKDTree(self.data, **self._node_params._asdict())

    def query(
        self,
        x: ArrayLike,
        k: ArrayLike = 1,
        eps: float = 0.0,
        p: float = 2.0,
        distance_upper_bound: float = math.inf,
        workers: int | None = None,
    ) -> tuple[DistanceResult, IndexResult]:
        """Return the distances and the indices of the nearest points, ordered by distance and then by index.

        `x` has any shape that ends in `m`. `k` is a number of neighbors, or a sequence of 1-based ranks. The results
        have one entry for each on their last axis, which is dropped if `k` is the number 1. Only points strictly closer
        than `distance_upper_bound` qualify. A missing neighbor has an infinite distance and the index `n`.
        """
        ranks = None if type(k) is int and k >= 1 else _arguments.convert_ranks(k)
        max_rank = k if ranks is None else int(ranks.max())
        assert isinstance(max_rank, int)
        queries, shape = _arguments.convert_queries(x, self.m)
        options = _arguments.make_search_options(p, workers)
        if not distance_upper_bound >= 0:
            raise ValueError(f"distance_upper_bound must be 0 or more, not {distance_upper_bound}")

        found_count = min(max_rank, self.n) if distance_upper_bound > 0 and len(queries) else 0
        if found_count == 0:
            distances, indices = np.empty((len(queries), 0)), np.empty((len(queries), 0), np.int64)
        else:
            is_bounded = distance_upper_bound < math.inf
            max_distance = math.nextafter(distance_upper_bound, 0) if is_bounded else math.inf
            distances, indices = self._point_set.search_nearest(queries, found_count, max_distance, options)
            if is_bounded:  # the padding is -1, which is the largest unsigned integer
                np.minimum(indices.view(np.uint64), self.n, out=indices.view(np.uint64))
        if found_count < max_rank:
            padding = (0, 0), (0, max_rank - found_count)
            distances = np.pad(distances, padding, constant_values=np.inf)
            indices = np.pad(indices, padding, constant_values=self.n)

        if ranks is not None and ranks.ndim == 1:
            distances, indices = distances.take(ranks - 1, axis=1), indices.take(ranks - 1, axis=1)
            shape += (len(ranks),)
        elif max_rank > 1:
            shape += (max_rank,)
        if not shape:
            return distances.item(), self._single_index_type(indices.item())
        return distances.reshape(shape), indices.reshape(shape)

    def query_ball_point(
        self,
        x: ArrayLike,
        r: ArrayLike,
        p: float = 2.0,
        eps: float = 0.0,
        workers: int | None = None,
        return_sorted: bool | None = None,
        return_length: bool = False,
    ) -> NeighborListResult | IndexResult:
        """Return a list of the indices within `r` of the point `x`, or an object array of lists for several points.

        `r` is broadcast to the shape of `x` without its last axis. A list is ascending, whatever `return_sorted` is.
        With `return_length`, return the length of each list without creating it.
        """
        queries, shape = _arguments.convert_queries(x, self.m)
        options = _arguments.make_search_options(p, workers)
        radius = convert_radius(r, "r")
        if not isinstance(radius, float):
            radius = np.broadcast_to(radius, shape).ravel()
        if return_length:
            return self._point_set.count_within(queries, radius, options).reshape(shape)[()]
        neighbor_lists = _pairs.find_neighbor_lists(self._point_set, queries, radius, options)
        return np.fromiter(neighbor_lists, object, len(queries)).reshape(shape) if shape else neighbor_lists[0]

    def query_ball_tree(
        self, other: cKDTree, r: float, p: float = 2.0, eps: float = 0.0, *, workers: int | None = None
    ) -> list[list[int]]:
        """Return, for each point of this tree, the ascending indices of the points of `other` within `r`."""
        radius = _arguments.convert_single_radius(r, "r")
        options = _arguments.make_search_options(p, workers)
        return _pairs.find_neighbor_lists(self._get_point_set(other), self.data, radius, options)

    @overload
    def query_pairs(
        self,
        r: float,
        p: float = ...,
        eps: float = ...,
        output_type: Literal["set"] = ...,
        *,
        workers: int | None = ...,
    ) -> set[tuple[int, int]]: ...
    @overload
    def query_pairs(
        self, r: float, p: float = ..., eps: float = ..., *, output_type: Literal["ndarray"], workers: int | None = ...
    ) -> Int64Array: ...
    @overload
    def query_pairs(
        self, r: float, p: float, eps: float, output_type: Literal["ndarray"], *, workers: int | None = ...
    ) -> Int64Array: ...
    def query_pairs(
        self, r: float, p: float = 2.0, eps: float = 0.0, output_type: str = "set", *, workers: int | None = None
    ) -> set[tuple[int, int]] | Int64Array:
        """Return the pairs (i, j) of points within `r` that have i < j: a set, or a sorted array with two columns."""
        if not is_one_of(output_type, ("set", "ndarray")):
            raise ValueError(f'Invalid output type: output_type must be "set" or "ndarray", not {output_type!r}')
        radius = _arguments.convert_single_radius(r, "r")
        pairs = _pairs.find_unique_pairs(self._point_set, radius, _arguments.make_search_options(p, workers))
        if output_type == "ndarray":
            return pairs
        return set(zip(pairs[:, 0].tolist(), pairs[:, 1].tolist(), strict=True))

    def count_neighbors(
        self,
        other: cKDTree,
        r: ArrayLike,
        p: float = 2.0,
        weights: Weights = None,
        cumulative: bool = True,
        *,
        workers: int | None = None,
    ) -> CountResult:
        """Count the pairs of a point of this tree and a point of `other` within `r`, a number or a 1-D array.

        `weights` is a tuple with an array or None for each tree, or one array if `other` is this tree. A pair then
        counts as the product of its weights. Unless `cumulative`, entry i counts the distances in (r[i - 1], r[i]].
        """
        point_set = self._get_point_set(other)
        options = _arguments.make_search_options(p, workers)
        radii = np.asarray(r, np.float64)
        if radii.ndim > 1 or np.isnan(radii).any():
            raise ValueError(f"r must be a number or a one-dimensional array of numbers, not {r!r}")
        edges = np.sort(radii, axis=None)
        if not cumulative and (edges != radii).any():
            raise ValueError(f"r must be non-decreasing if cumulative is False, not {r!r}")
        if weights is not None and not isinstance(weights, tuple):
            if other is not self:
                raise ValueError("Two different trees are used, so weights must be a tuple with an entry for each")
            weights = weights, weights

        if weights is None or all(entry is None for entry in weights):
            counts = _counts.count_per_bin(point_set, self.data, edges, options)
        else:
            own_weights, other_weights = weights
            query_weights = _arguments.convert_weights(own_weights, self.n)
            row_weights = _arguments.convert_weights(other_weights, other.n)
            counts = _counts.sum_weights_per_bin(point_set, self.data, edges, query_weights, row_weights, options)
        if cumulative:
            counts = counts.cumsum()[edges.searchsorted(radii.ravel())]
        if radii.ndim:
            return counts
        return int(counts[0]) if counts.dtype.kind == "i" else counts[0]

    def sparse_distance_matrix(
        self,
        other: cKDTree,
        max_distance: float,
        p: float = 2.0,
        output_type: str = "dok_matrix",
        *,
        workers: int | None = None,
    ) -> ScipyObject:
        """Return the distances up to `max_distance`, with a row for each point here and a column for each of `other`.

        `output_type` is "dok_array", "coo_array", "dok_matrix" or "coo_matrix", which require SciPy; "dict", with keys
        (i, j); or "ndarray", with fields "i", "j" and "v". A distance of 0 is a stored entry.
        """
        if not is_one_of(output_type, _pairs.MATRIX_OUTPUT_TYPES):
            raise ValueError(
                f"Invalid output type: output_type must be one of {_pairs.MATRIX_OUTPUT_TYPES}, not {output_type!r}"
            )
        radius = _arguments.convert_single_radius(max_distance, "max_distance")
        options = _arguments.make_search_options(p, workers)
        entries = _pairs.find_matrix_entries(self._get_point_set(other), self.data, radius, options)
        return _pairs.convert_matrix_entries(entries, (self.n, other.n), output_type)

    def _get_point_set(self, other: cKDTree) -> PointSet:
        """Return the points of `other` in this tree's box, which decides the distance between two trees."""
        if not isinstance(other, cKDTree):
            raise TypeError(f"other must be a knn_fast.spatial.KDTree, not {type(other)}")
        if other.m != self.m:
            raise ValueError(f"The trees have different dimensionality: m={self.m} and other.m={other.m}")
        if np.array_equal(self._point_set.box.periods, other._point_set.box.periods):
            return other._point_set
        return PointSet(self._point_set.box.wrap_points(other.data), self._point_set.box)


class _ScipyNodeClass:
    """A class attribute that imports SciPy only when it is read."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type | None = None) -> ScipyObject:
        return getattr(ScipyKDTree, self._name)


class KDTree(cKDTree):
    """An exact index of points, with the interface of ``scipy.spatial.KDTree``. `cKDTree` describes the parameters.

    As in SciPy, it differs from `cKDTree` in the default `leafsize`, the classes of the nodes of `tree`, and the type
    of a single index, which is a NumPy integer.

    Examples
    --------
    >>> tree = KDTree([[0.5, 0.5], [9.5, 0.5]], boxsize=10)
    >>> tree.query_pairs(1.5)
    {(0, 1)}
    """

    __module__ = "knn_fast.spatial"
    _single_index_type = np.intp

    node = _ScipyNodeClass()
    innernode = _ScipyNodeClass()
    leafnode = _ScipyNodeClass()

    def __init__(
        self,
        data: ArrayLike,
        leafsize: int = 10,
        compact_nodes: bool = True,
        copy_data: bool = False,
        balanced_tree: bool = True,
        boxsize: ArrayLike | None = None,
    ) -> None:
        super().__init__(data, leafsize, compact_nodes, copy_data, balanced_tree, boxsize)

    @property
    def tree(self) -> ScipyObject:
        """The root of the tree that SciPy builds for the same arguments. It requires SciPy, and no search uses it."""
        return self._scipy_tree.tree


def _view_read_only(array: Float64Array) -> Float64Array:
    view = array.view()
    view.flags.writeable = False
    return view
