"""The named scorers. Each scores all candidates of a fold at once. Higher is better, as in scikit-learn."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np

from knn_fast._model_selection.fold_evaluation import Evaluation
from knn_fast._prediction import ClassTargets, RegressionTargets, Targets
from knn_fast._prediction.scores import compute_r2_from_errors, compute_weighted_mean
from knn_fast._typing import Float64Array, Int64Array

JACKKNIFE_BLOCK_COUNT = 10


@dataclass(frozen=True, slots=True)
class Scorer[TargetsT: Targets]:
    score_func: Callable[[Evaluation[TargetsT], Float64Array], Float64Array]
    """Maps an evaluation and the weights of its test rows to the score of each candidate."""
    is_per_row: bool = False
    """Whether `score_func` returns an array of shape (rows, candidates), whose weighted mean is the score."""
    reads_all_classes: bool = False
    """Whether `score_func` reads the probability of each of any number of classes."""

    def compute_scores(self, evaluation: Evaluation[TargetsT], weights: Float64Array | None = None) -> Float64Array:
        if weights is None:
            weights = _get_score_weights(evaluation)
        scores = self.score_func(evaluation, weights)
        return compute_weighted_mean(scores, weights) if self.is_per_row else scores

    def compute_std(self, evaluation: Evaluation[TargetsT], group_indices: Int64Array | None) -> Float64Array:
        """Return the standard deviation between the groups of a pooled score. None makes each row a group."""
        weights = _get_score_weights(evaluation)
        if group_indices is None:
            if self.is_per_row:
                scores = self.score_func(evaluation, weights)
                deviations = scores - compute_weighted_mean(scores, weights)
                return np.sqrt(compute_weighted_mean(deviations**2, weights))
            group_indices = np.arange(len(weights))
        # The score may be undefined for one group. A jackknife that deletes blocks of groups estimates its standard
        # error, which is the standard deviation divided by sqrt(group_count).
        has_weight = np.bincount(group_indices, weights) > 0
        group_count = int(has_weight.sum())
        block_count = min(JACKKNIFE_BLOCK_COUNT, group_count)
        block_by_group = np.zeros(len(has_weight), np.intp)
        block_by_group[has_weight] = np.random.default_rng(0).permutation(group_count) % block_count
        block_indices = block_by_group[group_indices]
        replicates = [self.compute_scores(evaluation, weights * (block_indices != i)) for i in range(block_count)]
        return np.asarray(np.sqrt((block_count - 1) * group_count * np.var(replicates, axis=0)))


def _get_score_weights[TargetsT: Targets](evaluation: Evaluation[TargetsT]) -> Float64Array:
    weights = evaluation.score_weights
    if weights is None:
        return np.ones(evaluation.y_true.row_count)
    if not weights.any():
        raise ValueError("All test rows of a fold have a sample_weight of zero, so its score is undefined.")
    return weights


def _compute_errors(evaluation: Evaluation[RegressionTargets]) -> Float64Array:
    """Return a new array of shape (rows, candidates, outputs)."""
    return np.asarray(evaluation.predict_means() - evaluation.y_true.values[:, None])


def compute_squared_errors(evaluation: Evaluation[RegressionTargets]) -> Float64Array:
    errors = _compute_errors(evaluation)
    return np.asarray(np.square(errors, out=errors))


def _score_r2(evaluation: Evaluation[RegressionTargets], weights: Float64Array) -> Float64Array:
    return compute_r2_from_errors(compute_squared_errors(evaluation), evaluation.y_true.values, weights)


def _score_squared_error(evaluation: Evaluation[RegressionTargets], weights: Float64Array) -> Float64Array:
    return np.asarray(-compute_squared_errors(evaluation).mean(axis=2))


def _score_absolute_error(evaluation: Evaluation[RegressionTargets], weights: Float64Array) -> Float64Array:
    return np.asarray(-np.abs(_compute_errors(evaluation)).mean(axis=2))


def _score_rmse(evaluation: Evaluation[RegressionTargets], weights: Float64Array) -> Float64Array:
    mean_squared_errors = compute_weighted_mean(compute_squared_errors(evaluation), weights)
    return np.asarray(-np.sqrt(mean_squared_errors).mean(axis=1))


def _score_accuracy(evaluation: Evaluation[ClassTargets], weights: Float64Array) -> Float64Array:
    is_correct = np.atleast_3d(evaluation.predict_codes()) == evaluation.y_true.codes[:, None]
    return np.asarray(is_correct.all(axis=2), np.float64)


@dataclass(frozen=True, slots=True)
class _ClassTotals:
    """Sums of row weights by class. `support` has shape (classes,), and the others (candidates, classes)."""

    support: Float64Array
    predicted: Float64Array
    true_positives: Float64Array


def _compute_class_totals(evaluation: Evaluation[ClassTargets], weights: Float64Array) -> _ClassTotals:
    true_codes = evaluation.y_true.codes[:, 0]
    codes_by_candidate = evaluation.predict_codes().T
    sum_by_class = partial(np.bincount, minlength=len(evaluation.y_true.classes[0]))
    return _ClassTotals(
        support=np.asarray(sum_by_class(true_codes, weights), np.float64),
        predicted=np.array([sum_by_class(codes, weights) for codes in codes_by_candidate]),
        true_positives=np.array(
            [sum_by_class(true_codes, weights * (codes == true_codes)) for codes in codes_by_candidate]
        ),
    )


def _score_balanced_accuracy(evaluation: Evaluation[ClassTargets], weights: Float64Array) -> Float64Array:
    totals = _compute_class_totals(evaluation, weights)
    has_support = totals.support > 0
    recalls = totals.true_positives[:, has_support] / totals.support[has_support]
    return np.asarray(recalls.mean(axis=1))


def _score_f1(
    average: Literal["binary", "macro", "weighted"], evaluation: Evaluation[ClassTargets], weights: Float64Array
) -> Float64Array:
    totals = _compute_class_totals(evaluation, weights)
    denominators = totals.support + totals.predicted
    is_present = denominators > 0
    class_scores = np.divide(2 * totals.true_positives, denominators, np.zeros_like(denominators), where=is_present)
    if average == "macro":
        return np.asarray(class_scores.sum(axis=1) / is_present.sum(axis=1))
    if average == "weighted":
        return np.asarray((class_scores * totals.support).sum(axis=1) / totals.support.sum())
    return np.asarray(class_scores[:, _get_positive_code(evaluation.y_true)])


def _get_positive_code(targets: ClassTargets) -> int:
    """The positive class is the label 1, or else the larger label."""
    return 0 if targets.classes[0][0] == 1 else 1


def _score_roc_auc(evaluation: Evaluation[ClassTargets], weights: Float64Array) -> Float64Array:
    """Return the normalized Mann-Whitney U statistic of the larger label's probability. A tie counts as one half."""
    positive_weights = weights * evaluation.y_true.codes[:, 0]
    negative_weights = weights - positive_weights
    u_statistics = []
    for proba in evaluation.predict_proba()[:, :, 1].T:
        ranks = np.unique_inverse(proba).inverse_indices
        negatives_at_rank = np.bincount(ranks, negative_weights)
        negatives_below_rank = negatives_at_rank.cumsum() - negatives_at_rank / 2
        u_statistics.append((np.bincount(ranks, positive_weights) * negatives_below_rank).sum())
    pair_weight = positive_weights.sum() * negative_weights.sum()
    return np.asarray(np.array(u_statistics) / (pair_weight or np.nan))


