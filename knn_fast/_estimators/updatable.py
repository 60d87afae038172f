"""`add_rows` and `remove_rows`."""

from collections.abc import Callable
from threading import Lock
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import ArrayLike

from knn_fast._estimators.types import IntOutput, TableLike, TargetsLike
from knn_fast._model.state import FittedState, StateOwner
from knn_fast._prediction import ClassTargets, encode_class_targets, encode_regression_targets
from knn_fast._search import SearchIndex
lazy from knn_fast._model.updates import NewRows, add_rows, remove_rows

# By `id` of the estimator, while it is being updated. An attribute would be copied, pickled and cloned with it.
_update_locks: WeakValueDictionary[int, Lock] = WeakValueDictionary()
_registry_lock = Lock()


class UpdatableMixin(StateOwner):
    """An update computes a new state, and then installs it in one step. A query reads the state once."""

    n_jobs: int | None

    @property
    def row_ids_(self) -> IntOutput:
        """The ascending ids of the rows that have not been removed, which are the queries of `X=None`."""
        return self._get_state().index.get_live_row_ids()

    def add_rows(self, X: TableLike, y: TargetsLike | None = None, sample_weight: ArrayLike | None = None) -> IntOutput:
        """Add training rows to the fitted model, without indexing most of its rows again.

        Scaling, feature weights and metric parameters stay as fitted. New categories and classes are learned. If this
        raises, the model is unchanged, and a query on another thread sees either all of the new rows or none.

        Parameters
        ----------
        X : table of shape (n_new_rows, n_features)
            The rows, in any form that a query can have.
        y : array-like of shape (n_new_rows,) or (n_new_rows, n_outputs), optional
            Their targets. Classifiers and regressors require them, and the other estimators ignore them.
        sample_weight : array-like of shape (n_new_rows,), optional
            Their weights, for a classifier or regressor. The default is 1.

        Returns
        -------
        int64 ndarray of shape (n_new_rows,)
            The ids of the new rows, which continue the numbering.
        """
        if X is None:
            raise ValueError("add_rows needs a table as X, not None.")

        def update_state(state: FittedState) -> FittedState:
            new_rows = NewRows(X)
            if state.targets is not None:
                encode = encode_class_targets if isinstance(state.targets, ClassTargets) else encode_regression_targets
                new_rows = NewRows(X, encode(y), sample_weight, getattr(self, "class_weight", None))
            elif sample_weight is not None:
                raise ValueError(f"{type(self).__name__} has no vote, so it takes no sample_weight.")
            return add_rows(state, new_rows, self.n_jobs, type(self).__name__)

        old_state, new_state = self._apply_update(update_state)
        return np.arange(old_state.index.row_count, new_state.index.row_count)

    def remove_rows(self, row_ids: ArrayLike) -> None:
        """Remove training rows from the fitted model. The other rows keep their ids, and no id is ever reused.

        A category or class that has no row left is dropped. Scaling stays as fitted. If this raises, the model is
        unchanged, and a query on another thread sees either all of the rows or none.

        Parameters
        ----------
        row_ids : int or array-like of int
            Ids from `row_ids_`, as `kneighbors` and `add_rows` return them. At least one row must remain.
        """
        self._apply_update(lambda state: remove_rows(state, row_ids, self.n_jobs))

    def _apply_update(self, update_state: Callable[[FittedState], FittedState]) -> tuple[FittedState, FittedState]:
        """Return the states before and after. Updates of one estimator wait for each other, and queries for none."""
        with _registry_lock:
            update_lock = _update_locks.setdefault(id(self), Lock())
        with update_lock:
            old_state = self._get_state()
            new_state = update_state(old_state)
            vars(self).update({**self._get_fitted_attributes(new_state), "_fitted": new_state})
        return old_state, new_state

    def _get_fitted_attributes(self, state: FittedState[SearchIndex]) -> dict[str, object]:
        raise NotImplementedError
