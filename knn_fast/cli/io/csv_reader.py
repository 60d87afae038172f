"""Delimited text. Every cell is read as text, so no guess at a type can turn numbers into categories.

The file is read in blocks of whole lines. Arrow parses a regular block, whose records have valid quotes and the
expected length. The csv module parses any other block, record by record, and locates its errors.
"""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from knn_fast._typing import BoolArray
from knn_fast.cli.io.cells import CATEGORY_NULL_TOKENS
from knn_fast.cli.io.csv_dialect import HEAD_RECORD_COUNT, WHITESPACE, Record, detect_layout
from knn_fast.cli.io.file_types import DECOMPRESSION_ERRORS, is_compressed, validate_signature, wrap_compression
from knn_fast.cli.io.options import InputOptions
from knn_fast.cli.io.readers import RawBatch, TableReader
from knn_fast.cli.messages import format_count, format_names, quote_text

_MIN_BLOCK_LENGTH = 4 << 20
_MAX_BLOCK_LENGTH = 32 << 20
_BLOCK_LENGTH_PER_COLUMN = 1 << 14  # Keeps the fixed cost of each column small in a wide file.
_HEAD_LINE_COUNT = 3 * HEAD_RECORD_COUNT  # Allows for blank lines, and for cells of several lines.
_MAX_EXTRA_LINE_COUNT = 1000
_SIGNATURE_BYTES = 1 << 16
_BYTE_ORDER_MARK = "\ufeff"  # Concatenated files have one in the middle too.
_QUOTING_ADVICE = "Pass --quoting none if quotes are ordinary characters."


