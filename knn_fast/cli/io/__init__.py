"""Table files as typed Arrow batches, and back.

options                      the flags that describe a file, and the input format that a model keeps
file_types, open_reader      format and compression, by file name
readers                      the interface of a file: a header, and batches of raw cells
csv_dialect, csv_reader      delimited text
parquet_reader               a Parquet file or directory
convert, numbers, dates      raw cells to typed arrays
cells, normalize             null tokens and casts; matching of names and categories
writer                       CSV, TSV and Parquet output
"""
