"""The compiled extensions. `kernels` is the variant for the best instruction set that this CPU supports."""

import os
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

try:
    from knn_fast._kernels._cpu import call_in_default_float_environment, get_instruction_sets, is_flushing_subnormals
except ModuleNotFoundError as error:
    raise ImportError(
        f"knn_fast was imported from {os.path.dirname(os.path.dirname(__file__))}, where its kernels are not built. "
        'In a checkout, build them with "pip install -e .", or run Python from another directory to use an installed '
        "copy."
    ) from error

from knn_fast._kernels import _reduction as reduction

AVAILABLE_VARIANTS = [name for name in get_instruction_sets() if find_spec(f"{__name__}._{name}")]
ACTIVE_VARIANT = os.environ.get("KNN_FAST_SIMD") or AVAILABLE_VARIANTS[0]
if ACTIVE_VARIANT not in AVAILABLE_VARIANTS:
    raise ImportError(
        f"KNN_FAST_SIMD is {ACTIVE_VARIANT!r}, but this machine can run only: {', '.join(AVAILABLE_VARIANTS)}"
    )

if TYPE_CHECKING:  # all variants have the interface of this stub
    from knn_fast._kernels import _portable as kernels
else:
    kernels = import_module(f"{__name__}._{ACTIVE_VARIANT}")

__all__ = [
    "ACTIVE_VARIANT",
    "AVAILABLE_VARIANTS",
    "call_in_default_float_environment",
    "is_flushing_subnormals",
    "kernels",
    "reduction",
]
