"""Image files."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastdg._shared._errors import InputError
from fastdg._shared._random import generator_for
from fastdg.data.dataset import DomainDataset
from fastdg.data.depth import SIXTEEN_BITS, in_levels, range_of, spread
from fastdg.data.framing import Framing
from fastdg.data.images import ImageFiles, SizedImages
from fastdg.encoding.array import ArrayEncoder, without_damaged
from fastdg.encoding.encoder import Context, Encoder, state_of
from fastdg.encoding.graph import Exportable
from fastdg.encoding.pixels import FromDecoded
from fastdg.models.backbones import about
from fastdg.reading.task import Task

USUAL_SIZE, MARGIN = 224, 256 / 224
FITTED_ON, CHECKED = 512, 16  # images, evenly spread, whose depth, range and shape are looked at
FEW_LEVELS = 16  # of the 256
LONG = 2  # times its width; a square crop keeps at most half of such an image


@dataclass(kw_only=True)
class ImageEncoder(ArrayEncoder):
    kind = "image"
    searched_backbones = ("resnet18.a1_in1k", "hf:facebook/dinov2-small", "hf:google/siglip-base-patch16-224")

    size: int
    stored_size: int | None  # as `SizedImages` takes it
    pixel_range: list[float] | None = None  # black and white, in images of more than 8 bits
    oversampling: int = 1  # A JPEG is decoded at no less than this many times the size that it is resized to.
    # The fields of a `Framing`.
    resample: str = "bilinear"
    zoom: float = 1.0
    keeps_shape: bool = False
    rounds_to_even: bool = False

    @property
    def framing(self) -> Framing:
        return Framing(self.resample, self.zoom, self.keeps_shape, self.rounds_to_even)

    @property
    def draft_size(self) -> int | None:
        return self.stored_size and self.oversampling * self.framing.shorter_side(self.stored_size)

    @classmethod
    def usual_data(cls, backbone: str) -> dict[str, Any]:
        return {"image_size": about(backbone).size}

    @classmethod
    def fit(cls, task: Task, backbone: str | None, context: Context) -> Encoder:
        size, images, rows = context.request.image_size or USUAL_SIZE, task.train.x, task.train.positions.numpy()
        stored_size = None if context.request.full_decode else round(size * MARGIN)
        encoder = cls(shape=[3, size, size], pixel_max=255.0, size=size, stored_size=stored_size)
        if context.request.plain_preprocessing:
            return replace(encoder, tiff_reader="pillow")
        if backbone and (own := about(backbone)).framing:
            encoder = replace(encoder.unaugmented(), **own.framing._asdict())
            context.notes += [f"{backbone}: {own.caveat}"] if own.caveat else []
        if encoder.stored_size and (side := images.common_side()):
            encoder.stored_size = min(encoder.stored_size, max(1, round(side / encoder.zoom)))
        if found := range_of(images.deep_values(spread(rows, FITTED_ON))):
            encoder.pixel_range = found
            context.notes.append(f"in images of over 8 bits, {found[0]:g} is black and {found[1]:g} is white")
        if encoder.keeps_shape and not context.request.crop_long_images and encoder._are_long(images, rows):
            context.notes.append("most images are long, so each is squeezed whole into the square, and not cropped")
            return replace(encoder, keeps_shape=False, zoom=1.0)
        return encoder

    def _are_long(self, images: ImageFiles, rows: np.ndarray) -> bool:
        sizes = []
        for row in spread(rows, CHECKED):
            with suppress(InputError):  # A damaged one is named later, when all are decoded.
                sizes.append(images.decode(row, 1, self.pixel_range).size)
        return sum(max(size) >= LONG * min(size) for size in sizes) > len(sizes) / 2

    def unaugmented(self) -> "ImageEncoder":
        """With one resize, straight to `size`."""
        if self.stored_size is None:
            return self
        return replace(self, stored_size=min(self.stored_size, self.size), oversampling=2)

    def prepare(self, samples: DomainDataset, context: Context) -> DomainDataset:
        if not isinstance(samples.x, ImageFiles):
            return super().prepare(samples, context)
        samples = samples.with_inputs(samples.x.read_by(self.tiff_reader))
        self._check_range(samples, context)
        request = context.request
        decoding: dict[str, Any] = {"framing": self.framing, "draft": self.draft_size, "pixel_range": self.pixel_range}
        cache = None if context.later else request.the_cache  # Later images are decoded once, so keeping them is waste.
        images = SizedImages(samples.x, self.size, self.stored_size, request.augment, cache, **decoding)
        return without_damaged(samples.with_inputs(images), context)

    def _check_range(self, samples: DomainDataset, context: Context) -> None:
        if not (found := range_of(samples.x.deep_values(spread(samples.positions.numpy(), CHECKED)))):
            return
        black, white = self.pixel_range or SIXTEEN_BITS
        if np.ptp(in_levels(np.array(found), (black, white))) < FEW_LEVELS:
            context.notes.append(
                f"images of over 8 bits have values from {found[0]:g} to {found[1]:g}, and will look flat: "
                f"to this model {black:g} is black and {white:g} is white"
            )

    def for_export(self) -> dict[str, Any]:
        steps = {"any_size": True, "draft_size": self.draft_size, "pixel_range": self.pixel_range or SIXTEEN_BITS}
        return {"preprocessing": state_of(self) | steps}

    def graph(self, model: nn.Module, normalisation: dict[str, Any], source: Any) -> Exportable:
        """Any size will do, and the usual one needs no resizing."""
        whole = nn.Sequential(FromDecoded(self.framing, self.size, self.stored_size), model).eval()
        graph = super().graph(whole, normalisation, None)
        graph.axes["x"] |= {2: "height", 3: "width"}
        return replace(graph, usual_shapes={"x": ["batch", *self.shape]})

    def made_up(self, size: int, tokens: int, normalisation: dict[str, Any]) -> dict[str, Tensor]:
        """Each batch size has another shape of image."""
        shape = size, 3, self.size + 5 * size, 2 + 3 * self.size // size
        return {"x": torch.randint(256, shape, generator=generator_for("export", size)).float()}
