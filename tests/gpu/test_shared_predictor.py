"""Threads that share a fresh predictor. Each move and each forward pass dawdles, so that a race would happen."""

import copy
import pickle
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from commands import RELEASED, run
from torch import nn

import fastdg

TEXTS = ["good", "bad", "good good", "bad good", "good bad bad", "bad bad"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("run")
    frozen = f"--backbone hf:{RELEASED / 'bert'} --freeze-backbone --method erm --epochs 1 --device cpu"
    run(f"train --data {RELEASED / 'texts.csv'} {frozen} --out {folder}")
    return folder


@pytest.fixture
def moves(monkeypatch):
    """How often each module was moved."""
    counts, move = Counter(), nn.Module.to

    def slowly(module, *args, **options):
        counts[module] += 1
        time.sleep(0.05)
        return move(module, *args, **options)

    monkeypatch.setattr(nn.Module, "to", slowly)
    return counts


def assert_threads_agree(predictor, devices, folder):
    def answer(text, device):
        return predictor.predict([text], device=device, cache=False)["probability"][0]

    expected = fastdg.Predictor.load(folder).predict(TEXTS, device="cpu", cache=False)["probability"].tolist()
    with ThreadPoolExecutor(len(TEXTS)) as pool:
        assert list(pool.map(answer, TEXTS, devices)) == pytest.approx(expected, abs=1e-4)


def test_each_module_moves_once(folder, moves):
    predictor = fastdg.Predictor.load(folder)
    assert_threads_agree(predictor, [None] * len(TEXTS), folder)
    assert moves[predictor.module] == moves[predictor.encoder.network] == 1
    for other in (copy.deepcopy(predictor), pickle.loads(pickle.dumps(predictor))):
        assert other.predict(TEXTS, cache=False).equals(predictor.predict(TEXTS, cache=False))


def test_no_module_is_moved_while_a_thread_uses_it(folder, moves, device):
    predictor = fastdg.Predictor.load(folder)
    for module in (predictor.module, predictor.encoder.network):
        module.register_forward_pre_hook(lambda *call: time.sleep(0.1))
    assert_threads_agree(predictor, [device, torch.device("cpu")] * 3, folder)
    assert moves[predictor.module] and moves[predictor.encoder.network]
