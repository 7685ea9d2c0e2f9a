"""MNIST with colour as the domain."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdg.data.dataset import DomainDataset
from fastdg.reading.idx import read_mnist
from fastdg.reading.task import TEST, TRAIN, VAL, Request, Task, divide

LABEL_NOISE = 0.25
# Each split's sixths of MNIST's 60,000 training images, and how often colour disagrees with the label in it.
SPLITS = {TRAIN: (3, 0.2), VAL: (1, 0.5), TEST: (2, 0.9)}

# The penalties are small differences between noisy means, and need whole batches. Validation in the training
# environments rewards the colour, so the last epoch is kept.
IRM_RECIPE = {"backbone": "mlp", "epochs": 150, "batch_size": 45_000, "lr": 1e-3, "keep": "last"} | {
    name: {"penalty": 1e4, "warm_up": 0.3} for name in ("irm", "ib-irm", "vrex")
}
# Matplotlib's tab10.
TAB10 = "1f77b4 ff7f0e 2ca02c d62728 9467bd 8c564b e377c2 7f7f7f bcbd22 17becf"


def read_colored_mnist(request: Request) -> Task:
    """The task of the LISA paper: red stands for label 0 and green for 1 in training, and the reverse in testing."""
    images, digits = read_mnist("mnist", request.folder)
    generator = torch.Generator().manual_seed(0)
    order = torch.randperm(len(digits), generator=generator)
    images, digits = _resized(images[order], request), digits[order]
    sixths, disagreement = map(torch.tensor, zip(*SPLITS.values(), strict=True))
    splits = torch.repeat_interleave(sixths)[torch.arange(len(digits)) * 6 // len(digits)]
    labels = (digits >= 5) ^ (torch.rand(len(digits), generator=generator) < LABEL_NOISE)
    green = labels ^ (torch.rand(len(digits), generator=generator) < disagreement[splits])
    x = (images[:, 0, :, :, None] * F.one_hot(green.long(), 3).byte()[:, None, None]).permute(0, 3, 1, 2)
    data = DomainDataset(x, labels, ["green" if is_green else "red" for is_green in green.tolist()])
    # Single epochs swing by ten points on validation data, and later ones learn the label noise.
    defaults = {
        "select": "worst_group_accuracy",
        "epochs": 4,
        "average_weights": True,
        "lisa": {"balance_groups": True},
        "groupdro": {"groups": "class-domain"},
    }
    return divide(data, splits, request, kind="array", defaults=defaults)


def read_irm_colored_mnist(request: Request) -> Task:
    """The task of the IRM paper. An environment is named by how often its colour disagrees with the label."""
    images, digits = read_mnist("mnist", request.folder)
    generator, count = torch.Generator().manual_seed(0), len(digits)
    order = torch.cat([torch.randperm(count * 5 // 6, generator=generator), torch.arange(count * 5 // 6, count)])
    environments = torch.where(torch.arange(count) < count * 5 // 6, torch.arange(count) % 2, 2)
    disagreement = torch.tensor([0.2, 0.1, 0.9])[environments]
    labels = (digits[order] >= 5) ^ (torch.rand(count, generator=generator) < LABEL_NOISE)
    colours = labels ^ (torch.rand(count, generator=generator) < disagreement)
    small = _resized(images[order], request) if request.image_size else images[order][:, :, ::2, ::2]
    x = small * F.one_hot(colours.long(), 2).byte()[:, :, None, None]
    data = DomainDataset(x, labels, [("20%", "10%", "90%")[i] for i in environments.tolist()])
    splits = torch.where(environments == 2, TEST, TRAIN)
    return divide(data, splits, request, kind="array", defaults=IRM_RECIPE)


def read_mnistcolor10(request: Request) -> Task:
    """DomainLab's task: every 100th image, ten times over. Domain i has colour i on colour (3 - i) mod 10."""
    images, digits = (column[::100] for column in read_mnist("mnist", request.folder))
    ink = _resized(images, request) / 255
    colours = torch.tensor([list(bytes.fromhex(colour)) for colour in TAB10.split()])[:, :, None, None]
    x = torch.cat([ink * colours[i] + (1 - ink) * colours[(3 - i) % 10] for i in range(10)]).round().byte()
    domains, objects = torch.arange(len(x)) // len(digits), torch.arange(len(x)) % len(digits)
    data = DomainDataset(x, digits[objects], domains, objects)
    return divide(data, None, request, kind="array")


def _resized(images: Tensor, request: Request) -> Tensor:
    size = request.image_size
    return F.interpolate(images, (size, size), mode="bilinear", antialias=True) if size else images
