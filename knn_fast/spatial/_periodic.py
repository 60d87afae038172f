"""Periodic boundaries by the minimum image convention.

An image of a query is the query moved by one period, across its nearer face, along some of the axes. The distance to a
row is that from the row's nearest image, so the results of an ordinary search for each image can be combined.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from knn_fast._typing import BoolArray, Float64Array, Int64Array

BOX_TOLERANCE_FACTOR = 1 + 1e-9  # covers the rounding of a distance to the box, and of one to a row
AMBIGUOUS_PERIOD_FRACTION = 0.49  # just under a half, for rounding


class QueryImage(NamedTuple):
    """One image of each of some queries."""

    shifted_axes: tuple[int, ...]
    query_indices: Int64Array
    points: Float64Array


class PeriodicBox:
    """The box [0, period) on each axis whose period is positive and finite. The other axes are unbounded."""

    def __init__(self, periods: Float64Array) -> None:
        self.periods = periods
        self.axes: list[int] = np.flatnonzero((periods > 0) & (periods < np.inf)).tolist()
        self.min_ambiguous_distance = AMBIGUOUS_PERIOD_FRACTION * float(periods[self.axes].min(initial=np.inf))
        """An image that is closer than this to a row is its nearest, because two images are a whole period apart."""

    def wrap_points(self, points: Float64Array) -> Float64Array:
        """Return `points` moved into the box. They are copied unless all are inside."""
        if not self.axes or (points.min(initial=0) >= 0 and points.max(initial=0) < self.periods[self.axes].min()):
            return points
        wrapped = points.copy()
        for axis in self.axes:
            column, period = wrapped[:, axis], self.periods[axis]
            is_outside = (column < 0) | (column >= period)
            remainders = column[is_outside] % period
            column[is_outside] = np.where(remainders < period, remainders, 0)  # -1e-20 % 1 rounds to 1
        return wrapped

    def may_cross_face(self, queries: Float64Array, radius: float | Float64Array) -> bool:
        """Return False only if no query needs an image. This avoids array operations for a single query."""
        if not self.axes or len(queries) > 1:
            return bool(self.axes)
        point, periods = queries[0].tolist(), self.periods.tolist()
        max_distance = radius if isinstance(radius, float) else radius.item()
        return any(_is_near_face(point[axis], max_distance, periods[axis]) for axis in self.axes)

    def iterate_images(self, queries: Float64Array, radii: Float64Array, p: float) -> Iterator[QueryImage]:
        """Yield the shifted images that are within their query's radius of the box.

        The caller may lower `radii` between two images. The traversal is depth first, which bounds its memory.
        """
        combine_distances = np.hypot if p <= 2 else np.maximum  # a lower bound on the Lp norm that cannot overflow

        def extend_image(image: QueryImage, box_distances: Float64Array, axes: list[int]) -> Iterator[QueryImage]:
            for position, axis in enumerate(axes):
                period = self.periods[axis]
                column = image.points[:, axis]
                axis_distances = np.minimum((column + period) - period, period - column)
                new_distances = combine_distances(box_distances, axis_distances)
                selected = np.flatnonzero(new_distances <= BOX_TOLERANCE_FACTOR * radii[image.query_indices])
                if len(selected):
                    points = image.points.take(selected, axis=0)
                    points[:, axis] = self._shift_coordinates(points[:, axis], axis)
                    child = QueryImage((*image.shifted_axes, axis), image.query_indices[selected], points)
                    yield child
                    yield from extend_image(child, new_distances[selected], axes[position + 1 :])

        is_near_face = np.zeros(len(queries), bool)  # one cheap pass drops most queries
        for axis in self.axes:
            is_near_face |= _is_near_face(queries[:, axis], radii, self.periods[axis])
        query_indices = np.flatnonzero(is_near_face)
        unshifted = QueryImage((), query_indices, queries.take(query_indices, axis=0))
        return extend_image(unshifted, np.zeros(len(query_indices)), self.axes)

    def is_nearest_image(self, queries: Float64Array, rows: Float64Array, shifted_axes: tuple[int, ...]) -> BoolArray:
        """Return, for each pair of an unshifted query and a row, whether `shifted_axes` gives the nearest image.

        It compares the rounded differences that refinement computes, so that no other image has a smaller distance.
        """
        is_nearest = np.ones(len(queries), bool)
        for axis in self.axes:
            shifted_differences = np.abs(rows[:, axis] - self._shift_coordinates(queries[:, axis], axis))
            is_shift_nearer = shifted_differences < np.abs(rows[:, axis] - queries[:, axis])
            is_nearest &= is_shift_nearer == (axis in shifted_axes)
        return is_nearest

    def _shift_coordinates(self, coordinates: Float64Array, axis: int) -> Float64Array:
        period = self.periods[axis]
        shifted: Float64Array = np.where(coordinates < period / 2, coordinates + period, coordinates - period)
        return shifted


def _is_near_face[ValueT: (float, Float64Array)](coordinate: ValueT, radius: ValueT, period: float) -> bool | BoolArray:
    """The margin exceeds the rounding of a shifted coordinate."""
    return abs(coordinate - period / 2) + radius >= period / 2 / BOX_TOLERANCE_FACTOR
