"""Growing trees with LightGBM, and taking them out as tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastdg._shared._settings import setting
from fastdg.objectives import OBJECTIVES

DEPTH, MOST_ROUNDS, ROUNDS_A_LOOK = 8, 2000, 5
PATIENCE, LEAST_GAIN = 6, 1.5e-3  # looks; as a share of the held-out loss
SCALES = (1.0, 0.8, 0.6, 0.4)  # of the outputs; more trees may rank better in a new domain, and yet be too sure there
WIDE = 400  # columns, from which fewer bins and a smaller share of them serve as well


@dataclass(frozen=True, kw_only=True)
class ForestParts:
    trees: int | None = setting(None, "forest: rounds of boosting (default: while held-out domains gain)", at_least=1)
    tree_rate: float = setting(0.1, "forest: the weight of each new tree", search=(0.03, 0.15), log=True, above=0)
    leaves: int = setting(31, "forest: the most in a tree", search=(4, 96), log=True, at_least=2, at_most=256)
    leaf_rows: int = setting(20, "forest: the fewest rows in a leaf", search=(3, 100), log=True, at_least=1)
    column_share: float = setting(0.5, "forest: of the columns, for each tree", search=(0.15, 1), above=0, at_most=1)
    random_splits: bool = setting(False, "forest: draw each threshold at random", search=[False, True])


class Arrays(NamedTuple):
    x: np.ndarray
    targets: np.ndarray  # classes, or a column for each output with NaN where it is unknown


class Boosters:
    """One for all the classes, or one for each output of another objective."""

    def __init__(
        self, train: Arrays, held_out: Arrays | None, objective: str, outputs: int, parts: Any, seed: int
    ) -> None:
        import lightgbm

        goal, is_wide = OBJECTIVES[objective], train.x.shape[1] > WIDE
        settings = {
            "objective": "l2" if goal.has_units else "binary",
            "learning_rate": parts.tree_rate,
            "num_leaves": parts.leaves,
            "max_depth": DEPTH,
            "min_data_in_leaf": max(1, min(parts.leaf_rows, len(train.x) // 20)),
            "feature_fraction": parts.column_share * (0.4 if is_wide else 1) if train.x.shape[1] > 4 else 1,
            "bagging_fraction": 0.8 if len(train.x) > 50 else 1,
            "bagging_freq": 1,
            "lambda_l2": 5,
            "extra_trees": parts.random_splits,
            "max_bin": 31 if is_wide else 127,
            "use_missing": False,
            "seed": seed % 2**31,
            "deterministic": True,
            "force_col_wise": True,
            "num_threads": torch.get_num_threads(),
            "metric": "None",
            "verbosity": -1,
        }
        if goal.has_classes and outputs > 2:
            settings |= {"objective": "multiclass", "num_class": outputs}

        def data(rows: Arrays, output: int, reference: Any = None) -> Any:
            targets = rows.targets.reshape(len(rows.x), -1)[:, output]
            known = ~np.isnan(targets) if goal.has_flags else None
            weights = None if known is None else known + 1e-12
            return lightgbm.Dataset(rows.x, np.nan_to_num(targets), reference, weights, params=settings)

        self.each, self.held_out, self.objective = [], held_out, goal
        for output in range(1 if goal.has_classes else outputs):
            self.each.append(booster := lightgbm.Booster(settings, own := data(train, output)))
            if held_out is not None:
                booster.add_valid(data(held_out, output, own), "held out")

    def grow(self, rounds: int) -> None:
        for booster in self.each * rounds:
            booster.update()

    def held_out_losses(self, centre: Tensor) -> Tensor:
        """For each of `SCALES`."""
        assert self.held_out is not None
        answers = []

        def keep(found: np.ndarray, _: Any) -> tuple[str, float, bool]:
            answers.append(torch.tensor(found))
            return "kept", 0.0, False

        for booster in self.each:
            booster.eval_valid(keep)  # Only so does it give the answers that it keeps up to date.
        outputs, targets = torch.column_stack(answers), torch.from_numpy(self.held_out.targets)
        outputs = self.objective.outputs_for(outputs, 1e-12)
        return torch.stack([self.objective.losses(centre.lerp(outputs, scale), targets).mean() for scale in SCALES])

    def tensors(self, rounds: int) -> tuple[Tensor, Tensor, Tensor]:
        """Of so many rounds, as `Trees` takes them. A booster that had nothing left to split has fewer."""
        forests = [_complete_trees(booster.model_to_string(rounds)) for booster in self.each]
        per_round, longest = self.each[0].num_model_per_iteration(), max(len(forest[0]) for forest in forests)
        columns, thresholds, leaves = (
            np.hstack([np.pad(one, ((0, longest - len(one)), (0, 0))).reshape(-1, per_round, 2**DEPTH) for one in part])
            for part in zip(*forests, strict=True)
        )
        depth = int(
            np.flatnonzero((np.isfinite(thresholds) & (thresholds != 0)).any((0, 1))).max(initial=0)
        ).bit_length()
        kept = columns[..., : 2**depth], thresholds[..., : 2**depth], leaves[..., :: 2 ** (DEPTH - depth)]
        first, second, third = (torch.from_numpy(np.ascontiguousarray(part)) for part in kept)
        return first, second, third


def best_rounds(folds: Sequence[Boosters], centre: Tensor, watch: Callable[[], object]) -> tuple[int, float]:
    """Grows all the folds in step, until their mean held-out loss stops falling. Also gives the best of `SCALES`."""
    best, least = (ROUNDS_A_LOOK, 1.0), float("inf")
    for rounds in range(ROUNDS_A_LOOK, MOST_ROUNDS + 1, ROUNDS_A_LOOK):
        watch()
        for fold in folds:
            fold.grow(ROUNDS_A_LOOK)
        loss, place = torch.stack([fold.held_out_losses(centre) for fold in folds]).mean(0).min(0)
        if loss < least * (1 - LEAST_GAIN):
            best, least = (rounds, SCALES[place]), float(loss)
        if rounds - best[0] >= PATIENCE * ROUNDS_A_LOOK:
            break
    return best


def _complete_trees(text: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """From LightGBM's text, where a negative child is a leaf. Above the last level, a leaf sends all rows left."""
    blocks = text.partition("end of trees")[0].split("\nTree=")[1:]
    columns, leaves = np.zeros((len(blocks), 2**DEPTH), np.int32), np.zeros((len(blocks), 2**DEPTH), np.float32)
    thresholds = np.full(columns.shape, np.inf)
    for tree, block in enumerate(blocks):
        lines = dict(line.split("=", 1) for line in block.splitlines() if "=" in line)
        values, features, splits, left, right = (
            np.array(lines.get(name, "").split(), float)
            for name in ("leaf_value", "split_feature", "threshold", "left_child", "right_child")
        )
        nodes = np.array([0 if len(features) else -1])
        for level in range(DEPTH):
            inner, children = np.flatnonzero(nodes >= 0), nodes.repeat(2)
            own = nodes[inner]
            columns[tree, 2**level + inner], thresholds[tree, 2**level + inner] = features[own], splits[own]
            children[2 * inner], children[2 * inner + 1] = left[own], right[own]
            nodes = children
        leaves[tree] = values[~nodes]
    nearest = thresholds.astype(np.float32)  # Rounded down, it parts float32 inputs exactly as LightGBM's does.
    return columns, np.where(nearest > thresholds, np.nextafter(nearest, np.float32(-np.inf)), nearest), leaves
