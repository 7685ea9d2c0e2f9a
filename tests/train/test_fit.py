import copy
import json
import subprocess
import sys
from typing import Literal

import numpy as np
import pytest
import torch
from helpers import child_environment
from safetensors.torch import load_file
from torch import nn

import fastdg
from fastdg import ERM, DomainDataset, MatchDG, evaluate, fit
from fastdg.data.ranks import Ranks
from fastdg.train.loop import LossLog

METHODS = [
    ERM(),
    MatchDG(contrastive_epochs=1),
    MatchDG(matching="random", penalty_on="logits"),
    MatchDG(matching="objects"),
    MatchDG(matching="balanced", contrastive_epochs=1, metric="cosine"),
    fastdg.MixupMethod(),
    fastdg.LISAMethod(layer="0", balance_groups=True),
    fastdg.IBIRM(),
    fastdg.VREx(),
]


def quick(parameters):
    return torch.optim.Adam(parameters, lr=0.02)


def same_weights(first, second):
    return all(torch.equal(value.cpu(), second[key].cpu()) for key, value in first.items())


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("method", METHODS)
def test_methods_learn_alike_in_every_precision(data, make_model, device, method, precision):
    penalties = {MatchDG: ["match_distance"], fastdg.IBIRM: ["irm", "variance"], fastdg.VREx: ["vrex"]}

    def trained(precision):
        """The last epoch's penalties, and the head's move. Adam would hide a gradient of the wrong size."""
        model, seen = make_model(), set()
        model.featurizer[3].p = 0  # A GPU's dropout draws other masks in another precision.
        model.head.register_forward_hook(lambda head, _, logits: seen.add(logits.dtype) if head.training else None)
        options = {"optimizer": lambda p: torch.optim.SGD(p, 0.02), "device": device, "precision": precision}
        *_, before, last = fit(model, data, method, epochs=2, batch_size=16, val=0, **options)
        assert seen == {getattr(torch, precision)} and last["cross_entropy"] < 0.95 * before["cross_entropy"]
        terms = {name: last[name] for name in penalties.get(type(method), [])}
        return terms, model.head.weight.cpu() - make_model().head.weight

    (terms, move), (exact_terms, exact_move) = trained(precision), trained("float32")
    assert all(terms.values()) and terms == pytest.approx(exact_terms, rel=0.1)
    assert (move - exact_move).norm() < 0.05 * exact_move.norm()


def test_the_seed_alone_fixes_a_run(data, make_model):
    def weights(seed, global_seed):
        model = make_model()
        before = torch.manual_seed(global_seed).get_state()
        fit(model, data, MatchDG(contrastive_epochs=1), epochs=2, seed=seed, device="cpu")
        assert torch.equal(torch.get_rng_state(), before)
        return model.state_dict()

    assert same_weights(weights(1, 5), weights(1, 6))
    assert not same_weights(weights(1, 5), weights(2, 5))


@pytest.mark.parametrize("method", METHODS[:2])
def test_a_model_adds_its_own_terms_under_any_method(data, make_model, method):
    class Pulled(fastdg.Classifier):
        def training_outputs(self, x, labels, progress):
            return super().training_outputs(x, labels, progress)._replace(losses={"pull": (self.knob - 1) ** 2})

    model = make_model(kind=Pulled)
    model.knob = nn.Parameter(torch.zeros(()))
    history = fit(model, data, method, epochs=2, val=0, optimizer=quick)
    assert history[-1]["pull"] < history[-2]["pull"] < 1
    assert model.knob > 0


def test_a_new_method_sees_steps_and_progress(data, make_model):
    seen = []

    class Alternating(fastdg.Method):
        def losses(self, batch, outputs):
            seen.append((batch.step, batch.progress))
            return {"odd": outputs.features.square().mean()} if batch.step % 2 else super().losses(batch, outputs)

    history = fit(make_model(), data, Alternating(), epochs=2, batch_size=90, val=None)
    assert seen == [(0, 0.25), (1, 0.5), (2, 0.75), (3, 1.0)]
    assert history[0]["loss"] == pytest.approx((history[0]["odd"] + history[0]["cross_entropy"]) / 2)


@pytest.mark.parametrize("batch_size", [1, 179])
def test_batches_of_one_pass_through_batch_norm(data, make_model, batch_size):
    assert np.isfinite(fit(make_model(), data, ERM(), epochs=1, batch_size=batch_size, val=0)[0]["loss"])


