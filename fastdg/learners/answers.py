"""A learner's answers for rows that it had not seen. The search, the blend and `adapt` all get theirs here."""

import math
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from torch import Tensor

from fastdg.encoding.kinds import Encoded
from fastdg.learners.calibration import bounds_of, centre_of, outputs_of
from fastdg.learners.folds import Folds
from fastdg.learners.learner import Learner
from fastdg.learners.network import Network
from fastdg.train.evaluation import Observed, observe
from fastdg.train.held_out import HeldOut

OVERSHOOTS = (0.0, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6)  # as shares of the labels' range
AS_GOOD = 0.002  # of the held-out loss; within it, the smaller overshoot is taken


class FoldAnswers(NamedTuple):
    seen: Observed  # with every class's score
    learnt: dict[str, Any]
    trained_on: Tensor | None  # the labels, where it is still to be found how far beyond them the model may go


def held_out_answers(
    kind: type[Learner], make: Callable[[Encoded], Learner], folds: Folds
) -> Generator[tuple[Learner, FoldAnswers], None, None]:
    """Each fold in turn, so that a caller may stop early. `make` gives a learner for a fold's training rows."""
    with closing(kind.fit_folds((make(part), scored) for part, scored in folds)) as fitted:
        for learner, scored in fitted:
            run, data = learner.run, scored or learner.run.val
            assert data is not None
            with run.runtime.seeded(learner.seed, "evaluation"):
                seen = observe(run.model, data, run.runtime.for_evaluation(), detail=False)
            if not math.isfinite(seen.loss):
                raise FloatingPointError("the model's outputs are NaN or infinite")
            is_open = isinstance(learner, Network) and learner.may_overshoot
            yield learner, FoldAnswers(seen, learner.learnt, run.data.labels if is_open else None)
            del learner, run  # The next model is built before these would be dropped.


def gathered(task: Encoded, folds: Sequence[FoldAnswers]) -> tuple[HeldOut, dict[str, Any]]:
    """All the folds' answers, and the settings with which a model of all the rows answers as they did."""
    learnt = folds[0].learnt

    def within(overshoot: float) -> HeldOut:
        each = []
        for fold in folds:
            outputs = outputs_of(fold.seen)
            if fold.trained_on is not None:
                outputs = outputs.clamp(*bounds_of(fold.trained_on, overshoot).to(outputs))
            each.append((fold.seen.data, outputs[None]))
        return HeldOut.of(task.train, each, centre_of(task.train))

    if folds[0].trained_on is None:
        return within(0), learnt
    losses = {share: float((held := within(share)).losses(held.outputs[0]).mean()) for share in OVERSHOOTS}
    overshoot = next(share for share in OVERSHOOTS if losses[share] <= min(losses.values()) * (1 + AS_GOOD))
    return within(overshoot), learnt | {"overshoot": overshoot}
