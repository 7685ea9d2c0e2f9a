import math

import pytest
import torch
from torch import nn

from fastdg import Classifier, DomainDataset, evaluate
from fastdg.train import evaluation

SAME = Classifier(nn.Identity(), nn.Identity())


@pytest.mark.parametrize(("shift", "scale", "accuracy"), [(0, 1, 0.5), (2, 1, 0.841), (0, 2, None)])
def test_the_invariance_measures_are_those_of_known_gaussians(shift, scale, accuracy):
    logits, domains = torch.randn(8000, 2, generator=torch.Generator().manual_seed(0)), torch.arange(8000) // 4000
    logits[4000:, 0] = logits[4000:, 0] * scale + shift
    scores = evaluate(SAME, DomainDataset(logits, torch.arange(8000) % 2, domains), measures=True)
    assert scores["ip_kl"] == pytest.approx(shift**2 / 2 + (scale**2 + scale**-2 - 2) / 4, rel=0.08, abs=0.01)
    assert accuracy is None or scores["ip_adp"] == pytest.approx(accuracy, abs=0.03)
    assert scores["ip_adp_chance"] == 0.5 and "mean_rank" not in scores


def test_ranks_are_counted_within_the_class_and_domain():
    # Twelve objects on an arc. In the second domain the first and the last have changed places.
    angles = torch.arange(12) * math.pi / 12
    x = torch.cat([angles, angles[[11, *range(1, 11), 0]]])
    data = DomainDataset(torch.stack([x.cos(), x.sin()], 1), [0] * 24, [0] * 12 + [1] * 12, [*range(12)] * 2)
    scores = evaluate(SAME, data, measures=True)
    assert [scores[key] for key in ("match_overlap", "top_10_overlap", "mean_rank")] == pytest.approx(
        [10 / 12, 10 / 12, 34 / 12]
    )
    data.x = torch.ones(24, 2)
    assert evaluate(SAME, data, measures=True)["mean_rank"] == 12


def test_one_domain_has_no_measures_and_a_sample_keeps_objects_whole(data, make_model, monkeypatch):
    model, alone = make_model(), data.subset(data.domains == 0)
    assert evaluate(model, alone, measures=True) == evaluate(model, alone)
    monkeypatch.setattr(evaluation, "MOST_IN_DETAIL", 30)
    assert data.objects[evaluation.fixed_sample(data)].unique(return_counts=True)[1].tolist() == [3] * 10
