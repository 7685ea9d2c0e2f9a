import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from scipy import sparse

import fastdg
from fastdg.cli import main

LABELS, DOMAINS = np.arange(120) % 2, np.arange(120) // 40


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def accuracy(source, flags="--method erm"):
    assert main(f"train --data {source} --test-domains 2 --epochs 1 {flags} --out run".split()) == 0
    return json.loads(Path("run/results.json").read_text())["test_accuracy"]


def folder(x):
    Path("d").mkdir()
    for name, array in (("x", x), ("y", LABELS), ("domain", DOMAINS)):
        sparse.save_npz("d/x.npz", array) if sparse.issparse(array) else np.save(f"d/{name}.npy", array)
    return "d"


def test_a_sparse_array_is_made_dense_only_a_batch_at_a_time(monkeypatch):
    x = sparse.coo_matrix((np.ones(120), (np.arange(120), LABELS)), (120, 50))
    sizes, toarray = [], sparse.csr_matrix.toarray
    monkeypatch.setattr(sparse.csr_matrix, "toarray", lambda rows: sizes.append(rows.shape[0]) or toarray(rows))
    model, data = (
        fastdg.Classifier(torch.nn.Identity(), torch.nn.Linear(50, 2)),
        fastdg.DomainDataset(x, LABELS, DOMAINS),
    )
    fastdg.fit(model, data, fastdg.MixupMethod(), 3, batch_size=8, lr=0.1, val=0)
    assert 0 < max(sizes) <= 16 and fastdg.evaluate(model, data)["accuracy"] == 1
    assert accuracy(folder(x.tocsc())) == 1 and main(["predict", "run", "d/x.npz"]) == 0


def test_a_memory_map_of_int16_can_be_mixed():
    assert accuracy(folder(np.int16(np.eye(2)[LABELS] * 900)), "--method mixup") == 1


@pytest.mark.parametrize("mapped", [False, True])
def test_float64_far_from_zero_keeps_what_varies(mapped, capsys):
    x = 1.7e9 + np.stack([LABELS, np.arange(120) % 3], 1)
    np.savez("d.npz", x=x, y=LABELS, domain=DOMAINS)
    assert accuracy(folder(x) if mapped else "d.npz") == 1
    capsys.readouterr()
    assert main(["predict", "run", "d.npz"]) == 0
    assert [int(line.split(",")[1]) for line in capsys.readouterr().out.splitlines()[1:]] == LABELS.tolist()


def read(y, **others):
    np.savez("d.npz", x=np.eye(4), y=y, **others)
    return fastdg.read_data("d.npz")


def test_whole_floats_are_classes_and_other_numbers_say_what_they_are_read_as():
    task = read([1.0, -1.0, 1.0, -1.0], object=[-1.0, -1.0, 3.0, np.nan])
    assert task.train.classes == [-1, 1] and (task.train.objects >= 0).tolist() == [False, False, True, False]
    assert task.train.domain_names == ["all"] and "one domain" in task.notes[0]
    assert (
        read([0.5, 1, 2, 3]).train.objective == "regression" and "read as regression" in read([0.5, 1, 2, 3]).notes[1]
    )
    assert read([[0, 1], [1, np.nan], [0, 0], [1, 1]]).train.objective == "multilabel"


@pytest.mark.parametrize("reader", ["arrays", "table", "folders"])
def test_names_get_one_treatment_in_every_reader(reader, make):
    def task(domains):
        if reader == "arrays":
            return read([0, 1, 0, 1], domain=domains)
        if reader == "table":
            Path("t.csv").write_text(
                "a,label,domain\n" + "".join(f"{i}.5,{i % 2},{d}\n" for i, d in enumerate(domains))
            )
            return fastdg.read_data("t.csv")
        make(*(f"{domains[-1]}-tree/{domain}/{label}/1.png" for domain in domains for label in "xy"))
        return fastdg.read_data(f"{domains[-1]}-tree")

    joined = task(["007", "7", "Photo", "photo"])
    assert joined.train.domain_names == ["7", "photo"] and "'007' is read as the domain '7'" in joined.notes
    assert "'NA' is read as the name of a domain, and not as a gap" in task(["EU", "EU", "NA", "NA"]).notes
    with pytest.raises(ValueError, match=r"nan.*marks a missing value"):
        task(["a", "a", "b", "nan"])


def test_an_archive_is_judged_by_its_headers(monkeypatch, capsys):
    np.savez("nan.npz", x=[[np.nan], [1]], y=[0, 1])
    assert main(["data", "nan.npz"]) == 2 and "NaN" in capsys.readouterr().err
    np.savez_compressed("uneven.npz", x=np.zeros((5, 2)), y=np.zeros(4, int))
    np.savez("huge.npz", y=[0])
    np.lib.format.write_array_header_1_0(
        header := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": (10**7, 10**6)}
    )
    with zipfile.ZipFile("huge.npz", "a") as archive:
        archive.writestr("x.npy", header.getvalue())
    monkeypatch.setattr(np.lib.format, "read_array", None)
    for name, words in (("uneven", "lengths x 5, y 4"), ("huge", "claims 40,000,000,000,000 bytes")):
        with pytest.raises(ValueError, match=words):
            fastdg.read_data(f"{name}.npz")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("input_shape", "[3, 90000, 90000]"),
        ("input_shape", "[5000000]"),
        ("input_shape", '"wide"'),
        ("classes", None),
        ("preprocessing", "{}"),
    ],
)
def test_a_damaged_model_file_is_refused_by_name(key, value):
    file = Path(__file__).parents[1] / "fixtures/v1/mlp.safetensors"
    with safe_open(file, "pt") as opened:
        metadata = opened.metadata() | {key: value}
    if value == "[5000000]":
        metadata["preprocessing"] = json.dumps({"kind": "array", "mean": [0], "std": [1]})
    save_file(load_file(file), "model.safetensors", {k: v for k, v in metadata.items() if v})
    with pytest.raises(ValueError, match=key):
        fastdg.load(".")
