"""Migration of the pickles that knn_fast 0.1.0 (commit 654cb3a) wrote.

Those pickles refer to private modules, classes and fields that have since been renamed. Unpicklers look modules up in
`sys.modules`, so `allow_legacy_pickles` registers a stub there for each old module, whose members construct the current
objects. The old names in this file are therefore part of a file format, and must not be renamed.
"""

import copyreg
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import wraps
from pkgutil import resolve_name
from threading import Lock
from types import ModuleType
from typing import Any

from knn_fast._metrics import Metric
from knn_fast._model.state import FittedState
from knn_fast._prediction import ClassTargets, RegressionTargets, Targets
from knn_fast._preprocessing import ColumnScaling, ColumnSchema, InputLayout, TableEncoder
from knn_fast._search import Index
from knn_fast._typing import Float64Array
from knn_fast._utils.exports import set_public_module


class _LegacyDataclass:
    """Receives the fields of an old dataclass as attributes. The record that contains it converts it."""


class _LegacyNamedTuple:
    """The base of the classes that replace old named tuples. Pickle passes their fields to `__new__`, in order."""


def _replace_named_tuple(convert_fields: Callable[..., object]) -> type[_LegacyNamedTuple]:
    """Return a class whose instantiation returns `convert_fields(*fields)`."""
    return type("LegacyNamedTuple", (_LegacyNamedTuple,), {"__new__": lambda cls, *fields: convert_fields(*fields)})


def _convert_metric(name: str, params: dict[str, Any], function: Callable[..., Any] | None) -> Metric:
    return Metric(
        name=name,
        params=params,
        function=function,
        uses_numpy_power=name == "minkowski",
        counts_infinite_distances=name in ("nan_euclidean", "callable"),
        adds_ties_in_order=True,
    )


def _convert_scaling(factor: Any, origin: Any, categorical: Any, missing: Any, names: Any) -> ColumnScaling:
    return ColumnScaling(
        factor=factor, origin=origin, categorical_mask=categorical, missing_distance=missing, column_names=names
    )


def _convert_class_targets(classes: Any, codes: Any, flat: bool) -> ClassTargets:
    return ClassTargets(classes=classes, codes=codes, is_single_output=flat)


def _convert_regression_targets(values: Float64Array, flat: bool) -> RegressionTargets:
    return RegressionTargets(values=values, is_single_output=flat)


def _convert_column_schema(field: Any) -> ColumnSchema:
    return ColumnSchema(
        value_type=field.kind, categories=field.categories, is_ordered=field.ordered, large_integers=field.large
    )


def _convert_encoder(columns: Any) -> TableEncoder:
    return TableEncoder(
        layout=InputLayout(columns.width, columns.names),
        metric_name=columns.metric,
        feature_weights=columns.weights,
        encoded_columns={column: _convert_column_schema(field) for column, field in columns.special.items()},
        scale=columns.scale,
        scaling=columns.gaps,
        missing="max_distance",
    )


def _convert_state(
    columns: _LegacyDataclass, index: Index, targets: Targets | None, row_weights: Float64Array | None
) -> FittedState:
    return FittedState(encoder=_convert_encoder(columns), index=index, targets=targets, row_weights=row_weights)


# The Dask classes are imported by name, when a pickle needs them: Dask is optional, and its package is a higher layer.


def _convert_lazy_state(pickled_state: bytes, size_bytes: int) -> object:
    state = pickle.loads(pickled_state)  # now, because it is a legacy pickle too
    return resolve_name("knn_fast.dask._lazy_state:LazyState")(state, size_bytes)


def _convert_shard(held: object, first_row: int, n_rows: int, n_eligible: int) -> object:
    shard_class = resolve_name("knn_fast.dask._sharded:Shard")
    return shard_class(state_task=held, row_start=first_row, row_count=n_rows, eligible_count=n_eligible)


class _LegacyShardedModel:
    """A sharded model of a local scheduler, whose pickle holds all its rows. It becomes a replicated model."""

    def __setstate__(self, fields: dict[str, Any]) -> None:
        sharded_model = resolve_name("knn_fast.dask._sharded:ShardedModel")(
            shards=fields["shards"],
            encoder=_convert_encoder(fields["columns"]),
            target_meta=fields["targets"],
            metric=fields["metric"],
            algorithm=fields["algorithm"],
            requested_algorithm=fields["asked"],
            expected_k=fields["likely_k"],
        )
        replicated_model = resolve_name("knn_fast.dask._replicated:ReplicatedModel")(sharded_model.collect_state())
        # The unpickler already refers to this object, so it cannot be replaced, only converted in place.
        self.__class__, self.__dict__ = type(replicated_model), vars(replicated_model)


def _list_public_names(*names: str) -> dict[str, str]:
    return {name: f"knn_fast:{name}" for name in names}


