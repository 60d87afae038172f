"""The interface through which estimators, `explain`, the command line and Dask query a fitted model."""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

import numpy as np

from knn_fast._kernels import reduction
from knn_fast._model.state import FittedState
from knn_fast._prediction import ClassVote, Vote
from knn_fast._prediction.tie_sums import LARGE_GROUP_SIZE, MIN_SUMMED_TIE_SIZE
from knn_fast._search import (
    Index,
    PackedResult,
    ReduceFunc,
    SearchIndex,
    SearchParams,
    SearchResult,
    SmallBatchSearch,
    unpack_result,
)
from knn_fast._typing import Array, Matrix
lazy from knn_fast._utils.progress import show_progress


class Predictor[IndexT: SearchIndex = Index]:
    """A fitted state, with the query-time parameters that an estimator had when the predictor was created.

    A query may create one, so this is a plain class with slots. In each method, None for the queries is a self-query.
    """

    __slots__ = (
        "_prepared_vote",
        "_small_search",
        "estimator_name",
        "n_jobs",
        "search_params",
        "state",
        "verbose",
        "vote",
    )

    def __init__(
        self,
        state: FittedState[IndexT],
        search_params: SearchParams,
        vote: Vote | None,
        n_jobs: int | None,
        verbose: bool,
        estimator_name: str,
    ) -> None:
        self.state = state
        self.search_params = search_params
        self.vote = vote  # None if the estimator has no targets
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.estimator_name = estimator_name  # for error messages
        self._small_search: SmallBatchSearch | None = None
        self._prepared_vote: reduction.PreparedClassVote | reduction.PreparedMeanVote | None = None

    def prepare_for_reuse(self: Predictor[Index]) -> Predictor[Index]:
        """Return an equal predictor for the state's `predictor_cache`. Neither it nor its vote may be modified."""
        state = replace(self.state)  # with an empty cache, because a reference cycle would delay freeing the index
        predictor = Predictor(state, self.search_params, self.vote, self.n_jobs, self.verbose, self.estimator_name)
        if state.constraints is None and (self._allows_small_reduction() if self.vote else not self.verbose):
            predictor._small_search = state.index.prepare_small_search(self.search_params)
            predictor._prepared_vote = None if self.vote is None else self.vote.prepare()
        return predictor

    def _allows_small_reduction(self: Predictor[Index]) -> bool:
        """With large groups of duplicates, the search of a small batch would mostly reach its limit of ties."""
        return not self.verbose and self.state.index.max_group_size < LARGE_GROUP_SIZE

    def search(self: Predictor[Index], X: object) -> SearchResult:
        """Encode the queries and return their neighbors."""
        queries = self.state.encode_queries(X, self.estimator_name)
        if self._small_search is not None and type(queries) is np.ndarray:
            result = self._small_search.search(queries)
            if result is not None:
                return unpack_result(result)
        return self.bind_constraints(X).search_encoded(queries)

    def bind_constraints(self, X: object) -> Predictor[IndexT]:
        """Return a predictor whose `search_params` hold the constraints of the queries `X`, if the model has any."""
        if self.state.constraints is None:
            return self
        params = self.state.add_constraints(self.search_params, X, self.estimator_name)
        return Predictor(self.state, params, self.vote, self.n_jobs, self.verbose, self.estimator_name)

    def search_encoded(self: Predictor[Index], queries: Matrix | None) -> SearchResult:
        """Return the neighbors of queries that are already encoded, and whose constraints are already bound."""
        state = self.state
        if not self.verbose:  # entering even a disabled context manager would slow a one-row query measurably
            return state.index.search(queries, self.search_params, self.n_jobs)
        with show_progress(True, state.count_queries(queries)) as progress:
            return state.index.search(queries, self.search_params, self.n_jobs, progress)

    def search_and_reduce(self: Predictor[Index], X: object, reduce_func: ReduceFunc) -> Array:
        """Encode the queries and apply `reduce_func` to their neighbors, one chunk at a time.

        `reduce_func` must read the rows beyond the k nearest only through `vote`, if there is one.
        """
        return self._reduce_queries(X, self.state.encode_queries(X, self.estimator_name), reduce_func)

    def _reduce_queries(self: Predictor[Index], X: object, queries: Matrix | None, reduce_func: ReduceFunc) -> Array:
        """`queries` is the encoded `X`."""
        state, params = self.state, self.search_params
        if state.constraints is not None:  # saves a one-row query the call
            params = state.add_constraints(params, X, self.estimator_name)
        # A small batch needs no chunks. If there is a prepared search, the caller has tried it.
        if type(queries) is np.ndarray and self._small_search is None and self._allows_small_reduction():
            result = state.index.search_small_batch(queries, params, self.n_jobs)
            if result is not None:
                return reduce_func(result)
        return self.reduce_encoded(queries, params, reduce_func, self.vote)

    def predict(self: Predictor[Index], X: object) -> Array:
        """Return the labels or means of `vote`. A warning is attributed to the caller's caller."""
        queries = self.state.encode_queries(X, self.estimator_name)
        result = None
        if self._small_search is not None and type(queries) is np.ndarray:
            result = self._small_search.search(queries)
            prepared_vote = self._prepared_vote
            if type(result) is PackedResult and prepared_vote and result.max_neighbor_count < MIN_SUMMED_TIE_SIZE:
                predictions = prepared_vote.predict(result.data)
                if predictions is not None:
                    return predictions
        vote = self.vote
        assert vote is not None
        vote_func = get_vote_func(vote)
        reduced: Array = self._reduce_queries(X, queries, vote_func) if result is None else vote_func(result)
        if isinstance(vote, ClassVote):
            return vote.decode_labels(reduced, stacklevel=3)
        return cast(Array, vote.finalize_mean(reduced, stacklevel=3))

    def search_and_vote(
        self: Predictor[Index], X: object, vote_func: Callable[[SearchResult | PackedResult], Array]
    ) -> Array:
        """`search_and_reduce` for a method of `vote`, which can read the result of a small batch in packed form."""
        queries = self.state.encode_queries(X, self.estimator_name)
        if self._small_search is not None and type(queries) is np.ndarray:
            result = self._small_search.search(queries)
            if result is not None:
                return vote_func(result)
        return self._reduce_queries(X, queries, vote_func)

    def reduce_encoded(
        self: Predictor[Index], queries: Matrix | None, params: SearchParams, reduce_func: ReduceFunc, vote: Vote | None
    ) -> Array:
        """`search_and_reduce` for encoded queries, `params` that hold their constraints, and any `vote`."""
        state, votes = self.state, () if vote is None else (vote,)
        if not self.verbose:
            return state.search_and_reduce(queries, params, reduce_func, self.n_jobs, None, votes)
        with show_progress(True, state.count_queries(queries)) as progress:
            return state.search_and_reduce(queries, params, reduce_func, self.n_jobs, progress, votes)


def get_vote_func(vote: Vote) -> Callable[[SearchResult | PackedResult], Array]:
    """Return the method that reduces each query's neighbors to its class codes or means."""
    return vote.compute_mode if isinstance(vote, ClassVote) else vote.compute_mean
