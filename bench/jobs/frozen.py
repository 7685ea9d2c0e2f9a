"""Backbones beside their peers: `python -m bench.jobs.frozen WORK`. The default, `counts`, times nothing.

`images` needs openvino and `texts` needs sentence-transformers, which are no dependencies of fastdg.
"""

import argparse
import contextlib
import copy
import io
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import nn

import fastdg
from bench import machine, results
from bench.report import tables
from fastdg import cli
from fastdg.data.dataset import unlabelled
from fastdg.data.images import ImageFiles, is_image
from fastdg.data.loading import Loader
from fastdg.data.runtime import Runtime
from fastdg.encoding.encoder import Context, Encoder
from fastdg.encoding.frozen import FAST_COPIES, FrozenEncoder
from fastdg.encoding.image import ImageEncoder
from fastdg.encoding.text import FOR_ENGLISH, TextEncoder
from fastdg.models.backbones import build_backbone
from fastdg.models.huggingface import tokeniser_files
from fastdg.reading.table import Table
from fastdg.reading.task import Request

DOMAINS, CLASSES, EACH, SIZE = 3, 2, 10, 16
TABLE = ["--methods", "erm", "coral", "matchdg", "--seeds", "2", "--epochs", "2"]
LEAST_COSINE = 0.999

Row = dict[str, Any]
Sides = dict[str, Callable[[], Any]]


@contextlib.contextmanager
def images_seen() -> Iterator[list[int]]:
    """The size of each batch that reaches a first convolution, less the blank images that probe it or fill it up."""
    counts: list[int] = []

    def count(module: nn.Module, inputs: Any) -> None:
        if isinstance(module, nn.Conv2d) and module.in_channels == 3:
            counts.append(int((inputs[0] != inputs[0][:, :, :1, :1]).flatten(1).any(1).sum()))

    with nn.modules.module.register_module_forward_pre_hook(count):
        yield counts


