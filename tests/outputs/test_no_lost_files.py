"""Changes by hand, links and modes survive every job that writes, and a folder changes all at once."""

import errno
import os
import shutil
import signal
import sys
from contextlib import closing
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from commands import contents, refused, run, stored

import fastdg
from fastdg.outputs import ADAPTED, MODEL, REPORT, RESULTS, OutputFolder

pytestmark = pytest.mark.usefixtures("sample_files")

TRAIN = "train --data table.csv --learner linear --device cpu --out run"
ADAPT = "adapt run table.csv --out adapted"


def add(file, text):
    Path(file).write_text(Path(file).read_text() + text)


def test_predict_replaces_only_answers_of_the_very_same_columns():
    run(TRAIN), run(command := "predict run table.csv --out answers.csv"), run(command)
    answers = Path("answers.csv").read_text()
    header, first, rest = answers.split("\n", 2)
    for mine in ("name,class,teacher\nAnn,3b,Lee\n", answers.replace("\n", ",seen\n"), f"{header}\n{first},ok\n{rest}"):
        Path("answers.csv").write_text(mine)
        assert "answers.csv holds something else" in refused(command) and Path("answers.csv").read_text() == mine


@pytest.mark.parametrize(
    "command, name",
    [
        ("predict run table.csv", "a.csv"),
        ("export run", "a.pt2"),
        ("export run", "a.onnx"),
        ("embed photos --backbone net.py --image-size 8", "a.npz"),
    ],
)
def test_a_single_output_goes_through_a_link_keeps_its_mode_and_spares_the_users_own(command, name):
    run(TRAIN)
    Path("real").touch(0o600), Path(name).symlink_to("real")
    for _ in range(2):
        run(f"{command} --out {name}")
        assert Path(name).is_symlink() and Path("real").stat().st_size and Path("real").stat().st_mode & 0o777 == 0o600
    shutil.copy("clock.npz", name)
    assert "holds something else" in refused(f"{command} --out {name}")
    assert Path(name).read_bytes() == Path("clock.npz").read_bytes()


def test_adapting_again_keeps_what_was_typed():
    run(TRAIN), add("run/report.html", "read"), run(ADAPT), run(ADAPT)
    assert stored("adapted/adapt.json")["to_label"] == "to_label.csv"
    Path("adapted/to_label.csv").write_text(typed := "name\n3,ill\n")
    add("adapted/config.yaml", "# mine\n")
    with pytest.warns(UserWarning, match="config.kept-1.yaml"):
        assert "to_label.1.csv" in run(ADAPT).out
    assert Path("adapted/to_label.csv").read_text() == typed and Path("adapted/to_label.1.csv").exists()
    assert Path("adapted/config.kept-1.yaml").read_text().endswith("# mine\n")
    add("adapted/report.html", "<p>mine</p>")
    before = contents("adapted")
    assert "changes made to adapted/report.html" in refused(ADAPT) and contents("adapted") == before


def test_a_line_added_to_a_comparisons_table_stops_the_next_sitting():
    run(command := "compare --data clock.npz --methods erm --seeds 1 --test-domains c --epochs 1 --jobs 1 --out out")
    add("out/compare.md", "Our conclusion.")
    assert "changes made to out/compare.md" in refused(command)
    Path("out/.fastdg-written").unlink()  # as an older release left it
    run(command)
    assert Path("out/compare.kept-1.md").read_text().endswith("Our conclusion.")


def test_adapt_with_no_room_for_its_model_leaves_the_folder_as_it_was():
    resource = pytest.importorskip("resource")
    run(TRAIN), run(ADAPT)
    pd.read_csv("table.csv")[:40].to_csv("fewer.csv", index=False)
    before, limits = contents("adapted"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max(map(len, before.values())) * 3 // 4, limits[1]))
    try:
        said = refused("adapt run fewer.csv --no-cache --out adapted")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot write adapted" in said and contents("adapted") == before


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("is_killed", [True, False])
def test_a_folder_is_all_old_or_all_new_whichever_write_ends_the_job(is_killed, monkeypatch):
    names, found = (ADAPTED, MODEL, REPORT), set()

    def write(folder, text, names):
        with closing(OutputFolder(folder, "adapted run")) as output, output.together():
            for name in names:
                output.write(name, text)

    def shown(folder):
        return tuple((folder / name).read_text() if (folder / name).exists() else None for name in names)

    def write_until(folder, last, patch):
        calls = count()

        def failing(real):
            def call(*args, **options):
                if next(calls) == last:
                    if is_killed:
                        os.kill(os.getpid(), signal.SIGKILL)
                    raise OSError(errno.ENOSPC, "No space left on device")
                return real(*args, **options)

            return call

        for name in ("fsync", "replace", "symlink", "link"):
            patch.setattr(os, name, failing(getattr(os, name)))
        try:
            write(folder, "new", names)
        except OSError:
            return False
        return next(calls) <= last

    for last in count():
        write(folder := Path(f"out{last}"), "old", names[:2])
        (folder / MODEL).rename(real := Path(f"real{last}")), real.chmod(0o600)
        (folder / MODEL).symlink_to(real.absolute())
        with monkeypatch.context() as patch:
            if not is_killed:
                is_done = write_until(folder, last, patch)
            elif child := os.fork():
                is_done = os.waitpid(child, 0)[1] == 0
            else:
                try:
                    write_until(folder, last, patch)
                finally:
                    os._exit(0)
        found.add(state := shown(folder))
        write(folder, "next", [RESULTS])
        assert shown(folder) == state and (folder / MODEL).is_symlink() and real.lstat().st_mode == 0o100600
        assert [file.name for file in (*folder.glob(".*"), *Path().glob(".*fastdg*"))] == [".fastdg-written"]
        if is_done:
            break
    assert found == {("old", "old", None), ("new", "new", "new")}


def test_adapt_finds_the_training_data_from_another_folder(monkeypatch):
    Path("project").mkdir(), Path("elsewhere").mkdir(), shutil.move("table.csv", "project")
    monkeypatch.chdir("project")
    run(TRAIN.replace("--out run", "--out ../run"))
    expected = fastdg.adapt("../run", "table.csv", "adapted")["estimate"]
    monkeypatch.chdir("../elsewhere")
    shutil.copy("../german.csv", "table.csv")
    assert fastdg.adapt("../run", "../project/table.csv", "adapted")["estimate"] == expected


@pytest.mark.parametrize("kind", ["array", "frame"])
def test_adapt_takes_an_estimators_run_with_its_own_x(kind):
    x = np.random.default_rng(0).normal(size=(160, 3))
    y, X = 3 * x[:, 0], x if kind == "array" else pd.DataFrame(x, columns=["age", "label", "dose"])
    estimator = fastdg.DomainRegressor(trials=1, learners=["linear"])
    if kind == "frame":
        y, estimator = y > 0, fastdg.DomainClassifier(**estimator.get_params())
    estimator.fit(X[:120], y[:120], groups=np.arange(120) % 3).save("run")
    summary = fastdg.adapt("run", X[120:], "adapted", data=X[:120])
    assert summary["samples"] == 40 and summary["labels"] == 0
    assert summary["estimate"]["value"] == pytest.approx(0 if kind == "array" else 1, abs=0.15)  # an error; an accuracy
    with pytest.raises(ValueError, match="training data has changed"):
        fastdg.adapt("run", X[120:], "adapted", data=X[40:])
