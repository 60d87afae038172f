"""The result of `explain`, as arrays, as text, as HTML and as a data frame."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal

import numpy as np
lazy import narwhals as nw

from knn_fast._learning.adjustment import ADJUSTED_WEIGHTS
from knn_fast._model.column_contributions import compute_column_contributions, sum_by_input_column
from knn_fast._model.display import Block, Heading, Table, format_html
from knn_fast._model.predictor import Predictor
from knn_fast._model.voters import collect_adjusted_voters, collect_voters
from knn_fast._prediction import ClassTargets, ClassVote, Targets
from knn_fast._typing import Array, Float64Array, Int64Array, Matrix
from knn_fast._utils.exports import set_public_module
from knn_fast._utils.text import escape_unprintable

_MAX_QUERIES_SHOWN = 5
_MAX_NEIGHBORS_SHOWN = 20
_MAX_COLUMNS_SHOWN = 3
_MIN_CONTRIBUTION_SHOWN = 0.005  # a smaller one is printed as 0%
_TABLE_ALIGNMENTS = "><>><"  # row, label, distance, vote, column contributions


@set_public_module
@dataclass(frozen=True, eq=False, repr=False)  # without slots, so that a pickle holds the fields by name
class Explanation:
    """The neighbors that determined some predictions, as returned by `explain`.

    All attributes except `predictions`, `columns` and `omitted_counts` have one entry for each pair of a query and one
    of its neighbors, ordered by query and then by distance.

    Attributes
    ----------
    predictions : ndarray of shape (n_queries,) or (n_queries, n_outputs)
        The result of `predict`.
    queries : int64 ndarray of shape (n_pairs,)
        The index of the query.
    rows : int64 ndarray of shape (n_pairs,)
        The row id of the neighbor: its index in the training data.
    labels : ndarray of shape (n_pairs,) or (n_pairs, n_outputs)
        The neighbor's class label or target value.
    distances : float64 ndarray of shape (n_pairs,)
        The neighbor's distance from the query.
    vote_shares : float64 ndarray of shape (n_pairs,)
        The neighbor's fraction of the query's vote, with all weights applied.
    column_shares : float64 ndarray of shape (n_pairs, n_features), or None
        Each column's contribution to the distance: its summand in the metric's sum (the squared difference, for
        Euclidean distance) divided by that sum. Each array row sums to 1, or to 0 for an exact match. Sparse for sparse
        input. None for "precomputed", a callable, and the metrics that SciPy computes.
    columns : tuple of str, or None
        The column names, if the training table had any.
    omitted_counts : int64 ndarray of shape (n_queries,), or None
        Beyond its k nearest, a query lists at most 100 rows that tie with the k-th. This counts the others, which voted
        too: the query's `vote_shares` then sum to less than 1. None if every neighbor is listed.
    adjustments : float64 ndarray with the shape of `labels`, or None
        Under ``weights="adjusted"``, the additive model's difference between the query and the neighbor. It is added to
        the neighbor's target value or, in a classifier, to its vote of 1 or 0 for the predicted class.
    """

    predictions: Array
    queries: Int64Array
    rows: Int64Array
    labels: Array
    distances: Float64Array
    vote_shares: Float64Array
    column_shares: Matrix | None
    columns: tuple[str, ...] | None
    omitted_counts: Int64Array | None = None
    adjustments: Float64Array | None = None

    def to_frame(self, library: Literal["pandas", "polars", "pyarrow"] | ModuleType = "pandas") -> Any:
        """Return a table with one row for each neighbor of each query.

        Parameters
        ----------
        library : {"pandas", "polars", "pyarrow"}, default="pandas"
            The library whose table type is returned.

        Returns
        -------
        data frame
            The columns are `query`, `prediction`, `row`, `label`, `distance`, `vote_share` and, for dense input,
            `share_of_NAME` for each feature. Several outputs give `prediction_0`, `label_0` and so on. Under
            ``weights="adjusted"``, `adjustment` follows `label`.
        """
        table = {
            "query": self.queries,
            **_make_output_columns("prediction", self.predictions[self.queries]),
            "row": self.rows,
            **_make_output_columns("label", self.labels),
            **({} if self.adjustments is None else _make_output_columns("adjustment", self.adjustments)),
            "distance": self.distances,
            "vote_share": self.vote_shares,
        }
        if isinstance(self.column_shares, np.ndarray):
            for column, contributions in enumerate(self.column_shares.T):
                table[f"share_of_{self._get_column_name(column)}"] = contributions
        return nw.from_dict(table, backend=library).to_native()

    def __repr__(self) -> str:
        lines = []
        for block in self._make_blocks():
            if isinstance(block, Table):
                lines += block.format_lines("  ")
            else:
                lines += ["", block.text] if isinstance(block, Heading) else [f"  {block}"]
        return "\n".join(lines).lstrip("\n")

    def _repr_html_(self) -> str:
        return format_html(self._make_blocks())

    def _make_blocks(self) -> list[Block]:
        shown_count = min(len(self.predictions), _MAX_QUERIES_SHOWN)
        blocks = [block for query in range(shown_count) for block in self._make_query_blocks(query)]
        if omitted_count := len(self.predictions) - shown_count:
            blocks.append(Heading(f"... and {omitted_count:,} more. to_frame() has all the queries."))
        return blocks or [Heading("No queries.")]

    def _make_query_blocks(self, query: int) -> list[Block]:
        start, stop = self.queries.searchsorted([query, query + 1]).tolist()
        heading = f"Query {query}: predicted {_format_label(self.predictions[query])}"
        if start == stop:
            return [Heading(f"{heading}, with no neighbor")]
        shown_stop = min(stop, start + _MAX_NEIGHBORS_SHOWN)
        header = ["row", "label", "distance", "vote", "" if self.column_shares is None else "distance comes from"]
        rows = [self._format_pair(pair) for pair in range(start, shown_stop)]
        alignments = _TABLE_ALIGNMENTS
        if self.adjustments is not None:
            index = header.index("distance")
            header.insert(index, "adjustment")
            alignments = f"{alignments[:index]}>{alignments[index:]}"
            for row, adjustments in zip(rows, self.adjustments[start:shown_stop], strict=True):
                row.insert(index, ", ".join(f"{value:+.6g}" for value in adjustments.flat))
        bars = {header.index("vote"): self.vote_shares[start:shown_stop].tolist()}
        blocks: list[Block] = [Heading(heading), Table(header, rows, alignments, bars)]
        unlisted_count = 0 if self.omitted_counts is None else self.omitted_counts[query]
        if omitted_count := stop - shown_stop + unlisted_count:
            blocks.append(f"... and {omitted_count:,} more")
        return blocks

    def _format_pair(self, pair: int) -> list[str]:
        return [
            str(self.rows[pair]),
            _format_label(self.labels[pair]),
            f"{self.distances[pair]:#.4g}",
            f"{self.vote_shares[pair]:.1%}",
            self._format_largest_contributions(pair),
        ]

    def _format_largest_contributions(self, pair: int) -> str:
        if self.column_shares is None:
            return ""
        if self.distances[pair] == 0:
            return "(an exact match)"
        if isinstance(self.column_shares, np.ndarray):
            contributions = self.column_shares[pair]
            columns = np.arange(len(contributions))
        else:
            pair_row = self.column_shares[[pair]]
            contributions, columns = pair_row.data, pair_row.indices
        # With very many columns even the largest contribution can be below the minimum, and it must still be shown.
        cutoff = min(_MIN_CONTRIBUTION_SHOWN, contributions.max(initial=0) / 2)
        candidates = np.flatnonzero(contributions > cutoff)
        descending_order = np.argsort(-contributions[candidates], kind="stable")
        return ", ".join(
            f"{escape_unprintable(self._get_column_name(columns[index]))} {contributions[index]:.0%}"
            for index in candidates[descending_order[:_MAX_COLUMNS_SHOWN]]
        )

    def _get_column_name(self, column: int) -> str:
        return f"x{column}" if self.columns is None else self.columns[column]


def explain_predictions(predictor: Predictor, X: object) -> Explanation:
    """Compute the predictions and their explanation."""
    state, vote = predictor.state, predictor.vote
    assert vote is not None
    queries = state.encode_queries(X, predictor.estimator_name)
    adjustments = None
    if vote.weights == ADJUSTED_WEIGHTS:
        voters, adjustments = collect_adjusted_voters(predictor, queries)
    else:
        voters = collect_voters(predictor, vote, queries)
    query_ids = voters.query_ids
    query_rows = state.index.get_rows() if queries is None else queries
    layout = state.encoder.layout
    contributions = compute_column_contributions(state.index, query_rows, query_ids, voters.row_ids, predictor.n_jobs)
    finalize = vote.decode_labels if isinstance(vote, ClassVote) else vote.finalize_mean
    return Explanation(
        predictions=np.asarray(finalize(voters.reduced)),
        queries=query_ids,
        rows=voters.row_ids,
        labels=_decode_targets(vote.targets.select_rows(voters.row_ids)),
        distances=voters.distances,
        vote_shares=voters.vote_shares,
        column_shares=None if contributions is None else sum_by_input_column(contributions, layout),
        columns=layout.input_names,
        omitted_counts=voters.omitted_counts if voters.omitted_counts.any() else None,
        adjustments=adjustments,
    )


def _decode_targets(targets: Targets) -> Array:
    """Return the class labels or target values, in the shape that `y` had."""
    if isinstance(targets, ClassTargets):
        outputs = [classes[codes] for classes, codes in zip(targets.classes, targets.codes.T, strict=True)]
        values = np.stack(outputs, axis=1)
    else:
        values = targets.values
    return values[:, 0] if targets.is_single_output else values


def _make_output_columns(name: str, values: Array) -> dict[str, Array | list[object]]:
    if values.ndim == 1:
        columns = {name: values}
    else:
        columns = {f"{name}_{output}": column for output, column in enumerate(values.T)}
    # Data frame libraries infer a column type from a list, but leave an object array untyped.
    return {key: column.tolist() if column.dtype.hasobject else column for key, column in columns.items()}


def _format_label(label: object) -> str:
    if isinstance(label, np.ndarray):
        return ", ".join(map(_format_label, label))
    return f"{label:.6g}" if isinstance(label, float) else escape_unprintable(label)