def test_a_nan_loss_names_the_step_and_leaves_good_weights(data, make_model, tmp_path):
    class Failing(fastdg.Classifier):
        def training_outputs(self, x, labels, progress):
            return super().training_outputs(x * (torch.nan if progress > 0.7 else 1), labels, progress)

    model = make_model(kind=Failing)
    with pytest.raises(FloatingPointError, match="nan at step 5 of the classifier stage"):
        fit(model, data, ERM(), epochs=2, batch_size=60, val=0, out=tmp_path)
    assert all(value.isfinite().all() for value in model.state_dict().values())
    assert same_weights(model.state_dict(), load_file(tmp_path / "model.safetensors"))
    assert same_weights(model.state_dict(), torch.load(tmp_path / "checkpoint.pt", weights_only=True)["model"])


def test_a_passing_overflow_is_borne():
    log = LossLog()
    for value in [1.0, torch.inf, torch.nan, 3.0]:
        log.add([{"loss": torch.tensor(value)}])
    log.read(Ranks())
    log.check("classifier", patience=3)
    assert log.means() == {"loss": 2.0}
    with pytest.raises(FloatingPointError, match="step 2"):
        log.check("classifier", patience=2)


def test_steps_read_no_value_back_but_for_the_log(data, make_model, monkeypatch):
    """The log keeps floats on a CPU alone: tests/gpu/test_training.py shows that it never waits for a GPU."""
    reads, add = [], LossLog.add

    def uncounted(log, parts):
        before = len(reads)
        add(log, parts)
        del reads[before:]

    monkeypatch.setattr(LossLog, "add", uncounted)
    for name in ("item", "__float__", "__bool__"):
        read = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda self, read=read: reads.append(1) or read(self))

    def count(batch_size):
        reads.clear()
        fit(make_model(), data, MatchDG(contrastive_epochs=1), epochs=1, batch_size=batch_size)
        return len(reads)

    assert count(4) == count(64)


@pytest.mark.parametrize(("values", "outputs"), [([0, 10, 20], 3), ([0, 10, 20], 21), (["b", "c", "a"], 3)])
def test_labels_never_shift_between_data_sets(arrays, make_model, values, outputs):
    labels = np.array(values)[arrays["object"] % 3]
    model = make_model(outputs)
    fit(model, DomainDataset(arrays["x"], labels, arrays["domain"]), ERM(), epochs=5, batch_size=16, optimizer=quick)
    keep = labels == values[1]
    assert evaluate(model, DomainDataset(arrays["x"][keep], labels[keep], arrays["domain"][keep]))["accuracy"] > 0.9
    with pytest.raises(ValueError, match="'yak'"):
        evaluate(model, DomainDataset(arrays["x"][:1], ["yak"], [0]))


def test_evaluate_counts_by_domain_and_group():
    logits = torch.eye(2)[[0, 0, 1, 0, 0, 0, 1]]
    logits[5, 0] = torch.nan
    data = DomainDataset(logits, [0, 0, 1, 1, 0, 0, 1], list("aaaabbb"))
    scores = evaluate(fastdg.Classifier(nn.Identity(), nn.Identity()), data)
    assert (scores["accuracy"], scores["worst_group_accuracy"]) == (5 / 7, 0.5)
    domains = {name: (own["samples"], own["accuracy"]) for name, own in scores["domains"].items()}
    assert domains == {"a": (4, 3 / 4), "b": (3, 2 / 3)}


def test_evaluate_leaves_modes_and_statistics(data, make_model):
    model = make_model()
    model.featurizer[3].eval()
    modes, weights = [m.training for m in model.modules()], copy.deepcopy(model.state_dict())
    evaluate(model, data)
    assert [m.training for m in model.modules()] == modes
    assert same_weights(model.state_dict(), weights)


