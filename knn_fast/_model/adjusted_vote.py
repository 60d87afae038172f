"""The vote under `weights="adjusted"`. See _learning/adjustment.py for the method."""

from functools import partial
from itertools import accumulate, pairwise
from typing import Literal

import numpy as np

from knn_fast._learning.adjustment import Adjustment
from knn_fast._model.predictor import Predictor
from knn_fast._model.state import FittedState
from knn_fast._prediction import ClassTargets, MeanVote, RegressionTargets, Targets, Vote
from knn_fast._search import ReduceFunc, SearchIndex
from knn_fast._typing import Array, Float64Array, Int64Array, Matrix

type VoteOutput = Literal["codes", "proba", "means", "moments"]
"""The result of `compute_mode`, `compute_proba`, `compute_mean`, or `compute_mean` with `return_std`."""


def get_adjustment(state: FittedState[SearchIndex]) -> Adjustment:
    if state.adjustment is None:
        raise ValueError("weights='adjusted' needs a model that was fitted with that value. Call fit again.")
    return state.adjustment


class AdjustedVote:
    """Two steps: `residual_vote` reduces any chunk of a search, and `complete` adds the effects of the queries."""

    def __init__(self, state: FittedState, vote: Vote) -> None:
        adjustment = get_adjustment(state)
        self._state = state
        self._model = adjustment.model
        self._targets = vote.targets
        residuals = RegressionTargets(adjustment.residuals, is_single_output=False)
        self.residual_vote = MeanVote(residuals, vote.row_weights, vote.weights, vote.radius, sums_ties=vote.sums_ties)

    def make_reduce_func(self, output: VoteOutput) -> ReduceFunc:
        self.residual_vote.needs_squares = output == "moments"
        return partial(self.residual_vote.compute_mean, return_std=output == "moments")

    def reduce_queries(self, predictor: Predictor, X: object, reduce_func: ReduceFunc) -> tuple[Array, Float64Array]:
        """Return the result of `reduce_func`, which votes through `residual_vote`, and the effects of the queries."""
        queries = self._state.encode_queries(X, predictor.estimator_name)
        params = self._state.add_constraints(predictor.search_params, X, predictor.estimator_name)
        reduced = predictor.reduce_encoded(queries, params, reduce_func, self.residual_vote)
        return reduced, self.compute_query_effects(queries)

    def compute_query_effects(self, queries: Matrix | None) -> Float64Array:
        """Return the effects of encoded queries. None is a self-query."""
        return self._model.compute_effects(self._state.index.get_rows() if queries is None else queries)

    def complete(self, residual_moments: Float64Array, query_effects: Float64Array, output: VoteOutput) -> Array:
        """Return `output`, as the unadjusted vote would format it. `residual_moments` is overwritten."""
        residual_moments[:, : query_effects.shape[1]] += query_effects  # it does not change a standard deviation
        return convert_means(residual_moments, self._targets, output)

    def compute_pair_adjustments(
        self, query_effects: Float64Array, row_ids: Int64Array, predicted_codes: Array
    ) -> Float64Array:
        """Return what each pair of a query and a row adds to the row's value, or to its vote for the predicted class.

        Each argument has an entry for each pair, and the result has a column for each output.
        """
        targets, residuals = self._targets, self.residual_vote.targets.values[row_ids]
        if not isinstance(targets, ClassTargets):
            return np.asarray(query_effects - (targets.values[row_ids] - residuals))
        codes = predicted_codes.reshape(len(row_ids), targets.output_count)
        columns = codes + np.cumsum([0, *map(len, targets.classes)])[:-1]
        return np.asarray(np.take_along_axis(query_effects + residuals, columns, 1) - (targets.codes[row_ids] == codes))


def predict_adjusted(predictor: Predictor, X: object, output: VoteOutput) -> Array:
    """Return what `predictor.search_and_reduce` returns for the corresponding method of an unadjusted vote."""
    assert predictor.vote is not None
    vote = AdjustedVote(predictor.state, predictor.vote)
    return vote.complete(*vote.reduce_queries(predictor, X, vote.make_reduce_func(output)), output)


def convert_means(means: Float64Array, targets: Targets, output: VoteOutput) -> Array:
    """Convert adjusted means, which are NaN for a query without neighbors, to `output`. `means` is not modified."""
    if not isinstance(targets, ClassTargets):
        return means
    class_offsets = accumulate(map(len, targets.classes), initial=0)
    blocks = [means[:, start:stop] for start, stop in pairwise(class_offsets)]
    if output == "proba":
        return np.hstack([_normalize_votes(block) for block in blocks])
    codes = np.column_stack([block.argmax(axis=1) for block in blocks])
    codes[np.isnan(means[:, 0])] = -1
    return codes[:, 0] if targets.is_single_output else codes


def _normalize_votes(votes: Float64Array) -> Float64Array:
    """An output's votes sum to 1, but some may be negative. Those count as 0, and so does NaN."""
    votes = np.fmax(votes, 0)
    totals = votes.cumsum(axis=1)[:, -1:]  # the order of additions in `sum` depends on the array's shape
    return np.asarray(votes / np.where(totals > 0, totals, 1))
