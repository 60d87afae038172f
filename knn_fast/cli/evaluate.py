"""``knn-fast evaluate``."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
lazy from matplotlib.figure import Figure

from knn_fast._estimators.access import get_fitted_state
from knn_fast._learning.feature_weights import learn_feature_weights
from knn_fast._model.state import FitParams, encode_training_data, get_input_weights
from knn_fast._model_selection.baseline import compute_baseline_score
from knn_fast._model_selection.estimators import KNeighborsClassifierCV
from knn_fast._optional import import_optional
from knn_fast._typing import Array
from knn_fast._utils.atomic_write import write_atomically
from knn_fast._utils.text import escape_unprintable
from knn_fast.cli.io.writer import validate_output
from knn_fast.cli.messages import print_report
from knn_fast.cli.model_options import TunedModel, cross_validate, describe_options, get_score_name
from knn_fast.cli.training_data import TrainingData, read_training_data

_MAX_CONFUSION_CLASSES = 12
_MAX_IMPORTANT_COLUMNS = 10
_PLOT_DPI = 150


def run_command(arguments: Namespace) -> None:
    figure = None if arguments.plot is None else _create_figure(arguments.plot, arguments.input)
    data = read_training_data(arguments)
    print_report(data.report)
    model = cross_validate(data, arguments, arguments.k)
    score_name, options = get_score_name(data, arguments), describe_options(model.best_estimator_.get_params())
    print_report(f"\nCross-validation: {_describe_validation(model, data, arguments)}\nWith {options}")
    print_report(_format_scores(model, score_name))
    baseline = "most frequent class" if data.task == "classification" else "mean"
    print_report(f"\nThe best {score_name}: {model.best_score_:.4f}")
    print_report(f"Always predicting the {baseline}: {_compute_baseline(model, data):.4f}")

    y_true, y_pred = _predict_held_out(model, data)
    print_report(f"\nAt k = {model.n_neighbors_}, each row predicted while it is held out")
    if isinstance(model, KNeighborsClassifierCV):
        print_report(_format_confusion(model.classes_, y_true, y_pred))
        print_report(f"\n{_format_recalls(model.classes_, y_true, y_pred)}")
    else:
        print_report(_format_errors(y_true.astype(np.float64), y_pred))
    if data.features.num_columns > 1:
        print_report(f"\n{_format_importances(model, data)}")
    if figure is not None:
        model.plot(figure.subplots())
        with write_atomically(arguments.plot) as temporary_path:
            figure.savefig(temporary_path, format=arguments.plot.suffix[1:].lower(), dpi=_PLOT_DPI)
        print_report(f"\nSaved {arguments.plot}")


def _create_figure(plot_path: Path, input_path: Path) -> Figure:
    """Return an empty figure, or raise before any work is done if it could not be saved."""
    validate_output(plot_path, input_path)
    import_optional("matplotlib.figure", "plot")
    figure = Figure(layout="constrained")
    if plot_path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise ValueError(f"Cannot infer the image format of {plot_path}. End its name in .png, .svg or .pdf.")
    return figure


def _describe_validation(model: TunedModel, data: TrainingData, arguments: Namespace) -> str:
    if arguments.folds:
        return f"{arguments.folds} folds{'' if data.groups is None else ' of whole groups'}"
    if data.groups is not None:
        return f"leave-one-group-out, over {model.n_splits_:,} groups"
    is_holdout = model.n_splits_ < get_fitted_state(model).index.eligible_count
    return f"a holdout sample of {model.n_splits_:,} rows" if is_holdout else "leave-one-out"


def _compute_baseline(model: TunedModel, data: TrainingData) -> float:
    state = get_fitted_state(model)
    assert state.targets is not None
    if isinstance(model.scoring, str):
        return compute_baseline_score(model.scoring, state.targets, None)
    return compute_baseline_score(
        "accuracy" if data.task == "classification" else "r2", state.targets, state.row_weights
    )


def _predict_held_out(model: TunedModel, data: TrainingData) -> tuple[Array, Array]:
    """Return the targets and the best candidate's predictions, by repeating its cross-validation.

    `model.predict(None)` would let a row's group and copies vote, under weights that were learned from its own target.
    """
    targets, predictions = [], []

    def record_predictions(estimator: TunedModel, X: object, y: Array) -> float:
        targets.append(y)
        predictions.append(estimator.predict(X))
        return 0.0

    params: dict[str, Any] = {**model.get_params(), **model.best_params_, "scoring": record_predictions}
    type(model)(**params).fit(data.features, data.target, groups=data.groups)
    return np.concatenate(targets), np.concatenate(predictions)


def _format_scores(model: TunedModel, score_name: str) -> str:
    """Return the score of each k, with the other parameters at their best values."""
    results = model.cv_results_
    standard_errors = results["std_test_score"] / np.sqrt(model.n_splits_)
    rows = [["k", score_name, "standard error", ""]]
    for index, params in enumerate(results["params"]):
        if params | {"n_neighbors": model.n_neighbors_} == model.best_params_:
            score, marker = results["mean_test_score"][index], "best" if index == model.best_index_ else ""
            rows.append([str(params["n_neighbors"]), f"{score:.4f}", f"{standard_errors[index]:.4f}", marker])
    return _format_table(rows)


def _format_recalls(classes: Array, y_true: Array, y_pred: Array) -> str:
    """Return the fraction of each class that is predicted correctly or, with many classes, the lowest fractions."""
    true_codes = classes.searchsorted(y_true)
    row_counts = np.bincount(true_codes)
    recalls = np.bincount(true_codes, y_true == y_pred) / row_counts
    is_truncated = len(classes) > _MAX_CONFUSION_CLASSES
    codes = np.argsort(recalls, stable=True)[:_MAX_CONFUSION_CLASSES] if is_truncated else np.arange(len(classes))
    rows = [[escape_unprintable(classes[code]), f"{row_counts[code]:,}", f"{recalls[code]:.4f}"] for code in codes]
    return _format_table([["class", "rows", "lowest recall" if is_truncated else "recall"], *rows])


def _format_importances(model: TunedModel, data: TrainingData) -> str:
    """Rank the columns by weights that are learned for standardized values, and so are comparable."""
    title = "The most important columns"
    weights = model.feature_weights_
    if model.best_params_.get("feature_weights") != "learn" or model.best_params_["scale"] != "standard":
        weights = _learn_column_weights(model, data)
        title += " (the scores above do not use these weights)"
    indices = np.argsort(-weights, stable=True)[:_MAX_IMPORTANT_COLUMNS]
    rows = [[escape_unprintable(data.features.column_names[index]), f"{weights[index]:.2f}"] for index in indices]
    return f"{title}\n{_format_table([['column', 'weight'], *rows])}"


def _learn_column_weights(model: TunedModel, data: TrainingData) -> Array:
    """Return the weights that tuning would have learned."""
    state = get_fitted_state(model)
    assert state.targets is not None
    encoded = encode_training_data(data.features, FitParams("manhattan", feature_weights="learn"), state.targets)
    weights = learn_feature_weights(
        encoded.encoder,
        encoded.rows,
        encoded.metric,
        state.targets,
        state.row_weights,
        model.n_jobs,
        group_ids=data.groups,
    )
    return get_input_weights(encoded.apply_feature_weights(weights).encoder)


def _format_confusion(classes: Array, y_true: Array, y_pred: Array) -> str:
    """Return the confusion matrix or, with many classes, its largest off-diagonal entries."""
    class_count = len(classes)
    names = list(map(escape_unprintable, classes))
    true_codes, predicted_codes = classes.searchsorted(y_true), classes.searchsorted(y_pred)
    pair_codes = true_codes * class_count + predicted_codes
    if class_count <= _MAX_CONFUSION_CLASSES:
        matrix = np.bincount(pair_codes, minlength=class_count**2).reshape(class_count, class_count)
        rows = [[name, *map(str, counts)] for name, counts in zip(names, matrix, strict=True)]
        return _format_table([["true \\ predicted", *names], *rows])
    error_codes, error_counts = np.unique(pair_codes[true_codes != predicted_codes], return_counts=True)
    rows = [["true", "predicted", "rows"]]
    for index in np.argsort(-error_counts, kind="stable")[:_MAX_CONFUSION_CLASSES]:
        true_code, predicted_code = divmod(error_codes[index], class_count)
        rows.append([names[true_code], names[predicted_code], str(error_counts[index])])
    return f"  {error_counts.sum():,} errors among {class_count:,} classes. The most frequent:\n{_format_table(rows)}"


def _format_errors(y_true: Array, y_pred: Array) -> str:
    errors = np.abs(y_pred - y_true)
    statistics = {
        "root mean squared error": np.sqrt(np.mean(errors**2)),
        "mean absolute error": errors.mean(),
        "median absolute error": np.median(errors),
        "largest error": errors.max(),
        "standard deviation of the target": y_true.std(),
    }
    return _format_table([[name, f"{value:.6g}"] for name, value in statistics.items()])


def _format_table(rows: Sequence[Sequence[str]]) -> str:
    """Align the first column to the left, and the others to the right."""
    first_width, *other_widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = (
        "  ".join(["", row[0].ljust(first_width), *map(str.rjust, row[1:], other_widths, strict=True)]) for row in rows
    )
    return "\n".join(line.rstrip() for line in lines)
