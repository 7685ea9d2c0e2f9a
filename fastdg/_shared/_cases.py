"""Every op, beside its reference and a maker of small arguments.

`fastdg check`, the trials of a GPU's kernels and the tests all read `CASES`, so an op joins them by being listed.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

import fastdg
from fastdg import reference
from fastdg._shared import _backends
from fastdg.augmenting import augment
from fastdg.augmenting.views import Strengths, draw_views

VALUE_TOLERANCE, GRADIENT_TOLERANCE = 1e-4, 1e-3  # relative, by norm, in float32
WIDTHS = (43, 300)  # narrow and wide features take different kernels, and no tile divides either

Arguments = dict[str, Any]
Answer = tuple[Tensor, Tensor | None]  # an op's value, and its gradient if it has one
Verdict = tuple[Literal["ok", "unavailable", "FAILED"], str]


class RandomInputs:
    """Random numbers that neither use PyTorch's global generator nor follow its default dtype."""

    def __init__(self, seed: int) -> None:
        self.generator = torch.Generator().manual_seed(seed)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, dtype=torch.float32)

    def below(self, end: int, *shape: int) -> Tensor:
        return torch.randint(end, shape, generator=self.generator)


@dataclass(frozen=True)
class OpCase:
    """An op, its oracle, and a maker of float32 CPU arguments of a given width. The first argument is the data."""

    op: Callable[..., Tensor]
    reference: Callable[..., Tensor]
    sample: Callable[..., Arguments]
    differentiable: bool = True

    def arguments(self, width: int, device: torch.device | str = "cpu", seed: int = 0, **sizes: int) -> Arguments:
        """`sizes` may give `rows`, for an op whose kernels loop over them."""
        sample = self.sample(RandomInputs(seed), width, **sizes)
        return {k: v.to(device) if isinstance(v, Tensor) else v for k, v in sample.items()}

    def answer(self, arguments: Arguments, backend: str = "auto", by: str | None = None, upstream: float = 1) -> Answer:
        """The gradient is in the argument `by`, or else in the data, and is scaled by `upstream`."""
        options = {"backend": backend} if "backend" in inspect.signature(self.op).parameters else {}
        return self._call(self.op, arguments | options, by, upstream)

    def expected(self, arguments: Arguments, by: str | None = None) -> Answer:
        on_cpu = {k: v.cpu() if isinstance(v, Tensor) else v for k, v in arguments.items()}
        return self._call(self.reference, with_dtype(on_cpu, torch.float64), by, 1)

    def _call(self, function: Callable[..., Tensor], arguments: Arguments, by: str | None, upstream: float) -> Answer:
        if not self.differentiable:
            return function(**arguments), None
        name = by or next(iter(arguments))
        data = arguments[name].detach().requires_grad_()
        value = function(**arguments | {name: data})
        total = value.sum() if upstream == 1 else value.sum() * upstream
        return value.detach(), torch.autograd.grad(total, data)[0]


