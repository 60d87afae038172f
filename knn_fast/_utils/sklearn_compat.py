"""The interface to scikit-learn, which is imported only if the caller already uses it."""

import sys
from abc import ABCMeta
from collections.abc import Mapping, Sequence
from typing import Any, Literal

lazy from sklearn import get_config
lazy from sklearn.utils import ClassifierTags, InputTags, RegressorTags, Tags, TargetTags, TransformerTags
lazy from sklearn.utils.metadata_routing import UNCHANGED, MetadataRequest, get_routing_for_object

type EstimatorKind = Literal["classifier", "regressor", "transformer", "outlier_detector"]


class NotFittedError(ValueError, AttributeError):
    """Raised when scikit-learn is not imported. It has the bases of scikit-learn's class of this name."""


def make_not_fitted_error(estimator: object) -> Exception:
    error_class: type[Exception] = _get_if_imported("exceptions", "NotFittedError") or NotFittedError
    return error_class(f"This {type(estimator).__name__} instance is not fitted yet. Call fit first.")


def get_conversion_warning_class() -> type[Warning]:
    return _get_if_imported("exceptions", "DataConversionWarning") or UserWarning


def get_config_value(name: str, default: str) -> str:
    """Return an entry of scikit-learn's global configuration."""
    if "sklearn._config" not in sys.modules:
        return default
    return str(get_config().get(name, default))


def unwrap_metric(metric: Any, params: Mapping[str, Any] | None) -> tuple[Any, Mapping[str, Any] | None]:
    """Convert a `DistanceMetric` object, or "pyfunc", to a name or callable and its parameters.

    Any other metric is returned unchanged.
    """
    if metric == "pyfunc" and params is not None and "func" in params:
        return params["func"], {name: value for name, value in params.items() if name != "func"}
    if not isinstance(metric, _get_if_imported("metrics", "DistanceMetric") or ()):
        return metric, params
    name = type(metric).__name__.partition("Distance")[0].lower()
    p, vector, matrix, *callable_state = metric.__getstate__()  # it has no public accessors
    if callable_state:
        function, function_params = callable_state
        return function, function_params
    params_by_name = {
        "minkowski": {"p": p, "w": vector if len(vector) else None},
        "seuclidean": {"V": vector},
        "mahalanobis": {"VI": matrix},
    }
    return name, params_by_name.get(name)


def make_tags(kind: EstimatorKind | None, metric: object, scale: object) -> Tags:
    """Return the estimator tags. `kind` is None for an estimator that only searches."""
    is_supervised = kind in ("classifier", "regressor")
    is_pairwise = metric == "precomputed"
    allows_nan = metric in ("nan_euclidean", "gower") or scale not in (None, "auto")
    return Tags(
        estimator_type=None if kind == "transformer" else kind,
        target_tags=TargetTags(required=is_supervised, multi_output=True),
        classifier_tags=ClassifierTags(multi_label=True) if kind == "classifier" else None,
        regressor_tags=RegressorTags() if kind == "regressor" else None,
        transformer_tags=TransformerTags() if kind == "transformer" else None,
        input_tags=InputTags(sparse=True, pairwise=is_pairwise, positive_only=is_pairwise, allow_nan=allows_nan),
    )


def get_metadata_request(estimator: object, metadata_by_method: Mapping[str, Sequence[str]]) -> MetadataRequest:
    """Return a copy of the estimator's requests.

    The defaults are those of scikit-learn's estimators: `sample_weight` is auto-requested, and other names undecided.
    """
    if hasattr(estimator, "_metadata_request"):  # the attribute that `clone` copies
        return get_routing_for_object(estimator._metadata_request)
    request = MetadataRequest(owner=type(estimator).__name__)
    for method, names in metadata_by_method.items():
        method_request = getattr(request, method)
        method_request.requests.update(dict.fromkeys(names))  # add_request would mark them as the user's choice
        if "sample_weight" in names:
            method_request.add_auto_request("sample_weight")
    return request


def set_metadata_request(estimator: Any, method: str, aliases: Mapping[str, object]) -> None:
    """Record which metadata a meta-estimator passes to `method`."""
    if not get_config()["enable_metadata_routing"]:
        raise RuntimeError(
            f"set_{method}_request requires metadata routing. Call sklearn.set_config(enable_metadata_routing=True)."
        )
    request = estimator.get_metadata_routing()
    method_request = getattr(request, method)
    for name, alias in aliases.items():
        if name not in method_request.requests:
            accepted = sorted(method_request.requests)
            raise TypeError(f"Unexpected args: {method} takes {accepted} as metadata, not {name!r}.")
        if alias is not UNCHANGED:
            method_request.add_request(param=name, alias=alias)
    estimator._metadata_request = request


def register_virtual_subclass(estimator_class: type) -> None:
    """Make each public class that `estimator_class` extends a virtual subclass of its namesake in sklearn.neighbors."""
    for base in estimator_class.__mro__:
        if base.__module__ == "knn_fast":
            counterpart = _get_if_imported("neighbors", base.__name__)
            if isinstance(counterpart, ABCMeta):
                counterpart.register(base)


def _get_if_imported(module_name: str, name: str) -> Any:
    return getattr(sys.modules.get(f"sklearn.{module_name}"), name, None)
