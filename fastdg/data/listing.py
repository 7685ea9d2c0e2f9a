"""What the readers of image files have in common: a list of files that becomes a Task, with no image opened."""

from collections import defaultdict
from dataclasses import dataclass, field

from fastdg.data.dataset import DomainDataset
from fastdg.data.images import ImageFiles
from fastdg.data.names import as_numbers, joined
from fastdg.data.splits import TRAIN, divide
from fastdg.data.task import Request, Task, image_steps

IMAGE_SIZE = 224


@dataclass
class Listing:
    numbers: bool = False  # whether names that are all integers are to be taken as such
    rows: list[tuple[str, str, str, int, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    skipped: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def add(self, path: str, label: str, domain: str, split: int = TRAIN, shows: str = "") -> None:
        self.rows.append((path, label, domain, split, shows))

    def task(self, request: Request) -> Task:
        paths, labels, domains, splits, objects = zip(*self.rows, strict=True)
        columns = joined("class", labels, self.notes, request.class_map), joined("domain", domains, self.notes)
        shown = (
            ["" if name.startswith("-") and name[1:].isdigit() else name for name in objects] if any(objects) else None
        )
        images = ImageFiles(
            paths,
            request.image_size or IMAGE_SIZE,
            request.augment,
            full_decode=request.full_decode,
            cache=request.cache,
        )
        label, domain = map(as_numbers, columns) if self.numbers else columns
        return divide(
            DomainDataset(images, label, domain, shown), splits, request, preprocessing=image_steps(images),
            notes=self.notes, skipped=dict(self.skipped),
        )  # fmt: skip
