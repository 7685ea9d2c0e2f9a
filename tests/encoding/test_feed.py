"""Feeding a frozen backbone on a GPU: what overlaps, what is read, and which precision is taken."""

import threading
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from helpers import HANG
from PIL import Image
from torch import nn

from fastdg.data import images, runtime
from fastdg.data.cache import Cache
from fastdg.data.dataset import unlabelled
from fastdg.data.images import ImageFiles, SizedImages
from fastdg.data.loading import Loader
from fastdg.encoding import features, feed
from fastdg.encoding.encoder import Context
from fastdg.encoding.fast_copy import FastCopy, routes_on
from fastdg.encoding.frozen import FrozenEncoder
from fastdg.encoding.image import ImageEncoder
from fastdg.models.blueprint import Normalize
from fastdg.models.huggingface import ImageNetwork, Tokenise, tokeniser_files
from fastdg.reading.task import Request

pytestmark = pytest.mark.sampled

COUNT, BATCH = 22, 4
TINY = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


@pytest.fixture
def gpu(device):
    if device.type != "cuda":
        pytest.skip("needs a GPU, or the pretend one")
    return device


@pytest.fixture
def files(tmp_path):
    paths = [str(tmp_path / f"{number}.jpg") for number in range(COUNT)]
    for path, pixels in zip(paths, np.random.default_rng(0).integers(256, size=(COUNT, 40, 36, 3)), strict=True):
        Image.fromarray(pixels.astype(np.uint8)).save(path)
    return paths


def embedder(files, device, workers=0):
    context = Context(Request(), runtime.Runtime(Loader(device, workers=workers), micro_batch=BATCH), opens_images=True)
    samples, model = (
        unlabelled(ImageFiles(files)),
        SimpleNamespace(backbone="cnn", pretrained=None, mean=None, std=None),
    )
    encoder = FrozenEncoder.above(
        ImageEncoder(shape=[3, 8, 8], pixel_max=255.0, size=8, stored_size=8), samples, model, Context()
    )
    return encoder, encoder.prepare(samples, context), context


def test_later_files_are_decoded_while_a_batch_is_computed_and_each_is_read_once(gpu, files, monkeypatch):
    reads, computing, decoded = Counter(), threading.Event(), threading.Event()
    read, planes, read_at_first = Path.read_bytes, SizedImages.planes, []

    def planes_in_turn(self, row, contents):
        if row == 2 * BATCH:
            assert computing.wait(HANG)
            decoded.set()
        return planes(self, row, contents)

    def compute(*_):
        read_at_first.append(len(reads.keys() & files))
        computing.set()
        assert decoded.wait(HANG)

    monkeypatch.setattr(images, "CLOCK_TICK_NS", -(10**12))
    monkeypatch.setattr(Path, "read_bytes", lambda path: reads.update([str(path)]) or read(path))
    monkeypatch.setattr(SizedImages, "planes", planes_in_turn)
    encoder, prepared, context = embedder(files, gpu)
    encoder.network.register_forward_pre_hook(compute)
    encoder.embed(prepared, context)
    remembered = prepared.x.images.digest(np.arange(COUNT))
    assert read_at_first[0] <= (1 + feed.AHEAD) * BATCH and {reads[file] for file in files} == {1}
    assert remembered == ImageFiles(files).digest(np.arange(COUNT))
    Path(files[0]).write_text("changed")
    assert remembered != prepared.x.images.digest(np.arange(COUNT))


@pytest.mark.filterwarnings("ignore:.pin_memory. argument")
@pytest.mark.parametrize("workers", [0, 1])
def test_it_gives_the_features_and_keys_of_a_cpu_among_copies_and_cached_files(gpu, files, workers, monkeypatch):
    monkeypatch.setattr(feed, "FOR_WORKERS", 1)
    encoder, prepared, context = embedder([*files[:6], files[5], *files], gpu, workers)
    expected = encoder.network(next(Loader().in_order(prepared, 64))).numpy()
    encoder.embed(prepared.subset(torch.tensor([1, 2, 15])), context)
    batches = []
    encoder.network.register_forward_pre_hook(lambda _, inputs: batches.append(len(inputs[0])))
    np.testing.assert_allclose(encoder.embed(prepared, context).x, expected, atol=0.01 * np.abs(expected).max())
    assert batches == [BATCH] * 5 and encoder.lacking(prepared, context) == 0


