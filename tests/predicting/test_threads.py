"""What threads that share a predictor must not do to one another. tests/gpu has the moves between devices."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from commands import RELEASED, run

import fastdg
from fastdg.models.huggingface import Tokenise

pytestmark = pytest.mark.usefixtures("sample_files")

TEXTS = ["good", "bad", "good good", "bad good"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("run")
    run(f"train --data {RELEASED}/texts.csv --backbone hf:{RELEASED}/bert --method erm --epochs 1 --out {folder}")
    return folder


def in_overlapping_threads(call):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda place: time.sleep(0.03 * place) or call(), range(4)))


def test_no_thread_turns_dropout_on_for_another(folder):
    predictor, modes = fastdg.Predictor.load(folder), []
    predictor.predict(TEXTS)
    predictor.module.train().register_forward_pre_hook(lambda own, _: time.sleep(0.15) or modes.append(own.training))
    in_overlapping_threads(lambda: predictor.predict(TEXTS))
    assert modes == [False] * 4


def test_the_global_random_state_is_left_alone(folder, monkeypatch):
    predictor, tokenise = fastdg.Predictor.load(folder), Tokenise.__call__
    predictor.predict(TEXTS)
    monkeypatch.setattr(Tokenise, "__call__", lambda *call: time.sleep(0.1) or tokenise(*call))
    before = random.getstate()
    in_overlapping_threads(lambda: predictor.predict(TEXTS))
    assert random.getstate() == before


def test_loading_the_tokeniser_leaves_the_settings_of_transformers_alone(folder, monkeypatch):
    transformers = pytest.importorskip("transformers")
    predictor, load = fastdg.Predictor.load(folder), transformers.AutoTokenizer.from_pretrained
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda *a, **k: time.sleep(0.1) or load(*a, **k))
    before = transformers.logging.get_verbosity()
    in_overlapping_threads(lambda: Tokenise(predictor.encoder.files))  # as each first call does, from Python 3.12
    assert transformers.logging.get_verbosity() == before
