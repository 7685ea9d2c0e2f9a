import csv
import errno
import json
import multiprocessing
import os
import runpy
import shutil
import signal
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import HANG
from PIL import Image
from safetensors.torch import load_file
from torch import nn

import fastdg
from fastdg.cli import main
from fastdg.data import cache, decoded, images, loading, rendering
from fastdg.data.loading import Loader, Pick
from fastdg.train.method import RunContext

RELEASED = Path(__file__).parents[1] / "fixtures" / "images-v1"
COUNT, SIZE, SIDE = 18, 8, 9
BYTES = COUNT * 3 * SIDE * SIDE
TRAIN = "train --data photos --backbone net.py --image-size 8 --method erm --epochs 1 --batch-size 4 --test-domains c"


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    """The working folder has 18 JPEGs in photos/, and a small backbone in net.py."""
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def decodes(monkeypatch):
    """The files that this process has decoded."""
    seen, decode = [], images.decode
    monkeypatch.setattr(images, "decode", lambda path, *how: seen.append(path) or decode(path, *how))
    return seen


def pixels(size=SIZE, **options):
    data = fastdg.read_data("photos", image_size=size, **options).train
    return torch.cat(list(Loader().in_order(data, 5)))


def entries():
    return cache.Cache.at().entries()


def train(*flags, out="run"):
    assert main([*TRAIN.split(), *flags, "--out", out]) == 0
    return load_file(f"{out}/model.safetensors")


def forked(function):
    process = multiprocessing.get_context("fork").Process(target=function)
    process.start()
    return process


def paint(path, colour):
    """Every such file is of one length."""
    Image.new("RGB", (12, 12), colour).save(path, "BMP")


def test_each_file_is_decoded_once_for_every_pass_and_every_choice_of_domains(decodes):
    first = pixels()
    assert len(decodes) == COUNT
    assert torch.equal(pixels(), first) and torch.equal(pixels(test_domains=["c"]), first[:12])
    assert len(decodes) == COUNT and len(entries()) == 1
    assert torch.equal(pixels(cache=False), first) and len(decodes) == 2 * COUNT


def test_another_size_or_way_of_decoding_has_an_entry_of_its_own():
    for options in ({}, {"size": 16}, {"size": SIDE, "full_decode": True}):
        assert torch.equal(pixels(**options), pixels(cache=False, **options))
    assert len(entries()) == 3


@pytest.mark.parametrize("change", ["replaced", "swapped", "added", "removed"])
def test_a_change_to_the_files_leaves_no_stale_row(change, monkeypatch):
    monkeypatch.setattr(decoded, "CLOCK_TICK_NS", 0)  # as for files that have long been there
    one, other = Path("photos/a/x/0.jpg"), Path("photos/b/y/1.jpg")
    paint(one, "red")
    paint(other, "green")
    before, status = pixels(), one.stat()
    if change == "replaced":  # As `cp -p` would: the same file, of the same length and date.
        paint(one, "blue")
        os.utime(one, ns=(status.st_atime_ns, status.st_mtime_ns))
        while one.stat().st_ctime_ns == status.st_ctime_ns:
            os.utime(one, ns=(status.st_atime_ns, status.st_mtime_ns))
    elif change == "swapped":
        one.rename("aside")
        other.rename(one)
        Path("aside").rename(other)
    elif change == "added":
        paint("photos/a/x/00.jpg", "blue")
    else:
        one.unlink()
    assert torch.equal(pixels(), pixels(cache=False)) and not torch.equal(pixels(), before)


def test_a_file_rewritten_within_one_tick_of_a_coarse_clock_is_decoded_again(monkeypatch):
    paint("photos/a/x/0.jpg", "red")
    stamp, stamps = decoded.stamp_of, {}
    monkeypatch.setattr(decoded, "stamp_of", lambda file: stamps.setdefault(file, stamp(file)))
    monkeypatch.setattr(decoded, "CLOCK_TICK_NS", 10**12)
    assert pixels()[0, :, 0, 0].tolist() == [255, 0, 0]
    paint("photos/a/x/0.jpg", "blue")
    assert pixels()[0, :, 0, 0].tolist() == [0, 0, 255]


