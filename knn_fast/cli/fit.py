"""``knn-fast fit``."""

from argparse import Namespace
from typing import Any

from knn_fast._estimators.access import set_input_format
from knn_fast._estimators.classification import KNeighborsClassifier
from knn_fast._estimators.regression import KNeighborsRegressor
from knn_fast.cli.io.file_types import get_format_suffix
from knn_fast.cli.io.writer import validate_output
from knn_fast.cli.messages import print_report
from knn_fast.cli.model_options import cross_validate, describe_options, get_model_params, get_score_name, validate_k
from knn_fast.cli.training_data import read_training_data


def run_command(arguments: Namespace) -> None:
    validate_output(arguments.output, arguments.input)
    if get_format_suffix(arguments.output) in (".csv", ".tsv", ".parquet"):
        raise ValueError(f"{arguments.output} is named like a table, but fit writes a model. End its name in .knn.")
    is_cross_validated = arguments.k in (None, "cv")
    if not is_cross_validated and (arguments.scoring or arguments.groups):
        raise ValueError(f"--scoring and --groups apply to cross-validation, which -k {arguments.k} skips. Omit -k.")
    has_constraints = arguments.require_equal or arguments.require_different or arguments.require_earlier
    if is_cross_validated and (has_constraints or arguments.max_distance is not None):
        raise ValueError("Cross-validation does not support --max-distance or the --require flags. Pass -k N.")
    data = read_training_data(arguments)
    print_report(data.report)
    model: KNeighborsClassifier | KNeighborsRegressor
    if is_cross_validated:
        search = cross_validate(data, arguments, None)
        model = search.best_estimator_
        score_note = f" (the best {get_score_name(data, arguments)}: {search.best_score_:.4f})"
    else:
        validate_k(arguments.k, len(data.target))
        model_class = KNeighborsClassifier if data.task == "classification" else KNeighborsRegressor
        params: dict[str, Any] = {**get_model_params(data, arguments), **data.constraint_params}
        model = model_class(arguments.k, max_distance=arguments.max_distance, **params).fit(data.features, data.target)
        score_note = ""
    model.set_params(n_jobs=None, verbose=False)
    set_input_format(model, data.input_format.to_document())
    model.save(arguments.output)
    print_report(f"k = {model.n_neighbors_}{score_note}, {describe_options(model.get_params())}")
    print_report(f"Saved {arguments.output}")
