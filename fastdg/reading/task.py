"""What every reader is asked, and the parts into which it divides its samples."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from fastdg._shared._errors import InputError
from fastdg._shared._settings import check_settings, setting
from fastdg.data.cache import Cache
from fastdg.data.dataset import DomainDataset, choose_domains
from fastdg.data.images import ImageFiles
from fastdg.reading.cells import as_text
from fastdg.reading.names import whole_number

TRAIN, VAL, TEST = range(3)
SPLITS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "crossval", "dev", "eval"), VAL),
    **dict.fromkeys(("test", "testing"), TEST),
}
SOURCES = "an image folder, list files, a table, shards, an .npz, a folder of .npy, wilds:<name>, or a built-in name"

TEST_INPUTS = "held-out"  # as `unlabelled`


@dataclass(frozen=True, kw_only=True)
class Request:
    """What an experiment can say about its data. A field here is a flag, a config key and a keyword of `read_data`."""

    source: str = setting("rotated-digits", SOURCES)
    data_dir: str | None = setting(None, "where built-in data is, or where a list's or table's paths start")
    test_domains: list[str | int] | None = setting(None, "domains to hold out and test on")
    train_domains: list[str | int] | None = setting(None, "domains to train on (default: the others)")
    val_domains: list[str | int] | None = setting(
        None, "domains to hold out and pick the epoch by (default: the data's own split, or a tenth of each domain)"
    )
    unlabelled: str | None = setting(
        None,
        f"inputs of the new domain ({TEST_INPUTS}: the test data), to which some methods align; no label is read",
    )
    class_map: list[str] | None = setting(None, "rename or join classes")
    path_column: str | None = setting(None, "a table's header for the path")
    label_column: list[str] | str | None = setting(None, "a table's header for the label, or for each of several")
    domain_column: str | None = setting(None, "a table's header for the domain")
    object_column: str | None = setting(None, "a table's header for the object")
    id_column: str | None = setting(None, "an id, whose rows stay on one side of every split (default: by evidence)")
    find_ids: Literal["evidence", "header"] = setting("evidence", "header seeks no near-copies, and reads no labels")
    group_repeats: bool = setting(True, "keep the rows of an id, and copies of a sample, on one side of every split")
    split_column: str | None = setting(None, "a table's header for the split")
    text_column: str | None = setting(None, "a column of free text (default: those that look like it)")
    smiles_column: str | None = setting(None, "the same for molecules")
    feature_columns: list[str] | None = setting(
        None, "a table's features (default: the columns that have no other role)"
    )
    ignore_columns: list[str] | None = setting(None, "columns that are no features")
    categorical_columns: list[str] | None = setting(
        None, "columns of categories, even if they look like numbers or ids"
    )
    missing_values: list[str | float] | None = setting(
        None, "what marks a gap, beside the usual words (default: numbers such as -9999 that lie far from the rest)"
    )
    text_encoder: str | None = setting(
        None, "the frozen hf:NAME that joins TF-IDF for free text, or none (default: one that suits the language)"
    )
    decimal: Literal[".", ","] | None = setting(None, "a table's decimal mark (default: as its cells show)")
    tables: Literal["typed", "basic"] = setting(
        "typed", "basic finds roles by header alone, and takes only numbers and 100 categories, or one named text"
    )
    clip_numbers: bool = setting(False, "keep numbers near their training range, and count logarithms from zero")
    mix_currencies: bool = setting(False, "read amounts in several currencies as if they were in one")
    class_numbers: bool = setting(False, "read a Hugging Face ClassLabel as its numbers, and not as its names")
    day_first: bool | None = setting(None, "whether 01/02/2024 is in February (default: as its column shows)")
    encoding: str | None = setting(None, "of a table or a list, such as cp1252 (default: UTF-8, or as detected)")
    objective: Literal["classification", "regression", "multilabel"] | None = setting(None, "(default: by the labels)")
    folder_levels: list[Literal["domain", "class", "split", "skip"]] | None = setting(
        None, "what each level of an image folder is, from the top (default: by the names)"
    )
    digits: int | None = setting(None, "images for each angle of the rotated sets", at_least=1)
    skip_bad_images: bool = setting(False, "leave out, and count, images that cannot be decoded")
    skip_bad_molecules: bool = setting(False, "leave out, and count, SMILES that do not parse")
    image_size: int | None = setting(None, "side that images are resized to (default: the backbone's own)", at_least=1)
    augment: bool = setting(True, "crop, flip and recolour image files in training")
    crop_long_images: bool = setting(False, "keep the backbone's square crop even where most images are long")
    full_decode: bool = setting(False, "decode each image file whole each time, and keep no smaller copy")
    plain_preprocessing: bool = setting(
        False, "of all that a backbone's makers prescribe, follow only the size, the mean and the deviation"
    )
    round_features: bool = setting(True, "let a frozen backbone run in bfloat16, where that is faster and agrees")
    check_inputs: bool = setting(True, "read every input once before training")
    cache: bool = setting(True, "keep decoded images and a frozen backbone's features on disk, for later runs too")
    cache_dir: str | None = setting(None, "where (default: FASTDG_CACHE_DIR, or your user's cache folder)")
    tailor_defaults: bool = setting(
        True, "suit the default network, rate, batch, precision, metric, threshold and matching to this data"
    )

    def __post_init__(self) -> None:
        check_settings(self)
        if bad := [pair for pair in self.class_map or () if not all(pair.partition("="))]:
            raise InputError(f"class_map takes OLD=NEW, got {bad[0]!r}")
        for role, names in (("training", self.train_domains), ("test", self.test_domains)):
            if both := set(map(str, self.val_domains or ())) & set(map(str, names or ())):
                raise InputError(f"{min(both)!r} is both a validation and a {role} domain")

    @property
    def path(self) -> Path:
        return Path(self.source).expanduser()

    @property
    def folder(self) -> Path | None:
        return Path(self.data_dir).expanduser() if self.data_dir else None

    @property
    def the_cache(self) -> Cache | None:
        return Cache.at(self.cache_dir) if self.cache else None

    @property
    def gaps(self) -> list[str] | None:
        """None where the numbers that mark gaps are to be found from the data."""
        return None if self.missing_values is None else list(map(as_text, self.missing_values))

    @property
    def renames(self) -> dict[str, str]:
        return dict(pair.split("=", 1) for pair in self.class_map or ())

    @property
    def named_columns(self) -> dict[str, list[str]]:
        """By role."""
        given = {name.removesuffix("_column"): value for name, value in vars(self).items() if name.endswith("_column")}
        return {role: [value] if isinstance(value, str) else list(value) for role, value in given.items() if value}


@dataclass(frozen=True, kw_only=True)
class Task:
    """Labelled samples, divided into parts that share one `x`."""

    kind: str  # of the inputs; it names their encoder
    train: DomainDataset
    test: DomainDataset  # may be empty
    val: DomainDataset | None = None  # where the data comes with one
    notes: list[str] = field(default_factory=list)  # what the user should know was joined, missing or left out
    skipped: dict[str, list[str]] = field(default_factory=dict)  # by reason, the files or lines
    defaults: dict[str, Any] = field(default_factory=dict)  # that suit this data: of `fit`, and by method's name
    layout: str | None = None  # of folders, how they were read
    columns: dict[str, str] = field(default_factory=dict)  # of a table, how each was understood
    pixel_max: float | None = None  # of images that come as floats, the value of a full channel

    def parts(self) -> dict[str, DomainDataset]:
        return {name: part for name, part in (("train", self.train), ("val", self.val), ("test", self.test)) if part}

    def is_used(self) -> Tensor:
        """For each item of `x`, whether some part has it."""
        return torch.stack([part.as_mask() for part in self.parts().values()]).any(0)

    def parts_with_inputs_of(self, other: DomainDataset) -> dict[str, Any]:
        """Each part in the form that `other` has, and without the samples that it lacks."""
        result: dict[str, Any] = {"val": None}
        for name, part in ({"test": self.test} | self.parts()).items():
            result[name] = part.subset(other.as_mask()[part.positions]).with_inputs_of(other)
        return result | {"val": result["val"] or None}


def skipped_notes(skipped: Mapping[str, list[str]]) -> list[str]:
    return [
        f"skipped {len(some)} ({why}): {some[0]}{', ...' * (len(some) > 1)}" for why, some in skipped.items() if some
    ]


def split_code(name: object) -> int:
    """Waterbirds and CelebA number their splits."""
    text = str(name).strip().casefold()
    if (code := SPLITS[text] if text in SPLITS else whole_number(text)) is None or code not in (TRAIN, VAL, TEST):
        raise InputError(f"unknown split {name!r}; use train, val and test, or 0, 1 and 2")
    return code


def divide(data: DomainDataset, splits: Any, request: Request, **rest: Any) -> Task:
    """With test domains, all of each is the test set. Without, the data's own test split is.

    `splits` has each sample's TRAIN, VAL or TEST, or is None.
    """
    if isinstance(data.x, ImageFiles):
        data.names = data.x.paths
    codes = torch.full((len(data),), TRAIN, dtype=torch.int8) if splits is None else torch.as_tensor(splits)
    notes = [*rest.pop("notes", []), *_gaps(data)]
    present = data.present_domains()
    train_domains, test_domains = choose_domains(present, request.test_domains or [], request.train_domains)
    if request.test_domains is None and request.train_domains is not None:
        test_domains = sorted(set(present) - set(train_domains))
    sources: Tensor = data.in_domains(train_domains)
    test = data.in_domains(test_domains) if test_domains else codes == TEST
    train, val = sources & (codes == TRAIN), sources & (codes == VAL)
    if not train.any():
        raise InputError("no sample is in both a training domain and the training split")
    if unused := int((sources & (codes == TEST) & ~test).sum()):
        notes.append(f"the training domains' own test split ({unused} samples) is not used")
    return Task(
        train=data.subset(train),
        val=data.subset(val) if val.any() else None,
        test=data.subset(test),
        notes=notes,
        **rest,
    )


def _gaps(data: DomainDataset, most: int = 8) -> list[str]:
    if not data.goal.has_classes:
        return []
    pairs = torch.from_numpy(np.unique((data.domains * len(data.classes)).add_(data.labels).numpy()))
    counts = (pairs // len(data.classes)).bincount()
    lacking = ((counts > 0) & (counts < len(data.classes))).nonzero()[:, 0].tolist()
    notes = []
    for domain in lacking[:most]:
        absent = data.labels[data.domains == domain].bincount(minlength=len(data.classes)) == 0
        gaps = [str(data.classes[label]) for label in absent.nonzero()[:, 0].tolist()]
        more = f" and {len(gaps) - most} more" * (len(gaps) > most)
        notes.append(f"{data.domain_names[domain]} has no samples of {', '.join(gaps[:most])}{more}")
    return notes + [f"{len(lacking) - most} more domains lack some class"] * (len(lacking) > most)
