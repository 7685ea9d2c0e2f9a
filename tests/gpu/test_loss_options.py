"""Views, masks and IRM's other forms neither wait for the GPU nor keep old values in a CUDA graph."""

from dataclasses import replace

import pytest
import torch
from steps import recorded_waits

from fastdg._shared._cases import CASES, judge


def with_views(name, **options):
    def sample(draw, width):
        arguments = CASES[name].sample(draw, width, rows=20)
        mask = draw.uniform(20, 2) > 0.3
        features = (arguments["features"][:, None] + draw.normal(20, 2, width)).where(mask[..., None], torch.nan)
        return arguments | {"features": features, "mask": mask} | {key: make(draw) for key, make in options.items()}

    return replace(CASES[name], sample=sample)


def irm(objective, unbiased, shape, labels):
    def sample(draw, width):
        ids = {"labels": labels(draw), "domains": draw.below(3, 20), "num_domains": 3}
        return {"outputs": draw.normal(20, *shape), **ids, "objective": objective, "unbiased": unbiased}

    return replace(CASES["irm_penalty"], sample=sample)


LOSSES = {
    "coral": with_views("coral"),
    "infonce": with_views("infonce", domains=lambda draw: draw.below(3, 20)),
    "supcon": with_views("supcon"),
    "mmd": with_views(
        "mmd", gammas=lambda draw: draw.uniform(3) + 0.5, relative=lambda draw: True, unbiased=lambda draw: True
    ),
    "irm, regression": irm("regression", True, [2], lambda draw: draw.normal(20, 2)),
    "irm, multilabel": irm("multilabel", "pairs", [4], lambda draw: (draw.below(3, 20, 4) - 1).sqrt()),
    "irm, tokens": irm("tokens", True, [4, 3], lambda draw: torch.tensor([-100, 0, 1, 2])[draw.below(4, 20, 4)]),
}
ALL = [(name, backend) for name in LOSSES for backend in (["torch"] if "irm" in name else ["torch", "triton"])]


@pytest.mark.not_repeated
@pytest.mark.parametrize(("name", "backend"), ALL)
def test_it_never_waits_and_replays_on_new_inputs(name, backend, device):
    case = LOSSES[name]
    arguments, fresh = case.arguments(9, device), case.arguments(9, device, seed=1)
    case.answer(arguments, backend)
    with recorded_waits() as waits:
        case.answer(arguments, backend)
    assert not waits()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        answer = case.answer(arguments, backend)
    for key, value in arguments.items():
        if isinstance(value, torch.Tensor):
            value.copy_(fresh[key])
    graph.replay()
    status, detail = judge(answer, case.expected(fresh))
    assert status == "ok", detail
