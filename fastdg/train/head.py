"""Starting the head from a direct fit to the features, in place of random weights."""

from time import perf_counter

import torch
from torch import Tensor, nn

from fastdg._shared._digest import cached
from fastdg._shared._errors import InputError
from fastdg._shared._random import generator_for
from fastdg.data import DomainDataset
from fastdg.models import Classifier
from fastdg.models.linear import Head, candidates
from fastdg.train.evaluation import first_output
from fastdg.train.held_out import HeldOut, held_out_masks
from fastdg.train.inference import infer
from fastdg.train.run import Run

MOST_SAMPLES, MOST_VALUES = 20_000, 1 << 27
FOLDS, MOST_JUDGED = 3, 4000  # rows of a fold
MARGIN, USUAL_SPREAD = 0.03, 2.0  # of accuracy; of logits, to which a far too sure discriminant's are first brought


def check_head(model: Classifier, data: DomainDataset) -> None:
    if not isinstance(model.head, nn.Linear) or model.head.bias is None or data.goal.has_positions:
        raise InputError("fit_head needs a head that is one nn.Linear with a bias, and one output for each sample")


def start_head(run: Run, data: DomainDataset) -> None:
    """If an earlier run had made the same fit, the seconds that this saved count as `borrowed`."""
    model, runtime = run.model, run.runtime.for_evaluation()
    with runtime.seeded(run.settings.seed, "head"):
        width = first_output(model.featurizer, data, runtime).numel()
        most = min(MOST_SAMPLES, MOST_VALUES // max(width, 5 * len(data.classes)))
        sample = data.subset(torch.randperm(len(data), generator=generator_for("head"))[:most])
        features = runtime.ranks.joined(torch.cat(list(infer(model.featurizer, sample, runtime)))).cpu().float()
        if not features.isfinite().all():
            raise FloatingPointError(
                "the features hold NaN or infinity before any training; look for NaN in the inputs"
            )
        taken = getattr(getattr(model.featurizer, "backbone", None), "linear_width", width)
        features, folds = features[:, :taken].contiguous(), held_out_masks(sample, FOLDS)

        def fitted() -> tuple[Head, float]:
            with torch.enable_grad():
                return _fitted(features, sample, folds), perf_counter() - started

        about = "held-out heads", data.objective, len(data.classes), torch.initial_seed(), features, sample.labels
        started = perf_counter()
        (weight, bias), seconds = runtime.ranks.on_first(lambda: cached(fitted, *about, *sum(folds, ())))
    model.head.load_state_dict({"weight": nn.functional.pad(weight, (0, width - taken)), "bias": bias})
    run.timing.parts["borrowed"] = max(0, seconds - (perf_counter() - started))


def _fitted(features: Tensor, data: DomainDataset, folds: list[tuple[Tensor, Tensor]]) -> Head:
    """A blend of the candidates, by their held-out answers."""
    centre = features.mean(0)
    scale = (features - centre).square().mean().sqrt().clamp(min=1e-12)
    x, targets, outputs = (features - centre) / scale, data.goal.targets(data.labels), len(data.classes)

    def fitted_on(rows: Tensor | slice) -> tuple[Tensor, Tensor]:
        heads = candidates(x[rows], targets[rows], outputs, data.goal)
        return torch.stack([weight for weight, _ in heads]), torch.stack([bias for _, bias in heads])

    weights, biases = fitted_on(slice(None))
    answers = []
    for train, held in folds:
        rows, (its_weights, its_biases) = held.nonzero()[:MOST_JUDGED, 0], fitted_on(train)
        answers.append((data.subset(rows), x[rows] @ its_weights.mT + its_biases[:, None]))
    shares = _shares(HeldOut.of(data, answers, torch.zeros(outputs))) if folds else torch.eye(len(weights))[0]
    weight, bias = (shares[:, None, None] * weights).sum(0) / scale, shares @ biases
    return weight, bias - weight @ centre


def _shares(held: HeldOut) -> Tensor:
    """A classifier's also make it as sure as it was right."""
    if not held.data.goal.has_classes:
        weights = held.weights()
        return (weights / weights.sum()).float()
    # A few domains are a noisy judge of classes, so all that come near the best accuracy count alike.
    right = (held.outputs.argmax(2) == held.data.labels).double()
    accuracies = torch.stack([right[:, held.folds == fold].mean(1) for fold in held.folds.unique()]).mean(0)
    close, shares = (accuracies >= accuracies.max() - MARGIN).nonzero()[:, 0], torch.zeros(len(accuracies))
    for place in close:
        outputs = held.outputs[place, None]
        spread = (outputs - outputs.mean(2, keepdim=True)).std(correction=0).clamp(min=1e-3) / USUAL_SPREAD
        shares[place] = held._replace(outputs=outputs / spread).weights()[0] / spread / len(close)
    return shares