def _score_average_precision(evaluation: Evaluation[ClassTargets], weights: Float64Array) -> Float64Array:
    """Return the mean over the positive rows of the precision with the row's probability as the threshold."""
    positive_code = _get_positive_code(evaluation.y_true)
    positive_weights = weights * (evaluation.y_true.codes[:, 0] == positive_code)
    precision_sums = []
    for proba in evaluation.predict_proba()[:, :, positive_code].T:
        ranks = np.unique_inverse(-proba).inverse_indices
        positives_at_rank = np.bincount(ranks, positive_weights)
        has_positives = positives_at_rank > 0
        precisions = positives_at_rank.cumsum()[has_positives] / np.bincount(ranks, weights).cumsum()[has_positives]
        precision_sums.append((precisions * positives_at_rank[has_positives]).sum())
    return np.asarray(np.array(precision_sums) / (positive_weights.sum() or np.nan))


def compute_brier_losses(evaluation: Evaluation[ClassTargets]) -> Float64Array:
    """Return the squared errors of the probabilities, summed over classes and outputs, by row and candidate."""
    targets = evaluation.y_true
    class_offsets = np.cumsum([0, *map(len, targets.classes)])
    indicators = np.zeros((targets.row_count, class_offsets[-1]))
    np.put_along_axis(indicators, targets.codes + class_offsets[:-1], 1, axis=1)
    errors = evaluation.predict_proba() - indicators[:, None]
    return np.asarray(np.einsum("ijk,ijk->ij", errors, errors))


