"""The scikit-learn estimator protocol: parameters, repr, tags, metadata routing and default scores.

It is implemented here because scikit-learn is optional, and slow to import.
"""

import reprlib
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self
lazy import inspect

import numpy as np
from numpy.typing import ArrayLike

from knn_fast._estimators.docstrings import make_docstring_filler
from knn_fast._estimators.types import TableLike, TargetsLike
from knn_fast._utils.sklearn_compat import (
    EstimatorKind,
    get_metadata_request,
    make_tags,
    register_virtual_subclass,
    set_metadata_request,
)
lazy from knn_fast._prediction.scores import compute_accuracy, compute_r2

fill_docstring = make_docstring_filler(
    {
        "metadata_request": """\
Parameters
----------
**aliases : bool, str or None
    For each argument of the method: True to pass it, False not to, None to raise if the caller supplies it, or the
    name under which the caller supplies it.

Returns
-------
self
    The estimator.""",
        "query_weight": """\
sample_weight : array-like of shape (n_queries,), optional
    The weight of each query in the score.""",
    }
)


class BaseEstimator:
    """An object whose constructor only stores its arguments, as attributes of the same names."""

    _estimator_kind: ClassVar[EstimatorKind | None] = None

    @property
    def __class__(self) -> type:
        """The class, once it is registered with scikit-learn's class of the same name, if that is imported.

        That is an abstract base class, which reads this attribute at the start of each `isinstance` test. So the test
        passes for any order of the imports, with no import hook.
        """
        register_virtual_subclass(type(self))
        return type(self)

    @__class__.setter
    def __class__(self, new_class: type) -> None:
        vars(object)["__class__"].__set__(self, new_class)

    def _set_init_params(self, arguments: Mapping[str, object]) -> None:
        """Store a constructor's `locals()`."""
        for name, value in arguments.items():
            if name not in ("self", "__class__"):
                setattr(self, name, value)

    @classmethod
    def _get_param_defaults(cls) -> dict[str, object]:
        _self, *parameters = inspect.signature(cls.__init__).parameters.values()
        return {param.name: param.default for param in parameters if param.kind != param.VAR_KEYWORD}

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Get the constructor's parameters.

        Parameters
        ----------
        deep : bool, default=True
            Also include the parameters of parameters that are estimators, as ``parameter__nested``.

        Returns
        -------
        dict
            The values by name.
        """
        params = {name: getattr(self, name) for name in sorted(self._get_param_defaults())}
        if deep:
            for name, value in list(params.items()):
                if hasattr(value, "get_params") and not isinstance(value, type):
                    params |= {f"{name}__{key}": nested_value for key, nested_value in value.get_params().items()}
        return params

    def set_params(self, **params: object) -> Self:
        """Set constructor parameters. Those that determine the index take effect at the next `fit`.

        Parameters
        ----------
        **params
            The new values by name.

        Returns
        -------
        self
            The estimator.
        """
        valid_names = sorted(self._get_param_defaults())
        for key in params:
            if key.partition("__")[0] not in valid_names:
                raise ValueError(
                    f"Invalid parameter {key!r} for estimator {self}. Valid parameters are: {valid_names}."
                )
        for key in sorted(params):  # a parameter sorts before its nested parameters, so it is replaced first
            name, _, nested_key = key.partition("__")
            if nested_key:
                getattr(self, name).set_params(**{nested_key: params[key]})
            else:
                setattr(self, name, params[key])
        return self

    def __repr__(self) -> str:
        params, defaults = self.get_params(deep=False), self._get_param_defaults()
        changed_names = sorted(name for name, default in defaults.items() if repr(params[name]) != repr(default))
        arguments = ", ".join(f"{name}={reprlib.repr(params[name])}" for name in changed_names)
        return f"{type(self).__name__}({arguments})"

    def __sklearn_tags__(self) -> Any:
        return make_tags(self._estimator_kind, getattr(self, "metric", None), getattr(self, "scale", None))

    def get_metadata_routing(self) -> Any:
        """Get the metadata that scikit-learn's meta-estimators should route to this estimator.

        Returns
        -------
        sklearn.utils.metadata_routing.MetadataRequest
            The requests of `fit`, `predict` and `score`.
        """
        metadata_by_method = {}
        for method in ("fit", "predict", "score"):
            if hasattr(self, method):
                argument_names = inspect.signature(getattr(self, method)).parameters
                # Routing splits metadata by the rows of X, and `row_mask` refers to the training rows.
                metadata_by_method[method] = [name for name in argument_names if name not in ("X", "y", "row_mask")]
        return get_metadata_request(self, metadata_by_method)


class SupervisedMixin(BaseEstimator):
    """An estimator with `predict` and `score`."""

    predict: Callable[..., object]

    @fill_docstring
    def set_fit_request(self, **aliases: bool | str | None) -> Self:
        """Request that scikit-learn's meta-estimators pass metadata to `fit`, as in ``sample_weight=True``.

        {metadata_request}
        """
        set_metadata_request(self, "fit", aliases)
        return self

    @fill_docstring
    def set_score_request(self, **aliases: bool | str | None) -> Self:
        """Request that scikit-learn's meta-estimators pass metadata to `score`, as in ``sample_weight=True``.

        {metadata_request}
        """
        set_metadata_request(self, "score", aliases)
        return self


class ClassifierMixin(SupervisedMixin):
    """The tags and default score of a classifier."""

    _estimator_kind = "classifier"
    _estimator_type = "classifier"  # read by other libraries, and by scikit-learn before 1.6

    @fill_docstring
    def score(self, X: TableLike | None, y: TargetsLike, sample_weight: ArrayLike | None = None) -> float:
        """Compute the accuracy: the fraction of queries for which every output is predicted correctly.

        Parameters
        ----------
        {queries}
        y : array-like of shape (n_queries,) or (n_queries, n_outputs)
            The true labels.
        {query_weight}

        Returns
        -------
        float
            The accuracy, from 0 to 1.
        """
        return compute_accuracy(y, np.asarray(self.predict(X)), sample_weight)


class RegressorMixin(SupervisedMixin):
    """The tags and default score of a regressor."""

    _estimator_kind = "regressor"
    _estimator_type = "regressor"

    @fill_docstring
    def score(self, X: TableLike | None, y: TargetsLike, sample_weight: ArrayLike | None = None) -> float:
        """Compute the coefficient of determination R², averaged over the outputs.

        Parameters
        ----------
        {queries}
        y : array-like of shape (n_queries,) or (n_queries, n_outputs)
            The true values.
        {query_weight}

        Returns
        -------
        float
            R², which is at most 1.
        """
        return compute_r2(y, np.asarray(self.predict(X)), sample_weight)

    @fill_docstring
    def set_predict_request(self, **aliases: bool | str | None) -> Self:
        """Request that scikit-learn's meta-estimators pass metadata to `predict`, as in ``return_std=True``.

        {metadata_request}
        """
        set_metadata_request(self, "predict", aliases)
        return self
