"""Docstring templates: the numpydoc entries that several classes and methods share."""

import re
from collections.abc import Mapping
from textwrap import indent
from typing import Protocol

_PLACEHOLDER = re.compile(r"(?m)^(?P<indentation> *)\{(?P<name>\w+)\}$")

_SHARED_ENTRIES = {
    "n_neighbors": """\
n_neighbors : int or "sqrt", default=5
    The number of neighbors, k. "sqrt" is the rounded square root of the number of training rows.""",
    "radius": """\
radius : float, default=1.0
    The maximum distance of a neighbor, inclusive.""",
    "weights": """\
weights : str or callable, default="uniform"
    A neighbor's weight as a function of its distance d: "uniform", "distance" (1/d), "inverse_square" (1/d²),
    "softmax" (exp(-d / temperature)), or one of the kernels "triangular", "epanechnikov" and "gaussian". Under 1/d and
    1/d², exact matches take all the weight. A callable maps a 2-D array of distances, with one row for each query of a
    chunk, to non-negative weights of the same shape. In a classifier or regressor, "adjusted" also corrects each
    neighbor's target by an additive model's difference between the query and that neighbor. `fit` fits that model.
temperature : float, default=1.0
    The difference in distance that divides a "softmax" weight by e. Other `weights` ignore it.""",
    "class_weight": """\
class_weight : dict, list of dicts (one for each output) or "balanced", optional
    A factor on each class's votes. "balanced" gives every class the same total weight.""",
    "metric": """\
metric : str or callable, default="minkowski"
    "minkowski", "euclidean", "manhattan", "cosine", "inner_product", "hamming", "gower", "precomputed", any other name
    that `sklearn.neighbors` accepts, or a function of two rows.
p : float, default=2
    The power of "minkowski": 1 is Manhattan and 2 is Euclidean.
metric_params : dict, optional
    Further parameters of the metric, such as ``w``, ``V`` or ``VI``.""",
    "n_jobs": """\
n_jobs : int, optional
    The number of threads. None uses every core available to the process, capped by ``OMP_NUM_THREADS``.""",
    "search": """\
algorithm : {"auto", "brute", "kd_tree", "ball_tree"}, default="auto"
    The search algorithm. All give bit-identical results; "auto" selects one from the data.
leaf_size : int, default=30
    Accepted for compatibility with scikit-learn, and has no effect.
{metric}
scale : {"auto", "minmax", "minmax_symmetric", "standard"} or None, default="auto"
    The scaling of numeric columns, learned from the training rows: to [0, 1], to [-1, 1], to unit variance, or none.
    "auto" is "minmax" if any column is categorical, else None.
missing : {"expected", "max_distance"}, default="expected"
    A column's difference if either value is missing. "expected" is the root mean square difference from the column's
    training values, and "max_distance" is the column's whole range. A missing number needs a `scale`.
categorical_features : "from_dtype", or names, positions or a mask, default="from_dtype"
    The columns whose difference is 0 for equal values and 1 otherwise.
ignore_features : None, "auto", or names, positions or a mask
    The columns that are not used, and not needed in queries. "auto" selects identifiers and free text. It is the
    default of the cross-validated estimators, and None that of the others.
feature_weights : array-like, dict by name or "learn", optional
    A factor on each column's difference. In a classifier or regressor, "learn" fits the factors to `y`, and makes
    ``scale="auto"`` mean "standard".
{n_jobs}
verbose : bool, default=False
    Show a progress bar during searches. Requires tqdm.""",
    "include_ties": """\
include_ties : bool, default=True
    Include in the vote every row at the same distance as the k-th neighbor, so that predictions do not depend on the
    order of the training rows. With False, as in scikit-learn, exactly k rows vote: the smallest row ids win a tie.""",
    "max_distance": """\
max_distance : float, optional
    The maximum distance of a neighbor, inclusive, after scaling. A query may then have fewer than k neighbors.""",
    "constraints": """\
require_equal : column name or position, or a list of them, optional
    A neighbor's value in this column must equal the query's. The column is not a feature, and a missing value in it
    qualifies for nothing.
require_different : column name or position, or a list of them, optional
    Likewise, but the value must differ from the query's.
require_earlier : column name or position, or a list of them, optional
    Likewise, but the value must be less than the query's.""",
    "outlier_label": """\
outlier_label : label, list of labels (one for each output) or "most_frequent", optional
    The prediction for a query that has no neighbor. If None, such a query raises ValueError.""",
    "outlier_label_": """\
outlier_label_ : list or None
    The outlier label of each output.""",
    "query_max_distance": """\
max_distance : float or array-like of shape (n_queries,), optional
    The maximum distance of a neighbor, inclusive. The default is the estimator's `max_distance`.""",
    "row_mask": """\
row_mask : boolean array-like of shape (n_samples_fit_,), optional
    Which training rows may be neighbors, by row id.""",
    "tie_break": """\
tie_break : {"label", "nearest"}, default="label"
    A tied vote goes to the smallest label, or to the tied class that has the nearest neighbor.""",
    "mode": """\
mode : {"distance", "connectivity"}, default="distance"
    Whether an entry of the graph is the distance or 1.""",
    "graph_mode": """\
mode : {"connectivity", "distance"}, default="connectivity"
    Whether an entry of the graph is 1 or the distance.""",
    "classes_": """\
classes_ : ndarray of shape (n_classes,), or a list with one for each output
    The class labels, sorted.
outputs_2d_ : bool
    Whether there are several outputs.""",
    "n_neighbors_": """\
n_neighbors_ : int
    The effective number of neighbors.""",
    "fitted": """\
algorithm_ : str
    The algorithm in use.
effective_metric_ : str or callable
    The metric's canonical name, such as "euclidean" for "minkowski" with ``p=2``.
effective_metric_params_ : dict
    The parameters of that metric.
n_features_in_ : int
    The number of columns.
feature_names_in_ : ndarray of shape (n_features_in_,)
    The column names. Defined only if the training table had names.
feature_weights_ : ndarray of shape (n_features_in_,)
    The weight of each column, given or learned. It is 0 for an ignored column. The largest learned weight is 1.
ignored_features_ : list of str or int
    The names of the ignored columns, or their positions if the training table had no names.
n_samples_fit_ : int
    The number of training rows.""",
    "X": """\
X : table of shape (n_samples, n_features)
    The training rows: an array, a list of rows, a data frame or a SciPy sparse matrix. With
    ``metric="precomputed"``, their square distance matrix.""",
    "y_labels": """\
y : array-like of shape (n_samples,) or (n_samples, n_outputs)
    The class labels, of any one type.""",
    "y_values": """\
y : array-like of shape (n_samples,) or (n_samples, n_outputs)
    The target values.""",
    "y_ignored": """\
y : ignored
    Accepted for compatibility with scikit-learn.""",
    "sample_weight": """\
sample_weight : array-like of shape (n_samples,), optional
    A factor on each row's vote. A row of weight 0 is never a neighbor.""",
    "queries": """\
X : table of shape (n_queries, n_features), or None
    The queries. If None, each training row is a query and is excluded from its own neighbors.""",
    "query_n_neighbors": """\
n_neighbors : int or "sqrt", optional
    The number of neighbors, k. The default is the estimator's `n_neighbors`.""",
    "query_radius": """\
radius : float or array-like of shape (n_queries,), optional
    The maximum distance, inclusive. The default is the estimator's `radius`.""",
    "return_distance": """\
return_distance : bool, default=True
    If False, return only the row ids.""",
    "kneighbors_params": """\
{query_n_neighbors}
{return_distance}""",
    "return_std": """\
return_std : bool, default=False
    Also return the weighted standard deviation of the neighbors' target values. It is not the standard error of the
    mean.""",
    "path": """\
path : str or path-like
    The file to write. An existing file is replaced atomically, once the new one is complete.""",
}


class DocstringFiller(Protocol):
    """A decorator that completes the docstring of a class or function in place."""

    def __call__[TargetT](self, target: TargetT, /) -> TargetT: ...


def make_docstring_filler(extra_entries: Mapping[str, str]) -> DocstringFiller:
    """Return a decorator that replaces each docstring line ``{name}`` with the entry of that name, recursively.

    `extra_entries` add to the shared entries, and take precedence over them.
    """
    entries = {**_SHARED_ENTRIES, **extra_entries}

    def expand_placeholder(placeholder: re.Match[str]) -> str:
        entry = _PLACEHOLDER.sub(expand_placeholder, entries[placeholder["name"]])
        return indent(entry, placeholder["indentation"])

    def fill[TargetT](target: TargetT, /) -> TargetT:
        if target.__doc__:  # None under python -OO
            target.__doc__ = _PLACEHOLDER.sub(expand_placeholder, target.__doc__)
        return target

    return fill


fill_docstring = make_docstring_filler({})
