"""What a method is given: `Batch` and `Step`."""

from functools import partial

import pytest
import torch
from steps import batch_of
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from toys import padded, toy

import fastdg

SAMPLES = torch.tensor([30, 2, 35, 0, 1, 31, 33])  # of the last domain and the first
SGD = partial(torch.optim.SGD, lr=0.1)


def test_means_and_their_gradients():
    batch, values = batch_of(toy()[1], SAMPLES), torch.randn(7, 2, 3, dtype=torch.float64, requires_grad=True)
    assert batch.present_domains.tolist() == [0, 2]
    by_domain = torch.stack([values[[1, 3, 4]].mean(0), values[[0, 2, 5, 6]].mean(0)])
    torch.testing.assert_close((batch.domain_means(values), batch.whole_mean(values)), (by_domain, values.mean(0)))
    for means in (batch.domain_means, batch.whole_mean):
        assert torch.autograd.gradcheck(means, values)
        assert means(torch.full((7,), 60000.0, dtype=torch.float16)).eq(60000).all()


def test_a_domains_infinite_value_stays_in_that_domain():
    values = torch.ones(7).index_fill(0, torch.tensor([0]), torch.inf)
    assert batch_of(toy()[1], SAMPLES).domain_means(values).tolist() == [1, torch.inf]


def test_means_refuse_values_that_are_not_one_for_each_sample():
    batch = batch_of(toy()[1], SAMPLES)
    for means in (batch.domain_means, batch.whole_mean):
        with pytest.raises(ValueError, match="each of the batch's 7 samples"):
            means(torch.ones(9))


@pytest.mark.parametrize("form", ["tensor", "dictionary", "ragged"])
def test_by_domain_gives_each_domains_samples_in_order(form):
    _, data = toy("tokens" if form == "ragged" else "classification")
    inputs = data.x
    if form == "dictionary":
        data = fastdg.DomainDataset({"a": inputs}, data.labels, data.domains)
    parts = batch_of(data, SAMPLES, step=3, steps=8).by_domain()
    for part, samples in zip(parts, ([2, 0, 1], [30, 35, 31, 33]), strict=True):
        want = padded([inputs[i] for i in samples]) if form == "ragged" else inputs[samples]
        torch.testing.assert_close(part.x, {"a": want} if form == "dictionary" else want)
        assert torch.equal(part.labels, batch_of(data, torch.tensor(samples)).labels)
        assert torch.equal(part.domains, data.domains[samples])
        assert (part.count, part.step, part.progress) == (len(samples), 3, 0.5)
        assert part.mean(torch.ones(len(samples))) == pytest.approx(1)


