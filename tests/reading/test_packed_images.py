"""Images inside tar shards, Parquet files and saved `datasets`, which must behave as loose files do."""

import errno
import gzip
import io
import json
import pickle
import re
import shlex
import shutil
import tarfile
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from commands import predicted, refused, run
from PIL import Image
from pyarrow import parquet

import fastdg
from fastdg.data.cache import Cache
from fastdg.data.loading import Loader
from fastdg.data.previews import name_of, picture_of
from fastdg.reading import tars
from fastdg.reading.sources import read
from fastdg.reading.task import Request

DOMAINS, CLASSES, COUNT = ["cartoon", "photo", "sketch"], ["cat", "dog"], 48
TINY = "--backbone cnn --image-size 8 --method erm --epochs 1"
FEATURES = {"info": {"features": {"label": {"_type": "ClassLabel", "names": CLASSES}}}}


def image(seed, kind="PNG", dtype=np.uint8):
    pixels = np.random.default_rng(seed).integers(250, size=(9, 8, 3)).astype(dtype)
    Image.fromarray(pixels if dtype == np.uint8 else 10 * pixels[..., 0]).save(file := io.BytesIO(), kind)
    return file.getvalue()


def rows(**options):
    """In the order of a folder's."""
    kinds = ["PNG", "TIFF", "JPEG"][: 2 if options else 3]
    return [
        {"key": f"{n:03}", "bytes": image(n, kinds[n % len(kinds)], **options)}
        | {"label": CLASSES[n // 8 % 2], "domain": DOMAINS[n // 16]}
        for n in range(COUNT)
    ]


def write_tar(path, members):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for name, contents in members:
            (member := tarfile.TarInfo(name)).size = len(contents)
            tar.addfile(member, io.BytesIO(contents))


def members(some):
    for row in some:
        yield f"{row['key']}.jpg", row["bytes"]
        yield f"{row['key']}.json", json.dumps({"label": row["label"], "domain": row["domain"], "tags": [1]}).encode()


def as_table(some, cell):
    columns = {"image": list(map(cell, some)), "label": [CLASSES.index(row["label"]) for row in some]}
    return pa.table(
        columns | {"domain": [row["domain"] for row in some]}, metadata={"huggingface": json.dumps(FEATURES)}
    )


def struct(row):
    return {"bytes": row["bytes"], "path": f"{row['key']}.jpg"}


def loose_path(row):
    return f"loose/{row['domain']}/{row['label']}/{row['key']}.png"


def write(layout, samples, folder=None):
    (folder := Path(folder or layout)).mkdir(exist_ok=True)
    for row in samples if layout in ("loose", "paths") else ():
        Path(loose_path(row)).parent.mkdir(parents=True, exist_ok=True)
        Path(loose_path(row)).write_bytes(row["bytes"])
    cells = {
        "parquet": struct,
        "binary": lambda row: row["bytes"],
        "paths": lambda row: {"bytes": row["bytes"] if row["key"] == "005" else None, "path": loose_path(row)},
    }
    for number, some in enumerate(samples[start : start + 16] for start in range(0, len(samples), 16)):
        if layout == "tars":
            write_tar(folder / f"{number:06}.tar", members(some))
        elif layout == "saved":
            table = as_table(some, struct)
            with pa.ipc.new_stream(folder / f"data-{number}.arrow", table.schema) as writer:
                writer.write_table(table, 5)
            files = [{"filename": f"data-{one}.arrow"} for one in range(number + 1)]
            (folder / "state.json").write_text(json.dumps({"_data_files": files}))
            (folder / "dataset_info.json").write_text("{}")
        elif layout != "loose":
            parquet.write_table(as_table(some, cells[layout]), folder / f"{number}.parquet", row_group_size=5)


def seen(source, workers=0, **options):
    data = fastdg.read_data(source, image_size=8, **options).train
    pixels = torch.cat(list(Loader(workers=workers).in_order(data, 16)))
    about = data.classes, data.domain_names, data.labels.tolist(), data.domains.tolist()
    return pixels.tolist(), about, data.x.digest(data.positions.numpy())


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("dtype", [{}, {"dtype": np.uint16}], ids=["8 bits", "16 bits"])
@pytest.mark.parametrize("layout", ["tars", "parquet", "binary", "paths", "saved"])
def test_each_layout_gives_the_pixels_labels_and_identity_of_loose_files(layout, dtype):
    write("loose", rows(**dtype))
    write(layout, rows(**dtype))
    assert seen(layout) == seen(layout, cache=False) == seen("loose")


@pytest.mark.parametrize("layout", ["tars", "parquet"])
def test_other_processes_read_them_and_eviction_does_no_harm(layout):
    write(layout, rows())
    assert seen(layout, workers=1, cache=False) == seen(layout)
    images = read(Request(source=layout)).train.x
    assert pickle.loads(pickle.dumps(images))[40] == (expected := images[40])
    assert Cache.at().clear() and images[40] == expected == images.some([3, 40])[1]


def test_patterns_name_shards():
    write("tars", rows())
    for source, count in (("tars/{000000..000001}.tar", 32), ("tars/*.tar", 48), ("tars/000002.tar", 16)):
        assert len(read(Request(source=source)).train) == count
    assert "tars/000003.tar is missing" in refused("data tars/{000000..000003}.tar")


def test_a_tar_may_have_cls_files_masks_and_links_and_its_path_may_give_its_domain_and_split():
    for number, name in enumerate(["domain=a/train-0", "domain=b/train-0", "domain=b/val-0"]):
        own = [(f"./x/{number}{n}.{end}", image(n)) for end in ("PNG", "mask.png") for n in range(2)]
        own += [(f"./x/{number}{n}.cls", b"%d\n" % n) for n in range(3)] + [("x/._00.png", b""), ("README.md", b"")]
        write_tar(f"set/{name}.tar", own)
        with tarfile.open(f"set/{name}.tar", "a") as tar:
            link = tarfile.TarInfo(f"./x/{number}2.png")
            link.type, link.linkname = tarfile.LNKTYPE, f"./x/{number}1.PNG"
            tar.addfile(link)
    task = read(Request(source="set"))
    assert (task.train.labels.tolist(), task.train.domain_names, len(task.val)) == ([0, 1, 2] * 2, ["a", "b"], 3)
    assert task.train.x[2] == task.train.x[1] != task.train.x[0]
    assert "'x/02' of set/domain=a/train-0.tar has no image, nor have 2 more" in refused(
        "data set --path-column mask.png"
    )


def test_a_folder_of_images_may_hold_its_own_archive():
    write("loose", rows())
    Path("loose/all.tar.gz").write_bytes(b"")
    assert len(read(Request(source="loose")).train) == COUNT


def test_the_guides_commands_run_and_answers_are_named_as_the_data_names_them():
    for layout, folder in {"tars": "shards", "parquet": "pictures", "saved": "saved_pictures", "binary": None}.items():
        write(layout, rows(), folder)
    guide = (Path(__file__).parents[2] / "docs/guides/scale.md").read_text()
    commands = re.findall(r"^fastdg (.*)", guide.split("## Images in shards")[1].split("\n## ")[0], re.MULTILINE)
    assert len(commands) == 4
    for words in (shlex.split(command, comments=True) for command in commands):
        run(shlex.join(words) + f" {TINY}" * (words[0] == "train"))
    run(shlex.join(words))  # It replaces its own answers.
    keys = [row["key"] for row in rows()]
    answers = predicted("runs/tars shards --keep-columns domain", dtype=str)
    assert answers["name"].tolist() == keys and answers["domain"].tolist() == [row["domain"] for row in rows()]
    assert predicted("runs/tars pictures")["name"].tolist() == [f"{key}.jpg" for key in keys]
    numbered = predicted("runs/tars binary", dtype=str)
    assert numbered["name"].tolist() == list(map(str, range(COUNT)))
    assert numbered["probability"].equals(answers["probability"])
    assert "16 with a label" in run("adapt runs/tars shards/000002.tar --out adapted").out


def test_features_are_shared_with_loose_files_and_a_run_resumes_only_on_the_same_bytes(device):
    write("loose", samples := rows())
    write("tars", samples)
    frozen = f"--backbone cnn --image-size 8 --device {device}"
    run(f"embed tars --unlabelled {frozen} --out tars.npz")
    stored = {entry.name: entry.size for entry in Cache.at().entries() if "features" in entry.name}
    run(f"embed loose {frozen} --out loose.npz")
    assert stored and stored == {entry.name: entry.size for entry in Cache.at().entries() if "features" in entry.name}
    assert (
        np.array_equal(np.load("tars.npz")["x"], np.load("loose.npz")["x"]) and np.load("tars.npz")["name"][7] == "007"
    )
    run(f"train --data tars {TINY} --out run")
    run(f"train --data tars {TINY} --out run --resume")
    samples[20]["bytes"] = image(99)
    write("tars", samples)
    assert "data" in refused(f"train --data tars {TINY} --out run --resume")


def test_copies_are_found_and_samples_are_shown():
    samples = rows()
    samples[40]["bytes"] = samples[3]["bytes"]
    write("tars", samples)
    assert "also training samples): 040" in "".join(run(f"train --data tars --test-domains sketch {TINY}"))
    data = fastdg.read_data("tars", image_size=8).train
    assert name_of(data, 5) == "005" and picture_of(data, 3, 255) == picture_of(data, 40, 255) != picture_of(
        data, 5, 255
    )


@pytest.mark.parametrize("layout", ["tars", "parquet"])
def test_bad_images_are_named_or_skipped(layout):
    samples = rows()
    samples[20]["bytes"] = b"SECRET" * 9
    write(layout, samples)
    said = refused(f"train --data {layout} {TINY}")
    assert re.search(rf"the image 020\S* in {layout}/0*1\..*--skip-bad-images", said) and "SECRET" not in said
    samples[40]["bytes"] = b""
    write(layout, samples)
    assert re.search(rf"'040\S*' of {layout}/0*2\.\w+ has no image; --skip-bad-images", refused(f"data {layout}"))
    with pytest.warns(UserWarning, match="skipped 1"):
        assert len(fastdg.read_data(layout, image_size=8, skip_bad_images=True).train) == COUNT - 2


HARMS = {
    "cut in an image": lambda whole: whole[:600],
    "cut between samples": lambda whole: whole[: whole.index(b"020.jpg")],
    "a damaged header": lambda whole: whole.replace(b"020.jpg", b"SECRET!"),
    "a hole": lambda whole: whole[: whole.index(b"020.jpg")] + bytes(4096) + whole[-8192:],
    "empty": lambda whole: b"",
}


@pytest.mark.parametrize("harm", HARMS)
def test_a_damaged_tar_is_named(harm):
    write("tars", rows())
    (shard := Path("tars/000001.tar")).write_bytes(HARMS[harm](shard.read_bytes()))
    assert "tars/000001.tar is cut short or damaged; copy" in (said := refused("data tars")) and "SECRET" not in said


@pytest.mark.parametrize("name", ["9.tar", "9.tar.gz", "9.tgz"])
def test_a_compressed_tar_is_named(name):
    write("tars", rows())
    Path("tars", name).write_bytes(gzip.compress(Path("tars/000001.tar").read_bytes()))
    assert f"tars/{name} is compressed as a whole, so it cannot be read at random; unpack it" in refused("data tars")


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ([("a.jpg", image(0))], "the sample 'a' of tars/9.tar has no"),
        ([("a.jpg", image(0)), ("a.json", b'{"domain": "photo"}')], "the sample 'a' of tars/9.tar has no label"),
        ([("a.jpg", image(0)), ("a.json", b"{SECRET")], "'a' of tars/9.tar has a .json that cannot be read"),
        ([("a.jpg", image(0)), ("a.jpg", image(1))], "tars/9.tar has 'a.jpg' twice"),
        ([("a.jpg", image(0)), ("a.png", image(1))], "several images (jpg, png); name one with --path-column"),
        ([("a.wav", b"SECRET"), ("a.cls", b"1")], "tars/9.tar holds no image"),
    ],
    ids=["alone", "no label", "bad JSON", "twice", "two images", "sounds"],
)
def test_an_odd_sample_is_named(own, message):
    write("tars", rows())
    write_tar("tars/9.tar", own)
    assert message in (said := refused("data tars")) and "SECRET" not in said


