"""The ops as modules."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import get_worker_info

from fastdg._shared import _checks, _ranks
from fastdg._shared._numeric import sent
from fastdg.losses import _contrast, coral, infonce, match_infonce, mmd, supcon
from fastdg.mixing import batch, lisa_partners, weights


class _Contrastive(nn.Module):
    def __init__(
        self,
        tau: float | Tensor = 0.05,
        *,
        reduction: str = "mean",
        group: "_ranks.Group | None" = None,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        self.tau = _contrast.check_options("infonce", tau, reduction, backend)
        self.reduction, self.group, self.backend = reduction, group, backend

    def _options(self) -> dict[str, Any]:
        return {"tau": self.tau, "reduction": self.reduction, "group": self.group, "backend": self.backend}

    def extra_repr(self) -> str:
        return f"tau={self.tau}, reduction={self.reduction!r}, backend={self.backend!r}"


class MatchInfoNCELoss(_Contrastive):
    """`match_infonce` with its options fixed."""

    def forward(self, features: Tensor, labels: Tensor, mask: Tensor | None = None) -> Tensor:
        return match_infonce.match_infonce(features, labels, mask=mask, **self._options())


class InfoNCELoss(_Contrastive):
    """`infonce` with its options fixed."""

    def forward(
        self, features: Tensor, labels: Tensor, domains: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        return infonce.infonce(features, labels, domains=domains, mask=mask, **self._options())


class SupConLoss(_Contrastive):
    """`supcon` with its options fixed. A `tau` that is an `nn.Parameter` is among the module's parameters."""

    def __init__(
        self,
        tau: float | Tensor = 0.1,
        *,
        reduction: str = "mean",
        group: "_ranks.Group | None" = None,
        backend: str = "auto",
    ) -> None:
        super().__init__(tau, reduction=reduction, group=group, backend=backend)

    def forward(self, features: Tensor, labels: Tensor, mask: Tensor | None = None) -> Tensor:
        return supcon.supcon(features, labels, mask=mask, **self._options())


