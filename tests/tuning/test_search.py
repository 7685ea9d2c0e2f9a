import json
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from commands import run
from safetensors.torch import load_file

import fastdg
from fastdg._shared import _digest
from fastdg.cli import main
from fastdg.experiment import recipes
from fastdg.train.held_out import domain_groups
from fastdg.tuning import tasks, trials

FAULTY = """
import os, signal, torch, fastdg

class Diverges(fastdg.Method):
    def losses(self, batch, outputs):
        return {"nan": outputs.logits.sum() * torch.nan}

class Hungry(fastdg.Method):
    def losses(self, batch, outputs):
        raise torch.OutOfMemoryError("no room")

class Killed(fastdg.Method):
    def losses(self, batch, outputs):
        os.kill(os.getpid(), signal.SIGKILL)

class Spoiled(fastdg.Method):
    sign: int = fastdg.setting(1, "which way to go", search=[-1])

    def losses(self, batch, outputs):
        return {"loss_term": self.sign * batch.loss(outputs.logits)}
"""
PEAKED = """
import fastdg

class Peaked(fastdg.Method):
    guess: float = fastdg.setting(0.0, "it learns only above 0.7", search=(0.0, 1.0))

    def losses(self, batch, outputs):
        return {"term": (1 if self.guess > 0.7 else -1) * batch.loss(outputs.logits)}
"""


def outcomes(summary):
    return [(trial["method"], trial["settings"], trial["status"], trial["score"]) for trial in summary["trials"]]


def test_it_tries_the_defaults_first_refits_the_winner_and_reports(experiment, read_page, capsys):
    experiment.save("e.yaml")
    flags = ["--config", "e.yaml", "--methods", "erm", "coral", "--trials", "4", "--jobs", "1", "--out", "s"]
    assert main(["search", *flags]) == 0
    summary, best = json.loads(Path("s/search.json").read_text()), json.loads(Path("s/best/results.json").read_text())
    assert [trial[:2] for trial in outcomes(summary)[:3]] == [("linear", {}), ("erm", {}), ("coral", {})]
    assert len(summary["trials"]) == 5 and all(1e-4 < t["settings"]["training.lr"] < 0.1 for t in summary["trials"][3:])
    held = [list(fold["domains"]) for fold in summary["trials"][1]["folds"]]
    assert sorted(held) == [["<i>b"], ["=a"], ["c_&"]] == [[name] for name in best["config"]["train_domains"]]

    winner, expected = summary["winner"], summary["expectation"]
    assert winner["method"] == best["config"]["method"] and summary["margins"]["linear"]["gain"] > 0.1
    assert all(best["config"][key.partition(".")[2]] == value for key, value in winner["settings"].items())
    assert summary["best"]["test_score"] == best["test_accuracy"] > 0.75
    assert expected["low"] < expected["value"] == pytest.approx(winner["score"]) and expected["on"] == "a new domain"
    assert f"expect on a new domain: {expected['value']:.1%}" in capsys.readouterr().out

    tags, text = read_page("s/report.html")
    assert "svg" in tags and not {"script", "link", "i"} & tags
    for part in ("the linear baseline", "Worst groups", "Calibration", "Most confidently wrong", "<i>b", "<b>cat"):
        assert part in text


def test_the_constant_guess_is_written_as_the_score_beside_it(experiment):
    said = run("search --data d.npz --test-domains test --learners linear --select auroc --jobs 1 --out s").out
    assert re.search(r"test auroc: [\d.]+% \(a constant guess: 50.0%\)", said)


def test_the_test_domain_changes_neither_the_winner_nor_its_weights(experiment, arrays):
    experiment = experiment.updated(training={"fit_head": True, "epochs": 1})
    first = fastdg.search(experiment, "first", methods=["erm", "matchdg"], trials=3, selection="in-domain")
    tested = arrays["domain"] == "test"
    arrays["x"][tested], arrays["y"][tested] = 50 * arrays["x"][tested] + 9, "dog"
    np.savez("d.npz", **arrays)
    second = fastdg.search(experiment, "second", methods=["erm", "matchdg"], trials=3, selection="in-domain")
    assert outcomes(first) == outcomes(second) and first["winner"] == second["winner"]
    assert first["best"]["test_score"] != second["best"]["test_score"]
    torch.testing.assert_close(
        *(load_file(f"{out}/best/model.safetensors") for out in ("first", "second")), rtol=0, atol=0
    )


def test_a_stopped_search_loses_no_finished_trial_and_ends_the_same(experiment):
    options = {"methods": ["erm"], "trials": 4, "selection": "in-domain"}
    whole, ended = fastdg.search(experiment, "whole", **options), []

    def stop_at_the_third(kind, trial):
        if kind == "trial":
            ended.append(trial["number"])
            if len(ended) == 3:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fastdg.search(experiment, "s", **options, tell=stop_at_the_third)
    with open("s/trials.jsonl", "a") as journal:
        journal.write('{"format_version": 1, "key": "cut sh')
    assert outcomes(fastdg.search(experiment, "s", **options, tell=stop_at_the_third)) == outcomes(whole)
    assert ended == [0, 1, 2, 3, 4]
    with pytest.raises(ValueError, match=r"in training.epochs \(3 there, 2 here"):
        fastdg.search(experiment.updated(training={"epochs": 2}), "s", **options)


