"""The neighbors that vote, listed for `explain` in bounded memory."""

from typing import NamedTuple

import numpy as np

from knn_fast._model.adjusted_vote import AdjustedVote
from knn_fast._model.predictor import Predictor, get_vote_func
from knn_fast._prediction import ClassVote, Vote
from knn_fast._prediction.infinite_distances import clip_infinite_distances, restore_infinite_distances
from knn_fast._search import QuerySelection, SearchResult, make_empty_result, select_finite_neighbors
from knn_fast._search.results import RaggedResult, compute_offsets, has_truncated_query
from knn_fast._typing import Array, Float64Array, Int64Array, Matrix
lazy from knn_fast._utils.progress import show_progress

MAX_LISTED_TIES = 100  # beyond the k nearest rows: an empty document ties with every row


class Voters(NamedTuple):
    """The first four fields have one entry for each listed pair of a query and a neighbor; the others, each query."""

    query_ids: Int64Array
    row_ids: Int64Array
    distances: Float64Array
    vote_shares: Float64Array
    reduced: Array
    """The result of the vote's `compute_mode` or `compute_mean`, over all neighbors."""
    omitted_counts: Int64Array


def collect_voters(predictor: Predictor, vote: Vote, queries: Matrix | None) -> Voters:
    """Search for the encoded `queries`, and return their voters in query order."""
    state, params = predictor.state, predictor.search_params
    max_count = state.index.row_count if params.k is None else params.k + MAX_LISTED_TIES
    query_count = state.count_queries(queries)
    all_query_ids = np.arange(query_count)
    if vote.sums_ties and params.include_ties and params.k is not None and query_count:
        with show_progress(predictor.verbose, query_count) as progress:
            result = state.index.search(queries, params, predictor.n_jobs, progress, max_count=max_count + 1)
        if has_truncated_query(result, max_count + 1):
            return _list_summed_voters(predictor, vote, queries, max_count)
        return _list_voters(vote, result, all_query_ids, max_count)

    chunks: list[tuple[Int64Array, Voters]] = []

    def append_chunk(selection: QuerySelection, result: SearchResult) -> None:
        query_ids = all_query_ids[selection]
        chunks.append((query_ids, _list_voters(vote, result, query_ids, max_count)))

    append_chunk(slice(0), make_empty_result(0, None))  # for no queries
    with show_progress(predictor.verbose, query_count) as progress:
        state.index.stream(queries, params, append_chunk, predictor.n_jobs, progress)

    chunk_query_ids, chunk_voters = zip(*chunks, strict=True)
    voters = Voters(*map(np.concatenate, zip(*chunk_voters, strict=True)))
    query_order = np.concatenate(chunk_query_ids).argsort()
    pair_order = voters.query_ids.argsort(kind="stable")
    return Voters(
        query_ids=voters.query_ids[pair_order],
        row_ids=voters.row_ids[pair_order],
        distances=voters.distances[pair_order],
        vote_shares=voters.vote_shares[pair_order],
        reduced=voters.reduced[query_order],
        omitted_counts=voters.omitted_counts[query_order],
    )


def collect_adjusted_voters(predictor: Predictor, queries: Matrix | None) -> tuple[Voters, Float64Array]:
    """Return the voters under `weights="adjusted"`, and the adjustment of each listed pair."""
    assert predictor.vote is not None
    vote = AdjustedVote(predictor.state, predictor.vote)
    voters = collect_voters(predictor, vote.residual_vote, queries)
    effects = vote.compute_query_effects(queries)
    reduced = vote.complete(voters.reduced, effects, "codes" if isinstance(predictor.vote, ClassVote) else "means")
    adjustments = vote.compute_pair_adjustments(effects[voters.query_ids], voters.row_ids, reduced[voters.query_ids])
    is_single_output = predictor.vote.targets.is_single_output
    return voters._replace(reduced=reduced), adjustments[:, 0] if is_single_output else adjustments


def _list_voters(vote: Vote, result: SearchResult, query_ids: Int64Array, max_count: int) -> Voters:
    if vote.counts_infinite_distances:
        result = clip_infinite_distances(result, vote.deferred_k)
    neighbors = select_finite_neighbors(result)
    neighbor_counts = np.diff(neighbors.query_offsets)
    pair_queries = np.arange(neighbors.query_count).repeat(neighbor_counts)
    weights = vote.compute_neighbor_weights(result)
    weights = np.ones(len(pair_queries)) if weights is None else weights[result.distances < np.inf]
    total_weights = np.bincount(pair_queries, weights)

    ranks = np.arange(len(pair_queries)) - neighbors.query_offsets[pair_queries]
    is_listed = ranks < max_count
    listed_queries = pair_queries[is_listed]
    return Voters(
        query_ids=query_ids[listed_queries],
        row_ids=neighbors.row_ids[is_listed],
        distances=restore_infinite_distances(neighbors.distances[is_listed]),
        vote_shares=weights[is_listed] / total_weights[listed_queries],
        reduced=get_vote_func(vote)(result),
        omitted_counts=np.maximum(neighbor_counts - max_count, 0),
    )


def _list_summed_voters(predictor: Predictor, vote: Vote, queries: Matrix | None, max_count: int) -> Voters:
    """List the first `max_count` voters of each query. The others count only through the sums of their ties."""
    params = predictor.search_params
    assert params.k is not None
    radius = float(np.finfo(np.float64).max) if params.radius is None else params.radius  # allows any k
    nearest_params = params._replace(k=max_count, radius=radius, include_ties=False)
    nearest = predictor.state.index.search(queries, nearest_params, predictor.n_jobs).to_ragged()
    neighbor_counts, total_weights, tie_counts = predictor.reduce_encoded(queries, params, vote.compute_totals, vote).T

    listed_counts = np.minimum(neighbor_counts, max_count).astype(np.int64)
    pair_queries = np.arange(nearest.query_count).repeat(np.diff(nearest.query_offsets))
    ranks = np.arange(len(pair_queries)) - nearest.query_offsets[pair_queries]
    is_listed = ranks < listed_counts[pair_queries]
    listed = RaggedResult(nearest.distances[is_listed], nearest.row_ids[is_listed], compute_offsets(listed_counts))
    weights = vote.compute_neighbor_weights(listed, tie_counts.astype(np.int64))
    query_ids = pair_queries[is_listed]
    return Voters(
        query_ids=query_ids,
        row_ids=listed.row_ids,
        distances=listed.distances,
        vote_shares=(1 if weights is None else weights) / total_weights[query_ids],
        reduced=predictor.reduce_encoded(queries, params, get_vote_func(vote), vote),
        omitted_counts=neighbor_counts.astype(np.int64) - listed_counts,
    )
