"""Matches that are written, given and shared."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from commands import predicted, refused, run, stored
from PIL import Image
from pyarrow import parquet
from safetensors.torch import load_file
from steps import around_steps
from torch import nn

from fastdg import Classifier, DomainDataset, MatchDG, fit

FLAGS = "--data t.csv --backbone mlp --contrastive-epochs 1 --epochs 1"


@pytest.fixture(autouse=True)
def frame(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(120, 3)), columns=["u", "v", "w"])
    frame["domain"], frame["label"] = random.choice(list("abc"), 120), np.where(frame.u > 0, "yes", "no")
    frame.loc[5] = None  # Training drops it, and predict counts it.
    frame.to_csv("t.csv", index=False)
    return frame


def weights(folder):
    return {name: value.tolist() for name, value in load_file(f"{folder}/model.safetensors").items()}


def test_written_matches_name_the_users_rows_and_give_the_same_run(frame):
    run(f"train {FLAGS} --test-domains a --out whole")
    run(f"match {FLAGS} --test-domains a --out m.csv")
    lines = pd.read_parquet("whole/matches.parquet")
    pd.testing.assert_frame_equal(pd.read_csv("m.csv"), lines, check_dtype=False)
    assert list(lines) == ["row", "name", "domain", "label", "distance"] and set(lines.domain) == {"b", "c"}
    assert frame.loc[lines.name, ["domain", "label"]].values.tolist() == lines[["domain", "label"]].values.tolist()
    assert predicted("whole t.csv").name.tolist() == list(frame.index)
    worst = lines.name[lines.distance.idxmax()]
    assert f"row {worst}<br>{lines.distance.max():.3g}" in Path("whole/report.html").read_text().split("worst: ")[1]
    for out, file in {"csv": "m.csv", "parquet": "whole/matches.parquet"}.items():
        assert "contrastive" not in run(f"train {FLAGS} --test-domains a --matches {file} --out {out}").out
        assert weights(out) == weights("whole") and "in view" not in str(stored(f"{out}/results.json")["warnings"])
    run("train --resume --out csv")
    lines[2:].to_csv("m.csv", index=False)
    assert "the contents of matches" in refused("train --resume --out csv")
    assert "something else" in refused(f"match {FLAGS} --out t.csv")


def test_images_are_named_as_predict_names_them():
    for i in range(24):
        (folder := Path("pictures", "ab"[i % 2], "xy"[i // 12])).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (16, 16), (10 * i, 0, 0)).save(folder / f"{i}.png")
    flags = "--data ./pictures/ --backbone cnn --image-size 16 --contrastive-epochs 0 --epochs 1"
    run(f"match {flags} --out m.parquet")
    run(f"train {flags} --matches m.parquet --out run")
    lines = pd.read_parquet("run/matches.parquet")
    assert set(lines.name) <= set(predicted("run ./pictures/").name)
    assert [Path(name).parts[-3:-1] for name in lines.name] == list(zip(lines.domain, lines.label, strict=True))


def test_a_test_domain_is_dropped_and_its_part_in_the_file_is_told():
    run(f"match {FLAGS} --out all.parquet")
    for file, out in (("all.parquet", "first"), ("first/matches.parquet", "second")):
        run(f"train {FLAGS} --test-domains a --matches {file} --out {out}")
        assert "labels of a in view" in str(stored(f"{out}/results.json")["warnings"])
        assert set(pd.read_parquet(f"{out}/matches.parquet").domain) == {"b", "c"}


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("row,sample\n0,1", "column called 'name'"),
        ("row,name\n", "no lines"),
        ("row,name\n0,1\n0,", "no name"),
        ("row,name\n0,1\n0,120", "no sample 120"),
        ("row,name\n0,1\n0,x.png", "as predict names them"),
        ("row,name\n0,1\n1,2", "two samples"),
        ("row,name,domain\n0,1,z\n0,2,z", "other data"),
    ],
)
def test_bad_files_are_refused(text, why):
    Path("m.csv").write_text(text)
    assert why in refused(f"train {FLAGS} --matches m.csv")


def test_a_damaged_or_newer_file_is_refused():
    Path("m.parquet").write_text("row,name")
    assert "cannot use the matches in m.parquet" in refused(f"train {FLAGS} --matches m.parquet")
    about = {"fastdg.matches": json.dumps({"format_version": 2})}
    parquet.write_table(pa.table({"row": [0, 0], "name": [1, 2]}, metadata=about), "m.parquet")
    assert "format version 2" in refused(f"train {FLAGS} --matches m.parquet")


def test_a_table_indexes_the_given_data_and_no_validation_sample_trains():
    x, seen = torch.randn(60, 3, generator=torch.Generator().manual_seed(0)), set()
    data = DomainDataset(x, x[:, 0].double() + 100, torch.arange(60) % 2, objective="regression").subset(slice(20, 60))
    model, table = Classifier(nn.Identity(), nn.Linear(3, 1)), torch.arange(40).view(20, 2)
    model.featurizer.register_forward_hook(lambda m, _, out: seen.update(out[:, 0].tolist() * m.training))
    fit(model, data, MatchDG(matches=table), 1, val=0.25, out="run")
    lines = pd.read_parquet("run/matches.parquet")
    assert len(lines) < 40 and set(x[lines.name.tolist(), 0].tolist()) == seen
    assert lines.label.tolist() == pytest.approx((x[lines.name.tolist(), 0] + 100).tolist())
    pairs = [row for _, row in lines.groupby("row") if len(row) == 2]
    assert len(pairs) > 5
    for row in pairs:
        first, second = row.name
        assert second == first + 1 and row.distance.min() == 0
        assert row.distance.max() == pytest.approx(1 - torch.cosine_similarity(x[first], x[second], 0).item(), abs=1e-5)
    with pytest.raises(ValueError, match="index 40"):
        fit(model, data, MatchDG(matches=table + 1), 1)


def test_records_have_the_distance_and_its_weight_outside_the_loss():
    data = DomainDataset(torch.tensor([[0.0, 0.0], [3.0, 4.0]]), [0, 1], [0, 1])
    history = fit(Classifier(nn.Identity(), nn.Linear(2, 2)), data, MatchDG(matches=np.array([[0, 1]])), 2, val=0)
    for record, weight in zip(history, (0.004, 0.008), strict=True):
        assert [record["mean_distance"], record["distance_weight"]] == pytest.approx([25, weight])
        assert record["loss"] == pytest.approx(record["cross_entropy"] + 25 * weight)


def test_a_comparison_shares_phase_one_and_its_results_stay_the_same():
    methods = "matchdg 'matchdg --penalty 1' 'matchdg --tau 0.2'"
    command, starts = f"compare {FLAGS} --test-domains a --seeds 1 --no-baseline --jobs 1 --methods {methods}", []
    with around_steps(lambda take, stage, step: (take(), starts.extend([stage] * (step == 0)))):
        run(f"{command} --out shared")
        assert starts.count("contrastive") == 2
        run(f"{command} --no-cache --out apart")
        assert starts.count("contrastive") == 5
    folders = [file.parent for file in Path("shared").rglob("matches.parquet")]
    assert len(folders) == 3
    for folder in folders:
        other = Path("apart", *folder.parts[1:])
        assert weights(folder) == weights(other)
        for name in ("metrics.jsonl", "matches.parquet"):
            assert (folder / name).read_bytes() == (other / name).read_bytes()
