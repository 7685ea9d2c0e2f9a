"""Channels-last, compiling, the timing and the scoring of a large training set. Time is scripted or work is counted."""

import json

import pytest
import torch
from torch import nn

import fastdg
from fastdg.train import evaluation, timing
from fastdg.train.step import Step


def images():
    torch.manual_seed(0)
    return fastdg.DomainDataset(torch.randn(30, 3, 6, 6), torch.arange(30) % 2, torch.arange(30) // 10)


class Viewing(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1)


def network(flatten=nn.Flatten):
    torch.manual_seed(0)
    return fastdg.Classifier(nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), flatten()), nn.Linear(64, 2))


def test_convolutions_train_channels_last_where_they_can_and_are_handed_back_as_they_came():
    models, layouts = [network(), network(Viewing)], []
    for model in models:
        seen = set()
        model.featurizer[1].register_forward_hook(
            lambda layer, _, out, seen=seen: seen.add(out.is_contiguous()) if layer.training else None
        )
        fastdg.fit(model, images(), fastdg.MatchDG(contrastive_epochs=1), 2, device="cpu")
        layouts.append(seen)
        assert model.featurizer[0].weight.is_contiguous()
    assert layouts == [{False}, {True}]
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), rtol=0, atol=1e-4)


def test_a_checkpoint_in_the_other_layout_resumes_right(tmp_path):
    options = {"val": 0, "device": "cpu", "batch_size": 8}
    fastdg.fit(whole := network(), images(), fastdg.ERM(), 2, **options)
    fastdg.fit(network(Viewing), images(), fastdg.ERM(), 1, out=tmp_path, **options)
    fastdg.fit(resumed := network(), images(), fastdg.ERM(), 2, out=tmp_path, resume=True, **options)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("method", [fastdg.ERM(), fastdg.method("fish"), fastdg.MatchDG(contrastive_epochs=1)])
def test_gradients_and_moments_have_their_weights_strides_at_every_step(method, monkeypatch, tmp_path):
    """CUDA's fused optimisers refuse any others. They do not compare the stride of a dimension of size 1."""
    step_optimizers, compared = Step._step_optimizers, []

    def strides(x):
        return [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]

    def checked(step, name):
        for optimizer in step._named(name):
            for weight in (w for group in optimizer.param_groups for w in group["params"] if w.grad is not None):
                moments = [value for key, value in optimizer.state.get(weight, {}).items() if key != "step"]
                assert all(strides(x) == strides(weight) for x in (weight.grad, *moments))
                compared.append(bool(moments) and not weight.is_contiguous())
        step_optimizers(step, name)

    def convolutions(flatten):
        layers = nn.Conv2d(3, 1, 1), nn.Conv2d(1, 4, 3, padding=1), nn.Conv2d(4, 4, 3), flatten()
        return fastdg.Classifier(nn.Sequential(*layers), nn.Linear(64, 2))

    monkeypatch.setattr(Step, "_step_optimizers", checked)
    options = {"val": 0, "device": "cpu", "batch_size": 8}
    for place, (first, then) in enumerate([(Viewing, nn.Flatten), (nn.Flatten, Viewing)]):
        out = tmp_path / str(place)
        fastdg.fit(convolutions(first), images(), method, 1, out=out, **options)
        fastdg.fit(model := convolutions(then), images(), method, 2, out=out, resume=True, **options)
        fastdg.fit(model, images(), method, 1, **options)
    assert any(compared)


@pytest.mark.not_repeated
@pytest.mark.parametrize(
    ("method", "graphs"), [(fastdg.MatchDG(matching="random"), 1), (fastdg.MixupMethod(layer="0"), 0)]
)
def test_uneven_batches_compile_once_and_train_the_same(monkeypatch, method, graphs):
    compiled, compile_ = [], torch.compile
    monkeypatch.setattr(torch, "compile", lambda f: compile_(f, backend=lambda g, _: compiled.append(g) or g.forward))
    torch._dynamo.reset()
    data, sizes = images().subset(torch.arange(1, 28)), set()
    models = [network(), network()]
    models[0].head.register_forward_hook(lambda head, _, out: sizes.add(len(out)) if head.training else None)
    for model, asked in zip(models, (False, True), strict=True):
        fastdg.fit(model, data, method, 2, val=0, batch_size=2, device="cpu", compile=asked)
    assert len(sizes) > 1 and len(compiled) == graphs and models[1].featurizer._compiled_call_impl is None
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict())


def test_time_is_divided_into_its_parts_and_a_long_wait_is_named(tmp_path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(timing, "perf_counter", lambda: now[0])

    class Slow(list):
        def augmented(self, index):
            now[0] += 1
            return self[index]

    model, data = network(), images()
    model.head.register_forward_hook(lambda head, *_: now.__setitem__(0, now[0] + (2 if head.training else 0.5)))
    data = fastdg.DomainDataset(Slow(data.x), data.labels, data.domains)
    with pytest.warns(RuntimeWarning, match="waited for data for 60 of .*more workers"):
        fastdg.fit(model, data, fastdg.ERM(), 2, val=data, batch_size=10, device="cpu", out=tmp_path)
    parts = json.loads((tmp_path / "results.json").read_text())["timing"]
    assert (parts["waiting_for_data"], parts["steps"], parts["evaluation"], parts["seconds"]) == (60, 10, 2, now[0])
    assert parts["warming_up"] == 2  # the first step


def test_a_large_training_set_is_scored_on_a_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(evaluation, "MOST_IN_DETAIL", 12)
    model, scored = network(), []
    model.head.register_forward_hook(lambda head, _, out: None if head.training else scored.append(len(out)))
    fastdg.fit(model, images(), fastdg.ERM(), 1, val=0, out=tmp_path)
    results = json.loads((tmp_path / "results.json").read_text())
    assert scored[-1] == sum(own["samples"] for own in results["splits"]["train"]["domains"].values()) == 12
    assert results["training_samples"] == 30 and max(scored) == 12


@pytest.mark.not_repeated
def test_a_very_sure_model_sends_no_denormal_gradient_into_its_featurizer():
    labels = torch.arange(8) % 2
    data = fastdg.DomainDataset(2.0 * labels[:, None] - 1, labels, torch.arange(8) // 4)
    model, seen = fastdg.Classifier(nn.Linear(1, 1, bias=False), nn.Linear(1, 2, bias=False)), []
    model.load_state_dict({"featurizer.weight": torch.ones(1, 1), "head.weight": torch.tensor([[-46.0], [46.0]])})
    model.featurizer.weight.register_hook(lambda gradient: seen.append(gradient.item()))
    fastdg.fit(model, data, fastdg.ERM(), 1, val=0, batch_size=8, device="cpu")
    assert seen == [0]
