"""What a person should know of each of a table's columns: how it was read, its gaps, its shift, and any leak."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fastdg._shared._random import generator_for
from fastdg.data.dataset import DomainDataset, unlabelled
from fastdg.data.runtime import Runtime
from fastdg.encoding.column import ColumnEncoder
from fastdg.encoding.encoder import Context
from fastdg.encoding.kinds import Encoded
from fastdg.reading.table import Table
from fastdg.train.inference import infer
from fastdg.train.run import Run

MOST_ROWS, BINS = 20_000, 10
FEWEST = 20  # rows of a domain or of a table, for anything to be said of them
MOST_WEIGHED, WEIGHED_ON = 200, 400  # columns; rows
GIVEN_AWAY = 0.97  # of the labels' variance


def profile(task: Encoded) -> dict[str, dict[str, Any]]:
    """By header: `read_as`, the share of `gaps`, `shift`, the domains that it is `constant_in` and `empty_in`, and
    whether it `gives_label_away`. It is empty unless the inputs are a table's columns."""
    if not task.encoder.column_encoders():
        return {}
    train, parts = task.train, task.parts().values()
    order = torch.randperm(sum(map(len, parts)), generator=generator_for("profile"))[:MOST_ROWS]
    rows, domains = (
        torch.cat([getattr(part, key) for part in parts])[order].numpy() for key in ("positions", "domains")
    )
    labelled = train.subset(torch.randperm(len(train), generator=generator_for("profile"))[:MOST_ROWS])
    large, targets, result = np.flatnonzero(np.bincount(domains) >= FEWEST), _targets(labelled), {}
    for encoder in _of_single_columns(task):
        values = encoder.comparable(task.raw.train.x, Context(task.context.request))
        own, gaps = values[rows], np.isnan(values[rows])
        lows, highs = np.full((2, len(train.domain_names)), np.nan)
        np.fmin.at(lows, domains, own)
        np.fmax.at(highs, domains, own)
        constant, empty = large[(lows == highs)[large]], large[np.isnan(lows)[large]]
        is_rare = len(constant) + len(empty) <= max(1, len(large) // 4) < len(large)
        is_rare &= not gaps.all() and np.unique(own[~gaps], return_counts=True)[1].max() < 0.9 * (~gaps).sum()
        result[encoder.name] = {
            "read_as": task.columns[encoder.name],
            "gaps": float(gaps.mean()),
            "shift": _shift(own, domains, encoder.is_ordered),
            "constant_in": [train.domain_names[domain] for domain in constant if is_rare],
            "empty_in": [train.domain_names[domain] for domain in empty if is_rare],
            "gives_label_away": _gives_away(values[labelled.positions.numpy()], targets),
        }
    return {header: result[header] for header in task.columns if header in result}


def with_importance(columns: dict[str, dict[str, Any]], task: Encoded, run: Run) -> dict[str, dict[str, Any]]:
    """With each one's `weight`: its share in how far the outputs move when one column at a time is shuffled."""
    if not columns or len(columns) > MOST_WEIGHED:
        return columns
    rows = task.train.positions[torch.randperm(len(task.train), generator=generator_for("profile"))[:WEIGHED_ON]]
    x, places, start = torch.from_numpy(task.train.x[rows.numpy()]), {name: list[int]() for name in columns}, 0
    for encoder in task.encoder.column_encoders():
        for header in encoder.headers():
            places[header] += range(start, start + encoder.shape[0])
        start += encoder.shape[0]

    def outputs(inputs: torch.Tensor) -> torch.Tensor:
        found = torch.cat([*infer(run.model, unlabelled(inputs), Runtime(run.runtime.loader))]).cpu().double()
        return found.softmax(1) if task.train.goal.has_classes else found

    usual, moves = outputs(x), {}
    for header, own in places.items():
        shuffled = x.clone()
        shuffled[:, own] = x[:, own].roll(1, 0)
        moves[header] = float((outputs(shuffled) - usual).abs().mean())
    return {name: about | {"weight": moves[name] / (sum(moves.values()) or 1)} for name, about in columns.items()}


def profile_notes(columns: dict[str, dict[str, Any]]) -> list[str]:
    return [
        f"the column {header!r} is {state} throughout {', '.join(map(str, domains[:5]))}, and not elsewhere"
        for header, about in columns.items()
        for state in ("constant", "empty")
        if (domains := about[f"{state}_in"])
    ]


def leak_warnings(columns: dict[str, dict[str, Any]]) -> list[str]:
    return [
        f"the column {header!r} alone gives the label away; if it will not be known in use, give it to --ignore-columns"
        for header, about in columns.items()
        if about["gives_label_away"]
    ]


def profile_table(columns: dict[str, dict[str, Any]], roles: dict[str, str]) -> list[list[str]]:
    """With the columns that are no features too."""
    keys = ["gaps", "shift", "weight"] if any("weight" in one for one in columns.values()) else ["gaps", "shift"]
    figures = {name: [f"{about[key]:.0%}" for key in keys] for name, about in columns.items()}
    return [["column", "read as", *keys], *([k, v, *figures.get(k, [""] * len(keys))] for k, v in roles.items())]


def shift_between(task: Encoded, training: Table, new: Table) -> dict[str, float]:
    """By header, the share of the new rows that would have to change for the column to look as it did in training."""
    result, count = {}, min(len(training), max(len(new), 200))
    for encoder in _of_single_columns(task):
        ours = encoder.comparable(training, Context(task.context.request))[:count]
        values = np.concatenate([ours, encoder.comparable(new, Context(later=True))])
        order = torch.randperm(len(values), generator=generator_for("profile")).numpy()
        share, sides = len(new) / len(values), (order >= count).astype(np.int64)
        result[encoder.name] = min(1.0, _shift(values[order], sides, encoder.is_ordered) / (2 * share * (1 - share)))
    return result


def _of_single_columns(task: Encoded) -> list[ColumnEncoder]:
    return [one for one in task.encoder.column_encoders() if not one.joins_others]


def _shift(values: NDArray[np.float64], domains: NDArray[np.int64], ordered: bool) -> float:
    """The share of a domain's rows that would have to move for its histogram to be everyone's, beyond what chance
    gives."""
    known = values[~np.isnan(values)]
    if ordered and len(known):
        values = np.where(np.isnan(values), -1, np.sort(known)[:: 1 + len(known) // BINS].searchsorted(values))
    bins = np.minimum(np.unique(np.nan_to_num(values, nan=-1), return_inverse=True)[1], 200)

    def distance(groups: NDArray[np.int64]) -> float:
        width = bins.max() + 1
        counts = np.bincount(groups * width + bins, minlength=(groups.max() + 1) * width).reshape(-1, width)
        return float(np.abs(counts - np.outer(counts.sum(1), counts.sum(0)) / len(bins)).sum() / 2 / len(bins))

    return max(0.0, distance(domains) - distance(np.roll(domains, 1)))  # The rows are in random order.


def _targets(data: DomainDataset) -> NDArray[np.float64]:
    labels = data.goal.ideal_answers(data.labels, min(len(data.classes), 64))
    return (labels - labels.nanmean(0)).nan_to_num().numpy()


def _gives_away(values: NDArray[np.float64], targets: NDArray[Any]) -> bool:
    """Whether rows that are next to each other in it nearly always have the same label."""
    if len(values) < FEWEST or not (variance := targets.var(0).sum()):
        return False
    order = values.argsort(kind="stable")
    steps = np.square(np.diff(targets[order], axis=0)).sum(1)
    if len(np.unique(values)) <= len(values) / 4:  # Its values need have no order.
        steps = steps[~(np.diff(np.nan_to_num(values[order], nan=np.inf).clip(max=1e300)) > 0)]
    return bool(1 - steps.mean() / (2 * variance) >= GIVEN_AWAY)
