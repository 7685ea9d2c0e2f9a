"""TIFFs whose tags matter."""

import copy
import json
import re
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import fastdg
from fastdg import migrations
from fastdg._shared._errors import InputError
from fastdg.adapting.source import as_the_model_saw
from fastdg.data.cache import Cache
from fastdg.data.images import ImageFiles, SizedImages, decode
from fastdg.data.loading import Loader
from fastdg.encoding.encoder import Context, state_of
from fastdg.encoding.feed import recipe_of
from fastdg.encoding.kinds import encoded, restored
from fastdg.reading.sources import read
from fastdg.reading.task import Request

pytestmark = pytest.mark.not_repeated
MANUAL = Path(__file__).parents[2] / "docs/guides/export.md"
RANGE = [0, 65535]
RGB = np.random.default_rng(0).integers(1, 255, (6, 9, 3), dtype=np.uint8)
PLANES, GREY, DEEP = RGB.transpose(2, 0, 1), RGB[..., 0], RGB.astype(np.uint16) * 257
LEFT = np.broadcast_to(np.arange(9) < 3, (6, 9))
COLOURS = np.random.default_rng(1).integers(256, size=(3, 256), dtype=np.uint16)


@pytest.fixture(autouse=True)
def in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(values, **options):
    return lambda path: tifffile.imwrite(path, values, **options)


def in_turn(*pages):
    def write(path):
        with tifffile.TiffWriter(path) as tiff:
            for values, options in pages:
                tiff.write(values, **options)

    return write


def by_pillow(first, *rest, mode=None, **options):
    more = {"save_all": True, "append_images": [*map(Image.fromarray, rest)]} if rest else {}
    return lambda path: Image.fromarray(first).convert(mode).save(path, **more, **options)


def no_data(values, mark, text=None):
    return written(np.where(LEFT, mark, values).astype(values.dtype), extratags=[(42113, "s", 0, text or str(mark))])


def with_alpha(values, full, kind):
    alpha = np.where(LEFT, 0, full).astype(values.dtype)
    return written(np.dstack([values, alpha]), photometric="rgb", extrasamples=[kind])


CASES = {
    "planar": (written(PLANES, photometric="rgb", planarconfig="separate"), RGB),
    "bands": (written(DEEP, photometric="minisblack", planarconfig="contig"), RGB),
    "pages": (by_pillow(*PLANES), RGB),
    "two pages": (by_pillow(*PLANES[:2]), RGB * [1, 1, 0]),
    "pages in turn": (in_turn(*((plane, {}) for plane in PLANES)), RGB),
    "ImageJ": (written(PLANES, imagej=True, metadata={"axes": "CYX"}), RGB),
    "OME": (written(DEEP.transpose(2, 0, 1), ome=True, photometric="minisblack"), RGB),
    "thumbnail": (in_turn((RGB[:2, :3], {}), (RGB, {})), RGB),
    "overview": (in_turn((RGB, {}), (RGB[:4, :6], {"subfiletype": 1})), RGB),
    "mask": (in_turn((GREY, {}), (~LEFT, {"subfiletype": 4, "photometric": "mask"})), GREY * ~LEFT),
    "float colours": (written(DEEP.astype(np.float32), photometric="rgb", compression="lzw", predictor=True), RGB),
    "big-endian tiles": (written(DEEP, byteorder=">", tile=(16, 16), bigtiff=True, compression="zstd"), RGB),
    "white is zero": (written(255 - GREY, photometric="miniswhite"), GREY),
    "white is zero, in 16 bits": (written(65535 - DEEP[..., 0], photometric="miniswhite"), GREY),
    "white is zero, in one bit": (written(LEFT, photometric="miniswhite"), 255 * ~LEFT),
    "palette": (written(GREY, photometric="palette", colormap=COLOURS * 257), COLOURS.T[GREY]),
    "turned": (written(DEEP, extratags=[(274, "H", 1, 6)]), np.rot90(RGB, -1)),
    "no data": (no_data(DEEP[..., 0], 65535), GREY * ~LEFT),
    "no data, in 8 bits": (no_data(GREY, 255), GREY * ~LEFT),
    "no data, rounded": (no_data(DEEP[..., 0].astype("f4"), np.finfo("f4").max, "3.40282e+38"), GREY * ~LEFT),
    "alpha": (with_alpha(RGB, 255, "unassalpha"), np.where(LEFT[..., None], 255, RGB)),
    "deep alpha": (with_alpha(DEEP, 65535, "assocalpha"), np.where(LEFT[..., None], 255, RGB)),
    "CMYK": (by_pillow(RGB, mode="CMYK"), RGB),
    "LZW": (by_pillow(RGB, compression="tiff_lzw"), RGB),
    "fax": (by_pillow(LEFT, compression="group4"), 255 * LEFT),
}


@pytest.fixture(scope="module")
def manuals_decoded():
    code = re.search("## Images\n\n```python\n(.*?)```", MANUAL.read_text("utf-8"), re.DOTALL)[1]
    names = {"steps": {"pixel_range": RANGE, "draft_size": None, "tiff_reader": "tifffile"}}
    exec(re.sub(r"(?m)^.*(onnxruntime|session|about).*$", "", code), names)
    return names["decoded"]


