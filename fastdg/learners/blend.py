"""Several learners on the same encoded rows, joined by weights that are fitted on held-out domains."""

from contextlib import closing
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import nn

from fastdg._shared._errors import InputError
from fastdg._shared._settings import setting
from fastdg.data.dataset import DomainDataset
from fastdg.learners.answers import gathered, held_out_answers
from fastdg.learners.calibration import centre_of
from fastdg.learners.folds import folds_of, usual_rule
from fastdg.learners.learner import Assignment, Learner
from fastdg.models.blueprint import Blueprint
from fastdg.models.trees import Members


class Blend(Learner):
    name, title = "blend", "blend"

    @dataclass(frozen=True, kw_only=True)
    class Settings:
        members: list[str] | None = setting(None, "blend: each one's settings, as JSON (default: one of each learner)")
        weights: list[float] | None = setting(None, "blend: each member's (default: fitted on held-out domains)")

    def __init__(self, given: Assignment) -> None:
        model = given.model
        if model.weights and len(model.weights) != len(model.members):
            raise InputError(f"a blend of {len(model.members)} members needs as many weights, got {len(model.weights)}")
        self.members = [given.member(text, given.task, {}) for text in model.members]
        super().__init__(given)

    @staticmethod
    def module(blueprint: Blueprint) -> Members:
        return Members(Blueprint(**member).build(pretrained=False) for member in blueprint.members or ())

    def describe(self) -> Blueprint:
        return replace(super().describe(), members=[asdict(member.blueprint) for member in self.members])

    def fit(self, rows: DomainDataset) -> nn.Module:
        texts, weights, model = self.settings.members, self.settings.weights, self.run.model
        weights, learnt = (weights, [{}] * len(texts)) if weights else self._weigh()
        kept = [place for place, weight in enumerate(weights) if weight]
        for place in kept:
            if learnt[place]:
                self.members[place] = self.given.member(texts[place], self.task, learnt[place])
            with closing(member := self.members[place]):
                member.watch = self.watch
                member.train()
        self.members, self.learnt = [self.members[place] for place in kept], {"weights": list(weights)}
        self.blueprint = self.describe()
        model.featurizer.add_module("backbone", Members(member.run.model for member in self.members))
        model.head = self._head(torch.tensor(weights).double()[kept])
        return model

    def _weigh(self) -> tuple[list[float], list[dict[str, Any]]]:
        """Also gives the settings that each member's folds have learnt."""
        folds = folds_of(self.task, usual_rule(self.task), always_held=True)
        outputs, learnt = list[torch.Tensor](), list[dict[str, Any]]()
        for text, member in zip(self.settings.members, self.members, strict=True):
            answers = held_out_answers(type(member), lambda part, text=text: self.given.member(text, part, {}), folds)  # type: ignore[misc]
            held, own = gathered(self.task, [one for _, one in answers])
            outputs, learnt = [*outputs, held.outputs], [*learnt, own]
        return held._replace(outputs=torch.cat(outputs)).weights().tolist(), learnt

    def _head(self, weights: torch.Tensor) -> nn.Linear:
        """Each model has standardised a regression's targets in its own way."""
        centre, (mean, deviation) = centre_of(self.task.train), self.run.model.output_scaling()
        blocks, bias = [], centre - mean
        for weight, member in zip(weights, self.members, strict=True):
            its_mean, its_deviation = member.run.model.output_scaling()
            blocks.append(torch.diag(weight * its_deviation / deviation))
            bias = bias + weight * (its_mean - centre)
        head = nn.utils.skip_init(nn.Linear, len(blocks) * len(centre), len(centre), device=self.run.runtime.device)
        head.load_state_dict({"weight": torch.cat(blocks, 1), "bias": bias / deviation})
        assert isinstance(head, nn.Linear)
        return head
