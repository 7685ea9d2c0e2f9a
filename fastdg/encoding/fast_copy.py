"""The fastest way to run a frozen network on a device that still gives its features."""

import copy
import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastdg._shared import _private
from fastdg.data.runtime import has_bfloat16
from fastdg.encoding.attention import CpuAttention
from fastdg.models.blueprint import Normalize
from fastdg.models.huggingface import ImageNetwork

# Of a row's distance from float32's, over its length. No row's cosine may be under 0.999, nor the mean under 0.9995,
# so that two machines that round differently agree to about 0.999 as well.
MOST_ERROR, MEAN_ERROR = 0.0447, 0.0316
CHECK_GROWTH = 16  # A batch is checked whenever the samples so far have grown by this factor.
USUAL_ROWS = 1024  # of a product, for which oneDNN lays out the weights


class Route(NamedTuple):
    name: str
    dtype: torch.dtype
    packed: bool = False  # for oneDNN
    throughout: bool = False  # Not only the products have the dtype, but all that lies between them.


def routes_on(device: torch.device, exact: bool) -> list[Route]:
    """The fastest first. MKL, which PyTorch uses for float32, leaves an AMD processor's AVX-512 idle."""
    on_cpu = device.type == "cpu"
    packed = on_cpu and torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    rounded = [Route("bfloat16", torch.bfloat16, packed)] if has_bfloat16(device) and not exact else []
    if rounded and not on_cpu:  # Autocast widens each normalisation's output, and a GPU then waits for its memory.
        return [Route("bfloat16 throughout", torch.bfloat16, throughout=True), *rounded]
    return rounded + ([Route("rearranged float32", torch.float32, packed)] if on_cpu else [])


class FastCopy:
    """Runs a copy of a network by the first of `routes` that agrees with it on the user's samples, or else the network.

    The network is never changed, so saving and exporting see float32. Several threads may call one of these.
    """

    def __init__(self, device: torch.device, routes: list[Route]) -> None:
        self.device, self.routes = device, routes
        self.fast: Callable[[Any], Tensor] | None = None
        self.seen = self.next_check = 0
        self.lock = threading.Lock()

    @torch.no_grad()
    def __call__(self, network: nn.Module, batch: Any, count: int, notes: list[str]) -> Tensor:
        """The features of the batch's first `count` rows."""
        with self.lock:
            due, self.seen = self.seen >= self.next_check, self.seen + count
            if due and self.routes:
                checked = self._checked(network, batch, count, notes)
                self.next_check = CHECK_GROWTH * self.seen
                return checked
        return (self.fast or network)(batch)[:count].float()

    def _checked(self, network: nn.Module, batch: Any, count: int, notes: list[str]) -> Tensor:
        exact: Tensor = network(batch)[:count].float()
        while self.routes and exact.isfinite().all():  # NaN is the input's or the network's, and the caller names it.
            try:
                fast = self.fast or partial(_run, _copy_for(network, self.routes[0]), self.device, self.routes[0])
                found = fast(batch)[:count].float()
                errors = ((found - exact).norm(dim=1) / exact.norm(dim=1).clamp(min=1e-30)).cpu()
                if errors.max() <= MOST_ERROR and errors.mean() <= MEAN_ERROR:
                    self.fast = fast
                    return found
                why = f"its features differ by {errors.max():.1%}"
            except torch.OutOfMemoryError:
                raise
            except Exception as failure:  # A backbone may be anyone's code.
                why = f"it raised {type(failure).__name__}: " + str(failure).partition("\n")[0]
            now = "mixed precision" if any(route.dtype == torch.bfloat16 for route in self.routes[1:]) else "float32"
            notes.append(f"the backbone runs in {now}, and slower: in {self.routes[0].name} {why}")
            self.routes, self.fast = self.routes[1:], None
        return exact


def _run(network: nn.Module, device: torch.device, route: Route, batch: Any) -> Tensor:
    """Under autocast the products are rounded, and the normalisation of the inputs is not."""
    rounded = route.dtype == torch.bfloat16 and not route.throughout
    attention = CpuAttention() if rounded and device.type == "cpu" else nullcontext()
    with torch.autocast(device.type, torch.bfloat16, enabled=rounded), attention:
        features: Tensor = network(batch)
    return features


def _copy_for(module: nn.Module, route: Route) -> nn.Module:
    """It shares all but the weights that the route changes, which are cast and laid out once and not for each batch."""
    own: Any = copy.copy(module)
    parts, weights = vars(module)[_private.MODULES], vars(module)[_private.PARAMETERS]
    vars(own)[_private.MODULES] = {k: None if part is None else _copy_for(part, route) for k, part in parts.items()}
    if route.throughout:
        # Buffers stay as they are: rounding a rotary embedding's frequencies would harm only the longest texts.
        if isinstance(module, Normalize):
            return nn.Sequential(own, _Cast(route.dtype))
        if not isinstance(module, _private.BatchNorm):  # It takes any input with float32 weights.
            vars(own)[_private.PARAMETERS] = {
                name: weight.to(route.dtype) if weight is not None and weight.is_floating_point() else weight
                for name, weight in weights.items()
            }
    elif type(module) in (nn.Linear, nn.Conv2d):
        weight, bias = own.weight.to(route.dtype), None if own.bias is None else own.bias.to(route.dtype)
        if weight.dim() == 2 and route.packed:
            own.forward = _private.packed_linear(weight, bias, USUAL_ROWS)
        else:
            by_columns = weight.dim() == 2 and weight.device.type == "cpu"  # MKL multiplies such weights faster.
            vars(own)[_private.PARAMETERS] = {"weight": weight.T.contiguous().T if by_columns else weight, "bias": bias}
    if isinstance(module, ImageNetwork) and module.model.config.model_type == "dinov2":
        last = own.model.encoder.layer[-1]  # Only its class token is read, so the others skip its MLP.
        last.mlp = nn.Sequential(_FirstToken(), last.mlp)
    return own


class _Cast(nn.Module):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def forward(self, x: Tensor) -> Tensor:
        return x.to(self.dtype)


class _FirstToken(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x[:, :1]
