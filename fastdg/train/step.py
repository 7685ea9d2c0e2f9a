"""`Step`: gradients and updates, with precision, clipping, optimisers and ranks taken care of."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel

from fastdg._shared import _private
from fastdg.data.runtime import Runtime
from fastdg.models.compiling import uncompiled
from fastdg.models.layers import mode
from fastdg.train.batches import Batch

Terms = dict[str, Tensor]  # named parts of a loss, already weighted
NOTHING = nullcontext()


def merged(parts: list[Terms]) -> Terms:
    """One step's terms. One that it computed several times, as for each domain, counts as their mean."""
    if len(parts) == 1:
        return parts[0]
    names = dict.fromkeys(name for terms in parts for name in terms)
    return {name: torch.stack([terms[name] for terms in parts if name in terms]).mean() for name in names}


class Trained(nn.Module):
    """All that a stage trains. Calling it makes a batch's forward passes, so nothing gets around DDP's wrapper."""

    def __init__(self, modules: Mapping[str, nn.Module | nn.Parameter], losses: Callable[[Batch], Terms]) -> None:
        super().__init__()
        self.batch_losses = losses
        for name, part in modules.items():
            setattr(self, name, part)

    def forward(self, batch: Callable[[], Batch]) -> Terms:
        return self.batch_losses(batch())  # DDP would search and copy a bare batch.


