"""What threads that share a predictor must not do to one another. tests/gpu has the moves between devices."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from commands import RELEASED, run

import fastdg
from fastdg.models.huggingface import Tokenise

TEXTS = ["good", "bad", "good good", "bad good"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("run")
    run(f"train --data {RELEASED}/texts.csv --backbone hf:{RELEASED}/bert --method erm --epochs 1 --out {folder}")
    return folder


def in_overlapping_threads(predictor):
    def answer(place):
        time.sleep(0.03 * place)
        return predictor.predict([TEXTS[place]])["probability"][0]

    with ThreadPoolExecutor(len(TEXTS)) as pool:
        return list(pool.map(answer, range(len(TEXTS))))


def test_no_thread_turns_dropout_on_for_another(folder):
    predictor = fastdg.Predictor.load(folder)
    expected = predictor.predict(TEXTS)["probability"].tolist()
    predictor.module.train().register_forward_pre_hook(lambda *call: time.sleep(0.15))
    assert in_overlapping_threads(predictor) == pytest.approx(expected, abs=1e-5)


def test_the_global_random_state_is_left_alone(folder, monkeypatch):
    predictor, tokenise = fastdg.Predictor.load(folder), Tokenise.__call__
    predictor.predict(TEXTS)
    monkeypatch.setattr(Tokenise, "__call__", lambda *call: time.sleep(0.1) or tokenise(*call))
    before = random.getstate()
    in_overlapping_threads(predictor)
    assert random.getstate() == before


def test_the_first_calls_leave_the_settings_of_transformers_alone(folder, monkeypatch):
    transformers = pytest.importorskip("transformers")
    predictor, load = fastdg.Predictor.load(folder), transformers.AutoTokenizer.from_pretrained
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda *a, **k: time.sleep(0.1) or load(*a, **k))
    before = transformers.logging.get_verbosity()
    in_overlapping_threads(predictor)
    assert transformers.logging.get_verbosity() == before
