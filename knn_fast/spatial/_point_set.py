"""`PointSet`: the searches behind every method of the tree, with or without periodic boundaries."""

from collections.abc import Callable, Iterator
from functools import partial
from threading import Lock
from typing import NamedTuple

import numpy as np

from knn_fast._metrics import resolve_metric
from knn_fast._search import (
    Index,
    QuerySelection,
    RaggedResult,
    RectangularResult,
    SearchParams,
    SearchResult,
    compute_offsets,
    merge_results,
)
from knn_fast._typing import BoolArray, Float64Array, Int64Array
from knn_fast.spatial._periodic import PeriodicBox, QueryImage

MAX_CACHED_INDEXES = 3  # enough for p = 1, 2 and infinity
PADDING_ROW_ID = -1

type NeighborCallback = Callable[[Int64Array, RaggedResult], None]
"""Receives the indices of some queries, and neighbors of those queries."""


class SearchOptions(NamedTuple):
    p: float
    n_jobs: int | None


class PointSet:
    """Finite points inside `box`. An index serves one metric, so each `p` gets its own on first use."""

    def __init__(self, points: Float64Array, box: PeriodicBox) -> None:
        self.points = points
        self.box = box
        self._indexes: dict[float, Index] = {}
        self._build_lock = Lock()

    def search_nearest(
        self, queries: Float64Array, k: int, max_distance: float, options: SearchOptions
    ) -> RectangularResult:
        """Return the `k` nearest rows within `max_distance`, padded. `k` must not exceed the number of points."""
        index = self._get_index(options, k)
        queries = self.box.wrap_points(queries)
        params = SearchParams(k, max_distance if max_distance < np.inf else None, pads_result=True)
        result = index.search(queries, params, options.n_jobs)
        assert isinstance(result, RectangularResult)
        if self.box.axes:
            self._merge_image_neighbors(index, queries, result, max_distance, options)
        return result

    def stream_within(
        self,
        queries: Float64Array | None,
        radius: float | Float64Array,
        callback: NeighborCallback,
        options: SearchOptions,
        *,
        is_sorted: bool = False,
    ) -> None:
        """Pass each (query, row) pair within `radius` to `callback` once, in chunks of bounded size.

        If `queries` is None, each point is a query and is not its own neighbor. A query can be in several chunks, which
        arrive one after another. With `is_sorted`, its neighbors arrive in an order that only the data determines.
        """
        points = self.points if queries is None else self.box.wrap_points(queries)
        if not len(self.points) or not len(points):
            return
        index = self._get_index(options, 1)

        def forward_chunk(image: QueryImage, selection: QuerySelection, result: SearchResult) -> None:
            if image.shifted_axes or isinstance(selection, slice):
                query_indices = image.query_indices[selection]
            else:  # the unshifted image has every query
                query_indices = selection
            neighbors = self._drop_farther_images(result.to_ragged(), points, query_indices, image.shifted_axes)
            callback(query_indices, neighbors)

        for image, image_radius in self._iterate_radius_searches(points, radius, options):
            image_points = None if queries is None and not image.shifted_axes else image.points
            chunk_callback = partial(forward_chunk, image)
            if len(points) == 1:  # skips the executor
                chunk_callback(
                    slice(None), index.search(image_points, SearchParams(radius=image_radius), options.n_jobs)
                )
            elif is_sorted:
                index.stream(image_points, SearchParams(radius=image_radius), chunk_callback, options.n_jobs)
            else:
                index.stream_unsorted(image_points, image_radius, chunk_callback, options.n_jobs)

    def count_within(self, queries: Float64Array, radius: float | Float64Array, options: SearchOptions) -> Int64Array:
        """Return the number of rows within `radius` of each query."""
        counts = np.zeros(len(queries), np.int64)

        def add_chunk(query_indices: Int64Array, neighbors: RaggedResult) -> None:
            counts[query_indices] += np.diff(neighbors.query_offsets)

        may_count_twice = bool(self.box.axes) and np.max(radius, initial=0) >= self.box.min_ambiguous_distance
        if may_count_twice or len(queries) <= 1 or not len(self.points):
            self.stream_within(queries, radius, add_chunk, options)
            return counts
        index = self._get_index(options, 1)
        for image, image_radius in self._iterate_radius_searches(self.box.wrap_points(queries), radius, options):
            counts[image.query_indices] += index.count_neighbors(image.points, image_radius, options.n_jobs)
        return counts

    def _iterate_radius_searches(
        self, queries: Float64Array, radius: float | Float64Array, options: SearchOptions
    ) -> Iterator[tuple[QueryImage, float | Float64Array]]:
        """Yield the unshifted queries, then each image that can have neighbors, with their radius."""
        yield QueryImage((), np.arange(len(queries)), queries), radius
        if self.box.may_cross_face(queries, radius):
            for image in self.box.iterate_images(queries, np.broadcast_to(radius, len(queries)), options.p):
                yield image, radius if isinstance(radius, float) else radius[image.query_indices]

    def _get_index(self, options: SearchOptions, expected_k: int) -> Index:
        with self._build_lock:
            index = self._indexes.pop(options.p, None)
            if index is None:
                metric = resolve_metric("minkowski", options.p)
                index = Index(self.points, metric, expected_k=expected_k, n_jobs=options.n_jobs)
            self._indexes[options.p] = index  # the least recently used is first
            if len(self._indexes) > MAX_CACHED_INDEXES:
                del self._indexes[next(iter(self._indexes))]
            return index

    def _merge_image_neighbors(
        self,
        index: Index,
        queries: Float64Array,
        result: RectangularResult,
        max_distance: float,
        options: SearchOptions,
    ) -> None:
        """Update the result of the unshifted queries in place, with the neighbors of their images.

        A row that precedes another for some image also precedes it for its own nearest image. So each of the k
        nearest rows is among the k nearest of that image, and any k-th distance bounds the final one.
        """
        k = result.row_ids.shape[1]
        radii = np.minimum(result.distances[:, -1], max_distance)
        if not self.box.may_cross_face(queries, radii):
            return

        def replace_neighbors(query_indices: Int64Array, parts: list[RaggedResult]) -> None:
            merged = merge_results(parts, SearchParams(k))
            assert isinstance(merged, RectangularResult)
            result.distances[query_indices] = merged.distances
            result.row_ids[query_indices] = merged.row_ids
            radii[query_indices] = np.minimum(radii[query_indices], merged.distances[:, -1])

        ambiguous_indices = np.flatnonzero(radii >= self.box.min_ambiguous_distance)
        if len(ambiguous_indices):
            unshifted = _take_neighbors(result, ambiguous_indices)
            replace_neighbors(ambiguous_indices, [self._drop_farther_images(unshifted, queries, ambiguous_indices, ())])

        for image in self.box.iterate_images(queries, radii, options.p):
            found = index.search_ragged(image.points, SearchParams(k, radii[image.query_indices]), options.n_jobs)
            found = self._drop_farther_images(found, queries, image.query_indices, image.shifted_axes)
            has_neighbors = np.diff(found.query_offsets) > 0
            if has_neighbors.any():
                query_indices = image.query_indices[has_neighbors]
                found = found._replace(query_offsets=found.query_offsets[np.append(True, has_neighbors)])
                replace_neighbors(query_indices, [_take_neighbors(result, query_indices), found])

    def _drop_farther_images(
        self, neighbors: RaggedResult, queries: Float64Array, query_indices: Int64Array, shifted_axes: tuple[int, ...]
    ) -> RaggedResult:
        """Keep the rows for which `shifted_axes` gives the nearest image, so that no row is returned twice."""
        min_distance = self.box.min_ambiguous_distance
        if not self.box.axes or neighbors.distances.max(initial=0) < min_distance:
            return neighbors
        is_kept = neighbors.distances < min_distance
        positions = np.flatnonzero(~is_kept)
        pair_queries = queries.take(repeat_query_indices(query_indices, neighbors)[positions], axis=0)
        pair_rows = self.points.take(neighbors.row_ids[positions], axis=0)
        is_kept[positions] = self.box.is_nearest_image(pair_queries, pair_rows, shifted_axes)
        return _filter_neighbors(neighbors, is_kept)


def repeat_query_indices(query_indices: Int64Array, neighbors: RaggedResult) -> Int64Array:
    """Return the query index of each entry of `neighbors`."""
    return np.repeat(query_indices, np.diff(neighbors.query_offsets))


def _take_neighbors(result: RectangularResult, query_indices: Int64Array) -> RaggedResult:
    """Return the neighbors of the given queries, without the padding."""
    distances = result.distances.take(query_indices, axis=0)
    neighbors = RectangularResult(distances, result.row_ids.take(query_indices, axis=0)).to_ragged()
    return _filter_neighbors(neighbors, neighbors.row_ids != PADDING_ROW_ID)


def _filter_neighbors(neighbors: RaggedResult, is_kept: BoolArray) -> RaggedResult:
    if is_kept.all():
        return neighbors
    query_offsets = compute_offsets(is_kept)[neighbors.query_offsets]
    return RaggedResult(neighbors.distances[is_kept], neighbors.row_ids[is_kept], query_offsets)
