"""The migration from format 1 to format 2. It also serves the pickles of version 0.1.0, which wrote format 1."""

from collections.abc import Mapping
from typing import Protocol

from knn_fast._persistence.archive import FORMAT_VERSION, Document

# The value that reproduces version 0.1.0, for each parameter added since whose default behaves differently.
LEGACY_PARAM_VALUES: dict[str, object] = {
    "ignore_features": None,
    "missing": "max_distance",
}


class HasParams(Protocol):
    @classmethod
    def _get_param_defaults(cls) -> dict[str, object]: ...


def get_missing_params(model_class: type[HasParams], params: Mapping[str, object]) -> dict[str, object]:
    """Return each parameter of `model_class` that `params` lacks, with its legacy value or else its default."""
    # A user's subclass may have any signature, so the parameters are those of the library class that it extends.
    bases: tuple[type[HasParams], ...] = model_class.__mro__
    library_class = next(base for base in bases if base.__module__.partition(".")[0] == "knn_fast")
    defaults = library_class._get_param_defaults()
    return {name: LEGACY_PARAM_VALUES.get(name, default) for name, default in defaults.items() if name not in params}


def migrate_document(document: Document, model_class: type[HasParams]) -> Document:
    """Return the document of a model file in the current format."""
    if document["version"] == FORMAT_VERSION:
        return document
    params, metric = document["options"], document["metric"]["name"]
    legacy_entries = {
        "numpy_power": metric == "minkowski",
        "counts_infinite_distances": metric == "nan_euclidean" or callable(metric),
        "adds_ties_in_order": True,
    }
    return document | {
        "version": FORMAT_VERSION,
        "options": params | get_missing_params(model_class, params),
        "metric": document["metric"] | legacy_entries,
    }
