import os
from pathlib import Path

import pytest
from helpers import listed

from fastdg import read_data
from fastdg.cli import main
from fastdg.data import images

SAMPLES = [(domain, label, f"{i}.png") for domain in ("amazon", "dslr") for label in ("mug", "train") for i in range(2)]
CLEAN = [("train", *sample) for sample in SAMPLES]


@pytest.mark.parametrize(
    "layout",
    [
        "{d}/images/{c}",
        "office/{d}/{c}",
        "v1/office/{d}/images/{c}",
        "train/{d}/{c}",
        "{d}/train/{c}",
        "{d}/{d}/{c}",
    ],
)
def test_a_tree_as_it_is_published_reads_as_the_clean_one(make, layout):
    make(*(f"d/{layout.format(d=d, c=c)}/{name}" for d, c, name in SAMPLES))
    assert listed(read_data("d")) == CLEAN


def test_a_wrapper_in_one_domain_and_an_eval_split_are_seen_through(make, capsys):
    make(*(f"d/{d}/{'images/' * (d == 'dslr')}{c}/{name}" for d, c, name in SAMPLES))
    assert listed(read_data("d")) == CLEAN
    make(*(f"e/{d}/{'eval' if name == '0.png' else 'train'}/{c}/{name}" for d, c, name in SAMPLES))
    assert {(split, name) for split, _, _, name in listed(read_data("e"))} == {("val", "0.png"), ("train", "1.png")}
    assert main(["data", "e"]) == 0 and "read as <domain>/<split>/<class>/<image>" in capsys.readouterr().out


def test_a_folder_for_each_clip_stays_inside_its_class(make):
    make(*(f"d/{d}/{c}/{d}-{c}-{clip}/1.png" for d in "ab" for c in "xy" for clip in range(2)))
    assert sorted(set(listed(read_data("d")))) == [("train", d, c, "1.png") for d in "ab" for c in "xy"]


def test_classes_alone_are_one_domain(make):
    make("d/cat/1.png", "d/dog/1.png")
    task = read_data("d")
    assert (task.train.classes, task.train.domain_names) == (["cat", "dog"], ["all"]) and "one domain" in task.notes[0]


def test_a_tree_that_can_be_read_in_two_ways_names_the_flag_that_settles_it(make):
    make(*(f"d/{year}/{d}/{c}/{name}" for year in (2023, 2024) for d, c, name in SAMPLES))
    with pytest.raises(ValueError, match="--folder-levels"):
        read_data("d")
    assert sorted(set(listed(read_data("d", folder_levels=["skip", "domain", "class"])))) == CLEAN


def test_one_class_in_all_is_refused(make, capsys):
    make("d/a/images/1.png", "d/b/images/1.png")
    assert (
        main(["train", "--data", "d", "--backbone", "cnn"]) == 2
        and "only one class, 'images'" in capsys.readouterr().err
    )
    assert main(["data", "d"]) == 0 and "will refuse" in capsys.readouterr().out


def test_office_31s_lists_keep_their_domains(make):
    make(*(f"d/{d}/images/{c}/{name}" for d, c, name in SAMPLES))
    for domain in ("amazon", "dslr"):
        lines = (f"./{d}/images/{c}/{name} {len(c)}\n" for d, c, name in SAMPLES if d == domain)
        Path(f"d/{domain}_list.txt").write_text(" " * 40_000 * (domain == "dslr") + "".join(lines))
    assert listed(read_data("d/amazon_list.txt")) == CLEAN[:4] and listed(read_data("d/dslr_list.txt")) == CLEAN[4:]
    Path("d/dslr_list.txt").write_text(Path("d/dslr_list.txt").read_text().strip())
    assert listed(read_data("d")) == CLEAN


def test_avif_is_read_and_heic_names_its_plug_in(make, monkeypatch):
    monkeypatch.setattr(images, "_formats", lambda: images.FORMATS)
    make("d/a/x/1.avif", "d/a/y/1.png")
    Path("d/a/y/2.HEIC").touch()
    task = read_data("d", image_size=4, skip_bad_images=True)
    assert len(task.train) == 2 and list(task.skipped) == ["HEIC, which needs a plug-in: pip install pillow-heif"]


def test_folders_past_the_limit_of_depth_are_refused(make):
    os.makedirs("d/" + "a/" * 60)
    with pytest.raises(ValueError, match="more than 40 deep"):
        read_data("d")
