"""The container format: an uncompressed zip archive of one JSON header and .npy arrays."""

import math
import os
import struct
import sys
import threading
from dataclasses import dataclass
from io import BufferedIOBase
from typing import Any
lazy import json
lazy import zipfile
lazy import zlib

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from knn_fast._typing import FilePath
from knn_fast._utils.threads import run_tasks
lazy from knn_fast._utils.atomic_write import write_atomically

# The entries of a saved model, by their keys in docs/saved-models.md. Readers validate the type of each value.
type Document = dict[str, Any]
type NamedArrays = dict[str, NDArray[Any]]

FORMAT_VERSION = 2
HEADER_NAME = "knn_fast.json"
ARRAY_DTYPE_KINDS = "biufmMSU"

_ZIP_MAGIC = b"PK\x03\x04"
_FIRST_MEMBER_NAME_OFFSET = 30  # the size of the fixed fields of a zip local file header
_NAME_LENGTH_OFFSET = 26  # the last two of those fields are the lengths of the name and of the extra field
_READ_BLOCK_BYTES = 1 << 19  # a block is still in the cache when its checksum is computed
_NPY_VERSION = (1, 0)
_MAX_NPY_HEADER_BYTES = 256


class UnsupportedFileError(ValueError):
    """The file is truncated, is not a model, or has a newer format. Any other read failure counts as corruption."""


@dataclass(frozen=True, slots=True)
class ArchiveContents:
    """The decoded JSON header, and the arrays by member name."""

    header: Document
    arrays: NamedArrays


def check_file_invariant(condition: object, message: str) -> None:
    """Raise ValueError unless `condition` is true. `load` reports `message` after "FILE is damaged: "."""
    if not condition:
        raise ValueError(message)