def test_data_that_was_read_earlier_sees_a_replaced_file_too():
    data = fastdg.read_data("photos", image_size=SIZE).train
    next(Loader().in_order(data, 5))
    paint("photos/a/x/0.jpg", "blue")
    assert next(Loader().in_order(data, 5))[0, :, 0, 0].tolist() == [0, 0, 255]


def test_a_damaged_image_is_named_from_a_warm_cache_too_and_never_read_as_black():
    Path("photos/a/y/1.jpg").write_bytes(b"")
    for _ in ("cold", "warm"):
        with pytest.raises(ValueError, match=r"y.1\.jpg"):
            pixels()
    assert len(pixels(skip_bad_images=True)) == COUNT - 1 and len(entries()) == 1


def test_an_entry_whose_writer_was_killed_is_not_read_and_is_cleaned_up(capsys):
    def die_halfway():
        decode = images.decode

        def decode_or_die(path, *how):
            return os.kill(os.getpid(), signal.SIGKILL) if Path(path).parts[-3] == "c" else decode(path, *how)

        images.decode, decoded.BLOCK = decode_or_die, 4
        fastdg.read_data("photos", image_size=SIZE, skip_bad_images=True)

    (writer := forked(die_halfway)).join()
    assert writer.exitcode == -signal.SIGKILL
    assert main(["cache"]) == 0 and "(unfinished)" in capsys.readouterr().out
    assert torch.equal(pixels(), pixels(cache=False)) and [entry.whole for entry in entries()] == [True]


