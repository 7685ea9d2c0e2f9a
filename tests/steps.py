"""The one place where the tests reach into the trainer's step."""

import warnings
from collections import defaultdict
from contextlib import contextmanager
from itertools import pairwise

import pytest
import torch

from fastdg.data.runtime import Runtime
from fastdg.train.batches import load_batches
from fastdg.train.loop import Loop
from fastdg.train.method import RunContext, stages_of, start
from fastdg.train.settings import Settings


def started(method, model, data, **settings):
    """The copy of the method that a run would work on, and the stage that trains the model."""
    working = start(method, model, RunContext(Settings(**settings), Runtime.of(model), data))
    return working, stages_of(working)[-1]


def batch_of(data, draw, step=0, steps=1, runtime=None):
    (batch,) = load_batches(data, [draw], range(step, step + 1), steps, runtime or Runtime.of(torch.nn.Identity()))
    return batch


@contextmanager
def around_steps(hook):
    """Call `hook(take_step, stage, step)` in place of each training step. `step` counts from the stage's start."""
    step_on = Loop.step_on

    def hooked(loop, batch):
        hook(lambda: step_on(loop, batch), loop.stage.name, batch.step)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Loop, "step_on", hooked)
        yield


@contextmanager
def recorded_waits():
    """Gives a function that lists the waits for the GPU so far, on a real one or the pretend one."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield lambda: [str(w.message) for w in caught if "called a synchronizing" in str(w.message)]
        finally:
            torch.cuda.set_sync_debug_mode("default")


def waits_by_step(train):
    """Run `train()`, whose stages must have one epoch each. For each stage, list the waits of every step after the
    first, which sets the optimiser up. A step's waits include those of loading its batch."""
    totals = defaultdict(list)

    def note(take_step, stage, step):
        take_step()
        totals[stage].append(len(waits()))

    with recorded_waits() as waits, around_steps(note):
        train()
    return {stage: [waits()[start:end] for start, end in pairwise(ends)] for stage, ends in totals.items()}
