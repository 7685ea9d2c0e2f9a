"""Deep, turned and transparent images, in training, at `predict` and in an exported file."""

import re
import struct
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import torch
from commands import predicted, run, stored
from PIL import Image, ImageOps

import fastdg
from fastdg.data.framing import FILTERS, Framing
from fastdg.data.images import decode
from fastdg.encoding.pixels import FromDecoded

pytestmark = pytest.mark.not_repeated
MANUAL = Path(__file__).parents[2] / "docs/guides/export.md"
TRAIN = "train --data d --test-domains c --image-size 14 --out run"


@pytest.fixture(autouse=True)
def in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def noise(*shape, below=256, dtype=np.uint8):
    return np.random.default_rng(shape).integers(below, size=shape).astype(dtype)


def save(values, path):
    """Pillow cannot write 16 bits in each of three colours."""
    if values.ndim == 2:
        return Image.fromarray(values).save(path, "TIFF")
    header = struct.pack(">IIBBBBB", values.shape[1], len(values), 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    chunks = b"IHDR" + header, b"IDAT" + rows, b"IEND"
    framed = (struct.pack(">I", len(one) - 4) + one + struct.pack(">I", zlib.crc32(one)) for one in chunks)
    Path(path).write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def write_deep(dtype, black, white, shape=(16, 16)):
    """The class is the brightness, so a range for each image would lose it."""
    rng = np.random.default_rng(0)
    for domain, label, number in np.ndindex(3, 2, 6):
        (folder := Path("d", "abc"[domain], f"class{label}")).mkdir(parents=True, exist_ok=True)
        values = black + (white - black) * (0.6 * label + 0.4 * rng.random(shape))
        save(values.astype(dtype), folder / f"{number}.{'tif' if len(shape) == 2 else 'png'}")


def with_a_mistyped_tag(orientation):
    """EXIF whose XResolution, a fraction, holds text."""
    tags = struct.pack("<HHIHH", 0x0112, 3, 1, orientation, 0) + struct.pack("<HHI4s", 0x011A, 2, 4, b"abc\0")
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)


@pytest.mark.parametrize(
    ("dtype", "black", "white", "shape"),
    [
        (np.uint16, 0, 4095, (16, 16)),
        (np.uint16, 30, 90, (16, 16)),
        (np.int32, -1000, 400, (16, 16)),
        (np.float32, 0, 0.01, (16, 16)),
        (np.uint16, 300, 500, (16, 16, 3)),
    ],
)
def test_deep_images_share_one_range_that_is_fitted_on_training_and_saved(dtype, black, white, shape):
    write_deep(dtype, black, white, shape)
    for file in Path("d/c/class1").iterdir():
        save(np.full(shape, 3 * white, dtype), file)
    run(f"{TRAIN} --backbone linear --learner linear")
    assert fastdg.Predictor.load("run").encoder.pixel_range == pytest.approx([black, white], abs=(white - black) / 50)
    assert stored("run/results.json")["test_accuracy"] == 1
    assert predicted("run d/a")["class"].tolist() == ["class0"] * 6 + ["class1"] * 6


def test_8_bit_levels_in_a_wider_type_stay_as_they_are():
    write_deep(np.int32, 0, 252)
    first = fastdg.read_data("d", image_size=14).train.x.stored(0)
    assert np.array_equal(first[0], Image.open("d/a/class0/0.tif"))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_mistyped_tag_does_not_stop_an_image_from_being_turned(orientation):
    image, exif = Image.fromarray(noise(6, 9, 3)), Image.Exif()
    exif[0x0112] = orientation
    image.save("sound.jpg", exif=exif)
    image.save("mistyped.jpg", exif=with_a_mistyped_tag(orientation))
    assert np.array_equal(decode("mistyped.jpg"), ImageOps.exif_transpose(Image.open("sound.jpg")))


def test_tags_that_cannot_be_read_at_all_are_passed_over():
    Image.fromarray(pixels := noise(6, 9, 3)).save("x.png", exif=b"Exif\0\0no tags here")
    assert np.array_equal(decode("x.png"), pixels)


def write_awkward():
    photo, exif = Image.fromarray(noise(131, 90, 3)), Image.Exif()
    for exif[0x0112] in range(2, 9):
        photo.save(f"new/turned{exif[0x0112]}.jpg", exif=exif)
    photo.save("new/turned.tif", exif=exif)
    photo.save("new/mistyped.jpg", exif=with_a_mistyped_tag(6))
    photo.convert("CMYK").save("new/cmyk.jpg")
    photo.convert("1").save("new/sketch.png")
    photo.quantize(8).save("new/palette.gif", transparency=2)
    Image.fromarray(noise(33, 20, 4)).save("new/transparent.png")
    Image.fromarray(noise(20, 33, 2)).save("new/grey_and_transparent.png")
    Image.fromarray(noise(21, 30, below=5000, dtype=np.uint16)).save("new/deep.png", exif=exif)
    save(noise(21, 30, below=5000, dtype=np.float32), "new/floats.tif")
    save(noise(16, 16, 3, below=5000, dtype=np.uint16), "new/deep_colours.png")
    imagecodecs.imwrite("new/deep_and_transparent.png", noise(16, 16, 4, below=1 << 16, dtype=np.uint16))
    for height, width in ((1, 1), (3, 200), (16, 16), (700, 5)):
        Image.fromarray(noise(height, width, 3)).save(f"new/{height}x{width}.png")


def test_the_manuals_snippet_answers_as_predict_does():
    pytest.importorskip("onnxruntime")
    write_deep(np.uint16, 0, 4095)
    Path("new").mkdir()
    write_awkward()
    run(f"{TRAIN} --backbone cnn --image-size 16 --method erm --epochs 1")
    run("export run --out model.onnx")
    Image.new("RGB", (9, 9)).save("photo.jpg")
    exec(re.search("## Images\n\n```python\n(.*?)```", MANUAL.read_text("utf-8"), re.DOTALL)[1], snippet := {})
    model = fastdg.load("run")
    encoder = fastdg.Predictor.load("run").encoder
    framed = FromDecoded(encoder.framing, encoder.size, encoder.stored_size)
    for file in sorted(Path("new").iterdir()):
        x, pixels = snippet["decoded"](file)[None], model.preprocess(file)[None]
        assert torch.equal(framed(torch.from_numpy(x)), pixels), file
        logits, _ = snippet["session"].run(None, {"x": x})
        np.testing.assert_allclose(logits, model(pixels).detach(), atol=1e-5, err_msg=file.name)


@pytest.mark.parametrize("resample", FILTERS)
@pytest.mark.parametrize("rest", [(1.0, False, False), (1.15, True, False), (1.3, True, True), (1.15, False, True)])
def test_the_graph_frames_an_image_as_pillow_does(resample, rest):
    framing = Framing(resample, *rest)
    framed = FromDecoded(framing, 14, 14)
    for shape in ((5, 9), (14, 14), (61, 40), (37, 100), (230, 231)):
        pixels = noise(*shape, 3)
        found = framed(torch.from_numpy(pixels).permute(2, 0, 1)[None].float())[0].permute(1, 2, 0)
        assert np.array_equal(found, framing.square(Image.fromarray(pixels), 14)), shape