class CsvReader(TableReader):
    def __init__(self, options: InputOptions, names: Sequence[str]) -> None:
        """Find the header, which must contain `names`."""
        with _open_text(options) as file:
            lines = list(islice(file, _HEAD_LINE_COUNT + options.skip_rows + (options.header_line or 0)))
            head = _clean_block("".join(lines))
            if "\0" in head.partition("\n")[0]:  # UTF-16 without a byte-order mark is also valid UTF-8.
                raise ValueError(f"{options.path}: {_describe_encoding_error(options)}")
            self._layout = detect_layout(head, options, names)
        header = self._layout.header
        super().__init__(options, header, [pa.string()] * len(header))
        self.delimiter = self._layout.dialect.delimiter
        if not options.literal_na:
            self.category_null_tokens += CATEGORY_NULL_TOKENS
        self._mean_line_bytes = len(head.encode(options.encoding, "replace")) / len(lines)
        self._has_multiline_cells = options.quoting is not None
        """Whether a line end within quotes is known to be part of a cell, and not the result of a stray quote."""

    def estimate_row_count(self) -> int | None:
        return None if is_compressed(self.path) else int(self.path.stat().st_size / self._mean_line_bytes)

    def _read_batches(self, column_indices: Sequence[int]) -> Iterator[RawBatch]:
        # Empty records are held back until another record follows, so that trailing ones are dropped.
        pending_count = 0
        for columns in self._read_blocks():
            if len(self.header) > 1 and not self.options.no_header:
                columns = self._drop_repeated_headers(columns)
            is_empty = _find_records(columns, [""])
            if is_empty.all():
                pending_count += len(is_empty)
                continue
            if pending_count:
                yield RawBatch([pa.repeat("", pending_count)] * len(column_indices), pa.repeat(True, pending_count))
            pending_count = int(is_empty[::-1].argmin())
            row_count = len(is_empty) - pending_count
            mask = pa.array(is_empty[:row_count]) if is_empty[:row_count].any() else None
            yield RawBatch([columns[index][:row_count] for index in column_indices], mask)

    def _drop_repeated_headers(self, columns: list[pa.Array]) -> list[pa.Array]:
        """Drop the headers of concatenated files, in any letter case. Raise if one orders the columns differently."""
        names = [name.lower() for name in self.header]
        has_numeric_names = all(name.isdecimal() for name in names if name)
        if has_numeric_names and not any(pc.match_substring(column, ".").true_count for column in columns):
            return columns  # Among integers, the record 0,1,2 is data.
        is_header = _find_records(columns, names)
        for row_index in np.flatnonzero(is_header):
            cells = [column[row_index].as_py().strip().lower() for column in columns]
            if cells != names and sorted(cells) == sorted(names) and not has_numeric_names:
                raise ValueError(f"{self.path} repeats its header in another column order: {format_names(cells)}.")
            is_header[row_index] = cells == names
        return [column.filter(~is_header) for column in columns] if is_header.any() else columns

    def _read_blocks(self) -> Iterator[list[pa.Array]]:
        """Yield every column of each block."""
        block_length = min(max(len(self.header) * _BLOCK_LENGTH_PER_COLUMN, _MIN_BLOCK_LENGTH), _MAX_BLOCK_LENGTH)
        line_index, row_index = self._layout.data_line_index, 0
        with _open_text(self.options) as file:
            for _ in range(line_index):
                file.readline()
            while block := file.read(block_length):
                block = _clean_block(self._complete_block(block, file))
                line_count = block.count("\n")
                columns = self._parse_regular_block(block)
                if columns is None:
                    columns, line_count = self._parse_irregular_block(block, file, line_index, row_index)
                yield columns
                line_index += line_count
                row_index += len(columns[0])

    def _complete_block(self, block: str, file: TextIO) -> str:
        """Extend `block` to a line end that is probably also the end of a record."""
        lines = [block + file.readline()]
        quote_count = lines[0].count('"') if self._has_multiline_cells else 0
        while quote_count % 2 and len(lines) < _MAX_EXTRA_LINE_COUNT and (line := file.readline()):
            lines.append(line)
            quote_count += line.count('"')
        return "".join(lines)

    def _parse_regular_block(self, block: str) -> list[pa.Array] | None:
        """Return the columns, or None unless Arrow gives the same cells as `_parse_irregular_block`."""
        dialect, column_count = self._layout.dialect, len(self.header)
        if len(dialect.delimiter.encode()) > 1 or (dialect.quoting == "backslash" and "\\" in block):
            return None
        content = block.encode()
        if dialect.quoting != "none" and '"' in block:
            # Arrow accepts a stray quote silently, and does not recognize a quote after a space.
            separator = f"\\x{ord(dialect.delimiter):02x}"
            quoted_character = '[^"]' if self._has_multiline_cells else r'[^"\n]'
            cell = rf'"(?:{quoted_character}|"")*"| *(?:[^" {separator}\n][^{separator}\n]*)?'
            if not pc.match_substring_regex(pa.scalar(content), rf"\A(?:(?:{cell})[{separator}\n])*\z").as_py():
                return None
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(content),
                pyarrow.csv.ReadOptions(use_threads=False, block_size=len(content), autogenerate_column_names=True),
                pyarrow.csv.ParseOptions(
                    delimiter=dialect.delimiter,
                    quote_char=False if dialect.quoting == "none" else '"',
                    newlines_in_values=True,
                    ignore_empty_lines=column_count > 1,
                ),
                pyarrow.csv.ConvertOptions(check_utf8=False, default_column_type=pa.string()),
            )
        except pa.ArrowInvalid:
            return None
        columns = [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]
        surplus = columns[column_count:]
        if len(columns) < self._layout.min_cell_count:
            return None
        if surplus and not _find_records(surplus, [""]).all():
            return None
        padding = [pa.repeat("", table.num_rows) for _ in range(column_count - len(columns))]
        return columns[:column_count] + padding

    def _parse_irregular_block(
        self, block: str, file: TextIO, line_index: int, row_index: int
    ) -> tuple[list[pa.Array], int]:
        """Return the columns and the number of lines read. The last record may continue in `file`."""
        dialect, column_count = self._layout.dialect, len(self.header)
        block_line_count = block.count("\n")
        rows: list[list[str]] = []
        merged_lines_error = None
        line_count = 0

        def make_error(record: Record, problem: str) -> ValueError:
            location = f"row {row_index + len(rows) + 1:,} (line {line_index + record.line_index + 1:,})"
            return ValueError(f"{self.path}, {location}: {problem} The row is {quote_text(record.text.strip())}.")

        for record in dialect.read_records(chain(io.StringIO(block), map(_clean_block, file))):
            cells = record.cells
            line_count += record.text.count("\n")
            if not dialect.has_valid_quotes(record.text):
                raise make_error(record, _describe_invalid_quote(record.text))
            if line_count > record.line_index + 1 and not self._has_multiline_cells:
                if self._is_each_line_a_record(record):
                    problem = f"a quote joins several lines that are each a complete row. {_QUOTING_ADVICE}"
                    problem += " Pass --quoting double if it starts a cell of several lines."
                    merged_lines_error = merged_lines_error or make_error(record, problem)
                else:
                    self._has_multiline_cells = True
            if len(cells) != column_count:
                if record.filled_count and not self._has_valid_length(record):
                    raise make_error(record, self._describe_invalid_length(record))
                is_blank_line = len(cells) <= 1 < column_count and not record.filled_count
                cells = [] if is_blank_line else (cells + [""] * column_count)[:column_count]
            if cells:
                rows.append(cells)
            if line_count >= block_line_count:
                break
        # One cell that cannot be a merge of rows proves that the file's writer quotes line ends.
        if merged_lines_error is not None and not self._has_multiline_cells:
            raise merged_lines_error
        return [pa.array([row[index] for row in rows], pa.string()) for index in range(column_count)], line_count

    def _is_each_line_a_record(self, record: Record) -> bool:
        delimiter = self._layout.dialect.delimiter
        lines = [line for line in record.text.split("\n") if line.strip()]
        return all(
            len(line.split(None if delimiter == WHITESPACE else delimiter)) == len(record.cells) for line in lines
        )

    def _has_valid_length(self, record: Record) -> bool:
        has_surplus = any(cell.strip() for cell in record.cells[len(self.header) :])
        return len(record.cells) >= self._layout.min_cell_count and not has_surplus

    def _describe_invalid_length(self, record: Record) -> str:
        reference = "first row" if self.options.no_header else "header"
        problem = f"it has {format_count(len(record.cells), 'cell')}, but the {reference} has {len(self.header)}."
        if '"' in record.text and self.options.quoting is None:
            problem += f" {_QUOTING_ADVICE}"
        elif len(self.header) == 1 and re.search(r"\d,\d", record.text):
            problem += " Pass --decimal , if the comma is a decimal separator."
        elif self.delimiter == WHITESPACE and len(record.cells) > len(self.header):
            problem += " If a cell contains a space, quote it, or separate all columns by two spaces."
            if self.options.delimiter is None:
                problem += " Pass --delimiter whitespace if every row starts with a row name."
        return problem


