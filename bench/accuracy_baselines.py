"""The models that the accuracy benchmark compares. Each function returns an unfitted estimator of a kind."""

from sklearn import ensemble, neighbors
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler


def make_scikit_learn_knn(kind: str):
    """Imputation, standard scaling, one-hot encoding, and a grid search over k and the norm."""
    encoder = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), make_column_selector(dtype_include="number")),
        remainder=OneHotEncoder(handle_unknown="ignore", sparse_output=False),
    )
    grid = {"n_neighbors": [1, 4, 10, 30], "weights": ["distance"], "p": [1, 2]}
    search = GridSearchCV(getattr(neighbors, f"KNeighbors{kind}")(algorithm="brute"), grid, cv=KFold(3))
    return make_pipeline(encoder, search)


def make_gradient_boosting(kind: str):
    return getattr(ensemble, f"HistGradientBoosting{kind}")(early_stopping=False, l2_regularization=1)