class Elements(TorchDispatchMode):
    """Counts the elements that ops write."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.count += sum(leaf.numel() for leaf in tree_leaves(result) if torch.is_tensor(leaf))
        return result


@pytest.mark.parametrize(
    "use",
    [
        lambda batch, values: batch.domain_means(values).sum().backward(),
        lambda batch, values: batch.whole_mean(values).sum().backward(),
        lambda batch, values: list(batch.by_domain()),
    ],
    ids=["domain_means", "whole_mean", "by_domain"],
)
def test_the_cost_is_linear_in_the_batch_even_as_the_domains_grow_with_it(use):
    def cost(count):
        index = torch.arange(count)
        batch = batch_of(fastdg.DomainDataset(torch.zeros(count, 3), index % 2, index % (count // 4)), index)
        with Elements() as elements:
            use(batch, torch.zeros(count, 3, requires_grad=True))
        return elements.count

    assert 0 < cost(400) <= 10.5 * cost(40)


class Halves(fastdg.Method):
    """Two optimisers, and a step that the test supplies."""

    def optimizers(self):
        return {"featurizer": self.model.featurizer.parameters(), "head": self.model.head.parameters()}


def moves(take_step, kind=Halves, epochs=1, prepare=lambda model: None, **options):
    """How far the featurizer's and the head's weights move, in steps on the whole of the data."""
    model, data = toy()
    prepare(model)
    layers = model.featurizer[0], model.head
    before = [layer.weight.detach().clone() for layer in layers]
    method = type("Custom", (kind,), {"take_step": lambda self, step, batch: take_step(step, batch)})()
    fastdg.fit(model, data, method, epochs, val=0, device="cpu", **options)
    return [layer.weight.detach() - first for layer, first in zip(layers, before, strict=True)]


def update(step, batch):
    step.update(batch)


def head_alone(step, batch):
    step.apply(step.gradients(step.losses(batch), "head"), "head")


@pytest.mark.parametrize("options", [{"optimizer": SGD}, {"head_lr": 0.1}, {"schedule": "cosine"}], ids=str)
def test_named_optimizers_together_are_the_one_optimizer(options):
    def apart(step, batch):
        terms = step.losses(batch)
        found = {name: step.gradients(terms, name, retain_graph=True) for name in ("featurizer", "head")}
        for name, gradients in found.items():
            step.apply(gradients, name)

    usual = moves(update, fastdg.Method, 3, **options)
    for take_step in (update, apart):
        torch.testing.assert_close(moves(take_step, Halves, 3, **options), usual)


def test_one_optimizer_moves_and_clips_only_its_own_parameters():
    featurizer, head = moves(head_alone, optimizer=SGD)
    assert not featurizer.any()
    torch.testing.assert_close(head, moves(update, optimizer=SGD)[1])
    frozen_bias = {"prepare": lambda model: model.head.bias.requires_grad_(False)}
    _, clipped = moves(head_alone, optimizer=SGD, max_grad_norm=0.01, **frozen_bias)
    assert clipped.norm().item() == pytest.approx(0.1 * 0.01, rel=1e-3)


@pytest.mark.parametrize(("name", "forgets"), [("head", [False, True]), (None, [True, True])])
def test_reset_forgets_the_named_optimizers_moments(name, forgets):
    def take_step(step, batch):
        step.reset(name)
        step.apply([torch.ones_like(weight) for weight in step.parameters()])

    found = moves(take_step, epochs=2, optimizer=partial(SGD, momentum=0.5))
    assert [move.mean().item() for move in found] == pytest.approx([-0.2 if f else -0.25 for f in forgets], abs=1e-6)


def test_a_parameter_in_no_optimizer_stays_and_plays_no_part_in_clipping():
    class HeadOnly(fastdg.Method):
        def optimizers(self):
            return {"head": self.model.head.parameters()}

    options = {"epochs": 3, "optimizer": SGD, "max_grad_norm": 0.01}
    torch.testing.assert_close(moves(update, HeadOnly, **options), moves(head_alone, **options))


def test_a_parameter_in_two_optimizers_is_refused():
    class Overlapping(fastdg.Method):
        def optimizers(self):
            return {"all": self.model.parameters(), "head": self.model.head.parameters()}

    with pytest.raises(ValueError, match="more than one optimiser"):
        moves(update, Overlapping)


def test_a_methods_own_modules_and_state_train_and_resume(tmp_path):
    class Own(fastdg.Method):
        def setup(self):
            self.offset, self._untrained = nn.Parameter(torch.zeros(())), nn.Linear(1, 1)
            self.state["steps"] = torch.zeros(())

        def losses(self, batch, outputs):
            self.state["steps"] += 1
            return super().losses(batch, outputs) | {"pull": (self.offset - 1) ** 2 + self._untrained.bias.sum()}

        def between_epochs(self, done):
            return {"offset": self.offset.item(), "steps": self.state["steps"].item()}

    for epochs in (1, 2):
        *_, last = fastdg.fit(*toy(), Own(), epochs, optimizer=SGD, out=tmp_path, resume=True, device="cpu")
    assert (last["offset"], last["steps"]) == (pytest.approx(1 - 0.8**2), 2)


@pytest.mark.parametrize("wrong", [lambda each: each.mean(), lambda each: {}, lambda each: {"each": each}])
def test_losses_that_are_not_named_scalars_are_refused(wrong):
    class Wrong(fastdg.Method):
        def losses(self, batch, outputs):
            return wrong(batch.sample_losses(outputs.logits))

    with pytest.raises((TypeError, ValueError), match="losses must return a dictionary of scalar tensors"):
        fastdg.fit(*toy(), Wrong())
