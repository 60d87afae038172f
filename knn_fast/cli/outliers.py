"""``knn-fast outliers``."""

from argparse import Namespace

import pyarrow as pa

from knn_fast._estimators.outliers import LocalOutlierFactor
from knn_fast.cli.io.writer import validate_table_output, write_table
from knn_fast.cli.messages import format_count, print_report
from knn_fast.cli.training_data import read_feature_data

_OUTPUT_NAMES = ["outlier_factor", "is_outlier"]


def run_command(arguments: Namespace) -> None:
    validate_table_output(arguments.output, arguments.input)
    data = read_feature_data(arguments)
    kept_indices = data.reader.find_flag_columns(arguments.keep)
    kept_names = [data.reader.header[index] for index in kept_indices]
    if conflicts := [name for name in kept_names if name in _OUTPUT_NAMES]:
        raise ValueError(f"--keep {conflicts[0]} would give the output two columns of that name.")
    if arguments.k >= data.features.num_rows:
        other_rows = format_count(data.features.num_rows - 1, "row")
        raise ValueError(f"k is {arguments.k}, but only {other_rows} can be neighbors. Pass a smaller -k.")
    print_report(data.report)

    model = LocalOutlierFactor(
        arguments.k,
        metric=arguments.metric,
        contamination="auto" if arguments.contamination is None else arguments.contamination,
        missing=arguments.missing_rule,
        scale=None if arguments.scale == "none" else arguments.scale,
        n_jobs=arguments.jobs,
    )
    is_outlier = pa.array(model.fit_predict(data.features) == -1)
    factors = pa.array(-model.negative_outlier_factor_)
    columns = [*data.read_cells(kept_indices), data.align_values(factors), data.align_values(is_outlier)]
    write_table(pa.table(columns, kept_names + _OUTPUT_NAMES), arguments.output, escape_formulas=not arguments.raw)
    outliers = format_count(is_outlier.true_count, "outlier")
    print_report(f"Found {outliers} with a factor above {-model.offset_:.4g}, and wrote {arguments.output}")
