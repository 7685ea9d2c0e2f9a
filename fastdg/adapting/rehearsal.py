"""Trying each step where the answer is known: on training domains, with models that were trained without them."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from fastdg._shared._random import generator_for
from fastdg.adapting.source import Source
from fastdg.adapting.steps import STEPS, Correction, Rows, corrected_by
from fastdg.data.dataset import DomainDataset
from fastdg.encoding.kinds import Encoded
from fastdg.experiment import Experiment
from fastdg.experiment.job import prepare
from fastdg.learners import LEARNERS
from fastdg.learners.answers import held_out_answers
from fastdg.learners.folds import folds_of, usual_rule
from fastdg.objectives import CLASSIFICATION

AS_IT_IS, SKEWED, ONE_CLASS = "as it is", "skewed", "one class"
TRAINED_ON, SHOWN, SCORED = 20_000, 2000, 2000  # the most rows of a fold, and of a case
DOMAINS, CASES, FEWEST = 10, 12, 30  # that are rehearsed on; of each kind; rows of a domain
LEAST_GAIN, MOST_HARM, WORST_HARM = 0.01, 0.005, 0.03  # in the mean; in the mean of an awkward kind; in one domain


class Answers(NamedTuple):
    """A regression's are standardised."""

    source: Source
    outputs: Tensor
    labels: Tensor

    def at(self, rows: Tensor | slice) -> "Answers":
        return Answers(self.source, self.outputs[rows], self.labels[rows])

    def score(self, metric: str) -> float | None:
        source, (outputs, labels) = self.source, self.in_own_units()
        if source.goal.has_classes:
            outputs = CLASSIFICATION.predictions(outputs, labels, True, source.model.decide(outputs))
        return source.goal.score(metric, outputs, labels)

    def losses(self) -> Tensor:
        """Each row's, in the units of a gain."""
        if self.source.goal.has_classes:
            return (self.source.model.decide(self.outputs) != self.labels).float()
        losses = self.source.goal.losses(self.outputs, self.labels)
        return losses / self.labels.var(0).mean().clamp(min=0.01) if self.source.goal.has_units else losses

    def in_own_units(self) -> tuple[Tensor, Tensor]:
        if not self.source.goal.has_units:
            return self.outputs, self.labels
        mean, deviation = self.source.scaling
        return self.outputs.double() * deviation + mean, self.labels.double() * deviation + mean


@dataclass
class Case:
    """Some rows of a held-out domain that stand for the new data, and others that score what was made of them."""

    source: Source
    domain: int  # which of the held-out ones
    kind: str
    shown: Rows
    scored: Rows  # all labelled
    variance: Tensor | float  # of the whole domain's targets
    corrections: dict[tuple[str, ...], Correction] = field(default_factory=dict)

    def answers(self, steps: Sequence[str]) -> Answers:
        correction = corrected_by(steps, self.source, self.shown, self.corrections)
        return Answers(self.source, correction.outputs(self.source, self.scored), self.scored.labels)

    def merits(self, steps: Sequence[str], metric: str) -> list[float | None]:
        """The one to gain in, and any other that must not fall. Each is a share, or an R²."""
        answers = self.answers(steps)
        if self.source.goal.has_units:
            return [float(1 - ((answers.outputs - answers.labels).square().mean(0) / self.variance).mean())]
        return list(map(answers.score, dict.fromkeys([metric, *(["auroc"] if answers.outputs.shape[1] == 2 else [])])))


