"""`Augment` beside albumentations and DALI on one core, and beside its PyTorch path on a GPU.

Every side draws DomainBed's augmentation and makes a new, normalised float32 batch.
All start from decoded pixels, in the layout that they prefer.
"""

import os
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_images
from torch import Tensor

import fastdg
from bench.ops.mix_gather import MEAN, STD
from bench.timing.rows import Problem, Row, Side, peer

STORED, SIZE = 256, 224  # sides, in pixels
AREA, JITTER, GREY = (0.7, 1.0), 0.3, 0.1


def photographs(count: int, side: int) -> list[Image.Image]:
    """Squares of scikit-learn's two sample photographs."""
    whole = [Image.fromarray(pixels) for pixels in load_sample_images().images]
    corners = np.random.default_rng(0).integers((640 - 400, 427 - 400), size=(count, 2))
    return [whole[i % 2].resize((side, side), box=(x, y, x + 400, y + 400)) for i, (x, y) in enumerate(corners)]


def planar(images: list[Image.Image]) -> Tensor:
    return torch.from_numpy(np.array(images)).permute(0, 3, 1, 2).contiguous()


def alike(ours: Tensor, theirs: Tensor) -> None:
    """The draws differ, so only the batches' moments can agree. The tests compare pixels, for given draws."""
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    torch.testing.assert_close(torch.std_mean(ours, (0, 2, 3)), torch.std_mean(theirs, (0, 2, 3)), rtol=0, atol=0.3)


def albumentations(images: list[Image.Image], size: int) -> Side:
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Or importing it asks PyPI for its latest version.
    library, arrays = peer("albumentations"), np.array(images)
    peer("cv2").setNumThreads(1)
    steps = [
        library.RandomResizedCrop((size, size), scale=AREA),
        library.HorizontalFlip(),
        library.ColorJitter(JITTER, JITTER, JITTER, JITTER, p=1),
        library.ToGray(p=GREY),
        library.Normalize(MEAN, STD),
    ]
    transform = library.Compose(steps, seed=0)
    return lambda: torch.from_numpy(np.stack([transform(image=x)["image"] for x in arrays])).permute(0, 3, 1, 2)


def dali(images: list[Image.Image], size: int) -> Side:
    """Its colour changes are one matrix, with no clamping between them, and its batch stays in its own buffer."""
    library, arrays = peer("nvidia.dali"), np.array(images)
    fn, factor = library.fn, partial(library.fn.random.uniform, range=(1 - JITTER, 1 + JITTER))
    pipeline = library.Pipeline(
        len(images), num_threads=1, device_id=None, seed=0, exec_async=False, exec_pipelined=False
    )
    with pipeline:
        x = fn.external_source(lambda: arrays, layout="HWC", no_copy=True)
        x = fn.random_resized_crop(x, size=size, random_area=AREA, antialias=False)
        hue = fn.random.uniform(range=(-360 * JITTER, 360 * JITTER))
        saturation = factor() * fn.random.coin_flip(probability=1 - GREY)
        x = fn.color_twist(x, brightness=factor(), contrast=factor(), saturation=saturation, hue=hue)
        mean, std = ([255 * value for value in values] for values in (MEAN, STD))
        pipeline.set_outputs(fn.crop_mirror_normalize(x, mirror=fn.random.coin_flip(), mean=mean, std=std))
    pipeline.build()
    return lambda: torch.from_dlpack(pipeline.run()[0].as_tensor())


def on_one_thread(make: Callable[[], Side]) -> Side:
    """The side is made in its first call, where a missing peer is recorded as not run."""
    made = cache(make)

    def side() -> Any:
        before = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return made()()
        finally:
            torch.set_num_threads(before)

    return side


def one_core(device: str, tiny: bool) -> Problem:
    count, shrink = 64, 8 if tiny else 1
    stored, size = photographs(count, STORED // shrink), SIZE // shrink
    ours = partial(fastdg.Augment(size, mean=MEAN, std=STD), planar(stored), torch.randperm(count))
    peers = {
        "albumentations": lambda: albumentations(stored, size),
        "DALI's CPU operators": lambda: dali(stored, size),
    }
    title = f"{count} images of {size} px from {stored[0].width} px, float32, one core"
    return Problem(title, on_one_thread(lambda: ours), {k: on_one_thread(make) for k, make in peers.items()}, alike)


def on_a_gpu(device: str, tiny: bool) -> Problem:
    count, shrink = (4, 8) if tiny else (256, 1)
    source, size = planar(photographs(count, STORED // shrink)).to(device), SIZE // shrink
    index, generator = torch.randperm(count, device=device), torch.Generator()

    def side(backend: str) -> Side:
        augment = fastdg.Augment(size, mean=MEAN, std=STD, generator=generator, backend=backend)

        def call() -> Any:
            generator.manual_seed(0)
            return augment(source, index)

        return call

    return Problem(
        shape=f"{count} images of {size} px from {source.shape[2]} px, float32; the goal, 200,000 a second, is 1.28 ms",
        ours=side("auto"),
        baselines={"our PyTorch path": side("torch")},
        verify=partial(torch.testing.assert_close, rtol=0, atol=1e-2),
        work=(source.nbytes + count * 3 * size * size * 4, 0),
    )


ROWS = [
    Row(
        "augment",
        "cpu",
        "one core",
        one_core,
        {"albumentations": 2, "DALI's CPU operators": 1},
        min_rounds=15,
    ),
    Row("augment", "cuda", "float32", on_a_gpu, {"our PyTorch path": None}),
]
