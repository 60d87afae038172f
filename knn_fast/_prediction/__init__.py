"""From neighbors to predictions: targets, weights, votes and scores. Nothing here uses an index."""

from knn_fast._prediction.neighbor_weights import Weights, validate_weights
from knn_fast._prediction.row_weights import compute_row_weights, validate_sample_weight
from knn_fast._prediction.targets import (
    ClassTargets,
    RegressionTargets,
    Targets,
    encode_class_targets,
    encode_regression_targets,
)
from knn_fast._prediction.vote import ClassVote, MeanVote, Vote, enable_tie_sums, get_tie_adder

__all__ = [
    "ClassTargets",
    "ClassVote",
    "MeanVote",
    "RegressionTargets",
    "Targets",
    "Vote",
    "Weights",
    "compute_row_weights",
    "enable_tie_sums",
    "encode_class_targets",
    "encode_regression_targets",
    "get_tie_adder",
    "validate_sample_weight",
    "validate_weights",
]
