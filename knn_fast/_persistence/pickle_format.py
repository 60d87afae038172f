"""The document that a pickle holds in place of a `FittedState`.

It has the entries of a model file, but its values are left to pickle, so they may include callables and labels of any
class. It refers to no class of this package. Unpickling can run any code, so a pickle is trusted and not validated.
"""

import pickle

import numpy as np

from knn_fast._model.state import FittedState, add_adjustment, build_state
from knn_fast._optional import import_optional
from knn_fast._persistence.additive_model_format import restore_additive_model
from knn_fast._persistence.archive import FORMAT_VERSION, Document, describe_newer_version
from knn_fast._persistence.constraint_format import restore_constraints
from knn_fast._persistence.encoder_format import restore_encoder
from knn_fast._persistence.state_format import restore_class_targets, restore_metric, restore_rows, serialize_state
from knn_fast._prediction import Targets, encode_regression_targets
from knn_fast._version import __version__
lazy from knn_fast._model.updates import restore_row_ids


def to_pickle_document(state: FittedState | None) -> Document:
    """Return the versioned document of a state, or of an unfitted estimator if `state` is None."""
    document: Document = {"version": FORMAT_VERSION, "written_by": __version__}
    if state is not None:
        document |= serialize_state(state)
        document["expected_k"] = state.index.expected_k
        # A callable metric receives the rows, and SciPy's matrices and arrays give `*` different meanings.
        document["is_csr_matrix"] = _has_csr_matrix_rows(state)
    return document


def from_pickle_document(document: Document) -> FittedState | None:
    """Invert `to_pickle_document`. The index is rebuilt, so a pickle can move between instruction sets."""
    if document["version"] > FORMAT_VERSION:
        raise pickle.UnpicklingError(f"This model {describe_newer_version(document['version'])}")
    if "rows" not in document:
        return None
    encoder = restore_encoder(document["columns"], document["per_column"])
    rows = restore_rows(document["rows"], "csr_matrix" if document["is_csr_matrix"] else "csr_array")
    state = build_state(
        encoder=encoder,
        rows=rows,
        metric=restore_metric(document["metric"]),
        targets=_restore_targets(document),
        row_weights=document["row_weights"],
        algorithm=document["algorithm"],
        n_jobs=None,
        expected_k=document["expected_k"],
        input_format=document.get("input_format"),
        constraints=restore_constraints(document.get("constraints"), encoder.layout),
    )
    if "additive_model" in document:
        state = add_adjustment(state, restore_additive_model(document["additive_model"], encoder), rows)
    return restore_row_ids(state, document["live_rows"]) if "live_rows" in document else state


def _has_csr_matrix_rows(state: FittedState) -> bool:
    no_rows = state.index.get_rows(np.empty(0, np.int64))
    if isinstance(no_rows, np.ndarray):
        return False
    return isinstance(no_rows, import_optional("scipy.sparse", "sparse").csr_matrix)


def _restore_targets(document: Document) -> Targets | None:
    if "labels" in document:
        return restore_class_targets(document["labels"])
    if "values" in document:
        return encode_regression_targets(document["values"])
    return None