class MMDLoss(nn.Module):
    """`mmd` with its options fixed. A tensor of `gammas` is a buffer, and moves with the module."""

    relative = unbiased = False  # for a module that was pickled without them

    def __init__(
        self,
        gammas: Sequence[float] | Tensor | None = None,
        *,
        relative: bool = False,
        unbiased: bool = False,
        num_domains: int | None = None,
        group: "_ranks.Group | None" = None,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        checked = mmd.check_options(gammas, num_domains, backend)
        if isinstance(checked, Tensor):
            self.register_buffer("gammas", checked)
        self.gammas, self.relative, self.unbiased = checked, relative, unbiased
        self.num_domains, self.group, self.backend = num_domains, group, backend

    def forward(self, features: Tensor, domains: Tensor, mask: Tensor | None = None) -> Tensor:
        return mmd.mmd(
            features,
            domains,
            gammas=self.gammas,
            relative=self.relative,
            unbiased=self.unbiased,
            mask=mask,
            num_domains=self.num_domains,
            group=self.group,
            backend=self.backend,
        )

    def extra_repr(self) -> str:
        kernel = f"gammas={self.gammas}, relative={self.relative}, unbiased={self.unbiased}"
        return f"{kernel}, num_domains={self.num_domains}, backend={self.backend!r}"


class CORALLoss(nn.Module):
    """`coral` with its options fixed."""

    def __init__(
        self,
        num_domains: int | None = None,
        *,
        convention: str = "paper",
        group: "_ranks.Group | None" = None,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        coral.check_options(num_domains, convention, backend)
        self.num_domains, self.convention, self.group, self.backend = num_domains, convention, group, backend

    def forward(self, features: Tensor, domains: Tensor, mask: Tensor | None = None) -> Tensor:
        return coral.coral(
            features, domains, mask=mask, num_domains=self.num_domains, convention=self.convention, group=self.group,
            backend=self.backend,
        )  # fmt: skip

    def extra_repr(self) -> str:
        return f"num_domains={self.num_domains}, convention={self.convention!r}, backend={self.backend!r}"


class _Mixing(nn.Module):
    def __init__(
        self, alpha: float, beta: float | None, num_classes: int | None, generator: torch.Generator | None
    ) -> None:
        super().__init__()
        weights.check_beta(alpha, beta)
        _checks.optional_count("num_classes", num_classes)
        self.alpha, self.beta, self.num_classes, self.generator = alpha, beta, num_classes, generator
        self._worker_seed: int | None = None

    def _generator(self) -> torch.Generator | None:
        """A loader's workers each get a copy of the generator, every epoch, and would all draw the same numbers."""
        worker = get_worker_info()
        if self.generator is not None and worker is not None and worker.seed != self._worker_seed:
            self._worker_seed = worker.seed
            self.generator.manual_seed(hash((self.generator.initial_seed(), worker.seed)) % (1 << 63))
        return self.generator

    def extra_repr(self) -> str:
        return f"alpha={self.alpha}, beta={self.beta}, num_classes={self.num_classes}"


class Mixup(_Mixing):
    """Mix each sample of a batch with a random other, by its own `lam ~ Beta(alpha, beta or alpha)`.

    `x` is a tensor or a tuple of them. Integer targets need `num_classes`, and come back as probabilities that
    `F.cross_entropy` takes, with none for -100; float targets are interpolated as they are. In eval mode, or with
    `alpha=0`, nothing is mixed.

    >>> x, targets = Mixup(0.2, num_classes=3)(torch.rand(8, 3, 32, 32), torch.randint(3, (8,)))
    >>> targets.shape
    torch.Size([8, 3])
    """

    def __init__(
        self,
        alpha: float,
        *,
        beta: float | None = None,
        num_classes: int | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__(alpha, beta, num_classes, generator)

    def forward(self, x: batch.Inputs, targets: Tensor) -> tuple[Any, Tensor]:
        targets = batch.as_floats("targets", targets, self.num_classes)
        batch.check_inputs(x, targets)
        if not (self.training and self.alpha and len(targets) > 1):
            return batch.mix_batch(x, targets, None)
        generator = self._generator()
        lam = weights.draw_lam(len(targets), self.alpha, self.beta, generator, near=targets.device)
        # One cycle through a random order: no sample is its own partner, and each is a partner once.
        order = torch.randperm(len(targets), generator=generator, device=lam.device)
        return batch.mix_batch(x, targets, (order.scatter(0, order, order.roll(1)), lam))


class LISA(_Mixing):
    """`Mixup` between samples of one label and different domains, or of one domain and different labels.

    A batch is of the second kind with probability `p_intra_domain`. A sample with no partner in it stays unmixed.
    """

    def __init__(
        self,
        alpha: float,
        *,
        num_classes: int,
        beta: float | None = None,
        p_intra_domain: float = 0.5,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__(alpha, beta, num_classes, generator)
        if not 0 <= _checks.number("p_intra_domain", p_intra_domain) <= 1:
            raise ValueError(f"p_intra_domain must be in [0, 1], got {p_intra_domain}")
        self.p_intra_domain = p_intra_domain

    def forward(self, x: batch.Inputs, labels: Tensor, domains: Tensor) -> tuple[Any, Tensor]:
        labels = _checks.ids("labels", labels)
        domains = _checks.ids("domains", domains, labels)
        targets = batch.as_floats("labels", labels, self.num_classes)
        batch.check_inputs(x, targets)
        if not (self.training and self.alpha):
            return batch.mix_batch(x, targets, None)
        generator = self._generator()
        lam = weights.draw_lam(len(labels), self.alpha, self.beta, generator, near=targets.device)
        within_domain = torch.rand((), generator=generator, device=lam.device) < self.p_intra_domain
        # One strategy is the other with labels and domains swapped. So the host need not learn which was drawn.
        within_domain = sent(within_domain, labels.device)
        shared, differing = torch.where(within_domain, domains, labels), torch.where(within_domain, labels, domains)
        partners = lisa_partners(shared, differing, "intra_label", generator=generator)
        return batch.mix_batch(x, targets, (partners, lam))
