"""The command line: one module for each command on table files. The package `io` reads and writes the files."""

import signal
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from io import TextIOWrapper

from knn_fast._optional import import_optional
from knn_fast.cli.arguments import parse_arguments

_BAD_INPUT_STATUS = 1
_SIGNAL_STATUS_BASE = 128


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    arguments = parse_arguments(argv)
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        import_optional("pyarrow", "cli")
        if argv is None:
            _configure_process()
        import_module(f"knn_fast.cli.{arguments.command}").run_command(arguments)
    except (ValueError, TypeError, OSError, ImportError, MemoryError) as error:
        cause = f"{error.filename}: {error.strerror}." if isinstance(error, OSError) and error.filename else str(error)
        print(f"knn-fast: error: {cause or 'Out of memory.'}", file=sys.stderr)
        return _BAD_INPUT_STATUS
    except KeyboardInterrupt:
        print("knn-fast: interrupted", file=sys.stderr)
        return _SIGNAL_STATUS_BASE + signal.SIGINT
    return 0


def _configure_process() -> None:
    """Change process-wide settings, which `main` must not do when it is called from another program."""
    for name in ("SIGTERM", "SIGHUP"):
        signal_number = getattr(signal, name, None)  # Windows has no SIGHUP.
        # Unwinding the stack deletes a partial output file. Under nohup, SIGHUP stays ignored.
        if signal_number is not None and signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, lambda number, _: sys.exit(_SIGNAL_STATUS_BASE + number))
    warnings.formatwarning = lambda message, *_, **__: f"knn-fast: warning: {message}\n"
    # Arrow tries to import pandas once, for its first array. That import would double the time of a small job.
    sys.meta_path.insert(0, _PandasImportBlocker)
    try:
        import_optional("pyarrow", "cli").array([])
    finally:
        sys.meta_path.remove(_PandasImportBlocker)


class _PandasImportBlocker:
    @staticmethod
    def find_spec(name: str, *_: object, **__: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)
