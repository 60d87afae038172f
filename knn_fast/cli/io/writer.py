"""Output files: validation of the path, and CSV, TSV or Parquet written by a background thread."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
lazy import pyarrow.parquet as pq

from knn_fast._preprocessing.numeric_text import NUMBER_PATTERN
from knn_fast._utils.atomic_write import validate_destination, write_atomically
from knn_fast.cli.io.cells import cast_to_text
from knn_fast.cli.io.file_types import get_format_suffix, wrap_compression

_FORMULA_PATTERN = r"(?s)^(\s*[-+=@].|[\t\r])"
_STDOUT_DESCRIPTOR = 1
_BATCH_CELLS = 1 << 20


def validate_output(output: Path, *inputs: Path) -> None:
    """Raise before any work is done if `output` cannot or must not be written."""
    if not output.parent.is_dir():
        raise ValueError(f"Cannot write to {output}: there is no directory {output.parent}.")
    # Under `>> log`, /dev/stdout is a link to that file, which would be replaced.
    if str(output) == "-" or (output.exists() and os.path.samestat(output.stat(), os.fstat(_STDOUT_DESCRIPTOR))):
        raise ValueError(f"Cannot write to {output}: results go to a file of their own, not to standard output.")
    for path in inputs:
        if path.exists() and output.exists() and output.samefile(path):
            raise ValueError(f"Cannot write to {output}: it is also an input. Choose another name.")
        if path.is_dir() and output.resolve().is_relative_to(path.resolve()):
            raise ValueError(f"Cannot write to {output}: it is inside the input directory {path}.")
    validate_destination(output)


def validate_table_output(output: Path, *inputs: Path) -> None:
    """`validate_output` for a command that writes a table."""
    validate_output(output, *inputs)
    if get_format_suffix(output) == ".knn":
        raise ValueError(f"{output} is named like a model, but this command writes a table. End its name in .csv.")


def write_table(table: pa.Table, output: Path, escape_formulas: bool) -> None:
    """Write a table that has at least one row."""
    write_batches(iter(table.to_batches(max(_BATCH_CELLS // table.num_columns, 1))), output, escape_formulas)


def write_batches(batches: Iterator[pa.RecordBatch], output: Path, escape_formulas: bool) -> None:
    """Write one or more batches, each while the next is computed. `output` is replaced only on success."""
    with write_atomically(output) as temporary_path:
        try:
            with ExitStack() as stack:
                file = stack.enter_context(temporary_path.open("wb"))
                first_batch = next(batches)
                if get_format_suffix(output) == ".parquet":
                    write_batch = _start_parquet(stack, file, first_batch.schema)
                else:
                    write_batch = _start_csv(stack, file, output, first_batch.schema, escape_formulas)
                executor = stack.enter_context(ThreadPoolExecutor(1))
                pending_write = executor.submit(write_batch, first_batch)
                for batch in batches:
                    pending_write.result()
                    pending_write = executor.submit(write_batch, batch)
                pending_write.result()
        except OSError as error:
            if error.filename is not None:
                raise
            raise OSError(error.errno, error.strerror or str(error), os.fspath(output)) from error


def _start_parquet(stack: ExitStack, file: BinaryIO, schema: pa.Schema) -> Callable[[pa.RecordBatch], object]:
    fields = [
        field.with_type(field.type.value_type) if pa.types.is_dictionary(field.type) else field for field in schema
    ]
    schema = pa.schema(fields)
    # Few floats repeat, so a dictionary would only cost time.
    dictionary_columns = [field.name for field in fields if not pa.types.is_floating(field.type)]
    writer = stack.enter_context(pq.ParquetWriter(file, schema, use_dictionary=dictionary_columns))
    return lambda batch: writer.write_batch(batch.cast(schema))


def _start_csv(
    stack: ExitStack, file: BinaryIO, output: Path, schema: pa.Schema, escape_formulas: bool
) -> Callable[[pa.RecordBatch], object]:
    """Write the header. Arrow's own CSV writer is not used, because it quotes every string."""
    stream = wrap_compression(file, output, "wb")
    stack.callback(stream.close)
    delimiter = "\t" if get_format_suffix(output) in (".tsv", ".tab") else ","
    null_text = '""' if len(schema) == 1 else ""  # Readers skip a blank line.

    def write_rows(columns: list[pa.Array]) -> None:
        if len(columns[0]) == 0:
            return
        texts = [_format_cells(column, delimiter, escape_formulas).cast(pa.string()) for column in columns]
        lines = pc.binary_join_element_wise(*texts, delimiter, null_handling="replace", null_replacement=null_text)
        stream.write(pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")[0].as_buffer())
        stream.write(b"\n")

    write_rows([pa.array([name]) for name in schema.names])
    return lambda batch: write_rows(batch.columns)


def _format_cells(values: pa.Array, delimiter: str, escape_formulas: bool) -> pa.Array:
    """Return the values as CSV cells, quoted only where necessary."""
    if pa.types.is_dictionary(values.type):
        return _format_cells(values.dictionary, delimiter, escape_formulas).take(values.indices)
    cells = cast_to_text(values).cast(pa.string())
    if pa.types.is_integer(values.type) or pa.types.is_floating(values.type):
        return cells
    if escape_formulas:
        cells = _escape_formulas(cells)
    needs_quotes = pc.match_substring_regex(cells, f'["\r\n{delimiter}]|^$')
    if not needs_quotes.true_count:
        return cells
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(cells, '"', '""'), '"', "")
    return pc.if_else(needs_quotes, quoted, cells)


def _escape_formulas(cells: pa.Array) -> pa.Array:
    """Put an apostrophe before text that a spreadsheet would evaluate as a formula."""
    is_formula = pc.match_substring_regex(cells, _FORMULA_PATTERN)
    if not is_formula.true_count:
        return cells
    is_formula = pc.and_not(is_formula, pc.match_substring_regex(cells, f"^(?:{NUMBER_PATTERN})$"))
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", cells, ""), cells)
