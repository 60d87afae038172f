"""The vote of a model that was fitted under format 1, in which a row at infinite distance is a neighbor."""

from typing import Protocol

import numpy as np

from knn_fast._kernels import reduction
from knn_fast._prediction.neighbor_weights import WeightFunction, compute_distance_weights
from knn_fast._search import RaggedResult, SearchParams, SearchResult, make_radius_params
from knn_fast._typing import Float64Array

_CLIPPED_DISTANCE = np.finfo(np.float64).max


class _DeferringVote(Protocol):
    deferred_k: int | None


def defer_ties_to_vote(params: SearchParams, vote: _DeferringVote) -> SearchParams:
    """A search reports no ties at infinite distance, so request every row and let `vote` select the ties."""
    if not params.include_ties or params.radius is not None:
        return params
    vote.deferred_k = params.k
    return make_radius_params(np.inf)


def clip_infinite_distances(result: SearchResult, deferred_k: int | None) -> SearchResult:
    """Make every distance finite, except in padding, because the compiled votes skip infinite distances."""
    distances = np.where(result.row_ids < 0, np.inf, np.minimum(result.distances, _CLIPPED_DISTANCE))
    if deferred_k is None or not isinstance(result, RaggedResult):
        return result._replace(distances=distances)
    return RaggedResult(*reduction.truncate_neighbors(distances, result.row_ids, result.query_offsets, deferred_k))


def restore_infinite_distances(distances: Float64Array) -> Float64Array:
    return np.where(distances == _CLIPPED_DISTANCE, np.inf, distances)


def compute_clipped_weights(
    weights: str | WeightFunction, result: SearchResult, radius: float | None, temperature: float
) -> Float64Array:
    """Return the weights for a result of `clip_infinite_distances`.

    A function receives the infinite distances. A kernel gives them weight 0, or 1 if the query has no finite distance.
    """
    query_offsets = result.query_offsets if isinstance(result, RaggedResult) else None
    if callable(weights):
        return compute_distance_weights(
            lambda distances: weights(restore_infinite_distances(distances)),
            result.distances,
            query_offsets,
            radius,
            temperature,
        )
    distances = restore_infinite_distances(result.distances)
    kernel_weights = compute_distance_weights(weights, distances, query_offsets, radius, temperature)
    offsets = result.to_ragged().query_offsets
    nearest_distances = distances.ravel()[offsets[:-1].repeat(np.diff(offsets))].reshape(distances.shape)
    return np.where(np.isinf(nearest_distances), 1.0, kernel_weights)
