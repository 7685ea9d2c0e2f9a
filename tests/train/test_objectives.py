import copy
import json
from functools import partial

import numpy as np
import pytest
import torch
from sklearn import metrics
from torch import nn

import fastdg
from fastdg import ERM, Classifier, DomainDataset, evaluate, fit, objectives
from fastdg.objectives import OBJECTIVES

NAN = float("nan")
close = partial(pytest.approx, rel=1e-5, abs=1e-6)


def scores_of(outputs, labels, domains, objective="classification"):
    data = DomainDataset(torch.as_tensor(outputs), labels, domains, objective=objective)
    scores = evaluate(Classifier(nn.Identity(), nn.Identity()), data)
    json.dumps(scores, allow_nan=False)
    return scores


def problem(objective, count=150, width=4):
    """Outputs that know something of the labels and have ties, the labels, and three domains."""
    rng = np.random.default_rng(0)
    noise, domains = rng.normal(size=(count, width)), rng.integers(3, size=count)
    if objective == "classification":
        labels = rng.integers(width, size=count)
        outputs = np.tile((noise + np.eye(width)[labels])[: count // 2], (2, 1))
    elif objective == "regression":
        labels = rng.normal(size=(count, width)) * 10 + 5
        outputs = labels + noise * (1 + domains[:, None])
    else:
        labels = rng.integers(2, size=(count, width)).astype(float)
        outputs = (labels + noise).round()
        labels[rng.random(labels.shape) < 0.3] = NAN
        labels[domains == 1, 0] = 1  # This label cannot be scored there.
    return outputs.astype(np.float32), labels, domains


def expected(objective, outputs, labels):
    if objective == "regression":
        return {
            "rmse": np.sqrt(metrics.mean_squared_error(labels, outputs, multioutput="raw_values")).mean(),
            "mae": metrics.mean_absolute_error(labels, outputs),
            "r2": metrics.r2_score(labels, outputs),
            "pearson": np.mean([np.corrcoef(a, b)[0, 1] for a, b in zip(outputs.T, labels.T, strict=True)]),
        }
    if objective == "multilabel":
        pairs = [(y[y == y], s[y == y]) for y, s in zip(labels.T, outputs.T, strict=True) if {0, 1} <= set(y)]
        return {
            "auroc": np.mean([metrics.roc_auc_score(*pair) for pair in pairs]),
            "average_precision": np.mean([metrics.average_precision_score(*pair) for pair in pairs]),
        }
    p, guess = torch.from_numpy(outputs).double().softmax(1).numpy(), outputs.argmax(1)
    bins = [(p.max(1) > i / 15) & (p.max(1) <= (i + 1) / 15) for i in range(15)]
    gaps = [b.mean() * abs((guess == labels)[b].mean() - p.max(1)[b].mean()) for b in bins if b.any()]
    return {
        "accuracy": metrics.accuracy_score(labels, guess),
        "balanced_accuracy": metrics.balanced_accuracy_score(labels, guess),
        "macro_f1": metrics.f1_score(labels, guess, average="macro"),
        "auroc": metrics.roc_auc_score(labels, p if p.shape[1] > 2 else p[:, 1], multi_class="ovr"),
        "calibration_error": sum(gaps),
    }


def test_each_loss_is_its_plain_formula():
    torch.manual_seed(0)
    x, y = torch.randn(2, 3, dtype=torch.float64), torch.randn(2, 3, dtype=torch.float64)
    logs, p, by_position = (x.exp() / x.exp().sum(1, keepdim=True)).log(), x.sigmoid(), torch.stack([x, x, x])
    cases = [
        ("classification", x, [2, 0], [-logs[0, 2], -logs[1, 0]]),
        ("regression", x, y, ((x - y) ** 2).sum(1) / 3),
        ("regression", x[:, :1], y[:, 0], (x - y)[:, 0] ** 2),
        ("multilabel", x, [[1, NAN, 0], [NAN] * 3], [-(p[0, 0].log() + (1 - p[0, 2]).log()) / 2, 0]),
        ("tokens", by_position, [[1, 2], [-100, 0], [-100] * 2], [-(logs[0, 1] + logs[1, 2]) / 2, -logs[1, 0], 0]),
    ]
    for name, outputs, labels, losses in cases:
        outputs, labels, objective = outputs.clone().requires_grad_(), torch.as_tensor(labels), OBJECTIVES[name]
        assert objective.losses(outputs, labels).tolist() == close(list(map(float, losses)))
        assert objective.total(outputs, labels).item() == close(float(sum(losses)))
        assert torch.autograd.gradcheck(partial(objective.total, targets=labels), outputs)


@pytest.mark.parametrize("count", [150, 30_000])
@pytest.mark.parametrize("width", [2, 4])
@pytest.mark.parametrize("objective", ["classification", "regression", "multilabel"])
def test_metrics_are_those_of_scikit_learn_pooled_and_by_domain(objective, width, count, monkeypatch):
    monkeypatch.setattr(objectives, "ROWS_AT_ONCE", 7)
    outputs, labels, domains = problem(objective, count, width)
    scores = scores_of(outputs, labels, domains, objective)
    parts = [expected(objective, outputs[domains == d], labels[domains == d]) for d in range(3)]
    for name, value in expected(objective, outputs, labels).items():
        own = [part[name] for part in parts]
        assert scores[name] == close(value) and [scores["domains"][d][name] for d in range(3)] == close(own)
        worst = max if name in ("rmse", "mae", "calibration_error") else min
        assert scores[f"worst_domain_{name}"] == close(worst(own))


def test_token_accuracy_counts_labelled_positions():
    outputs = torch.eye(3)[torch.tensor([[0, 1, 2], [1, 1, 1], [2, 2, 2], [0, 0, 0]])]
    scores = scores_of(outputs, [[0, 1, 0], [-100, 1], [0], []], list("aabc"), "tokens")
    assert (scores["accuracy"], scores["worst_domain_accuracy"]) == (3 / 5, 0)
    assert [own["accuracy"] for own in scores["domains"].values()] == [3 / 4, 0, None]


def test_auroc_tells_apart_probabilities_that_round_to_one():
    assert scores_of([[60.0, 0, 0], [50, 0, 0], [0, 60, 0]], [0, 1, 1], [0] * 3)["auroc"] == 1


def test_what_the_data_cannot_support_is_null():
    scores = scores_of(torch.eye(2)[[0, 1, 0, 1]], [0, 1, 0, 0], list("aabb"))
    assert scores["domains"]["b"]["auroc"] is None and scores["worst_domain_auroc"] == 1
    scores = scores_of([0.0, 1, 2, 3, 4, 4], [0.1, 0.1, 0.1, 5, 6, 7], list("aaabcc"), "regression")
    nulls = [[name for name in own if own[name] is None] for own in scores["domains"].values()]
    assert nulls == [["r2", "pearson"], ["r2", "pearson"], ["pearson"]]
    scores = scores_of(torch.eye(2), [[1, NAN], [1, 0]], [0, 0], "multilabel")
    assert scores["auroc"] is scores["worst_domain_average_precision"] is None


def test_a_domain_whose_outputs_are_nan_is_not_passed_over():
    scores = scores_of([1.0, 2, NAN], [1.0, 2, 3], list("aab"), "regression")
    assert scores["domains"]["a"]["rmse"] == 0 and scores["rmse"] is scores["worst_domain_rmse"] is None
    scores = scores_of([[1.0, 0], [NAN, 0]], [0, 0], [0, 0])
    assert (scores["accuracy"], scores["macro_f1"], scores["calibration_error"]) == (0.5, close(2 / 3), None)


@pytest.mark.filterwarnings("ignore::UserWarning:sklearn")
def test_classes_that_a_small_domain_lacks_count_as_in_scikit_learn():
    (outputs, labels, _), domains = problem("classification", width=10), np.arange(150) % 25
    for domain, own in scores_of(outputs, labels, domains)["domains"].items():
        true, p = labels[domains == domain], torch.from_numpy(outputs[domains == domain]).double().softmax(1).numpy()
        assert own["balanced_accuracy"] == close(metrics.balanced_accuracy_score(true, p.argmax(1)))
        assert own["macro_f1"] == close(metrics.f1_score(true, p.argmax(1), average="macro"))
        assert own["auroc"] == close(np.mean([metrics.roc_auc_score(true == c, p[:, c]) for c in set(true)]))


@pytest.mark.parametrize(
    ("objective", "select"),
    [(name, one) for name in OBJECTIVES if name != "tokens" for one in objectives.selections(OBJECTIVES[name])],
)
def test_any_score_selects_the_epoch_in_its_own_direction(objective, select):
    outputs, labels, domains = problem(objective, width=2)
    if objective == "classification":
        outputs = (np.eye(2)[labels] * 6 + outputs / 2).astype(np.float32)
    data, weights = DomainDataset(outputs, labels, domains, objective=objective), []

    class Scripted(fastdg.Method):
        def between_epochs(self, done):
            self.model.head.weight.data.copy_(torch.eye(2) * (1 if done == 2 else -1))  # Only epoch 2 is good.
            weights.append(copy.deepcopy(self.model.state_dict()))
            return {}

    model = Classifier(nn.Identity(), nn.Linear(2, 2, bias=False))
    if objective == "regression":
        model.scale_outputs(torch.zeros(2), torch.ones(2))
    history = fit(model, data, Scripted(), 3, val=data, select=select, batch_size=150, precision="float32")
    torch.testing.assert_close(model.state_dict(), weights[2], rtol=0, atol=0)
    assert history[1][f"val_{select}"] == close(evaluate(model, data)[select])


def test_a_score_that_validation_can_never_give_is_refused(data, make_model):
    with pytest.raises(ValueError, match="cannot support auroc"):
        fit(make_model(), data, ERM(), val=data.subset(data.labels == 0), select="auroc")


def linear(outputs):
    torch.manual_seed(0)
    return Classifier(nn.Linear(2, 4), nn.Linear(4, outputs))


def prices(shape=(-1,)):
    x = torch.randn(240, 2, generator=torch.Generator().manual_seed(0))
    return x, (x * torch.tensor([3000, 0.01]) + torch.tensor([50_000, -1]))[:, : len(shape)].reshape(shape)


@pytest.mark.parametrize("options", [{}, {"average_weights": True}, {"average_weights": "swad"}])
@pytest.mark.parametrize("shape", [(-1,), (-1, 2)])
def test_regression_answers_in_the_labels_own_units(shape, options, tmp_path):
    (x, y), width = prices(shape), len(shape)
    data, model = DomainDataset(x, y, torch.arange(240) % 3, objective="regression"), linear(width)
    history = fit(model, data, ERM(), 8, lr=0.05, batch_size=32, out=tmp_path, **options)
    errors = model.cpu()(x) - y.view(240, -1)
    assert (errors.square().mean(0).sqrt() < 0.3 * y.std(0)).all()
    assert evaluate(model, data)["rmse"] == pytest.approx(errors.square().mean(0).sqrt().mean().item(), rel=1e-3)
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["val_rmse"] == history[results["best_epoch"] - 1]["val_rmse"]
    (copied := linear(width)).load_state_dict(model.state_dict())
    assert torch.equal(copied(x), model(x)) and torch.equal(fastdg.load(tmp_path, linear(width))(x), model(x))


def test_swad_follows_the_same_valley_whatever_the_targets_units():
    (x, y), heads = prices((-1, 2)), []
    for units in ([1, 1], [2.0**-20, 2.0**20]):
        data = DomainDataset(x, y * torch.tensor(units), torch.arange(240) % 3, objective="regression")
        fit(model := linear(2), data, ERM(), 8, lr=0.05, batch_size=32, average_weights="swad")
        heads.append(model.head.weight)
    torch.testing.assert_close(*heads)


def test_test_domains_have_no_say_in_scaling_or_strata():
    (x, y), domains, outcomes = prices(), torch.arange(240) % 3, []
    for labels in (y, torch.where(domains == 2, -1e9, y)):
        train, _ = DomainDataset(x, labels, domains, objective="regression").split([2])
        fit(model := linear(1), train, ERM(), 1)
        outcomes.append((train.strata, model.state_dict()))
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)
    assert train.strata[train.labels.argsort()].tolist() == [i // 16 for i in range(160)]


def test_given_strata_pair_the_samples_of_a_multilabel_problem():
    (x, _), domains, seen = prices(), torch.arange(240) % 2, []
    labels, strata = x > 0, np.where(x[:, 0] > 0, "high", "low")
    with pytest.raises(ValueError, match="strata"):
        fit(linear(2), DomainDataset(x, labels, domains, objective="multilabel"), fastdg.MatchDG())

    class Watched(fastdg.MatchDG):
        def losses(self, batch, outputs):
            seen.extend(batch.shares[0].rows)
            return super().losses(batch, outputs)

    data = DomainDataset(x, labels, domains, objective="multilabel", strata=strata).subset(torch.arange(100, 200))
    assert torch.equal(data.strata, (data.labels[:, 0] == 0).long())
    fit(linear(2), data, Watched(matching="random"), 1, val=0)
    assert seen and all(len(data.strata[row].unique()) == 1 for row in seen)


def test_multilabel_learns_around_its_gaps():
    x, _ = prices()
    labels = (x > 0).float().masked_fill(torch.arange(480).view(240, 2) % 3 > 0, NAN)
    data = DomainDataset(x, labels, torch.arange(240) % 2, objective="multilabel")
    assert fit(model := linear(2), data, ERM(), 5, lr=0.1, val=0.3, batch_size=16)[-1]["val_auroc"] > 0.95
    assert ((model.cpu()(x) > 0) == (x > 0)).float().mean() > 0.9  # Gaps taken for 0 would leave none above a half.


@pytest.mark.parametrize(
    ("objective", "labels", "message"),
    [
        ("ranking", [0, 1], "objective must be one of"),
        ("classification", [0.5, 1.5], 'objective="regression"'),
        ("classification", [[0], [1, 2]], "labels differ in length"),
        ("regression", [1.0, NAN], "finite, but sample 1 has nan"),
        ("regression", ["a", "b"], "must be numbers"),
        ("regression", [1.0], r"shape \[2\]"),
        ("multilabel", [[0, 1], [2, 0]], "sample 1 has 2"),
        ("multilabel", [[0], [1, 0]], "labels differ in length"),
        ("tokens", [0, 1], "a sequence of integers"),
        ("tokens", [["B"], ["I"]], "a sequence of integers"),
        ("tokens", [[0], [1, -1]], "sample 1 has -1"),
    ],
)
def test_bad_labels_are_named(objective, labels, message):
    with pytest.raises((TypeError, ValueError), match=message):
        DomainDataset(torch.eye(2), labels, [0, 0], objective=objective)


def test_labels_that_do_not_fit_the_model_are_refused_before_training():
    one, two = (DomainDataset(*prices(shape), [0] * 240, objective="regression") for shape in ((-1,), (-1, 2)))
    with pytest.raises(ValueError, match=r"must return \[samples, 2\]"):
        fit(linear(1), two, ERM())
    with pytest.raises(ValueError, match="labels are for 2 outputs, but the model has 1"):
        fit(linear(1), one, ERM(), val=two)
