"""HDUVA (Sun and Buettner, arXiv 2101.09436): a classifier inside a VAE that finds the domains for itself."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Dirichlet, Normal, kl_divergence

from fastdg._shared._numeric import widened
from fastdg._shared._settings import check_number, check_settings, setting
from fastdg.models.classifier import Classifier, Outputs
from fastdg.models.layers import mode

FLOOR = 1e-3  # of a scale or a concentration


@dataclass(frozen=True, kw_only=True)
class HDUVASettings:
    """Of the method, and of the model that trains under any other."""

    topic_backbone: str | None = setting(None, "HDUVA's topic encoder (default: cnn or mlp)")
    domain_backbone: str | None = setting(None, "HDUVA's domain encoder (default: cnn or mlp)")
    gamma_y: float = setting(1e5, "HDUVA's weight of the class's loss", search=(1e3, 1e6), log=True, above=0)
    zy_dim: int = setting(64, "width of HDUVA's code for the class", at_least=1)
    zd_dim: int = setting(64, "the same for the domain", at_least=1)
    zx_dim: int = setting(0, "the same for all else", at_least=0)
    topic_dim: int = setting(3, "the number of HDUVA's topics", at_least=2)
    beta_y: float = setting(1.0, "weight of the divergence of HDUVA's code for the class", at_least=0)
    beta_d: float = setting(1.0, "the same for the domain", at_least=0)
    beta_x: float = setting(1.0, "the same for all else", at_least=0)
    beta_t: float = setting(1.0, "the same for the topics", at_least=0)


class HDUVA(Classifier):
    """A VAE with a class latent z_y, an optional residual latent z_x, a topic s and a domain latent z_d.

    z_y's prior depends on the label, z_d's on s, and s has a flat Dirichlet prior. The decoder sees all four. The loss
    is the reconstruction error, the KL terms times their betas, and `gamma_y` times the method's terms, which act on a
    linear classifier of z_y and on z_y's mean as the features. So it trains under any method.

    Args:
        encoder, topic_encoder, domain_encoder: three featurizers, for z_y and z_x, for s, and (with s) for z_d.
        example: a batch of inputs, which gives their shape and the encoders' widths.
        warm_up: the share of training over which the betas rise from 0.
        target: what is reconstructed, as a function of the inputs, such as their normalisation. By default the inputs.
    """

    featurizer: nn.Sequential

    def __init__(
        self,
        encoder: nn.Module,
        topic_encoder: nn.Module,
        domain_encoder: nn.Module,
        example: Tensor,
        num_classes: int,
        *,
        gamma_y: float = HDUVASettings.gamma_y,
        zy_dim: int = HDUVASettings.zy_dim,
        zd_dim: int = HDUVASettings.zd_dim,
        zx_dim: int = HDUVASettings.zx_dim,
        topic_dim: int = HDUVASettings.topic_dim,
        beta_y: float = HDUVASettings.beta_y,
        beta_d: float = HDUVASettings.beta_d,
        beta_x: float = HDUVASettings.beta_x,
        beta_t: float = HDUVASettings.beta_t,
        warm_up: float = 0.5,
        target: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        check_settings(HDUVASettings(zy_dim=zy_dim, zd_dim=zd_dim, zx_dim=zx_dim, topic_dim=topic_dim))
        check_settings(HDUVASettings(gamma_y=gamma_y, beta_y=beta_y, beta_d=beta_d, beta_x=beta_x, beta_t=beta_t))
        check_number("warm_up", warm_up, at_least=0)
        encoders = [nn.Sequential(part, nn.Flatten()) for part in (encoder, topic_encoder, domain_encoder)]
        with mode(*encoders, training=False), torch.no_grad():
            width, topic_width, domain_width = (part(example[:1]).shape[1] for part in encoders)
        super().__init__(nn.Sequential(encoders[0], nn.Linear(width, zy_dim)), nn.Linear(zy_dim, num_classes))
        self.task_weight, self.warm_up, self.target = gamma_y, warm_up, target
        self.betas = {"kl_y": beta_y, "kl_d": beta_d, "kl_x": beta_x, "kl_topic": beta_t}

        self.class_scale = nn.Linear(width, zy_dim)
        self.residual = nn.Linear(width, 2 * zx_dim) if zx_dim else None
        self.topic = nn.Sequential(encoders[1], nn.Linear(topic_width, topic_dim))
        self.domain_encoder, self.domain = encoders[2], _mlp(domain_width + topic_dim, 2 * zd_dim)
        self.class_prior, self.domain_prior = nn.Embedding(num_classes, 2 * zy_dim), _mlp(topic_dim, 2 * zd_dim)
        self.decoder = decoder_for(zy_dim + zx_dim + zd_dim + topic_dim, example.shape[1:])

    def training_outputs(self, x: Any, labels: Tensor, progress: float) -> Outputs:
        hidden = self.featurizer[0](x)
        mean = self.featurizer[1](hidden)
        code, losses = self.autoencode(x, hidden, mean, labels, progress, lambda name, posterior: posterior.rsample())
        return Outputs(mean, self.head(code), losses)

    def autoencode(
        self, x: Any, hidden: Tensor, mean: Tensor, labels: Tensor, progress: float, draw: Callable[[str, Any], Tensor]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        # Gives a sample of z_y, and the VAE's terms. `draw` gets each posterior with the name of its term.

        # z_y starts narrow, or its noise would drown the classifier's first steps.
        posteriors: dict[str, Any] = {"kl_y": normal_of(torch.cat([mean, self.class_scale(hidden) - 3], 1))}
        priors: dict[str, Any] = {"kl_y": normal_of(self.class_prior(labels))}
        if self.residual is not None:
            posteriors["kl_x"] = residual = normal_of(self.residual(hidden))
            priors["kl_x"] = Normal(torch.zeros_like(residual.loc), torch.ones_like(residual.loc), validate_args=False)
        posteriors["kl_topic"] = topics = Dirichlet(F.softplus(widened(self.topic(x))) + FLOOR, validate_args=False)
        priors["kl_topic"] = Dirichlet(torch.ones_like(topics.concentration), validate_args=False)
        drawn = {name: draw(name, posterior) for name, posterior in posteriors.items()}
        posteriors["kl_d"] = normal_of(self.domain(torch.cat([self.domain_encoder(x), drawn["kl_topic"]], 1)))
        priors["kl_d"] = normal_of(self.domain_prior(drawn["kl_topic"]))
        drawn["kl_d"] = draw("kl_d", posteriors["kl_d"])

        decoded = widened(self.decoder(torch.cat(list(drawn.values()), 1)))
        errors = (decoded - (self.target(x) if self.target else x)).square()  # of a Gaussian with variance 1
        losses, ramp = {"reconstruction": errors.sum() / (2 * len(x))}, min(1, progress / max(self.warm_up, 1e-9))
        for name, posterior in posteriors.items():
            losses[name] = kl_divergence(posterior, priors[name]).sum() * (ramp * self.betas[name] / len(x))
        return drawn["kl_y"], losses


def normal_of(parameters: Tensor) -> Normal:
    mean, scale = widened(parameters).chunk(2, 1)
    return Normal(mean, F.softplus(scale) + FLOOR, validate_args=False)  # Validating would wait for a GPU.


def _mlp(inputs: int, outputs: int, hidden: int = 128) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


def decoder_for(latents: int, shape: Sequence[int]) -> nn.Module:
    if len(shape) != 3:
        return nn.Sequential(_mlp(latents, math.prod(shape), 256), nn.Unflatten(1, tuple(shape)))
    layers: list[nn.Module] = [nn.Linear(latents, 32 * 7 * 7), nn.ReLU(), nn.Unflatten(1, (32, 7, 7))]
    for _ in range(max(1, math.ceil(math.log2(max(shape[1:]) / 7))) - 1):
        layers += [nn.ConvTranspose2d(32, 32, 4, 2, 1), nn.ReLU()]
    return nn.Sequential(*layers, nn.ConvTranspose2d(32, shape[0], 4, 2, 1), nn.Upsample(tuple(shape[1:])))
