"""The plot of the cross-validation score against k."""

import numpy as np
lazy from matplotlib.axes import Axes

from knn_fast._model.state import resolve_n_neighbors
from knn_fast._model_selection.cv_results import CVResults
from knn_fast._model_selection.grid import Candidate
from knn_fast._optional import import_optional

MAX_LINEAR_K_RATIO = 30
"""The k axis is logarithmic if the ratio of the largest to the smallest k exceeds this."""
MAX_LABELED_CURVES = 6  # curves with lower scores are gray
MAX_BANDS = 2  # with more curves, only the best has a band
LEGEND_OFFSET_POINTS = 32


def plot_scores(
    axes: Axes | None, results: CVResults, *, best_index: int, split_count: int, row_count: int, score_name: str
) -> Axes:
    """Draw one curve for each combination of the parameters other than k. `row_count` resolves "sqrt"."""
    if axes is None:
        _, axes = import_optional("matplotlib.pyplot", "plot").subplots(layout="constrained")
    ticker = import_optional("matplotlib.ticker", "plot")
    k_values = np.array([resolve_n_neighbors(k, row_count) for k in results["param_n_neighbors"]])
    means = results["mean_test_score"]
    standard_errors = results["std_test_score"] / np.sqrt(split_count)

    curves = _group_by_curve(results["params"])
    ranked_labels = sorted(curves, key=lambda label: results["rank_test_score"][curves[label]].min())
    for label, candidate_indices in curves.items():
        indices = sorted(candidate_indices, key=k_values.__getitem__)
        if label not in ranked_labels[:MAX_LABELED_CURVES]:
            axes.plot(k_values[indices], means[indices], color="0.8", linewidth=0.8, zorder=1)
            continue
        (curve,) = axes.plot(k_values[indices], means[indices], marker=".", label=label or None)
        if len(curves) <= MAX_BANDS or best_index in indices:
            lower, upper = (means - standard_errors)[indices], (means + standard_errors)[indices]
            axes.fill_between(k_values[indices], lower, upper, color=curve.get_color(), alpha=0.15, linewidth=0)
    best_k, best_score = k_values[best_index], means[best_index]
    axes.plot(best_k, best_score, "ko", fillstyle="none", markersize=11, label=f"best: k = {best_k}, {best_score:.4g}")

    if k_values.max() > MAX_LINEAR_K_RATIO * k_values.min():
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(ticker.NullFormatter())
    else:
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    axes.set(xlabel="k (n_neighbors)", ylabel=f"{score_name} ± standard error")
    # Below the axis label, so that it covers no curve. The offset is in points, and so suits axes of any size.
    transforms = import_optional("matplotlib.transforms", "plot")
    below_label = transforms.offset_copy(axes.transAxes, axes.figure, y=-LEGEND_OFFSET_POINTS, units="points")
    axes.legend(
        loc="upper center", bbox_to_anchor=(0.5, 0), bbox_transform=below_label, frameon=False, fontsize="small"
    )
    return axes


def _group_by_curve(candidates: list[Candidate]) -> dict[str, list[int]]:
    """Map each curve's label, which names only the parameters that vary, to the indices of its candidates."""
    label_terms: list[list[str]] = [[] for _ in candidates]
    for name in candidates[0]:
        value_labels = _label_values([candidate[name] for candidate in candidates])
        if name != "n_neighbors" and len(set(value_labels)) > 1:
            for terms, value_label in zip(label_terms, value_labels, strict=True):
                terms.append(f"{name}={value_label}")
    curves: dict[str, list[int]] = {}
    for candidate_index, terms in enumerate(label_terms):
        curves.setdefault(", ".join(terms), []).append(candidate_index)
    return curves


def _label_values(values: list[object]) -> list[str]:
    """Functions and arrays are numbered, because all lambdas have the same name and an array is too long."""
    numbers: dict[str, int] = {}
    labels = []
    for value in values:
        number = numbers.setdefault(repr(value), len(numbers) + 1)
        if callable(value):
            labels.append(f"{getattr(value, '__name__', 'function')} ({number})")
        else:
            labels.append(str(value) if isinstance(value, str | int | None) else f"given ({number})")
    return labels