@pytest.mark.parametrize("name", [decoded.PIXELS, decoded.RECORD])
@pytest.mark.parametrize("harm", [lambda file: os.truncate(file, file.stat().st_size // 2), os.unlink])
def test_an_entry_that_has_lost_a_part_is_built_again(name, harm, cache_folder, decodes):
    right = pixels()
    harm(*cache_folder.glob(f"*/{name}"))
    assert torch.equal(pixels(), right) and torch.equal(pixels(), right) and len(decodes) == 2 * COUNT


def test_a_second_process_waits_for_the_first_and_decodes_nothing(decodes, monkeypatch):
    context = multiprocessing.get_context("fork")
    writing, waited_for = context.Event(), context.Event()

    def write_slowly():
        decode = images.decode
        images.decode = lambda *args: writing.set() or (waited_for.wait(HANG) and decode(*args))
        fastdg.read_data("photos", image_size=SIZE, skip_bad_images=True)

    writer = forked(write_slowly)
    assert writing.wait(HANG)
    assert cache.Cache.at().clear() == [] and len(entries()) == 1  # What is being written stays.
    bar = cache.tqdm
    monkeypatch.setattr(cache, "tqdm", lambda **options: waited_for.set() or bar(**options))
    shared = pixels()
    writer.join()
    assert writer.exitcode == 0 and waited_for.is_set() and decodes == []
    assert torch.equal(shared, pixels(cache=False))


@pytest.mark.parametrize(
    ("lack", "reason"),
    [("limit", "FASTDG_CACHE_GB"), ("space", "no room"), ("space later", "No space left"), ("folder", "directory")],
)
def test_with_no_room_it_trains_the_same_and_says_why(lack, reason, monkeypatch, capsys):
    def full(folder):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with_cache = train("--cache-dir", "roomy", out="cached")
    assert "the decoded images take" in (said := capsys.readouterr().err) and str(Path("roomy").absolute()) in said
    if lack == "limit":
        monkeypatch.setenv("FASTDG_CACHE_GB", str(BYTES / 2e9))
    elif lack == "space":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=cache.KEPT_FREE + BYTES - 1))
    elif lack == "space later":
        monkeypatch.setattr(cache, "_flush", full)
    else:
        monkeypatch.setenv("FASTDG_CACHE_DIR", "net.py/cache")
    torch.testing.assert_close(train(), with_cache, rtol=0, atol=0)
    (note,) = (line for line in capsys.readouterr().err.splitlines() if "cache" in line)
    assert "going on without the cache" in note and reason in note and entries() == []
    with pytest.warns(RuntimeWarning, match=reason):
        pixels()


def test_the_least_recently_used_entry_makes_room(cache_folder, monkeypatch, decodes):
    monkeypatch.setattr(decoded, "CLOCK_TICK_NS", 0)
    monkeypatch.setenv("FASTDG_CACHE_GB", str(2.2 * BYTES / 1e9))
    for age, size in enumerate((8, 7)):
        known = set(cache_folder.glob("*.fastdg"))
        pixels(size)
        os.utime(*set(cache_folder.glob("*.fastdg")) - known, (age, age))
    pixels(8)  # It was the older, and is now the last used.
    pixels(6)
    assert len(entries()) == 2 and sum(entry.size for entry in entries()) <= 2.2 * BYTES
    decodes.clear()
    pixels(8)
    assert decodes == []


def test_the_command_shows_and_clears_it_and_spares_other_files_and_a_run_under_way(cache_folder, capsys):
    data, loader = fastdg.read_data("photos", image_size=128).train, Loader()
    before = torch.cat(list(loader.in_order(data, 5)))
    (own := cache_folder / "thesis.txt").write_text("mine")
    assert main(["cache"]) == 0 and f"{cache_folder} holds 1.2 MB, of at most 50.0 GB" in capsys.readouterr().out
    assert main(["cache", "--clear"]) == 0 and "freed 1.2 MB" in capsys.readouterr().out
    assert [path for path in cache_folder.rglob("*") if path.stat().st_size] == [own]
    assert torch.equal(torch.cat(list(loader.in_order(data, 5))), before) and entries() == []


@pytest.mark.parametrize("limit", ["lots", "-1", "nan"])
def test_a_limit_that_is_no_size_is_refused(limit, monkeypatch, capsys):
    monkeypatch.setenv("FASTDG_CACHE_GB", limit)
    assert main(["cache"]) == 2 and "FASTDG_CACHE_GB must be a number" in capsys.readouterr().err


@pytest.mark.parametrize("method", ["matchdg", "mixup"])
def test_a_run_repeats_bit_for_bit_whatever_the_cache_and_the_workers(method, cache_folder):
    flags = ["--method", method, *(["--contrastive-epochs", "1"] if method == "matchdg" else [])]
    first = train(*flags, "--no-cache", "--workers", "0", out="uncached")
    others = [train(*flags, "--no-cache", "--workers", "2", out="workers")]
    assert not cache_folder.exists()
    others += [train(*flags, out="cold"), train(*flags, "--workers", "1", out="warm")]
    assert len(entries()) == 1
    torch.testing.assert_close(others, [first] * 3, rtol=0, atol=0)
    unaugmented = train(*flags, "--no-augment", out="plain")
    assert not all(torch.equal(first[name], unaugmented[name]) for name in first)


@pytest.mark.parametrize("flags", [[], ["--no-cache"]])
def test_training_embedding_evaluation_and_predict_see_the_same_pixels(flags, monkeypatch):
    seen, phase = defaultdict(set), ["evaluation"]

    def note_inputs(module, inputs):
        if isinstance(module, nn.Conv2d):
            rows = [row for row in inputs[0].detach().cpu() if len(row[0].unique()) > 1]  # A blank one finds the width.
            seen["training" if module.training else phase[-1]] |= {row.numpy().tobytes() for row in rows}

    def infer(context, *args, infer=RunContext.infer):
        phase.append("embedding")
        yield from infer(context, *args)
        phase.pop()

    monkeypatch.setattr(RunContext, "infer", infer)
    with nn.modules.module.register_module_forward_pre_hook(note_inputs):
        train("--method", "matchdg", "--contrastive-epochs", "1", "--no-augment", "--precision", "float32", *flags)
        phase.append("predict")
        assert main(["predict", "run", "photos", "--trust-code"]) == 0
    assert len(seen["predict"]) == COUNT and seen["predict"] <= seen["evaluation"]
    assert len(seen["embedding"]) == 11 and seen["embedding"] <= seen["predict"]
    assert seen["training"] == seen["embedding"]


def test_a_loaded_model_prepares_a_path_or_an_opened_image_as_the_cache_does():
    train()
    preprocess = fastdg.load("run", trust_code=True).preprocess
    with Image.open(path := "photos/a/x/0.jpg") as image:
        assert torch.equal(preprocess(path), pixels()[0]) and torch.equal(preprocess(image), pixels()[0])
        assert image.size == (48, 40)


def varied_picks():
    samples = torch.tensor([17, 3, 3, 8])
    mixed = {"partners": torch.tensor([0, -1, 9, 8]), "lam": torch.tensor([0.3, 1, 0.5, 0.9])}
    return [Pick(samples), Pick(samples, seed=1), Pick(samples, **mixed), Pick(samples, **mixed, seed=2)]


@pytest.mark.parametrize("fits", [True, False])
def test_on_a_gpu_it_is_uploaded_once_if_it_fits_and_else_streamed_from_pinned_buffers(fits, counted, monkeypatch):
    data, loader = fastdg.read_data("photos", image_size=32).train, Loader(torch.device("cuda", 0), workers=0)
    row = 3 * data.x.side**2
    free = COUNT * row / loading.RESIDENT_SHARE - (0 if fits else 1)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free, 10**12))
    with counted() as before:
        loader.keep_on_device(data)
    with counted() as during:
        batches = list(loader.load(data, varied_picks()))
    assert sum(copy.nbytes for copy in before.copies) == (COUNT * row if fits else 0)
    assert [copy.nbytes / row for copy in during.copies if copy.nbytes >= row] == ([] if fits else [4, 4, 7, 7])
    assert all(copy.pinned for copy in during.copies) and during.waits == []
    assert all(x.is_cuda for x in batches)
    torch.testing.assert_close([x.cpu() for x in batches], list(Loader().load(data, varied_picks())))


