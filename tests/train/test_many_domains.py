"""Nothing may cost samples x domains, classes x domains or samples x classes. These tests count values, not time."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
from steps import around_steps
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from toys import FOR_VECTORS

import fastdg
from fastdg.cli import main
from fastdg.data.sampling import by_domain
from fastdg.methods import dann

pytestmark = pytest.mark.not_repeated


@contextmanager
def at_most(values):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes = [x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
            assert max(sizes, default=0) <= values, function
            return result

    with Watch():
        yield


def scattered(count, classes, domains):
    index = torch.arange(count)
    return torch.randn(count, 4), (index * 7919 // 13) % classes, index % domains


@pytest.mark.parametrize("name", FOR_VECTORS)
def test_no_method_makes_a_tensor_of_samples_by_domains(name, device):
    data, steps = fastdg.DomainDataset(*scattered(12_000, 10, 4000)), []
    method = fastdg.method(name, **{"contrastive_epochs": 0} if name == "matchdg" else {})

    def two_steps(take_step, stage, step):
        steps.append(take_step())
        if step:
            raise KeyboardInterrupt

    most = 400_000 if name == "matchdg" and device.type == "cuda" else 250_000  # Its search pads rows to 32 columns.
    with at_most(most), around_steps(two_steps), pytest.raises(KeyboardInterrupt):
        fastdg.fit(fastdg.Classifier(nn.Linear(4, 4), nn.Linear(4, 10)), data, method, 1, val=0)
    assert len(steps) == 2


def test_a_whole_run_on_many_classes_and_domains_stays_small(tmp_path, monkeypatch):
    for name, limit in (("MOST_SCORES", 1 << 19), ("MOST_LOGITS", 64)):
        monkeypatch.setattr(f"fastdg.train.evaluation.{name}", limit)
    monkeypatch.setattr("fastdg.train.inference.HOST_BYTES", 1 << 20)  # A batch has a fixed budget, whatever the data.
    (x, _, domains), labels = scattered(2400, 1, 600), torch.arange(2400) % 1100
    np.savez(tmp_path / "d.npz", x=x, y=labels, domain=domains, object=labels)
    data = f"{tmp_path}/d.npz --test-domains 0"
    with at_most(400_000):
        assert main(f"data {data}".split()) == 0
        assert (
            main(f"train --data {data} --val-domains 1 --epochs 1 --contrastive-epochs 1 --out {tmp_path}/run".split())
            == 0
        )
    assert (tmp_path / "run/report.html").stat().st_size < 500_000


def test_matchdg_redraws_its_rows_domains_and_keeps_its_epochs_length():
    data, tables, steps = fastdg.DomainDataset(*scattered(400, 3, 50)), [], []

    class Watched(fastdg.MatchDG):
        def between_epochs(self, done):
            tables.append({frozenset(data.domains[row[row >= 0]].tolist()) for row in self.state["table"]})
            return {}

    with around_steps(lambda take_step, stage, step: steps.append(step) or take_step()):
        fastdg.fit(
            fastdg.Classifier(nn.Linear(4, 4), nn.Linear(4, 3)),
            data,
            Watched(contrastive_epochs=2, match_every=1),
            1,
            val=0,
            batch_size=5,
        )
    assert steps == [*range(10), *range(5)] and tables[0] != tables[1] != tables[2]
    assert max(len(row) for table in tables for row in table) <= 16


def test_the_penalties_take_any_number_of_domains():
    losses, domains = torch.rand(3000, dtype=torch.float64, requires_grad=True), torch.randint(1000, (3000,)) * 60
    with at_most(60_000):
        found = fastdg.vrex_penalty(losses, domains, num_domains=60_000)
        features = losses.view(-1, 100)
        distance = fastdg.coral(features, domains[:5].repeat(6), num_domains=60_000, backend="torch")
    expected = fastdg.reference.vrex_penalty(losses, domains), fastdg.reference.coral(features, domains[:5].repeat(6))
    torch.testing.assert_close((found, distance), expected)
    torch.testing.assert_close(*(torch.autograd.grad(value, losses) for value in (found, expected[0])))


def test_balanced_batches_take_domains_in_proportion_and_no_sample_twice():
    sizes = torch.tensor([3000, 1, 3, *[20] * 100, *[60] * 50])
    domains = torch.repeat_interleave(sizes)
    batches = by_domain(fastdg.DomainDataset(domains, domains * 0, domains), 64, torch.Generator().manual_seed(0))
    counts = torch.stack([domains[batch].bincount(minlength=len(sizes)) for batch in batches])
    assert all(len(batch.unique()) == len(batch) for batch in batches) and counts[:, 1].sum() == 1
    assert ((counts >= 2).sum(1) == 8).all() and (counts[:, 0] == 8).all()
    assert counts[:, -50:].sum() / counts[:, 3:103].sum() == pytest.approx(1.5, rel=0.15)


def test_dann_continues_a_checkpoint_that_has_an_output_for_every_domain(tmp_path, monkeypatch):
    data, model = fastdg.DomainDataset(*scattered(600, 2, 300)), fastdg.Classifier(nn.Linear(4, 4), nn.Linear(4, 2))
    with monkeypatch.context() as patch:
        patch.setattr(dann, "MOST_OUTPUTS", 10**6)
        fastdg.fit(model, data, fastdg.DANN(), 1, val=0, out=tmp_path)
    assert len(fastdg.fit(model, data, fastdg.DANN(), 2, val=0, out=tmp_path, resume=True)) == 2
    assert len(torch.load(tmp_path / "checkpoint.pt")["loop"]["weights"]["discriminator.4.bias"]) == 300
