"""The two phases."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from fastdg import match_balanced, match_distance, match_infonce, match_nearest, match_objects, match_random, setting
from fastdg._shared._digest import digest
from fastdg._shared._errors import InputError
from fastdg.data.decoded import file_digest
from fastdg.data.sampling import Steps
from fastdg.matching.nearest import check_approximate
from fastdg.methods.matchdg.embedding import distances_from, embed
from fastdg.methods.matchdg.rows import WIDEST_ROW, MatchedDraw, base_columns, by_row, epoch_of_rows, match_measures
from fastdg.models import Outputs
from fastdg.outputs import MATCHES
from fastdg.train import Batch, Method, Stage

PENALTY, LARGEST_TERM = 0.1, 0.2  # The default weight, which is lowered on any step where the term would be larger.


class MatchDG(Method, flag="matchdg"):
    """Learns which samples show the same object in different domains, then trains the model to treat them alike.

    Phase 1 trains a copy of the featurizer contrastively, and re-matches as it goes. Phase 2 fixes the last table and
    trains the model from its initial weights. `random` and `objects` matching skip phase 1: they are the paper's
    RandMatch and PerfMatch. So does `matches`: a file of them, or integers `[rows, K]` that index the data
    which `fit` is given, with -1 for a gap. A batch's size counts matched rows.
    """

    matching: Literal["nearest", "random", "balanced", "objects"] = setting(
        "nearest", "how samples are matched across domains", search=["nearest", "random", "balanced"]
    )
    contrastive_epochs: int = setting(8, "epochs of phase 1", search=[0, 2, 8], at_least=0)
    contrastive_batch_size: int | None = setting(None, "rows in phase 1, if not as in phase 2", at_least=1)
    match_every: int = setting(2, "epochs between match updates in phase 1", at_least=1)
    tau: float = setting(0.05, "temperature of the contrastive loss", search=(0.02, 0.5), log=True, above=0)
    penalty: float | None = setting(
        None, "final weight of the matches' distance (default: by its size)", search=(1e-3, 1), log=True, at_least=0
    )
    penalty_on: Literal["features", "logits"] = setting(
        "features", "where that distance is measured", search=["features", "logits"]
    )
    metric: Literal["sqeuclidean", "l1", "cosine"] = setting("sqeuclidean", "that distance")
    approximate: bool = setting(False, "search large groups on FAISS IVF indexes")
    candidates: int | None = setting(None, "keep this many nearest matches, and draw one at each step", at_least=1)
    matches: str | os.PathLike[str] | Tensor | np.ndarray | None = setting(
        None, "train on the matches in this .parquet or .csv, and skip phase 1"
    )

    objectives = ("classification", "regression", "multilabel")
    recorded_only = ("mean_distance", "distance_weight")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("approximate", "candidates"):
            if getattr(self, name) and self.matching != "nearest":
                raise InputError(f"{name} applies to nearest matching, not {self.matching}")
            if getattr(self, name) and self.matches is not None:
                raise InputError(f"{name} applies to phase 1, which given matches skip")

    def setting_digests(self) -> dict[str, str]:
        if self.matches is None:
            return {}
        if not isinstance(self.matches, str | os.PathLike):
            return {"matches": digest(_files().checked(self.matches))}
        if not (path := Path(self.matches).expanduser()).is_file():
            raise FileNotFoundError(f"the file of matches {path} does not exist")
        return {"matches": digest(file_digest(str(path)))}

    def later_settings(self) -> tuple[str, ...] | None:
        """A subclass may read any setting in phase 1."""
        return ("penalty", "penalty_on", "metric") if type(self) is MatchDG else None

    def _skips_phase_1(self) -> bool:
        return self.matches is not None or self.matching in ("random", "objects")

    def setup(self) -> None:
        data = self.data
        if len(domains := data.present_domains()) < 2:
            raise InputError(f"MatchDG needs at least two training domains, got only {domains[0]!r}")
        if self.approximate:
            try:
                check_approximate("auto", self.context.runtime.device)
            except RuntimeError as error:
                raise InputError(str(error)) from error
        strata, self.width = data.strata, WIDEST_ROW if len(domains) > WIDEST_ROW else None
        self.in_view: list[str] = []
        if self.matches is not None:
            table, self.in_view = _files().read(self.matches, self.context)
        elif self.matching == "objects":
            if data.objects is None:
                raise InputError("matching by objects needs each sample's object, and this data has none")
            table = match_objects(data.objects, data.domains, width=self.width)
        elif strata is None:
            raise InputError(f"MatchDG matches samples within classes, so {data.objective} data must be given strata")
        else:
            table = match_random(strata, data.domains, width=self.width)
        if not ((table >= 0).sum(dim=1) > 1).any():
            shared = "object" if self.matching == "objects" else "class"
            raise InputError(f"MatchDG has nothing to match: no {shared} is in two training domains")
        self.strata = torch.zeros_like(data.domains) if strata is None else strata
        self.state["table"] = table

    def ops(self) -> tuple[str, ...]:
        if self._skips_phase_1():
            return ("match_distance",)
        return "match_infonce", f"match_{self.matching}", "match_distance"

    def earlier_stages(self) -> list[Stage]:
        """Phase 1, whose only product is the table."""
        if self._skips_phase_1():
            return []
        featurizer = copy.deepcopy(self.model.featurizer)
        if self.contrastive_epochs and not any(p.requires_grad for p in featurizer.parameters()):
            raise InputError("the featurizer has nothing to train; contrastive_epochs=0 matches on it as it is")
        usual = self._rows_within(most_rows=64, most_inputs=384)
        phase_1 = Stage(
            name="contrastive",
            epochs=self.contrastive_epochs,
            modules={"featurizer": featurizer},
            losses=partial(self._contrast, featurizer),
            draws=self._rows_alone,
            batch_size=self.contrastive_batch_size or self.context.settings.batch_size or usual,
            between_epochs=partial(self._match_if_due, featurizer),
        )
        return [phase_1]

    def _rows_alone(self, batch_size: int, generator: torch.Generator) -> Sequence[MatchedDraw]:
        rows = self._rows(batch_size, generator, least=0)
        return Steps(range(len(rows)), lambda step: self._draw(torch.empty(0, dtype=torch.int64), rows[step]))

    def _rows(self, batch_size: int, generator: torch.Generator, least: int) -> Sequence[Tensor]:
        """Each step's rows of the table. Together they hold `least` entries or more."""
        count = None
        if self.width and self.state["table"].shape[1] <= self.width:
            # Such a table's length changes with each update, and an epoch's must not.
            count = -(-len(self.data) // self.width)
        return epoch_of_rows(self.state, batch_size, generator, least, count)

    def _contrast(self, featurizer: nn.Module, batch: Batch) -> dict[str, Tensor]:
        features = featurizer(batch.x).flatten(1)
        if not batch.count:
            batch = batch.without_stand_in()
        rows = self._rows_of(batch)
        return {"match_infonce": match_infonce(by_row(batch, features), batch.extras["strata"], tau=self.tau, **rows)}

    def _match_if_due(self, featurizer: nn.Module, done: int) -> dict[str, float]:
        if done == self.contrastive_epochs or (done > 0 and done % self.match_every == 0):
            features, memory_gib = embed(featurizer, self.context)
            table = self._match(features, memory_gib).cpu()
            if self.candidates:
                candidates, table = table, table[..., 0].clone()
                # A row's base sample gets no alternative, so that an epoch still shows every one of them.
                candidates[torch.arange(len(table)), base_columns(table, self.data, self.strata)[:, 0], 1:] = -1
                self.state["candidates"] = candidates
            self.state["table"] = table
            if done == self.contrastive_epochs:
                self._measure(features)
        return self.between_epochs(done)

    def _measure(self, features: Tensor) -> None:
        bases = base_columns(table := self.state["table"], self.data, self.strata)
        self.state["distances"] = distances_from(bases, table, features, self.context)

    def _match(self, features: Tensor, memory_gib: float | None) -> Tensor:
        def on_recall(recall: float) -> None:
            self.state["recall"] = torch.tensor(recall)

        runtime = self.context.runtime
        share = runtime.ranks.span(len(self.data))
        strata, domains = (column[share].to(features.device) for column in (self.strata, self.data.domains))
        options: dict[str, Any] = {"memory_gib": memory_gib, "width": self.width}
        options |= {"group": runtime.ranks.group, "device": runtime.device}
        if self.matching == "balanced":
            return match_balanced(features, strata, domains, **options)
        options |= {"candidates": self.candidates, "approximate": self.approximate, "on_recall": on_recall}
        return match_nearest(features, strata, domains, **options)

    def default_batch_size(self) -> int:
        return self._rows_within(most_rows=16, most_inputs=96)

    def _rows_within(self, most_rows: int, most_inputs: int) -> int:
        return min(most_rows, most_inputs // min(self.state["table"].shape[1], WIDEST_ROW))

    def draws(self, batch_size: int, generator: torch.Generator) -> Sequence[MatchedDraw]:
        """Phase 2. Each step takes some rows of the table, and an even share of all training samples."""
        # Where few objects are known the table is short: go through it again, or steps would take too many samples.
        rows = self._rows(batch_size, generator, least=len(self.data))
        samples, (each, longer) = torch.randperm(len(self.data), generator=generator), divmod(len(self.data), len(rows))

        def draw(step: int) -> MatchedDraw:
            start = step * each + min(step, longer)
            return self._draw(samples[start : start + each + (step < longer)], rows[step])

        return Steps(range(len(rows)), draw)

    def losses(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        values = (outputs.logits if self.penalty_on == "logits" else outputs.features).unsqueeze(-1).flatten(1)
        distance = match_distance(by_row(batch, values), metric=self.metric, **self._rows_of(batch))
        weight: float | Tensor | None = self.penalty
        if weight is None:  # A ResNet's distances are in the hundreds, and at a fixed weight drown the other term.
            weight = (LARGEST_TERM / distance.detach()).clamp(max=PENALTY)
        weight = weight * batch.progress
        recorded = {"mean_distance": distance.detach(), "distance_weight": weight * torch.ones_like(distance)}
        return super().losses(batch, outputs) | {"match_distance": weight * distance} | recorded

    def between_epochs(self, done: int) -> dict[str, float]:
        recall = {"match_recall": float(self.state["recall"])} if "recall" in self.state else {}
        return match_measures(self.state["table"], self.data, self.strata) | recall

    def results(self, record: dict[str, Any]) -> dict[str, Any]:
        return {key: record[key] for key in ("match_overlap", "match_recall") if key in record}

    def output_files(self) -> dict[str, Callable[..., None]]:
        if "distances" not in self.state:  # There was no phase 1 to measure them in.
            self._measure(embed(self.model.featurizer, self.context)[0])
        data, given = self.data, self.context.given
        if given is not None and data.goal.has_units:
            data = given.at_positions(data.positions)
        in_view = sorted({*self.in_view, *map(str, data.present_domains())})
        return {MATCHES: partial(_files().write, self.state["table"], self.state["distances"], data, in_view)}

    def report(self, preprocessing: Mapping[str, Any]) -> dict[str, list[str]]:
        from fastdg.methods.matchdg.report import matched_rows  # `fit` need not load its libraries.

        about = self.state["table"], self.state["distances"], self.data, self.strata
        return {"Matched rows": [*matched_rows(*about, preprocessing.get("pixel_max"))]}

    def _draw(self, samples: Tensor, rows: Tensor) -> MatchedDraw:
        return MatchedDraw(samples, rows, self.strata[rows.amax(1)])

    def _rows_of(self, batch: Batch) -> dict[str, Any]:
        group = None if batch.group is None else batch.group_of([len(share.rows) for share in batch.shares])
        return {"mask": batch.extras["mask"], "group": group}


def _files() -> Any:
    """It loads pyarrow, which a run without files does not need."""
    return import_module("fastdg.methods.matchdg.files")
