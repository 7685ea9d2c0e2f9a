"""When a run compiles, what runs share, and how it falls back. The back end only notes its graphs."""

import json
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import fastdg
from fastdg.models import compiling
from fastdg.train.compiling import compiled_for
from fastdg.train.settings import Settings

pytestmark = [pytest.mark.not_repeated, pytest.mark.cannot_pretend("torch.compile")]


@pytest.fixture
def use(monkeypatch):
    def use(backend):
        monkeypatch.setattr(torch, "compile", lambda function: real(function, backend=backend))

    real = torch.compile
    torch._dynamo.reset()
    return use


@pytest.fixture
def graphs(use):
    found = []
    use(lambda graph, _: found.append(graph) or graph.forward)
    return found


def network(width=6):
    torch.manual_seed(0)
    return fastdg.Classifier(
        nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(0.3)), nn.Linear(width, 2)
    )


def trained(out, asked, method=None, width=6):
    model, index = network(width), torch.arange(27)
    data = fastdg.DomainDataset(torch.randn(27, 4), index % 2, index // 9)
    fastdg.fit(model, data, method or fastdg.ERM(), 2, val=0, batch_size=8, device="cpu", compile=asked, out=out)
    return model.state_dict(), json.loads((out / "results.json").read_text())["compiled"]["classifier"]


def test_runs_share_a_graph_and_each_architecture_has_its_own_limit(tmp_path, graphs, monkeypatch):
    monkeypatch.setattr(compiling, "MOST_GRAPHS", 1)
    plain, outcome = trained(tmp_path / "plain", None)
    assert outcome == "no: by default only a GPU compiles" and not graphs
    for run, (width, count) in enumerate([(6, 1), (6, 1), (7, 2), (6, 2)]):
        weights, outcome = trained(tmp_path / str(run), True, width=width)
        assert outcome == "yes" and len(graphs) == count
    torch.testing.assert_close(weights, plain, rtol=0, atol=0)


def test_reaching_the_limit_is_said(tmp_path, graphs, monkeypatch):
    monkeypatch.setattr(compiling, "MOST_GRAPHS", 0)
    with pytest.warns(RuntimeWarning, match="goes on uncompiled"):
        assert "RecompileLimit" in trained(tmp_path, True)[1]


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_failure_is_said_and_leaves_the_run_as_it_would_have_been(tmp_path, use, where):
    def fail(*_):
        raise RuntimeError("no compiler")

    def failing_backward(graph, _):
        def run(*inputs):
            outputs = graph.forward(*inputs)
            outputs[0].register_hook(fail)
            return outputs

        return run

    use(fail if where == "forward" else failing_backward)
    with pytest.warns(RuntimeWarning, match="goes on uncompiled"):
        weights, outcome = trained(tmp_path / "failed", True)
    assert outcome.startswith("no: torch.compile failed")
    torch.testing.assert_close(weights, trained(tmp_path / "plain", False)[0], rtol=0, atol=0)


def test_second_derivatives_are_taken_uncompiled(tmp_path, graphs):
    assert trained(tmp_path, True, fastdg.method("iga"))[1].startswith("no: the method") and not graphs


class Own(fastdg.Method):
    def take_step(self, step, batch):
        step.update(batch)


@pytest.mark.parametrize(
    ("method", "settings", "steps", "outcome"),
    [
        (fastdg.ERM(), {}, 10**11, "yes"),
        (fastdg.ERM(), {}, 10**10, "no: the planned steps"),
        (fastdg.ERM(), {"compile": False}, 10**11, "no: it was turned off"),
        (fastdg.ERM(), {"micro_batch": 4}, 10**11, "no: micro-batches"),
        (Own(), {}, 10**11, "no: a method"),
    ],
)
def test_a_gpu_compiles_where_the_steps_repay_it(graphs, method, settings, steps, outcome):
    model, on_gpu = network(), SimpleNamespace(device=torch.device("cuda"))
    vars(method).update(model=model, context=SimpleNamespace(settings=Settings(**settings), runtime=on_gpu))
    compiled = compiled_for(model.featurizer, method)
    compiled.device = torch.device("cpu")
    with compiled.in_use(steps):
        for _ in range(2):
            model(torch.randn(8, 4))
        assert (model.featurizer._compiled_call_impl is None) == (outcome != "yes")
    assert compiled.outcome.startswith(outcome) and len(graphs) == (outcome == "yes")