@contextmanager
def _open_text(options: InputOptions) -> Iterator[TextIO]:
    """Open the file with universal newlines."""
    path = options.path
    try:
        with path.open("rb") as file, wrap_compression(file, path, "rb") as stream:
            validate_signature(path, stream.read(_SIGNATURE_BYTES))
            stream.seek(0)
            with io.TextIOWrapper(stream, options.encoding) as text:  # type: ignore[type-var]
                yield text
    except DECOMPRESSION_ERRORS as error:
        raise ValueError(f"{path} is truncated or corrupt: {error}") from error
    except UnicodeError as error:
        raise ValueError(f"{path}: {_describe_encoding_error(options)}") from error
    except csv.Error as error:
        raise ValueError(f"{path} has a quote that is never closed, or a huge cell: {error}.") from error


def _clean_block(block: str) -> str:
    """Return `block` without byte-order marks and with a final line end."""
    block = block.replace(_BYTE_ORDER_MARK, "")
    return block if block.endswith("\n") else block + "\n"


def _describe_encoding_error(options: InputOptions) -> str:
    return f"the text is not {options.encoding.upper()}. Pass its encoding to --encoding, such as cp1252 or utf-16."


def _describe_invalid_quote(text: str) -> str:
    if '\\"' in text:
        return "a quote is escaped with a backslash. Pass --quoting backslash."
    return f"a quote is never closed, or is closed in the middle of a cell. {_QUOTING_ADVICE}"


def _find_records(columns: Sequence[pa.Array], texts: Sequence[str]) -> BoolArray:
    """Return a mask of the records whose trimmed, lowercase cells are all in `texts`."""
    value_set = pa.array(texts, pa.string())
    row_indices = None
    for column in columns:  # The first column excludes nearly all records.
        candidates = column if row_indices is None else column.take(row_indices)
        matches = pc.indices_nonzero(pc.is_in(pc.utf8_lower(pc.utf8_trim_whitespace(candidates)), value_set))
        row_indices = matches if row_indices is None else row_indices.take(matches)
        if len(row_indices) == 0:
            break
    mask = np.zeros(len(columns[0]), np.bool_)
    mask[np.asarray(row_indices)] = True
    return mask
