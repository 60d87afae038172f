"""Following the advice of an error message resolves the error."""

import enum
import json
import pickle
import re
import warnings
from functools import partial

import cloudpickle
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from scipy import sparse
from sklearn.metrics import accuracy_score, make_scorer
from sklearn.model_selection import LeaveOneGroupOut

import knn_fast
import knn_fast.dask
from knn_fast._metrics.registry import SPARSE_METRIC_NAMES

X = np.array([[0.0, 1], [1, 0.5], [0.25, 0], [0.5, 0.75], [0.75, 0.25], [1, 1]])
LABELS = np.array([0, 1, 0, 1, 0, 1])
FRAME = pd.DataFrame(X, columns=["a", "b"])
CSR = sparse.csr_array(X)
DISTANCES = np.abs(X[:, :1] - X[:, 0]) + 1
WITH_NAN = np.where(X == 0, np.nan, X)
WITH_INFINITY = np.where(X == 0, np.inf, X)
WITH_TEXT = FRAME.assign(b=list("uvuvuv"))
MOSTLY_NUMBERS = FRAME.assign(b=list("12345x"))
MIXED_TYPES = FRAME.assign(b=[1, "1", "u", "v", "u", "v"])
ORDERED = FRAME.assign(b=pd.Categorical(list("uvuvuv"), ordered=True))
FIXED_PARAMS = {"weights": "uniform", "metric": "euclidean", "scale": None, "feature_weights": None}
RECORD = {"a": 0.5, "b": 1}
VECTOR_TEXT = pd.DataFrame({"vector": list(map(str, X.tolist()))})
DEGREES = np.array([[48.9, 2.4], [35.7, 139.7]])
DURATIONS = LABELS.astype("timedelta64[s]")
PAIR_LABELS = pd.Series([[label, 1] for label in LABELS])
TWO_OUTPUTS = np.column_stack([LABELS, LABELS])


class Color(enum.Enum):
    RED = 0
    BLUE = 1


class Subclass(knn_fast.NearestNeighbors):
    pass


COLORS = [Color(label) for label in LABELS]


def search(rows, queries=None, **params):
    return knn_fast.NearestNeighbors(**{"n_neighbors": 1} | params).fit(rows).kneighbors(queries)


def classify(y=LABELS, sample_weight=None, **params):
    return knn_fast.KNeighborsClassifier(1, **params).fit(X, y, sample_weight)


def regress(y):
    return knn_fast.KNeighborsRegressor(1).fit(X, y)


def tune(y=LABELS, groups=None, n_neighbors=(1, 2), **params):
    return knn_fast.KNeighborsClassifierCV(list(n_neighbors), **FIXED_PARAMS, **params).fit(X, y, groups=groups)


def tune_r2(cv):
    with warnings.catch_warnings(action="ignore"):  # R² of one row is undefined
        return knn_fast.KNeighborsRegressorCV([1], cv=cv, scoring="r2", **FIXED_PARAMS).fit(X, X[:, 0])


def predict_outlier(**params):
    return knn_fast.RadiusNeighborsClassifier(**params).fit(X, LABELS).predict([[9, 9]])


def transform(container):
    return knn_fast.KNeighborsTransformer(n_neighbors=1).set_output(transform=container).fit_transform(X)


def search_sphere(rows, **metric_params):
    return knn_fast.BallTree(rows, metric="haversine", **metric_params)


def request_weights(enable_metadata_routing):
    with sklearn.config_context(enable_metadata_routing=enable_metadata_routing):
        knn_fast.KNeighborsClassifier().set_fit_request(sample_weight=True)


def score_by_distance(estimator, queries, y):
    return -estimator.kneighbors(queries)[0].mean()


def score_all_outputs(estimator, queries, y):
    return (estimator.predict(queries) == y).mean()


def compute_distance(first, second):
    return np.abs(first - second).sum()


