"""What steers a run: schedules, weight decay, patience, SWAD and callbacks."""

import json
import math

import numpy as np
import pytest
import torch
from steps import around_steps
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR

import fastdg
from fastdg import ERM, MatchDG, fit
from fastdg.train.trainer import Trainer

COSINE = [0.5, 1, *((1 + math.cos(math.pi * step / 38)) / 2 for step in range(38))]


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        (None, [1] * 40),
        ("constant", [1] * 40),
        ("cosine", COSINE),
        (lambda optimizer, steps: StepLR(optimizer, steps // 4, 0.5), [0.5 ** (step // 10) for step in range(40)]),
    ],
)
def test_a_schedule_sets_each_steps_rate(data, make_model, schedule, factors):
    rates = []

    def optimizer(parameters):
        made = torch.optim.SGD(parameters, lr=0.01)
        made.register_step_pre_hook(lambda *_: rates.append(made.param_groups[0]["lr"] / 0.01))
        return made

    fit(make_model(), data, ERM(), 2, val=0, batch_size=9, optimizer=optimizer, schedule=schedule)
    assert rates == pytest.approx(factors)


@pytest.mark.parametrize("schedule", [lambda optimizer, _: ReduceLROnPlateau(optimizer), lambda *_: 0.1])
def test_a_schedule_that_cannot_be_stepped_is_named(data, make_model, schedule):
    with pytest.raises(TypeError, match="schedule must return a scheduler"):
        fit(make_model(), data, ERM(), schedule=schedule)


def test_weight_decay_shrinks_each_part_at_its_own_rate(data, make_model):
    class Idle(fastdg.Method):
        def losses(self, batch, outputs):
            return {"nothing": 0 * outputs.logits.sum()}

    model, before = make_model(), make_model()
    fit(model, data, Idle(), 1, val=0, batch_size=60, lr=0.1, head_lr=0.2, weight_decay=0.5, device="cpu")
    torch.testing.assert_close(model.featurizer[0].weight, before.featurizer[0].weight * 0.95**3)
    torch.testing.assert_close(model.head.weight, before.head.weight * 0.9**3)


def test_patience_counts_validations_without_a_gain_across_a_resume(data, make_model, monkeypatch, tmp_path):
    scores = iter([0.5, 0.4, 0.4, 0.7, 0.6, 0.7, 0.1, 0.9])  # A tie is no gain.
    monkeypatch.setattr(Trainer, "_validation_scores", lambda *_: {"val_accuracy": next(scores)})

    def train(*callbacks):
        method = MatchDG(contrastive_epochs=4)  # whose first stage has no validations to count
        return fit(make_model(), data, method, 20, patience=3, out=tmp_path, resume=True, callbacks=callbacks)

    def interrupt(record):
        if record["epoch"] == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(interrupt)
    history = train()
    assert [record["epoch"] for record in history] == [*range(1, 5), *range(1, 8)] and train() == history
    assert json.loads((tmp_path / "results.json").read_text())["best_epoch"] == 6


def test_callbacks_get_each_record_as_it_is_made(data, make_model, tmp_path):
    seen, lines = [], []

    def count_lines(record):
        lines.append(len((tmp_path / "metrics.jsonl").read_text().splitlines()))
        record.clear()  # Each has its own copy.

    method = MatchDG(contrastive_epochs=1)
    history = fit(make_model(), data, method, 2, out=tmp_path, callbacks=iter([count_lines, seen.append]))
    assert seen == history and lines == [1, 2, 3]


def test_records_have_each_domains_validation_scores(data, make_model):
    (record,) = fit(model := make_model(), data, ERM(), 1, val=data, select="worst_domain_macro_f1", device="cpu")
    keys, domains = ("samples", "accuracy", "macro_f1"), fastdg.evaluate(model, data)["domains"]
    assert record["val_domains"] == {name: {key: own[key] for key in keys} for name, own in domains.items()}


def test_a_methods_figures_cost_no_checkpoint_and_stay_valid_json(data, make_model, tmp_path):
    class Reporting(fastdg.Method):
        def between_epochs(self, done):
            return {"mean": np.float64(0.5), "norm": torch.tensor(2.0), "ratio": math.nan}

    for _ in range(2):
        (record,) = fit(make_model(), data, Reporting(), 1, out=tmp_path, resume=True)
        assert (record["mean"], record["norm"], record["ratio"]) == (0.5, 2, None)


def valley(losses, start=3, end=6, ratio=1.3):
    """Algorithm 2 of arXiv 2102.08604: the mean's first and last look, from 1, and the look that ends the search."""
    first = threshold = None
    for look in range(start, len(losses) + 1):
        if threshold is None:
            if losses[look - start] == min(window := losses[look - start : look]):
                first, threshold = look - start + 1, ratio * sum(window) / start
        elif look >= end and min(losses[look - end : look]) > threshold:
            return first, look - end, look
    return first or len(losses), len(losses), len(losses)


@pytest.mark.parametrize(
    ("losses", "looks"),
    [
        ([9, 7, 8, 5, 4, 4.5, 4.2, 9, 9, 9, 9, 9, 5, 6, 6, 6, 6, 6, 6, 1], (5, 13)),
        ([1, 1.1, 5], (1, 2)),
        ([9, 8, 7, 6] + [5] * 44, (5, 50)),
        (list(range(100, 50, -1)), (50, 50)),
    ],
)
@pytest.mark.parametrize("stop_at", [None, 21])
def test_swad_is_the_mean_over_the_steps_that_the_paper_names(data, monkeypatch, tmp_path, losses, looks, stop_at):
    losses, weights = losses + [9] * (50 - len(losses)), {}  # There are 100 steps, so a look follows every second one.
    first, last, ending = valley(losses)
    assert (first, last) == looks
    monkeypatch.setattr(Trainer, "_validation_loss", lambda run: losses[len(weights) // 2 - 1])
    model = fastdg.Classifier(nn.Identity(), nn.Linear(8, 3)).double()

    def note(take_step, stage, step):
        take_step()
        weights[step] = model.head.weight.detach().clone()

    def interrupt(record):
        if record["epoch"] * 5 - 4 == stop_at:
            raise KeyboardInterrupt

    options = {"val": data, "batch_size": 36, "average_weights": "swad", "callbacks": [interrupt], "resume": True}
    with around_steps(note):
        try:
            history = fit(model, data, ERM(), 20, out=tmp_path, **options)
        except KeyboardInterrupt:
            history = fit(model, data, ERM(), 20, out=tmp_path, **options)
    mean = torch.stack([weights[step] for step in range(2 * first - 2, 2 * last)]).mean(0)
    torch.testing.assert_close(model.head.weight, mean, rtol=0, atol=1e-12)
    assert len(history) == math.ceil(2 * ending / 5)


def test_swad_looks_at_the_live_models_loss_on_the_validation_data(data, make_model, monkeypatch):
    train, val = data.split(["art"])
    model, real, pairs = make_model(), Trainer._validation_loss, []

    def both(run):
        loss = real(run)
        with torch.no_grad():
            pairs.append((loss, nn.functional.cross_entropy(model.eval()(val.x[val.positions]), val.labels).item()))
        model.train()
        return loss

    monkeypatch.setattr(Trainer, "_validation_loss", both)
    fit(model, train, ERM(), 1, val=val, average_weights="swad", device="cpu")
    assert len(pairs) == 2 and all(loss == pytest.approx(plain, rel=1e-5) for loss, plain in pairs)
    with pytest.raises(ValueError, match="swad needs validation data"):
        fit(model, train, ERM(), val=0, average_weights="swad")
