import argparse
from dataclasses import replace

import pytest
import torch
from tooling import faults

from fastdg import reference
from fastdg._shared import _backends
from fastdg.cli import check

DISTANCE = check.CASES["match_distance"]


def run(capsys, *argv):
    return check.main(argparse.ArgumentParser(), list(argv)), capsys.readouterr().out


def test_every_op_has_a_case():
    assert set(check.CASES) >= {*_backends.SERVES, *reference.__all__}


def test_every_back_end_is_tried_and_a_crash_does_not_end_the_check(capsys, monkeypatch):
    real = check.CASES
    monkeypatch.setattr(check, "CASES", {"dies": replace(DISTANCE, op=faults.dies)} | real)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    status, output = run(capsys, "--device", "cpu")
    verdicts = {(words[0], words[2]): words[3] for words in map(str.split, output.splitlines()) if "cpu" in words[1:2]}
    assert status == 1
    assert f"torch {torch.__version__}" in output
    assert verdicts.pop(("dies", "torch")) == "FAILED"
    assert verdicts == {
        (name, backend): "unavailable"
        if backend == "triton" or _backends.why_not(backend, torch.device("cpu"))
        else "ok"
        for name in real
        for backend in check.backends_of(name)
    }


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (faults.wrong_value, "value error 1e-03"),
        (faults.wrong_gradient, "gradient error 1e-02"),
        (faults.not_a_number, "value error nan"),
        (faults.raises, "RuntimeError: no kernel image"),
    ],
)
def test_a_wrong_loss_fails(fault, words):
    status, detail = check.attempt(replace(DISTANCE, op=fault), "cpu", "torch")
    assert status == "FAILED"
    assert words in detail


def test_a_wrong_table_fails():
    table = torch.tensor([[0, 2], [1, 3]])
    assert check.judge((table, None), (table.clamp(max=2), None)) == ("FAILED", "1 of 4 entries differ")
    assert check.judge((table, None), (table[:1], None))[0] == "FAILED"


def test_a_missing_extension_is_said_plainly_and_is_no_failure(capsys, monkeypatch):
    monkeypatch.setattr(_backends, "why_not", lambda backend, *_: "no compiler" if backend == "native" else None)
    monkeypatch.setattr(check, "attempts", lambda cases, devices: [("op", "cpu", "native", ("unavailable", "why"))])
    status, output = run(capsys)
    assert status == 0
    assert "PyTorch paths serve" in output
    assert check.attempt(DISTANCE, "cpu", "native") == ("unavailable", "no compiler")