def test_trials_that_fail_or_are_hopeless_are_recorded_and_passed_over(experiment):
    Path("faulty.py").write_text(FAULTY)
    methods = ["faulty.py:Diverges", "faulty.py:Hungry", "faulty.py:Spoiled"]
    summary = fastdg.search(
        experiment.updated(training={"lr": 0.01, "weight_decay": 0}), "s", methods=methods, trials=4
    )
    statuses = [trial["status"] for trial in summary["trials"][2:]]
    assert statuses == [trials.DIVERGED, trials.OUT_OF_MEMORY, "complete", trials.STOPPED]
    assert len(summary["trials"][-1]["folds"]) == 1
    assert (summary["winner"]["method"], summary["winner"]["settings"]) == (methods[2], {})


def test_a_budget_of_minutes_ends_with_a_winner(experiment):
    summary = fastdg.search(experiment, "s", methods=["erm", "coral"], minutes=1e-9, selection="in-domain")
    assert summary["out_of_time"] and [trial["method"] for trial in summary["trials"]] == ["linear", "erm"]
    assert Path("s/best/model.safetensors").exists()


@pytest.mark.parametrize(
    "where", [{"jobs": 2}, {"slurm": {"cluster": "debug"}, "jobs": 1}], ids=["processes", "submitit"]
)
def test_every_executor_gives_the_same_trials(experiment, where):
    if "slurm" in where:
        pytest.importorskip("submitit")
    options = {"methods": ["erm", "mixup"], "trials": 4, "selection": "in-domain"}
    assert outcomes(fastdg.search(experiment, "there", **options, **where)) == outcomes(
        fastdg.search(experiment, "here", **options)
    )


def test_a_killed_process_costs_one_trial(experiment):
    Path("faulty.py").write_text(FAULTY)
    summary = fastdg.search(experiment, "s", methods=["erm", "faulty.py:Killed"], trials=2, jobs=2)
    assert [trial["status"] for trial in summary["trials"]] == ["complete", "complete", trials.KILLED]


def test_the_data_is_read_once(experiment):
    with mock.patch.object(tasks, "read", wraps=tasks.read) as read:
        fastdg.search(experiment.updated(model={"backbone": "adapter"}), "s", methods=["erm"], trials=2)
    assert read.call_count == 1


def test_later_rounds_learn_from_the_earlier_ones(experiment):
    """Past ten trials, proposals are no longer random."""
    Path("peaked.py").write_text(PEAKED)
    experiment = experiment.updated(training={"lr": 0.02, "weight_decay": 0, "epochs": 1, "batch_size": 64})
    summary = fastdg.search(experiment, "s", methods=["peaked.py:Peaked"], trials=25, selection="in-domain")
    drawn = [trial["settings"]["method.guess"] for trial in summary["trials"][3:]]
    assert len(drawn) == 24 and sum(guess > 0.7 for guess in drawn[16:]) > 4
    assert summary["trials"][summary["margins"]["leader"]["trial"]]["settings"]["method.guess"] > 0.7


def test_many_domains_are_held_out_in_folds_of_even_size():
    domains = np.repeat(np.arange(40), np.arange(1, 41))
    groups = domain_groups(fastdg.DomainDataset(np.zeros((len(domains), 1)), domains % 2, domains))
    assert sorted(name for group in groups for name in group) == list(range(40))
    assert [sum(name + 1 for name in group) for group in groups] == [164] * 5


@pytest.mark.parametrize(
    ("options", "message"),
    [({"selection": "oracle"}, "only compare"), ({"trials": 0}, "--trials"), ({"methods": ["nope"]}, "unknown method")],
)
def test_mistakes_are_named_before_anything_is_written(experiment, options, message):
    with pytest.raises(ValueError, match=message):
        fastdg.search(experiment, "s", **options)
    assert not Path("s").exists()


def test_trials_share_what_they_find_out_about_a_fold(experiment, monkeypatch):
    monkeypatch.setattr(_digest, "_CACHED", {})
    with mock.patch.object(recipes, "gain_of_curves", wraps=recipes.gain_of_curves) as asked:
        fastdg.search(experiment, "s", methods=["erm", "coral"], trials=2)
    assert asked.call_count == 4  # Three folds, and all the training domains.


def test_the_program_leaves_nothing_behind_when_its_workers_end(experiment):
    experiment.save("e.yaml")
    words = [
        "-m",
        "fastdg",
        "search",
        "--config",
        "e.yaml",
        "--methods",
        "erm",
        "--trials",
        "1",
        "--jobs",
        "2",
        "--out",
        "s",
    ]
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True, check=True)
    assert "wrote" in done.stdout and "leaked" not in done.stderr
