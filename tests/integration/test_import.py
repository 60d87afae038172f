"""What `import knn_fast` loads, and its error if the kernels are not built."""

import shutil
import subprocess
import sys
from pathlib import Path

import knn_fast

PACKAGE_DIRECTORY = Path(knn_fast.__file__).parent


def test_import_loads_only_the_kernels():
    source = "import sys, knn_fast; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", source], cwd=PACKAGE_DIRECTORY.parent, text=True).split()
    assert {name.split(".")[1] for name in modules if name.startswith("knn_fast.")} == {"_kernels", "_version"}


def test_import_reports_missing_kernels(tmp_path):
    ignore = shutil.ignore_patterns("*.so", "*.pyd", "__pycache__")
    shutil.copytree(PACKAGE_DIRECTORY, tmp_path / "knn_fast", ignore=ignore)
    # -S disables the import hooks of an editable installation, which would find the built kernels.
    command = [sys.executable, "-S", "-c", "import knn_fast"]
    assert "its kernels are not built" in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
