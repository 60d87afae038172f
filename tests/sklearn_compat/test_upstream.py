"""Other libraries' own tests, run on knn_fast in a subprocess. `upstream_suites` defines the suites."""

import os
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

import pytest

import knn_fast

PLUGIN_DIRECTORY = Path(__file__).parent
SUITE_NAMES = [module.name for module in iter_modules([PLUGIN_DIRECTORY / "upstream_suites"])]


@pytest.mark.parametrize("suite_name", SUITE_NAMES)
def test_upstream_tests_pass_or_fail_as_expected(suite_name, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(PLUGIN_DIRECTORY)
    suite = import_module(f"upstream_suites.{suite_name}").SUITE
    package_directory = Path(import_module(suite.package).__file__).parent
    options = ["-q", "--tb=short", "-p", "upstream_plugin", "-p", "no:cacheprovider", "-c", os.devnull]
    roots = [f"--rootdir={package_directory}", f"--confcutdir={package_directory}"]
    environment = {
        "PYTHONPATH": os.pathsep.join(map(str, [PLUGIN_DIRECTORY, Path(knn_fast.__file__).parents[1]])),
        "SKLEARN_RUN_FLOAT32_TESTS": "1",
        "UPSTREAM_SUITE": suite_name,
    }
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *roots, *(package_directory / path for path in suite.files)],
        cwd=tmp_path,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    print(result.stdout, result.stderr)
    assert result.returncode == 0
    assert "Passed without reaching knn_fast: []" in result.stdout
    passed, total = map(int, re.search(r"Test functions passed: (\d+) of (\d+)", result.stdout).groups())
    assert passed >= suite.min_pass_fraction * total > 0
