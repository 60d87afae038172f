"""The Python blocks of the README and of each page in docs/ run, in order, as one script a page.

A ``text`` block straight after a Python block is what that block prints. A block that cannot run here, such as one that
needs a cluster, is fenced as ``python no-run``.
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import knn_fast

ROOT = Path(__file__).parents[2]
PAGES = [
    path
    for path in [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]
    if "```python\n" in path.read_text("utf-8")
]
BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```$)?", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_examples_run_and_print_documented_output(page, tmp_path, monkeypatch):
    blocks = BLOCK.findall(page.read_text("utf-8"))
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.setenv("PYTHONPATH", str(Path(knn_fast.__file__).parents[1]))
    # A separate process, as a reader would run it. A form feed marks where each block's output ends.
    script = tmp_path / "page.py"
    script.write_text('print(end="\\f" * (__name__ == "__main__"))\n'.join(code for code, _ in blocks), "utf-8")
    process = subprocess.run([sys.executable, "-Xutf8", script], cwd=tmp_path, capture_output=True, encoding="utf-8")
    assert process.returncode == 0, process.stderr
    for (_, expected_output), output in zip(blocks, process.stdout.split("\f"), strict=True):
        assert not expected_output or output.split() == expected_output.split()
