"""`fastdg embed`."""

import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fastdg._shared._errors import InputError
from fastdg._shared._text import printable
from fastdg.cli.console import Parser, note, say
from fastdg.cli.flags import Flags
from fastdg.data.dataset import unlabelled
from fastdg.data.images import ImageFiles, is_image
from fastdg.data.runtime import Runtime
from fastdg.encoding.encoder import Context
from fastdg.encoding.frozen import FrozenEncoder
from fastdg.encoding.image import ImageEncoder
from fastdg.experiment.job import encode, runtime_for
from fastdg.experiment.recipes import before_encoding
from fastdg.experiment.schema import SCHEMAS
from fastdg.experiment.section import options_of
from fastdg.experiment.setup import Setup
from fastdg.outputs import is_sealed, replacing, require_replaceable, seal_of, with_parents
from fastdg.reading.arrays import holds_arrays
from fastdg.reading.folders import files_under
from fastdg.reading.lists import list_files
from fastdg.reading.new_inputs import read_images_or_arrays
from fastdg.reading.sources import BUILT_IN, read
from fastdg.reading.task import SOURCES, Request, Task, skipped_notes

TAKEN = {"model": ("backbone", "pretrained", "mean", "std"), "training": ("device", "workers")}


def main(parser: Parser, words: list[str]) -> int:
    flags = Flags(parser)
    flags.add_argument("source", metavar="NAME|PATH", help=f"{SOURCES}; or a folder of images with no labels")
    flags.add_argument("--out", required=True, metavar="FILE.npz", help="for the features, as --data reads them")
    flags.add_argument("--unlabelled", action="store_true", help="take every image under the folder, with no labels")
    flags.add_section(
        "data", leave_out=["source", "augment", "unlabelled", "test_domains", "train_domains", "val_domains"]
    )
    for title, taken in TAKEN.items():
        flags.add_section(title, leave_out=options_of(SCHEMAS[title]).keys() - taken)
    given, own = flags.read(words)
    out = Path(own.out).expanduser()
    if out.suffix.lower() != ".npz" or out.is_dir():
        raise InputError(f"--out must name an .npz file, got {out}")
    if out.resolve() == Path(own.source).expanduser().resolve():
        raise InputError("--out would replace the data itself")
    require_replaceable(out, "features as fastdg embed wrote them", is_sealed)
    base: Any = {"data": {"source": own.source}, "model": {"freeze_backbone": True}}
    experiment = flags.experiment(base, given)
    runtime = runtime_for(experiment.training)
    with with_parents(out):
        request = Request(**experiment.data)
        is_bare = own.unlabelled or _has_images_of_its_own(request)
        arrays, notes = (
            _of_images(experiment, runtime) if is_bare else _of_task(encode(experiment, read(request), runtime))
        )
        runtime.ranks.on_first(lambda: _write(out, arrays))
    runtime.ranks.finished()
    if runtime.ranks.rank == 0:
        note(notes)
        say(f"wrote {printable(out)}: {len(arrays['x'])} samples of {arrays['x'].shape[1]} features")
    return 0


def _has_images_of_its_own(request: Request) -> bool:
    """Images in it, and neither folders that could be classes nor lists that could label them."""
    folder = Path(request.source).expanduser()
    if request.source in BUILT_IN or not folder.is_dir() or holds_arrays(folder):
        return False
    has_depth = [Path(file).parent != folder for _, file in files_under(folder) if is_image(file)]
    return bool(has_depth) and not any(has_depth) and not list_files(folder)


def _of_images(experiment: Setup, runtime: Runtime) -> tuple[dict[str, np.ndarray], list[str]]:
    request, notes = Request(**experiment.data), list[str]()
    later = read_images_or_arrays(request.source, request, notes)
    if not isinstance(later.x, ImageFiles) or not len(later.names):
        raise InputError(f"found no images in {request.source}")
    samples = unlabelled(later.x)
    task = Task(kind="image", train=samples, test=samples.subset(samples.positions[:0]))
    experiment = before_encoding(experiment, task)
    context = Context(Request(**experiment.data), runtime, notes=notes)
    images = ImageEncoder.fit(task, experiment.model.backbone, context)
    encoder = FrozenEncoder.above(images, samples, experiment.model, context)
    # Each image is decoded once, so only its features are worth keeping.
    prepared = encoder.prepare(samples, replace(context, request=replace(context.request, cache=False)))
    if not len(rows := prepared.positions.numpy()):
        raise InputError(f"no image in {request.source} can be read")
    arrays = {"x": encoder.embed(prepared, context).x[rows], "name": np.array(later.names)[rows]}
    return arrays, notes + skipped_notes(context.skipped)


def _of_task(task: Task) -> tuple[dict[str, np.ndarray], list[str]]:
    """In the order in which the samples were read."""
    columns = []
    for name, part in task.parts().items():
        labels = part.labels.numpy()
        own = {
            "x": part.x[part.positions.numpy()],
            "y": np.array(part.classes)[labels] if part.goal.has_classes else labels,
            "domain": np.array(part.domain_names)[part.domains.numpy()],
        }
        if part.objects is not None:
            own["object"] = part.objects.numpy()
        if len(task.parts()) > 1:
            own["split"] = np.full(len(part), name)
        columns.append(own)
    order = np.concatenate([part.positions.numpy() for part in task.parts().values()]).argsort(kind="stable")
    arrays = {key: np.concatenate([own[key] for own in columns])[order] for key in columns[0]}
    return arrays, task.notes + skipped_notes(task.skipped)


def _write(path: Path, arrays: dict[str, Any]) -> None:
    with replacing(path) as file:
        np.savez(file, **arrays)
        with zipfile.ZipFile(file, "a") as archive:
            archive.comment = seal_of(archive)
