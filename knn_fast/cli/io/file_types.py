"""File formats and compression, chosen by file name."""

import gzip
import re
import zlib
from compression import zstd
from io import BufferedIOBase
from pathlib import Path
from typing import BinaryIO, Literal

DECOMPRESSION_ERRORS = (EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError)

_GZIP_LEVEL = 6
_SUPPORTED_FORMATS = "Use CSV, TSV (either with .gz or .zst) or Parquet."
_UNSUPPORTED_SUFFIXES = (".xlsx", ".xls", ".ods", ".json", ".jsonl", ".zip", ".bz2", ".xz", ".feather", ".arrow")
_SIGNATURES = {
    "an xlsx workbook or another zip archive": rb"PK\x03\x04",
    "an xls workbook": rb"\xd0\xcf\x11\xe0",
    "Parquet, so its name must end in .parquet": rb"PAR1[\x00-\x1f]",
    "gzip data, so its name must end in .gz": rb"\x1f\x8b",
    "Zstandard data, so its name must end in .zst": rb"\x28\xb5\x2f\xfd",
    "a tar archive": rb"(?s).{257}ustar(?:  )?\x00",
    "a NumPy array": rb"\x93NUMPY",
    "an SQLite database": rb"SQLite format 3\x00",
    "a Git LFS pointer": rb"version https://git-lfs\.",
    "HTML or XML": rb"(?i)(?:\xef\xbb\xbf)?\s*<(?:\?xml|!doctype|html|table)[\s>]",
    "ARFF": rb"(?i)(?:\xef\xbb\xbf)?(?:\s|%[^\n]*+)*+@relation\s",
    "LIBSVM": rb"(?:\s|#[^\n]*+)*+[-+\d.,e]+(?:[ \t]+qid:\d+)?(?:[ \t]+\d+:[-+\d.eE]+)+[ \t]*(?:[#\r\n]|$)",
    "JSON": rb'\s*(?:\[\s*)?\{\s*"[^"]*"\s*:',
}


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in (".gz", ".zst")


def get_format_suffix(path: Path) -> str:
    """Return the lowercase suffix before any compression suffix. Raise if it names an unsupported format."""
    suffix = (path.with_suffix("") if is_compressed(path) else path).suffix.lower()
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise ValueError(f"{path}: {suffix} files are not supported. {_SUPPORTED_FORMATS}")
    return ".parquet" if suffix == ".pq" else suffix


def validate_signature(path: Path, first_bytes: bytes) -> None:
    """Raise if a file that should be delimited text starts like another format."""
    for description, signature in _SIGNATURES.items():
        if re.match(signature, first_bytes):
            raise ValueError(f"{path} is not delimited text: it is {description}. {_SUPPORTED_FORMATS}")


def wrap_compression(file: BinaryIO, path: Path, mode: Literal["rb", "wb"]) -> BinaryIO | BufferedIOBase:
    """Return `file` behind the codec that the suffix of `path` names. Both codecs verify length and checksum."""
    match path.suffix.lower():
        case ".gz":
            return gzip.GzipFile("", mode, _GZIP_LEVEL, file, mtime=0)
        case ".zst":
            return zstd.ZstdFile(file, mode)
        case _:
            return file
