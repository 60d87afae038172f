"""Saving and pickling, for the in-memory estimators and the trees."""

from copy import copy
from typing import Any, ClassVar, Self, cast

from knn_fast._estimators.docstrings import fill_docstring
from knn_fast._model.state import StateOwner
from knn_fast._typing import FilePath
from knn_fast._version import __version__
lazy from knn_fast._persistence.archive import Document, NamedArrays, write_archive
lazy from knn_fast._persistence.codec import serialize_value
lazy from knn_fast._persistence.migration import get_missing_params
lazy from knn_fast._persistence.pickle_format import from_pickle_document, to_pickle_document
lazy from knn_fast._persistence.state_format import serialize_state

# The result of `object.__getstate__`: the instance dictionary, paired with the slot values if a subclass has slots.
type PickledAttributes = dict[str, Any] | tuple[dict[str, Any], dict[str, Any]]

# The key under which a pickle holds the versioned document, in place of the attribute `_fitted`.
_PICKLE_DOCUMENT_KEY = "knn_fast_document"


class Persistable(StateOwner):
    """A model that converts to and from a document."""

    _format_name: ClassVar[str]
    """The name of the class in a model file. Only a class that defines it in its own body can be saved."""

    @fill_docstring
    def save(self, path: FilePath) -> None:
        """Write the fitted model to one file, for `knn_fast.load`.

        Parameters
        ----------
        {path}

        Raises
        ------
        ValueError
            If the model holds something that only code could restore, such as a callable.
        """
        if "_format_name" not in vars(type(self)):
            raise ValueError(
                f"Cannot save a {type(self).__name__}: a model file holds no code, so it can only restore knn_fast's "
                "own classes. Pickle the model instead."
            )
        arrays: NamedArrays = {}
        header = serialize_value(copy(self)._to_document(), "", arrays)  # another thread may update `self`
        write_archive(path, header, arrays)

    def _to_document(self) -> Document:
        """Return the entries of a model file."""
        state = self._get_state()
        return {
            "written_by": __version__,
            "estimator": self._format_name,
            "options": self._get_saved_params(),
            **serialize_state(state),
        }

    @classmethod
    def _get_param_defaults(cls) -> dict[str, object]:
        """Return the defaults of the constructor parameters that instances store as attributes."""
        return {}

    def _get_saved_params(self) -> dict[str, Any]:
        """Return the parameters to save. They are validated as `load` will validate them."""
        raise NotImplementedError

    @classmethod
    def _from_document(cls, document: Document) -> Self:
        """Validate the entries of a model file, which is untrusted input, and rebuild the model."""
        raise NotImplementedError

    def __getstate__(self) -> PickledAttributes:
        """Replace the fitted state with its document, so that a pickle refers to no private class."""
        state = cast(PickledAttributes, super().__getstate__())
        if type(self).__setstate__ is not Persistable.__setstate__:
            return state  # a subclass's own __setstate__ may only copy the attributes, and would not restore a document
        attributes, slot_values = state if isinstance(state, tuple) else (state, {})
        attributes = dict(attributes)  # in one step, because another thread may update `self`
        attributes[_PICKLE_DOCUMENT_KEY] = to_pickle_document(attributes.pop("_fitted", None))
        return (attributes, slot_values) if slot_values else attributes

    def __setstate__(self, state: PickledAttributes) -> None:
        attributes, slot_values = state if isinstance(state, tuple) else (state, {})
        attributes = dict(attributes)
        if _PICKLE_DOCUMENT_KEY in attributes:
            fitted_state = from_pickle_document(attributes.pop(_PICKLE_DOCUMENT_KEY))
            if fitted_state is not None:
                attributes["_fitted"] = fitted_state
        vars(self).update(get_missing_params(type(self), attributes), **attributes)
        for name, value in slot_values.items():
            setattr(self, name, value)

    def __copy__(self) -> Self:
        """Share the immutable state. The default would go through the document, and rebuild the index."""
        duplicate = object.__new__(type(self))
        Persistable.__setstate__(duplicate, cast(PickledAttributes, object.__getstate__(self)))
        return duplicate
