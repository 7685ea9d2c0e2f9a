"""Images and text reach a pretrained model as its makers intend. The models are tiny and random."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from commands import refused, run, stored
from PIL import Image
from safetensors.torch import save_file

import fastdg
from fastdg.encoding.text import FOR_ANY_LANGUAGE, FOR_ENGLISH, encoder_for
from fastdg.models.backbones import about, build_backbone
from fastdg.models.huggingface import text_encoder

pytestmark = pytest.mark.not_repeated
TINY = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film", "query"]
TEXTS = ["good", "bad film", "good film " * 9, "bad bad good"] * 3
SQUARE = {"height": 24, "width": 24}
PROCESSORS = {
    "MobileViT": {"size": {"shortest_edge": 28}, "crop_size": SQUARE},  # swaps red and blue
    "EfficientNet": {"size": SQUARE, "resample": 3, "include_top": True},  # divides by the deviation twice
    "Bit": {"size": {"shortest_edge": 29}, "crop_size": SQUARE},  # DINOv2's
    "ConvNext": {"size": {"shortest_edge": 24}, "crop_pct": 0.8},
}


@pytest.fixture(autouse=True)
def in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture
def photos():
    rng, files = np.random.default_rng(0), [Path(f"d/{domain}/{label}/0.png") for domain in "ab" for label in "xy"]
    for file, shape in zip(files, [(40, 61), (75, 50), (24, 24), (300, 333)], strict=True):
        file.parent.mkdir(parents=True)
        Image.fromarray(rng.integers([256, 128, 64], size=(*shape, 3), dtype=np.uint8)).save(file)
    return [Image.open(file).convert("RGB") for file in files]


def embedded(source, backbone):
    run(f"embed {source} --backbone {backbone} --out features.npz")
    with np.load("features.npz") as arrays:
        return arrays["x"]


@pytest.mark.parametrize("name", PROCESSORS)
def test_an_image_gets_the_features_of_the_makers_processor(name, photos):
    config = transformers.ViTConfig(**TINY, image_size=24, patch_size=8, initializer_range=0.3)
    (model := transformers.ViTModel(config).eval()).save_pretrained("vit")
    getattr(transformers, f"{name}ImageProcessor")(**PROCESSORS[name]).save_pretrained("vit")
    processor = transformers.AutoImageProcessor.from_pretrained("vit")
    expected = model(**processor(photos, return_tensors="pt")).last_hidden_state[:, 0].detach()
    np.testing.assert_allclose(embedded("d", "hf:vit"), expected, atol=0.02)


@pytest.mark.parametrize(("flag", "keeps_ends"), [("", True), ("--crop-long-images", False)])
def test_long_images_keep_their_ends(flag, keeps_ends):
    transformers.ViTModel(transformers.ViTConfig(**TINY, image_size=24, patch_size=8)).save_pretrained("vit")
    transformers.BitImageProcessor(**PROCESSORS["Bit"]).save_pretrained("vit")
    for domain, label, number in np.ndindex(3, 2, 5):
        pixels = np.random.default_rng([domain, number]).integers(256, size=(24, 96, 3), dtype=np.uint8)
        pixels[:, :24] = 255 * label
        Path(f"d/{domain}/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"d/{domain}/{label}/{number}.png")
    run(f"train --data d --test-domains 2 --backbone hf:vit --learner linear --out run {flag}")
    assert stored("run/results.json")["test_accuracy"] == (1 if keeps_ends else 0.5)
    assert fastdg.Predictor.load("run").encoder.inputs.keeps_shape != keeps_ends


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "vit_tiny_patch16_384", "efficientnet_b0.ra_in1k"])
def test_an_image_is_framed_as_timm_does(name, photos):
    own, config = about(name), timm.data.resolve_data_config(pretrained_cfg=timm.get_pretrained_cfg(name).to_dict())
    steps = timm.data.create_transform(**config, normalize=False)
    for photo in photos:
        assert np.array_equal(own.framing.square(photo, own.size), steps(photo).permute(1, 2, 0))


def save_sentence_model(pooling, layers=(), whole=None, **first):
    """In the layout of sentence-transformers, with a length of 10. Gives the last layer for one text."""
    config = transformers.BertConfig(**TINY, vocab_size=len(WORDS), max_position_embeddings=64, initializer_range=0.3)
    (model := transformers.BertModel(config).eval()).save_pretrained("st")
    (tokeniser := transformers.BertTokenizer(vocab={word: i for i, word in enumerate(WORDS)})).save_pretrained("st")
    kinds = ["Transformer", "Pooling", *layers]
    files = {
        "modules.json": [{"path": kind, "type": f"sentence_transformers.models.{kind}"} for kind in kinds],
        "sentence_bert_config.json": {"max_seq_length": 10} | first,
        "config_sentence_transformers.json": whole or {},
        "Pooling/config.json": pooling,
        "Dense/config.json": {"in_features": 8, "out_features": 5, "activation_function": "torch.nn.Tanh"},
    }
    for name, contents in files.items():
        Path("st", name).parent.mkdir(exist_ok=True)
        Path("st", name).write_text(json.dumps(contents))
    np.savez("texts.npz", x=TEXTS, y=[0, 1] * 6, domain=[0] * 6 + [1] * 6)
    usual = {"truncation": True, "max_length": 10, "return_tensors": "pt"}
    return lambda text, **options: model(**tokeniser(text, **usual | options))[0][0].detach()


@pytest.mark.parametrize(
    ("pooling", "formula"),
    [
        ({"pooling_mode_mean_tokens": True}, lambda h: h.mean(0)),
        ({"pooling_mode": "lasttoken"}, lambda h: h[-1]),
        ({"pooling_mode": "mean_sqrt_len_tokens"}, lambda h: h.sum(0) / len(h) ** 0.5),
        ({"pooling_mode": "weightedmean"}, lambda h: F.normalize(torch.arange(len(h)) + 1.0, 1, 0) @ h),
        ({"pooling_mode_max_tokens": True, "pooling_mode_cls_token": True}, lambda h: torch.cat([h[0], h.amax(0)])),
    ],
)
def test_a_sentence_model_has_its_own_length_and_pooling(pooling, formula):
    hidden = save_sentence_model(pooling)
    np.testing.assert_allclose(embedded("texts.npz", "hf:st"), [formula(hidden(text)) for text in TEXTS], atol=1e-5)


def test_its_prompt_and_its_layers_are_used_and_saved_with_the_run():
    prompts = {"prompts": {"query": "query "}, "default_prompt_name": "query"}
    hidden = save_sentence_model({"pooling_mode": "mean", "include_prompt": False}, ["Dense", "Normalize"], prompts)
    weight, bias = torch.randn(5, 8), torch.randn(5)
    save_file({"linear.weight": weight, "linear.bias": bias}, "st/Dense/model.safetensors")
    pooled = torch.stack([hidden(f"query {text}")[2:].mean(0) for text in TEXTS])
    run("train --data texts.npz --backbone hf:st --freeze-backbone --method erm --epochs 1 --out run")
    shutil.rmtree("st")
    model = fastdg.load("run")
    found = model.featurizer.frozen(model.preprocess(TEXTS))
    torch.testing.assert_close(found, F.normalize(F.linear(pooled, weight, bias).tanh()))


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"text": {"max_length": 4, "padding": "max_length"}}, {"max_length": 4}),
        ({"text": {"max_length": 4}, "common": {"max_length": 13}}, {"max_length": 13}),
        ({"text": {"truncation": False}}, {"max_length": 64}),
        ({"text": {"add_special_tokens": False}}, {"add_special_tokens": False}),
    ],
)
def test_its_processing_kwargs_are_followed(given, meant):
    hidden = save_sentence_model({"pooling_mode": "mean"}, processing_kwargs=given)
    texts = [text for text in TEXTS if text]
    encoder = text_encoder("st")
    tokens = encoder.collate(texts)
    torch.testing.assert_close(encoder.eval()(tokens), torch.stack([hidden(text, **meant).mean(0) for text in texts]))
    exported = pytest.importorskip("tokenizers").Tokenizer.from_str(json.dumps(encoder.collate.as_json()))
    assert [one.ids for one in exported.encode_batch(texts)] == tokens["input_ids"].tolist()


def test_inference_spares_the_padding_and_gives_the_same_features():
    save_sentence_model({"pooling_mode": "mean"})
    encoder, shapes = text_encoder("st").eval().cpu(), []
    mask = (torch.arange(20) < torch.tensor([2, 20, 3, 1, 5])[:, None]).long()
    tokens = {"input_ids": torch.randint(5, mask.shape), "attention_mask": mask}
    encoder.pooling.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[1].shape))
    whole = encoder(tokens)
    with torch.no_grad():
        torch.testing.assert_close(encoder(tokens), whole)
    assert shapes == [(5, 20), (4, 16), (1, 20)]


def test_a_tokeniser_that_would_pad_on_the_left_does_not(monkeypatch):
    hidden = save_sentence_model({"pooling_mode": "mean"})
    monkeypatch.setattr(transformers.BertTokenizer, "padding_side", "left")
    encoder = text_encoder("st").eval()
    torch.testing.assert_close(encoder(tokens := encoder.collate(TEXTS))[0], hidden(TEXTS[0]).mean(0))
    exported = pytest.importorskip("tokenizers").Tokenizer.from_str(json.dumps(encoder.collate.as_json()))
    assert [one.ids for one in exported.encode_batch(TEXTS)] == tokens["input_ids"].tolist()


def test_processing_kwargs_that_cannot_be_followed_are_refused():
    save_sentence_model({}, processing_kwargs={"text": {"split_special_tokens": True}})
    assert "split_special_tokens" in refused("embed texts.npz --backbone hf:st --out f.npz")


@pytest.mark.parametrize(("name", "size"), [("vit_h_14", 518), ("vit_h_14", 224), ("vit_b_32", 64)])
def test_a_torchvision_transformer_is_built_for_the_size_that_it_is_fed(name, size):
    assert about("torchvision:vit_h_14").size == 518
    with torch.device("meta"):
        network = build_backbone(f"torchvision:{name}", [3, size, size], 2, pretrained=False)
        assert network(torch.zeros(1, 3, size, size)).shape == (1, network.hidden_dim)


def test_a_module_that_cannot_be_followed_is_refused():
    save_sentence_model({}, ["LSTM"])
    assert "its modules are Transformer, Pooling, LSTM" in refused("embed texts.npz --backbone hf:st --out f.npz")


@pytest.mark.parametrize(
    ("texts", "encoder"),
    [
        (["The café was small, but I liked all of it.", "Too long by half", "ok"], FOR_ENGLISH),
        (["อาหารอร่อยมาก", "บริการแย่"], FOR_ANY_LANGUAGE),
        (["这本书很好", "It is a fine book, and cheap too."], FOR_ANY_LANGUAGE),
        (["Das Essen war kalt und der Kellner langsam."], FOR_ANY_LANGUAGE),
        (["Het is een mooi boek, maar veel te lang.", "We hebben er lekker gegeten die avond."], FOR_ANY_LANGUAGE),
        (["To jest bardzo dobra ksiazka, polecam wszystkim."], FOR_ANY_LANGUAGE),
        (["muy buen producto", "llegó roto", "no me gustó nada", "excelente calidad"], FOR_ANY_LANGUAGE),
    ],
)
def test_the_default_encoder_suits_the_language(texts, encoder):
    assert encoder_for(texts * 20) == encoder
