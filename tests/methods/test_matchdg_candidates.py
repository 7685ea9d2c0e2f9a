"""`MatchDG(candidates=k)`: each step draws one of a match's nearest."""

import numpy as np
import pytest
import torch
from commands import refused, run, stored
from steps import started
from torch import nn

from fastdg import Classifier, DomainDataset, MatchDG, reference


def matched(sizes, candidates):
    """A method after a match update, and its two stages. `sizes[label][domain]` counts the samples."""
    groups = [(label, domain) for (label, domain), size in np.ndenumerate(sizes) for _ in range(size)]
    x = nn.functional.normalize(torch.randn(len(groups), 4, generator=torch.Generator().manual_seed(0)))
    data = DomainDataset(x, *torch.tensor(groups).T)
    model = Classifier(nn.Identity(), nn.Linear(4, len(sizes)))
    method, classifier = started(MatchDG(contrastive_epochs=0, candidates=candidates), model, data)
    (contrastive,) = method.earlier_stages()
    contrastive.between_epochs(0)
    return method, (contrastive, classifier)


def rows_of(stage, epochs):
    generators = (torch.Generator().manual_seed(epoch) for epoch in range(epochs))
    return torch.cat([draw.rows for generator in generators for draw in stage.draws(4, generator)])


def test_the_reference_ranks_each_domain_and_puts_the_base_sample_before_its_copy():
    x, domains = torch.tensor([[0.0], [0.0], [5.0], [4.0], [1.0]]), torch.tensor([0, 0, 0, 1, 1])
    assert reference.match_nearest(x, domains * 0, domains, candidates=3).tolist() == [
        [[0, 1, 2], [4, 3, -1]],
        [[1, 0, 2], [4, 3, -1]],
        [[2, 0, 1], [3, 4, -1]],
    ]


@pytest.mark.parametrize("phase", [0, 1])
def test_steps_draw_evenly_among_the_candidates_and_keep_the_base_sample(phase):
    sizes, bases = [[6, 5, 2], [0, 4, 7]], (0, 2)  # One group is smaller than the candidates, and one is empty.
    method, stages = matched(sizes, candidates=3)
    data, rows = method.data, rows_of(stages[phase], epochs=300)
    for expected in reference.match_nearest(data.x, data.labels, data.domains, candidates=3):
        base = bases[data.labels[expected.max()]]
        own = rows[rows[:, base] == expected[base, 0]]
        assert len(own) == 300
        for column in {0, 1, 2} - {base}:
            drawn, counts = own[:, column].unique(return_counts=True)
            assert set(drawn.tolist()) == (set(expected[column].tolist()) - {-1} or {-1})
            assert counts.min() > 0.7 * 300 / len(drawn)


def test_a_step_is_the_same_whichever_steps_were_made_before_it():
    _, (_, stage) = matched([[20, 20]], candidates=10)
    forward, backward = (stage.draws(4, torch.Generator().manual_seed(0)) for _ in range(2))
    assert [draw.rows.tolist() for draw in forward] == [draw.rows.tolist() for draw in backward[::-1]][::-1]


def test_rows_of_bundled_domains_draw_too_and_keep_their_base_samples():
    method, (_, stage) = matched([[3] * 19 + [4]], candidates=2)
    table, rows = method.state["table"], rows_of(stage, epochs=20)
    assert table.shape[1] < 20 and len(rows.unique(dim=0)) > 4 * len(table)
    assert ((rows[:, None] == table) & (table >= 0)).any(2).any(1).all()


def test_the_flag_chooses_nearest_matching_and_no_search_leaves_it(arrays, tmp_path):
    np.savez(tmp_path / "d.npz", **arrays)
    flags = f"--data {tmp_path}/d.npz --backbone linear --epochs 1 --candidates 3 --out {tmp_path}"
    run(f"train {flags}/run")
    config = stored(tmp_path / "run/results.json")["config"]
    assert (config["matching"], config["candidates"]) == ("nearest", 3)
    assert "candidates applies to nearest matching, not balanced" in refused(f"train {flags}/no --matching balanced")
    run(f"search {flags}/found --methods matchdg --trials 4 --jobs 1")
    drawn = {name for trial in stored(tmp_path / "found/search.json")["trials"] for name in trial["settings"]}
    assert "method.tau" in drawn and "method.matching" not in drawn