def test_keys_that_repeat_between_shards_are_noted_and_told_apart():
    write("tars", rows())
    shutil.copy("tars/000001.tar", "tars/9.tar")
    task = read(Request(source="tars"))
    assert "as '016' does in tars/000001.tar and tars/9.tar" in task.notes[0]
    assert str(task.train.x.paths[COUNT]) == "9.tar/016"


@pytest.mark.parametrize(
    ("layout", "name"), [("parquet", "0.parquet"), ("parquet", "1.parquet"), ("saved", "data-1.arrow")]
)
def test_a_table_that_is_cut_short_is_named(layout, name):
    write(layout, rows())
    (shard := Path(layout, name)).write_bytes(shard.read_bytes()[:-8])
    assert f"{shard} is cut short or damaged" in refused(f"data {layout}")


def test_a_table_of_another_schema_is_named():
    write("parquet", rows())
    parquet.write_table(as_table(rows(), struct).drop_columns("image"), "parquet/9.parquet")
    assert "parquet/9.parquet is of another schema" in refused("data parquet")


def test_each_shard_is_indexed_once_and_a_full_disk_loses_none(monkeypatch):
    write("tars", rows())
    index_of, log = tars.index_of, Path("log")

    def logged(shard, field):
        if shard.stem == "000002" and not Path("room").exists():
            raise OSError(errno.ENOSPC, "No space left on device")
        with log.open("a") as file:
            print(shard.stem, file=file)
        return index_of(shard, field)

    monkeypatch.setattr(tars, "index_of", logged)
    assert re.search(r"needs [\d.]+ MB in the cache .* No space left", refused("data tars"))
    Path("room").touch()
    for _ in range(2):
        assert len(read(Request(source="tars")).train) == COUNT
    assert sorted(log.read_text().split()) == ["000000", "000001", "000002"]


def test_memory_is_some_100_bytes_a_sample_whatever_the_captions():
    count, numbers = 50_000, np.arange(50_000)
    columns = {"image": [image(0)[:60]] * count, "label": numbers % 7, "domain": np.array(DOMAINS)[numbers % 3]}
    parquet.write_table(pa.table(columns | {"caption": [f"{n:500}" for n in numbers]}), "many.parquet")
    read(Request(source="many.parquet"))
    tracemalloc.start()
    try:
        task = read(Request(source="many.parquet"))
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(task.train) == count and held < 100 * count and peak < 300 * count