def write_images(folder: Path) -> int:
    rng = np.random.default_rng(0)
    for domain, label, number in np.ndindex(DOMAINS, CLASSES, EACH):
        pixels = rng.integers(150, size=(SIZE, SIZE, 3)) + 100 * np.eye(3)[label]
        (place := folder / f"domain{domain}" / f"class{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(place / f"{number}.png")
    return DOMAINS * CLASSES * EACH


def seen_by_a_table(folder: Path, name: str, *flags: str) -> int:
    data = ["--data", str(folder / "images"), "--image-size", str(SIZE), "--cache-dir", str(folder / "cache")]
    with images_seen() as counts, contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        status = cli.main(["compare", *data, "--backbone", "cnn", "--out", str(folder / name), *flags])
    if status:
        raise RuntimeError(f"fastdg compare ended with status {status}")
    return sum(counts)


def count_passes() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        counts = {
            "images": write_images(folder / "images"),
            "seen_unfrozen": seen_by_a_table(folder, "unfrozen", *TABLE),
            "seen_frozen": seen_by_a_table(folder, "first", *TABLE, "--freeze-backbone"),
            "seen_frozen_again": seen_by_a_table(folder, "second", *TABLE, "--freeze-backbone"),
        }
    print(counts)
    results.save(results.FOLDER / "frozen.json", machine.stamp() | {"table": " ".join(TABLE)} | counts)


def seconds_of(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def rates(sides: Sides, samples: int, rounds: int) -> dict[str, float]:
    """Each side's median samples a second. They take turns."""
    seconds = [{name: seconds_of(side) for name, side in sides.items()} for _ in range(rounds)]
    return {name: samples / statistics.median(one[name] for one in seconds) for name in sides}


def least_cosine(found: Any, exact: Any) -> float:
    least = float(torch.cosine_similarity(torch.as_tensor(found).double(), torch.as_tensor(exact).double()).min())
    if not least >= LEAST_COSINE:
        raise AssertionError(f"the features have a cosine of {least:.4f} with float32's")
    return least


class Embedder:
    """What a run does, from files or strings to features on the host. No feature comes from the cache."""

    def __init__(self, backbone: str, inputs: list[str], device: str) -> None:
        self.context = Context(runtime=Runtime.alone(nn.Identity(), device, "auto", None), later=True)
        if is_image(inputs[0]):
            samples = unlabelled(ImageFiles(inputs))
            encoder: Encoder = ImageEncoder(shape=[3, 224, 224], pixel_max=255.0, size=224, stored_size=224)
        else:
            samples = unlabelled(Table.of_texts("texts", "text", inputs))
            encoder = TextEncoder(column="text", files=tokeniser_files(backbone))
        model = SimpleNamespace(backbone=backbone, pretrained=True, mean=None, std=None)
        self.frozen = FrozenEncoder.above(encoder, samples, model, Context())
        self.samples, self.prepared = (
            samples,
            self.frozen.prepare(samples, Context(Request(augment=False, cache=False))),
        )

    def as_a_first_run(self) -> np.ndarray:
        """With the default settings and an empty cache: files are checked and digested, and features are saved."""
        with tempfile.TemporaryDirectory() as cache:
            context = replace(self.context, request=Request(cache_dir=cache), opens_images=True)
            features: np.ndarray = self.frozen.embed(self.frozen.prepare(self.samples, context), context).x
        return features

    def __call__(self, count: int | None = None) -> np.ndarray:
        features: np.ndarray = self.frozen.embed(self.prepared.subset(self.prepared.positions[:count]), self.context).x
        return features[:count]

    def precision(self) -> str:
        (fast,) = FAST_COPIES[self.frozen.network].values()
        return str(fast.routes[0].dtype if fast.routes else torch.float32).removeprefix("torch.")


def spread_images(args: argparse.Namespace, usual: int) -> list[str]:
    files, count = sorted(filter(is_image, map(str, args.source.rglob("*")))), args.samples or usual
    return files[:: max(1, len(files) // count)][:count]


def on_images(args: argparse.Namespace) -> Iterator[Row]:
    """The peers are given decoded pixels, and fastdg the files."""
    openvino, backbone = import_module("openvino"), args.backbone or "hf:facebook/dinov2-small"
    ours = Embedder(backbone, files := spread_images(args, 16), "cpu")
    network, batches = ours.frozen.network, list(Loader().in_order(ours.prepared, 4))
    first = {"fastdg": seconds_of(partial(ours, 1)), "PyTorch": seconds_of(lambda: network(batches[0][:1]))}
    start = time.perf_counter()
    graph = openvino.convert_model(network, example_input=batches[0], input=[[-1, 3, 224, 224]])
    compiled = openvino.Core().compile_model(graph, "CPU", {"INFERENCE_NUM_THREADS": torch.get_num_threads()})
    compiled(batches[0][:1].numpy())
    first["OpenVINO"] = time.perf_counter() - start
    sides: Sides = {
        "fastdg": ours,
        "OpenVINO": lambda: np.concatenate([compiled(x.numpy())[0] for x in batches]),
        "PyTorch": lambda: torch.cat([network(x) for x in batches]),
    }
    cosines = {name: least_cosine(side(), exact) for exact in [sides["PyTorch"]()] for name, side in sides.items()}
    yield {
        "work": f"Frozen `{backbone.rpartition('/')[2]}`, {len(files)} images",
        "rates": rates(sides, len(files), args.rounds),
        "goal": "0.9x",
        "precision": ours.precision(),
        "cosine": cosines["fastdg"],
        "first_seconds": first,
    }


def on_texts(args: argparse.Namespace) -> Iterator[Row]:
    backbone, column = args.backbone or FOR_ENGLISH, pd.read_csv(args.source)[args.column]
    texts = column.dropna().drop_duplicates().sample(args.samples or 256, random_state=0).tolist()
    ours = Embedder(backbone, texts, "cpu")
    peer = import_module("sentence_transformers").SentenceTransformer(backbone.removeprefix("hf:"), device="cpu")
    cosine = least_cosine(ours(32), peer.encode(texts[:32]))
    tokens = statistics.mean(ours.prepared.collate.lengths(texts))  # type: ignore[union-attr]
    yield {
        "work": f"Frozen `{backbone.rpartition('/')[2]}`, {len(texts)} texts of about {tokens:.0f} tokens",
        "rates": rates({"fastdg": ours, "sentence-transformers": lambda: peer.encode(texts)}, len(texts), args.rounds),
        "goal": "over 1x",
        "precision": ours.precision(),
        "cosine": cosine,
    }


def on_fine_tuning(args: argparse.Namespace) -> Iterator[Row]:
    """One epoch of `fit`, on made-up pixels. It says nothing of accuracy."""
    index = torch.arange(args.samples or 96)
    data = fastdg.DomainDataset(torch.randn(len(index), 3, 112, 112), index % 2, index % 3)
    model = fastdg.Classifier(build_backbone("resnet18", [3, 112, 112], 2, pretrained=False), nn.Linear(512, 2))

    def epoch(precision: str) -> None:
        fastdg.fit(copy.deepcopy(model), data, fastdg.ERM(), 1, val=0, batch_size=32, device="cpu", precision=precision)

    sides: Sides = {"fastdg": partial(epoch, "auto"), "fastdg in float32": partial(epoch, "float32")}
    rates(sides, len(data), 1)
    chosen = Runtime.alone(model, "cpu", "auto", None).suited_to(model.featurizer, data).precision
    yield {
        "work": f"Fine-tuning ResNet-18 at 112 px, {len(data)} images",
        "rates": rates(sides, len(data), args.rounds),
        "goal": "1x" if chosen == torch.float32 else "1.8x",
        "precision": str(chosen).removeprefix("torch."),
    }


def write_jpegs(files: list[str], size: tuple[int, int] = (224, 224)) -> None:
    """Of 256 pictures. Each file ends in its own number, so that none is a copy that would be embedded only once."""
    rng, pictures = np.random.default_rng(0), [io.BytesIO() for _ in files[:256]]
    for picture in pictures:
        Image.fromarray(rng.integers(256, size=(14, 14, 3), dtype=np.uint8)).resize(size).save(picture, "JPEG")
    for number, file in enumerate(files):
        Path(file).write_bytes(pictures[number % len(pictures)].getvalue() + str(number).encode())


def on_a_gpu(args: argparse.Namespace) -> Iterator[Row]:
    """With random weights and made-up inputs, so that it needs no download."""
    transformers, rng, count = import_module("transformers"), np.random.default_rng(0), args.samples or 20480
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{number}" for number in range(1000))]
    lengths = rng.integers(4, 200, min(count, 4096))
    texts = [" ".join(words[word] for word in rng.integers(5, len(words), length)) for length in lengths]
    with tempfile.TemporaryDirectory() as name:
        folder, files = Path(name), [f"{name}/{number}.jpg" for number in range(count)]
        write_jpegs(files)
        config = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, patch_size=14)
        transformers.Dinov2Model(config).save_pretrained(folder / "images")
        config = transformers.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
        transformers.BertModel(config).save_pretrained(folder / "texts")
        transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(folder / "texts")
        ours = Embedder(f"hf:{folder / 'images'}", files, args.device)
        yield _beside_a_loop(ours, f"A frozen ViT-S/14, {count:,} JPEG files of 224 px", args.rounds, resident=True)
        ours = Embedder(f"hf:{folder / 'texts'}", texts, args.device)
        yield _beside_a_loop(ours, f"A frozen BERT of MiniLM's size, {len(texts):,} texts", args.rounds, resident=False)


def _beside_a_loop(ours: Embedder, work: str, rounds: int, resident: bool) -> Row:
    """The loop repeats one batch that is `resident` on the device, or else pads each batch to its longest text."""
    side = ours.as_a_first_run if resident else ours
    found, runtime, network, data = side(), ours.context.runtime, ours.frozen.network, ours.prepared
    if ours.context.notes:
        raise AssertionError(ours.context.notes[0])
    batches = partial(Loader(runtime.device, workers=0).in_order, data, runtime.inference_batch)
    exact = network(first := next(batches())).cpu()
    (fast,) = FAST_COPIES[network].values()

    def loop() -> None:
        inputs = [first] * -(-len(data) // len(exact)) if resident else batches()
        torch.cat([(fast.fast or network)(x).clone() for x in inputs]).cpu()

    loop()
    peer = "One batch that is on the device" if resident else "Batches padded to their longest"
    return {
        "work": work,
        "rates": rates({"fastdg": side, peer: loop}, len(data), rounds),
        "goal": "10,000 a second with 16 cores" if resident else "over 1x",
        "precision": ours.precision(),
        "cosine": least_cosine(found[: len(exact)], exact),
    }


WORKS = {"images": on_images, "texts": on_texts, "fine-tuning": on_fine_tuning, "gpu": on_a_gpu}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.jobs.frozen", description=__doc__)
    parser.add_argument("work", nargs="?", choices=["counts", *WORKS], default="counts")
    parser.add_argument("source", nargs="?", type=Path, help="a folder for images, or a CSV file for texts")
    parser.add_argument("--column", default="text")
    parser.add_argument("--backbone")
    parser.add_argument("--samples", type=int)
    parser.add_argument("--rounds", type=int, help="5, or 2 for gpu")
    parser.add_argument("--device", default="cuda", help="for gpu")
    parser.add_argument("--out", type=Path, default=results.FOLDER / "backbones.json")
    args = parser.parse_args(argv)
    args.rounds = args.rounds or (2 if args.work == "gpu" else 5)
    if args.work == "counts":
        return count_passes()
    if args.work in ("images", "texts") and not args.source:
        parser.error(f"{args.work} needs a source")
    stamp = machine.stamp() | {"hardware": machine.hardware(args.device if args.work == "gpu" else "cpu")}
    new = {f"{row['work']} on {stamp['hardware']}": row | stamp for row in WORKS[args.work](args)}
    results.save(args.out, {"rows": (results.load(args.out)["rows"] if args.out.exists() else {}) | new})
    print(tables.backbones({"rows": new}))
    print(*(f"The goal is {row['goal']}: {row['work']}" for row in new.values()), sep="\n")


if __name__ == "__main__":
    main()