def _score_brier(evaluation: Evaluation[ClassTargets], weights: Float64Array) -> Float64Array:
    """With two classes only one is counted, as in scikit-learn."""
    return -compute_brier_losses(evaluation) / (2 if len(evaluation.y_true.classes[0]) == 2 else 1)


def _score_log_likelihood(evaluation: Evaluation[ClassTargets], weights: Float64Array) -> Float64Array:
    epsilon = np.finfo(np.float64).eps
    return np.asarray(np.log(evaluation.predict_true_class_proba().clip(epsilon, 1 - epsilon)))


REGRESSION_SCORERS: dict[str, Scorer[RegressionTargets]] = {
    "r2": Scorer(_score_r2),
    "neg_mean_squared_error": Scorer(_score_squared_error, is_per_row=True),
    "neg_root_mean_squared_error": Scorer(_score_rmse),
    "neg_mean_absolute_error": Scorer(_score_absolute_error, is_per_row=True),
}
CLASSIFICATION_SCORERS: dict[str, Scorer[ClassTargets]] = {
    "accuracy": Scorer(_score_accuracy, is_per_row=True),
    "average_precision": Scorer(_score_average_precision),
    "balanced_accuracy": Scorer(_score_balanced_accuracy),
    "f1": Scorer(partial(_score_f1, "binary")),
    "f1_macro": Scorer(partial(_score_f1, "macro")),
    "f1_weighted": Scorer(partial(_score_f1, "weighted")),
    "neg_brier_score": Scorer(_score_brier, is_per_row=True, reads_all_classes=True),
    "neg_log_loss": Scorer(_score_log_likelihood, is_per_row=True),
    "roc_auc": Scorer(_score_roc_auc),
}


def resolve_scorer(scoring: object, targets: Targets) -> Scorer[Any] | None:
    """Validate `scoring` against `targets`. Return the scorer that it names, or None if it is a callable."""
    if callable(scoring):
        if inspect.isfunction(scoring) and next(iter(inspect.signature(scoring).parameters), None) == "y_true":
            raise ValueError(
                f"scoring must be a scorer, not a metric. Use sklearn.metrics.make_scorer({scoring.__name__})."
            )
        return None
    scorers = CLASSIFICATION_SCORERS if isinstance(targets, ClassTargets) else REGRESSION_SCORERS
    if not isinstance(scoring, str) or scoring not in scorers:
        raise ValueError(
            f"scoring must be one of {list(scorers)} or a callable such as sklearn.metrics.get_scorer(name), "
            f"not {scoring!r}."
        )
    if isinstance(targets, ClassTargets) and scoring != "accuracy":
        if not targets.is_single_output:
            raise ValueError(
                f"scoring={scoring!r} requires one output, but y has {targets.output_count}. Use a callable."
            )
        class_count = len(targets.classes[0])
        if scoring in ("average_precision", "f1", "roc_auc") and class_count != 2:
            raise ValueError(f"scoring={scoring!r} requires two classes, but y has {class_count}.")
    return scorers[scoring]
