"""The domain-invariant variational autoencoder (Ilse and others, arXiv 1905.10427)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence

from fastdg import setting
from fastdg._shared._numeric import widened
from fastdg.methods.parts import domain_outputs, input_sample, keep_scale_of, standardised
from fastdg.models import Outputs
from fastdg.models.hduva import decoder_for, normal_of
from fastdg.models.layers import trainable_copy
from fastdg.train import Batch, Method

NARROW = 3  # The class's code starts with little noise, which would otherwise drown the head's first steps.


class DIVA(Method, flag="diva"):
    """The features are the class's code in a VAE, which also has a code for the domain and one for all else."""

    penalty: float = setting(
        1e-3, "weight of the VAE's loss, which is the paper's 1 / alpha_y", search=(1e-5, 0.01), log=True, at_least=0
    )
    gamma_d: float = setting(
        1000.0, "within that, the weight of telling the domain", search=(100, 1e4), log=True, at_least=0
    )
    beta: float = setting(1.0, "the final weight of the codes' divergences", search=(0.1, 10), log=True, at_least=0)
    code_width: int = setting(64, "of the two further codes", at_least=1)

    objectives = ("classification",)

    def setup(self) -> None:
        x, features = input_sample(self), self.context.first_output(self.model.featurizer)
        width, code, (self.columns, domains) = features.shape[1], self.code_width, domain_outputs(self)
        keep_scale_of(self, x)
        self.encoder = nn.Sequential(trainable_copy(self.model.featurizer), nn.Linear(width, 4 * code, dtype=x.dtype))
        self.class_scale, self.domain_head = (
            nn.Linear(width, width, dtype=x.dtype),
            nn.Linear(code, domains, dtype=x.dtype),
        )
        self.class_prior = nn.Embedding.from_pretrained(x.new_zeros(len(self.data.classes), 2 * width), freeze=False)
        self.domain_prior = nn.Embedding.from_pretrained(x.new_zeros(domains, 2 * code), freeze=False)
        self.decoder = decoder_for(width + 2 * code, x.shape[1:]).to(x.dtype)

    def losses(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        features, domains = outputs.features, self.columns[batch.domains]
        of_domain, of_rest = batch.through(self.encoder, self.encoder, batch.x)[: batch.count].chunk(2, 1)
        of_class = torch.cat([features, self.class_scale(features) - NARROW], 1)
        posteriors = list(map(normal_of, (of_class, of_domain, of_rest)))
        priors = [normal_of(self.class_prior(batch.labels)), normal_of(self.domain_prior(domains))]
        priors.append(Normal(zero := torch.zeros_like(posteriors[2].loc), zero + 1, validate_args=False))
        divergence = torch.cat([*map(kl_divergence, posteriors, priors)], 1)
        noise = torch.special.ndtri(batch.own(batch.random(sum(batch.counts), divergence.shape[1])).clamp(min=1e-7))
        widths = [one.loc.shape[1] for one in posteriors]
        codes = [one.loc + one.scale * some for one, some in zip(posteriors, noise.split(widths, 1), strict=True)]
        target = standardised(self, batch.x[: batch.count])
        decoded = batch.through(self.decoder, self.decoder, torch.cat(codes, 1))
        terms = {
            "rebuilding": batch.mean((widened(decoded) - target).square()) / 2,
            "divergence": self.beta * min(1, 2 * batch.progress) * batch.mean(divergence),
            "domain": self.gamma_d * batch.mean(F.cross_entropy(self.domain_head(codes[1]), domains, reduction="none")),
        }
        sampled = outputs._replace(logits=self.model.head(codes[0]))
        return super().losses(batch, sampled) | {name: self.penalty * term for name, term in terms.items()}
