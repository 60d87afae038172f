"""The test error and fit time of the cross-validated estimators with no arguments, beside two baselines.

The error is 1 - accuracy or 1 - R², in percent, averaged over random splits. The baselines' results are cached on disk.
"""

import argparse
import json
import warnings
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
import sklearn

import knn_fast

from .accuracy_baselines import make_gradient_boosting, make_scikit_learn_knn
from .accuracy_tables import (
    ADDITIONAL_TABLES,
    DEVELOPMENT_TABLES,
    HELD_OUT_TABLES,
    Split,
    Table,
    load_table,
    split_table,
)
from .formatting import format_seconds, format_table
from .real_data import CACHE_DIRECTORY
from .timing import time_call, wait_for_idle_threads

TABLE_SETS = {"development": DEVELOPMENT_TABLES, "additional": ADDITIONAL_TABLES, "held-out": HELD_OUT_TABLES}
NOISE_COLUMN_COUNT = 20
CACHE_PATH = CACHE_DIRECTORY / f"accuracy-scikit-learn-{sklearn.__version__}.json"


def make_tuned_knn(kind: str):
    return getattr(knn_fast, f"KNeighbors{kind}CV")()


BASELINES = {"scikit-learn kNN": make_scikit_learn_knn, "gradient boosting": make_gradient_boosting}


class Measurement(NamedTuple):
    error: float
    seconds: float


def measure_model(make_model, table: Table, split: Split) -> Measurement:
    model = make_model(table.kind)
    with warnings.catch_warnings(action="ignore"):  # scikit-learn warns about rare classes
        seconds, _ = time_call(lambda: model.fit(split.X_train, split.y_train))
    return Measurement(100 * (1 - model.score(split.X_test, split.y_test)), seconds)


def get_baseline_error(name: str, table: Table, split: Split, seed: int) -> float:
    cache = json.loads(CACHE_PATH.read_text()) if CACHE_PATH.exists() else {}
    key = f"{name}/{table.name}/{seed}"
    if key not in cache:
        cache[key] = measure_model(BASELINES[name], table, split).error
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        CACHE_PATH.write_text(json.dumps(cache))
    return cache[key]


def measure_errors(table: Table, split_count: int, with_noise: bool) -> dict[str, float]:
    X, y = load_table(table)
    splits = [split_table(X, y, seed) for seed in range(split_count)]
    errors = {"knn_fast": [measure_model(make_tuned_knn, table, split).error for split in splits]}
    for name in BASELINES:
        errors[name] = [get_baseline_error(name, table, split, seed) for seed, split in enumerate(splits)]
    if with_noise:
        noise = np.random.default_rng(0).normal(size=(NOISE_COLUMN_COUNT, len(X)))
        X = X.assign(**{f"noise_{index}": values for index, values in enumerate(noise)})
        splits = [split_table(X, y, seed) for seed in range(split_count)]
        errors["knn_fast with noise"] = [measure_model(make_tuned_knn, table, split).error for split in splits]
    return {name: float(np.mean(values)) for name, values in errors.items()}


def measure_times(table: Table) -> dict[str, float]:
    split = split_table(*load_table(table), seed=0)
    seconds = {}
    for name, make_model in {"knn_fast": make_tuned_knn, "gradient boosting": make_gradient_boosting}.items():
        seconds[name] = min(measure_model(make_model, table, split).seconds for _ in range(2))
        wait_for_idle_threads()
    return seconds


def format_results(results: dict[str, dict[str, float]], format_value) -> str:
    names = next(iter(results.values()))
    means = {name: geometric_mean(values[name] for values in results.values()) for name in names}
    rows = (results | {"geometric mean": means}).items()
    return format_table([{"table": table} | {name: format_value(row[name]) for name in names} for table, row in rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLE_SETS, default=list(TABLE_SETS))
    parser.add_argument("--splits", type=int, default=5, help="the number of random splits of each table")
    parser.add_argument("--noise", action="store_true", help=f"also append {NOISE_COLUMN_COUNT} columns of noise")
    parser.add_argument("--time", action="store_true", help="report the fit time instead of the error")
    arguments = parser.parse_args()
    for set_name in arguments.tables:
        tables = TABLE_SETS[set_name]
        if arguments.time:
            report = format_results({table.name: measure_times(table) for table in tables}, format_seconds)
        else:
            errors = {table.name: measure_errors(table, arguments.splits, arguments.noise) for table in tables}
            report = format_results(errors, "{:.2f}".format)
        print(f"The {set_name} tables\n\n{report}\n", flush=True)


if __name__ == "__main__":
    main()
