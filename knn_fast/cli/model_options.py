"""Converts the flags that `fit` and `evaluate` share to estimator parameters, and describes the result."""

import sys
from argparse import Namespace
from typing import Any

import numpy as np

from knn_fast._metrics import is_signed_metric
from knn_fast._utils.text import escape_unprintable
from knn_fast.cli.messages import format_count
from knn_fast.cli.training_data import TrainingData
lazy from knn_fast._model_selection.estimators import KNeighborsClassifierCV, KNeighborsRegressorCV

type TunedModel = KNeighborsClassifierCV | KNeighborsRegressorCV

_FIXED_DEFAULTS = {"metric": "euclidean", "weights": "uniform", "scale": "minmax", "feature_weights": None}
_MAX_LISTED_CLASSES = 12


def get_model_params(data: TrainingData, arguments: Namespace) -> dict[str, Any]:
    """Without -k, each option that no flag sets is tuned."""
    params: dict[str, Any] = dict.fromkeys(_FIXED_DEFAULTS, "tune") if arguments.k is None else dict(_FIXED_DEFAULTS)
    flags = {"metric": arguments.metric, "weights": arguments.weights, "scale": arguments.scale}
    if is_signed_metric(arguments.metric):  # a dot product takes no scaling
        params["scale"] = None
    params |= {name: value for name, value in flags.items() if value is not None}
    if params["scale"] == "none":
        params["scale"] = None
    if arguments.class_weight is not None:
        params["class_weight"] = _resolve_class_weight(arguments.class_weight, data)
    return params | {
        "ignore_features": None,  # The reader has removed identifiers, except those in --use.
        "missing": arguments.missing_rule,
        "temperature": arguments.temperature,
        "include_ties": not arguments.no_include_ties,
        "n_jobs": arguments.jobs,
    }


def _resolve_class_weight(class_weight: str | dict[str, float], data: TrainingData) -> object:
    """Replace the text of each label by the target's value, which may be a number."""
    if data.task != "classification":
        raise ValueError("--class-weight needs classes, but the task is regression. See --task.")
    if isinstance(class_weight, str):
        return class_weight
    labels = {str(label): label for label in np.unique(data.target).tolist()}
    for text in class_weight:
        if text not in labels:
            listed = ", ".join(map(repr, list(labels)[:_MAX_LISTED_CLASSES]))
            raise ValueError(f"--class-weight names {text!r}, which is not a class. The classes include {listed}.")
    return {labels[text]: weight for text, weight in class_weight.items()}


def cross_validate(data: TrainingData, arguments: Namespace, k_values: list[int] | None) -> TunedModel:
    """Return a CV estimator fitted over `k_values`, or over the default list."""
    validate_k(max(k_values or [1]), len(data.target) - 1)
    model_class = KNeighborsClassifierCV if data.task == "classification" else KNeighborsRegressorCV
    params = get_model_params(data, arguments)
    model = model_class(k_values, cv=arguments.folds, scoring=arguments.scoring, verbose=sys.stderr.isatty(), **params)
    return model.fit(data.features, data.target, groups=data.groups)


def validate_k(k: int | str, row_count: int) -> None:
    """Raise with the name of the flag, which the library's own check does not know."""
    if isinstance(k, int) and k > row_count:
        raise ValueError(f"k is {k}, but only {format_count(row_count, 'row')} can be neighbors. Pass a smaller -k.")


def get_score_name(data: TrainingData, arguments: Namespace) -> str:
    if arguments.scoring is not None:
        return str(arguments.scoring)
    if data.task == "regression":
        return "R2"
    return "accuracy" if arguments.class_weight is None else "class-weighted accuracy"


def describe_options(params: dict[str, Any]) -> str:
    """Describe the parameters of a base estimator, other than k."""
    text = f"{params['metric']} distance, {params['weights']} weights, scale {params['scale'] or 'none'}"
    return escape_unprintable(text + (", learned column weights" if params["feature_weights"] == "learn" else ""))
