"""The `weights` parameter, which maps a neighbor's distance to its weight."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from knn_fast._kernels import reduction
from knn_fast._metrics import is_signed_metric
from knn_fast._search import compute_offsets
from knn_fast._typing import Float64Array, Int64Array
from knn_fast._utils.validation import is_one_of, validate_param

type WeightFunction = Callable[[Float64Array], ArrayLike]
type Weights = str | WeightFunction | None

_KERNEL_BY_NAME = {kernel.name.lower(): kernel.value for kernel in reduction.WeightKernel}
_WEIGHT_NAMES = ("uniform", *_KERNEL_BY_NAME)
SIGNED_WEIGHT_NAMES = ("uniform", "softmax")
"""The weights that are defined for negative distances."""


def validate_weights(weights: object, metric: object = None) -> None:
    """Raise a ValueError unless `weights` is None, a callable or a known name that is defined under `metric`."""
    if not (weights is None or callable(weights) or is_one_of(weights, _WEIGHT_NAMES)):
        raise ValueError(f"weights must be one of {list(_WEIGHT_NAMES)} or a callable, not {weights!r}.")
    if isinstance(weights, str) and weights not in SIGNED_WEIGHT_NAMES and is_signed_metric(metric):
        raise ValueError(
            f"weights={weights!r} needs distances of 0 or more, but those of metric={metric!r} can be negative. "
            "Use weights='softmax'."
        )


def compute_distance_weights(
    weights: str | WeightFunction,
    distances: Float64Array,
    query_offsets: Int64Array | None,
    radius: float | None,
    temperature: float,
    tie_counts: Int64Array | None = None,
) -> Float64Array:
    """Return a weight for each of `distances`. `weights` must not be "uniform". Only ratios within a query matter.

    `tie_counts` is the `row_counts` of the result's `TieSums`, if it has any.
    """
    if callable(weights):
        if query_offsets is not None or distances.max(initial=0) == np.inf:
            return _call_on_finite_distances(weights, distances, query_offsets)
        return _call_weight_function(weights, distances.copy()) if len(distances) else np.empty(distances.shape)
    return compute_named_weights(weights, distances, query_offsets, radius, temperature, tie_counts)


def compute_named_weights(
    weights: str,
    distances: Float64Array | bytearray,
    query_offsets: Int64Array | None,
    radius: float | None,
    temperature: float,
    tie_counts: Int64Array | None = None,
) -> Float64Array:
    """`compute_distance_weights` for the name of a kernel. `distances` may be the data of a packed result."""
    if not isinstance(weights, str) or weights not in _KERNEL_BY_NAME:
        validate_weights(weights)
    if weights == "softmax":
        validate_param("temperature", temperature)  # set_params validates no values
        return reduction.compute_kernel_weights(distances, query_offsets, _KERNEL_BY_NAME[weights], 0, temperature)
    return reduction.compute_kernel_weights(
        distances, query_offsets, _KERNEL_BY_NAME[weights], radius or 0, 1, tie_counts
    )


def _call_on_finite_distances(
    function: WeightFunction, distances: Float64Array, query_offsets: Int64Array | None
) -> Float64Array:
    """Group the queries by their count of finite distances, so that `function` always receives a 2-D array."""
    if query_offsets is None:
        query_offsets = np.arange(len(distances) + 1, dtype=np.int64) * distances.shape[1]
    flat_distances = distances.ravel()
    weights = np.zeros(distances.size)
    neighbor_counts = np.diff(compute_offsets(flat_distances < np.inf)[query_offsets])
    for neighbor_count in np.unique(neighbor_counts[neighbor_counts > 0]):
        starts = query_offsets[:-1][neighbor_counts == neighbor_count]
        indices = starts[:, None] + np.arange(neighbor_count)
        weights[indices] = _call_weight_function(function, flat_distances[indices])
    return weights.reshape(distances.shape)


def _call_weight_function(function: WeightFunction, distances: Float64Array) -> Float64Array:
    """Call `function`, which may overwrite `distances`, and validate its result."""
    with np.errstate(divide="ignore", over="ignore"):
        weights = np.array(function(distances), np.float64, order="C")
    if weights.shape != distances.shape:
        raise ValueError(
            f"The weights function returned shape {weights.shape} for distances of shape {distances.shape}."
        )
    if not (weights >= 0).all():
        raise ValueError("The weights function returned a negative weight or NaN.")
    max_weights = weights.max(axis=1)
    if not max_weights.all():
        # This is scikit-learn's wording, for callers that match the message.
        raise ValueError(
            "All neighbors of some sample is getting zero weights. "
            "Please modify 'weights' to avoid this case if you are using a user-defined function."
        )
    # Neighbors with infinite weight, such as exact matches under 1 / distance, get weight 1 and all others get 0.
    has_infinite_weight = np.isinf(max_weights)
    weights[has_infinite_weight] = np.isinf(weights[has_infinite_weight])
    return weights
