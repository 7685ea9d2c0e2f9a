"""HDUVA (Sun and Buettner, arXiv 2101.09436) around any classifier."""

from dataclasses import asdict

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Dirichlet, Normal

from fastdg import Batch, Method, Outputs
from fastdg.methods.parts import input_sample, keep_scale_of, standardised
from fastdg.models import HDUVA
from fastdg.models.backbones import build_backbone
from fastdg.models.hduva import HDUVASettings

BOOST = 4  # A gamma variable is nearly a cubed normal one once its shape is this large.


class HDUVAMethod(Method, HDUVASettings, flag="hduva"):  # type: ignore[misc]  # A method is frozen too.
    """The logits begin the class's code in a VAE, which finds the domains for itself as topics."""

    objectives = ("classification",)

    def setup(self) -> None:
        x, settings, classes = input_sample(self), asdict(self), len(self.data.classes)
        keep_scale_of(self, x)
        self.code_width = settings["zy_dim"] = max(self.zy_dim, classes)
        usual = "cnn" if x.dim() == 4 else "mlp"
        names = [settings.pop(f"{part}_backbone") or usual for part in ("topic", "domain")]
        device = self.context.runtime.device
        topic, domain = (build_backbone(name, x.shape[1:], classes, True).to(device, x.dtype) for name in names)
        self.vae = HDUVA(self.model.featurizer, topic, domain, x, classes, **settings)
        self.vae.featurizer[0] = self.vae.head = nn.Identity()  # The model has these.
        self.vae.to(x.dtype)

    def forward(self, batch: Batch) -> Outputs:
        widths = {"kl_y": self.code_width, "kl_x": self.zx_dim, "kl_d": self.zd_dim}
        widths["kl_topic"] = self.topic_dim * (1 + BOOST)
        luck = batch.own(batch.random(sum(batch.counts), sum(widths.values()))).clamp(min=1e-7)
        luck = F.pad(luck, (0, 0, 0, len(batch.x) - len(luck)), value=0.5)  # for a stand-in
        by_code = dict(zip(widths, luck.split([*widths.values()], 1), strict=True))
        trained = nn.ModuleList([self.model, self.vae])
        return batch.through(trained, self._outputs, batch.x, batch.labels, batch.progress, by_code)

    def _outputs(self, x: Tensor, labels: Tensor, progress: float, luck: dict[str, Tensor]) -> Outputs:
        """The classifier of the class's code reads its first numbers, so the model predicts without the VAE."""
        features, logits, own = self.model.training_outputs(x, labels, progress)
        mean = torch.cat([logits, self.vae.featurizer(features.flatten(1))[:, logits.shape[1] :]], 1)
        code, terms = self.vae.autoencode(
            standardised(self, x),
            features.flatten(1),
            mean,
            labels,
            progress,
            lambda name, one: _drawn(one, luck[name]),
        )
        return Outputs(features, code[:, : logits.shape[1]], own | {k: v / self.gamma_y for k, v in terms.items()})


def _drawn(posterior: Normal | Dirichlet, uniform: Tensor) -> Tensor:
    """A differentiable sample, made from numbers that are the same for any number of ranks."""
    if isinstance(posterior, Normal):
        return posterior.loc + posterior.scale * torch.special.ndtri(uniform)
    # Wilson and Hilferty's gamma of a larger shape, which each further factor lowers by one.
    shape, (first, *others) = posterior.concentration, uniform.chunk(1 + BOOST, 1)
    middle = shape + BOOST - 1 / 3
    logs = middle.log() + 3 * torch.log1p(torch.special.ndtri(first) / (9 * middle).sqrt())
    for place, other in enumerate(others):
        logs = logs + other.log() / (shape + place)
    return logs.softmax(1)
