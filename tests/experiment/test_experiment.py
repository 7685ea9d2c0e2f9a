"""`Experiment`, config files, and what a stored run fills in."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file
from steps import around_steps

import fastdg
from fastdg.cli import main
from fastdg.experiment.job import prepare
from fastdg.reading.task import Task

FIXTURES = Path(__file__).parents[1] / "fixtures"
MINE = f"{Path(__file__).parents[2] / 'examples/my_method.py'}:Mine"
DATA = {"source": "d.npz", "test_domains": ["sketch"]}
QUICK = "--data d.npz --test-domains sketch --backbone mlp --method erm --epochs 1"
pytestmark = [pytest.mark.sampled, pytest.mark.not_repeated]


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch, arrays):
    monkeypatch.chdir(tmp_path)
    np.savez("d.npz", **arrays)


def run(command):
    return main(command.split())


def results(folder):
    return json.loads(Path(folder, "results.json").read_text())


def same_weights(*folders):
    first, second = (load_file(f"{folder}/model.safetensors") for folder in folders)
    return all(torch.equal(first[name], second[name]) for name in first)


def test_an_experiment_is_a_value_that_knows_what_was_given():
    experiment = fastdg.Experiment(DATA, method={"name": MINE, "focus": 2}, training={"lr": 1e-3, "tag": "null"})
    assert "lr" in experiment.training and "epochs" not in experiment.training and experiment.training.epochs == 10
    experiment.save("e.yaml")
    for again in (fastdg.Experiment.load("e.yaml"), pickle.loads(pickle.dumps(experiment))):
        assert again == experiment and hash(again) == hash(experiment)
    experiment.data.test_domains.append("art")
    assert experiment.data.test_domains == ["sketch"]
    with pytest.raises(AttributeError):
        experiment.training.lr = 1
    assert experiment.updated(method="coral").to_dict()["method"] == {"name": "coral"}
    assert experiment.updated(training={"lr": 0.1}).training == {"lr": 0.1, "tag": "null"}


def test_python_runs_what_the_command_line_does_and_resumes():
    class Local(fastdg.Method):
        pass

    records, state = [], torch.get_rng_state()
    experiment = fastdg.Experiment(DATA, {"backbone": "mlp"}, Local(), {"epochs": 1, "lr": 0.01})
    experiment.run("python", callbacks=[records.append])
    found = fastdg.Experiment(method=Local(), training={"epochs": 2}).run("python", resume=True)
    assert torch.equal(state, torch.get_rng_state()) and [record["epoch"] for record in records] == [1]
    assert run(f"train {QUICK} --epochs 2 --lr 0.01 --out cli") == 0
    assert same_weights("python", "cli") and found["splits"] == results("cli")["splits"]


def test_a_config_repeats_its_run_and_flags_override_it():
    flags = "--weight-decay .1 --schedule cosine --patience 3 --average-weights swad --select macro_f1 --seed 4"
    assert run(f"train --data d.npz --val-domains art --method {MINE} --focus 2 --epochs 2 {flags} --out a") == 0
    assert list(results("a")["splits"]["val"]["domains"]) == ["art"]
    assert list(results("a")["splits"]["train"]["domains"]) == ["photo", "sketch"]
    config = yaml.safe_load(Path("a/config.yaml").read_text())
    assert config["format_version"] == 3 and config["model"]["backbone"] == "adapter"
    assert config["training"].items() >= {"lr": 3e-3, "weight_decay": 0.1, "average_weights": "swad"}.items()
    assert run("train --config a/config.yaml --out b") == 0
    assert same_weights("a", "b") and Path("a/config.yaml").read_text() == Path("b/config.yaml").read_text()
    assert run("train --no-average-weights --config a/config.yaml --method erm --patience null --out c") == 0
    expected = {"method": "erm", "average_weights": False, "patience": None, "seed": 4}
    assert results("c")["config"].items() >= expected.items()


def test_a_config_of_format_1_still_runs():
    shutil.copy(FIXTURES / "config-v1.yaml", "config.yaml")
    assert run("train --config config.yaml --out .") == 0
    assert results(".")["config"].items() >= {"method": "coral", "penalty": 0.5, "schedule": "cosine"}.items()
    assert Path("config.previous.yaml").read_bytes() == (FIXTURES / "config-v1.yaml").read_bytes()


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("data: !!python/object/apply:os.mkdir [executed]", "python/object"),
        ("training: {optimizer: {class_path: os.mkdir, init_args: {path: executed}}}", "training.optimizer"),
        ("training: {schedule: os.mkdir}", "training.schedule"),
        ("trainer: {}", "trainer"),
        ("training: {epoch: 3}", "training.epoch"),
        ("training: {epochs: many}", "training.epochs"),
        ("training: {epochs: true}", "training.epochs"),
        ("training: {epochs: null}", "training.epochs"),
        ("training: {lr: -1}", "training.lr"),
        ("data: {augment: 3}", "data.augment"),
        ("data: {test_domains: sketch}", "data.test_domains"),
        ("data: {source: [a]}", "data.source"),
        ("method: {name: erm, tau: 1}", "method.tau"),
        ("model: cnn", "model"),
        ("format_version: 99", "version 99"),
        ("[1", "e.yaml"),
    ],
)
def test_a_bad_config_is_named_and_never_executed(text, named, capsys):
    Path("e.yaml").write_text(text)
    assert run("train --config e.yaml") == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert named in line and not Path("executed").exists()


def test_a_finished_run_goes_on_under_its_own_settings(capsys):
    flags = f"--data d.npz --test-domains sketch --backbone mlp --method {MINE} --focus 3 --lr 0.01 --std 2"
    assert run(f"train {flags} --epochs 3 --out whole") == run(f"train {flags} --epochs 1 --out run") == 0

    def stop_in_the_third_epoch(take_step, stage, step):
        if step >= 4:
            raise KeyboardInterrupt
        take_step()

    with around_steps(stop_in_the_third_epoch):
        assert run("train --resume --out run --epochs 3") == 130
    assert not Path("run/results.json").exists() and "my_method.py, which the stored" in capsys.readouterr().err
    for other, named in (("--focus 1", "focus (3.0 there"), ("--std 1", "std"), ("--epochs 1", "epochs")):
        assert run(f"train --resume --out run {other}") == 2 and named in capsys.readouterr().err
    assert run("train --resume --out run") == 0 and same_weights("run", "whole")


def test_a_released_comparison_opens_and_continues(capsys, device):
    shutil.copytree(FIXTURES / "compare-v1", ".", dirs_exist_ok=True)
    first, second, command = Path("c/coral/c/seed-0"), Path("c/coral/c/seed-1"), "compare --test-domains c --out c"
    finished, begun = results(first), json.loads((second / "metrics.jsonl").read_text())
    assert run(f"{command} --methods coral --mean 3") == 2 and "mean (None there" in capsys.readouterr().err
    assert run(f"{command} --methods coral erm --seeds 2") == 0
    records = [json.loads(line) for line in (second / "metrics.jsonl").read_text().splitlines()]
    assert results(first) == finished and len(records) == 3 and records[0] == begun
    assert results(second)["config"].items() >= (finished["config"] | {"seed": 1, "device": str(device)}).items()
    assert results("c/erm/c/seed-0")["config"].items() >= {"lr": 0.02, "epochs": 3, "backbone": "net.py"}.items()
    assert run(f"train --resume --out {first} --epochs 4") == 0 and results(first)["config"]["penalty"] == 0.5


def test_compare_checks_every_run_and_gives_each_more_epochs(capsys):
    assert run("compare --data d.npz --test-domains art photo --methods erm --seeds 1 --epochs 1 --out c") == 0
    assert run("compare --methods erm --seeds 1 --epochs 2 --out c") == 0
    assert [results(path)["config"]["epochs"] for path in Path("c").glob("erm/*/*")] == [2, 2]
    assert run("train --config c/erm/photo/seed-0/config.yaml --seed 1 --lr 0.1 --out c/erm/photo/seed-1") == 0
    for _ in ("by its checkpoint", "by its results"):
        assert run("compare --methods erm --seeds 2 --out c") == 2
        assert "lr (0.1 there, 0.003 here)" in capsys.readouterr().err
        Path("c/erm/photo/seed-1/checkpoint.pt").unlink(missing_ok=True)


def test_tensorboard_gets_each_record():
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    assert run(f"train {QUICK} --tensorboard --out run") == 0
    board, record = (
        events.EventAccumulator("run/tensorboard").Reload(),
        json.loads(Path("run/metrics.jsonl").read_text()),
    )
    assert [(e.step, e.value) for e in board.Scalars("classifier/loss")] == [(1, pytest.approx(record["loss"]))]
    assert board.Scalars("val_accuracy/art")


@pytest.mark.parametrize(("objective", "metric"), [("regression", "rmse"), ("multilabel", "auroc")])
def test_the_report_and_the_summary_serve_other_objectives(arrays, objective, metric):
    from fastdg.cli import summary

    labels = arrays["x"][:, :2] if objective == "regression" else (arrays["x"][:, :2] > 0).astype(np.float32)
    train, test = fastdg.DomainDataset(arrays["x"], labels, arrays["domain"], objective=objective).split(["art"])
    task = Task(train=train, test=test, kind="array")
    job = prepare(fastdg.Experiment("d.npz", method="erm", training={"epochs": 1}), task)
    job.open(Path("run"), resume=False)
    found = job.finish()
    job.close()
    assert objective in summary.opening(job) and f"test {metric}" in summary.closing(found)
    assert f"{found[f'test_{metric}']:.4g}" in Path("run/report.html").read_text()
