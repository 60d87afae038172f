"""Time and peak memory of ``knn-fast predict`` on long files: python -m bench.command_line

The baseline is the library's `predict` on rows in memory, plus pyarrow's read and write of the same files.
The command's time is that of its whole process, including start-up and loading the model.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
from pyarrow import csv, parquet

import knn_fast

from .formatting import format_ratio, format_seconds, format_table
from .timing import time_call

TRAINING_ROW_COUNT = 100_000


def make_table(rng, row_count: int, is_mixed: bool) -> pa.Table:
    a, b, c = rng.random((3, row_count))
    columns = {"a": a.round(6), "b": b.round(6), "c": (c * 1000).round(3)}
    if is_mixed:
        columns["region"] = pa.array(["north", "south", "east", "west"]).take(rng.integers(0, 4, row_count))
    return pa.table(columns)


def write_table(table: pa.Table, path: Path) -> None:
    with pa.output_stream(path) as stream:
        (parquet.write_table if path.suffix == ".parquet" else csv.write_csv)(table, stream)


def read_table(path: Path) -> pa.Table:
    return (parquet.read_table if path.suffix == ".parquet" else csv.read_csv)(path)


def run_command(*arguments) -> int:
    """Run knn-fast, and return its peak resident bytes."""
    peak_bytes = 0
    process = psutil.Popen([sys.executable, "-m", "knn_fast", *map(str, arguments)], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        peak_bytes = max(peak_bytes, process.memory_info().rss)
        time.sleep(0.005)
    if process.returncode:
        raise SystemExit(process.returncode)
    return peak_bytes


def measure_predict(directory: Path, table_kind: str, suffix: str, row_count: int) -> dict[str, str]:
    paths = {name: directory / f"{name}.{suffix}" for name in ("train", "input", "output", "baseline")}
    model_path, rng = directory / "model.knn", np.random.default_rng(0)
    train = make_table(rng, TRAINING_ROW_COUNT, table_kind == "mixed")
    signal = train["a"].to_numpy() + train["b"].to_numpy() + rng.random(TRAINING_ROW_COUNT)
    write_table(train.append_column("y", pa.array(np.where(signal > 1.5, "high", "low"))), paths["train"])
    write_table(make_table(rng, row_count, table_kind == "mixed"), paths["input"])
    run_command("fit", paths["train"], "--target", "y", "-k", 10, "-o", model_path)
    seconds, peak_bytes = time_call(lambda: run_command("predict", model_path, paths["input"], "-o", paths["output"]))

    model = knn_fast.load(model_path)
    read_seconds, queries = time_call(lambda: read_table(paths["input"]))
    predict_seconds, labels = time_call(lambda: model.predict(queries))
    predictions = pa.table({"prediction": labels})
    write_seconds, _ = time_call(lambda: write_table(predictions, paths["baseline"]))
    np.testing.assert_array_equal(read_table(paths["output"])["prediction"].to_numpy(), labels)
    return {
        "file": f"{table_kind}, {suffix}",
        "rows": f"{row_count:,}",
        "command": format_seconds(seconds),
        "library's predict": format_seconds(predict_seconds),
        "pyarrow's read and write": format_seconds(read_seconds + write_seconds),
        "ratio": format_ratio(seconds / (read_seconds + predict_seconds + write_seconds), 2),
        "peak memory": f"{peak_bytes / 1e6:.0f} MB",
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.command_line", description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--tables", nargs="+", choices=["numbers", "mixed"], default=["numbers", "mixed"])
    parser.add_argument("--formats", nargs="+", choices=["csv", "csv.gz", "parquet"], default=["csv", "parquet"])
    arguments = parser.parse_args()
    rows = []
    for table_kind, suffix, row_count in itertools.product(arguments.tables, arguments.formats, arguments.rows):
        with tempfile.TemporaryDirectory() as directory:
            rows.append(measure_predict(Path(directory), table_kind, suffix, row_count))
    print(format_table(rows))


if __name__ == "__main__":
    main()
