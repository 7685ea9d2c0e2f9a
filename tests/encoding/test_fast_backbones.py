"""The fast routes of a frozen backbone, its store of features, and what "auto" precision chooses."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torch import nn

import fastdg
from fastdg import cli
from fastdg.data import runtime
from fastdg.data.cache import Cache
from fastdg.data.dataset import unlabelled
from fastdg.data.images import ImageFiles
from fastdg.data.loading import Loader
from fastdg.encoding import fast_copy, feature_store, frozen
from fastdg.encoding.encoder import Context
from fastdg.encoding.fast_copy import FastCopy, Route
from fastdg.encoding.image import ImageEncoder
from fastdg.encoding.text import TextEncoder
from fastdg.experiment.job import prepare
from fastdg.models.huggingface import ImageNetwork, tokeniser_files
from fastdg.reading.table import Table
from fastdg.reading.task import Request

sys.path.append(str(Path(__file__).parents[2]))  # for bench/, which is not installed
from bench.jobs.frozen import images_seen, write_images

pytestmark = pytest.mark.sampled

CPU = torch.device("cpu")
ROUNDED, PLAIN = Route("bfloat16", torch.bfloat16), Route("float32", torch.float32)
TINY = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXTS = [" ".join(["good", "bad"][i >> bit & 1] for bit in range(6)) + " a" * (i % 40) for i in range(60)]


@pytest.fixture(autouse=True)
def in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path / "images")


@pytest.fixture
def all_are_large(monkeypatch):
    monkeypatch.setattr(runtime, "LARGE", 1)


def freeze(inputs, backbone, samples):
    model = SimpleNamespace(backbone=backbone, pretrained=None, mean=None, std=None)
    return frozen.FrozenEncoder.above(inputs, samples, model, Context())


def frozen_images(context):
    samples = unlabelled(ImageFiles(sorted(map(str, Path("images").rglob("*.png")))))
    encoder = freeze(ImageEncoder(shape=[3, 16, 16], pixel_max=255.0, size=16, stored_size=16), "cnn", samples)
    return encoder, encoder.prepare(samples, context)


def save_bert():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "a"]
    config = transformers.BertConfig(**TINY, intermediate_size=8, vocab_size=len(words), initializer_range=0.1)
    transformers.BertModel(config).save_pretrained("bert")
    transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained("bert")


def shapes_seen(network):
    shapes = []
    network.register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0]["input_ids"].shape)))
    return shapes


@pytest.mark.not_repeated
@pytest.mark.parametrize("route", [PLAIN, PLAIN._replace(packed=True), ROUNDED, *fast_copy.routes_on(CPU, exact=False)])
def test_each_route_keeps_the_features_and_leaves_the_network_alone(route):
    if route.packed and not torch.backends.mkldnn.is_available():
        pytest.skip("needs oneDNN")
    torch.manual_seed(0)
    config = transformers.Dinov2Config(**TINY, image_size=16, patch_size=4, initializer_range=0.1)
    network, x, notes = ImageNetwork(transformers.Dinov2Model(config), [0, 1, 2]).eval(), torch.randn(6, 3, 16, 16), []
    expected, before, fast = network(x).detach(), repr(network), FastCopy(CPU, [route])
    found = torch.cat([fast(network, some, 2, notes) for some in x.split(2)])
    error = (found - expected).norm() / expected.norm()
    assert not notes and (1e-4 < error < 0.03 if route.dtype == torch.bfloat16 else error < 1e-5)
    assert repr(network) == before and torch.equal(network(x), expected)


@pytest.mark.not_repeated
def test_a_route_that_loses_the_features_or_fails_is_given_up_aloud():
    difference = nn.Linear(2, 1, bias=False).requires_grad_(False)
    difference.weight.copy_(torch.tensor([[1.0, -1.0]]))
    fast, notes = FastCopy(CPU, [ROUNDED, PLAIN]), []
    for _ in range(fast_copy.CHECK_GROWTH):  # The first samples survive rounding, and a later one does not.
        fast(difference, torch.tensor([[2.0, 1.0]]), 1, notes)
    assert not notes
    assert [float(fast(difference, torch.tensor([[1001.0, 1000.0]]), 1, notes)) for _ in range(2)] == [1, 1]
    assert len(notes) == 1 and "in bfloat16 its features differ" in notes[0]

    difference.register_forward_hook(lambda _, __, out: torch.from_numpy(out.numpy()))
    assert float(FastCopy(CPU, [ROUNDED])(difference, torch.tensor([[2.0, 1.0]]), 1, notes)) == 1
    assert "it raised TypeError" in notes[1]


def test_texts_are_hardly_padded_on_a_cpu_and_have_few_shapes_on_a_gpu(all_are_large, device):
    save_bert()
    samples = unlabelled(Table.of_texts("texts", "text", TEXTS))
    encoder = freeze(TextEncoder(column="text", files=tokeniser_files("hf:bert")), "hf:bert", samples)
    expected, shapes = encoder.network(encoder.inputs.tokenise(TEXTS)).numpy(), shapes_seen(encoder.network)
    context = Context(runtime=runtime.Runtime(Loader(device), micro_batch=16))
    prepared = encoder.prepare(samples, context)
    found = encoder.embed(prepared, context).x
    assert np.linalg.norm(found - expected, axis=1).max() < 0.04 * np.linalg.norm(expected, axis=1).min()
    if device.type == "cuda":
        assert all(rows in (1, 8, 16) and length in (16, 32, 48) for rows, length in shapes)
    else:
        assert sum(map(np.prod, shapes[1:])) < 1.2 * sum(encoder.inputs.tokenise.lengths(TEXTS))
    shapes.clear()
    encoder.embed(prepared.subset(torch.tensor([0])), context)
    assert set(shapes) == {(1, 16 if device.type == "cuda" else 8)}


def test_cached_files_are_counted_without_decoding_and_float32_is_kept_apart(all_are_large, device, monkeypatch):
    context = Context(Request(augment=False), runtime.Runtime(Loader(device, workers=0)))
    encoder, prepared = frozen_images(context)
    expected = encoder.network(next(Loader().in_order(prepared, 60))).numpy()
    encoder.embed(prepared.subset(torch.arange(10)), context)
    assert encoder.lacking(prepared, context) == 50
    found = encoder.embed(prepared, context).x
    assert np.linalg.norm(found - expected) < 0.03 * np.linalg.norm(expected) and not context.notes
    assert not next(encoder.network.parameters()).is_cuda
    monkeypatch.setattr(ImageFiles, "decode", None)
    prepared.x.cache = None
    assert encoder.lacking(prepared, context) == 0 and np.array_equal(encoder.embed(prepared, context).x, found)
    monkeypatch.setenv("FASTDG_FEATURES", "float32")
    assert encoder.lacking(prepared, context) == 60


def test_the_host_does_not_wait_for_each_batch_of_images(all_are_large, device, counted):
    context = Context(runtime=runtime.Runtime(Loader(device, workers=0), micro_batch=2), later=True)
    encoder, prepared = frozen_images(context)
    encoder.network.to(device)
    with counted() as counts:
        encoder.embed(prepared, context)
    assert len(counts.waits) == 5  # in 30 batches: twice for each of two checks, and once for the features


@pytest.mark.not_repeated
def test_a_file_that_changes_meanwhile_is_not_kept_under_its_old_digest():
    encoder, prepared = frozen_images(context := Context(Request(augment=False), later=True))
    encoder.network.register_forward_hook(lambda *_: Image.new("RGB", (9, 9)).save("images/domain2/class1/9.png"))
    with pytest.raises(ValueError, match=r"9\.png changed while"):
        encoder.embed(prepared, context)


@pytest.mark.not_repeated
def test_small_entries_are_merged_and_none_is_lost(monkeypatch):
    monkeypatch.setattr(feature_store, "MOST_SMALL", 3)
    store = feature_store.FeatureStore(Cache.at(), "backbone", [])
    for number in range(10):
        store.save({f"{7 * number % 10}": np.float32([7 * number % 10])})
    assert len(Cache.at().entries()) <= 3
    found = feature_store.found_in(store.entries(), [*"0123456789", "00", "a"])
    assert found == {str(number): number for number in range(10)}


@pytest.mark.not_repeated
def test_predict_shares_the_features_of_training_and_keeps_no_pixels():
    data = {"source": "images", "image_size": 16}
    fastdg.Experiment(data, {"backbone": "cnn", "freeze_backbone": True}, "erm", {"epochs": 1}).run("run")
    predictor = fastdg.Predictor.load("run")
    with images_seen() as counts:
        cached = predictor.predict("images")
        assert not counts
        assert cached.equals(predictor.predict("images", cache=False)) and sum(counts) == 60
    Cache.at().clear()
    predictor.predict("images/domain0/class0")
    assert not Cache.at().entries()
    predictor.predict("images")
    assert [entry.name.partition("-")[0] for entry in Cache.at().entries()] == ["features"]


@pytest.mark.not_repeated
def test_threads_share_a_predictor(all_are_large, monkeypatch):
    monkeypatch.setenv("FASTDG_FEATURES", "float32")
    save_bert()
    np.savez("texts.npz", x=TEXTS, y=np.arange(60) % 2, domain=np.arange(60) // 30)
    model = {"backbone": "hf:bert", "freeze_backbone": True}
    fastdg.Experiment({"source": "texts.npz"}, model, "erm", {"epochs": 1}).run("run")
    expected, predictor = fastdg.Predictor.load("run").predict(TEXTS), fastdg.Predictor.load("run")
    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(lambda text: predictor.predict([text], cache=False)["probability"][0], TEXTS))
    assert found == pytest.approx(expected["probability"].tolist(), abs=1e-4)


@pytest.mark.not_repeated
def test_embed_takes_images_with_no_labels(capsys):
    def embedded(words):
        assert cli.main(f"embed {words} --backbone cnn --image-size 16 --out out.npz".split()) == 0
        with np.load("out.npz") as file:
            return dict(file)

    labelled, whole = embedded("images --no-cache"), embedded("images --unlabelled --no-cache")
    assert np.array_equal(whole["x"], labelled["x"]) and whole["name"][-1] == str(Path("images/domain2/class1/9.png"))
    Path("images/domain0/class0/0.png").write_text("damaged")
    bare = embedded("images/domain0/class0 --skip-bad-images")
    assert bare.keys() == {"x", "name"} and np.array_equal(bare["x"], whole["x"][1:10])
    assert bare["name"].tolist() == whole["name"][1:10].tolist() and "damaged" in capsys.readouterr().err


def with_bfloat16(monkeypatch, has):
    monkeypatch.setattr(runtime, "has_bfloat16", lambda device: has)
    monkeypatch.setattr(runtime, "LARGE", 100)


def fitted_precision(shape, width, **options):
    model = fastdg.Classifier(nn.Sequential(nn.Flatten(), nn.Linear(12, width)), nn.Linear(width, 2))
    data = fastdg.DomainDataset(torch.arange(240.0).sin().view(20, *shape), np.arange(20) % 2, np.arange(20) // 10)
    seen = set()
    model.head.register_forward_hook(lambda head, _, out: seen.add(out.dtype) if out.requires_grad else None)
    fastdg.fit(model, data, fastdg.ERM(), **{"epochs": 1, "val": 0} | options)
    return seen


@pytest.mark.parametrize(
    ("has", "shape", "width", "rounds"),
    [(False, [3, 2, 2], 16, False), (True, [3, 2, 2], 2, False), (True, [12], 16, False), (True, [3, 2, 2], 16, True)],
)
def test_auto_rounds_only_large_networks_that_take_no_vectors(monkeypatch, has, shape, width, rounds):
    with_bfloat16(monkeypatch, has)
    assert (torch.bfloat16 in fitted_precision(shape, width)) == rounds


@pytest.mark.parametrize("at_first", [False, True])
def test_a_resumed_run_keeps_its_precision(monkeypatch, at_first):
    with_bfloat16(monkeypatch, at_first)
    fitted_precision([3, 2, 2], 16, out="run")
    with_bfloat16(monkeypatch, not at_first)
    assert (torch.bfloat16 in fitted_precision([3, 2, 2], 16, out="run", resume=True, epochs=2)) == at_first
    assert json.loads(Path("run/results.json").read_text())["config"]["precision"] == ("float32", "bfloat16")[at_first]


@pytest.mark.not_repeated
@pytest.mark.parametrize(
    ("data", "model", "precision"),
    [
        ({}, {"backbone": "cnn"}, "bfloat16"),
        ({}, {"backbone": "mlp"}, "float32"),
        ({}, {"backbone": "cnn", "freeze_backbone": True}, "float32"),
        ({"tailor_defaults": False}, {"backbone": "cnn"}, "float32"),
    ],
)
def test_an_experiment_records_what_auto_chose(monkeypatch, data, model, precision):
    with_bfloat16(monkeypatch, True)
    job = prepare(fastdg.Experiment({"source": "images", "image_size": 16} | data, model, "erm", {"device": "cpu"}))
    assert job.experiment.training.precision == job.run.config["precision"] == precision
