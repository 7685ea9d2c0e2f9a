import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from steps import batch_of, started
from torch import nn

from fastdg import Classifier, DomainDataset, MatchDG, fit, match_nearest
from fastdg.methods.matchdg import embedding
from fastdg.methods.matchdg import method as matchdg
from fastdg.methods.matchdg.rows import MatchedDraw, by_row, match_measures


def test_absent_samples_are_not_loaded_and_rows_line_up():
    data = DomainDataset(torch.arange(9.0)[:, None], [0] * 9, [0] * 9)
    draw = MatchedDraw(torch.tensor([7]), torch.tensor([[-1, 2, 3], [4, -1, 5]]), torch.tensor([0, 0]))
    batch = batch_of(data, draw)
    assert batch.x.flatten().tolist() == [7, 2, 3, 4, 5]
    assert by_row(batch, batch.x)[..., 0].tolist() == [[2, 2, 3], [4, 4, 5]]
    assert batch.extras["mask"].tolist() == [[False, True, True], [True, False, True]]


@pytest.mark.parametrize(("epochs", "updates"), [(0, 1), (1, 1), (4, 2), (5, 3)])
def test_phase_one_always_ends_with_a_match(data, make_model, monkeypatch, epochs, updates):
    sizes = []
    monkeypatch.setattr(matchdg, "match_nearest", lambda x, *a, **k: sizes.append(len(x)) or match_nearest(x, *a, **k))
    history = fit(make_model(), data, MatchDG(contrastive_epochs=epochs, match_every=2), epochs=1, val=0)
    assert sizes == [len(data)] * updates
    assert [record["stage"] for record in history] == ["contrastive"] * epochs + ["classifier"]
    assert history[-1]["match_overlap"] > 0.9


def test_phase_two_starts_from_the_initial_weights(data, make_model):
    model, at_start = make_model(), []
    initial = copy.deepcopy(model.state_dict())

    def optimizer(parameters):
        at_start.append(copy.deepcopy(model.state_dict()))
        return torch.optim.SGD(parameters, lr=0.1)

    fit(model, data, MatchDG(contrastive_epochs=2), epochs=1, optimizer=optimizer)
    assert len(at_start) == 2
    torch.testing.assert_close(at_start[1], initial, rtol=0, atol=0, check_device=False)


def test_phase_two_draws_every_sample_and_every_row(data, make_model):
    method, stage = started(MatchDG(matching="random"), make_model(), data)
    draws = stage.draws(7, torch.Generator().manual_seed(0))
    assert sorted(torch.cat([draw.samples for draw in draws]).tolist()) == list(range(len(data)))
    assert sorted(torch.cat([draw.rows for draw in draws]).tolist()) == sorted(method.state["table"].tolist())


@pytest.mark.parametrize(("where", "distance"), [("features", 25.0), ("logits", 16.0)])
def test_the_penalty_ramps_up(where, distance):
    data = DomainDataset(torch.tensor([[0.0, 0.0], [3.0, 4.0]]), [0, 0], [0, 1])
    model = Classifier(nn.Identity(), nn.Threshold(3.5, 0.0))
    _, stage = started(MatchDG(matching="random", penalty=2.0, penalty_on=where), model, data)
    for epoch in range(4):
        batch = batch_of(data, *stage.draws(1, torch.Generator()), step=epoch, steps=4)
        assert stage.losses(batch)["match_distance"] == pytest.approx(2.0 * distance * (epoch + 1) / 4)


@pytest.mark.parametrize(("gap", "term", "slope"), [(1.0, 0.1, 0.2), (20.0, 0.2, 0.02), (0.0, 0, 0)])
def test_the_default_penalty_never_drowns_the_cross_entropy(gap, term, slope):
    data = DomainDataset(torch.tensor([[0.0], [gap]]), [0, 0], [0, 1])
    _, stage = started(MatchDG(matching="random"), Classifier(nn.Identity(), nn.Identity()), data)
    batch = batch_of(data, *stage.draws(1, torch.Generator()))
    batch.x.requires_grad_()
    (value := stage.losses(batch)["match_distance"]).backward()
    assert value.item() == pytest.approx(term) and batch.x.grad.max().item() == pytest.approx(slope)


def test_a_class_missing_from_a_domain_trains(data, make_model):
    gappy = data.subset((data.labels != 1) | (data.domains != 0))
    history = fit(make_model(), gappy, MatchDG(contrastive_epochs=2), epochs=2)
    assert history[-1]["cross_entropy"] < history[-2]["cross_entropy"]


def test_overlap_leaves_out_base_samples_gaps_and_unknown_objects():
    # Domain 1 is the base. Of the three matches between known objects, one is right.
    data = DomainDataset(torch.zeros(6), [0] * 6, [0, 1, 1, 1, 2, 2], [7, 7, 8, 9, 7, -1])
    table = torch.tensor([[0, 1, 5], [0, 2, 4], [-1, 3, 5]])
    assert match_measures(table, data, data.labels) == {"match_overlap": pytest.approx(1 / 3)}


def test_unusable_data_is_refused(data, arrays, make_model):
    with pytest.raises(ValueError, match="two training domains"):
        fit(make_model(), data.split(["art", "photo"])[0], MatchDG())
    with pytest.raises(ValueError, match="object"):
        fit(make_model(), DomainDataset(arrays["x"], arrays["y"], arrays["domain"]), MatchDG(matching="objects"))


@pytest.mark.parametrize("bad", [{"tau": 0}, {"penalty": -1}, {"match_every": 0}, {"matching": "best"}])
def test_bad_settings_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        MatchDG(**bad)


@pytest.mark.parametrize(
    ("gib", "dtype", "files"), [(1, torch.float32, 0), (1.5e-5, torch.float16, 0), (5e-6, torch.float16, 1)]
)
def test_embeddings_go_where_they_fit_and_match_as_well(data, make_model, monkeypatch, tmp_path, gib, dtype, files):
    seen, mapped, memmap = [], [], np.memmap
    monkeypatch.setattr(matchdg, "match_nearest", lambda x, *a, **k: seen.append(x.dtype) or match_nearest(x, *a, **k))
    watched = SimpleNamespace(float16=np.float16, memmap=lambda *a, **k: mapped.append(1) or memmap(*a, **k))
    monkeypatch.setattr(embedding, "np", watched)
    history = fit(make_model(), data, MatchDG(contrastive_epochs=1), epochs=1, val=0, memory_gib=gib, out=tmp_path)
    assert (seen, len(mapped)) == ([dtype], files) and history[-1]["match_overlap"] > 0.9


def test_approximate_matching_reports_its_recall(data, make_model):
    pytest.importorskip("faiss")
    assert (
        fit(make_model(), data, MatchDG(contrastive_epochs=1, approximate=True), epochs=1, device="cpu")[-1][
            "match_recall"
        ]
        == 1
    )


@pytest.mark.parametrize("domains", [5, 33, 200])
def test_the_default_batch_is_bounded_whatever_the_number_of_domains(domains):
    count, seen, largest = 70 * domains, set(), [0]

    class Watched(torch.nn.Linear):
        def forward(self, x):
            if self.training:
                largest.append(len(x))
                seen.update(x[:, 0].tolist())
            return super().forward(x / count)

    data = DomainDataset(torch.arange(count)[:, None].float(), torch.arange(count) % 2, torch.arange(count) // 70)
    model = Classifier(Watched(1, 4), torch.nn.Linear(4, 2))
    fit(model, data, MatchDG(contrastive_epochs=1), 1, val=0)
    assert 300 < max(largest) <= 384
    assert len(seen) == count
