"""Guess from their names which of a program's metrics is the objective, and whether lower or higher is better."""

import math
import re
from dataclasses import replace
from typing import Literal

from tunekit.importers.command.observation import Series

_VALIDATION = {"val", "valid", "validation", "validate", "eval", "evaluation", "dev", "cv", "holdout", "oob"}
_TEST = {"test", "testing"}
_RETURNS = {"reward", "rewards", "rew", "return", "returns"}
_ACCURACIES = {"acc", "accuracy", "top1", "acc1", "prec", "f1", "auc", "auroc", "map", "iou", "miou", "dice"}
_QUALITIES = {"bleu", "rouge", "rougel", "psnr", "ssim", "ndcg", "mrr", "score", "r2", "correlation", "spearmanr"}
_HIGHER_IS_BETTER = _ACCURACIES | _QUALITIES | _RETURNS
_ERRORS = {"error", "err", "merror", "rmse", "mse", "mae", "mape", "l1", "l2", "wer", "cer"}
_LOSSES = {"loss", "losses", "logloss", "mlogloss", "ppl", "perplexity", "nll", "bpc", "ce"}
_NO_SCORES = {"best", "max", "min", "std", "time", "runtime", "second", "lr", "length", "len", "top5", "acc5", "5"}
_NO_SCORES |= {"scale", "weight", "coef", "threshold", "hparams", "hp", "gap", "diff", "delta"}


def in_lower_case(name: str) -> str:
    """Return the name in lower case, with a space between the words of one like `valAcc`. `mIoU` stays one word."""
    return re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name).lower()


def _words_of(name: str) -> set[str]:
    return set(re.findall(r"[a-z]+\d*|\d+", in_lower_case(name)))


def mode_of(name: str) -> Literal["min", "max"] | None:
    """Return which way a metric of this name is better, or `None` if it does not sound like a score."""
    words = _words_of(name)
    if words & _NO_SCORES:
        return None
    if words & (_ERRORS | _LOSSES):
        return "max" if "neg" in words else "min"  # scikit-learn negates its errors, and names them so.
    return "max" if words & _HIGHER_IS_BETTER else None


def is_held_out(name: str) -> bool:
    """Tell whether the name speaks of data that is not trained on."""
    return bool({word.rstrip("0123456789") for word in _words_of(name)} & (_VALIDATION | _TEST))


def is_a_return(name: str) -> bool:
    return bool(_words_of(name) & _RETURNS) and mode_of(name) == "max"


def is_fit_to_rank_by(series: Series) -> bool:
    """Tell whether a search can go by this metric. By the training loss, it would reward overfitting."""
    if mode_of(series.name) is None:
        return False
    is_of_a_held_out_log = is_held_out(series.title) and not _names_the_training(series.name)
    return is_held_out(series.name) or is_of_a_held_out_log or is_a_return(series.name)


def _names_the_training(name: str) -> bool:
    return any(word.startswith("train") for word in _words_of(name))


def likeliest_first(all_series: list[Series]) -> list[Series]:
    """Return the series that sound like scores, with the likeliest objective first."""
    scores = [series for series in all_series if mode_of(series.name) and _has_a_real_value(series)]
    marked = (replace(each, is_of_batches=True) if _has_a_rarer_twin(each, scores) else each for each in scores)
    return sorted(marked, key=_unlikeliness)


def _has_a_rarer_twin(series: Series, scores: list[Series]) -> bool:
    """Tell whether the same score is shown far less often elsewhere. This one is then likely that of single batches."""
    if all("epoch" in row for row in series.rows):
        return False
    twins = (other for other in scores if _meaning_of(other.name) == _meaning_of(series.name))
    return any(2 <= len(twin.rows) <= len(series.rows) / 2 for twin in twins)


def _meaning_of(name: str) -> set[str]:
    """Return the words of a name, so that `accuracy/valid` has the same as `val_accuracy`."""
    return {"validation" if word in _VALIDATION else word for word in _words_of(name)}


def _has_a_real_value(series: Series) -> bool:
    """Tell whether it has ever been more than a placeholder, such as 0 or infinity."""
    return any(math.isfinite(row[series.name]) and row[series.name] != 0 for row in series.rows)


def _unlikeliness(series: Series) -> tuple[bool, ...]:
    """Return what speaks against a series, the weightiest first."""
    words = {word.rstrip("0123456789") for word in _words_of(series.name)}
    return (
        not is_fit_to_rank_by(series),
        series.is_of_batches or "step" in words,
        _names_the_training(series.name if is_held_out(series.name) else series.title),
        bool(words & _TEST) and not words & _VALIDATION,  # The test set is best kept for the end.
        len(series.rows) == 1,  # Without a curve, no trial can be pruned.
        series.source == "output",  # A log has exact values, and says what they are.
        bool(words & _LOSSES),  # A loss often stands in for the metric that is really wanted.
        series.source not in ("csv", "jsonl"),  # A plain file is the quickest to read.
    )
