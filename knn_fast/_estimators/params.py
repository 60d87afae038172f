"""Validation of the parameters that estimators read themselves, and their conversion to search parameters."""

from collections.abc import Mapping
from functools import lru_cache

from knn_fast._metrics import is_signed_metric
from knn_fast._prediction import validate_weights
from knn_fast._search import SearchParams, convert_radius, make_knn_params
from knn_fast._utils import validation


def validate_params(params: Mapping[str, object]) -> None:
    """Validate the scalar parameters and `weights`. The metric and the encoder validate their own."""
    validation.validate_params(params, is_signed_metric(params.get("metric")))
    validate_weights(params.get("weights"), params.get("metric"))


@lru_cache(typed=True)
def get_knn_params(k: int, include_ties: bool) -> SearchParams:
    """Return validated search parameters. They are cached, because validation would slow a one-row prediction."""
    validation.validate_param("include_ties", include_ties)
    return make_knn_params(k, include_ties)


def add_max_distance(params: SearchParams, max_distance: object) -> SearchParams:
    """Return the k-nearest search `params`, limited to `max_distance` unless that is None."""
    if max_distance is None:
        return params
    return params._replace(radius=convert_radius(max_distance, "max_distance", is_signed=True))
