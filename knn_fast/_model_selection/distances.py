"""The distances to try: the caller's values of `feature_weights`, `metric` and `scale`, and what "tune" expands to."""

from collections.abc import Iterable
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from knn_fast._learning.feature_weights import LEARNABLE_POWERS
from knn_fast._metrics import Metric
from knn_fast._model.state import FitParams, TrainingData
from knn_fast._model_selection.grid import is_tuned, to_value_list

SCALABLE_METRICS = ("euclidean", "sqeuclidean", "manhattan", "chebyshev", "minkowski")
"""Other metrics normalize the columns themselves, or give the unscaled values a meaning."""

MIN_COSINE_COLUMNS = 32
# Wider numeric rows are images or embeddings. Their columns are comparable, and Manhattan search of them is slow.
MAX_TABLE_COLUMNS = 256


class Distance(NamedTuple):
    """The parameters that determine an index."""

    feature_weights: Any
    metric: Any
    scale: Any

    @property
    def is_learned(self) -> bool:
        return isinstance(self.feature_weights, str) and self.feature_weights == "learn"


class DistanceRequest(NamedTuple):
    """One combination of the caller's values, of which some may be "tune"."""

    distance: Distance
    list_indices: tuple[int, int, int]
    """The index of each value in the caller's list."""


def list_requests(params: FitParams) -> list[DistanceRequest]:
    metrics = to_value_list("metric", params.metric)
    if is_tuned(params.metric) and (params.p != 2 or params.metric_params):
        metrics = ["minkowski"]  # the metric that these parameters belong to
    is_list = is_candidate_list(params.feature_weights)
    feature_weights = to_value_list("feature_weights", params.feature_weights) if is_list else [params.feature_weights]
    scales = to_value_list("scale", params.scale)
    return [
        DistanceRequest(Distance(feature_weights[i], metrics[j], scales[k]), (i, j, k))
        for i, j, k in product(range(len(feature_weights)), range(len(metrics)), range(len(scales)))
    ]


def is_candidate_list(feature_weights: object) -> bool:
    """Return whether `feature_weights` is a list of candidates, such as ``[None, "learn"]``, and not of numbers."""
    if not isinstance(feature_weights, list | tuple):
        return False
    return any(entry is None or isinstance(entry, Iterable) for entry in feature_weights) and not any(
        isinstance(entry, int | float) for entry in feature_weights
    )


def get_encoding_distance(request: Distance, params: FitParams) -> Distance:
    """Return a distance whose encoded rows serve every expansion of `request`."""
    metric = "euclidean" if is_tuned(request.metric) else request.metric
    scale = request.scale
    if is_tuned(scale):  # scaling permits missing values
        scale = "minmax" if _is_scalable(params._replace(metric=metric).resolve_metric()) else "auto"
    return Distance(None if is_tuned(request.feature_weights) else request.feature_weights, metric, scale)


def expand_request(request: Distance, data: TrainingData, allows_learning: bool) -> list[Distance]:
    """Replace each "tune" by the values that suit `data`, simplest first. See `get_encoding_distance` for `data`."""
    if not any(map(is_tuned, request)):
        return [request]
    encoder, rows = data.encoder, data.rows
    is_dense = isinstance(rows, np.ndarray)
    is_numeric = not encoder.encoded_columns and not (is_dense and np.isnan(rows.min()))
    is_wide = encoder.column_count > MAX_TABLE_COLUMNS

    metrics = [request.metric]
    if is_tuned(request.metric):
        metrics = ["euclidean"]
        if is_dense and not is_wide:
            metrics.append("manhattan")
        if is_numeric and not request.is_learned and (not is_dense or encoder.column_count >= MIN_COSINE_COLUMNS):
            metrics.append("cosine")

    scales = [request.scale]
    if is_tuned(request.scale):
        if not is_dense or not _is_scalable(data.metric):
            scales = ["auto"]
        elif request.is_learned:
            scales = ["standard"]
        else:
            scales = [None, "standard"] if is_numeric else ["minmax", "standard"]

    feature_weights = None if is_tuned(request.feature_weights) else request.feature_weights
    distances = [
        Distance(feature_weights, metric, scale)
        for metric, scale in product(metrics, scales)
        if scale is scales[0] or metric != "cosine"
    ]
    feature_count = len(encoder.layout.feature_indices)
    is_table = is_dense and feature_count > 1 and (feature_count <= MAX_TABLE_COLUMNS or not is_numeric)
    is_learnable = data.metric.name in LEARNABLE_POWERS and "w" not in data.metric.params
    if is_tuned(request.feature_weights) and allows_learning and is_table and is_learnable:
        distances.append(Distance("learn", "manhattan" if "manhattan" in metrics else metrics[0], scales[-1]))
    return distances


def _is_scalable(metric: Metric) -> bool:
    return metric.name in SCALABLE_METRICS and "w" not in metric.params


def has_feature_weight_candidates(feature_weights: object) -> bool:
    """Return whether `feature_weights` is a parameter of the candidates. A single value is not."""
    return is_tuned(feature_weights) or is_candidate_list(feature_weights)
