"""Typed access to an estimator's internals, for the packages above this one: Dask and the command line."""

from dataclasses import replace

from knn_fast._estimators.base import BaseNeighbors
from knn_fast._model.predictor import Predictor
from knn_fast._model.state import FitParams, FittedState, StateOwner
from knn_fast._search import SearchIndex
lazy from knn_fast._estimators.imputer import KNNImputer


def get_predictor(estimator: BaseNeighbors) -> Predictor:
    """Return a new predictor for a fitted estimator."""
    return estimator._make_predictor(estimator._get_state())


def make_predictor[IndexT: SearchIndex](estimator: BaseNeighbors, state: FittedState[IndexT]) -> Predictor[IndexT]:
    """Return a predictor that applies the parameters of `estimator`, which need not be fitted, to `state`."""
    return estimator._make_predictor(state)


def get_fit_params(estimator: BaseNeighbors) -> FitParams:
    """Return the parameters that determine the encoder and the index."""
    return estimator._get_fit_params()


def get_fitted_state(model: StateOwner) -> FittedState:
    """Return the state of a fitted estimator or tree."""
    return model._get_state()


def set_fitted_state[EstimatorT: BaseNeighbors](estimator: EstimatorT, state: FittedState) -> EstimatorT:
    """Make `estimator` a fitted estimator that shares `state`, and return it."""
    return estimator._set_state(state)


def get_fitted_attributes(estimator: BaseNeighbors, state: FittedState[SearchIndex]) -> dict[str, object]:
    """Return the public attributes that `estimator` would have if it were fitted to `state`."""
    return estimator._get_fitted_attributes(state)


def get_input_format(estimator: BaseNeighbors) -> dict[str, object] | None:
    """Return the "input_format" entry of a fitted estimator, if it has one."""
    return estimator._get_state().input_format


def set_input_format(estimator: BaseNeighbors, input_format: dict[str, object]) -> None:
    """Attach JSON-like data to a fitted estimator. `save` and `load` preserve it, and `fit` discards it."""
    estimator._set_state(replace(estimator._get_state(), input_format=input_format))


def impute_frame(imputer: KNNImputer, frame: object) -> object:
    """Like `transform`, but return a frame of the input's library and dtypes even if every column is numeric."""
    return imputer._convert_output(imputer._impute_table(frame, as_matrix=False), frame)
