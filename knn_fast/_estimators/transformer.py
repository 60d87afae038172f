"""The part of scikit-learn's protocol that is specific to transformers: output containers and feature names."""

from collections.abc import Collection
from typing import Literal, Self

from knn_fast._estimators.protocol import BaseEstimator
from knn_fast._preprocessing.layout import InputLayout
from knn_fast._utils.sklearn_compat import get_config_value
from knn_fast._utils.validation import is_one_of


class TransformerMixin(BaseEstimator):
    """An estimator with `transform`."""

    _estimator_kind = "transformer"

    def set_output(self, *, transform: Literal["default", "pandas", "polars"] | None = None) -> Self:
        """Set the container that `transform` and `fit_transform` return.

        Parameters
        ----------
        transform : {"default", "pandas", "polars"}, optional
            None changes nothing. A transformer that returns a sparse graph supports only "default".

        Returns
        -------
        self
            The estimator.
        """
        if transform is not None:
            self._sklearn_output_config = {"transform": transform}  # the attribute that `clone` copies
        return self

    def _get_output_container(self) -> str:
        output_config = getattr(self, "_sklearn_output_config", {})
        container: str = output_config.get("transform") or get_config_value("transform_output", "default")
        if not is_one_of(container, ("default", "pandas", "polars")):
            raise ValueError(f"The transform output must be one of default, pandas, polars, not {container!r}.")
        return container


def validate_input_features(input_features: Collection[str] | None, layout: InputLayout) -> None:
    """Validate the argument of `get_feature_names_out`, with the wordings that scikit-learn's checks match."""
    if input_features is None:
        return
    if layout.input_names is not None and tuple(input_features) != layout.input_names:
        raise ValueError("input_features is not equal to feature_names_in_.")
    if len(input_features) != layout.input_count:
        raise ValueError(f"input_features should have length equal to the {layout.input_count} columns of X.")
