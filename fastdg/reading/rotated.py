"""Small images with the angle as the domain: the same ones at each training angle, and others at each test angle."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdg._shared._errors import InputError
from fastdg.data.dataset import DomainDataset, choose_domains
from fastdg.reading.idx import read_mnist
from fastdg.reading.task import Request, Task

TRAIN_ANGLES = (15, 30, 45, 60, 75)
TEST_ANGLES = (0, 90)
SMALL_DIGITS, SMALL_SIZE = 1000, 16  # of scikit-learn's 1,797, for training
MNIST_DIGITS = 2000


def read_rotated_digits(request: Request) -> Task:
    from sklearn.datasets import load_digits  # takes a second to import

    digits = load_digits()
    images, labels = torch.from_numpy(digits.images).float()[:, None] / 16, torch.from_numpy(digits.target)
    train, test = _drawn(len(labels), request.digits or SMALL_DIGITS, most=len(labels) - 1)
    return _rotated(images, labels, train, test, request.image_size or SMALL_SIZE, request)


def read_rotated_mnist(name: str, request: Request) -> Task:
    """Training angles show images of the training file, and test angles as many of the test file."""
    parts = []
    for part in ("train", "t10k"):
        images, labels = read_mnist(name, request.folder, part)
        count = request.digits or min(MNIST_DIGITS, len(labels))
        chosen = _drawn(len(labels), count if part == "train" else min(count, len(labels)), most=len(labels))[0]
        parts.append((images[chosen] / 255, labels[chosen]))
    images, labels = map(torch.cat, zip(*parts, strict=True))
    train, test = torch.arange(len(labels)).tensor_split([len(parts[0][1])])
    return _rotated(images, labels, train, test, request.image_size or images.shape[-1], request)


def _drawn(total: int, count: int, most: int) -> list[Tensor]:
    """`count` places, and the others."""
    if count > most:
        raise InputError(f"--digits can be at most {most} here, got {count}")
    return list(torch.randperm(total, generator=torch.Generator().manual_seed(0)).tensor_split([count]))


def _rotated(images: Tensor, labels: Tensor, train: Tensor, test: Tensor, size: int, request: Request) -> Task:
    images = F.interpolate(images, size=(size, size), mode="bilinear")
    train_angles, test_angles = _choose_angles(request)
    shown = [(angle, train) for angle in train_angles] + [(angle, test) for angle in test_angles]
    objects = torch.cat([ids for _, ids in shown])
    x = torch.cat([rotate(images[ids], angle) for angle, ids in shown])
    data = DomainDataset(x, labels[objects], torch.cat([torch.full_like(ids, angle) for angle, ids in shown]), objects)
    sources, unseen = data.split(test_angles)
    return Task(kind="array", train=sources, test=unseen, pixel_max=1.0)


def rotate(images: Tensor, degrees: float) -> Tensor:
    """Turn square `[N, C, S, S]` images anticlockwise about their centre, on black."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    matrix = torch.tensor([[cos, -sin, 0.0], [sin, cos, 0.0]]).expand(len(images), 2, 3)
    return F.grid_sample(images, F.affine_grid(matrix, list(images.shape), align_corners=False), align_corners=False)


def _choose_angles(request: Request) -> tuple[list[int], list[int]]:
    angles = sorted(TRAIN_ANGLES + TEST_ANGLES)
    train, test = choose_domains(angles, request.test_domains or [], request.train_domains)
    if not request.test_domains:
        test = [angle for angle in TEST_ANGLES if not request.train_domains or angle not in train]
    if not request.train_domains:
        train = [angle for angle in TRAIN_ANGLES if angle not in test]
    if not train:
        raise InputError(f"no angle is left to train on; name some with --train-domains, out of {angles}")
    return [int(angle) for angle in train], [int(angle) for angle in test]
