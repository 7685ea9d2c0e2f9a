"""MatchDG (Mahajan, Tople and Sharma, arXiv 2006.07500)."""

import copy
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor, nn

from fastdg.data import DomainDataset
from fastdg.losses import match_distance, match_infonce
from fastdg.matching import match_balanced, match_nearest, match_objects, match_random
from fastdg.matching.nearest import check_approximate
from fastdg.models.classifier import Classifier, Outputs
from fastdg.train.batches import Batch, Draw
from fastdg.train.checks import check_choices, check_integer, check_number
from fastdg.train.overlap import match_measures
from fastdg.train.runtime import Runtime
from fastdg.train.sampling import shuffled
from fastdg.train.stage import ClassifierStage, Embed, Stage

PENALTY, LARGEST_TERM = 0.1, 0.2  # The default weight, which is lowered on any step where the term would be larger.
WIDEST_ROW = 16  # A row of a wider table gives a step this many of its samples, drawn afresh in each epoch.


@dataclass(frozen=True, kw_only=True)
class MatchDG:
    """Learn which samples show the same object in different domains, then train a classifier that treats them alike.

    Phase 1 trains a copy of the featurizer contrastively, and re-matches as it goes. Phase 2 fixes the last table and
    trains the model from its initial weights. `random` and `objects` matching skip phase 1: they are the paper's
    RandMatch and PerfMatch.
    """

    matching: Literal["nearest", "random", "balanced", "objects"] = field(
        default="nearest", metadata={"help": "how samples are matched across domains"}
    )
    contrastive_epochs: int = field(default=8, metadata={"help": "epochs of phase 1"})
    contrastive_batch_size: int | None = field(default=None, metadata={"help": "rows in phase 1, if not as in phase 2"})
    match_every: int = field(default=2, metadata={"help": "epochs between match updates in phase 1"})
    tau: float = field(default=0.05, metadata={"help": "temperature of the contrastive loss"})
    penalty: float | None = field(
        default=None, metadata={"help": "final weight of the distance between matches (default: by its size)"}
    )
    penalty_on: Literal["features", "logits"] = field(
        default="features", metadata={"help": "where that distance is measured"}
    )
    metric: Literal["sqeuclidean", "l1", "cosine"] = field(default="sqeuclidean", metadata={"help": "that distance"})
    approximate: bool = field(default=False, metadata={"help": "search large groups on FAISS IVF indexes"})

    def __post_init__(self) -> None:
        check_choices(self)
        check_integer("contrastive_epochs", self.contrastive_epochs, minimum=0)
        check_integer("match_every", self.match_every, minimum=1)
        if self.contrastive_batch_size is not None:
            check_integer("contrastive_batch_size", self.contrastive_batch_size, minimum=1)
        check_number("tau", self.tau)
        if self.penalty is not None:
            check_number("penalty", self.penalty, allow_zero=True)
        if self.approximate and self.matching != "nearest":
            raise ValueError(f"approximate applies to nearest matching, not {self.matching}")

    @property
    def ops(self) -> tuple[str, ...]:
        if self.matching in ("random", "objects"):
            return ("match_distance",)
        return "match_infonce", f"match_{self.matching}", "match_distance"

    def stages(self, model: Classifier, data: DomainDataset, epochs: int) -> list[Stage]:
        if len(domains := data.present_domains()) < 2:
            raise ValueError(f"MatchDG needs at least two training domains, got only {domains[0]!r}")
        if self.approximate:
            try:
                check_approximate("auto", Runtime.of(model).device)
            except RuntimeError as error:
                raise ValueError(str(error)) from error
        if self.matching != "objects":
            table = match_random(data.labels, data.domains)
        elif data.objects is None:
            raise ValueError("matching by objects needs each sample's object, and this data has none")
        else:
            table = match_objects(data.objects, data.domains)
        if not ((table >= 0).sum(dim=1) > 1).any():
            shared = "object" if self.matching == "objects" else "class"
            raise ValueError(f"MatchDG has nothing to match: no {shared} is in two training domains")

        state = {"table": table}
        matched = MatchedStage(self, model, data, epochs, state)
        if self.matching in ("random", "objects"):
            return [matched]
        return [ContrastiveStage(self, copy.deepcopy(model.featurizer), data, state), matched]


