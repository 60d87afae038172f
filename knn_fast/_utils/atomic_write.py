"""Atomic file replacement."""

import errno
import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from knn_fast._typing import FilePath


def validate_destination(path: FilePath) -> None:
    """Raise if `path` exists and is not a writable regular file."""
    if not os.path.exists(path):
        return
    if not os.path.isfile(path):
        raise ValueError(f"Cannot write to {os.fspath(path)}: it is a directory or a device, not a file.")
    if not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(path))


@contextmanager
def write_atomically(path: FilePath) -> Iterator[Path]:
    """Yield an empty temporary file. It replaces `path` if the block succeeds, and is deleted otherwise."""
    validate_destination(path)
    destination = Path(os.path.realpath(path))
    temporary_path = destination.with_name(f".{uuid.uuid4().hex}.part")
    try:
        temporary_path.touch(exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    try:
        if destination.exists():
            _copy_access(destination, temporary_path)
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(destination)
    finally:
        temporary_path.unlink(missing_ok=True)


def _copy_access(source: Path, target: Path) -> None:
    """Copy the owner, group and permissions, as far as this user may set them."""
    status = source.stat()
    mode = stat.S_IMODE(status.st_mode)
    if hasattr(os, "chown"):  # not on Windows
        with suppress(OSError):
            os.chown(target, -1, status.st_gid)
            os.chown(target, status.st_uid, -1)  # only a privileged user may change the owner
        if target.stat().st_gid != status.st_gid:  # another group must get no more than all other users
            mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    target.chmod(mode)
