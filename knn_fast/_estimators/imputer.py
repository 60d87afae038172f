"""Imputation of missing values from the nearest rows."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple, Self, cast

import numpy as np
from numpy.typing import ArrayLike

from knn_fast._estimators.docstrings import make_docstring_filler
from knn_fast._estimators.params import validate_params
from knn_fast._estimators.persistable import Persistable
from knn_fast._estimators.transformer import TransformerMixin, validate_input_features
from knn_fast._estimators.types import (
    CategoricalFeatures,
    FeatureWeights,
    IgnoreFeatures,
    IntOutput,
    MetricLike,
    NeighborCount,
    ObjectOutput,
    OutputArray,
    Scale,
    TableLike,
    WeightsLike,
)
from knn_fast._learning.adjustment import ADJUSTED_WEIGHTS
from knn_fast._model.imputation import DonorColumns, MatrixImputer, compute_donor_columns
from knn_fast._model.imputer_input import Table, is_nan_marker, read_imputer_input, validate_no_infinity
from knn_fast._model.state import FitParams, FittedState, fit_state, resolve_n_neighbors
from knn_fast._search import make_knn_params
from knn_fast._typing import Array, BoolArray, Float64Array
from knn_fast._utils.exports import set_public_module
from knn_fast._utils.progress import show_progress
from knn_fast._utils.sklearn_compat import make_tags
lazy from knn_fast._persistence.archive import Document, check_file_invariant
lazy from knn_fast._persistence.state_format import deserialize_state
lazy from knn_fast._preprocessing import frame_editing

type ImputedTable = OutputArray[np.float64]
"""The static type is that of the usual result. It may also be float32, an object array or a data frame."""

fill_docstring = make_docstring_filler(
    {
        "table": """\
X : table of shape (n_samples, n_features)
    An array, a list of rows or a data frame.""",
        "imputed": """\
