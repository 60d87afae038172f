"""The values of `n_neighbors` and `weights`, all of which one search can score."""

from collections.abc import Iterable, Mapping
from itertools import product
from math import sqrt
from typing import Any, NamedTuple

from knn_fast._estimators.params import validate_params
from knn_fast._learning.adjustment import ADJUSTED_WEIGHTS
from knn_fast._metrics import is_signed_metric
from knn_fast._prediction.neighbor_weights import SIGNED_WEIGHT_NAMES
from knn_fast._utils.validation import is_one_of

type Candidate = dict[str, Any]
"""One value for each name in `GRID_PARAM_NAMES`, except for a `feature_weights` that is not searched."""

# Sorted, so that candidates are ordered as in GridSearchCV. These are also keys in saved models.
GRID_PARAM_NAMES = ("feature_weights", "metric", "n_neighbors", "scale", "weights")

TUNED_WEIGHTS = ("uniform", "distance", "inverse_square")  # the search adds "adjusted" where it suits the rows

MAX_CONSECUTIVE_K = 10
# The ratio of successive k above MAX_CONSECUTIVE_K. A score varies with the ratio of two k, not with their difference.
K_GROWTH_FACTOR = 1.25
MAX_INITIAL_K = 48
MAX_EXTENDED_K = 1000
MAX_EXTENDED_TARGET_VALUES = 20_000  # k times the number of outputs: the values that one vote reads
K_EXTENSION_FACTOR = 3
MIN_K_MARGIN = 1.25  # the best k is at the end of the list if the last is not this many times it


class Grid(NamedTuple):
    n_neighbors: list[Any]
    weights: list[Any]

    @property
    def is_adjusted(self) -> bool:
        """A grid that is scored does not mix "adjusted", which needs its own fitted state, with other weights."""
        return is_adjusted(self.weights[0])


def is_adjusted(weights: object) -> bool:
    return is_one_of(weights, (ADJUSTED_WEIGHTS,))


def is_tuned(value: object) -> bool:
    return is_one_of(value, ("tune",))


def make_grid(params: Mapping[str, object], row_count: int, max_k: int) -> Grid:
    """Return the grid of an estimator's `params`. `max_k` is the largest k that every fold supports."""
    n_neighbors, weights = params["n_neighbors"], params["weights"]
    if n_neighbors is None:
        n_neighbors = make_default_k_values(row_count, max_k)
    signed_metric = next(filter(is_signed_metric, to_value_list("metric", params["metric"])), None)
    tuned_weights = TUNED_WEIGHTS if signed_metric is None else SIGNED_WEIGHT_NAMES
    grid = Grid(
        n_neighbors=to_value_list("n_neighbors", n_neighbors),
        weights=to_value_list("weights", tuned_weights if is_tuned(weights) else weights),
    )
    for k, weights in product(grid.n_neighbors, grid.weights):
        if k is None:  # validate_params accepts None, which a candidate cannot use
            raise ValueError('n_neighbors must be an integer > 0 or "sqrt" in every entry of a list, not None.')
        validate_params({"n_neighbors": k, "weights": weights, "metric": signed_metric})
    return grid


def make_default_k_values(row_count: int, max_k: int) -> list[int]:
    """Return every k up to `MAX_CONSECUTIVE_K`, then a geometric progression toward the square root of `row_count`."""
    largest_k = max(min(round(sqrt(row_count)), MAX_INITIAL_K), MAX_CONSECUTIVE_K)
    return [1, *_list_k_values_after(1, min(largest_k, max_k))]


def extend_k_values(last_k: int, best_k: int, max_k: int, output_count: int) -> list[int]:
    """Return the values that continue a default list if `best_k` is at its end, and otherwise none."""
    if last_k >= MIN_K_MARGIN * best_k:
        return []
    max_k = min(max_k, MAX_EXTENDED_K, MAX_EXTENDED_TARGET_VALUES // output_count)
    return _list_k_values_after(last_k, min(K_EXTENSION_FACTOR * last_k, max_k))


def _list_k_values_after(k: int, largest_k: int) -> list[int]:
    k_values = []
    while k < largest_k:
        k = min(k + 1 if k < MAX_CONSECUTIVE_K else round(k * K_GROWTH_FACTOR), largest_k)
        k_values.append(k)
    return k_values


def to_value_list(name: str, value: object) -> list[Any]:
    if isinstance(value, str) or not isinstance(value, Iterable):
        return [value]
    values = value.tolist() if hasattr(value, "tolist") else list(value)
    if not values:
        raise ValueError(f"{name} is an empty list. Pass at least one value.")
    return values