# The members of each old module. A string is the current name of an object, for `pkgutil.resolve_name`.
# `knn_fast._estimators.trees`, `knn_fast._search.index` and `knn_fast.dask._estimators` still exist.
_LEGACY_MODULES: dict[str, Mapping[str, object]] = {
    "_choose.estimators": _list_public_names("KNeighborsClassifierCV", "KNeighborsRegressorCV"),
    "_columns.columns": {"Columns": _LegacyDataclass},
    "_columns.fields": {"Field": _LegacyDataclass},
    "_columns.gaps": {"Gaps": _replace_named_tuple(_convert_scaling)},
    "_estimators.classifiers": _list_public_names("KNeighborsClassifier", "RadiusNeighborsClassifier"),
    "_estimators.fitted": {"Fitted": _replace_named_tuple(_convert_state)},
    "_estimators.graphs": _list_public_names(
        "KNeighborsTransformer", "RadiusNeighborsTransformer", "kneighbors_graph", "radius_neighbors_graph"
    ),
    "_estimators.nearest": _list_public_names("NearestNeighbors"),
    "_estimators.regressors": _list_public_names("KNeighborsRegressor", "RadiusNeighborsRegressor"),
    "_explain.explanation": _list_public_names("Explanation"),
    "_metrics.names": {"Metric": _replace_named_tuple(_convert_metric)},
    "_vote.targets": {
        "Labels": _replace_named_tuple(_convert_class_targets),
        "Values": _replace_named_tuple(_convert_regression_targets),
    },
    "dask._copies": {"Copies": "knn_fast.dask._replicated:ReplicatedModel"},
    "dask._held": {"Held": _convert_lazy_state},
    "dask._shards": {"Shard": _replace_named_tuple(_convert_shard), "Shards": _LegacyShardedModel},
}


def _create_stub_module(module_name: str, members: Mapping[str, object]) -> ModuleType:
    def get_member(name: str) -> object:
        if name not in members:
            raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
        member = members[name]
        return resolve_name(member) if isinstance(member, str) else member

    module = ModuleType(module_name)
    vars(module)["__getattr__"] = get_member
    return module


def _accept_legacy_index_arguments(initialize_index: Callable[..., None]) -> Callable[..., None]:
    """Wrap `Index.__init__`, which an old pickle calls with the keyword `likely_k`."""

    @wraps(initialize_index)
    def initialize(*args: object, **kwargs: object) -> None:
        if "likely_k" in kwargs:
            kwargs["expected_k"] = kwargs.pop("likely_k")
        initialize_index(*args, **kwargs)

    return initialize


def _accept_legacy_named_tuples(reconstruct_object: Callable[..., object]) -> Callable[..., object]:
    """Wrap `copyreg._reconstructor`, through which pickle protocols 0 and 1 bypass a class's own `__new__`."""

    @wraps(reconstruct_object)
    def reconstruct(cls: type, base: type, state: Any) -> object:
        return cls(*state) if issubclass(cls, _LegacyNamedTuple) else reconstruct_object(cls, base, state)

    return reconstruct


class _Migration:
    """The process-wide patches. They are reference-counted, because blocks may nest, or overlap across threads."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._active_block_count = 0
        self._cleanup = ExitStack()

    def acquire(self) -> None:
        with self._lock:
            if self._active_block_count == 0:
                self._install_patches()
            self._active_block_count += 1

    def release(self) -> None:
        with self._lock:
            self._active_block_count -= 1
            if self._active_block_count == 0:
                self._cleanup.close()

    def _install_patches(self) -> None:
        for relative_name, members in _LEGACY_MODULES.items():
            module_name = f"knn_fast.{relative_name}"
            sys.modules[module_name] = _create_stub_module(module_name, members)
            self._cleanup.callback(sys.modules.pop, module_name, None)
        self._wrap_attribute(Index, "__init__", _accept_legacy_index_arguments)
        self._wrap_attribute(copyreg, "_reconstructor", _accept_legacy_named_tuples)

    def _wrap_attribute(self, owner: object, name: str, wrap: Callable[[Any], object]) -> None:
        original = getattr(owner, name)
        setattr(owner, name, wrap(original))
        self._cleanup.callback(setattr, owner, name, original)


_MIGRATION = _Migration()


@set_public_module
@contextmanager
def allow_legacy_pickles() -> Iterator[None]:
    """Let `pickle.load` and `joblib.load` open models that knn_fast 0.1.0 pickled.

    The models are converted as they load, and give bit-identical results. Pickle or save them again, and they load
    without this context manager. It affects all threads of the process until the block ends.

    Examples
    --------
    >>> with allow_legacy_pickles(), open("model.pkl", "rb") as file:  # doctest: +SKIP
    ...     model = pickle.load(file)
    """
    _MIGRATION.acquire()
    try:
        yield
    finally:
        _MIGRATION.release()
