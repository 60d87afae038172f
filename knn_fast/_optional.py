"""Optional dependencies, imported on first use."""

from importlib import import_module
from types import ModuleType


def import_optional(module_name: str, extra: str) -> ModuleType:
    """Import `module_name`, or raise an ImportError that names the extra that installs it."""
    try:
        return import_module(module_name)
    except ImportError as error:
        message = f'This feature requires {module_name}. Install it with: pip install "knn_fast[{extra}]"'
        raise ImportError(message) from error