def test_streamed_rows_are_read_a_few_batches_ahead_and_no_more():
    rows, asked = torch.arange(20, dtype=torch.uint8).view(20, 1), []
    batches = rendering.read_ahead(rows, (asked.append(i) or np.array([i, 19 - i]) for i in range(10)), pin=False)
    first = next(batches)
    assert 1 < len(asked) < 10
    assert [batch.flatten().tolist() for batch in (first, *batches)] == [[i, 19 - i] for i in range(10)]


def test_a_model_that_the_release_trained_on_files_predicts_as_it_did(capsys):
    assert main(["predict", "augmented", "photos", "--trust-code"]) == 0
    texts = capsys.readouterr().out, Path("predictions.csv").read_text()
    now, then = (list(csv.reader(text.splitlines()))[1:] for text in texts)
    assert [row[:2] for row in now] == [row[:2] for row in then] and len(now) == COUNT
    assert [float(row[2]) for row in now] == pytest.approx([float(row[2]) for row in then], abs=1e-5)


@pytest.mark.not_repeated
@pytest.mark.parametrize("name", ["unaugmented", "augmented"])
@pytest.mark.parametrize("spelt_out", [True, False])
def test_the_releases_checkpoint_continues_within_its_epoch(name, spelt_out):
    """Augmentation is drawn in another way now, so only the run without it can end where the release's did."""
    recorded = runpy.run_path(str(RELEASED.parent / "images.py"))
    flags = f"{recorded['COMMON']} {recorded['RUNS'][name]}" if spelt_out else "--data photos"
    saved = torch.load(f"{name}/checkpoint.pt", weights_only=True)
    assert (saved["format_version"], saved["loop"]["epoch"], saved["loop"]["step"]) == (1, 1, 1)
    Path(name, "model.safetensors").unlink()
    assert main(["train", *flags.split(), "--device", "cpu", "--out", name, "--resume"]) == 0
    history = [json.loads(line) for line in Path(name, "metrics.jsonl").read_text().splitlines()]
    assert history[0] == {"format_version": 1} | saved["history"][0] and [record["epoch"] for record in history] == [
        1,
        2,
        3,
    ]
    assert fastdg.Predictor.load(name, trust_code=True).encoder.stored_size is None
    if name == "unaugmented":
        reached, expected = (load_file(folder / name / "model.safetensors") for folder in (Path(), RELEASED))
        torch.testing.assert_close(reached, expected, rtol=1e-4, atol=1e-5)
