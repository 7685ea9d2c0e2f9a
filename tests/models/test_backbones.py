"""Hugging Face backbones, frozen ones, and `fastdg embed`. The models are tiny and random, and none is downloaded."""

import csv
import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from PIL import Image

import fastdg
from fastdg import cli
from fastdg.experiment.job import prepare
from fastdg.models.backbones import about, build_backbone
from fastdg.models.huggingface import describe

sys.path.append(str(Path(__file__).parents[2]))  # for bench/, which is not installed
from bench.jobs.frozen import images_seen, seen_by_a_table, write_images

pytestmark = pytest.mark.not_repeated
TINY = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film", "book", "a"]


@pytest.fixture(autouse=True)
def in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FASTDG_CACHE_DIR", str(tmp_path / "cache"))
    write_images(tmp_path / "images")


def save_vit(seed=0):
    torch.manual_seed(seed)
    config = transformers.ViTConfig(**TINY, image_size=24, patch_size=8, initializer_range=0.3)
    (model := transformers.ViTForImageClassification(config)).save_pretrained("vit")
    processor = {"size": {"height": 24, "width": 24}, "image_mean": [0.1, 0.2, 0.3], "image_std": [0.4, 0.5, 0.6]}
    Path("vit/preprocessor_config.json").write_text(json.dumps(processor))
    return model.vit.eval()