def test_features_that_leave_the_cache_meanwhile_still_serve(gpu, files):
    encoder, prepared, context = embedder(files[:5], gpu)
    first, cleared = encoder.embed(prepared.subset(torch.arange(3)), context).x, []
    encoder.network.register_forward_pre_hook(lambda *_: cleared.extend(Cache.at().clear()))
    found = encoder.embed(prepared, context).x
    assert len(cleared) == 1 and np.array_equal(found[:3], first[:3]) and found.any(1).all()


def test_a_damaged_file_is_named(gpu, files):
    Path(files[5]).write_text("damaged")
    encoder, prepared, context = embedder(files, gpu)
    with pytest.raises(ValueError, match=r"^cannot read the image \S+5\.jpg: .*5\.jpg'; --skip-bad-images"):
        encoder.embed(prepared, context)


def test_a_network_is_bfloat16_throughout_and_stays_float32_itself(gpu):
    torch.manual_seed(0)
    vit = ImageNetwork(
        transformers.Dinov2Model(transformers.Dinov2Config(**TINY, image_size=8, patch_size=4)), [0, 1, 2]
    )
    network, seen, notes = nn.Sequential(Normalize([128.0], [64.0], 3), vit).eval().to(gpu), [], []
    vit.model.layernorm.register_forward_hook(lambda _, __, out: seen.append(out.dtype))
    FastCopy(gpu, routes_on(gpu, exact=False))(network, 255 * torch.rand(2, 3, 8, 8).to(gpu), 2, notes)
    assert not notes and seen == [torch.float32, torch.bfloat16]
    assert {weight.dtype for weight in network.parameters()} == {torch.float32}


def test_where_that_loses_the_features_only_the_products_are_rounded_and_it_is_said(gpu):
    network = nn.Sequential(Normalize([0.0], [1.0], 1), nn.LayerNorm(3), nn.Linear(3, 8)).to(gpu)
    x, engine, notes = torch.tensor([[1000.0, 1000.5, 1001.0]]).to(gpu), FastCopy(gpu, routes_on(gpu, exact=False)), []
    assert torch.allclose(engine(network, x, 1, notes), network(x), atol=0.03)
    assert len(notes) == 1 and "runs in mixed precision, and slower: in bfloat16 throughout its features" in notes[0]
    assert [route.name for route in engine.routes] == ["bfloat16"]


def test_a_batch_of_texts_is_ready_before_all_are_tokenised(gpu, tmp_path, monkeypatch):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a"]
    transformers.BertConfig(**TINY, max_position_embeddings=24).save_pretrained(tmp_path)
    transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(tmp_path)
    tokenise, texts, blocks = Tokenise(tokeniser_files(f"hf:{tmp_path}")), ["a " * n for n in range(30)], []
    ids = tokenise.ids
    monkeypatch.setattr(tokenise, "ids", lambda some: blocks.append(len(some)) or ids(some))
    monkeypatch.setattr(features, "TEXTS_AT_ONCE", BATCH)
    on_gpu = runtime.Runtime(Loader(gpu), micro_batch=BATCH)
    batches = features._text_batches(unlabelled(texts, tokenise), texts, on_gpu, large=False)
    first = next(batches)
    assert len(blocks) <= 2
    for some, inputs in [first, *batches]:
        options = {"padding": "max_length", "truncation": True, "max_length": inputs["input_ids"].shape[1]}
        expected = tokenise.tokeniser(some, **options)
        assert all(inputs[name][: len(some)].tolist() == expected[name] for name in ("input_ids", "attention_mask"))
    assert sum(blocks) == len(texts)
