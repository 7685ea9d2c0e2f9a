import json
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import listed
from PIL import Image, ImageFile

from fastdg import read_data
from fastdg.cli import main
from fastdg.data import images
from fastdg.data.loading import Loader, Pick


def test_a_missing_or_empty_class_shifts_no_label_and_is_reported(make):
    make("d/a/cat/1.png", "d/a/dog/1.png", "d/b/dog/1.png", "d/c/dog/1.png")
    for empty in ("d/c/cat", "d/c/yak", "d/e"):
        Path(empty).mkdir()
    task = read_data("d", test_domains=["b"])
    assert task.test.classes == ["cat", "dog"] and task.test.labels.tolist() == [1]
    assert set(task.notes) == {
        "b has no samples of cat",
        "c has no samples of cat",
        "c/yak has no images",
        "e has no images",
    }


def test_spellings_are_joined_with_a_note_and_other_names_by_a_map(make):
    make("d/a/Dog/1.png", "d/b/dog/1.png", "d/c/hund/1.png", "d/a/caf\u00e9/1.png", "d/b/cafe\u0301/1.png")
    assert len(read_data("d").train.classes) == 3
    task = read_data("d", class_map={"Hund": "dog"})
    assert task.train.labels.bincount().tolist() == [2, 3]
    assert {"'Dog' is read as the class 'dog'", "'hund' is read as the class 'dog'"} <= set(task.notes)


def test_litter_is_passed_over_and_other_files_are_counted_with_no_image_decoded(make, monkeypatch, capsys):
    kept = [f"d/a/cat/1.{suffix}" for suffix in ("JPG", "jpeg", "jfif", "gif", "tif", "webp")] + ["d/a/cat/more/2.png"]
    make(
        *kept,
        "d/a/cat/._1.jpg",
        "d/a/.ipynb_checkpoints/1.png",
        "d/.git/x/1.png",
        "d/__MACOSX/a/1.png",
        "d/a/cat/@eaDir/1.png",
        "d/a/loose.png",
    )
    for name in ("d/a/cat/Thumbs.db", "d/.DS_Store", "d/a/cat/notes.txt", "d/README.txt"):
        Path(name).write_text("not an image")
    with monkeypatch.context() as patch:
        patch.setattr(ImageFile.ImageFile, "load", None)
        assert main(["data", "d", "--json"]) == 0
    seen = json.loads(capsys.readouterr().out)
    assert seen["counts"] == {"a": {"cat": 7}}
    assert [(Path(s["name"]).name, s["reason"][:6]) for s in seen["skipped"]] == [
        ("README.txt", "not an"),
        ("notes.txt", "not an"),
        ("loose.png", "not in"),
    ]
    assert not read_data("d", skip_bad_images=True).skipped.get("damaged or too large")


def test_vlcs_splits_are_not_classes_and_no_image_counts_twice(make):
    for domain in "AB":
        make(*(f"v/{domain}/{name}.png" for name in ("train/0/t", "crossval/0/c", "test/0/t", "full/0/only")))
        shutil.copy(f"v/{domain}/train/0/t.png", f"v/{domain}/full/0/t.png")
        shutil.copy(f"v/{domain}/crossval/0/c.png", f"v/{domain}/full/0/renamed.png")
        shutil.copytree(f"v/{domain}/crossval", f"v/{domain}/val")
    task = read_data("v", test_domains=["B"])
    assert [(split, name) for split, _, _, name in listed(task)] == [
        *(("test", f"{name}.png") for name in ("c", "only", "t", "t")),
        ("train", "only.png"), ("train", "t.png"), ("val", "c.png"),
    ]  # fmt: skip
    assert task.train.classes == ["0"] and "own test split (1 samples) is not used" in task.notes[0]
    assert read_data("v").test.present_domains() == ["A", "B"]


def test_mini_vlcs_takes_the_cars_and_chairs(make):
    folders = "caltech/auto caltech/stuhl caltech/hund sun/vehicle sun/sofa labelme/drive labelme/sit"
    make(*(f"zdata/vlcs_mini/{folder}/{folder.split('/')[1]}.jpg" for folder in folders.split()))
    task = read_data("mini_vlcs", data_dir="zdata")
    cars = {name for _, _, label, name in listed(task) if label == "car"}
    assert cars == {"auto.jpg", "vehicle.jpg", "drive.jpg"} and len(task.train) == 6


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "rgb"),
    [
        ("L", 9, "png", [9, 9, 9]),
        ("1", 1, "png", [255, 255, 255]),
        ("P", (10, 20, 30), "gif", [10, 20, 30]),
        ("CMYK", (0, 255, 255, 0), "tif", [255, 0, 0]),
        ("RGBA", (0, 0, 0, 0), "png", [255, 255, 255]),
        ("LA", (0, 255), "png", [0, 0, 0]),
        ("I;16", 257 * 100, "png", [100, 100, 100]),
    ],
)
def test_images_become_rgb(tmp_path, mode, colour, suffix, rgb):
    Image.new(mode, (5, 3), colour).save(path := tmp_path / f"x.{suffix}")
    assert images.SizedImages(images.ImageFiles([path]), 4, 5)[0].flatten(1).T.tolist() == [rgb] * 16


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # The top is at the left.
    Image.fromarray(np.array([[255, 0]], np.uint8)).save(tmp_path / "x.png", exif=exif)
    assert np.asarray(images.decode(tmp_path / "x.png"))[..., 0].tolist() == [[255], [0]]


def test_a_truncated_image_is_named_or_by_option_skipped_and_counted(make, capsys):
    make(*(f"d/{domain}/{label}/{i}.png" for domain in "ab" for label in "xy" for i in range(3)))
    Path("d/a/x/1.png").write_bytes(Path("d/a/x/1.png").read_bytes()[:70])
    settings = ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS
    command = [
        "train",
        "--data",
        "d",
        "--backbone",
        "cnn",
        "--image-size",
        "8",
        "--method",
        "erm",
        "--epochs",
        "1",
        "--out",
        "run",
    ]
    assert main(command) == 2 and "x/1.png" in capsys.readouterr().err and not Path("run").exists()
    assert main([*command, "--skip-bad-images"]) == 0 and "skipped 1 (damaged" in capsys.readouterr().err
    assert settings == (ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [10_000, 100_000])
def test_an_image_past_the_limit_is_refused_from_its_header(tmp_path, side):
    Image.new("L", (1, 1)).save(path := tmp_path / "x.png")
    header = b"IHDR" + struct.pack(">II", side, side) + path.read_bytes()[24:29]
    path.write_bytes(path.read_bytes()[:12] + header + struct.pack(">I", zlib.crc32(header)) + path.read_bytes()[33:])
    with pytest.raises(ValueError, match=r"x\.png.*limit"):
        images.decode(path)


def test_only_training_is_augmented(make):
    make("d/a/x/1.png")
    first = torch.tensor([0])
    picks = [Pick(first), Pick(first), Pick(first, seed=1), Pick(first, seed=1), Pick(first, seed=2)]
    plain, again, one, repeat, two = Loader().load(read_data("d", image_size=8).train, picks)
    assert (
        torch.equal(plain, again)
        and torch.equal(one, repeat)
        and not torch.equal(one, two)
        and not torch.equal(one, plain)
    )
    assert all(torch.equal(x, plain) for x in Loader().load(read_data("d", image_size=8, augment=False).train, picks))
