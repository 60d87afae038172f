"""Other libraries' installed tests that run on knn_fast. Each module here defines one `SUITE`."""

from typing import NamedTuple

import pytest

DID_NOT_RAISE = pytest.fail.Exception


class Suite(NamedTuple):
    package: str
    files: list[str]
    """Paths of the test files, relative to the directory of `package`."""
    replaced_names: dict[str, str]
    """Maps each name of `package` to its replacement. Both are written as "module:attribute"."""
    entry_point: str
    """A function of knn_fast, as "module:attribute". A call of it shows that a test reached knn_fast."""
    expected_failures: dict[str, tuple[type[BaseException], str]]
    """Maps a regular expression for "test" or "Class::test" to the exception that it must raise, and the reason."""
    tests_without_fit: set[str]
    """The qualified names of the test functions that pass without a call of `entry_point`."""
    reference_modules: tuple[str, ...] = ()
    """Imported before the replacement, so that they keep the original classes and stay an independent reference."""
    replaced_test_globals: tuple[tuple[str, str], ...] = ()
    """(name, replacement) pairs that apply to the test modules alone."""
    min_pass_fraction: float = 0.9
