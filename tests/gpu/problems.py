"""Small training problems for every registered method, and small arguments for every registered op."""

from dataclasses import fields

import torch
from torch import nn

import fastdg
from fastdg._cases import WIDTHS
from fastdg.methods import METHODS

SAMPLES = 36


def _briefly(kind):
    """The method with one epoch in each of its stages."""
    return kind(**{field.name: 1 for field in fields(kind) if field.name.endswith("_epochs")})


EVERY_METHOD = {name: _briefly(kind) for name, kind in METHODS.items()} | {
    "matchdg by logits": fastdg.MatchDG(matching="random", penalty_on="logits", metric="cosine", penalty=0.1),
    "alternating dann": fastdg.DANN(alternate=True),
    "manifold mixup": fastdg.MixupMethod(layer="0"),
}
# A search's table has a shape that depends on the labels, so it must wait. No other op may.
SEARCH_WAITS = {"match_nearest": 30, "match_balanced": 30}


class Net(nn.Sequential):
    def forward(self, x):
        return super().forward(x["x"] if isinstance(x, dict) else x)


def problem(wrap=lambda x: x, dropout=0.0):
    """A model, and three classes in three domains. `wrap` gives the inputs their form and their place."""
    torch.manual_seed(0)
    index = torch.arange(SAMPLES)
    x = 4 * torch.eye(8)[index % 3] + torch.randn(SAMPLES, 8)
    featurizer = Net(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(dropout))
    return fastdg.Classifier(featurizer, nn.Linear(16, 3)), fastdg.DomainDataset(wrap(x), index % 3, index // 12)


def three_steps(method, ranks=1):
    """The options of `fit` for one epoch of three steps. MatchDG counts its batch in rows of three samples."""
    samples = SAMPLES // 3 // ranks
    return {"epochs": 1, "val": 0, "batch_size": samples // 3 if isinstance(method, fastdg.MatchDG) else samples}


def quick_width(name):
    """The narrow case of `match_balanced` has thousands of samples, and takes Triton's interpreter minutes."""
    return WIDTHS[1] if name == "match_balanced" else WIDTHS[0]