class ContrastiveStage(Stage):
    """Phase 1. Its only product is the table."""

    name = "contrastive"

    def __init__(self, method: MatchDG, featurizer: nn.Module, data: DomainDataset, state: dict[str, Tensor]) -> None:
        super().__init__(data, method.contrastive_epochs, state)
        if self.epochs and not any(p.requires_grad for p in featurizer.parameters()):
            raise ValueError("the featurizer has nothing to train; contrastive_epochs=0 matches on it as it is")
        self.method = method
        self.featurizer = featurizer

    def batch_size(self, asked: int | None) -> int:
        return self.method.contrastive_batch_size or asked or _rows_within(self, most_rows=64, most_inputs=384)

    def draws(self, batch_size: int, generator: torch.Generator) -> list[Draw]:
        table = _narrowed(self.state["table"], generator)
        return [Draw(rows=table[rows]) for rows in shuffled(len(table), batch_size, generator)]

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        features = batch.by_row(self.featurizer(batch.x).flatten(1))
        labels = batch.by_row(batch.labels)[:, 0]
        return {
            "match_infonce": match_infonce(
                features, labels, tau=self.method.tau, mask=batch.mask, group=batch.row_group
            )
        }

    def between_epochs(self, done: int, embed: Embed) -> dict[str, float]:
        if done == self.epochs or (done > 0 and done % self.method.match_every == 0):
            self.state["table"] = self._match(embed).cpu()
        return _table_figures(self)

    def _match(self, embed: Embed) -> Tensor:
        features, labels, domains, where, memory_gib = embed(self.featurizer)
        if self.method.matching == "balanced":
            return match_balanced(features, labels, domains, **where)
        return match_nearest(
            features, labels, domains, approximate=self.method.approximate, memory_gib=memory_gib, **where,
            on_recall=lambda recall: self.state.update(recall=torch.tensor(recall)),
        )  # fmt: skip


class MatchedStage(ClassifierStage):
    """Phase 2. Each step takes some rows of the table, and an even share of all training samples."""

    def __init__(
        self, method: MatchDG, model: Classifier, data: DomainDataset, epochs: int, state: dict[str, Tensor]
    ) -> None:
        super().__init__(model, data, epochs, state)
        self.method = method

    def batch_size(self, asked: int | None) -> int:
        return asked or _rows_within(self, most_rows=16, most_inputs=96)

    def draws(self, batch_size: int, generator: torch.Generator) -> list[Draw]:
        table = _narrowed(self.state["table"], generator)
        rows = shuffled(len(table), batch_size, generator)
        # Where few objects are known the table is short: go through it again, or steps would take too many samples.
        while len(rows) * batch_size * table.shape[1] < len(self.data):
            rows = [*rows, *shuffled(len(table), batch_size, generator)]
        samples = torch.randperm(len(self.data), generator=generator).tensor_split(len(rows))
        return [Draw(some, table[picked]) for some, picked in zip(samples, rows, strict=True)]

    def losses(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        values = outputs.logits if self.method.penalty_on == "logits" else outputs.features.flatten(1)
        distance = match_distance(
            batch.by_row(values), metric=self.method.metric, mask=batch.mask, group=batch.row_group
        )
        weight: float | Tensor | None = self.method.penalty
        if weight is None:  # A ResNet's distances are in the hundreds, and at a fixed weight drown the cross-entropy.
            weight = (LARGEST_TERM / distance.detach()).clamp(max=PENALTY)
        return super().losses(batch, outputs) | {"match_distance": weight * batch.progress * distance}

    def between_epochs(self, done: int, embed: Embed) -> dict[str, float]:
        return _table_figures(self)


def _rows_within(stage: Stage, most_rows: int, most_inputs: int) -> int:
    return min(most_rows, most_inputs // min(stage.state["table"].shape[1], WIDEST_ROW))


def _narrowed(table: Tensor, generator: torch.Generator) -> Tensor:
    """At most `WIDEST_ROW` columns, holding a random choice of each row's samples."""
    if table.shape[1] <= WIDEST_ROW:
        return table
    luck = torch.rand(table.shape, generator=generator).masked_fill_(table < 0, -1)
    return table.gather(1, luck.topk(WIDEST_ROW).indices)


def _table_figures(stage: Stage) -> dict[str, float]:
    recall = {"match_recall": float(stage.state["recall"])} if "recall" in stage.state else {}
    return match_measures(stage.state["table"], stage.data) | recall
