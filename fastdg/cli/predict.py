"""`fastdg predict`."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from fastdg._text import as_csv
from fastdg.cli.console import note
from fastdg.data import DomainDataset, tables
from fastdg.data.arrays import holds_arrays, load_arrays
from fastdg.data.folders import files_under
from fastdg.data.images import ImageFiles, is_image
from fastdg.data.inspection import damaged, require_finite
from fastdg.data.lists import lines_of
from fastdg.data.preprocess import Preprocess
from fastdg.data.task import Request
from fastdg.data.textfiles import existing, find_root
from fastdg.experiment.reading import skipped_notes
from fastdg.models.storage import executed_files
from fastdg.train import load
from fastdg.train.evaluation import infer
from fastdg.train.rundir import MODEL
from fastdg.train.runtime import Runtime


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "run_dir",
        type=Path,
        metavar="RUN_DIR",
        help="a folder that fastdg train wrote; if its backbone was a Python file, the copy in the folder is executed",
    )
    add(
        "path",
        type=Path,
        metavar="PATH",
        help="an image, a folder of them, a list or table of them, or an .npz or .npy",
    )
    add("--data-dir", type=Path, metavar="DIR", help="where a list's or table's paths start")
    add("--path-column", metavar="NAME", help="a table's header for the path")
    add("--skip-bad-images", action="store_true", help="leave out, and count, images that cannot be decoded")
    add("--device", metavar="D", help="such as cpu or cuda:1 (default: a GPU if there is one)")
    add("--workers", type=int, metavar="N", help="processes that decode images (default: up to 8 with a GPU)")


class _Images(Dataset[Tensor]):
    def __init__(self, paths: list[str], preprocess: Preprocess) -> None:
        self.paths, self.preprocess = paths, preprocess

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor:
        return self.preprocess(self.paths[index])


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    add_arguments(parser)
    args = parser.parse_args(words)
    place = args.run_dir.expanduser()
    if (file := place if place.is_file() else place / MODEL).is_file():
        note(f"running {path}, the Python file of this run's backbone" for path in executed_files(file))
    model = load(args.run_dir)
    assert model.classes is not None
    if not args.path.exists():
        raise FileNotFoundError(f"{args.path} does not exist")
    names: Sequence[object]
    x: Any
    is_array, collate = holds_arrays(args.path) or args.path.suffix.lower() == ".npy", None
    if not isinstance(model.preprocess, Preprocess):  # It is a tokeniser.
        if not is_array or (x := load_arrays(args.path, ("x",))["x"]).dtype.kind != "U" or x.ndim != 1:
            raise ValueError("this model takes text: give it an .npz whose x is strings, or an .npy of them")
        names, collate = range(len(x)), model.preprocess
    elif is_array:
        x = model.preprocess.arranged(load_arrays(args.path, ("x",))["x"])
        require_finite(x)
        names = range(len(x))
    else:
        names = _image_paths(args)
        x = _Images(names, model.preprocess)
    if not len(names):
        raise ValueError(f"found nothing to classify in {args.path}")

    runtime = Runtime.choose(model, args.device, "float32", args.workers)
    blank, done = torch.zeros(len(names), dtype=torch.int64), 0
    for logits in infer(model.to(runtime.device), DomainDataset(x, blank, blank, collate=collate), runtime):
        if logits.isnan().any():
            raise ValueError(f"the model gives NaN for {names[done + int(logits.isnan().any(1).nonzero()[0])]}")
        rows = zip(
            names[done : done + len(logits)], logits.argmax(1).tolist(), logits.softmax(1).amax(1).tolist(), strict=True
        )
        header = [("name", "class", "probability")] * (done == 0)
        sys.stdout.write(as_csv([*header, *((name, model.classes[label], round(p, 6)) for name, label, p in rows)]))
        done += len(logits)
    return 0


def _image_paths(args: argparse.Namespace) -> list[str]:
    path, skipped = args.path, {}
    if path.is_dir():
        files = [file for _, file in files_under(path)]
        paths, skipped["not an image"] = list(filter(is_image, files)), [f for f in files if not is_image(f)]
    elif path.suffix.lower() in (*tables.SUFFIXES, ".txt"):
        if path.suffix.lower() == ".txt":
            listed = [(line.where, line.name) for line in lines_of(path)]
        else:
            columns = {"path": args.path_column} if args.path_column else {}
            listed = [(where, row["path"]) for where, row in tables.table_rows(path, columns, ("path",), [])]
        root = find_root(path, [name for _, name in listed], Request(data_dir=args.data_dir)) if listed else ""
        paths = [existing(root, name, where) for where, name in listed]
    else:
        paths = [str(path)]
    if args.skip_bad_images:
        faults = damaged(ImageFiles(paths, 1), torch.arange(len(paths)), skip=True)
        paths, skipped["damaged or too large"] = (
            [p for i, p in enumerate(paths) if i not in faults],
            list(faults.values()),
        )
    note(skipped_notes(skipped))
    return paths
