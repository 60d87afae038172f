"""The report of the version, the instruction set and the thread count."""

import sys

import numpy as np

from knn_fast._kernels import ACTIVE_VARIANT, AVAILABLE_VARIANTS
from knn_fast._utils.exports import set_public_module
from knn_fast._utils.threads import get_thread_count
from knn_fast._version import __version__


@set_public_module
def show_config() -> None:
    """Print the version, the instruction set in use and the default thread count.

    Set the environment variable ``KNN_FAST_SIMD`` before import to force another of the available instruction sets.
    """
    print(f"knn_fast {__version__}, Python {sys.version.split()[0]}, NumPy {np.__version__}")
    print(f"instruction set: {ACTIVE_VARIANT} (available: {', '.join(AVAILABLE_VARIANTS)})")
    print(f"threads: {get_thread_count(None)}")
