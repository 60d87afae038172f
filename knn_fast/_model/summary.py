"""The notebook view of a fitted model. It reads no training row, so it is fast for a model of any size."""

from collections.abc import Mapping

import numpy as np

from knn_fast._model.column_report import MAX_COLUMNS_SHOWN, describe_schema
from knn_fast._model.display import Block, Heading, Table, format_html
from knn_fast._model.state import FittedState
from knn_fast._prediction import ClassTargets
from knn_fast._utils.text import escape_unprintable


def format_model_html(class_name: str, state: FittedState, query_settings: Mapping[str, object]) -> str:
    """Show the settings in use, and the columns in descending order of weight."""
    encoder, layout, metric = state.encoder, state.encoder.layout, state.index.metric
    sizes = [_format_count(state.index.live_count, "row"), _format_count(layout.input_count, "column")]
    if isinstance(state.targets, ClassTargets) and state.targets.is_single_output:
        sizes.append(_format_count(len(state.targets.classes[0]), "class", "classes"))
    elif state.targets is not None and not state.targets.is_single_output:
        sizes.append(_format_count(state.targets.output_count, "output"))
    settings = {"metric": metric.function or metric.name, "scale": encoder.scale, **query_settings}
    if metric.name == "minkowski":
        settings["metric"] = f"minkowski, p={metric.params['p']:g}"
    setting_texts = [str(getattr(value, "__name__", value)) for value in settings.values()]
    blocks: list[Block] = [
        Heading(f"{class_name}: {', '.join(sizes)}"),
        Table(list(settings), [setting_texts], "<" * len(settings)),
    ]
    if metric.name == "precomputed":  # its columns are training rows
        return format_html(blocks)

    weights = np.full(layout.input_count, -1.0)  # excluded columns sort last
    weights[layout.source_indices] = 1 if encoder.feature_weights is None else encoder.feature_weights
    shown_indices = np.argsort(-weights, kind="stable")[:MAX_COLUMNS_SHOWN].tolist()
    shown = [describe_schema(encoder, input_index) for input_index in shown_indices]
    rows = [[escape_unprintable(column.name), column.format_type(), column.format_weight()] for column in shown]
    blocks.append(Table(["column", "type", "weight"], rows, "<<>", {2: [column.weight for column in shown]}))
    if omitted_count := layout.input_count - len(shown):
        ignored_text = f" Ignored in all: {len(layout.ignored_indices):,}." if layout.ignored_indices else ""
        blocks.append(f"... and {omitted_count:,} more.{ignored_text} describe_columns() has all the columns.")
    return format_html(blocks)


def _format_count(count: int, noun: str, plural: str | None = None) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {plural or noun + 's'}"
