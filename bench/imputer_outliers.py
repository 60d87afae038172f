"""Time KNNImputer and LocalOutlierFactor against scikit-learn: python -m bench.imputer_outliers [--seed N] [PATTERN]

Both sides use all cores. scikit-learn's imputer would take minutes, so it transforms a random sample of the rows, and
its time is extrapolated: its cost is the same for each incomplete row.
"""

import argparse
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from sklearn.impute import KNNImputer
from sklearn.neighbors import LocalOutlierFactor

import knn_fast

from .formatting import format_ratio, format_seconds, format_table
from .synthetic import make_clustered, make_gaussian
from .timing import time_call, time_interleaved, time_turn, wait_for_idle_threads

SAMPLE_PAIR_COUNT = 30_000_000  # of an incomplete row and a training row


class Workload(NamedTuple):
    generator: Callable[..., np.ndarray]
    shape: tuple[int, int]
    missing_fraction: float = 0
    """0 selects LocalOutlierFactor."""


WORKLOADS = {
    "imputer/small": Workload(make_gaussian, (10_000, 8), 0.03),
    "imputer/narrow": Workload(make_clustered, (50_000, 6), 0.1),
    "imputer/clustered": Workload(make_clustered, (30_000, 20), 0.05),
    "imputer/gaussian": Workload(make_gaussian, (20_000, 15), 0.2),
    "imputer/wide": Workload(make_clustered, (10_000, 60), 0.2),
    "outliers/narrow": Workload(make_clustered, (200_000, 3)),
    "outliers/gaussian": Workload(make_gaussian, (20_000, 8)),
    "outliers/wide": Workload(make_clustered, (20_000, 50)),
}


def time_imputers(X: np.ndarray) -> tuple[float, float]:
    """Return the seconds of `fit_transform` in knn_fast and in scikit-learn."""
    incomplete_rows = np.flatnonzero(np.isnan(X).any(axis=1))
    sample = incomplete_rows[: SAMPLE_PAIR_COUNT // len(X)]  # the rows are in random order
    fit_seconds, baseline = time_call(partial(KNNImputer().fit, X))
    sample_seconds, expected = time_call(partial(baseline.transform, X[sample]))
    wait_for_idle_threads()
    run = partial(knn_fast.KNNImputer().fit_transform, X)
    # scikit-learn expands the square, so it can swap two donors whose distances differ by a rounding error.
    assert np.isclose(run()[sample], expected).all(axis=1).mean() > 0.999
    return time_turn(run), fit_seconds + sample_seconds * len(incomplete_rows) / len(sample)


def time_outlier_detectors(X: np.ndarray) -> tuple[float, float]:
    """Return the seconds of `fit` in knn_fast, and in the faster of scikit-learn's algorithms that suit the shape."""
    algorithms = ["kd_tree"] * (X.shape[1] <= 15) + ["brute"] * (len(X) <= 50_000)
    models = {name: LocalOutlierFactor(algorithm=name, n_jobs=-1) for name in algorithms}
    models["knn_fast"] = own_model = knn_fast.LocalOutlierFactor()
    timers = {name: partial(time_turn, partial(model.fit, X)) for name, model in models.items()}
    seconds = time_interleaved(timers, turn_count=2, exempt_names=["knn_fast"])
    expected = models[algorithms[0]].negative_outlier_factor_
    np.testing.assert_allclose(own_model.negative_outlier_factor_, expected, rtol=1e-5)
    return seconds.pop("knn_fast"), min(seconds.values())


def measure_workload(name: str, seed: int) -> dict[str, str]:
    workload, rng = WORKLOADS[name], np.random.default_rng(seed)
    X = rng.permutation(workload.generator(rng, *workload.shape)).astype(np.float64)
    X[rng.random(X.shape) < workload.missing_fraction] = np.nan
    own_seconds, baseline_seconds = time_imputers(X) if workload.missing_fraction else time_outlier_detectors(X)
    return {
        "workload": name,
        "rows": "{:,} x {}".format(*workload.shape),
        "missing": f"{workload.missing_fraction:.0%}" if workload.missing_fraction else "",
        "knn_fast": format_seconds(own_seconds),
        "scikit-learn": format_seconds(baseline_seconds),
        "ratio": format_ratio(baseline_seconds / own_seconds),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression over workload names")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    names = [name for name in WORKLOADS if re.search(arguments.pattern, name)]
    print(format_table([measure_workload(name, arguments.seed) for name in names]))
