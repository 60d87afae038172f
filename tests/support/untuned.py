"""The cross-validated estimators with the defaults of the base estimators, so that only given lists are searched."""

from functools import partial

from knn_fast import KNeighborsClassifierCV, KNeighborsRegressorCV

UNTUNED_PARAMS = {"weights": "uniform", "metric": "minkowski", "scale": "auto", "feature_weights": None}

UntunedClassifierCV = partial(KNeighborsClassifierCV, **UNTUNED_PARAMS)
UntunedRegressorCV = partial(KNeighborsRegressorCV, **UNTUNED_PARAMS)
