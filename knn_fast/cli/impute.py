"""``knn-fast impute``."""

from argparse import Namespace

import pyarrow as pa
import pyarrow.compute as pc

from knn_fast._estimators.access import impute_frame
from knn_fast._estimators.imputer import KNNImputer
from knn_fast._preprocessing.column_data import EXACT_INTEGER_LIMIT
from knn_fast.cli.io.cells import cast_to_text, find_missing, try_cast
from knn_fast.cli.io.file_types import get_format_suffix
from knn_fast.cli.io.writer import validate_table_output, write_table
from knn_fast.cli.messages import format_count, print_report
from knn_fast.cli.training_data import FeatureData, read_feature_data


def run_command(arguments: Namespace) -> None:
    output = arguments.output
    validate_table_output(output, arguments.input)
    data = read_feature_data(arguments)
    print_report(data.report)
    scale = None if arguments.scale == "none" else arguments.scale
    imputer = KNNImputer(
        n_neighbors=arguments.k,
        weights=arguments.weights,
        temperature=arguments.temperature,
        scale=scale,
        n_jobs=arguments.jobs,
    )
    features = data.features
    if data.reader.delimiter is not None:
        features = pa.table(list(map(_narrow_type, features.columns)), features.column_names)
    imputed = pa.table(impute_frame(imputer.fit(features), features))

    names = list(data.reader.header)
    columns = data.read_cells(list(range(len(names))))
    is_text_output = get_format_suffix(output) != ".parquet"
    filled_count = 0
    for position, index in enumerate(data.formats):
        is_missing = data.align_values(find_missing(data.features.column(position).combine_chunks()))
        values = data.align_values(imputed.column(position).combine_chunks())
        columns[index] = _merge_cells(data, index, columns[index], values, is_missing, is_text_output)
        filled_count += is_missing.true_count
        if arguments.indicator and is_missing.true_count:
            name = f"missingindicator_{names[index]}"
            if name in names:
                raise ValueError(f"--indicator would give the output two columns named {name!r}.")
            names.append(name)
            columns.append(is_missing)
    write_table(pa.table(columns, names), output, escape_formulas=not arguments.raw)
    print_report(f"Filled {format_count(filled_count, 'value')}, and wrote {output}")


def _narrow_type(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Convert a parsed column of whole numbers or whole days to a type that rounds the imputed values too."""
    if pa.types.is_timestamp(values.type) and pc.floor_temporal(values, unit="day").equals(values):
        return values.cast(pa.date32())
    if pa.types.is_floating(values.type) and pc.all(pc.less(pc.abs(values), float(EXACT_INTEGER_LIMIT))).as_py():
        integers = try_cast(values, pa.int64())
        return values if integers is None else integers
    return values


def _merge_cells(
    data: FeatureData, index: int, cells: pa.Array, values: pa.Array, is_missing: pa.Array, is_text_output: bool
) -> pa.Array:
    """Return an output column, from the file's `cells` and the imputed `values`.

    Cells are copied, unless the column would then mix two formats or be text in a Parquet file.
    """
    if data.reader.delimiter is None:
        stored_values = try_cast(values, cells.type) if is_missing.true_count else cells
        return values if stored_values is None else stored_values
    is_number = pa.types.is_integer(values.type) or pa.types.is_floating(values.type)
    if not is_text_output or (is_number and data.reader.options.decimal == ","):
        return values
    if not is_missing.true_count:
        return cells
    if data.formats[index].unit or not (is_number or pa.types.is_dictionary(values.type)):
        return values
    return pc.if_else(is_missing, cast_to_text(values).cast(cells.type), cells)
