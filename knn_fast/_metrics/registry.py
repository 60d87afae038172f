"""The definition of each metric, and the resolution of `metric`, `p` and `metric_params` to one canonical metric.

A new compiled metric needs one record in `COMPILED_METRICS` and its formula in src/distance/metrics.pyx.
"""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, Literal, NamedTuple

type BoundKind = Literal["norm", "angular", "chord", "binary", "whitened", "augmented"]
type SparseBoundKind = Literal["cosine", "l2", "l1"]
type ContributionKind = Literal["power", "maximum", "angular", "mahalanobis", "haversine", "binary"]
type InputKind = Literal["mixed", "numeric", "unscaled"]
type MetricFunction = Callable[..., float]


class MetricDefinition(NamedTuple):
    """Everything that Python needs to know about a metric that the kernels compute."""

    kind: str
    """The distance formula: a key of `METRIC_KINDS` in src/distance/metrics.pyx."""
    bound: BoundKind | None
    """The lower bound for dense rows, which embedding.py constructs. With None, every row is refined."""
    sparse_bound: SparseBoundKind | None
    """The lower bound of the inverted index. With None, the metric rejects sparse input."""
    contribution: ContributionKind | None
    """How `explain` splits a distance among the columns (contributions.py). With None, it does not."""
    power: float = 2
    """With the "norm" bound, the p of the Lp norm of the column differences that the distance increases with."""
    input_kind: InputKind = "numeric"
    """With "mixed", rows may hold categories and missing values. With "unscaled", no column may have a factor."""
    param_names: tuple[str, ...] = ()
    """The keys that `metric_params` may have."""
    compares_equality: bool = False
    """Every column is compared as if it were categorical."""
    is_signed: bool = False
    """A distance may be negative, and a row need not be nearest to itself."""


COMPILED_METRICS = {
    "euclidean": MetricDefinition("euclidean", "norm", "l2", "power", input_kind="mixed", param_names=("w",)),
    "sqeuclidean": MetricDefinition("sqeuclidean", "norm", "l2", "power", input_kind="mixed", param_names=("w",)),
    "manhattan": MetricDefinition("manhattan", "norm", "l1", "power", power=1, input_kind="mixed", param_names=("w",)),
    "chebyshev": MetricDefinition(
        "chebyshev", "norm", None, "maximum", power=math.inf, input_kind="mixed", param_names=("w",)
    ),
    "minkowski": MetricDefinition("minkowski", "norm", None, "power", input_kind="mixed", param_names=("p", "w")),
    "seuclidean": MetricDefinition("euclidean", "norm", "l2", "power", input_kind="mixed", param_names=("V",)),
    "gower": MetricDefinition("mean_abs_diff", "norm", "l1", "power", power=1, input_kind="mixed"),
    "hamming": MetricDefinition(
        "mean_abs_diff", "norm", "l1", "power", power=1, input_kind="mixed", param_names=("w",), compares_equality=True
    ),
    "nan_euclidean": MetricDefinition("nan_euclidean", "norm", None, "power", input_kind="mixed"),
    "mahalanobis": MetricDefinition("mahalanobis", "whitened", None, "mahalanobis", param_names=("V", "VI")),
    "cosine": MetricDefinition("cosine", "angular", "cosine", "angular", param_names=("w",)),
    "correlation": MetricDefinition("correlation", "angular", None, "angular"),
    "inner_product": MetricDefinition("inner_product", "augmented", None, None, input_kind="unscaled", is_signed=True),
    "jaccard": MetricDefinition("jaccard", "binary", "cosine", "binary", input_kind="unscaled"),
    "haversine": MetricDefinition(
        "haversine",
        "chord",
        None,
        "haversine",
        input_kind="unscaled",
        param_names=("unit", "radius", "latitude_column"),
    ),
}