def save_bert():
    torch.manual_seed(0)
    config = transformers.BertConfig(**TINY, vocab_size=len(WORDS), max_position_embeddings=22, initializer_range=0.3)
    (model := transformers.BertModel(config)).save_pretrained("bert")
    transformers.BertTokenizer(vocab={word: i for i, word in enumerate(WORDS)}).save_pretrained("bert")
    texts = [f"{'a ' * (i % 7)}{WORDS[5 + i % 2]} {WORDS[7 + i // 20]}" for i in range(40)]
    texts[3], texts[4] = "", "good " * 50
    np.savez("texts.npz", x=texts, y=np.arange(40) % 2, domain=np.arange(40) // 20)
    return model.eval(), texts


def run(command):
    assert cli.main(command.split()) == 0


def results(folder):
    return json.loads(Path(folder, "results.json").read_text())


def predictions(capsys, command):
    capsys.readouterr()
    run(f"predict {command}")
    return list(csv.DictReader(capsys.readouterr().out.splitlines()))


def features(flags, source="images"):
    """What `fastdg embed` writes, and how many images the backbone saw for it."""
    with images_seen() as counts:
        run(f"embed {source} --out features.npz {flags}")
    with np.load("features.npz") as arrays:
        return arrays["x"], sum(counts)


@pytest.mark.parametrize("flags", ["", "--freeze-backbone", "--freeze-backbone --model hduva --adapter mlp"])
def test_a_vision_run_is_whole_without_its_source(flags, capsys):
    original = save_vit()
    run(f"train --data images --test-domains domain2 --backbone hf:vit --method erm --epochs 2 --out run {flags}")
    shutil.rmtree("vit")
    rows = predictions(capsys, "run images/domain2")
    assert np.mean([row["class"] in row["name"] for row in rows]) == pytest.approx(results("run")["test_accuracy"])
    model = fastdg.load("run")
    assert model.preprocess("images/domain0/class0/0.png").shape == (3, 24, 24)
    (loaded,) = [part for part in model.modules() if isinstance(part, transformers.ViTModel)]
    assert torch.equal(loaded.embeddings.cls_token, original.embeddings.cls_token) == bool(flags)
    assert model.train().training and loaded.training != bool(flags)


def test_features_are_the_models_own_with_its_own_normalisation(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # A GPU's convolutions would keep three digits.
    model = save_vit()
    pixels = np.random.default_rng(0).integers(256, size=(4, 3, 24, 24), dtype=np.uint8)
    columns = {"y": list("abab"), "domain": list("ppqq"), "object": [0, -1, 0, 1]}
    np.savez("data.npz", x=pixels, split=["test", "train", "val", "train"], **columns)
    mean, std = torch.tensor([[0.1, 0.2, 0.3], [0.4, 0.5, 0.6]])[:, :, None, None]
    expected = model((torch.tensor(pixels) / 255 - mean) / std).last_hidden_state[:, 0].detach()
    np.testing.assert_allclose(features("--backbone hf:vit", "data.npz")[0], expected, atol=1e-4)
    before, after = fastdg.read_data("data.npz").parts(), fastdg.read_data("features.npz").parts()
    assert list(after) == ["train", "val", "test"]
    for name, part in after.items():
        assert (part.classes, part.domain_names) == (["a", "b"], ["p", "q"])
        for column in ("positions", "labels", "domains", "objects"):
            assert torch.equal(getattr(part, column), getattr(before[name], column))


def test_one_tower_of_clip_serves_at_any_size():
    config = transformers.CLIPConfig(text_config=TINY, vision_config=TINY | {"image_size": 16, "patch_size": 8})
    (model := transformers.CLIPModel(config).eval()).save_pretrained("clip")
    assert about("hf:clip")[:4] == (16, None, None, None)
    backbone, x = build_backbone("hf:clip", [3, 16, 16], 2, pretrained=True).eval(), torch.randn(2, 3, 16, 16)
    torch.testing.assert_close(backbone(x), model.vision_model(x).pooler_output)
    assert backbone(torch.randn(2, 1, 24, 24)).shape == (2, 8)


def test_text_is_pooled_by_its_mask_and_cut_to_fit():
    model, texts = save_bert()
    encoder = fastdg.models.text_encoder("bert").eval()
    assert encoder.collate(texts[:2])["input_ids"].shape == (2, 5)
    assert encoder.collate(texts)["input_ids"].shape == (40, 20)
    alone = torch.cat([model(encoder.collate(text)["input_ids"])[0].mean(1) for text in texts[:8]]).detach()
    torch.testing.assert_close(encoder(encoder.collate(texts[:8])), alone)
    np.testing.assert_allclose(features("--backbone hf:bert", "texts.npz")[0][:8], alone, atol=1e-5)
    data = fastdg.DomainDataset(texts, np.arange(40) % 2, np.arange(40) // 20, collate=encoder.collate)
    classifier = fastdg.Classifier(encoder, torch.nn.Linear(encoder.width, 2))
    history = fastdg.fit(classifier, data, fastdg.ERM(), 6, lr=0.03, val=0)
    assert history[-1]["loss"] < history[0]["loss"]


@pytest.mark.parametrize("flags", ["", "--freeze-backbone"])
def test_a_text_run_is_whole_without_its_source(flags, capsys):
    _, texts = save_bert()
    run(f"train --data texts.npz --test-domains 1 --backbone hf:bert --method erm --epochs 2 --out run {flags}")
    notes = capsys.readouterr().err
    assert "1 text(s) are empty, starting with the rows [3]" in notes and "1 text(s) are cut to the 20" in notes
    shutil.rmtree("bert")
    predicted = np.array([int(row["class"]) for row in predictions(capsys, "run texts.npz")])
    assert (predicted == np.arange(40) % 2)[20:].mean() == pytest.approx(results("run")["test_accuracy"])
    model = fastdg.load("run")
    assert model(model.preprocess(texts)).argmax(1).tolist() == predicted.tolist()


def test_mistakes_are_named(capsys, monkeypatch):
    def refusal(command):
        assert cli.main(command.split()) == 2
        return capsys.readouterr().err

    save_vit(), save_bert()
    assert "it takes text, and the data is images" in refusal("train --data images --backbone hf:bert")
    assert "it takes images, and the data is text" in refusal("train --data texts.npz --backbone hf:vit")
    assert "cannot take text" in refusal("train --data texts.npz --backbone cnn")
    assert "would replace the data" in refusal("embed texts.npz --out texts.npz")

    config = json.loads(Path("vit/config.json").read_text())
    Path("vit/config.json").write_text(json.dumps(config | {"num_hidden_layers": 2}))
    assert "of its encoder's weights" in refusal("train --data images --backbone hf:vit")
    files = describe("hf:vit", text=False)
    files["config.json"] = json.dumps(config | {"attn_implementation": "./vit"})  # Such a name is a kernel's source.
    assert build_backbone("hf:vit", [3, 24, 24], 2, False, files).model.config._attn_implementation == "sdpa"
    Path("vit/own.py").write_text("open('ran', 'w')")
    own_code = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    Path("vit/config.json").write_text(json.dumps(config | own_code))
    assert "never runs" in refusal("train --data images --backbone hf:vit") and not Path("ran").exists()

    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "fastdg[text]" in refusal("train --data texts.npz --backbone hf:bert")
    assert "fastdg[vision]" in refusal("train --data images --backbone hf:vit")


def test_a_table_embeds_each_image_once_and_the_next_none(tmp_path):
    table = ["--methods", "erm", "matchdg", "--seeds", "2", "--epochs", "1", "--freeze-backbone"]
    assert seen_by_a_table(tmp_path, "first", *table) == 60
    assert seen_by_a_table(tmp_path, "next", "--methods", "mixup", "--seeds", "1", *table[5:]) == 0


def test_only_what_is_new_is_embedded_and_no_row_is_stale(capsys):
    save_vit()
    first, seen = features("--backbone hf:vit")
    assert seen == 60
    Image.open("images/domain0/class0/0.png").rotate(90).save("images/domain0/class0/0.png")
    Image.open("images/domain0/class0/1.png").rotate(90).save("images/domain2/class1/new.png")
    warm, seen = features("--backbone hf:vit")
    assert seen == 2 and np.array_equal(warm[1:60], first[1:]) and not np.allclose(warm[0], first[0])
    cold, seen = features("--backbone hf:vit --no-cache")
    assert seen == 61 and np.array_equal(warm, cold)

    for file in Path("cache").glob("features-*/features.npy"):
        file.write_bytes(file.read_bytes()[:-4])
    mended, seen = features("--backbone hf:vit")
    assert seen == 61 and np.array_equal(mended, cold)
    assert features("--backbone hf:vit --mean 0.5")[1] == 61
    save_vit(seed=1)
    assert features("--backbone hf:vit")[1] == 61


def test_a_cache_with_no_room_costs_only_a_note(capsys, monkeypatch):
    monkeypatch.setenv("FASTDG_CACHE_GB", "0")
    np.savez("data.npz", x=np.random.default_rng(0).random((5, 3, 8, 8)), y=np.arange(5) % 2, domain=np.zeros(5, int))
    assert features("--backbone cnn", "data.npz")[1] == 5
    assert "going on without the cache" in capsys.readouterr().err


def frozen_cnn(**training):
    data = {"source": "images", "image_size": 16, "test_domains": ["domain2"]}
    return fastdg.Experiment(data, {"backbone": "cnn", "freeze_backbone": True}, "coral", training)


def test_an_embedded_task_serves_other_subsets_and_scales_by_their_training_part():
    experiment = frozen_cnn()
    task = prepare(experiment).task
    train, val = task.train.split(["domain1"])
    with images_seen() as counts:
        job = prepare(experiment.updated(method="erm"), replace(task, train=train, val=val))
    assert not counts
    seen = job.run.model.featurizer.normalize(
        torch.from_numpy(train.x[train.positions.numpy()]).to(job.run.runtime.device)
    )
    assert seen.mean(0).abs().max() < 1e-3 and float(seen.square().mean()) == pytest.approx(1, rel=1e-3)
    assert seen.std(0).max() > 1.5 * seen.std(0).min()  # One scale for all keeps their differences.


def test_a_frozen_run_resumes_to_the_same_bits_with_a_cold_cache():
    def stop(record):
        raise KeyboardInterrupt

    experiment = frozen_cnn(epochs=2)
    experiment.run("whole")
    with pytest.raises(KeyboardInterrupt):
        experiment.run("stopped", callbacks=[stop])
    assert fastdg.load("stopped")(torch.zeros(1, 3, 16, 16)).shape == (1, 2)
    with pytest.raises(ValueError, match="adapter"):
        experiment.updated(model={"adapter": "linear"}).run("stopped", resume=True)
    shutil.rmtree("cache")
    experiment.run("stopped", resume=True)
    torch.testing.assert_close(fastdg.load("stopped").state_dict(), fastdg.load("whole").state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "flags", ["", "--text-encoder none", "--freeze-backbone", "--no-freeze-backbone --method lisa"]
)
def test_a_table_of_text_trains_by_default_and_predicts(flags, monkeypatch, capsys):
    save_bert()
    monkeypatch.setattr("fastdg.encoding.text.FOR_ENGLISH", "hf:bert")
    monkeypatch.setattr("fastdg.encoding.text.FOR_ANY_LANGUAGE", "hf:bert")
    arrays = np.load("texts.npz")
    table = pd.DataFrame({"text": arrays["x"], "label": arrays["y"], "domain": arrays["domain"]})
    table.to_csv("texts.csv", index=False)
    table[["text", "domain"]].to_csv("new.csv", index=False)
    assert cli.main(f"train --data texts.csv --epochs 1 --out run {flags}".split()) == 0
    experiment = fastdg.Experiment.load("run/config.yaml")
    assert experiment.model.freeze_backbone == (flags == "--freeze-backbone")
    assert (experiment.model.backbone == "hf:bert") == ("freeze" in flags)
    assert "lisa" not in flags or experiment.method.settings["layer"] == "featurizer"
    assert ("BertModel" in repr(fastdg.Predictor.load("run").encoder.networks())) == (
        flags in ("", "--freeze-backbone")
    )
    shutil.rmtree("bert")
    capsys.readouterr()
    assert cli.main(["predict", "run", "new.csv"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == len(table) + 1
