"""Time knn_fast against its baselines, validate its results, and print the ratios.

A workload is named suite/workload. The suites:

  headline       the main workloads (the default)
  random         40 shapes drawn from --seed
  regimes        wide rows, small integer tables, few centers, large k, far queries and n-grams
  pathological   outliers, offsets, duplicates and the like, against Gaussian data
  metrics        the other metrics, against scikit-learn
  scaling        ten times the rows
"""

import argparse
import re
import sys
from contextlib import closing
from pathlib import Path

from . import report
from .extreme_shapes import EXTREME_SHAPE_WORKLOADS
from .random_shapes import draw_random_workloads
from .real_data import MissingDatasetError
from .sparse_text import SPARSE_TEXT_WORKLOADS
from .speed import Runner
from .timing import TURN_COUNT
from .wide_rows import WIDE_ROW_WORKLOADS
from .workloads import WORKLOADS

REGIME_WORKLOADS = WIDE_ROW_WORKLOADS | EXTREME_SHAPE_WORKLOADS | SPARSE_TEXT_WORKLOADS


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m bench", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("patterns", nargs="*", default=["^headline/"], help="regular expressions that select workloads by name")
    add("--seed", type=int, default=0, help="the seed of the random shapes")
    add("--list", action="store_true", help="print the workload names and exit")
    add("--baselines", default="", metavar="PATTERN", help="time only the baselines that match")
    add("--slow-baselines", action="store_true", help="also time the baselines that are slow by design")
    add("--algorithms", action="store_true", help="also time each forced algorithm against auto, where listed")
    add(
        "--python",
        nargs=2,
        action="append",
        default=[],
        metavar=("PATTERN", "INTERPRETER"),
        help="run the baselines that match under another interpreter",
    )
    add("--reference", metavar="INTERPRETER", help="also time the knn_fast that this interpreter has installed")
    add("--turns", type=int, default=TURN_COUNT, help="how often each implementation is timed")
    add("--details", action="store_true", help="add the target, the algorithm, the fit's fraction and all times")
    add("--markdown", metavar="FILE", help="also write the report to this file")
    add("--chart", metavar="FILE", help="plot the ratios, as .svg or .png")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    pattern = "|".join(arguments.patterns)
    regimes = {f"regimes/{name}": workload for name, workload in REGIME_WORKLOADS.items()}
    workloads = WORKLOADS | regimes | draw_random_workloads(arguments.seed)
    workloads = {name: workload for name, workload in workloads.items() if re.search(pattern, name)}
    if not arguments.algorithms:
        workloads = {name: workload._replace(forced_algorithms=()) for name, workload in workloads.items()}
    if not workloads:
        sys.exit(f"No workload matches {pattern!r}")
    if arguments.list:
        print("\n".join(f"{name:45} {workload.title}" for name, workload in workloads.items()))
        return

    measurements, notes = {}, []
    with closing(Runner(dict(arguments.python), arguments.reference, arguments.baselines, arguments.turns)) as runner:
        for name, workload in workloads.items():
            try:
                measurements[name] = runner.measure(workload, arguments.slow_baselines)
                row = report.format_measurement(measurements[name], None, has_details=False)
                print(*filter(None, row.values()), sep=" | ", file=sys.stderr)  # survives an interrupted run
            except MissingDatasetError as error:
                notes.append(f"Skipped {name}: {error}")
        notes.append(f"{report.describe_machine()}. {', '.join(runner.describe_environment())}.")
    if runner.missing_baselines:
        notes.append(f"Not installed, so ratios may be too high: {'; '.join(sorted(runner.missing_baselines))}.")

    text = "\n\n".join([*report.format_suites(measurements, arguments.details), *notes]) + "\n"
    print(text)
    if arguments.markdown:
        Path(arguments.markdown).write_text(text)
    if arguments.chart:
        report.plot_ratios(measurements.values(), arguments.chart)


if __name__ == "__main__":
    main()
