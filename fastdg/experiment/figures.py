"""A metric's name and its values, as people read them."""

import math
from collections.abc import Callable

from fastdg.objectives import LIMITS, metric_behind

NAMES = {"auroc": "AUROC", "rmse": "RMSE", "mae": "MAE", "r2": "R²", "f1": "F1", "pearson": "correlation"}


def in_digits(value: float, digits: int = 4) -> str:
    """To so many significant ones, or to the unit, and never in scientific notation."""
    if not value or not math.isfinite(value):
        return f"{value:g}"
    places = max(0, digits - 1 - math.floor(math.log10(abs(value))))
    return f"{value:.{places}f}".rstrip("0").rstrip(".") if places else f"{value:.0f}"


def in_percent(metric: str) -> bool:
    return metric_behind(metric) not in LIMITS


def figure(value: float | None, metric: str, unit: str = "%") -> str:
    """One that the data cannot support is a dash."""
    if value is None:
        return "-"
    return f"{100 * value:.1f}{unit}" if in_percent(metric) else in_digits(value)


def signed(value: float, metric: str) -> str:
    return f"{100 * value:+.1f}" if in_percent(metric) else "+" * (value >= 0) + in_digits(value, 3)


def title_of(metric: str) -> str:
    return " ".join(NAMES.get(word, word) for word in metric.replace("worst_", "worst-").split("_"))


def written(value: float | None, name: str) -> str:
    """Of any key of a record or of the results. Only accuracies and the shares of matches are in percent."""
    if value is None:
        return "-"
    return f"{value:.1%}" if name.endswith(("accuracy", "overlap", "recall")) else in_digits(value)


def beside_the_guess(guess: float | None, metric: str, form: Callable[[float, str], str] = written) -> str:
    """`form` is that of the score which it follows."""
    return "" if guess is None else f" (a constant guess: {form(guess, metric)})"
