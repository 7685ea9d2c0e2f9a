"""MNIST and Fashion-MNIST, from their IDX files."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import torch
from torch import Tensor

from fastdg._shared._errors import InputError, blamed_on

SOURCES = {  # The folder that torchvision keeps each in, and where it gets it from.
    "mnist": ("MNIST", "https://ossci-datasets.s3.amazonaws.com/mnist/"),
    "fashion-mnist": ("FashionMNIST", "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"),
}


def read_mnist(name: str, folder: Path | None, part: str = "train") -> tuple[Tensor, Tensor]:
    """Uint8 images `[N, 1, H, W]` and labels of the part "train" or "t10k". Missing files are downloaded."""
    folder = folder or Path.home() / ".cache" / "fastdg" / name
    images, labels = (
        _read(_find(name, folder, f"{part}-{kind}-ubyte"), rank)
        for kind, rank in (("images-idx3", 3), ("labels-idx1", 1))
    )
    if len(images) != len(labels):
        raise InputError(f"{folder} has {len(images)} {part} images but {len(labels)} labels")
    return images[:, None], labels.long()


def _find(name: str, folder: Path, file: str) -> Path:
    own, url = SOURCES[name]
    spellings = [stem + end for stem in (file, file.replace("-idx", ".idx")) for end in ("", ".gz")]
    places = [folder / below / spelling for below in (f"{own}/raw", name, "raw", "") for spelling in spellings]
    if found := next(filter(Path.is_file, places), None):
        return found
    target = folder / name / f"{file}.gz" if folder.name != name else folder / f"{file}.gz"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(url + target.name, str(target))
    except OSError as error:
        raise OSError(
            f"{file} is not in {folder} and cannot be downloaded ({error}); name its folder with --data-dir"
        ) from error
    return target


def _read(path: Path, rank: int) -> Tensor:
    with blamed_on(f"{path} is damaged", gzip.BadGzipFile, EOFError, zlib.error, struct.error):
        raw = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        magic, *shape = struct.unpack_from(f">{1 + rank}I", raw)
    if magic != 0x800 + rank or not 0 < math.prod(shape) == len(raw) - 4 * (1 + rank):
        raise InputError(f"{path} is not a whole IDX file of bytes")
    return torch.frombuffer(bytearray(raw), dtype=torch.uint8, offset=4 * (1 + rank)).view(shape)
