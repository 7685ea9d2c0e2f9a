"""The image classification sets of the `wilds` package (Koh and others, arXiv 2012.07421)."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from fastdg.data.dataset import DomainDataset
from fastdg.data.folders import files_under
from fastdg.data.images import DAMAGE, ImageFiles, upright_rgb
from fastdg.data.listing import IMAGE_SIZE
from fastdg.data.splits import TEST, TRAIN, VAL, divide
from fastdg.data.task import Request, Task, image_steps

DOMAIN_FIELDS = {"camelyon17": "hospital", "iwildcam": "location", "fmow": "year", "rxrx1": "experiment"}
OFFICIAL = {"train": TRAIN, "val": VAL, "test": TEST}


class WildsImages(ImageFiles):
    def __init__(self, dataset: Any, request: Request) -> None:
        size = request.image_size or IMAGE_SIZE
        super().__init__([], size, request.augment, full_decode=request.full_decode, cache=request.cache)
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def files(self) -> list[str]:
        """The package does not say which file an image is in, so these are all of the set's."""
        return [path for _, path in files_under(Path(self.dataset.data_dir))]

    def decode(self, index: int, least: int | None = None) -> Image.Image:
        try:
            return upright_rgb(self.dataset.get_input(index), least)
        except DAMAGE as error:
            raise ValueError(f"cannot read image {index} of {self.dataset.dataset_name}: {error}") from error


def read_wilds(name: str, request: Request) -> Task:
    if name not in DOMAIN_FIELDS:
        raise ValueError(f"unknown WILDS set {name!r}; there are {', '.join(DOMAIN_FIELDS)}")
    try:
        import wilds
    except ImportError as error:
        raise ImportError(f"wilds:{name} needs the wilds package (pip install wilds): {error}") from error
    root = request.data_dir or Path("data")
    try:
        dataset = wilds.get_dataset(name, root_dir=str(root), download=False)
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"{name} is not whole under {root}; give the folder that holds it with --data-dir, or fetch it with "
            f"wilds.get_dataset({name!r}, root_dir={str(root)!r}, download=True)"
        ) from error

    domains = dataset.metadata_array[:, dataset.metadata_fields.index(DOMAIN_FIELDS[name])].numpy()
    if spelled := (dataset.metadata_map or {}).get(DOMAIN_FIELDS[name]):
        domains = np.asarray(spelled)[domains]
    images = WildsImages(dataset, request)
    splits = np.full(len(dataset), -1)
    for split, code in OFFICIAL.items():
        splits[dataset.split_array == dataset.split_dict[split]] = code
    used = splits >= 0
    notes = [f"{(~used).sum()} samples of splits other than train, val and test are not used"] * (not used.all())
    data = DomainDataset(images, dataset.y_array, domains).subset(torch.from_numpy(used))
    return divide(data, splits[used].tolist(), request, preprocessing=image_steps(images), notes=notes)
