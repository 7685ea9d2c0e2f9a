"""A comparison's tables, from `compare.json`."""

from collections.abc import Mapping
from typing import Any

from fastdg.objectives import metric_behind
from fastdg.tuning.rules import LIMITS


def in_percent(metric: str) -> bool:
    return metric_behind(metric) not in LIMITS


def figure(value: float | None, metric: str, unit: str = "%") -> str:
    if value is None:
        return "-"
    return f"{100 * value:.1f}{unit}" if in_percent(metric) else f"{value:.4g}"


def signed(value: float, metric: str) -> str:
    return f"{100 * value:+.1f}" if in_percent(metric) else f"{value:+.3g}"


def as_flags(settings: Mapping[str, Any]) -> str:
    def flag(key: str, value: Any) -> str:
        name = key.partition(".")[2].replace("_", "-")
        return f"--{'no-' * (not value)}{name}" if isinstance(value, bool) else f"--{name} {value}"

    return " ".join(flag(key, value) for key, value in settings.items())