class Step:
    """What a method's `take_step` is given. Every rank must make the same calls.

    Where `optimizer` names none, a call covers all the optimisers.
    """

    def __init__(
        self,
        trained: Trained,
        optimizers: Mapping[str, torch.optim.Optimizer],
        runtime: Runtime,
        max_grad_norm: float | None,
        *,
        skips_modules: bool,
        search_for_unused: bool,
        recorded_only: tuple[str, ...] = (),
    ) -> None:
        self._recorded_only = recorded_only
        self._trained, self._optimizers = trained, optimizers
        self._runtime, self._max_grad_norm = runtime, max_grad_norm
        self._parameters = {k: [p for g in v.param_groups for p in g["params"]] for k, v in optimizers.items()}
        self._all = [p for p in trained.parameters() if p.requires_grad]
        self._optimized = [p for parameters in self._parameters.values() for p in parameters]
        if len(set(self._optimized)) < len(self._optimized):
            raise ValueError("a parameter is in more than one optimiser")
        self._norms = [module for module in trained.modules() if isinstance(module, _private.BatchNorm)]
        self._scales = runtime.precision == torch.float16
        self.scaler = torch.amp.GradScaler(runtime.device.type, enabled=self._scales)
        self.logged: list[Terms] = []  # The loop empties it after each step.
        self._wrapped: nn.Module | None = None
        shared = runtime.ranks.group is not None and not search_for_unused
        # DDP's search waits for the device. Whole modules that every rank skips alike are found without it.
        self._reduces_by_hand, self._all_must_arrive = shared and skips_modules, shared and not skips_modules
        if runtime.ranks.group is not None and not self._reduces_by_hand:
            self._wrapped = DistributedDataParallel(
                trained, process_group=runtime.ranks.group, find_unused_parameters=search_for_unused
            )

    def update(self, batch: Batch) -> None:
        """The usual step: one update down the sum of the method's loss terms."""
        loss = self._logged_sum(self._losses(batch, self._wrapped))
        torch.autograd.backward(self.scaler.scale(loss) if self._scales else loss)
        if self._all_must_arrive and (missing := [p for p in self._all if p.grad is None]):
            # A layer was skipped by chance, as under LayerDrop. The other ranks are waiting for its gradient.
            torch.autograd.backward(missing, [torch.zeros_like(p) for p in missing])
        if self._reduces_by_hand:
            self._reduce_used_modules()
        self._step_optimizers(None)

    def autocast(self) -> torch.autocast:
        """The run's precision, for forward passes that the method makes itself."""
        return self._runtime.autocast()

    def losses(self, batch: Batch) -> Terms:
        """The method's loss terms for any batch, such as one domain's."""
        return self._losses(batch, None)

    def parameters(self, optimizer: str | None = None) -> list[nn.Parameter]:
        return list(self._optimized if optimizer is None else self._parameters[optimizer])

    def gradients(self, terms: Terms, optimizer: str | None = None, *, retain_graph: bool = False) -> list[Tensor]:
        """Of the terms' sum in each of `parameters(optimizer)`, over all ranks. The terms are recorded."""
        parameters, loss = self.parameters(optimizer), self.scaler.scale(self._logged_sum(terms))
        found = list(torch.autograd.grad(loss, parameters, retain_graph=retain_graph, materialize_grads=True))
        found = self._over_ranks(found)
        return list(_private.foreach_div(found, self._scale())) if self._scales else found

    def domain_gradients(self, batch: Batch, optimizer: str | None = None) -> Iterator[list[Tensor]]:
        """Each domain's gradients in turn. Each has its own forward pass, so together they cost one backward pass."""
        for part in batch.by_domain():
            yield self.gradients(self.losses(part), optimizer)

    def hessian_times(self, batch: Batch, vector: Sequence[Tensor]) -> list[Tensor]:
        """The Hessian of the method's loss terms, which must be means over the samples, times `vector`."""
        parameters = self.parameters()
        total = [torch.zeros_like(parameter) for parameter in parameters]
        for piece in batch.pieces():
            with sdpa_kernel(SDPBackend.MATH), uncompiled():  # Fused attention has no second derivative either.
                loss = torch.stack(list(self.losses(piece).values())).sum()
            slopes = torch.autograd.grad(loss, parameters, create_graph=True, materialize_grads=True)
            along = torch.stack([(slope * part).sum() for slope, part in zip(slopes, vector, strict=True)]).sum()
            found = torch.autograd.grad(along, parameters, materialize_grads=True)
            _private.foreach_add_(total, found, alpha=sum(piece.counts) / sum(batch.counts))
        return self._over_ranks(total)

    def apply(self, gradients: Sequence[Tensor], optimizer: str | None = None) -> None:
        """One update with these gradients, which must be the same on every rank."""
        if self._scales:
            gradients = _private.foreach_mul(list(gradients), self._scale())
        for parameter, gradient in zip(self.parameters(optimizer), gradients, strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(gradient)  # A fused optimiser needs their strides equal.
        self._step_optimizers(optimizer)

    def reset(self, optimizer: str | None = None) -> None:
        """Forget the optimiser's moments. Its schedule goes on."""
        for one in self._named(optimizer):
            one.state.clear()

    def _losses(self, batch: Batch, wrapped: nn.Module | None) -> Terms:
        # Even a context that changes nothing is a noticeable part of a small model's step.
        casts = self._runtime.precision != torch.float32 or torch.is_autocast_enabled(batch.domains.device.type)
        single = self._norms and min(batch.counts) <= 1
        with self._on_running_statistics(batch) if single else NOTHING, self.autocast() if casts else NOTHING:
            terms: Terms = self._trained.batch_losses(batch) if wrapped is None else wrapped(lambda: batch)
        return terms

    def _on_running_statistics(self, batch: Batch) -> AbstractContextManager[None]:
        """One sample has no batch statistics, unless other ranks add theirs."""
        group = self._runtime.ranks.group
        norms = [norm for norm in self._norms if group is None or not isinstance(norm, nn.SyncBatchNorm)]
        if group is not None:  # A checkpoint copies the first rank's too, and must not change what follows.
            for statistics in (buffer for norm in norms for buffer in norm.buffers()):
                dist.broadcast(statistics.data, group=group, group_src=0)
        return mode(*norms, training=False) if len(batch.labels) == 1 else NOTHING

    def _over_ranks(self, gradients: list[Tensor]) -> list[Tensor]:
        if self._runtime.ranks.group is None:
            return gradients
        means = _private.unflatten_tensors(self._runtime.ranks.mean(_private.flatten_tensors(gradients)), gradients)
        return [mean.to(own.dtype) for mean, own in zip(means, gradients, strict=True)]

    def _reduce_used_modules(self) -> None:
        modules = [[p] for p in self._trained.parameters(recurse=False)]
        modules += [[p for p in module.parameters() if p.requires_grad] for module in self._trained.children()]
        used = [p for module in modules if any(p.grad is not None for p in module) for p in module]
        for parameter in used:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        gradients = [p.grad for p in used if p.grad is not None]
        _private.foreach_copy_(gradients, self._over_ranks(gradients))

    def _logged_sum(self, terms: Terms) -> Tensor:
        first, *others = [term for name, term in terms.items() if name not in self._recorded_only]
        loss = sum(others, first)
        self.logged.append({name: term.detach() for name, term in (*terms.items(), ("loss", loss))})
        return loss

    def _step_optimizers(self, name: str | None) -> None:
        optimizers = self._named(name)
        if self._max_grad_norm is not None:
            for optimizer in optimizers:
                self.scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(self.parameters(name), self._max_grad_norm)
        for optimizer in optimizers:
            if self._scales:
                self.scaler.step(optimizer)
            else:
                optimizer.step()
            if type(optimizer).zero_grad is not torch.optim.Optimizer.zero_grad:  # The usual one is slow.
                optimizer.zero_grad()
        for parameter in self._all:
            parameter.grad = None
        self.scaler.update()

    def _named(self, name: str | None) -> list[torch.optim.Optimizer]:
        return list(self._optimizers.values()) if name is None else [self._optimizers[name]]

    def _scale(self) -> Tensor:
        return self.scaler.scale(torch.ones((), device=self._runtime.device))  # `get_scale` would wait.
