"""Validation and conversion of the tree's arguments. The messages contain SciPy's phrases, which callers match."""

from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from knn_fast._kernels import kernels
from knn_fast._search.params import convert_radius
from knn_fast._typing import Float64Array, Int64Array
from knn_fast.spatial._periodic import PeriodicBox
from knn_fast.spatial._point_set import SearchOptions


def convert_coordinates(values: ArrayLike, name: str, *, copy: bool | None = None) -> Float64Array:
    """Return finite values as a C-contiguous float64 array."""
    array = np.asarray(values)
    if array.dtype.kind == "c":
        raise TypeError(f"KDTree does not work with complex data, but {name} has dtype {array.dtype}")
    array = np.array(array, np.float64, copy=copy, order="C")
    if not np.isfinite(array).all():
        position = np.argwhere(~np.isfinite(array))[0].tolist()
        raise ValueError(f"{name} must be finite, but {name}{position} is {array[*position]}")
    return array


def convert_queries(x: ArrayLike, column_count: int) -> tuple[Float64Array, tuple[int, ...]]:
    """Return the queries as a matrix, and the shape of `x` without its last axis."""
    queries = np.atleast_1d(convert_coordinates(x, "x"))
    if queries.shape[-1] != column_count:
        raise ValueError(f"x must consist of vectors of length {column_count} but has shape {queries.shape}")
    return queries.reshape(-1, column_count), queries.shape[:-1]


def convert_ranks(k: ArrayLike) -> Int64Array:
    """Return a sequence `k` as an array of 1-based ranks, or a number `k` as a 0-D array."""
    ranks = np.asarray(k)
    is_whole = ranks.dtype.kind in "iu"
    if ranks.dtype.kind == "f":
        is_whole = bool(np.isfinite(ranks).all() and (ranks == ranks.round()).all())
    if not is_whole or ranks.ndim > 1 or ranks.size == 0 or ranks.min() < 1:
        raise ValueError(f"k must be an integer or a sequence of integers, each at least 1, not {k!r}")
    return ranks.astype(np.int64)


def convert_weights(weights: ArrayLike | None, point_count: int) -> Float64Array:
    if weights is None:
        return np.ones(point_count)
    array = np.asarray(weights, np.float64)
    if array.shape != (point_count,):
        raise ValueError(f"weights must have one value for each of {point_count} points, not shape {array.shape}")
    return array


def convert_single_radius(radius: float, name: str) -> float:
    converted = convert_radius(radius, name)
    if not isinstance(converted, float):
        raise ValueError(f"{name} must be one number, not an array of shape {converted.shape}")
    return converted


def make_search_options(p: float, workers: int | None) -> SearchOptions:
    if not isinstance(p, Real) or not p > 0:
        raise ValueError(f"p must be a number above 0, not {p!r}")
    if workers is not None and (not isinstance(workers, int | np.integer) or workers == 0):
        raise ValueError(f"workers must be None or a non-zero integer, not {workers!r}")
    return SearchOptions(float(p), workers)


def compute_bounds(points: Float64Array) -> tuple[Float64Array, Float64Array]:
    """Return the minimum and the maximum of each column, or zeros if there are no points."""
    if not len(points):
        return np.zeros(points.shape[1]), np.zeros(points.shape[1])
    minimums, maximums, _ = kernels.compute_column_ranges(points)
    return minimums, maximums


def make_box(boxsize: ArrayLike | None, points: Float64Array) -> PeriodicBox:
    """Return the box, after checking that it contains `points`."""
    column_count = points.shape[1]
    if boxsize is None:
        return PeriodicBox(np.zeros(column_count))
    periods = np.asarray(boxsize, np.float64)
    if periods.shape not in {(), (1,), (column_count,)} or np.isnan(periods).any():
        raise ValueError(f"boxsize must be a number, or one for each of {column_count} columns, not {boxsize!r}")
    box = PeriodicBox(np.full(column_count, periods))
    minimums, maximums = compute_bounds(points)
    for axis in box.axes:
        if minimums[axis] < 0 or maximums[axis] >= box.periods[axis]:
            raise ValueError(
                f"Column {axis} of data ranges from {minimums[axis]} to {maximums[axis]}, which is outside the "
                f"periodic box [0, {box.periods[axis]})"
            )
    return box