class ScipyMetricDefinition(NamedTuple):
    """A metric that `scipy.spatial.distance.cdist` computes."""

    is_boolean: bool
    """SciPy defines it on Boolean vectors, so each value is first compared with 0."""
    param_names: tuple[str, ...] = ("w",)


SCIPY_METRICS = {
    "braycurtis": ScipyMetricDefinition(is_boolean=False),
    "canberra": ScipyMetricDefinition(is_boolean=False),
    "jensenshannon": ScipyMetricDefinition(is_boolean=False, param_names=()),
    "dice": ScipyMetricDefinition(is_boolean=True),
    "rogerstanimoto": ScipyMetricDefinition(is_boolean=True),
    "russellrao": ScipyMetricDefinition(is_boolean=True),
    "sokalsneath": ScipyMetricDefinition(is_boolean=True),
    "yule": ScipyMetricDefinition(is_boolean=True),
}

METRIC_ALIASES = {
    "l2": "euclidean",
    "l1": "manhattan",
    "cityblock": "manhattan",
    "infinity": "chebyshev",
    "p": "minkowski",
    "matching": "hamming",
    "sokalmichener": "rogerstanimoto",
}
MINKOWSKI_NAMES_BY_POWER = {1: "manhattan", 2: "euclidean", math.inf: "chebyshev"}
METRIC_NAMES = frozenset({*COMPILED_METRICS, *SCIPY_METRICS, *METRIC_ALIASES, "precomputed"})
SPARSE_METRIC_NAMES = tuple(name for name, metric in COMPILED_METRICS.items() if metric.sparse_bound is not None)


def is_signed_metric(metric: object) -> bool:
    """Return whether `metric`, which may be any value of that parameter, names a metric with negative distances."""
    return isinstance(metric, str) and metric in COMPILED_METRICS and COMPILED_METRICS[metric].is_signed


class Metric(NamedTuple):
    """A canonical metric name with its parameters. For a user's function, `name` is "callable"."""

    name: str
    params: dict[str, Any]
    function: MetricFunction | None = None
    is_estimated: bool = False
    """`params` were estimated from the training rows, so a fit on other rows must estimate them again."""
    uses_numpy_power: bool = False
    """The roots of Minkowski weights come from NumPy, as in format 1. Their last bit depends on the processor."""
    counts_infinite_distances: bool = False
    """A row at infinite distance votes, as in format 1."""
    adds_ties_in_order: bool = False
    """A vote adds the rows of a large tie one by one, as in format 1, and so rounds differently than exact sums do."""


def resolve_metric(
    metric: str | MetricFunction, p: float | None = 2, metric_params: Mapping[str, object] | None = None
) -> Metric:
    """Validate the three arguments and resolve aliases. `metric_params["p"]` overrides `p`, as in scikit-learn."""
    if metric_params is not None and not isinstance(metric_params, Mapping):
        raise ValueError(f"metric_params must be a dict or None, not {metric_params!r}")
    params = dict(metric_params or {})
    if callable(metric):
        return Metric("callable", params, metric)
    if not isinstance(metric, str) or metric not in METRIC_NAMES:
        raise ValueError(f"Unknown metric {metric!r}. Use a callable or one of: {', '.join(sorted(METRIC_NAMES))}")

    name = METRIC_ALIASES.get(metric, metric)
    power = params.pop("p", p)
    if name == "minkowski":
        if not isinstance(power, Real) or not float(power) > 0:
            raise ValueError(f"p must be a number above 0 for the minkowski metric, not {power!r}")
        name = MINKOWSKI_NAMES_BY_POWER.get(float(power), name)
        if name == "minkowski":
            params["p"] = power

    params = {key: value for key, value in params.items() if value is not None}
    definition = COMPILED_METRICS.get(name) or SCIPY_METRICS.get(name)
    param_names = () if definition is None else definition.param_names
    if unknown_names := params.keys() - param_names:
        raise ValueError(f"The {name} metric takes no parameter {', '.join(map(repr, sorted(unknown_names)))}")
    return Metric(name, params)
