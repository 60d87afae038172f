"""Metrics: their registry, the parameters of their exact distances, and the embeddings that bound them from below."""

from knn_fast._metrics.registry import METRIC_NAMES, Metric, is_signed_metric, resolve_metric

__all__ = ["METRIC_NAMES", "Metric", "is_signed_metric", "resolve_metric"]
