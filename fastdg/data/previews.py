"""One sample as a person would recognise it: by name, or as a small picture."""

import base64
import io
from collections.abc import Sequence
from numbers import Integral

import torch
from PIL import Image

from fastdg.data.dataset import DomainDataset
from fastdg.data.images import SizedImages
from fastdg.data.loading import Loader, Pick, input_shape

SIDE, MOST_CHARACTERS = 96, 300


def name_of(data: DomainDataset, sample: int) -> str:
    """Its file, its text, or else its row in the data."""
    position = int(data.positions[sample])
    if isinstance(data.x, SizedImages):
        paths: Sequence[str] = data.x.images.paths
        return str(paths[position]) if paths else f"image {position}"
    if data.collate is not None and isinstance(text := data.x[position], str):
        return text if len(text) <= MOST_CHARACTERS else f"{text[:MOST_CHARACTERS]}..."
    name = position if data.names is None else data.names[position]
    return f"row {name}" if isinstance(name, Integral) else str(name)


def holds_pictures(data: DomainDataset) -> bool:
    return data.collate is None and len(shape := input_shape(data)) == 3 and shape[0] in (1, 3)


def picture_of(data: DomainDataset, sample: int, pixel_max: float | None) -> str:
    """A `data:` address. Pixels of no known range are stretched to fill it."""
    x = next(Loader().load(data, [Pick(torch.tensor([sample]))]))[0].float()
    x = x / pixel_max if pixel_max else (x - x.min()) / (x.max() - x.min()).clamp(min=1e-12)
    image = Image.fromarray((255 * x.clamp(0, 1)).byte().expand(3, -1, -1).permute(1, 2, 0).contiguous().numpy())
    image.thumbnail((SIDE, SIDE))
    image.save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
