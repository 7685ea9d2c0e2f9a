import csv
import json
from pathlib import Path

import pytest
from scipy import stats
from steps import around_steps

import fastdg
from fastdg.cli import main


def test_each_run_gets_its_own_search_and_the_tables_pair_it_with_erm(experiment, read_page):
    experiment = experiment.updated(data={"test_domains": ["c_&", "test"]}, training={"epochs": 1})
    ended, options = [], {"methods": ["erm", "coral"], "seeds": 2, "trials": 2, "metrics": ["accuracy", "auroc"]}
    summary = fastdg.compare(experiment, "c", **options, tell=lambda kind, value: ended.append((kind, value)))
    runs = {name: [run for run in summary["runs"] if run["method"] == name] for name in ("erm", "coral", "linear")}
    assert all(sum(run["trials"].values()) == 2 for run in runs["erm"] + runs["coral"]) and len(runs["linear"]) == 4
    trials = [value for kind, value in ended if kind == "trial"]
    in_order = sorted(runs["erm"] + runs["coral"], key=lambda run: run["held_out"])
    for run, *pair in zip(in_order, trials[::2], trials[1::2], strict=True):
        best = max(pair, key=lambda trial: trial["score"])
        stored = json.loads(Path("c", run["folder"], "results.json").read_text())
        assert (run["settings"], run["validation"]) == (best["settings"], stored["val_accuracy"])
        assert run["test"]["auroc"] == stored["splits"]["test"]["auroc"]

    rows = {
        (row["method"], row["held_out"]): row for row in csv.DictReader(Path("c/compare.csv").read_text().splitlines())
    }
    paired = stats.ttest_rel(*([run["test"]["accuracy"] for run in runs[name]] for name in ("coral", "erm")))
    found = [float(rows["coral", "mean of all"][f"difference_from_erm_{end}"]) for end in ("low", "high")]
    assert found == pytest.approx(list(paired.confidence_interval()))
    assert r"c\_\&" in Path("c/compare.tex").read_text() and "seconds a run" in Path("c/compare.md").read_text()
    tags, text = read_page("c/report.html")
    assert "svg" in tags and "script" not in tags
    for part in ("has the best test accuracy", "Worst test groups", "Calibration of", "was most wrong", "<b>cat"):
        assert part in text

    with around_steps(lambda *step: pytest.fail("a finished trial ran again")):
        again = fastdg.compare(experiment, "c", **options)
    assert [run["test"] for run in again["runs"]] == [run["test"] for run in summary["runs"]]


@pytest.mark.parametrize(("rule", "scored"), [("oracle", {"test"}), ("held-out-domain", {"=a", "<i>b", "c_&"})])
def test_a_rule_scores_its_own_domains_and_is_named_in_every_table(experiment, rule, scored, read_page):
    experiment.updated(training={"epochs": 1}).save("e.yaml")
    flags = f"--config e.yaml --methods erm --seeds 1 --trials 2 --selection {rule} --no-baseline --out c"
    assert main(["compare", *flags.split()]) == 0
    journal = [json.loads(line)["outcome"] for line in Path("c/trials.jsonl").read_text().splitlines()]
    assert {name for fold in journal[0]["folds"] for name in fold["domains"]} == scored
    captions = [line for line in Path("c/compare.tex").read_text().splitlines() if line.startswith(r"\caption")]
    assert len(captions) == 4 and all(f"{rule} selection" in caption for caption in captions)
    assert {row["selection"] for row in csv.DictReader(Path("c/compare.csv").read_text().splitlines())} == {rule}
    assert ("these scores are too high" in read_page("c/report.html")[1]) == (rule == "oracle")