# The advice, as the message words it: a call that raises, followed by one call for each alternative that it offers.
CASES = {
    'Impute it, or use an estimator, such as NearestNeighbors, with scale="minmax"': [
        lambda: knn_fast.KDTree(WITH_NAN),
        lambda: knn_fast.KDTree(np.nan_to_num(WITH_NAN)),
        lambda: search(WITH_NAN, scale="minmax"),
    ],
    "impute it": [lambda: search(WITH_NAN, metric="cosine"), lambda: search(np.nan_to_num(WITH_NAN), metric="cosine")],
    "Replace it with a finite number": [lambda: search(WITH_INFINITY), lambda: search(WITH_INFINITY.clip(max=9))],
    "Scale the data down": [lambda: search(X * 1e200), lambda: search(X * 1e200 / 1e100)],
    "Convert degrees with numpy.radians, or set the metric parameter unit to 'degrees'": [
        lambda: search_sphere(DEGREES),
        lambda: search_sphere(np.radians(DEGREES)),
        lambda: search_sphere(DEGREES, unit="degrees"),
    ],
    "set the metric parameter latitude_column to 1": [
        lambda: search_sphere(DEGREES[:, ::-1], unit="degrees"),
        lambda: search_sphere(DEGREES[:, ::-1], unit="degrees", latitude_column=1),
    ],
    "Use euclidean, manhattan, gower or hamming": [
        partial(search, WITH_TEXT, metric=name) for name in ["cosine", "euclidean", "manhattan", "gower", "hamming"]
    ],
    "Use weights='softmax'": [
        partial(knn_fast.KNeighborsClassifier(metric="inner_product", weights=weights).fit, X, LABELS)
        for weights in ["distance", "softmax"]
    ],
    "Use metric='cosine'": [
        partial(knn_fast.LocalOutlierFactor(2, metric=name).fit, X) for name in ["inner_product", "cosine"]
    ],
    "Use a callable or one of": [lambda: search(X, metric="taxicab"), lambda: search(X, metric=compute_distance)],
    f"Use one of: {', '.join(SPARSE_METRIC_NAMES)}": [
        partial(search, CSR, metric=name) for name in ["chebyshev", *SPARSE_METRIC_NAMES]
    ],
    "Pass scale=None, and feature_weights": [
        lambda: search(CSR, metric="cosine", scale="standard"),
        lambda: search(CSR, metric="cosine", scale=None, feature_weights=[1, 2]),
    ],
    "Use CSR": [
        lambda: search(sparse.dok_array(DISTANCES), metric="precomputed"),
        lambda: search(sparse.dok_array(DISTANCES).tocsr(), metric="precomputed"),
    ],
    "use 'auto' or 'brute'": [
        partial(search, DISTANCES, metric="precomputed", algorithm=name) for name in ["kd_tree", "auto", "brute"]
    ],
    "Decrease number of neighbors used or recompute the graph with more": [
        partial(search, knn_fast.kneighbors_graph(X, graph_k, mode="distance"), metric="precomputed", n_neighbors=k)
        for graph_k, k in [(2, 3), (2, 2), (4, 3)]
    ],
    "Collect it first, or use knn_fast.dask": [
        lambda: search(pl.from_numpy(X).lazy()),
        lambda: search(pl.from_numpy(X).lazy().collect()),
        lambda: knn_fast.dask.NearestNeighbors().fit(dd.from_pandas(FRAME)),
    ],
    "Set scale='minmax'": [
        lambda: search(ORDERED, FRAME.assign(b="w"), scale=None),
        lambda: search(ORDERED, FRAME.assign(b="w"), scale="minmax"),
    ],
    "Use column indices": [lambda: search(X, feature_weights={"a": 2}), lambda: search(X, feature_weights={0: 2})],
    "Convert the column to numbers, or list it in categorical_features": [
        lambda: search(MOSTLY_NUMBERS),
        lambda: search(MOSTLY_NUMBERS.apply(pd.to_numeric, errors="coerce").dropna()),
        lambda: search(MOSTLY_NUMBERS, categorical_features=["b"]),
    ],
    "as with astype(str)": [lambda: search(MIXED_TYPES), lambda: search(MIXED_TYPES.astype({"b": str}))],
    "Use pandas.DataFrame([X])": [
        lambda: knn_fast.KDTree(RECORD),
        lambda: knn_fast.KDTree(pd.DataFrame([RECORD])),
    ],
    "Use pandas.DataFrame(X)": [
        lambda: search(FRAME.to_dict("list")),
        *(lambda form=form: search(pd.DataFrame(FRAME.to_dict(form))) for form in ["list", "dict", "records"]),
    ],
    "Pass a 2D array, or fit on a data frame": [
        lambda: search(X, RECORD),
        lambda: search(X, X),
        lambda: search(FRAME, RECORD),
    ],
    "pass several rows as a list of dicts, or as a data frame": [
        partial(search, FRAME, queries) for queries in [FRAME.to_dict("list"), FRAME.to_dict("records"), FRAME]
    ],
    "Use None if it is missing": [
        partial(search, FRAME, [RECORD, record], scale="minmax") for record in [{"a": 0}, {"a": 0, "b": None}]
    ],
    "Pass ignore_features=None": [
        partial(search, pd.DataFrame({"id": [f"user_{i}" for i in range(200)]}), ignore_features=value)
        for value in ["auto", None]
    ],
    "Parse them into lists, as with json.loads, or list the column in categorical_features": [
        lambda: search(VECTOR_TEXT),
        lambda: search(VECTOR_TEXT.map(json.loads)),
        lambda: search(VECTOR_TEXT, categorical_features=["vector"]),
    ],
    "List the columns": [
        lambda: knn_fast.dask.NearestNeighbors(ignore_features="auto").fit(dd.from_pandas(FRAME)),
        lambda: knn_fast.dask.NearestNeighbors(ignore_features=["a"]).fit(dd.from_pandas(FRAME)),
    ],
    "Use fewer folds, or cv=None": [partial(tune_r2, cv) for cv in [6, 2, None]],
    "Read the file first, as with pandas.read_csv": [
        lambda: search(FRAME.to_csv("train.csv") or "train.csv"),
        lambda: search(pd.read_csv("train.csv")),
    ],
    "frame[[name]] for one column, or frame.iloc[[index]] for one row": [
        lambda: search(FRAME["a"]),
        lambda: search(FRAME[["a"]]),
        lambda: search(FRAME, FRAME.iloc[[0]]),
    ],
    "array.reshape(-1, 1) if it is one column, or array.reshape(1, -1)": [
        lambda: search(X[:, 0]),
        lambda: search(X[:, 0].reshape(-1, 1)),
        lambda: search(X, X[0].reshape(1, -1)),
    ],
    "Pass a dense array or a data frame": [
        partial(search, rows, categorical_features=[0]) for rows in [CSR, CSR.toarray(), FRAME]
    ],
    "Scale the weights down": [partial(classify, sample_weight=np.full(6, weight)) for weight in [1e300, 1e10]],
    "Convert it to a count of units": [lambda: regress(DURATIONS), lambda: regress(DURATIONS / np.timedelta64(1, "s"))],
    "Drop such rows, or fill them in": [lambda: regress(WITH_NAN), lambda: regress(np.nan_to_num(WITH_NAN))],
    "Drop such rows, or label them": [lambda: classify([None, *"ababa"]), lambda: classify([*"bababa"])],
    "Pass that column separately from X": [lambda: regress("a"), lambda: regress(FRAME["a"])],
    "For labels, use a classifier": [lambda: regress([*"ababab"]), lambda: classify([*"ababab"])],
    "Use a regressor, or convert the labels to integers or strings": [
        lambda: classify(X[:, 0]),
        lambda: regress(X[:, 0]),
        lambda: classify(X[:, 0].astype(int)),
        lambda: classify(X[:, 0].astype(str)),
    ],
    "Give y a column for each output": [lambda: classify(PAIR_LABELS), lambda: classify(np.stack(PAIR_LABELS))],
    "Convert them to one type": [lambda: classify([1, *"ababa"]), lambda: classify([*"1ababa"])],
    "or set outlier_label": [
        predict_outlier,
        partial(predict_outlier, radius=20),
        partial(predict_outlier, outlier_label=0),
    ],
    "set_output(transform='default')": [lambda: transform("pandas"), lambda: transform("default")],
    "Call fit first": [lambda: knn_fast.NearestNeighbors().kneighbors(X), lambda: search(X)],
    "sklearn.set_config(enable_metadata_routing=True)": [lambda: request_weights(False), lambda: request_weights(True)],
    "Pass at least one value": [lambda: tune(n_neighbors=[]), lambda: tune(n_neighbors=[1])],
    "Use sklearn.metrics.make_scorer(accuracy_score)": [
        lambda: tune(scoring=accuracy_score),
        lambda: tune(scoring=make_scorer(accuracy_score)),
    ],
    "Use a callable": [
        lambda: tune(TWO_OUTPUTS, scoring="neg_log_loss"),
        lambda: tune(TWO_OUTPUTS, scoring=score_all_outputs),
    ],
    "pass cv=sklearn.model_selection.LeaveOneGroupOut()": [
        partial(tune, groups=[0, 0, 1, 1, 2, 2], scoring=score_by_distance, cv=cv) for cv in [None, LeaveOneGroupOut()]
    ],
    "Save its best_estimator_, or pickle the model": [
        lambda: tune(scoring=score_all_outputs).save("model.knn"),
        lambda: tune(scoring=score_all_outputs).best_estimator_.save("model.knn"),
        lambda: pickle.dumps(tune(scoring=score_all_outputs)),
    ],
    "Pickle the model instead": [lambda: Subclass().fit(X).save("model.knn"), lambda: pickle.dumps(Subclass().fit(X))],
    "Use strings or numbers, or pickle the model": [
        lambda: classify(COLORS).save("model.knn"),
        lambda: classify([color.name for color in COLORS]).save("model.knn"),
        lambda: pickle.dumps(classify(COLORS)),
    ],
    "Use a built-in choice, or pickle the model (a lambda needs cloudpickle)": [
        lambda: classify(metric=compute_distance).save("model.knn"),
        lambda: classify(metric="manhattan").save("model.knn"),
        lambda: pickle.dumps(classify(metric=compute_distance)),
        lambda: cloudpickle.dumps(classify(metric=lambda first, second: 0)),
    ],
    "Convert a mask with numpy.flatnonzero": [
        lambda: classify().remove_rows(LABELS == 0),
        lambda: classify().remove_rows(np.flatnonzero(LABELS == 0)),
    ],
    "Call add_rows first": [
        lambda: classify().remove_rows(range(6)),
        lambda: ((model := classify()).add_rows(X, LABELS), model.remove_rows(range(6))),
    ],
    "Fit with a dict of class weights": [
        lambda: classify(class_weight="balanced").add_rows(X, LABELS),
        lambda: classify(class_weight={0: 2, 1: 1}).add_rows(X, LABELS),
    ],
    "Update its to_local(), and pass that to from_local": [
        lambda: knn_fast.dask.KNeighborsClassifier.from_local(classify()).remove_rows(0),
        lambda: (
            (model := knn_fast.dask.KNeighborsClassifier.from_local(classify()).to_local()).remove_rows(0),
            knn_fast.dask.KNeighborsClassifier.from_local(model),
        ),
    ],
    "Fit on it in memory; the queries may still be a Dask collection": [
        lambda: knn_fast.dask.NearestNeighbors(metric="precomputed").fit(da.from_array(DISTANCES)),
        lambda: (
            knn_fast.dask.NearestNeighbors(metric="precomputed")
            .fit(DISTANCES)
            .kneighbors(da.from_array(DISTANCES), return_distance=False)
            .compute()
        ),
    ],
}


@pytest.mark.parametrize("advice", CASES)
def test_advice_resolves_the_error(advice, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failing_call, *corrected_calls = CASES[advice]
    with pytest.raises((ValueError, TypeError, RuntimeError), match=re.escape(advice)):
        failing_call()
    for corrected_call in corrected_calls:
        corrected_call()
