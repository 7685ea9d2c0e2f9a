"""`mix_gather` beside a bare pass over as many bytes, the formula in PyTorch, and timm's and torchvision's Mixup.

The peers mix a batch with itself reversed or rolled, by one lam, so each has a row in which we do the same.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fastdg
from bench.timing.rows import Problem, Row, peer

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
LAM = 0.3


def eager(out: Tensor, spare: Tensor, raw: Tensor | None, source: Tensor, *inputs: Tensor) -> Tensor:
    """It allocates nothing. Rows of uint8 pass through `raw`."""
    first, second, lam, *affine = inputs
    for index, floats in ((second, out), (first, spare)):
        torch.index_select(source, 0, index, out=floats if raw is None else raw)
        if raw is not None:
            floats.copy_(raw)
    out.lerp_(spare, lam[:, None, None, None])
    return out.mul_(affine[0][:, None, None]).add_(affine[1][:, None, None]) if affine else out


def formula(out: Tensor, source: Tensor, first: Tensor, second: Tensor, lam: Tensor, *affine: Tensor) -> Tensor:
    """For the compiler to fuse."""
    mixed = source[second].float().lerp(source[first].float(), lam[:, None, None, None])
    return out.copy_(mixed * affine[0][:, None, None] + affine[1][:, None, None] if affine else mixed)


def same_images(ours: Tensor, theirs: Tensor | None) -> None:
    if theirs is not None:  # A bare pass has no answer.
        torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-5)


def _shape(count: int, tiny: bool) -> tuple[int, ...]:
    return (4, 3, 8, 8) if tiny else (count, 3, 224, 224)


def _title(shape: tuple[int, ...], rest: str) -> str:
    return f"{shape[0]} of {' x '.join(map(str, shape[1:]))}, {rest}"


def gathered(count: int, pixels: bool, device: str, tiny: bool) -> Problem:
    """From a data set of twice the batch, each row of which is read once."""
    shape = _shape(count, tiny)
    source = torch.rand(2 * shape[0], *shape[1:], device=device)
    out, (a, b) = torch.empty(shape, device=device), source.chunk(2)
    inputs = *torch.randperm(len(source), device=device).chunk(2), torch.rand(len(out), device=device)
    affine = {}
    if pixels:
        mean, std = torch.tensor([MEAN, STD], device=device)
        source, affine = (source * 255).byte(), {"scale": 1 / (255 * std), "shift": -mean / std}
    spare, half = torch.empty_like(out), torch.empty(out.numel() * 3 // 2, device=device)
    other, theirs = torch.rand_like(half), torch.empty_like(out)
    raw, compiled = out.byte() if pixels else None, torch.compile(formula, fullgraph=True, dynamic=False)

    def bare(move: Callable[[], Any]) -> None:
        move()

    return Problem(
        shape=_title(shape, "uint8, normalised, into out" if pixels else "float32, into out"),
        ours=partial(fastdg.mix_gather, source, *inputs, out=out, **affine),
        baselines={
            "torch.add": partial(bare, partial(torch.add, a, b, out=spare)),
            "copy": partial(bare, partial(half.copy_, other)),
            "eager": partial(eager, theirs, spare, raw, source, *inputs, *affine.values()),
            "compiled": partial(compiled, theirs, source, *inputs, *affine.values()),
        },
        verify=same_images,
        work=(source.nbytes + out.nbytes, 0),
    )


def like_peer(name: str, device: str, tiny: bool) -> Problem:
    shape = _shape(128, tiny)
    # timm overwrites its input. Mirrored halves are the one batch that mixing with its reverse leaves as it is.
    x = torch.rand(shape[0] // 2, *shape[1:], device=device)
    x, labels = torch.cat([x, x.flip(0)]), torch.randint(10, shape[:1], device=device)
    own, out, theirs = torch.arange(len(x), device=device), torch.empty_like(x), x.clone()

    def timm() -> Tensor:
        mixup = peer("timm.data").Mixup(1.0, label_smoothing=0, num_classes=10)
        mixup._params_per_batch = lambda: (LAM, False)
        mixed: Tensor = mixup(theirs, labels)[0]
        return mixed

    def torchvision() -> Tensor:
        mixup = peer("torchvision.transforms.v2").MixUp(num_classes=10)
        mixup.make_params = lambda inputs: {"lam": LAM}
        mixed: Tensor = mixup(x, labels)[0]
        return mixed

    def ours() -> Tensor:
        second = own.flip(0) if name == "timm" else own.roll(1)
        fastdg.mix_gather(torch.nn.functional.one_hot(labels, 10).float(), own, second, LAM)
        return fastdg.mix_gather(x, own, second, LAM, out=out if name == "timm" else None)

    title = _title(shape, "float32, with targets, " + ("into out" if name == "timm" else "into a new tensor"))
    return Problem(title, ours, {"timm Mixup": timm, "torchvision MixUp": torchvision}, same_images)


def rows(device: str, count: int, floats: dict[str, float], pixels: dict[str, float]) -> list[Row]:
    forms: dict[str, float | None] = {"eager": None, "compiled": None}
    return [
        Row("mix_gather", device, "float32", partial(gathered, count, False), forms | floats),
        Row("mix_gather", device, "uint8", partial(gathered, count, True), forms | pixels),
        Row("mix_gather", device, "timm", partial(like_peer, "timm"), {"timm Mixup": None}),
        Row("mix_gather", device, "torchvision", partial(like_peer, "torchvision"), {"torchvision MixUp": None}),
    ]


ROWS = rows("cpu", 128, {"torch.add": 0.85}, {"eager": 5}) + rows("cuda", 256, {"copy": 0.85}, {"compiled": 0.85})