def cases_for(experiment: Experiment, task: Encoded, rows: int, labels: int) -> list[Case]:
    """At the new data's size, and with as many labels. With one training domain, its own rows are held out."""
    folds, domains = folds_of(task, usual_rule(task), TRAINED_ON, always_held=True), []
    answers = held_out_answers(
        LEARNERS[experiment.model.learner], lambda part: prepare(experiment, part).learner, folds
    )
    for learner, fold in tqdm(answers, "training without each domain", len(folds), leave=False, disable=None):
        run, scored = learner.run, fold.seen.data
        source = Source(run.model, learner.task.train, len(task.encoder.shape) == 1, run.runtime.for_evaluation())
        for domain in _largest(scored, -(-DOMAINS // len(folds))):
            some = domain.subset(torch.randperm(len(domain), generator=generator_for("case"))[: SHOWN + SCORED])
            whole = Rows.of(source, source.vectors_of(some), torch.arange(len(some)), source.standardised(some.labels))
            domains.append((source, whole, some.strata, some.units if labels and some.units_bind_inner_folds else None))
    repeats = 1 if rows > 500 and labels not in range(1, 500) else max(1, CASES // max(1, len(domains)))
    return [
        case
        for number, domain in enumerate(domains)
        for repeat in range(repeats)
        for case in _cases(*domain, number, repeat, rows, labels)
    ]


def _largest(data: DomainDataset, most: int) -> list[DomainDataset]:
    """Domains that are too small to score count as one."""
    sizes = data.domains.bincount()
    largest = [place for place in sizes.argsort(descending=True, stable=True)[:most] if sizes[place] >= FEWEST]
    return [data.subset(data.domains == place) for place in largest] or [data]


def _cases(
    source: Source,
    whole: Rows,
    strata: Tensor | None,
    units: Tensor | None,
    domain: int,
    repeat: int,
    rows: int,
    labels: int,
) -> Iterator[Case]:
    generator = generator_for("case", domain, repeat)
    order = torch.randperm(len(whole.points), generator=generator)
    if units is not None:  # Labels come from half of the units first, so that the others are left to be scored.
        present, units = units.unique(return_inverse=True)
        order = order[(torch.randperm(len(present), generator=generator) % 2)[units[order]].argsort(stable=True)]
    variance = whole.labels.var(0).clamp(min=0.01) if source.goal.has_units and len(order) > 1 else 1.0
    kinds = {AS_IT_IS: order}
    if strata is not None:
        present, places = strata[order].unique(return_inverse=True)
        chances = (0.15 ** (2 / max(2, len(present) ** 0.7 + 0.4))) ** torch.randperm(len(present), generator=generator)
        kinds[SKEWED] = order[torch.rand(len(order), generator=generator) < chances[places]]
        if source.goal.has_classes:
            kinds[ONE_CLASS] = order[places == places[0]]
    for kind, some in kinds.items():
        if len(some) < (FEWEST // 2 if kind != AS_IT_IS else 2):
            continue
        shown = some[: min(rows, SHOWN)]
        known = min(round(labels * min(1, SHOWN / rows)) if labels > SHOWN // 2 else labels, len(some) // 2, len(shown))
        partly = whole.at(shown)._replace(labelled=torch.arange(known), labels=whole.labels[shown[:known]])
        rest = some[known:]
        if units is not None and (is_new := ~torch.isin(units[rest], units[shown[:known]])).any():
            rest = rest[is_new]  # Only a domain that is all one unit has none.
        yield Case(source, domain, kind, partly, whole.at(rest[-SCORED:]), variance)


def judged_steps(cases: Sequence[Case], metric: str, source: Source, rows: Rows) -> list[dict[str, Any]]:
    """Each step in turn, on top of those that were applied before it."""
    applied, records, before = list[str](), [], [case.merits([], metric) for case in cases]
    for name, remedy in tqdm(STEPS.items(), "rehearsing", leave=False, disable=None):
        lacks = (remedy.needs_classes and not source.goal.has_classes) or (remedy.needs_labels and not len(rows.labels))
        if lacks or remedy.in_place_of in applied:
            continue
        after = [case.merits([*applied, name], metric) for case in cases]
        records.append(record := {"name": name, **_judged(cases, before, after)})
        if why := remedy.unsuited(source, rows):
            record |= {"applied": False, "reason": why}
        if record["applied"]:
            applied, before = [*applied, name], after
    return records


def _judged(cases: Sequence[Case], before: list[Any], after: list[Any]) -> dict[str, Any]:
    def gains(kind: str, merit: int) -> list[float]:
        """For each domain."""
        each: dict[int, list[float]] = {}
        for case, old, new in zip(cases, before, after, strict=True):
            if case.kind == kind and merit < len(old) and None not in (old[merit], new[merit]):
                each.setdefault(case.domain, []).append(new[merit] - old[merit])
        return [statistics.fmean(values) for values in each.values()]

    plain = gains(AS_IT_IS, 0) or [0.0]
    means = {
        (kind, merit): statistics.fmean(gains(kind, merit) or [0.0])
        for kind in (AS_IT_IS, SKEWED, ONE_CLASS)
        for merit in (0, 1)
    }
    error = statistics.stdev(plain) / len(plain) ** 0.5 if len(plain) > 1 else 0.0
    gain, reason = means[AS_IT_IS, 0], None
    if gain < max(LEAST_GAIN, error):
        reason = "it did not clearly help"
    elif min(plain) < -WORST_HARM:
        reason = "it did harm in one domain"
    elif means[AS_IT_IS, 1] < -MOST_HARM:
        reason = "it lowered the AUROC"
    elif min(means.values()) < -MOST_HARM:
        reason = "it did harm when the classes were skewed"
    return {
        "gain": gain,
        "skewed_gain": min(means[SKEWED, 0], means[ONE_CLASS, 0]) if gains(ONE_CLASS, 0) else means[SKEWED, 0],
        "applied": not reason,
        "reason": reason,
    }