def test_a_run_is_never_overwritten(data, make_model, tmp_path):
    history = fit(make_model(), data, ERM(), epochs=2, out=tmp_path)
    files = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert [json.loads(line) for line in files["metrics.jsonl"].splitlines()] == [
        {"format_version": 1, **record} for record in history
    ]
    with pytest.raises(FileExistsError):
        fit(make_model(), data, ERM(), epochs=1, out=tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == files


@pytest.mark.parametrize(
    "bad",
    [
        {"epochs": 0},
        {"val": 1.5},
        {"batch_size": 0},
        {"precision": "int4"},
        {"device": "abacus"},
        {"method": ERM},
        {"select": "rmse"},
        {"schedule": "linear"},
        {"weight_decay": -1},
        {"weight_decay": 0.1, "optimizer": quick},
        {"patience": 2, "val": 0},
        {"average_weights": print},
        {"callbacks": [1]},
        {"learning_rate": 0.1},
    ],
)
def test_bad_arguments_are_named_and_write_nothing(data, make_model, tmp_path, bad):
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        fit(make_model(), data, **{"method": ERM(), **bad}, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_frozen_batch_norm_keeps_its_statistics_in_both_phases(data, make_model):
    model, modes = make_model(), set()
    model.featurizer[1].register_forward_hook(lambda norm, *_: modes.add(norm.training))
    fit(model, data, MatchDG(contrastive_epochs=1), epochs=1, freeze_batch_norm=True)
    assert modes == {False} and not model.featurizer[1].running_mean.any() and model.featurizer[1].bias.any()


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_gradients_are_clipped_in_both_phases_whatever_the_loss_scale(data, make_model, precision):
    stages = []

    def optimizer(parameters):
        made, norms = torch.optim.SGD(parameters, lr=0.01), []
        made.register_step_pre_hook(lambda *_: norms.append(nn.utils.get_total_norm([p.grad for p in parameters])))
        stages.append(norms)
        return made

    method = MatchDG(contrastive_epochs=8)
    fit(make_model(), data, method, epochs=3, optimizer=optimizer, max_grad_norm=0.01, precision=precision)
    assert [float(max(norms)) for norms in stages] == pytest.approx([0.01, 0.01], rel=1e-3)
    with pytest.raises(ValueError, match="max_grad_norm"):
        fit(make_model(), data, method, max_grad_norm=0)


@pytest.mark.parametrize("how", [True, "swad"])
def test_averaging_keeps_a_mask_of_minus_infinity(data, make_model, how):
    model, mask = make_model(), torch.tensor([0, -torch.inf])
    model.register_buffer("mask", mask.clone())
    fit(model, data, ERM(), epochs=2, average_weights=how)
    assert model.mask.cpu().equal(mask)


def test_weights_are_averaged_over_the_last_three_quarters(data, make_model):
    model, seen = make_model(), []

    def optimizer(parameters):
        (made := quick(parameters)).register_step_post_hook(lambda *_: seen.append(model.head.weight.detach().clone()))
        return made

    fit(model, data, ERM(), epochs=2, batch_size=45, val=0, optimizer=optimizer, average_weights=True)
    torch.testing.assert_close(model.head.weight, torch.stack(seen[2:]).mean(0))


@pytest.mark.parametrize(
    "method", [ERM(), MatchDG(contrastive_epochs=1), fastdg.DANN(), fastdg.LISAMethod(layer="featurizer")]
)
def test_inputs_may_be_dictionaries_of_tokens(arrays, method, tmp_path):
    class Bag(nn.Embedding):
        def forward(self, x):
            return (super().forward(x["ids"]) * x["mask"][..., None]).sum(1)

    ids = torch.from_numpy(arrays["object"] % 3)[:, None].repeat(1, 2)
    data = DomainDataset({"ids": ids, "mask": torch.ones_like(ids).bool()}, arrays["y"], arrays["domain"])
    fit(
        model := fastdg.Classifier(Bag(3, 8), nn.Linear(8, 3)),
        data,
        method,
        epochs=5,
        optimizer=quick,
        batch_size=16,
        out=tmp_path,
    )
    assert evaluate(fastdg.load(tmp_path, fastdg.Classifier(Bag(3, 8), nn.Linear(8, 3))), data)["accuracy"] == 1
    with pytest.raises(ValueError, match="tokens"):
        fit(model, data, fastdg.MixupMethod())


ON_ARRAYS = """
import sys, numpy as np, torch, fastdg
x, labels = np.random.rand(60, 2), np.arange(60) % 2
for objective, width in (("classification", 2), ("regression", 1)):
    data = fastdg.DomainDataset(x, labels, np.arange(60) // 30, objective=objective)
    model = fastdg.Classifier(torch.nn.Linear(2, 2), torch.nn.Linear(2, width))
    fastdg.fit(model, data, fastdg.MatchDG(contrastive_epochs=1) if width == 2 else fastdg.ERM(), 1, device="cpu")
print(*sys.modules)
"""


@pytest.mark.not_repeated
def test_fit_on_arrays_imports_no_heavy_library():
    loaded = set(subprocess.check_output([sys.executable, "-c", ON_ARRAYS], env=child_environment(), text=True).split())
    heavy = {"sklearn", "scipy", "pandas", "pyarrow", "timm", "torchvision", "transformers", "faiss", "matplotlib"}
    assert "fastdg.train.loop" in loaded and not loaded & (heavy | {"jsonargparse", "tensorboard", "jinja2"})


def test_a_setting_may_be_a_word_or_a_number():
    class Mine(fastdg.Method):
        width: Literal["auto"] | float = fastdg.setting("auto", "of a kernel", above=0)

    assert (Mine().width, Mine(width=0.5).width) == ("auto", 0.5)
    for wrong, message in ((0, "above 0"), ("wide", "one of auto, a number")):
        with pytest.raises(ValueError, match=message):
            Mine(width=wrong)
