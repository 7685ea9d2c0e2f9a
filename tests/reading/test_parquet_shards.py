"""Folders and globs of Parquet files, what `datasets` saved, and vectors that stay on disk."""

import errno
import json
import re
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from pyarrow import parquet

import fastdg
from fastdg import migrations
from fastdg._shared._errors import InputError
from fastdg.data.cache import Cache
from fastdg.encoding.encoder import state_of
from fastdg.encoding.kinds import restored
from fastdg.reading import column_files, sharded_table, vectors
from fastdg.reading.shards import once_each
from fastdg.reading.sources import read
from fastdg.reading.task import Request
from tests.commands import predicted, refused, run, stored

GUIDE = Path(__file__).parents[2] / "docs/guides/scale.md"
QUICKLY = "--method erm --backbone mlp --epochs 1"


@pytest.fixture(autouse=True)
def _in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def all_is_large(monkeypatch):
    def shrink():
        for module in (vectors, column_files):
            monkeypatch.setattr(module, "MOST_IN_MEMORY", 500)
            monkeypatch.setattr(module, "BLOCK", 400)

    return shrink


def rows(count=240, width=8):
    rng, labels = np.random.default_rng(0), np.arange(count) % 2
    x = (rng.normal(size=(count, width)) + 2 * labels[:, None]).astype(np.float32)
    x[1::40] = x[1]
    lists = pa.FixedSizeListArray.from_arrays(x.ravel(), width).cast(pa.list_(pa.float32()))
    domains = np.repeat(["east", "north", "west"], count // 3)
    return pa.table({"embedding": lists, "age": x[:, 0].round(1), "label": labels, "domain": domains})


def write_shards(table, folder="shards", count=4):
    Path(folder).mkdir()
    for place, start in enumerate(range(0, len(table), len(table) // count)):
        parquet.write_table(table.slice(start, len(table) // count), f"{folder}/part-{place}.parquet")
    Path(folder, "_SUCCESS").touch()


def save_as_datasets_does(table, folder):
    Path(folder).mkdir(parents=True)
    features = {"label": {"names": ["well", "ill"], "_type": "ClassLabel"}}
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    with pa.ipc.new_stream(f"{folder}/data-00000-of-00001.arrow", table.schema) as writer:
        writer.write_table(table, 50)
    Path(folder, "state.json").write_text(json.dumps({"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}))
    Path(folder, "dataset_info.json").write_text(json.dumps({"features": features}))
    Path(folder, "cache-0a1b.arrow").write_bytes(b"what a map left")


def save_with_splits(table, folder):
    for turn, split in enumerate(splits := ["train", "validation", "test", "unsupervised"]):
        save_as_datasets_does(
            table.take([row for row in range(len(table)) if row // 2 % 4 == turn]), f"{folder}/{split}"
        )
    Path(folder, "dataset_dict.json").write_text(json.dumps({"splits": splits}))


def test_the_guides_commands_read_each_layout():
    write_shards(table := rows())
    parquet.write_to_dataset(table, "lake", partition_cols=["domain"])
    save_with_splits(table, "saved")
    parquet.write_table(table, "large.parquet")
    block = re.search(r"(?s)### Parquet and `datasets`.*?```sh\n(.*?)```", GUIDE.read_text())[1]
    commands = [line.split("#")[0].removeprefix("fastdg ") for line in block.splitlines()]
    for command in commands:
        run(f"{command} {QUICKLY}" if command.startswith("train") else command)
    assert len(Path("answers.csv").read_text().splitlines()) == 81


def test_shards_and_a_large_file_give_the_model_that_a_small_file_gives(all_is_large):
    table = rows()
    table = table.set_column(0, "embedding", pa.array([*table[0].to_pylist()[:-1], None], table[0].type))
    parquet.write_table(table, "t.parquet"), write_shards(table)
    parquet.write_to_dataset(table, "lake", partition_cols=["domain"])

    def outcome(source, out):
        printed = run(f"train --data {source} --test-domains west --out {out} {QUICKLY}")
        assert "repeat another" in printed.out + printed.err
        x = read(Request(source=source)).train.x
        answers = predicted(f"{out} {source} --probabilities")
        return answers, stored(f"{out}/results.json")["columns"], x.digest(np.arange(240)), type(x["embedding"].cells)

    small = outcome("t.parquet", "small")
    all_is_large()
    for place, source in enumerate(["t.parquet", "shards", "lake"]):
        large = outcome(source, f"large{place}")
        assert large[0].equals(small[0])
        assert large[1:] == (*small[1:3], vectors.Vectors)
    run("adapt large1 shards --out adapted")


def test_no_step_holds_all_the_vectors(monkeypatch):
    for module in (vectors, column_files):
        monkeypatch.setattr(module, "MOST_IN_MEMORY", 1 << 16)
        monkeypatch.setattr(module, "BLOCK", 1 << 16)
    monkeypatch.setattr("fastdg.encoding.vector.SAMPLE", 500)
    parquet.write_table(rows(), "small.parquet"), parquet.write_table(table := rows(30_000, 256), "t.parquet")
    run(f"train --data small.parquet --out small {QUICKLY}")  # Imports are not to count.
    tracemalloc.start()
    try:
        run(f"train --data t.parquet --test-domains west --out run {QUICKLY} --batch-size 2048")
        run("predict run t.parquet --out answers.csv")
        assert tracemalloc.get_traced_memory()[1] < table.nbytes * 0.7
    finally:
        tracemalloc.stop()


def wide(count, width):
    """With a column for each number, and with whole numbers, gaps and codes among them."""
    table = rows(count, width)
    numbers = np.stack(table["embedding"].to_numpy()).T
    columns = {f"f{place}": values for place, values in enumerate(numbers)}
    columns |= {f"count{place}": (50 * values).astype(int) for place, values in enumerate(numbers)}
    columns["visits"] = [None if row == count - 1 else row % 7 for row in range(count)]
    columns["code"] = [None if row == 5 else 10**17 + row % 5 for row in range(count)]
    return pa.table(columns | {name: table[name] for name in ("label", "domain")})


def test_columns_of_numbers_on_disk_give_the_model_that_they_give_in_memory(all_is_large):
    parquet.write_table(table := wide(240, 20), "t.parquet"), write_shards(table)

    def outcome(source, out):
        run(f"train --data {source} --test-domains west --out {out} {QUICKLY}")
        x = read(Request(source=source)).train.x
        return predicted(f"{out} {source} --probabilities"), stored(f"{out}/results.json")["digests"], x["f3"].cells

    small = outcome("t.parquet", "small")
    all_is_large()
    for place, source in enumerate(["t.parquet", "shards"]):
        answers, digests, cells = outcome(source, f"large{place}")
        assert answers.equals(small[0]) and digests == small[1] and isinstance(cells, np.memmap)
    marked = read(Request(source="shards", missing_values=["3"])).train.x
    assert isinstance(marked["f3"].cells, np.memmap) and np.isnan(marked["visits"].cells[3])


def test_no_step_holds_all_the_columns_of_numbers(monkeypatch):
    for module in (vectors, column_files):
        monkeypatch.setattr(module, "MOST_IN_MEMORY", 1 << 16)
        monkeypatch.setattr(module, "BLOCK", 1 << 16)
    parquet.write_table(rows(), "small.parquet"), parquet.write_table(table := wide(18_000, 150), "t.parquet")
    fastdg.read_data("small.parquet")  # Imports are not to count.
    tracemalloc.start()
    try:
        task = fastdg.read_data("t.parquet")
        assert task.digests and tracemalloc.get_traced_memory()[1] < table.nbytes / 2
    finally:
        tracemalloc.stop()
    assert isinstance(task.train.x, np.memmap)


def test_what_datasets_saved_has_its_splits_and_class_names():
    save_with_splits(rows(), "saved")
    with pytest.warns(UserWarning, match="the split 'unsupervised' is left out"):
        task = fastdg.read_data("saved")
    assert [len(part) for part in (task.train, task.val, task.test)] == [60, 60, 60]
    assert [task.train.classes[label] for label in task.train.labels[:2]] == ["well", "ill"]
    assert len(fastdg.read_data("saved/test").train) == 60


def with_class_labels():
    features = {"label": {"names": ["well", "ill"]}, "ward": {"names": ["upper", "lower", "day"]}}
    table = rows().append_column("ward", pa.array(np.arange(240) % 4 - 1))
    return table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})


def test_a_class_label_gives_its_names_whatever_the_size():
    parquet.write_table(table := with_class_labels(), "t.parquet"), write_shards(table)
    for source in ("t.parquet", "shards"):
        named, numbered = (read(Request(source=source, class_numbers=kept)).train for kept in (False, True))
        assert (named.classes, named.x["ward"].texts()[:3]) == (["ill", "well"], ["", "upper", "lower"])
        assert (numbered.classes, numbered.x["ward"].texts()[:3]) == ([0, 1], ["-1", "0", "1"])


def test_an_older_run_keeps_the_numbers_of_its_class_labels():
    parquet.write_table(table := with_class_labels(), "t.parquet")
    parquet.write_table(table.replace_schema_metadata(), "bare.parquet")
    run("train --data t.parquet --learner linear --find-ids header --clip-numbers --class-numbers --out run")
    config = Path("run/config.yaml")
    lines = [line for line in config.read_text().splitlines()[1:] if "class_numbers" not in line]
    config.write_text("\n".join(["format_version: 2", *lines]))
    assert predicted("run t.parquet --probabilities").equals(predicted("run bare.parquet --probabilities"))
    parquet.write_table(table[:60], "new.parquet")
    assert "60 with a label" in run("adapt run new.parquet --out adapted").out
    older = {"format_version": 2, "preprocessing": {"kind": "table", "columns": []}}
    assert migrations.model(older, {})[0]["preprocessing"]["class_numbers"]


@pytest.mark.parametrize(("source", "as_it_read"), [("t.parquet", "--class-numbers"), ("shards", "")])
def test_a_run_from_before_three_settings_goes_on_as_it_read(source, as_it_read):
    table = with_class_labels().append_column("fee", pa.array([f"{'$£'[row % 2]}{row % 37}.5" for row in range(240)]))
    parquet.write_table(table, "t.parquet"), write_shards(table)
    flags = f"--schedule constant --mix-currencies --crop-long-images {as_it_read}"
    run(f"train --data {source} {QUICKLY} {flags} --out run")
    config = Path("run/config.yaml")
    config.write_text(re.sub(r".*(class_numbers|mix_currencies|crop_long_images).*\n", "", config.read_text()))
    run("train --resume --epochs 2 --out run")
    assert stored("run/results.json")["config"]["crop_long_images"]

    predictor = fastdg.Predictor.load("run")
    expected, state = predictor.predict(source, probabilities=True), state_of(predictor.encoder)
    del state["class_numbers"]
    predictor.encoder = restored(
        migrations.model({"format_version": 3, "preprocessing": state}, {})[0]["preprocessing"]
    )
    assert predictor.predict(source, probabilities=True).equals(expected)


def test_reading_takes_some_100_bytes_a_sample(monkeypatch):
    for module in (vectors, column_files):
        monkeypatch.setattr(module, "MOST_IN_MEMORY", 1 << 12)
        monkeypatch.setattr(module, "BLOCK", 1 << 12)
    write_shards(rows(count := 60_000).drop_columns("age"))
    read(Request(source="shards"))
    tracemalloc.start()
    try:
        task = read(Request(source="shards"))
        assert tracemalloc.get_traced_memory()[1] < 120 * count
    finally:
        tracemalloc.stop()
    whole = task.train.subset(torch.ones(count, dtype=torch.bool))  # tracemalloc does not see torch's copies.
    assert whole.positions.data_ptr() == task.train.positions.data_ptr()


def test_files_that_are_named_for_splits_are_those_splits():
    Path("data").mkdir()
    parquet.write_table(rows()[:200], "data/train-00000-of-00001.parquet")
    parquet.write_table(rows()[200:], "data/test-00000-of-00001.parquet")
    assert len(fastdg.read_data("data").test) == 40


def cut(file):
    file.write_bytes(file.read_bytes()[:-8])


def scribble(file):
    file.write_bytes(b"PAR1" + b"\xffSECRET" * 20 + file.read_bytes()[144:])


def with_column(place, name, values):
    return lambda file: parquet.write_table(rows()[:60].set_column(place, name, pa.array(values)), file)


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (cut, "is cut short or damaged; copy"),
        (scribble, "is cut short or damaged; copy"),
        (lambda file: file.rename(f"{file}.gz"), "unpack it"),
        (with_column(1, "age", ["old"] * 60), "another schema: it has strings for 'age'"),
        (with_column(1, "years", [1.5] * 60), "another schema: it has nothing for 'age'"),
        (with_column(0, "embedding", [[1.0, 2.0]] * 60), "has a list of 2 numbers"),
        (with_column(2, "label", [0, 1, None] * 20), "row 3 of shards/part-2.parquet has no label"),
    ],
)
def test_a_bad_shard_is_named(spoil, said):
    write_shards(rows()), spoil(Path("shards/part-2.parquet"))
    line = refused("train --data shards --out run")
    assert said in line and "part-2.parquet" in line and "SECRET" not in line


def test_an_arrow_shard_that_ends_between_batches_is_named():
    save_as_datasets_does(rows(), "saved"), cut(Path("saved/data-00000-of-00001.arrow"))
    assert "00001.arrow is cut short" in refused("data saved")


def test_a_conversion_that_was_stopped_goes_on(monkeypatch, cache_folder):
    write_shards(rows())
    convert, done, room = sharded_table._convert, [], [2]

    def until_the_disk_is_full(headers, widths, shard, folder):
        if int(shard.stem[-1]) >= room[0]:
            raise OSError(errno.ENOSPC, "No space left on device")
        done.append(shard.name), convert(headers, widths, shard, folder)

    monkeypatch.setattr(sharded_table, "_convert", until_the_disk_is_full)
    with pytest.raises(InputError, match=r"needs [\d.]+ MB in the cache.*No space left"):
        fastdg.read_data("shards")
    room[0] = 4
    assert len(fastdg.read_data("shards").train) == len(fastdg.read_data("shards/*.parquet").train) == 240
    assert sorted(done) == [f"part-{place}.parquet" for place in range(4)]


def test_those_who_ask_at_once_share_the_shards(cache_folder):
    write_shards(rows(), count=12)
    shards, done = sorted(Path("shards").glob("*.parquet")), []

    def build(shard, folder):
        done.append(shard), (folder / "name").write_text(shard.name)

    def ask(_):
        return once_each(shards, "names", Cache.at(), size=bool, build=build, load=lambda f: (f / "name").read_text())

    with ThreadPoolExecutor(2) as ranks:
        assert list(ranks.map(ask, range(2))) == [[shard.name for shard in shards]] * 2
    assert sorted(done) == shards
