import io
from pathlib import Path

import pytest
from helpers import listed

from fastdg import read_data

FILES = [
    f"{domain}/{label}/{i} a.png" for domain in ("Art", "Real World") for label in ("cat", "dog") for i in range(3)
]


@pytest.fixture
def images(make):
    make(*(f"set/images/{name}" for name in FILES))


def write_list(path, names, base, ending="\n"):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_bytes("".join(f"{name} {base + ('dog' in name)}{ending}" for name in names).encode())


@pytest.mark.parametrize(("base", "ending"), [(0, "\n"), (1, " \r\n\r\n")])
def test_lists_give_the_classes_and_domains_that_the_folders_give(images, base, ending):
    write_list("set/images/Art_train.txt", FILES[:6], base, ending)
    write_list("set/images/Real_World_train.txt", [name.replace("/", "\\") for name in FILES[9:]], base, ending)
    from_lists = listed(read_data("set/images"))
    for name in ("Art_train", "Real_World_train"):
        Path(f"set/images/{name}.txt").unlink()
    assert from_lists == [row for row in listed(read_data("set/images")) if row[1:3] != ("Real World", "cat")]


def test_pacs_lists_keep_their_splits_and_no_sample_is_in_two(images):
    for domain, names in (("art", FILES[:6]), ("real", FILES[6:])):
        for split, some in (("train", names), ("crossval", names[::3]), ("test", names)):
            write_list(f"set/lists/{domain}_{split}_kfold.txt", some, 1)
    task = read_data("set/lists", test_domains=["Real World"])
    assert {name: len(part) for name, part in task.parts().items()} == {"train": 4, "val": 2, "test": 6}
    assert {name for split, *_, name in listed(task) if split == "val"} == {"0 a.png"}


def test_where_folders_are_not_classes_the_numbers_and_the_files_names_serve(make):
    make("flat/1.png", "flat/2.png")
    Path("photo_train.txt").write_text("flat/1.png 10\nflat/2.png 9\n")
    assert listed(read_data("photo_train.txt")) == [("train", "photo", 9, "2.png"), ("train", "photo", 10, "1.png")]


@pytest.mark.parametrize(
    ("line", "words"), [("Art/cat/0 a.png", "line 2.*whole number"), ("Art/cat/gone.png 0", "line 2.*gone")]
)
def test_a_bad_line_is_named(images, line, words):
    Path("set/images/a.txt").write_text(f"Art/cat/1 a.png 0\n{line}\n")
    with pytest.raises((ValueError, OSError), match=words):
        read_data("set/images/a.txt")


CLEAN = "path,label,domain,split\n" + "".join(
    f"images/{name},{int('dog' in name)},{name.split('/')[0]},{['train', 'val', 'test'][i % 3]}\n"
    for i, name in enumerate(FILES)
)


def table(text, name="set/t.csv", **options):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_data(name, **options)


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda t: "\ufeff" + t.replace("\n", "\r\n"), id="byte-order mark and CRLF"),
        pytest.param(lambda t: t.replace("\n", "\r"), id="CR"),
        pytest.param(lambda t: "sep=;\n" + t.replace(",", ";"), id="semicolons"),
        pytest.param(lambda t: t.replace(",", "\t"), id="tabs"),
        pytest.param(
            lambda t: t.replace("path,label,domain,split", " File Name,LABEL ,Domain,Split"), id="header case"
        ),
        pytest.param(lambda t: t.replace("\n", ",,\n\n,,,\n"), id="blank rows and columns"),
        pytest.param(lambda t: "Our images, by domain; 2024\n\n" + t, id="title row"),
        pytest.param(lambda t: t.replace("/", "\\"), id="backslashes"),
        pytest.param(
            lambda t: "".join('"' + line.replace(",", '", "') + '"\n' for line in t.splitlines()), id="quotes"
        ),
        pytest.param(
            lambda t: t.replace(",1,", ",1.0,").replace("train", "0.00E+00").replace("test", "TEST"), id="numbers"
        ),
        pytest.param(lambda t: t.encode("utf-16"), id="UTF-16"),
        pytest.param(lambda t: t + t, id="pasted twice"),
    ],
)
def test_a_table_as_spreadsheets_save_it_reads_as_the_clean_one(images, change):
    clean = listed(table(CLEAN))
    assert clean[0] == ("test", "Art", 0, "2 a.png") and len(clean) == 12
    assert listed(table(change(CLEAN))) == clean


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (CLEAN.encode("utf-16-le"), "UTF-8"),
        (CLEAN.replace("label", "kind"), "no 'label' column.*kind.*--label-column"),
        (CLEAN.replace("split", "label"), "two columns"),
        (CLEAN.replace(",0,", ",,", 1), "line 2 of t.csv has no label"),
        (CLEAN.replace("val", "holdout"), "line 3.*holdout"),
        (CLEAN.replace("0 a.png", "0, a.png", 1), "line 2.*more cells"),
        (CLEAN.replace("dog/2", "dog/7"), "line 7.*7 a.png"),
        (CLEAN + "images/Art/cat/0 a.png,1,Art,train", "line 14 of t.csv and line 2"),
        (CLEAN.replace(",0,", ",#N/A,", 1), "line 2.*#N/A for its label"),
        (CLEAN[:24], "no rows"),
        ("", "no 'label' column"),
    ],
    ids=lambda value: value if len(value) < 45 else "",
)
def test_a_table_that_cannot_be_read_says_why(images, text, words):
    with pytest.raises((ValueError, OSError), match=words):
        table(text)


def test_columns_can_be_named_and_objects_given(images):
    text = io.StringIO("img_id,img_filename,y,bird,split,place\n")
    text.seek(0, 2)
    text.writelines(f"{i % 6},{name},0,{name.split('/')[1]},{i % 3},{i // 6}\n" for i, name in enumerate(FILES))
    task = table(text.getvalue(), data_dir="set/images", columns={"label": "Bird", "object": "img_id"})
    assert task.val.classes == ["cat", "dog"] and task.test.present_domains() == task.train.present_domains() == [0, 1]
    assert task.train.objects.tolist() == [0, 3, 0, 3]


def test_names_that_only_look_alike_stay_apart_with_a_note(images):
    task = table(CLEAN.replace(",Art,", ",Art.,", 1))
    assert "'Art' and 'Art.' look alike, but each is a domain of its own" in task.notes
