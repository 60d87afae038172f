"""Check the layers of src/. Usage: check_layers.py [LAYER...]

All layers are included in one translation unit, so the build accepts any use of one layer by another. Here each layer
is translated with only the dependencies that its `_layer.pxi` declares, which makes any other use a Cython error.
"""

import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from graphlib import TopologicalSorter
from pathlib import Path

SOURCE_DIRECTORY = Path(__file__).resolve().parent.parent / "src"
# An unindented definition: a function, class, struct, enum, type or global.
PRIVATE_DEFINITION = re.compile(r"^(?:(?:c?p?def|ctypedef|class)\b[^(=:#\n]*?(?:\(\*)?)?\b(_[A-Za-z]\w*)", re.MULTILINE)
ENUM_BODY = re.compile(r"^cdef enum.*\n((?:    .*\n)+)", re.MULTILINE)
COMMENT_OR_DOCSTRING = re.compile(r'""".*?"""|#[^\n]*', re.DOTALL)


def read_dependencies(layer: str) -> list[str]:
    manifest = SOURCE_DIRECTORY / layer / "_layer.pxi"
    declaration = re.search(r"^# depends:(.*)$", manifest.read_text(), re.MULTILINE)
    if declaration is None:
        sys.exit(f'{manifest} has no "# depends:" line')
    return declaration[1].split()


def sort_transitive_dependencies(layer: str) -> list[str]:
    """Return `layer` after all that it depends on. A cycle raises graphlib.CycleError."""
    graph: dict[str, list[str]] = {}
    pending = [layer]
    while pending:
        name = pending.pop()
        if name not in graph:
            graph[name] = read_dependencies(name)
            pending += graph[name]
    return list(TopologicalSorter(graph).static_order())


def find_undeclared_uses(layer: str) -> list[str]:
    includes = ["_prelude.pxi", *(f"{name}/_layer.pxi" for name in sort_transitive_dependencies(layer))]
    with tempfile.TemporaryDirectory() as directory:
        module = Path(directory, f"layer_{layer}.pyx")
        module.write_text("".join(f'include "{name}"\n' for name in includes))
        options = ["-I", SOURCE_DIRECTORY, "-I", SOURCE_DIRECTORY / "simd", "-X", "cdivision=True,auto_pickle=False"]
        options += ["-X", "boundscheck=False,wraparound=False,initializedcheck=False"]
        result = subprocess.run([sys.executable, "-m", "cython", *options, module], capture_output=True, text=True)
    if result.returncode == 0:
        return []
    return [f"Layer {layer} does not compile with its declared dependencies:\n{result.stderr}"]


def read_code(path: Path) -> str:
    return COMMENT_OR_DOCSTRING.sub("", path.read_text())


def find_private_names(code: str) -> set[str]:
    names = set(PRIVATE_DEFINITION.findall(code))
    for body in ENUM_BODY.findall(code):
        names.update(re.findall(r"^    (_\w+)", body, re.MULTILINE))
    return names


def find_private_uses(layer: str) -> list[str]:
    """A top-level name that starts with an underscore belongs to the layer that defines it."""
    private_names: set[str] = set()
    for dependency in sort_transitive_dependencies(layer)[:-1]:
        for path in (SOURCE_DIRECTORY / dependency).glob("*.pyx"):
            private_names |= find_private_names(read_code(path))
    errors = []
    for path in sorted((SOURCE_DIRECTORY / layer).glob("*.pyx")):
        used_names = set(re.findall(r"(?<![.\w])_\w+", read_code(path)))
        errors += [f"{path} uses {name}, private to another layer" for name in sorted(used_names & private_names)]
    return errors


def check_layer(layer: str) -> list[str]:
    return find_private_uses(layer) + find_undeclared_uses(layer)


def main() -> int:
    layers = sys.argv[1:] or re.findall(r'"(\w+)/_layer.pxi"', (SOURCE_DIRECTORY / "kernels.pyx").read_text())
    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        errors = [error for layer_errors in pool.map(check_layer, layers) for error in layer_errors]
    print(*errors, f"Checked {len(layers)} Cython layers: {len(errors)} errors", sep="\n")
    return int(bool(errors))


if __name__ == "__main__":
    sys.exit(main())
