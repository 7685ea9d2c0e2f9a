"""The manual's snippets, as they are printed."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import fastdg
from fastdg import cli
from fastdg.cli import domainlab
from fastdg.encoding.kinds import ENCODERS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def blocks(language, page=TUTORIAL):
    return "".join(re.findall(f"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))


def write_photos(root, domains):
    rng = np.random.default_rng(0)
    for domain, label, number in np.ndindex(len(domains), 2, 8):
        folder = Path(root, domains[domain], f"class{label}")
        folder.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(150, size=(16, 16, 3)) + 100 * np.eye(3)[label]
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")


def readers_names():
    """What the snippets take for granted."""
    torch.manual_seed(0)
    x, labels, domains = torch.randn(60, 8), torch.arange(60) % 2, torch.arange(60) // 20
    featurizer, head = torch.nn.Linear(8, 4), torch.nn.Linear(4, 2)
    pooling = torch.nn.Sequential(torch.nn.Conv2d(3, 3, 1), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    features = torch.randn(60, 4, requires_grad=True)
    return {
        "__name__": __name__, "fastdg": fastdg, "torch": torch, "F": torch.nn.functional, "device": "cpu",
        "DataLoader": torch.utils.data.DataLoader, "dataset": torch.utils.data.TensorDataset(x, labels),
        "x": x, "labels": labels, "domains": domains, "features": features, "logits": head(features),
        "domain_names": np.array(["photo", "cartoon", "sketch"])[domains], "batches": features.chunk(3),
        "images": torch.randint(256, (60, 3, 4, 4), dtype=torch.uint8), "texts": ["a good book", "bad"] * 30,
        "featurizer": featurizer, "head": head, "model": fastdg.Classifier(featurizer, head), "method": fastdg.ERM(),
        "cnn": fastdg.Classifier(pooling, torch.nn.Linear(3, 2)), "tokenizer": mock.Mock(),
    }  # fmt: skip


@pytest.fixture(scope="module")
def readers_files(tmp_path_factory):
    """A folder with the data and the runs that the snippets name."""
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("onnxruntime")
    folder, names = tmp_path_factory.mktemp("reader"), readers_names()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write_photos("PACS", ("photo", "cartoon", "sketch"))
        Image.new("RGB", (20, 20)).save("photo.jpg")
        about = {"y": names["labels"], "domain": names["domain_names"]}
        np.savez("features.npz", x=names["x"], **about)
        np.savez("reviews.npz", x=names["texts"], **about)
        patients = {"age": 40 + np.arange(60) * 7 % 31, "smoker": ["yes", "no", "no"] * 20}
        pd.DataFrame(patients | {"disease": about["y"], "hospital": about["domain"]}).to_csv("heart.csv", index=False)
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad"]
        tiny = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
        transformers.BertModel(transformers.BertConfig(**tiny, vocab_size=len(words))).save_pretrained(ENCODER)
        transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(ENCODER)
        for command in (
            "train --data PACS --backbone cnn --method erm --epochs 1 --out found/best",
            "train --data reviews.npz --method erm --epochs 1 --out runs/reviews",
            "train --data heart.csv --label-column disease --domain-column hospital --learner linear --out runs/heart",
            "export found/best --out model.onnx",
            "export found/best --out model.pt2",
        ):
            assert cli.main(command.split()) == 0
    return folder


@pytest.fixture
def one_rank(tmp_path):
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("page", [p for p in PAGES if blocks("python", p) and p != TUTORIAL], ids=lambda p: p.name)
def test_the_python_of_each_page_runs(page, readers_files, monkeypatch, request):
    monkeypatch.chdir(readers_files)
    monkeypatch.setitem(sys.modules, "wandb", mock.MagicMock())
    source = blocks("python", page)
    if "approximate=True" in source:
        pytest.importorskip("faiss")
    if "group.WORLD" in source:
        request.getfixturevalue("one_rank")
    exec(compile(source, page.name, "exec"), readers_names())


@pytest.mark.parametrize("page", [p for p in PAGES if "fastdg " in blocks("sh", p)], ids=lambda p: p.name)
def test_each_command_has_the_flags_that_a_page_gives_it(page, capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    for command, rest in re.findall(r"\bfastdg (\w+)(.*)", blocks("sh", page).replace("\\\n", "")):
        words = shlex.split(rest, comments=True)
        if command == "train":
            words = domainlab.translate(words)
        method = words[words.index("--method") :][:2] if "--method" in words else []
        with pytest.raises(SystemExit, match="0"):
            cli.main([command, *method, "--help"])
        known = set(re.findall(r"--[\w-]+", capsys.readouterr().out))
        assert {word.split("=")[0] for word in words if word.startswith("--")} <= known


def test_the_reference_is_that_of_the_code():
    for path, text in runpy.run_path(str(ROOT / "tools/reference.py"))["pages"]().items():
        assert path.read_text(encoding="utf-8") == text, "run python -m tools.reference"


def test_the_reference_has_what_a_user_calls_and_no_internal_setting() -> None:
    reference, settings = ((ROOT / "docs/reference" / name).read_text("utf-8") for name in ("python.md", "settings.md"))
    for call in ("Experiment.updated(", "Experiment.load(", "Predictor.load(", "Predictor.predict("):
        assert call in reference
    assert "without_incidentals" not in reference and "`clip_numbers`" in settings


def test_the_example_of_an_encoder_trains_and_predicts(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    exec(blocks("python", ROOT / "docs/developers/development.md"), names := {"__name__": __name__})
    for kind in ("array", "counts"):  # No reader gives counts, so it stands in for the arrays' encoder too.
        monkeypatch.setitem(ENCODERS, kind, names["CountEncoder"])
    labels = np.arange(90) % 2
    counts = np.random.default_rng(0).poisson(np.where(labels[:, None], 100, 10), (90, 4))
    np.savez(tmp_path / "counts.npz", x=counts, y=labels, domain=np.arange(90) // 30)
    fastdg.Experiment(tmp_path / "counts.npz", {"learner": "linear"}).run(tmp_path / "run")
    predictor = fastdg.Predictor.load(tmp_path / "run")
    assert predictor.encoder == names["CountEncoder"](shape=[4])
    assert predictor.predict(counts)["class"].tolist() == labels.tolist()


def test_the_guides_loop_finds_the_same_things():
    exec(blocks("python", ROOT / "docs/guides/own-loop.md"), names := readers_names())
    assert (names["table"] % 100 == names["table"][:, :1] % 100).float().mean() > 0.5


@pytest.mark.parametrize("page", [ROOT / "README.md", TUTORIAL], ids=lambda page: page.name)
def test_every_command_of_a_first_page_runs(page, tmp_path, monkeypatch):
    """Only the search is cut short."""
    pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    for program, *words in (shlex.split(line, comments=True) for line in blocks("sh", page).splitlines()):
        if program == "make":
            assert f"\n{words[0]}:" in (ROOT / "Makefile").read_text()
        elif program == "fastdg":
            assert cli.main(words + ["--trials", "2", "--jobs", "1"] * (words[0] == "search")) == 0
        else:
            start = {"python": [], "torchrun": ["-m", "torch.distributed.run"]}[program]
            subprocess.run([sys.executable, *start, *words], check=True, capture_output=True)
    assert pd.read_csv("answers.csv")["set"].str.contains("|", regex=False).any()
    if page == TUTORIAL:
        exec(blocks("python"), names := {})
        assert names["accuracy"]["adapted"] > names["accuracy"]["found"] + 0.05 and Path("model.onnx").exists()


def test_the_commands_for_images_end_in_answers(tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FASTDG_CACHE_DIR", "cache")
    write_photos("photos", ("garage", "hall", "yard"))
    tiny = ["--backbone", "cnn", "--freeze-backbone", "--image-size", "16", "--trials", "2", "--jobs", "1"]
    for _, *words in map(shlex.split, blocks("sh", ROOT / "docs/guides/images.md").splitlines()[:3]):
        assert cli.main(words + tiny * (words[0] == "search")) == 0
    assert Path("found/report.html").exists()
