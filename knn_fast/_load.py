"""`load`, and the table of the classes that a model file can name."""

import os
from typing import get_args, overload

from knn_fast._estimators.classification import KNeighborsClassifier, RadiusNeighborsClassifier
from knn_fast._estimators.graph import KNeighborsTransformer, RadiusNeighborsTransformer
from knn_fast._estimators.imputer import KNNImputer
from knn_fast._estimators.outliers import LocalOutlierFactor
from knn_fast._estimators.regression import KNeighborsRegressor, RadiusNeighborsRegressor
from knn_fast._estimators.trees import BallTree, KDTree
from knn_fast._estimators.unsupervised import NearestNeighbors
from knn_fast._model_selection.estimators import KNeighborsClassifierCV, KNeighborsRegressorCV
from knn_fast._persistence.archive import UnsupportedFileError, check_file_invariant, read_archive
from knn_fast._persistence.codec import deserialize_value
from knn_fast._persistence.migration import migrate_document
from knn_fast._typing import FilePath
from knn_fast._utils.exports import set_public_module

type SavedModel = (
    BallTree
    | KDTree
    | KNeighborsClassifier
    | KNeighborsClassifierCV
    | KNeighborsRegressor
    | KNeighborsRegressorCV
    | KNeighborsTransformer
    | KNNImputer
    | LocalOutlierFactor
    | NearestNeighbors
    | RadiusNeighborsClassifier
    | RadiusNeighborsRegressor
    | RadiusNeighborsTransformer
)

MODEL_CLASSES: dict[str, type[SavedModel]] = {cls._format_name: cls for cls in get_args(SavedModel.__value__)}


@overload
def load(path: FilePath, expected_class: None = None) -> SavedModel: ...
@overload
def load[ModelT: SavedModel](path: FilePath, expected_class: type[ModelT]) -> ModelT: ...
@set_public_module
def load(path: FilePath, expected_class: type | None = None) -> SavedModel:
    """Read a model that `save` wrote, and rebuild its index. No code from the file is run.

    Parameters
    ----------
    path : str or path-like
        The model file.
    expected_class : type, optional
        The class that the model must have, such as `KNeighborsClassifier`. Type checkers infer the result from it.

    Returns
    -------
    estimator or tree
        A fitted model of the class that was saved. Its results are bit-identical to the saved model's.

    Raises
    ------
    ValueError
        If the file is cut short, damaged, not a knn_fast model, or in a newer format. The message says which.
    TypeError
        If the model is not an instance of `expected_class`.
    """
    model = _read_model(path)
    if expected_class is not None and not isinstance(model, expected_class):
        raise TypeError(
            f"{os.fspath(path)} holds a {type(model).__name__}, but expected_class is {expected_class.__name__}."
        )
    return model


def _read_model(path: FilePath) -> SavedModel:
    with open(path, "rb") as file:
        try:
            contents = read_archive(file)
            document = deserialize_value(contents.header, contents.arrays)
            class_name = document["estimator"]
            check_file_invariant(class_name in MODEL_CLASSES, f"it holds the unknown estimator {class_name!r}")
            model_class = MODEL_CLASSES[class_name]
            return model_class._from_document(migrate_document(document, model_class))
        except UnsupportedFileError as error:
            raise ValueError(f"{os.fspath(path)} {error}") from None
        except MemoryError, ImportError:
            raise  # caused by the environment, not by the file
        except Exception as error:
            # zipfile, json, NumPy and the label constructors each raise their own exception types on malformed input.
            raise ValueError(f"{os.fspath(path)} is damaged: {_describe_corruption(error)}") from error


def _describe_corruption(error: Exception) -> str:
    if type(error) is KeyError:
        return f"it lacks {error}"
    return str(error) or "it ends unexpectedly"  # zipfile raises EOFError without a message
