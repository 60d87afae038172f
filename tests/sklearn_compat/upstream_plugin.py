"""A pytest plugin that points another library's installed tests at knn_fast. UPSTREAM_SUITE names the suite.

Its summary counts the test functions that passed, and names any that did so without reaching knn_fast.
"""

import os
import re
from collections import defaultdict
from importlib import import_module
from pkgutil import resolve_name

import pytest

SUITE = resolve_name(f"upstream_suites.{os.environ['UPSTREAM_SUITE']}:SUITE")

function_names = {}  # by node id
outcomes = defaultdict(set)
tests_that_fit = set()


def locate_attribute(name):
    """Return the module or class that owns "module:attribute", and the attribute's name there."""
    module_name, _, path = name.partition(":")
    owner_path, _, attribute = path.rpartition(".")
    return resolve_name(f"{module_name}:{owner_path}"), attribute


def pytest_configure():
    for module_name in SUITE.reference_modules:
        import_module(module_name)
    for name, replacement in SUITE.replaced_names.items():
        setattr(*locate_attribute(name), resolve_name(replacement))


def pytest_collection_modifyitems(items):
    unused = set(SUITE.expected_failures)
    for item in items:
        function_names[item.nodeid] = item.nodeid.partition("::")[2].partition("[")[0]
        if item.cls is not None:  # a method counts once, however many classes inherit it
            function_names[item.nodeid] = item.function.__qualname__
        for name, replacement in SUITE.replaced_test_globals:
            if hasattr(item.module, name):
                setattr(item.module, name, resolve_name(replacement))
        for pattern, (error, reason) in SUITE.expected_failures.items():
            if re.fullmatch(pattern + r"(\[.*)?", item.nodeid.partition("::")[2]):
                item.add_marker(pytest.mark.xfail(raises=error, reason=reason, strict=True))
                unused.discard(pattern)
    if unused:
        raise pytest.UsageError(f"Expected failures that match no test: {sorted(unused)}")


@pytest.fixture(autouse=True)
def record_fits(request, monkeypatch):
    entry_point = resolve_name(SUITE.entry_point)

    def record_and_call(*arguments, **params):
        tests_that_fit.add(function_names[request.node.nodeid])
        return entry_point(*arguments, **params)

    monkeypatch.setattr(*locate_attribute(SUITE.entry_point), record_and_call)


def pytest_runtest_logreport(report):
    name = function_names[report.nodeid]
    if report.failed or hasattr(report, "wasxfail"):
        outcomes[name].add("failed")
    elif report.when == "call" and report.passed:
        outcomes[name].add("passed")


def pytest_terminal_summary(terminalreporter):
    passed = {name for name, results in outcomes.items() if results == {"passed"}}
    terminalreporter.write_line(f"Test functions passed: {len(passed)} of {len(outcomes)}")
    terminalreporter.write_line(
        f"Passed without reaching knn_fast: {sorted(passed - tests_that_fit - SUITE.tests_without_fit)}"
    )