def write_archive(path: FilePath, header: Document, arrays: NamedArrays) -> None:
    """Write the header, with the format version added, and the arrays. `path` is replaced atomically."""
    header_text = json.dumps({"version": FORMAT_VERSION} | header, allow_nan=False)
    with write_atomically(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        archive.writestr(zipfile.ZipInfo(HEADER_NAME), header_text)
        for name, array in arrays.items():
            with archive.open(name, "w", force_zip64=True) as member:
                npy.write_array(member, array, _NPY_VERSION, allow_pickle=False)


def read_archive(file: BufferedIOBase) -> ArchiveContents:
    """Read and validate an archive. The members that are read never total more bytes than the file."""
    with _open_zip(file) as archive:
        file_bytes = file.seek(0, os.SEEK_END)
        _validate_members([archive.getinfo(HEADER_NAME)], file_bytes)
        header = json.loads(archive.read(HEADER_NAME))
        version = header["version"]
        check_file_invariant(type(version) is int and version > 0, "it has no valid format version")
        if version > FORMAT_VERSION:
            raise UnsupportedFileError(describe_newer_version(version))
        members = archive.infolist()
        _validate_members(members, file_bytes)
        options = header.get("options")
        n_jobs = options.get("n_jobs") if isinstance(options, dict) else None
        arrays = {
            info.filename: _read_array(file, archive, info, n_jobs) for info in members if info.filename != HEADER_NAME
        }
        return ArchiveContents(header, arrays)


def describe_newer_version(version: int) -> str:
    """Return the error message, without its subject, for a format version above `FORMAT_VERSION`."""
    return (
        f"was saved by a newer knn_fast, in format {version}, and this one reads formats up to {FORMAT_VERSION}. "
        "Upgrade it with: pip install --upgrade knn_fast"
    )


def _open_zip(file: BufferedIOBase) -> zipfile.ZipFile:
    # The header is the first member, so the first bytes identify a model even if the central directory is lost.
    prefix = file.read(_FIRST_MEMBER_NAME_OFFSET + len(HEADER_NAME))
    matches_zip_magic = _ZIP_MAGIC.startswith(prefix[: len(_ZIP_MAGIC)])
    matches_header_name = HEADER_NAME.encode().startswith(prefix[_FIRST_MEMBER_NAME_OFFSET:])
    has_model_prefix = matches_zip_magic and matches_header_name
    if zipfile.is_zipfile(file):
        archive = zipfile.ZipFile(file)
        if HEADER_NAME in archive.namelist():
            return archive
        check_file_invariant(not has_model_prefix, "its header is missing")
    elif has_model_prefix:
        file_bytes = file.seek(0, os.SEEK_END)
        raise UnsupportedFileError(f"is cut short: it ends after {file_bytes:,} bytes. Copy or save it again.")
    raise UnsupportedFileError("is not a knn_fast model. Only files written by a model's save method can be loaded.")


def _validate_members(members: list[zipfile.ZipInfo], file_bytes: int) -> None:
    for info in members:
        name = repr(info.filename)
        check_file_invariant(info.compress_type == zipfile.ZIP_STORED, f"{name} is compressed")
        check_file_invariant(info.file_size == info.compress_size, f"{name} has inconsistent sizes")
        check_file_invariant(0 <= info.header_offset < file_bytes, f"{name} lies outside the file")
    member_bytes = sum(info.file_size for info in members)
    check_file_invariant(member_bytes <= file_bytes, "its members claim more bytes than the file has")


def _read_array(
    file: BufferedIOBase, archive: zipfile.ZipFile, info: zipfile.ZipInfo, n_jobs: int | None
) -> NDArray[Any]:
    name = repr(info.filename)
    with archive.open(info) as member:
        # NumPy allocates the size that an array's header declares, so the header is validated first.
        check_file_invariant(npy.read_magic(member) == _NPY_VERSION, f"{name} is not in .npy format 1.0")
        shape, is_fortran_order, dtype = npy.read_array_header_1_0(member, _MAX_NPY_HEADER_BYTES)
        check_file_invariant(dtype.kind in ARRAY_DTYPE_KINDS and dtype.itemsize, f"{name} has dtype {dtype}")
        check_file_invariant(all(0 <= length <= info.file_size for length in shape), f"{name} has shape {shape}")
        data_bytes = math.prod(shape) * dtype.itemsize
        check_file_invariant(member.tell() + data_bytes == info.file_size, f"{name} has the wrong length")
    data = _read_member_tail(file, info, data_bytes, n_jobs)
    array = data.view(dtype).reshape(shape, order="F" if is_fortran_order else "C")
    array = array.astype(dtype.newbyteorder("="), copy=False)
    if dtype.kind == "U":
        max_code_point = array.ravel().view(np.uint32).max(initial=0)
        check_file_invariant(max_code_point <= sys.maxunicode, f"{name} holds invalid text")
    return array


def _read_member_tail(
    file: BufferedIOBase, info: zipfile.ZipInfo, tail_bytes: int, n_jobs: int | None
) -> NDArray[np.uint8]:
    """Return the last bytes of a member whose local header zipfile has accepted, and verify the member's checksum.

    zipfile would copy each byte twice, and compute the checksum on one thread.
    """
    file.seek(info.header_offset + _NAME_LENGTH_OFFSET)
    name_bytes, extra_bytes = struct.unpack("<HH", file.read(_FIRST_MEMBER_NAME_OFFSET - _NAME_LENGTH_OFFSET))
    file.seek(name_bytes + extra_bytes, os.SEEK_CUR)
    checksum = zlib.crc32(file.read(info.file_size - tail_bytes))
    tail_offset = file.tell()
    tail = np.empty(tail_bytes, np.uint8)
    blocks = [tail.data[start : start + _READ_BLOCK_BYTES] for start in range(0, tail_bytes, _READ_BLOCK_BYTES)]
    block_checksums = [0] * len(blocks)
    file_lock = threading.Lock()

    def read_block(block_index: int) -> None:
        block = blocks[block_index]
        with file_lock:
            file.seek(tail_offset + block_index * _READ_BLOCK_BYTES)
            check_file_invariant(file.readinto(block) == len(block), "it ends unexpectedly")
        block_checksums[block_index] = zlib.crc32(block)

    run_tasks(read_block, len(blocks), n_jobs)
    for block, block_checksum in zip(blocks, block_checksums, strict=True):
        checksum = zlib.crc32_combine(checksum, block_checksum, len(block))
    check_file_invariant(checksum == info.CRC, f"{info.filename!r} has a bad CRC-32 checksum")
    return tail
