"""What every method must do in one process. A method joins by being registered. tests/ranks and tests/gpu have more."""

from functools import partial

import pytest
import torch
from steps import around_steps, batch_of, started
from torch import nn
from toys import EVERY_METHOD, REGISTERED, batch_size_for, documented_methods, figures, noisy, toy, whole_and_resumed

import fastdg
from fastdg.objectives import OBJECTIVES

every_method = pytest.mark.parametrize("method", EVERY_METHOD.values(), ids=list(EVERY_METHOD))
FOR_TOKENS = {name: method for name, method in REGISTERED.items() if "tokens" in method.objectives}


def weights(model, method):
    """Two methods also fit the head apart from the model's own steps."""
    part = model.featurizer if method.flag in ("dfr", "erm++") else model
    return torch.cat([weight.detach().flatten().cpu() for weight in part.parameters()])


@every_method
def test_a_run_resumes_to_the_same_bits(method, tmp_path):
    runs = whole_and_resumed(method, partial(toy, extra=noisy), tmp_path, schedule="cosine", val=0.2)
    torch.testing.assert_close(*runs, rtol=0, atol=0)


@pytest.mark.parametrize("method", FOR_TOKENS.values(), ids=list(FOR_TOKENS))
def test_tagging_ragged_tokens_resumes_to_the_same_bits(method, tmp_path):
    runs = whole_and_resumed(method, partial(toy, "tokens", extra=nn.Dropout), tmp_path)
    torch.testing.assert_close(*runs, rtol=0, atol=0)


@every_method
def test_float16_with_the_scaler_and_clipping_moves_as_float32_does(method, monkeypatch):
    # The scaler starts so high that it may skip a method's first steps, and then the two runs could not be compared.
    monkeypatch.setattr(torch.amp, "GradScaler", partial(torch.amp.GradScaler, init_scale=256.0))

    def moves(precision, limit):
        model, data = toy()
        before, optimizer = weights(model, method), partial(torch.optim.SGD, lr=0.1)
        options = {"precision": precision, "max_grad_norm": limit, "batch_size": batch_size_for(method, 18)}
        fastdg.fit(model, data, method, 1, val=0, optimizer=optimizer, **options)
        return weights(model, method) - before

    # Without a limit a gradient that was left scaled shows, and with one a gradient that was clipped while scaled.
    sizes = []
    for limit in (None, 0.01):
        exact, rounded = moves("float32", limit), moves("float16", limit)
        assert 0 < (rounded - exact).norm() < 0.05 * exact.norm()
        sizes.append(exact.norm())
    assert sizes[1] < 0.2 * sizes[0]


@every_method
def test_a_step_that_overflows_in_float16_is_skipped(method):
    model, data = toy()
    before = weights(model, method)
    model.featurizer[0].weight.register_hook(lambda gradient: gradient * torch.inf)
    fastdg.fit(model, data, method, 1, val=0, precision="float16", max_grad_norm=1.0)
    assert torch.equal(weights(model, method), before)


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("method", REGISTERED.values(), ids=list(REGISTERED))
def test_an_objective_is_learnt_or_refused_before_training(method, objective):
    model, data = toy(objective)
    if objective not in method.objectives:
        with around_steps(lambda *_: pytest.fail("it trained")), pytest.raises(ValueError, match=objective):
            fastdg.fit(model, data, method)
        return

    def loss():
        batch = batch_of(data, torch.arange(len(data)))
        return batch.loss(model.cpu()(batch.x)).item()

    before = loss()
    history = fastdg.fit(model, data, method, 5, val=0, lr=0.05, batch_size=batch_size_for(method, 18))
    assert torch.tensor(list(figures(history[-1]).values())).isfinite().all()
    # A regression that had learnt only the targets' mean would beat the untrained model.
    assert loss() < 0.85 * (data.labels.var(0).mean() if objective == "regression" else before)


@pytest.mark.parametrize("kind", [fastdg.MixupMethod, fastdg.LISAMethod])
@pytest.mark.parametrize("layer", [None, "0"])
def test_a_mixture_is_scored_on_each_sides_known_labels(kind, layer):
    model, data = toy("multilabel")
    _, stage = started(kind(alpha=1.0, layer=layer), model, data)
    (draw,), want = stage.draws(len(data), torch.Generator().manual_seed(0)), 0
    for i, j, lam in zip(draw.samples, draw.partners, draw.lam, strict=True):
        chances = model(lam * data.x[i] + (1 - lam) * data.x[j]).sigmoid()  # The first layer is linear.
        for share, labels in ((lam, data.labels[i]), (1 - lam, data.labels[j])):
            known = [-(p if y else 1 - p).log() for p, y in zip(chances, labels, strict=True) if not y.isnan()]
            want = want + share * sum(known) / max(len(known), 1) / len(data)
    (got,) = stage.losses(batch_of(data, draw)).values()
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, [*model.parameters()])) for loss in (got, want)))


@pytest.mark.parametrize("method", documented_methods().values(), ids=lambda method: method.flag)
def test_a_method_from_the_manual_learns_and_resumes(method, tmp_path):
    whole, resumed = whole_and_resumed(method, partial(toy, extra=noisy), tmp_path, samples=12, lr=0.05)
    torch.testing.assert_close(whole, resumed, rtol=0, atol=0)
    *_, first, last = whole[0]
    assert last["cross_entropy"] < first["cross_entropy"]


def test_fish_moves_batch_statistics_with_the_weights_and_leaves_other_buffers_alone():
    def after(meta_lr):
        model, data = toy(extra=partial(nn.BatchNorm1d, 6))
        model.register_buffer("attention_mask", torch.tensor([0, -torch.inf]))
        fastdg.fit(model, data, fastdg.method("fish", meta_lr=meta_lr), 1, val=0, device="cpu")
        assert model.attention_mask.tolist() == [0, -torch.inf]
        return model.featurizer[-1].running_mean

    torch.testing.assert_close(after(0.25), after(1.0) / 4)
