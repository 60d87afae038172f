"""Compiles the Cython kernels, once for each instruction set of the target platform."""

import os
import re
import sys
import sysconfig
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

IS_WINDOWS = sys.platform == "win32"
# Merging scalar moves into vectors stalls on values that were just stored one by one.
AVX2 = "-fno-tree-slp-vectorize -mavx2 -mfma -mf16c -mbmi -mbmi2 -mpopcnt"
AVX512 = f"{AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni"
# Each variant's processor and flags. src/simd/probe.h tests for the same.
VARIANTS = {
    "portable": (None, ""),
    "avx2": ("x86_64", "/arch:AVX2" if IS_WINDOWS else AVX2),
    "avxvnni": ("x86_64", "/arch:AVX2" if IS_WINDOWS else f"{AVX2} -mavxvnni"),
    "avx512": ("x86_64", "/arch:AVX512" if IS_WINDOWS else AVX512),
    "neon": ("arm64", "-march=armv8.2-a+dotprod"),
}
# It needs gcc 11 or clang 12. If it fails to compile, the build warns and goes on, and avx2 is selected in its place.
OPTIONAL_EXTENSION = "knn_fast._kernels._avxvnni"
# The platforms that get each processor's variants. neon.h is not written for Microsoft's compiler.
PLATFORMS = {"x86_64": ".*-(x86_64|amd64|universal2)", "arm64": ".*-(aarch64|universal2)|macosx-.*-arm64"}
# A fused multiply-add would change a distance's last bit from one processor to the next.
FLAGS = "/O2 /fp:precise" if IS_WINDOWS else "-O3 -g0 -ffp-contract=off -fno-math-errno -fno-strict-aliasing"
HAS_BOUNDS_CHECKS = os.environ.get("KNN_FAST_BOUNDS_CHECKS") == "1"
if HAS_BOUNDS_CHECKS and not IS_WINDOWS:
    FLAGS += " -O1 -g1"  # compiles much faster, and a sanitizer's report names the line
# Separate directories, so that neither build treats the other's files as up to date.
BUILD_DIRECTORY = "build/checked" if HAS_BOUNDS_CHECKS else "build"


def make_extension(
    name: str, source: str, flags: str = "", header: str = "portable", cpu: str | None = None
) -> Extension:
    # A universal Python on macOS compiles for both architectures, unless a flag selects one.
    architecture_flags = ["-arch", cpu] if cpu and sys.platform == "darwin" else []
    return Extension(
        f"knn_fast._kernels._{name}",
        [f"src/{source}.pyx"],
        include_dirs=["src/simd"],
        depends=[path.as_posix() for path in Path("src/simd").glob("*.h")],
        define_macros=[("Py_LIMITED_API", "0x030F0000"), ("LANES_HEADER", f"<{header}.h>")],
        extra_compile_args=f"{FLAGS} {flags}".split() + architecture_flags,
        extra_link_args=architecture_flags,
        py_limited_api=True,
    )


extensions = [
    make_extension(name, f"variants/{name}", flags, name, cpu)
    for name, (cpu, flags) in VARIANTS.items()
    if cpu is None or re.fullmatch(PLATFORMS[cpu], sysconfig.get_platform())
]
extensions += [make_extension("cpu", "simd/cpu"), make_extension("reduction", "vote/reduction")]

extensions = cythonize(
    extensions,
    build_dir=f"{BUILD_DIRECTORY}/cython",
    include_path=["src", "src/simd"],
    compiler_directives={
        "boundscheck": HAS_BOUNDS_CHECKS,
        "initializedcheck": HAS_BOUNDS_CHECKS,
        "wraparound": False,
        "cdivision": True,
        "show_performance_hints": not HAS_BOUNDS_CHECKS,
        "auto_pickle": False,
    },
)
for extension in extensions:  # cythonize does not copy this attribute
    extension.optional = extension.name == OPTIONAL_EXTENSION

setup(
    ext_modules=extensions,
    options={
        "bdist_wheel": {"py_limited_api": "cp315"},
        "build": {"build_base": BUILD_DIRECTORY, "parallel": os.process_cpu_count()},
    },
)
