"""Train one run whole, and another under SIGKILL at random moments. Prints each checkpoint's stage.

Forking spares each run PyTorch's imports. This process itself never trains, because where a GPU is visible autograd
refuses to work in a process that was forked after a backward pass.
"""

import json
import multiprocessing
import os
import random
import signal
import sys
import threading
from itertools import count
from pathlib import Path

import torch
import torch._dynamo  # Each run's optimiser would import it again.
from steps import around_steps
from torch import nn

import fastdg

out = Path(sys.argv[1])


def train(name):
    torch.manual_seed(0)
    data = fastdg.DomainDataset(torch.randn(180, 8), torch.arange(180) % 3, torch.arange(180) // 60)
    model = fastdg.Classifier(nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout()), nn.Linear(16, 3))
    options = {"batch_size": 6, "device": "cpu", "resume": True, "checkpoint_minutes": 0}
    fastdg.fit(model, data, fastdg.MatchDG(contrastive_epochs=4), epochs=4, out=out / name, **options)


def train_until_killed(delay):
    """The process dies a moment after its third step, or at its eighth: in a step, a match or a write."""
    numbers, delays = count(1), {3: delay, 8: 0}

    def step_and_set_timer(take_step, stage, step):
        take_step()
        if (number := next(numbers)) in delays:
            threading.Timer(delays[number], os.kill, (os.getpid(), signal.SIGKILL)).start()

    with around_steps(step_and_set_timer):
        train("cut")


def exit_code_of(function, *args):
    child = multiprocessing.get_context("fork").Process(target=function, args=args)
    child.start()
    child.join()
    return child.exitcode


assert exit_code_of(train, "whole") == 0
stages, luck = [], random.Random(0)
while not (out / "cut/results.json").exists():
    assert exit_code_of(train_until_killed, luck.uniform(0, 0.02)) in (0, -signal.SIGKILL)
    if (out / "cut/checkpoint.pt").exists():
        stages.append(torch.load(out / "cut/checkpoint.pt", weights_only=True)["stage"])
print(json.dumps(stages))