@pytest.mark.parametrize("case", CASES)
def test_it_is_read_as_its_tags_say(case, manuals_decoded):
    write, shown = CASES[case]
    write("x.tif")
    shown = np.dstack([shown] * 3) if shown.ndim == 2 else shown
    assert np.array_equal(decode("x.tif", None, RANGE), shown)
    assert np.array_equal(decode("x.tif", None, RANGE, Path("x.tif").read_bytes()), shown)
    assert np.array_equal(manuals_decoded("x.tif").transpose(1, 2, 0), shown)


@pytest.mark.parametrize("mode", ["RGB", "YCbCr", "L"])
def test_jpeg_within_one_is_read(mode):
    by_pillow(np.full((16, 16, 3), (200, 90, 30), np.uint8), mode=mode, compression="jpeg")("x.tif")
    with Image.open("x.tif") as image:
        np.testing.assert_allclose(np.asarray(decode("x.tif"), int), image.convert("RGB"), atol=2)


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (written(np.dstack([RGB, GREY]), photometric="rgb", extrasamples=["unspecified"]), "4 bands"),
        (written(np.dstack([DEEP, DEEP]), photometric="minisblack", planarconfig="contig"), "6 bands"),
        (by_pillow(*PLANES, *PLANES[:2]), "5 pages"),
        (by_pillow(RGB, RGB), "2 pages of 3 band"),
        (by_pillow(GREY, GREY[:, :7]), "pages differ"),
        (lambda path: Path(path).write_bytes(b"II*\0" + bytes(range(40))), "TIFF"),
    ],
)
def test_what_three_channels_cannot_hold_is_refused(write, words):
    write("x.tif")
    with pytest.raises(InputError, match=rf"x\.tif.*{words}"):
        decode("x.tif")


def test_one_that_pillow_has_only_opened_keeps_its_pages():
    by_pillow(*PLANES)("x.tif")
    with Image.open("x.tif") as image:
        assert np.array_equal(ImageFiles([image])[0], RGB)


def test_no_data_has_no_part_in_the_range():
    for number, folder in enumerate(("d/a/cat", "d/a/dog", "d/b/cat", "d/b/dog")):
        Path(folder).mkdir(parents=True)
        no_data(np.linspace(0.2, 0.7, 54, dtype=np.float32).reshape(6, 9) + number / 1e4, -9999)(f"{folder}/0.tif")
    assert fastdg.read_data("d", image_size=8).train.x.pixel_range == pytest.approx([0.23, 0.7], abs=0.01)


@pytest.mark.parametrize("kind", ["image", "array"])
def test_a_stored_model_reads_the_first_page_as_it_did(kind):
    by_pillow(*np.full((3, 4, 4), [[[10]], [[20]], [[30]]], np.uint8))("x.tif")
    stored = {"kind": kind, "shape": [3, 4, 4], "pixel_max": 255.0}
    stored |= {"size": 4, "stored_size": 4} if kind == "image" else {}
    old = migrations.model({"format_version": 2, "preprocessing": stored}, {})[0]["preprocessing"]
    new = json.loads(json.dumps(state_of(restored(stored))))
    found = [restored(state).preprocess("x.tif", Context())[:, 0, 0].tolist() for state in (old, new)]
    assert found == [[10, 10, 10], [10, 20, 30]]


@pytest.mark.parametrize("frozen", [False, True])
def test_adapt_reads_the_training_images_as_the_stored_model_did(frozen):
    for domain, label in np.ndindex(2, 2):
        Path(f"d/{domain}/{label}").mkdir(parents=True)
        by_pillow(*np.full((3, 4, 4), [[[10 + label]], [[20 + domain]], [[30]]], np.uint8))(f"d/{domain}/{label}/0.tif")
    data = {"source": "d", "image_size": 4, "augment": False}
    experiment = fastdg.Experiment(data, {"backbone": "linear", "freeze_backbone": frozen})
    task = encoded(read(Request(**data)), experiment.model, Context())
    stored = copy.deepcopy(task.encoder)
    stored.of_inputs().tiff_reader = "pillow"
    today, then = (next(Loader().in_order(one.train, 1)).view(3, -1) for one in (task, as_the_model_saw(task, stored)))
    assert (
        torch.equal(then[0], today[0]) and (then[2] < today[2]).all()
    )  # Pillow gives the first page for every colour.


def test_the_caches_keep_the_two_readers_apart():
    by_pillow(*np.full((3, 4, 4), [[[10]], [[20]], [[30]]], np.uint8))("x.tif")
    cache = Cache(Path("cache"), 2**20)
    both = [SizedImages(ImageFiles(["x.tif"]).read_by(name), 4, 4, cache=cache) for name in ("pillow", "tifffile")]
    assert [images.open_cache().rows[0, :, 0, 0].tolist() for images in both] == [[10, 10, 10], [10, 20, 30]]
    assert recipe_of(both[0]) != recipe_of(both[1])