def _matched_rows(draw: RandomInputs, width: int, rows: int = 111) -> Arguments:
    # What a row's entries share is faint, so the loss is far from zero and relative errors mean something.
    features = draw.normal(rows // 3, 3, width) + 0.3 * draw.normal(rows // 3, 1, width)
    return {"features": features, "mask": draw.uniform(rows // 3, 3) > 0.1}


def _labelled_rows(draw: RandomInputs, width: int, rows: int = 111) -> Arguments:
    return _matched_rows(draw, width, rows) | {"labels": 10 * draw.below(5, rows // 3)}


def _samples(draw: RandomInputs, width: int, rows: int = 251) -> Arguments:
    # Far from the origin, where a search that trusts |q|^2 - 2 q.c + |c|^2 picks wrong neighbours.
    features = draw.normal(rows, width) + 1000
    return {"features": features, "labels": 10 * draw.below(3, rows), "domains": draw.below(3, rows)}


def _twins(draw: RandomInputs, width: int) -> Arguments:
    # Two views of each object. The narrow width gets one group that is too large for an exact assignment.
    count = 2100 if width < 100 else 60
    objects = draw.normal(count, width)
    features = torch.cat(
        [objects, (objects + 0.1 * draw.normal(count, width) + 3)[torch.randperm(count, generator=draw.generator)]]
    )
    return {"features": features, "labels": torch.zeros(2 * count).long(), "domains": torch.arange(2 * count) // count}


def _near_copies(draw: RandomInputs, width: int, rows: int = 151) -> Arguments:
    # Far from the origin, and with keys that tie. The copies of the last are too many for a float32 shortlist.
    keys = draw.normal(rows, width) + 1000
    return {
        "queries": draw.normal(71, width) + 1000,
        "keys": torch.cat([keys, keys[:30], keys[-1:].expand(20, -1)]),
        "k": 5,
    }


def _nearest_keys(queries: Tensor, keys: Tensor, k: int, backend: str = "auto") -> Tensor:
    """A case has one answer. The indices are in the order of the distances, and so vouch for them."""
    return fastdg.neighbours(queries, keys, k, backend=backend)[1]


def _true_nearest_keys(queries: Tensor, keys: Tensor, k: int) -> Tensor:
    return reference.neighbours(queries, keys, k)[1]


def _batch(draw: RandomInputs, width: int, rows: int = 101) -> Arguments:
    return {"features": draw.normal(rows, width), "labels": 10 * draw.below(5, rows)}


def _domains(draw: RandomInputs, width: int, rows: int = 251) -> Arguments:
    # With 251 rows, the narrow width takes the covariance form and the wide one the Gram form.
    domains = draw.below(3, rows)
    features = draw.normal(rows, width) * (1 + domains[:, None]) + 5
    return {"features": features, "domains": domains, "num_domains": 3, "convention": "domainbed"}


def _spread_domains(draw: RandomInputs, width: int, rows: int = 101) -> Arguments:
    arguments = _three_domains(draw, rows)
    return {"features": draw.normal(rows, width) * (1 + arguments["domains"][:, None]) / width**0.5 + 0.5} | arguments


def _images(draw: RandomInputs, width: int) -> Arguments:
    # The narrow width gives rows that are not aligned, and the wide one rows of several pieces.
    first, second = draw.below(11, 23), draw.below(12, 23) - 1
    channels = {"scale": draw.uniform(3) + 1, "shift": draw.normal(3)}
    return {
        "source": draw.normal(11, 3, 5, width),
        "first": first,
        "second": second,
        "lam": draw.uniform(23),
    } | channels


def _photographs(draw: RandomInputs, width: int) -> Arguments:
    # The narrow width is enlarged. The wide one is shrunk far, to an image of more than one of the GPU's pieces.
    source, views = (
        draw.below(256, 5, 3, 37, width).byte(),
        draw_views(12, 37, width, Strengths(grey=0.3), draw.generator),
    )
    views[::2, 1], views[::2, 3] = 0, width
    mixing = {"second": draw.below(6, 6) - 1, "second_views": views[6:], "lam": draw.uniform(6)}
    own = {"index": draw.below(5, 6), "views": views[:6], "size": 45 if width < 100 else 67}
    return {"source": source} | own | mixing | {"mean": (0.5, 0.4, 0.3), "std": (0.2, 0.3, 0.4)}


def _logits(draw: RandomInputs, width: int) -> Arguments:
    return {"outputs": draw.normal(101, width), "labels": draw.below(width, 101)} | _three_domains(draw, 101)


def _losses(draw: RandomInputs, width: int) -> Arguments:
    return {"losses": draw.uniform(width + 24)} | _three_domains(draw, width + 24)


def _three_domains(draw: RandomInputs, count: int) -> Arguments:
    return {"domains": draw.below(3, count), "num_domains": 3}


CASES = {
    "match_infonce": OpCase(fastdg.match_infonce, reference.match_infonce, _labelled_rows),
    "infonce": OpCase(fastdg.infonce, reference.infonce, _batch),
    "supcon": OpCase(fastdg.supcon, reference.supcon, _batch),
    "mmd": OpCase(fastdg.mmd, reference.mmd, _spread_domains),
    "coral": OpCase(fastdg.coral, reference.coral, _domains),
    "match_distance": OpCase(fastdg.match_distance, reference.match_distance, _matched_rows),
    "irm_penalty": OpCase(fastdg.irm_penalty, reference.irm_penalty, _logits),
    "vrex_penalty": OpCase(fastdg.vrex_penalty, reference.vrex_penalty, _losses),
    "match_nearest": OpCase(fastdg.match_nearest, reference.match_nearest, _samples, differentiable=False),
    "match_balanced": OpCase(fastdg.match_balanced, reference.match_balanced, _twins, differentiable=False),
    "neighbours": OpCase(_nearest_keys, _true_nearest_keys, _near_copies, differentiable=False),
    "mix_gather": OpCase(fastdg.mix_gather, reference.mix_gather, _images),
    "augment": OpCase(augment, reference.augment, _photographs, differentiable=False),
}


def backends_of(name: str) -> tuple[str, ...]:
    """An op with no choice of back end is plain PyTorch."""
    return tuple(_backends.SERVES.get(name, ("torch",)))


def with_dtype(arguments: Arguments, dtype: torch.dtype) -> Arguments:
    name = next(iter(arguments))
    return arguments | {name: arguments[name].to(dtype)} if arguments[name].is_floating_point() else arguments


def relative_error(actual: Tensor, expected: Tensor) -> float:
    actual, expected = actual.cpu().double(), expected.cpu().double()
    return float((actual - expected).norm() / expected.norm())


def judge(
    actual: Answer, expected: Answer, value_limit: float = VALUE_TOLERANCE, gradient_limit: float = GRADIENT_TOLERANCE
) -> Verdict:
    (value, gradient), (true_value, true_gradient) = actual, expected
    if value.shape != true_value.shape:
        return "FAILED", f"shape {list(value.shape)}, not {list(true_value.shape)}"
    if gradient is None and value.is_floating_point():
        error = relative_error(value, true_value)
        if error <= value_limit:
            return "ok", f"value error {error:.0e}"
        return "FAILED", f"value error {error:.0e}; the limit is {value_limit:.0e}"
    if gradient is None or true_gradient is None:
        wrong = int((value.cpu() != true_value.cpu()).sum())
        return ("FAILED", f"{wrong} of {value.numel()} entries differ") if wrong else ("ok", "equal")
    value_error, gradient_error = relative_error(value, true_value), relative_error(gradient, true_gradient)
    errors = f"value error {value_error:.0e}, gradient error {gradient_error:.0e}"
    if value_error <= value_limit and gradient_error <= gradient_limit:  # NaN fails
        return "ok", errors
    return "FAILED", f"{errors}; the limits are {value_limit:.0e} and {gradient_limit:.0e}"
