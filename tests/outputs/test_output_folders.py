"""Nothing of the user's is written over, and no stored result outlives what it was made from."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
from commands import RELEASED, contents, refused, run, stored
from PIL import Image

pytestmark = pytest.mark.usefixtures("sample_files")

QUICK = "--test-domains c --epochs 1 --device cpu --jobs 1"
SEARCH, COMPARE = f"search --methods erm --trials 1 {QUICK}", f"compare --methods erm --seeds 1 {QUICK}"
TRAIN = "train --method erm --epochs 1"
FROZEN = "--data photos --backbone net.py --image-size 8 --freeze-backbone"
METHOD = """import fastdg

class Mine(fastdg.Method):
    def losses(self, batch, outputs):
        return {"term": 1 * batch.loss(outputs.logits)}
"""


def test_the_data_is_never_taken_for_an_earlier_output():
    shutil.copy("table.csv", "runs.csv")
    assert "would write over runs.csv" in refused(f"{COMPARE} --data runs.csv --out .")
    Path("trials.jsonl").write_text(pd.read_csv("table.csv").to_json(orient="records", lines=True).rstrip())
    before = contents(".")
    assert "would write over trials.jsonl" in refused(f"{SEARCH} --data trials.jsonl --out .")
    assert contents(".") == before and Path("runs.csv").read_bytes() == Path("table.csv").read_bytes()


@pytest.mark.parametrize(
    "command, name",
    [
        (SEARCH, "report.html"),
        (SEARCH, "search.json"),
        (SEARCH, "plan.json"),
        (SEARCH, "best/notes.txt"),
        (COMPARE, "compare.md"),
        (COMPARE, "compare.tex"),
        (TRAIN, "report.html"),
        (TRAIN, "evidence.json"),
        (f"{TRAIN} --resume", "results.json"),
    ],
)
def test_a_users_file_of_one_of_our_names_stops_the_job(command, name):
    Path("out", name).parent.mkdir(parents=True)
    Path("out", name).write_text('{"mine": 1}')
    assert "would write over" in refused(f"{command} --data clock.npz --out out")
    assert contents("out") == {Path("out", name): b'{"mine": 1}'}


@pytest.mark.parametrize("command", [TRAIN, SEARCH, COMPARE])
def test_a_users_other_files_stay(command):
    Path("out").mkdir()
    for name in (".lock", "notes.txt", "report.html.partial"):
        Path("out", name).write_text("mine")
    before = contents("out")
    run(f"{command} --data clock.npz --out out")
    assert before.items() <= contents("out").items()


@pytest.mark.parametrize(
    "command, folder", [(TRAIN, "search-table"), (TRAIN, "compare"), (SEARCH, "table"), (COMPARE, "search-table")]
)
def test_another_jobs_folder_is_refused(command, folder):
    before = contents(shutil.copytree(RELEASED / folder, "out"))
    assert "holds a" in refused(f"{command} --data clock.npz --out out")
    assert contents("out") == before


@pytest.mark.parametrize("command, domain", [(COMPARE, "c"), (COMPARE, "a"), (SEARCH, "a")])
@pytest.mark.parametrize("flags", [FROZEN, "--data photos --backbone linear --image-size 8"])
def test_one_edited_image_is_noticed(command, domain, flags):
    for number in range(3, 20):
        shutil.copy(f"photos/{domain}/x/0.jpg", f"photos/{domain}/x/{number}.jpg")
    run(f"{command} {flags} --out out")
    Image.new("RGB", (48, 40)).save(f"photos/{domain}/y/2.jpg")
    assert "data's inputs" in refused(f"{command} {flags} --out out")


def test_other_texts_with_the_same_labels_are_noticed():
    command = f"{SEARCH} --data texts.csv --backbone hf:bert --freeze-backbone --out out"
    run(command)
    Path("texts.csv").write_text(Path("texts.csv").read_text().replace("good", "bad", 1))
    assert "data's inputs" in refused(command)


def test_a_search_tests_its_winner_again_on_edited_test_data():
    command = f"{SEARCH} --data table.csv --ignore-columns cost --out out"
    pd.read_csv("table.csv", keep_default_na=False)[:-1].to_csv("table.csv", index=False)  # so that 50% is no score
    run(command)
    before, table = stored("out/search.json"), pd.read_csv("table.csv", keep_default_na=False)
    table.loc[60:, "label"] = table["label"][60:].map({"ill": "well", "well": "ill"})
    table.to_csv("table.csv", index=False)
    run(command)
    after = stored("out/search.json")
    assert after["trials"] == before["trials"]
    accuracies = [summary["best"]["test"]["accuracy"] for summary in (before, after)]
    assert sum(accuracies) == pytest.approx(1) and accuracies[0] != accuracies[1]


@pytest.mark.parametrize(
    "command, file, key", [("search --trials 2", "search", "trials"), ("compare", "compare", "runs")]
)
def test_an_edited_method_alone_runs_again(command, file, key):
    Path("mine.py").write_text(METHOD)
    command += f" --methods erm mine.py:Mine --data clock.npz {QUICK} --out out" + " --seeds 1" * (file == "compare")

    def seconds():
        run(command)
        return {record["method"]: record["seconds"] for record in stored(f"out/{file}.json")[key]}

    first = seconds()
    assert seconds() == first
    Path("mine.py").write_text(METHOD.replace("1 *", "-1 *"))
    assert [name for name, value in seconds().items() if value != first[name]] == ["mine.py:Mine"]


@pytest.mark.parametrize("flag", ["--method mine.py:Mine", "--method erm --backbone mine.py"])
def test_a_change_in_a_module_that_a_users_file_imports_makes_another_run(flag, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("helpers_of_mine").mkdir()
    Path("helpers_of_mine/first.py").write_text("from . import second\n")
    Path("helpers_of_mine/second.py").write_text("WIDTH = 3\n")
    Path("mine.py").write_text(
        "import torch, fastdg\nfrom helpers_of_mine import first\nclass Mine(fastdg.Method): pass\n"
        "def build_feat_extract_net(*_): return torch.nn.Tanh()\n"
    )
    command = f"train --data clock.npz {flag} --epochs 1 --resume --out run"
    run(command), run(command)
    Path("helpers_of_mine/second.py").write_text("WIDTH = 4\n")
    assert "helpers_of_mine.second" in refused(command)
