"""Exact, fast k-nearest-neighbor search, classification and regression."""

# The kernels are imported eagerly, so that a missing build is reported at once.
from knn_fast import _kernels as _kernels
from knn_fast._version import __version__ as __version__
lazy from knn_fast._estimators.classification import KNeighborsClassifier, RadiusNeighborsClassifier
lazy from knn_fast._estimators.find_neighbors import find_neighbors
lazy from knn_fast._estimators.graph import (
    KNeighborsTransformer,
    RadiusNeighborsTransformer,
    kneighbors_graph,
    radius_neighbors_graph,
)
lazy from knn_fast._estimators.imputer import KNNImputer
lazy from knn_fast._estimators.outliers import LocalOutlierFactor
lazy from knn_fast._estimators.regression import KNeighborsRegressor, RadiusNeighborsRegressor
lazy from knn_fast._estimators.trees import BallTree, KDTree
lazy from knn_fast._estimators.unsupervised import NearestNeighbors
lazy from knn_fast._legacy_pickles import allow_legacy_pickles
lazy from knn_fast._load import load
lazy from knn_fast._model.column_report import ColumnReport
lazy from knn_fast._model.explanation import Explanation
lazy from knn_fast._model_selection.estimators import KNeighborsClassifierCV, KNeighborsRegressorCV
lazy from knn_fast._utils.config import show_config

__all__ = [
    "BallTree",
    "ColumnReport",
    "Explanation",
    "KDTree",
    "KNNImputer",
    "KNeighborsClassifier",
    "KNeighborsClassifierCV",
    "KNeighborsRegressor",
    "KNeighborsRegressorCV",
    "KNeighborsTransformer",
    "LocalOutlierFactor",
    "NearestNeighbors",
    "RadiusNeighborsClassifier",
    "RadiusNeighborsRegressor",
    "RadiusNeighborsTransformer",
    "allow_legacy_pickles",
    "find_neighbors",
    "kneighbors_graph",
    "load",
    "radius_neighbors_graph",
    "show_config",
]
