"""The speed report: a table for each suite, and a chart."""

import platform
from collections.abc import Iterable
from statistics import geometric_mean

from cpuinfo import get_cpu_info
lazy from matplotlib.figure import Figure

from knn_fast._kernels import ACTIVE_VARIANT

from .baselines import BASELINES
from .case import THREAD_COUNT
from .formatting import format_ratio, format_seconds, format_table
from .speed import KNN_FAST, REFERENCE, Measurement
from .workloads import ALGORITHMS

MAX_PLANNER_REGRET = 1.25


def find_fastest(measurement: Measurement, names: Iterable[str]) -> str | None:
    return min(measurement.seconds.keys() & names, key=measurement.seconds.get, default=None)


def compute_speedup(measurement: Measurement, names: Iterable[str] = BASELINES) -> float | None:
    """Return the time of the fastest of `names` over knn_fast's."""
    fastest = find_fastest(measurement, names)
    return None if fastest is None else measurement.seconds[fastest] / measurement.seconds[KNN_FAST]


def compute_planner_regret(measurement: Measurement) -> float | None:
    """Return the time of algorithm="auto" over that of the fastest forced algorithm."""
    speedup = compute_speedup(measurement, ALGORITHMS)
    return None if speedup is None else 1 / speedup


def format_measurement(measurement: Measurement, control: Measurement | None, has_details: bool) -> dict[str, str]:
    workload, seconds = measurement.workload, measurement.seconds
    baseline = find_fastest(measurement, BASELINES)
    speedup = compute_speedup(measurement)
    row = {
        "workload": workload.title,
        KNN_FAST: format_seconds(seconds[KNN_FAST]),
        "fastest baseline": baseline or "",
        "its time": format_seconds(seconds.get(baseline)),
        "ratio": format_ratio(speedup),
        "reference over knn_fast": format_ratio(compute_speedup(measurement, [REFERENCE]), 2),
        "time over control": format_ratio(control and seconds[KNN_FAST] / control.seconds[KNN_FAST], 2),
        "auto over best": format_ratio(compute_planner_regret(measurement), 2),
    }
    if has_details:
        row["target"] = ""
        if speedup and workload.target:
            row["target"] = f"{workload.target:g}x" if speedup >= workload.target else f"{workload.target:g}x missed"
        row["algorithm"] = measurement.algorithm
        row["fit"] = f"{measurement.fit_fraction:.0%}"
        row["accuracy"] = "" if measurement.accuracy is None else f"{measurement.accuracy:.2%}"
        others = sorted(seconds.keys() - {KNN_FAST, baseline}, key=seconds.get)
        row["others"] = "; ".join(f"{name} {format_seconds(seconds[name])}" for name in others)
    return row


def summarize_suite(measurements: list[Measurement]) -> str:
    lines = []
    if compared := list(filter(compute_speedup, measurements)):
        mean = geometric_mean(map(compute_speedup, compared))
        worst = min(compared, key=compute_speedup)
        lines.append(f"Geometric mean of {len(compared)}: {format_ratio(mean)}.")
        lines.append(f"Worst: {format_ratio(compute_speedup(worst))} ({worst.workload.title}).")
        for group in dict.fromkeys(filter(None, (measurement.workload.group for measurement in compared))):
            ratios = [compute_speedup(each) for each in compared if each.workload.group == group]
            lines.append(f"{group}: mean {format_ratio(geometric_mean(ratios))}, worst {format_ratio(min(ratios))}.")
    if ratios := [ratio for measurement in measurements if (ratio := compute_speedup(measurement, [REFERENCE]))]:
        lines.append(f"Reference over knn_fast: geometric mean {format_ratio(geometric_mean(ratios), 2)}.")
    if regrets := list(filter(None, map(compute_planner_regret, measurements))):
        excess_count = sum(regret > MAX_PLANNER_REGRET for regret in regrets)
        lines.append(
            f"`auto` over the best algorithm: geometric mean {format_ratio(geometric_mean(regrets), 2)}, worst "
            f"{format_ratio(max(regrets), 2)}, above {MAX_PLANNER_REGRET}x in {excess_count} of {len(regrets)}."
        )
    return "\n".join(lines)


def format_suites(measurements: dict[str, Measurement], has_details: bool) -> list[str]:
    suites: dict[str, list[Measurement]] = {}
    for name, measurement in measurements.items():
        suites.setdefault(name.partition("/")[0], []).append(measurement)
    sections = []
    for suite, members in suites.items():
        rows = [format_measurement(each, measurements.get(each.workload.control), has_details) for each in members]
        sections += [f"## {suite}", format_table(rows), summarize_suite(members)]
    return [section for section in sections if section]


def describe_machine() -> str:
    processor = get_cpu_info().get("brand_raw", "unknown processor")
    return f"{processor}, {THREAD_COUNT} cores, {ACTIVE_VARIANT} kernels, {platform.system()} {platform.machine()}"


def plot_ratios(measurements: Iterable[Measurement], path: str) -> None:
    measurements = sorted(filter(compute_speedup, measurements), key=compute_speedup)
    ratios = [compute_speedup(measurement) for measurement in measurements]
    titles = [measurement.workload.title for measurement in measurements]
    labels = [f"{format_ratio(compute_speedup(each))} {find_fastest(each, BASELINES)}" for each in measurements]
    figure = Figure(figsize=(10, 1.3 + 0.27 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(titles, [ratio - 1 for ratio in ratios], 0.7, left=1)  # from 1x, so that a loss points left
    axes.bar_label(bars, labels, padding=4, size=8)
    axes.set_xscale("log")
    ticks = [0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.set(xlim=(min(1, *ratios), max(ratios) * 7), ylim=(-0.7, len(ratios) - 0.3))
    axes.set_xlabel(f"fastest baseline's time over knn_fast's, fit + query\n{describe_machine()}")
    axes.tick_params(axis="y", labelsize=9, length=0)
    axes.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, bbox_inches="tight")
