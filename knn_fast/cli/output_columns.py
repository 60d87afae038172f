"""The columns that `predict` computes, all from one search."""

from functools import partial

import numpy as np
import pyarrow as pa

from knn_fast._learning.adjustment import ADJUSTED_WEIGHTS
from knn_fast._model.adjusted_vote import AdjustedVote, convert_means
from knn_fast._model.predictor import Predictor
from knn_fast._prediction import ClassVote, MeanVote, Vote
from knn_fast._search import RaggedResult, SearchResult, make_knn_params, merge_results
from knn_fast._typing import Array, Int64Array
from knn_fast.cli.messages import format_count


class OutputColumns:
    """The prediction if the model votes, then the probabilities and neighbors if they were requested."""

    def __init__(self, predictor: Predictor, include_proba: bool, include_neighbors: bool) -> None:
        self._predictor = predictor
        self._include_proba = include_proba
        vote = predictor.vote
        if include_proba and not isinstance(vote, ClassVote):
            raise ValueError(f"--proba needs a classifier, and this model is a {predictor.estimator_name}.")
        is_filtered = predictor.state.constraints is not None or predictor.search_params.radius is not None
        has_outlier_label = isinstance(vote, ClassVote) and vote.outlier_labels is not None
        self._leaves_outliers_empty = is_filtered and vote is not None and vote.radius is None and not has_outlier_label
        self._outlier_count = 0
        self._neighbor_count = 0
        if include_neighbors or vote is None:
            k = predictor.search_params.k or (vote.deferred_k if vote else None)
            if k is None:
                raise ValueError(f"A {predictor.estimator_name} has no fixed number of neighbors to list.")
            self._neighbor_count = k

        self._output_count = 0 if vote is None else vote.targets.output_count
        suffixes = [""] if self._output_count == 1 else [f"_{index + 1}" for index in range(self._output_count)]
        self.names = [f"prediction{suffix}" for suffix in suffixes]
        if include_proba and isinstance(vote, ClassVote):
            for suffix, classes in zip(suffixes, vote.targets.classes, strict=True):
                self.names += [f"proba{suffix}_{label}" for label in classes]
        for prefix in ("neighbor", "distance"):
            self.names += [f"{prefix}_{rank + 1}" for rank in range(self._neighbor_count)]

    def compute_arrays(self, queries: pa.Table) -> list[pa.Array]:
        """Return one array for each of `names`."""
        vote = self._predictor.vote
        matrix = self._compute_matrix(queries)
        distance_start = matrix.shape[1] - self._neighbor_count
        row_id_start = distance_start - self._neighbor_count
        predictions, proba, row_ids, distances = np.hsplit(matrix, [self._output_count, row_id_start, distance_start])
        vote_indices = None
        if self._leaves_outliers_empty:
            has_neighbors = predictions[:, 0] >= 0 if isinstance(vote, ClassVote) else ~np.isnan(predictions[:, 0])
            self._outlier_count += int(np.count_nonzero(~has_neighbors))
            predictions, proba = predictions[has_neighbors], proba[has_neighbors]
            vote_indices = pa.array(has_neighbors.cumsum() - 1, mask=~has_neighbors)
        arrays = []
        if isinstance(vote, ClassVote):
            arrays += _decode_labels(vote, predictions.astype(np.int64))
            if self._include_proba:
                final_proba = vote.finalize_proba(proba)
                arrays += _split_columns(np.hstack(final_proba) if isinstance(final_proba, list) else final_proba)
        elif isinstance(vote, MeanVote):
            arrays += _split_columns(np.asarray(vote.finalize_mean(predictions)))
        if vote_indices is not None:
            arrays = [array.take(vote_indices) for array in arrays]
        for values in (row_ids.astype(np.int64), distances):
            arrays += [pa.array(column, mask=ids < 0) for column, ids in zip(values.T, row_ids.T, strict=True)]
        return arrays

    def get_notes(self) -> list[str]:
        """Return what the user should know about the rows that were computed."""
        if not self._outlier_count:
            return []
        return [f"{format_count(self._outlier_count, 'row')} with no qualifying neighbor, and so no prediction"]

    def _compute_matrix(self, queries: pa.Table) -> Array:
        """Return a row of numbers for each query, in the order of `names`."""
        predictor, vote = self._predictor, self._predictor.vote
        if vote is None or vote.weights != ADJUSTED_WEIGHTS:
            return predictor.search_and_reduce(queries, partial(self._reduce_chunk, vote))
        adjusted_vote = AdjustedVote(predictor.state, vote)
        reduce_func = partial(self._reduce_chunk, adjusted_vote.residual_vote)
        matrix, effects = adjusted_vote.reduce_queries(predictor, queries, reduce_func)
        residual_means, neighbors = np.hsplit(matrix, [effects.shape[1]])
        means = residual_means + effects
        blocks = [convert_means(means, vote.targets, "codes" if isinstance(vote, ClassVote) else "means")]
        if self._include_proba:
            blocks.append(convert_means(means, vote.targets, "proba"))
        return np.column_stack([*blocks, neighbors])

    def _reduce_chunk(self, vote: Vote | None, result: SearchResult) -> Array:
        blocks: list[Array] = []
        if isinstance(vote, ClassVote):
            blocks.append(vote.compute_mode(result))
            if self._include_proba:
                blocks.append(vote.compute_proba(result))
        elif isinstance(vote, MeanVote):
            blocks.append(vote.compute_mean(result))
        if self._neighbor_count:
            if isinstance(result, RaggedResult):  # drops ties after the k-th neighbor, and pads a shorter list
                result = merge_results([result], make_knn_params(self._neighbor_count))
            blocks += [result.row_ids, result.distances]
        return np.column_stack(blocks)


def _decode_labels(vote: ClassVote, predicted_codes: Int64Array) -> list[pa.Array]:
    if (
        predicted_codes.min(initial=0) < 0 or vote.radius is not None
    ):  # Only the vote knows the label of a query without neighbors.
        codes = predicted_codes[:, 0] if vote.targets.is_single_output else predicted_codes
        return _split_columns(vote.decode_labels(codes))
    arrays = []
    for classes, codes in zip(map(_convert_array, vote.targets.classes), _split_columns(predicted_codes), strict=True):
        # Text stays dictionary-encoded, so that the writer formats each label once.
        is_text = classes.type == pa.string()
        arrays.append(pa.DictionaryArray.from_arrays(codes, classes) if is_text else classes.take(codes))
    return arrays


def _split_columns(values: Array) -> list[pa.Array]:
    return list(map(_convert_array, values.T if values.ndim == 2 else [values]))


def _convert_array(values: Array) -> pa.Array:
    try:
        return pa.array(values, from_pandas=True)
    except pa.ArrowInvalid, pa.ArrowTypeError:  # Labels that have no Arrow type, such as intervals.
        return pa.array(map(str, values), pa.string())
