"""A trained run's scores, as `results.json` has them."""

from collections.abc import Callable
from typing import Any

from fastdg._shared import _backends
from fastdg.data.dataset import DomainDataset
from fastdg.train.evaluation import Observed, constant_guess, fixed_sample
from fastdg.train.run import Run


def observed_splits(
    run: Run, observe: Callable[[DomainDataset], Observed], test: DomainDataset | None = None
) -> dict[str, Observed]:
    """A large training set is scored on a sample: a whole pass would cost a third of an epoch."""
    parts = {"train": run.data.subset(fixed_sample(run.data)), "val": run.val, "test": test}
    with run.timing.of("evaluation"):
        return {name: observe(part) for name, part in parts.items() if part}


def results_of(run: Run, observed: dict[str, Observed], of_training: dict[str, Any]) -> dict[str, Any]:
    with run.timing.of("evaluation"):
        splits = {name: observed[name].scores() if name in observed else None for name in ("train", "val", "test")}
        measures = run.ranks.on_first(lambda: {name: seen.measures() for name, seen in observed.items()})
    headline = dict.fromkeys(["accuracy", run.selection.usual, run.selection.select])
    return {
        "config": run.config,
        "digests": run.digests,
        "classes": run.model.classes,
        "backends": dict(_backends.used),
        "kernel_checks": run.kernel_checks,
        **{f"{name}_{key}": scores and scores.get(key) for key in headline for name, scores in splits.items()},
        "worst_group_accuracy": splits["test"] and splits["test"].get("worst_group_accuracy"),
        **of_training,
        "splits": splits,
        "constant_guess": {name: constant_guess(run.data, seen.data) for name, seen in observed.items()},
        "measures": measures,
        "training_samples": len(run.data),
        "timing": run.timing.so_far(),
    }
