"""The data sets of the `wilds` package (Koh and others, arXiv 2012.07421), with their official splits and scores."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from fastdg._shared._errors import InputError
from fastdg.data.dataset import DomainDataset
from fastdg.data.depth import Range
from fastdg.data.images import DAMAGE, ImageFiles, upright_rgb
from fastdg.objectives import CLASSIFICATION, MULTILABEL, NO_LABEL, REGRESSION, TOKENS, Objective
from fastdg.reading.folders import files_under
from fastdg.reading.table import Table
from fastdg.reading.task import TEST, TRAIN, VAL, Request, Task, divide
from fastdg.reading.wilds_sets import official_scores, open_dataset


class WildsSet(NamedTuple):
    domain: str  # its field in the metadata
    inputs: str = "image"
    objective: Objective = CLASSIFICATION
    side: int | None = None  # of its images, where all are squares of one size


SETS = {
    "camelyon17": WildsSet("hospital", side=96),
    "iwildcam": WildsSet("location"),
    "fmow": WildsSet("year", side=224),
    "rxrx1": WildsSet("experiment", side=256),
    "amazon": WildsSet("user", "text"),
    "civilcomments": WildsSet("black", "text"),  # the identity that the paper's baselines group by
    "poverty": WildsSet("country", "array", REGRESSION),
    "ogb-molpcba": WildsSet("scaffold", "collated", MULTILABEL),
    "py150": WildsSet("repo", "collated", TOKENS),
}
OFFICIAL = {"train": TRAIN, "val": VAL, "test": TEST}


class WildsImages(ImageFiles):
    """Those at `rows` of the set, so that the cache holds no split that is not used."""

    def __init__(self, dataset: Any, rows: np.ndarray) -> None:
        super().__init__([f"image {row}" for row in rows])
        self.dataset, self.rows = dataset, rows

    def files(self, rows: Iterable[int] | None = None) -> list[str]:
        """The package does not say which file an image is in, so these are all of the set's."""
        return [path for _, path in files_under(Path(self.dataset.data_dir))]

    def some(self, rows: Sequence[int]) -> "WildsImages":
        return WildsImages(self.dataset, self.rows[list(rows)])

    def decode(self, index: int, least: int | None = None, pixel_range: Range | None = None) -> Image.Image:
        try:
            return upright_rgb(self.dataset.get_input(int(self.rows[index])), least, pixel_range)
        except DAMAGE as error:
            raise InputError(f"cannot read {self.paths[index]} of {self.dataset.dataset_name}: {error}") from error

    def deep_values(self, rows: Iterable[int]) -> Iterator[np.ndarray]:
        return iter(())  # Every set has 8 bits.

    def common_side(self) -> int | None:
        return SETS[self.dataset.dataset_name].side


@dataclass
class WildsInputs(Dataset[Any]):
    dataset: Any

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return self.dataset.get_input(index)


@dataclass
class WildsScores:
    """The scores that the set's leaderboard reports."""

    dataset: Any
    objective: Objective
    rows: Tensor  # of each position, in the set
    name: str = "wilds"

    def answers(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(-1) if self.objective.has_classes or self.objective.has_positions else outputs.float()

    def scores(self, answers: Tensor, positions: Tensor) -> dict[str, Any]:
        rows = self.rows[positions]
        labels, metadata = self.dataset.y_array[rows], self.dataset.metadata_array[rows]
        try:
            found = official_scores(self.dataset, answers, labels, metadata)
        except (RuntimeError, ValueError, TypeError) as error:  # as for a part in which no label has both values
            return {"error": str(error)}
        return {name: float(value) for name, value in found.items()}


def read_wilds(source: str, request: Request) -> Task:
    if (name := source.removeprefix("wilds:").lower()) not in SETS:
        raise InputError(f"unknown WILDS set {name!r}; there are {', '.join(SETS)}")
    about, dataset = SETS[name], open_dataset(name, request.folder or Path("data"))
    domains = dataset.metadata_array[:, dataset.metadata_fields.index(about.domain)].long().numpy()
    if (spelled := (dataset.metadata_map or {}).get(about.domain)) is not None:
        domains = np.asarray(list(spelled))[domains]
    labels = dataset.y_array.nan_to_num(NO_LABEL).long() if about.objective.has_positions else dataset.y_array
    splits = np.full(len(dataset), -1)
    for split, code in OFFICIAL.items():
        splits[np.asarray(dataset.split_array) == dataset.split_dict[split]] = code
    used = splits >= 0
    rows = np.flatnonzero(used) if about.inputs == "image" else np.arange(len(dataset))
    x, collate = (WildsImages(dataset, rows), None) if about.inputs == "image" else _inputs(dataset, about)
    data = DomainDataset(x, labels[rows], domains[rows], objective=about.objective.name, collate=collate)
    data.benchmark = WildsScores(dataset, about.objective, torch.from_numpy(rows))
    if about.objective.has_positions:
        data.classes = list(range(dataset.n_classes))
    notes = [f"{(~used).sum()} samples of splits other than train, val and test are not used"] * (not used.all())
    data = data.subset(torch.from_numpy(used[rows]))
    return divide(data, splits[used], request, kind=about.inputs, notes=notes)


def _inputs(dataset: Any, about: WildsSet) -> tuple[Any, Any]:
    """`x`, and its `collate`."""
    if about.inputs == "text":
        return Table.of_texts(dataset.dataset_name, "text", map(dataset.get_input, range(len(dataset)))), None
    if about.inputs == "array":
        return WildsInputs(dataset), None
    return WildsInputs(dataset), torch.stack if about.objective.has_positions else dataset.collate