Returns
-------
table of shape (n_samples, n_output_features)
    A float array if every training column is a numeric feature. Otherwise a data frame of the input's library and
    dtypes, or an array for an array. `set_output` overrides the container.""",
    }
)


class MissingIndicator(NamedTuple):
    """The part of scikit-learn's class of this name that describes an imputer's indicator columns."""

    features_: IntOutput


@set_public_module
@fill_docstring
class KNNImputer(TransformerMixin, Persistable):
    """Fill each missing value from the k nearest training rows that have a value in its column.

    Rows that tie with the k-th count too. A number, date or duration is their weighted mean. A category is their
    weighted mode, with a tie going to the nearest row. If no such row is at a finite distance, the column's mean or
    most frequent category is used.

    Parameters
    ----------
    missing_values : number, str or None, default=numpy.nan
        The marker of a missing value. NaN, None and ``pandas.NA`` are equivalent.
    {n_neighbors}
    {weights}
    metric : str or callable, default="nan_euclidean"
        "nan_euclidean", another metric that accepts missing values, such as "gower", or a function
        ``metric(x, y, missing_values=numpy.nan)`` of two rows in which NaN marks the missing values.
    copy : bool, default=True
        If False, a writable float array is imputed in place.
    add_indicator : bool, default=False
        Append a column for each feature that had missing values in training, which marks the missing cells.
    keep_empty_features : bool, default=False
        Keep a feature that had no value in training, as a column of zeros. By default it is dropped.
    scale : {"auto", "minmax", "minmax_symmetric", "standard"} or None, default="auto"
        The scaling of numeric columns in the distance. The output is never scaled. "auto" is "minmax" if any column
        is categorical, else None.
    categorical_features : "from_dtype", or names, positions or a mask, default="from_dtype"
        The columns whose difference is 0 or 1, and which are filled by vote.
    ignore_features : None, "auto", or names, positions or a mask, default=None
        The columns that are copied unchanged, and are not in the distance. "auto" selects identifiers and free text.
    feature_weights : array-like or dict by name, optional
        A factor on each column's difference.
    {n_jobs}
    verbose : bool, default=False
        Show a progress bar. Requires tqdm.

    Attributes
    ----------
    indicator_ : object or None
        With `add_indicator`, its ``features_`` holds the positions of the features that have an indicator.
    n_features_in_ : int
        The number of columns.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The column names. Defined only if the training table had names.
    ignored_features_ : list of str or int
        The names of the ignored columns, or their positions if the training table had no names.

    Examples
    --------
    >>> KNNImputer(n_neighbors=2).fit_transform([[0, 10], [1, None], [2, 20], [9, 90]])[1]
    array([ 1., 15.])
    """

    _format_name = "KNNImputer"

    missing_values: float | str | None
    n_neighbors: NeighborCount
    weights: WeightsLike
    temperature: float
    metric: MetricLike
    copy: bool
    add_indicator: bool
    keep_empty_features: bool
    scale: Scale
    categorical_features: CategoricalFeatures
    ignore_features: IgnoreFeatures
    feature_weights: FeatureWeights
    n_jobs: int | None
    verbose: bool

    n_features_in_: int
    feature_names_in_: ObjectOutput

    _donor_columns: dict[str, Any]
    """The fields of a `DonorColumns`. As a dict, they keep a pickle free of private classes."""

    def __init__(
        self,
        *,
        missing_values: float | str | None = np.nan,
        n_neighbors: NeighborCount = 5,
        weights: WeightsLike = "uniform",
        temperature: float = 1.0,
        metric: MetricLike = "nan_euclidean",
        copy: bool = True,
        add_indicator: bool = False,
        keep_empty_features: bool = False,
        scale: Scale = "auto",
        categorical_features: CategoricalFeatures = "from_dtype",
        ignore_features: IgnoreFeatures = None,
        feature_weights: FeatureWeights = None,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self._set_init_params(locals())

    def __sklearn_is_fitted__(self) -> bool:
        return self._fitted is not None

    def __sklearn_tags__(self) -> Any:
        tags = make_tags("transformer", self.metric, self.scale)
        tags.input_tags.sparse = False
        tags.input_tags.allow_nan = is_nan_marker(self.missing_values)
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @property
    def indicator_(self) -> MissingIndicator | None:
        """The features that have an indicator column, or None without `add_indicator`."""
        source_indices = self._get_state().encoder.layout.source_indices
        return MissingIndicator(source_indices[self._find_indicated_columns()]) if self.add_indicator else None

    @property
    def ignored_features_(self) -> list[str | int]:
        """The names of the ignored columns, or their positions if the training table had no names."""
        return self._get_state().encoder.layout.list_ignored_labels()

    @fill_docstring
    def fit(self, X: TableLike, y: object = None) -> Self:
        """Index the rows from which values are imputed.

        Parameters
        ----------
        {table}
        {y_ignored}

        Returns
        -------
        self
            The fitted estimator.
        """
        validate_params(vars(self))
        _validate_unadjusted(self.weights)
        if self.metric == "precomputed":
            raise ValueError("KNNImputer needs the values of the rows, so metric cannot be 'precomputed'.")
        source = read_imputer_input(X, self.missing_values)
        params = FitParams(
            metric=self.metric,
            metric_params={"missing_values": np.nan} if callable(self.metric) else None,
            n_jobs=self.n_jobs,
            n_neighbors=self.n_neighbors,
            scale=self.scale,
            categorical_features=self.categorical_features,
            ignore_features=self.ignore_features,
            feature_weights=self.feature_weights,
        )
        if isinstance(source.table, np.ndarray) and source.table.dtype.kind == "f":
            validate_no_infinity(source.table, None)
        state = fit_state(source.marked_table, params)
        source.find_missing(state.encoder, state.index.get_rows())  # only to validate
        return self._set_state(state)

    @fill_docstring
    def transform(self, X: TableLike) -> ImputedTable:
        """Fill the missing values of `X`.

        Parameters
        ----------
        {table}

        {imputed}
        """
        encoder = self._get_state().encoder
        is_numeric = encoder.layout.is_identity and not encoder.encoded_columns
        return self._convert_output(self._impute_table(X, as_matrix=is_numeric), X)

    @fill_docstring
    def fit_transform(self, X: TableLike, y: object = None) -> ImputedTable:
        """Fit the estimator, and fill the missing values of the training rows.

        Parameters
        ----------
        {table}
        {y_ignored}

        {imputed}
        """
        return self.fit(X).transform(X)

    def get_feature_names_out(self, input_features: Collection[str] | None = None) -> ObjectOutput:
        """Get the names of the output columns.

        Parameters
        ----------
        input_features : array-like of str, optional
            The names of the input columns. The default is `feature_names_in_`, or else "x0", "x1" and so on.

        Returns
        -------
        object ndarray of shape (n_output_features,)
            The names of the columns that are kept, then those of the indicators, as "missingindicator_NAME".
        """
        layout = self._get_state().encoder.layout
        validate_input_features(input_features, layout)
        default_names = layout.input_names or [f"x{index}" for index in range(layout.input_count)]
        names = np.array(list(default_names if input_features is None else input_features), object)
        indicated_names = names[layout.source_indices[self._find_indicated_columns()]]
        return np.concatenate([names[self._find_kept_inputs()], "missingindicator_" + indicated_names])

    def _set_state(self, state: FittedState) -> Self:
        layout = state.encoder.layout
        self._donor_columns = compute_donor_columns(state)._asdict()
        self._fitted = state
        self.n_features_in_ = layout.input_count
        vars(self).pop("feature_names_in_", None)
        if layout.input_names is not None:
            self.feature_names_in_ = np.array(layout.input_names, object)
        return self

    def _find_empty_columns(self) -> BoolArray:
        return np.equal(DonorColumns(**self._donor_columns).present_counts, 0)

    def _find_kept_inputs(self) -> IntOutput:
        layout = self._get_state().encoder.layout
        is_kept = np.ones(layout.input_count, bool)
        is_kept[layout.source_indices[self._find_empty_columns()]] = self.keep_empty_features
        return np.flatnonzero(is_kept)

    def _find_indicated_columns(self) -> IntOutput:
        is_incomplete = DonorColumns(**self._donor_columns).present_counts < self._get_state().index.row_count
        return np.flatnonzero(is_incomplete & self.add_indicator)

    def _impute_table(self, X: TableLike, as_matrix: bool) -> Table:
        """Return the output as the encoded matrix if `as_matrix`, else with the container and dtypes of `X`."""
        state = self._get_state()
        validate_params(vars(self))
        source = read_imputer_input(X, self.missing_values, state.encoder.layout)
        matrix = state.encoder.encode(source.marked_table, type(self).__name__)
        is_missing = source.find_missing(state.encoder, matrix)
        is_in_place = not self.copy and as_matrix and matrix.flags.writeable and matrix is X
        dtype = matrix.dtype if as_matrix and matrix.dtype.kind == "f" else np.float64
        matrix = matrix.astype(dtype, order="K", copy=not is_in_place)

        k = resolve_n_neighbors(self.n_neighbors, state.index.row_count)
        make_knn_params(k)  # rejects None
        _validate_unadjusted(self.weights)
        weights = partial(_compute_optional_weights, self.weights) if callable(self.weights) else self.weights
        imputer = MatrixImputer(state, DonorColumns(**self._donor_columns), k, weights, self.temperature, self.n_jobs)
        with show_progress(self.verbose, len(matrix)) as progress:
            imputer.fill_matrix(matrix, is_missing, progress)
        table = (
            matrix if as_matrix else source.fill_table(state.encoder, matrix, is_missing & ~self._find_empty_columns())
        )
        return self._arrange_columns(table, is_missing[:, self._find_indicated_columns()])

    def _arrange_columns(self, table: Table, indicators: BoolArray) -> Table:
        """Drop or zero the features that were empty in training, and append `indicators`."""
        empty_inputs = self._get_state().encoder.layout.source_indices[self._find_empty_columns()]
        if len(empty_inputs) and not self.keep_empty_features:
            table = table[:, self._find_kept_inputs().tolist()]
            empty_inputs = empty_inputs[:0]
        if isinstance(table, np.ndarray):
            table[:, empty_inputs] = 0
            return np.hstack([table, indicators]) if indicators.shape[1] else table
        arrays: dict[str, Array] = {table.columns[index]: np.zeros(len(table)) for index in empty_inputs}
        indicator_names = self.get_feature_names_out()[len(table.columns) :]
        if conflicts := set(indicator_names) & set(table.columns):
            raise ValueError(f"add_indicator would overwrite the column {min(conflicts)!r} of X. Rename it.")
        return frame_editing.add_columns(table, arrays | dict(zip(indicator_names, indicators.T, strict=True)))

    def _convert_output(self, table: Table, X: TableLike) -> ImputedTable:
        container = self._get_output_container()
        if container != "default":
            names = self.get_feature_names_out().tolist()
            return cast(ImputedTable, frame_editing.convert_to_container(table, names, container, X))
        return table if isinstance(table, np.ndarray) else cast(ImputedTable, table.to_native())

    def _get_saved_params(self) -> dict[str, Any]:
        params = self.get_params(deep=False)
        validate_params(params)  # set_params validates no values
        if type(self.missing_values).__name__ == "NAType":
            params["missing_values"] = np.nan
        return params

    @classmethod
    def _from_document(cls, document: Document) -> Self:
        params = document["options"]
        validate_params(params)
        check_file_invariant(isinstance(document["rows"], np.ndarray), "its imputer has sparse rows")
        return cls(**params)._set_state(deserialize_state(document, None, params["n_jobs"], params["n_neighbors"]))


def _validate_unadjusted(weights: WeightsLike) -> None:
    if weights == ADJUSTED_WEIGHTS:
        raise ValueError("weights='adjusted' needs y, so only classifiers and regressors accept it.")


def _compute_optional_weights(
    function: Callable[[Float64Array], ArrayLike | None], distances: Float64Array
) -> ArrayLike:
    """In scikit-learn's imputer, a `weights` function may return None for uniform weights."""
    weights = function(distances)
    return np.ones(distances.shape) if weights is None else weights
